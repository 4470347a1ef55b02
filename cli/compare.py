"""`explog compare`: its screen, and its gate for CI."""

import sys
from collections.abc import Iterator, Sequence
from os.path import commonprefix
from pathlib import Path

import click
from rich.text import Text

from explog.cli.log_path import LOG, json_option, load_with_progress
from explog.cli.views.terminal import console_for, grid, paragraph, shorten, show
from explog.logging_core.analysis.comparison import Change, ComparedRun, compare, gate
from explog.logging_core.analysis.summary import strict_json
from explog.logging_core.analysis.units import UNKNOWN, duration, figure, quantity
from explog.logging_core.errors import UsageError
from explog.logging_core.guard import say
from explog.logging_core.log.format import is_metric, printable

_GATE_HELP = "Exit 1 if throughput is clearly more than PERCENT lower, or cannot be judged."
_GATE_MESSAGES = {
    "passed": "the gate passed: {0.name} is at most {1:g}% lower in throughput",
    "failed": "the gate failed: {0.name} is more than {1:g}% lower in throughput",
    "unclear": "the gate passed, but {0.name} may be over {1:g}% lower; longer runs would tell",
    "unjudged": "the gate cannot be judged, and so fails. {2}",
}

_COLORS = {"faster": "green", "slower": "red"}
_CAVEAT = "Intervals cover the noise within runs. One run each cannot show the noise between runs."
# Beside the base and a column of names, this many runs fit in 80 columns.
_RUNS_ABREAST, _NAME_WIDTH = 3, 18


@click.command()
@click.argument("base", type=LOG)
@click.argument("other", type=LOG, nargs=-1, required=True)
@json_option
@click.option("--fail-if-slower", "percent", type=float, metavar="PERCENT", help=_GATE_HELP)
def command(base: Path, other: tuple[Path, ...], json_output: bool, percent: float | None) -> None:
    """Set runs side by side, and say how much faster or slower than BASE each is."""
    if percent is not None and not 0 <= percent < 100:
        raise UsageError(f"--fail-if-slower takes a percentage from 0 to below 100, not {percent}")
    runs, changes = compare(map(load_with_progress, (base, *other)))
    gates = [] if percent is None else [gate(change, percent) for change in changes]
    if json_output:
        click.echo(strict_json({"runs": runs, "changes": changes, "gates": gates}))
    else:
        console = console_for(sys.stdout)
        show(console, _screen(runs, changes, console.width))
    for change, result in zip(changes, gates, strict=False):
        why = change.unfinished or change.sentence
        say(printable(_GATE_MESSAGES[result].format(change, percent, why)))
    sys.exit(int("failed" in gates or "unjudged" in gates))


def _screen(runs: Sequence[ComparedRun], changes: Sequence[Change], width: int) -> Iterator[Text]:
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
    return [each.message for each in run.summary.findings if each.is_error]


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
        times = (_time_and_change(name, *pair) for pair in zip(runs[1:], changes, strict=True))
        rows.append([name, duration(runs[0].phases.get(name)), *times])
    summaries = [run.summary for run in runs]
    for name in section("Result", [each.result for each in summaries if each.result]):
        bests = (each.metrics[name].best if name in each.metrics else None for each in summaries)
        rows.append([name, *map(figure, bests)])
    lasts = [{name: metric.last for name, metric in run.summary.metrics.items()} for run in runs]
    own = ((name, run.summary) for run in runs for name in run.summary.metrics)
    metrics = [name for name, summary in own if is_metric(name) and name not in summary.repeats]
    metrics.sort(key=lambda name: sum(name not in last for last in lasts))
    for name in section("Last value", metrics):
        rows.append([name, *(figure(last.get(name)) for last in lasts)])
    return rows


def _time_and_change(phase: str, run: ComparedRun, change: Change) -> str:
    time = duration(run.phases.get(phase))
    shift = f"{round(100 * change.phases[phase]):+}%" if phase in change.phases else UNKNOWN
    return f"{time} {shift:>5}" if change.phases else time


def _told_apart(texts: Sequence[str], room: int) -> list[str]:
    """Shorten texts, first by what they all begin with, so that the difference stays in sight."""
    texts = [printable(text) for text in texts]
    cut = min(len(commonprefix(texts)), max(map(len, texts)) - room + 1)  # noqa: RUF071
    return [shorten(f"…{text[cut:]}" if cut > 1 else text, room) for text in texts]
