"""The screen of `explog show`."""

import json
import os
import shlex
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from rich.text import Text

from explog.cli.views.summary import headline
from explog.cli.views.tables import metric_table
from explog.cli.views.terminal import grid, paragraph, shorten
from explog.logging_core.analysis.record import Record, rerun_command
from explog.logging_core.analysis.summary import Summary
from explog.logging_core.analysis.units import counted, quantity, size
from explog.logging_core.logfile.format import printable
from explog.logging_core.logfile.meanings import result_column
from explog.logging_core.logfile.values import dotted

_LABEL_WIDTH = 11
_LAST_CHECKPOINTS = 5


def record_lines(summary: Summary, record: Record, width: int) -> list[Text]:
    sections = [
        headline(summary, width),
        list(_facts(summary, record, width)),
        metric_table(summary, width, everything=False),
        _checkpoints(summary, width),
        [Text(printable(line)) for line in (summary.traceback or "").expandtabs().splitlines()],
    ]
    return [line for section in sections if section for line in (Text(), *section)][1:]


def value_text(value: Any) -> str:
    return value if isinstance(value, str) and value else json.dumps(value, ensure_ascii=False)


def _commit(git: Mapping[str, Any]) -> str | None:
    changes = ", with uncommitted changes" if git.get("dirty") else ""
    return f"{str(git.get('commit'))[:10]} on {git.get('branch')}{changes}" if git else None


def _facts(summary: Summary, record: Record, width: int) -> Iterator[Text]:
    def labelled(label: str, *texts: str | None) -> Iterator[Text]:
        for index, text in enumerate(filter(None, texts)):
            yield from paragraph(text, width, _label("" if index else label))

    yield from labelled("Tags", ", ".join(summary.tags))
    yield from labelled("Note", record.note)
    with suppress(OverflowError, ValueError, OSError):
        if record.start_time:
            when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(record.start_time))
            yield from labelled("Started", f"{when} on {record.host}" if record.host else when)
    # These are not wrapped, so that they can be copied.
    if record.folder:
        yield _label("Folder") + printable(shlex.quote(record.folder))
    if record.command:
        yield _label("Command") + printable(rerun_command(record.command))
    yield from _packed("Config", _pairs(record.args), width)
    for model in record.models:
        count = model.get("parameters")
        parameters = f", {counted(count, 'parameter')}" if isinstance(count, int) else ""
        yield from labelled("Model", f"{model.get('class')}{parameters}")
    for optimizer in record.optimizers:
        items = [str(optimizer.get("class")), *_pairs(optimizer.get("settings"))]
        yield from _packed("Optimizer", items, width)
    yield from labelled("Commit", _commit(record.git))
    yield from labelled("Code", *_code(record))
    versions = [f"{name} {version}" for name, version in record.versions.items()]
    installed = [f"({len(record.packages):,} installed)"] if record.packages else []
    yield from _packed("Packages", versions + installed, width)


def _code(record: Record) -> Iterator[str]:
    if record.not_kept:
        yield f"Sources and output are not kept: {record.not_kept}."
    if kept := [source.path for source in record.sources.values() if source.digest]:
        kept.sort(key=lambda name: (name not in record.command, name.count("/")))
        names = ", ".join(os.path.basename(n) if n.startswith("..") else n for n in kept[:4])
        yield names + (f" and {len(kept) - 4:,} more" if kept[4:] else "")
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
        [
            _from_here(each.path),
            quantity(each.step),
            size(each.bytes),
            "gone" * (each not in present),
        ]
        for each in shown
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
    flat = dotted(values) if isinstance(values, dict) else {}
    return [f"{key}={value_text(value)}" for key, value in flat.items()]


def _packed(label: str, items: Iterable[str], width: int) -> Iterator[Text]:
    """Fill lines with items, which are split only if they are longer than a line."""
    room = width - _LABEL_WIDTH
    lines: list[str] = []
    for item in (shorten(printable(item), 3 * room) for item in items):
        if lines and Text(f"{lines[-1]}  {item}").cell_len <= room:
            lines[-1] += f"  {item}"
        else:
            lines.append(item)
    for index, line in enumerate(lines):
        yield from paragraph(line, width, _label("" if index else label))


def _label(label: str) -> Text:
    return Text.assemble((label.ljust(_LABEL_WIDTH), "dim"))
