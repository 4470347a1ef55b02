"""The tables of `explog ls` in a terminal. Documents and the page spell their cells alike."""

import math
import os
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from rich.cells import cell_len, set_cell_size
from rich.text import Span, Text

from explog.cli.views.terminal import grid, paragraph, shorten, status_color
from explog.logging_core.analysis.conditions import AGE_UNITS
from explog.logging_core.analysis.query import REPEATED, Answer, Group, over_folds
from explog.logging_core.analysis.results import ARGUMENT, METRIC, Column, Results
from explog.logging_core.analysis.settings import spelled
from explog.logging_core.analysis.units import UNKNOWN, counted, figure, quantity, some_of
from explog.logging_core.analysis.variance import influences
from explog.logging_core.log.format import printable
from explog.logging_core.names import is_episode, is_held_out, parse, plain_name, words_but_split
from explog.logging_core.ranking import most_telling

# In a terminal, longer ones may be cut in the middle.
_LONGEST_CELL = 20
_SHORTEST_HEAD = 12
_MOST_NAMED = 5
_UNCUT = 2**20
# A mean has as many digits as show two of its spread, within these limits.
_FEWEST_DIGITS, _MOST_DIGITS = 3, 5


def answer_lines(found: Answer, folder: Path, width: int, may_cut: bool) -> list[Text]:
    """Return the table of runs or of groups. Only with `may_cut` is any cell shortened."""
    lines = (_group_lines if found.pools else _run_lines)(found, folder, width, may_cut)
    texts = remarks(found, folder)
    lines += (line for text in texts for line in paragraph(text, width if may_cut else _UNCUT))
    if len(found.pools) == 1:
        shares = influences(found.table, next(iter(found.pools)), found.left_out)
        if parts := [f"{name} {share:.0%}" for name, share in shares.items()]:
            lines += paragraph(f"Variance explained by {' · '.join(parts)}", width, style="dim")
    return lines


def remarks(found: Answer, folder: Path) -> list[str]:
    """Return what has to be said under a table, and first which runs it does not count."""
    if not found.left_out:
        return list(map(printable, found.notes))
    reasons = ", ".join(
        f"{count:,} {'with the same settings and seed as a later one' if why == REPEATED else why}"
        for why, count in Counter(found.left_out.values()).most_common()
    )
    runs = counted(len(found.left_out), "run")
    if found.pools:
        logs = [relative(found.table.runs[index].path, folder) for index in found.left_out]
        text = f"Left out {runs}: {reasons} ({some_of(logs, _MOST_NAMED)}); --all pools them"
    else:
        text = f"Not ranked, and listed last: {reasons}; --all ranks them"
    return list(map(printable, [text, *found.notes]))


def _run_lines(found: Answer, folder: Path, width: int, may_cut: bool) -> list[Text]:
    """Show the columns that were asked for, and of the usual ones as many as fit."""
    table, needed = found.table, _needed(found)
    needed |= {c.qualified: c for c in table.differing[:1] if not c.is_label}
    logs = ["Log", *(printable(relative(table.runs[i].path, folder)) for i in found.order)]
    # A replaced run has a long name, for which no column is given up.
    current = [
        log for log, i in zip(logs[1:], found.order, strict=True) if not table.runs[i].replaced
    ]
    for_logs = min(_widest(current or logs), width // 2)
    room = width - for_logs
    shown: dict[str, list[str]] = {}
    for column in (*needed.values(), *_usual(table)):
        if column.qualified not in shown:
            own = cells(table, column)
            texts = [own[index] for index in found.order]
            texts = _cut(texts, _LONGEST_CELL) if may_cut and column not in found.asked else texts
            size = _widest(texts := [head(table, column), *texts]) + 2
            if column.qualified in needed or size <= room:
                shown[column.qualified], room = texts, room - size
    columns = {c.qualified: shown[c.qualified] for c in _places(table) if c.qualified in shown}
    if may_cut and room < 0:  # Notes and heads give way. Names keep their half of the line.
        if notes := columns.get("note"):
            notes[:] = (shorten(n, max(_widest(notes) + room, _LONGEST_CELL)) for n in notes)
        for texts in sorted(columns.values(), key=lambda texts: -cell_len(texts[0])):
            room = width - for_logs - _width_of(columns)
            least = max(_widest(texts[1:]), _SHORTEST_HEAD)
            texts[0] = shorten(texts[0], max(cell_len(texts[0]) + min(room, 0), least))
    if may_cut:
        logs = _cut(logs, max(width - _width_of(columns), for_logs))
    lines = _padded_lines(logs, columns)
    if left_out := [c.name for c in table.differing if c.qualified not in shown]:
        note = f"Also differing: {some_of(left_out, _MOST_NAMED)} (see --show)"
        lines += paragraph(note, width, style="dim")
    for text in _means_of_folds(found):
        lines += paragraph(printable(text), width)
    return lines


def _means_of_folds(found: Answer) -> Iterator[str]:
    figures = [*dict.fromkeys((found.table.result, *_beside_the_result(found.table)))]
    for name, groups in over_folds(found, figures):
        pairs = (pair for pair in zip(figures, groups, strict=True) if pair[1].count > 1)
        if means := [f"{head(found.table, c)} {_means([group])[0]}" for c, group in pairs]:
            yield f"{name}, mean of {groups[0].runs} runs: {', '.join(means)}"


def _needed(found: Answer) -> dict[str, Column]:
    status, bugs = found.table.basics["status"], found.table.basics["bugs"]
    columns = (status, *[bugs] * any(bugs.values), found.table.result, *found.asked)
    needed = {column.qualified: column for column in columns if column.qualified != "name"}
    # W&B and MLflow keep a run under its id.
    if any(run.source and run.name not in os.path.abspath(run.path) for run in found.table.runs):
        needed["name"] = found.table.basics["name"]
    return needed


def _places(table: Results) -> list[Column]:
    """Return all columns from left to right."""
    first, basics = (table.basics[key] for key in ("status", "name", "bugs")), table.basics.values()
    metrics = sorted(table.metrics, key=lambda column: column is not table.result)
    metrics[1:1] = table.picked_test
    columns = dict.fromkeys((*first, *table.differing, *table.arguments, *metrics, *basics))
    # A run's long name or folder would push the result out of sight.
    names = {c for c in table.differing if c.is_label and c.is_name}
    return sorted(columns, key=lambda column: (column.qualified == "note", column in names))


def _widest(texts: Sequence[str]) -> int:
    return max(map(cell_len, set(texts)), default=0)


def _width_of(columns: dict[str, list[str]]) -> int:
    return sum(_widest(texts) + 2 for texts in columns.values())


def _cut(texts: list[str], width: int) -> list[str]:
    """Cut texts to a width, in the middle or else at an end, but keep them distinct."""
    distinct = set(texts)
    while width < _widest(texts):
        for cut in (shorten, _beginning, lambda text, size: _beginning(text[::-1], size)[::-1]):
            short = {text: cut(text, width) for text in distinct}
            if len(set(short.values())) == len(distinct):
                return [short[text] for text in texts]
        width += max(width // 8, 1)
    return texts


def _beginning(text: str, width: int) -> str:
    return text if cell_len(text) <= width else f"{set_cell_size(text, width - 1)}…"


def _padded_lines(logs: list[str], columns: dict[str, list[str]]) -> list[Text]:
    """Lay out the runs as `grid` would. Each column begins with its head; the first is the status.

    This is the one table that is padded by hand. `explog ls` is to list 2,000 runs within a second,
    of which it needs half. rich's `Table`, even as `grid` uses it, would add another 0.6 s.
    """
    widths = [0 if key == "note" else _widest(texts) for key, texts in columns.items()]
    room, lines = _widest(logs) + 2, []
    for log, status, *others in zip(logs, *columns.values(), strict=True):
        name = set_cell_size(log, room)
        figures = (
            " " * max(2 + size - cell_len(text), 2) + text
            for text, size in zip(others, widths[1:], strict=True)
        )
        line = name + set_cell_size(status, widths[0]) + "".join(figures)
        color = Span(len(name), len(name + status), status_color(status))
        lines.append(Text(line.rstrip(), spans=[color]))
    return [Text(lines[0].plain, "dim"), *lines[1:]]


def _group_lines(found: Answer, folder: Path, width: int, may_cut: bool) -> list[Text]:
    """Show each group's statistics of one figure, or its mean and spread of several."""
    if len(found.pools) > 1:
        titles, *means = group_table(found)
        return grid(titles, means, _UNCUT, left=range(len(found.by)))
    ((column, groups),) = found.pools.items()
    bests = [printable(relative(g.best_run, folder)) if g.best_run else "" for g in groups]
    rows = []
    for group, best in zip(groups, _cut(bests, width // 3) if may_cut else bests, strict=True):
        values = ", ".join(map(_argument, group.args.values()))
        count = f"{group.count:,} of " * (group.count < group.runs) + f"{group.runs:,}"
        figures = map(figure, (group.mean, group.stdev, group.min, group.max))
        rows.append([values, count, *figures, best])
    heads = [", ".join(groups[0].args), "runs", "mean", "stdev", "min", "max", "best run"]
    title = paragraph(long_head(found.table, column), width, style="bold")
    return [*title, *grid(heads, rows, _UNCUT, left=[6])]


def group_table(found: Answer) -> list[tuple[str, ...]]:
    """Return the heads, and then a row for each group with its mean and spread of each figure."""
    first, table = next(iter(found.pools.values())), found.table
    columns = [[long_head(table, c), *(_argument(g.args[c.name]) for g in first)] for c in found.by]
    columns += ([long_head(table, c), *_means(groups)] for c, groups in found.pools.items())
    return list(zip(*columns, ["n", *(str(group.runs) for group in first)], strict=True))


def whole_columns(found: Answer, only_telling: bool) -> list[Column]:
    """Return the columns of a table of runs that has no width to keep to."""
    table = found.table
    telling = [column for column in table.differing if not column.is_label]
    usual = (*telling, *_beside_the_result(table)) if only_telling else _usual(table)
    wanted = {*_needed(found), *(column.qualified for column in usual)}
    return [column for column in _places(table) if column.qualified in wanted]


def _means(groups: Sequence[Group]) -> list[str]:
    """Return `mean ± stdev` for each group, all with the same decimals as far as they can have."""

    def magnitude(values: Iterator[float | None]) -> int | None:
        known = [abs(value) for value in values if value and math.isfinite(value)]
        return math.floor(math.log10(statistics.median_low(known)) + 1e-9) if known else None

    size, spread = magnitude(g.mean for g in groups) or 0, magnitude(g.stdev for g in groups)
    digits = _FEWEST_DIGITS + 1 if spread is None else size - spread + 2
    decimals = max(min(max(digits, _FEWEST_DIGITS), _MOST_DIGITS) - 1 - size, 0)

    def text(group: Group) -> str:
        if group.mean is None:
            return UNKNOWN
        fits = not group.mean or (10 ** (1 - decimals) <= abs(group.mean) < 1e7 and decimals < 8)
        values = [group.mean] if group.stdev is None else [group.mean, group.stdev]
        shown = " ± ".join(f"{value:.{decimals}f}" if fits else figure(value) for value in values)
        return shown + f" (n={group.count})" * (group.count < group.runs)

    return list(map(text, groups))


def head(table: Results, column: Column) -> str:
    """Return a short name, without leading parts that tell the column from no other."""
    name = column.name
    if column.kind == METRIC:
        alike = [c.name for c in table.metrics if plain_name(c.name) == plain_name(name)]
        is_first = name == min(alike, key=len) or column is table.result
        short = plain_name(name) if is_first else name
        is_mean = column.part == "best" and is_episode(name) and not is_held_out(name)
        is_mean = is_mean and not any(name in run.traces["evaluated"] for run in table.runs)
        is_last_test = column is table.result and parse(name).split == "test"
        is_last_test = is_last_test and column.values == table.parts(name, "last")
        part = "best mean" if is_mean else "last" if is_last_test else column.part
        name = short if part in parse(short).words[:1] else f"{part} {short}".lstrip()
    elif column.kind == ARGUMENT:
        unlike = (other for other in table.arguments if other.values != column.values)
        others = [f".{other.name}" for other in (*table.differing, *unlike) if other is not column]
        others += (f".{basic}" for basic in table.basics)
        while len(name) > _LONGEST_CELL // 2 and (ending := name.partition(".")[2]):
            if any(other.endswith(f".{ending}") for other in others):
                break
            name = ending
        name = column.qualified if name in table.basics else name
    elif name == "throughput":
        name = "samples/s"
    return printable(name)


def long_head(table: Results, column: Column) -> str:
    return "last loss" if column.qualified == "loss" else head(table, column)


def cells(table: Results, column: Column) -> list[str]:
    if column.kind == ARGUMENT:
        floats = {value for value in column.values if isinstance(value, float)}
        if len(set(map(_argument, floats))) == len(floats):
            return list(map(_argument, column.values))
        return [repr(v) if isinstance(v, float) else _argument(v) for v in column.values]
    match column.qualified:
        case "status":  # Other tools do not say how a run ended.
            pairs = zip(column.values, table.runs, strict=True)
            return [UNKNOWN if r.source and s == "incomplete" else printable(s) for s, r in pairs]
        case "tag" | "bugs":
            return [printable(",".join(tags or ())) for tags in column.values]
        case "name":
            return list(map(printable, column.values))
        case "note":
            return [printable(" ".join((note or "").split())) for note in column.values]
        case "age":
            return list(map(_age, column.values))
        case "ranks" | "steps" | "throughput":
            return list(map(quantity, column.values))
    return list(map(figure, column.values))


def _usual(table: Results) -> Iterator[Column]:
    """Yield the columns that are shown if there is room, the most wanted first."""
    basics = table.basics
    if any(basics["tag"].values):
        yield basics["tag"]
    yield from table.picked_test
    yield from (column for column in table.differing if not column.is_label)
    yield from _beside_the_result(table)
    yield from _instead_of_the_result(table)
    yield from (basics[name] for name in ("age", "steps", "loss", "throughput"))
    if any(run.world_size > 1 for run in table.runs):
        yield basics["ranks"]
    yield from table.differing


def _beside_the_result(table: Results) -> Iterator[Column]:
    """Yield the test score, and in want of a result a validation metric that has no direction."""
    tests = {c.name: c for c in table.metrics if c.direction and parse(c.name).split == "test"}
    tests = {n: c for n, c in tests.items() if any(value is not None for value in c.values)}
    parts = {name for run in table.runs for name in run.traces["parts"]}
    wholes = {parse(name).quantity for name in tests.keys() - parts}
    tests = {n: c for n, c in tests.items() if n not in parts or parse(n).quantity not in wholes}
    for record in [name for name in tests if "best" in parse(name).words]:
        has_curve = words_but_split(record) - {"best"} in map(words_but_split, tests)
        if has_curve or tests[record].values == table.result.values:
            del tests[record]
    quantity = parse(table.result.name).quantity
    alike = [name for name in tests if parse(name).quantity == quantity != "loss"]
    if parse(table.result.name).qualifiers:  # It may be about one of several test sets.
        alike = [name for name in alike if name != table.result.name] or alike
    picked = table.parts(table.result.name, "best_step")  # A script may test its last weights too.
    alike = [name for name in alike if table.parts(name, "best_step") == picked] or alike
    own = words_but_split(table.result.name)
    task = {word for word in own if not parse(word).quantity}
    shared = {name: len(task & words_but_split(name)) for name in alike}
    alike = [name for name in alike if shared[name] == max(shared.values())]
    twins = [name for name in alike if words_but_split(name) == own]
    if name := most_telling(twins or alike or tests):
        yield tests[name]
    elif table.result.kind != METRIC:
        held_out = [column for column in table.metrics if is_held_out(column.name)]
        yield from sorted(held_out, key=lambda column: parse(column.name).split == "test")[:1]


def _instead_of_the_result(table: Results) -> Iterator[Column]:
    """Yield the result of most of the runs that lack the table's, such as a second stage."""
    pairs = zip(table.runs, table.result.values, strict=True)
    own = Counter(run.result for run, value in pairs if value is None and run.result)
    for name, _ in own.most_common(1):
        yield from (column for column in table.metrics if column.name == name)


def _argument(value: object) -> str:
    if value is None:
        return UNKNOWN
    return f"{value:.6g}" if isinstance(value, float) else printable(spelled(value))


def relative(path: str, folder: Path) -> str:
    if str(folder) == os.curdir and not os.path.isabs(path):
        return path
    below = path.removeprefix(f"{folder}{os.sep}")
    return below if below != path else os.path.relpath(path, folder)


def _age(seconds: float) -> str:
    ages = (f"{seconds // size:.0f}{unit}" for unit, size in AGE_UNITS.items() if seconds >= size)
    return next(ages, "0s")
