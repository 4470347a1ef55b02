"""The screen of `explog diff`."""

import difflib
from collections.abc import Iterator, Mapping
from typing import Any

from rich.text import Text

from explog.cli.views.record import value_text
from explog.cli.views.terminal import grid, paragraph, sections, shorten
from explog.logging_core.analysis.record import Record
from explog.logging_core.analysis.units import UNKNOWN
from explog.logging_core.logfile.format import printable
from explog.logging_core.logfile.record import read_content
from explog.logging_core.logfile.values import dotted

_COLORS = {"+": "green", "-": "red", "@": "cyan"}


def diff_lines(old: Record, new: Record, width: int) -> list[Text]:
    runs = (old, new)
    names = [str(run.log if old.log.stem == new.log.stem else run.log.stem) for run in runs]
    has_packages = bool(old.packages and new.packages)
    parts = {
        "Config": [dotted(run.args) for run in runs],
        "Model": [_numbered(run.models) for run in runs],
        "Optimizer": [_numbered(run.optimizers) for run in runs],
        "Packages" if has_packages else "Versions": [
            _packages(run) if has_packages else run.versions for run in runs
        ],
        "Git": [_git(run.git) for run in runs],
    }
    tables, same = [], []
    for title, (before, after) in parts.items():
        if rows := list(_changes(before, after, width // 3)):
            heads = [title, *(shorten(name, width // 3) for name in names)]
            tables.append(grid(heads, rows, width, left=[1, 2]))
        elif before:
            same.append(title.lower())
    notes = [f"The code of {run.log} is not kept: {run.not_kept}." for run in runs if run.not_kept]
    if not notes:
        tables.append(code := list(_code(old, new, names)))
        same += [] if code else ["code"]
        if any(source.masked_lines for run in runs for source in run.sources.values()):
            notes.append("Masked secrets are not compared.")
    notes += [f"The same in both: {', '.join(same)}."] if same else []
    remarks = (line for note in notes for line in paragraph(note, width, style="dim"))
    return sections(*tables, remarks)


def _git(state: Mapping[str, Any]) -> dict[str, Any]:
    return {key: str(value)[:10] if key == "commit" else value for key, value in state.items()}


def _packages(run: Record) -> dict[str, Any]:
    return {"python": run.versions.get("python"), **run.packages}


def _numbered(things: list[dict[str, Any]]) -> dict[str, Any]:
    """Flatten models or optimizers, with a number before the keys of each after the first."""
    return {
        (f"{number}: " if number > 1 else "") + key.removeprefix("settings."): value
        for number, thing in enumerate(things, 1)
        for key, value in dotted(thing).items()
    }


def _changes(old: Mapping[str, Any], new: Mapping[str, Any], room: int) -> Iterator[list[str]]:
    for key in {**old, **new}:
        texts = [
            printable(value_text(side[key])) if key in side else UNKNOWN for side in (old, new)
        ]
        if texts[0] != texts[1] and old.get(key, ...) != new.get(key, ...):
            # Long values go on over further rows, since they may differ anywhere.
            for start in range(0, max(map(len, texts)), room):
                yield ["" if start else key, *(text[start : start + room] for text in texts)]


def _code(old: Record, new: Record, names: list[str]) -> Iterator[Text]:
    """Yield a unified diff."""
    for path in sorted({*old.sources, *new.sources}):
        one, other = old.sources.get(path), new.sources.get(path)
        if one is None or other is None:
            # The other run may have had the file too, and merely not used it.
            yield Text(printable(f"Only {names[0 if one else 1]} used {path}"), "bold")
        elif one.digest != other.digest or not one.digest:
            before, after = read_content(old.store, one), read_content(new.store, other)
            if before is None or after is None:
                yield Text(printable(f"{path} is not kept, and cannot be compared"), "bold")
                continue
            texts = [content.decode(errors="replace").splitlines() for content in (before, after)]
            lines = list(
                difflib.unified_diff(texts[0], texts[1], f"a/{path}", f"b/{path}", lineterm="")
            )
            for index, line in enumerate(lines or [f"{path} differs only in its line ends"]):
                style = "bold" if index < 2 else _COLORS.get(line[:1], "")
                yield Text("\t".join(map(printable, line.split("\t"))), style)
