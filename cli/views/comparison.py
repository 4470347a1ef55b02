"""The screen of `explog compare`."""

from collections.abc import Iterator, Sequence
from os.path import commonprefix

from rich.text import Text

from explog.cli.views.terminal import grid, paragraph, shorten
from explog.logging_core.analysis.comparison import Change, ComparedRun
from explog.logging_core.analysis.findings.finding import SPOILS_THE_RESULT
from explog.logging_core.analysis.units import UNKNOWN, duration, figure, quantity
from explog.logging_core.log.format import is_metric, printable

_COLORS = {"faster": "green", "slower": "red"}
_CAVEAT = "Intervals cover the noise within runs. One run each cannot show the noise between runs."
# Beside the base and a column of names, this many runs fit in 80 columns.
_RUNS_ABREAST, _NAME_WIDTH = 3, 18


def comparison_lines(
    runs: Sequence[ComparedRun], changes: Sequence[Change], width: int
) -> Iterator[Text]:
    for change, run in zip(changes, runs[1:], strict=True):
        color = "dim" if change.unfinished or _faults(run) else _COLORS.get(change.verdict, "dim")
        yield from paragraph(change.sentence, width, Text("● ", color))
    for at in range(0, len(changes), _RUNS_ABREAST):
        shown = [runs[0], *runs[1:][at : at + _RUNS_ABREAST]]
        room = (width - _NAME_WIDTH) // len(shown) - 2
        rows = _rows(shown, changes[at : at + _RUNS_ABREAST], room)
        yield from (Text(), *grid(["", *_told_apart([r.name for r in shown], room)], rows, width))
    notes = [
        f"{run.name}: {note}"
        for run in runs
        for note in (run.summary.ending, *_faults(run), *run.summary.notes)
        if note
    ]
    for index, note in enumerate(notes + [_CAVEAT] * any(change.interval for change in changes)):
        yield from [Text()] * (index == 0) + paragraph(note, width, Text("Note  ", "dim"))


def _faults(run: ComparedRun) -> list[str]:
    return [each.message for each in run.summary.findings if each.kind in SPOILS_THE_RESULT]


def _rows(
    runs: Sequence[ComparedRun], changes: Sequence[Change], room: int
) -> list[list[str | Text]]:
    rows: list[list[str | Text]] = [["steps", *(quantity(run.summary.steps) for run in runs)]]
    if any(run.summary.world_size > 1 for run in runs):
        rows.append(["ranks", *(quantity(run.summary.world_size) for run in runs)])
    for unit in dict.fromkeys(unit for run in runs for unit in run.rates):
        rates = (run.rates[unit].per_sec if unit in run.rates else None for run in runs)
        rows.append([f"{unit}/s", *map(quantity, rates)])

    def section(title: str, names: list[str], *heads: str) -> list[str]:
        cells = [title, *heads, *[""] * (len(runs) - len(heads))]
        rows.extend([[""] * len(cells), [Text(cell, "dim") for cell in cells]] if names else [])
        return list(dict.fromkeys(names))

    for name in section("Argument", [name for run in runs for name in run.args]):
        rows.append([name, *_told_apart([str(run.args.get(name, UNKNOWN)) for run in runs], room)])
    phases = sorted((name for run in runs for name in run.phases), key="other".__eq__)
    heads = (f"% per {change.unit[:-1]}" if change.unit else "" for change in changes)
    for name in section("Phase per step", phases, "", *heads):
        base, *others = (duration(run.phases.get(name)) for run in runs)
        shifts = (f"{round(100 * c.phases[name]):+}%" if name in c.phases else "" for c in changes)
        rows.append([name, base, *map("{} {:>5}".format, others, shifts)])
    lasts = [{name: metric.last for name, metric in run.summary.metrics.items()} for run in runs]
    metrics = [name for last in lasts for name in last if is_metric(name)]
    metrics.sort(key=lambda name: sum(name not in last for last in lasts))
    for name in section("Last value", metrics):
        rows.append([name, *(figure(last.get(name)) for last in lasts)])
    return rows


def _told_apart(texts: Sequence[str], room: int) -> list[str]:
    """Shorten texts, first by what they all begin with, so that the difference stays in sight."""
    texts = [printable(text) for text in texts]
    cut = min(len(commonprefix(texts)), max(map(len, texts)) - room + 1)  # noqa: RUF071
    return [shorten(f"…{text[cut:]}" if cut > 1 else text, room) for text in texts]
