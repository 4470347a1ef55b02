"""The screen of `explog show`."""

import json
import os
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from rich.text import Text

from explog.cli.views.summary import headline
from explog.cli.views.tables import metric_table
from explog.cli.views.terminal import fill, grid, labelled, sections, shorten
from explog.logging_core.analysis.fields import mapping
from explog.logging_core.analysis.record import Record, rerun_words, shell_word
from explog.logging_core.analysis.summary import Summary
from explog.logging_core.analysis.units import counted, quantity, size, some_of
from explog.logging_core.log.format import printable
from explog.logging_core.log.values import dotted
from explog.logging_core.names import result_column

_LABEL_WIDTH = 11
_LAST_CHECKPOINTS = 5
_MOST_FILES = 4


def record_lines(summary: Summary, record: Record, width: int) -> list[Text]:
    return sections(
        headline(summary, width),
        _facts(summary, record, width),
        metric_table(summary, width, everything=False),
        _checkpoints(summary, width),
        [Text(printable(line)) for line in (summary.traceback or "").expandtabs().splitlines()],
    )


def value_text(value: Any) -> str:
    return value if isinstance(value, str) and value else json.dumps(value, ensure_ascii=False)


def _commit(git: Mapping[str, Any]) -> str | None:
    changes = ", with uncommitted changes" if git.get("dirty") else ""
    return f"{str(git.get('commit'))[:10]} on {git.get('branch')}{changes}" if git else None


def _facts(summary: Summary, record: Record, width: int) -> Iterator[Text]:
    room = width - _LABEL_WIDTH

    def wrapped(label: str, *texts: str | None) -> Iterator[Text]:
        for index, text in enumerate(filter(None, texts)):
            yield from labelled("" if index else label, text, width, _LABEL_WIDTH)

    def packed(label: str, items: Iterable[str]) -> Iterator[Text]:
        short = (shorten(printable(item), 3 * room) for item in items)
        return wrapped(label, *fill(short, room, gap="  "))

    yield from wrapped("Tags", ", ".join(summary.tags))
    yield from wrapped("Note", record.note)
    with suppress(OverflowError, ValueError, OSError):
        if record.start_time:
            when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(record.start_time))
            yield from wrapped("Started", f"{when} on {record.host}" if record.host else when)
    if record.folder:
        yield from _for_a_shell("Folder", [shell_word(record.folder)], room)
    if record.command:
        yield from _for_a_shell("Command", rerun_words(record.command), room)
    yield from packed("Config", _pairs(record.args))
    for model in record.models:
        count = model.get("parameters")
        parameters = f", {counted(count, 'parameter')}" if isinstance(count, int) else ""
        yield from wrapped("Model", f"{model.get('class')}{parameters}")
    for optimizer in record.optimizers:
        settings = _pairs(optimizer.get("settings"))
        yield from packed("Optimizer", [str(optimizer.get("class")), *settings])
    yield from wrapped("Commit", _commit(record.git))
    yield from wrapped("Code", *_code(record))
    versions = [f"{name} {version}" for name, version in record.versions.items()]
    installed = [f"({len(record.packages):,} installed)"] if record.packages else []
    yield from packed("Packages", versions + installed)


def _for_a_shell(label: str, words: list[str], room: int) -> Iterator[Text]:
    """Break only between words, and with a backslash, so that the lines can be pasted."""
    lines = " \\\n".join(fill(map(printable, words), room - 2)).split("\n")
    for index, line in enumerate(lines):
        yield Text.assemble((("" if index else label).ljust(_LABEL_WIDTH), "dim"), line)


def _code(record: Record) -> Iterator[str]:
    if record.not_kept:
        yield f"Sources and output are not kept: {record.not_kept}."
    if kept := [source.path for source in record.sources.values() if source.digest]:
        kept.sort(key=lambda name: (name not in record.command, name.count("/")))
        yield some_of([os.path.basename(n) if n.startswith("..") else n for n in kept], _MOST_FILES)
    for what, paths in (
        ("Secrets are masked in", [s.path for s in record.sources.values() if s.masked_lines]),
        ("Not kept:", [s.path for s in record.sources.values() if s.left_out]),
        ("Changed during the run, and kept as last used:", record.changed_sources),
    ):
        if paths:
            yield f"{what} {shorten(', '.join(paths), 200)}"


def _checkpoints(summary: Summary, width: int) -> list[Text]:
    """Show the last few, and the one nearest the best step among those that still exist."""
    if not (saved := summary.checkpoints):
        return []
    name = result_column(summary.metrics)
    best = summary.metrics[name].best_step if name else None
    present = [each for each in saved if os.path.exists(each.path)]
    nearest = None
    if best is not None and (stepped := [c for c in present or saved if c.step is not None]):
        nearest = min(stepped, key=lambda each: abs((each.step or 0) - best))
    shown = [each for each in saved if each is nearest or each in saved[-_LAST_CHECKPOINTS:]]
    rows = [
        [_from_here(c.path), quantity(c.step), size(c.bytes), "" if c in present else "gone"]
        for c in shown
    ]
    lines = grid(["Checkpoint", "step", "size", ""], rows, width)
    if hidden := len(saved) - len(shown):
        lines.append(Text(f"and {hidden:,} more; --json lists them", "dim"))
    if nearest is not None:
        text = f"Nearest the best {name} (step {best:,}): {_from_here(nearest.path)}"
        lines.append(Text(printable(text), "bold"))
    return lines


def _from_here(path: str) -> str:
    return path.removeprefix(os.getcwd() + os.sep)


def _pairs(values: object) -> list[str]:
    return [f"{key}={value_text(value)}" for key, value in dotted(mapping(values)).items()]
