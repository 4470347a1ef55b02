"""`explog diff`: what differs between the records of two runs."""

import difflib
import json
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import click
from rich.text import Text

from explog.cli.log_path import LOG
from explog.cli.views.terminal import console_for, grid, paragraph, sections, shorten, show
from explog.logging_core.analysis.record import (
    Record,
    data_changes,
    record_of,
    shell_word,
    value_text,
)
from explog.logging_core.analysis.settings import differing_keys
from explog.logging_core.analysis.units import UNKNOWN
from explog.logging_core.log.format import printable
from explog.logging_core.log.record import read_content
from explog.logging_core.log.values import dotted
from explog.logging_core.masking import MASK

_COLORS = {"+": "green", "-": "red", "@": "cyan"}
# What the arguments have in place of data, or of a value that could not be read.
_STAND_INS = ("list", "tuple", "set", "dict", "ListConfig", "DictConfig", "Tensor", "ndarray", "?")


@click.command()
@click.argument("old", metavar="LOG", type=LOG)
@click.argument("new", metavar="LOG", type=LOG)
def command(old: Path, new: Path) -> None:
    """Show what differs between two runs: config, data, model, optimizer, packages and code."""
    console = console_for(sys.stdout)
    show(console, _screen(record_of(old), record_of(new), console.width))


def _screen(old: Record, new: Record, width: int) -> list[Text]:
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
    if not differing_keys(parts["Config"]):
        # A script may read words that no parser has seen, such as `sys.argv[1]`. One that ran
        # without `explog run` has given its config itself.
        if not (old.folder or new.folder):
            parts["Command"] = [{}, {}]
        for run, config in zip(runs, parts.get("Command", parts["Config"]), strict=True):
            config |= (
                {"(command)": " ".join(map(shell_word, run.command[1:]))} if run.command else {}
            )
    tables, same, unknown = [], [], []
    for title, (before, after) in parts.items():
        if rows := list(_changes(before, after, width // 3)):
            heads = [title, *(shorten(name, width // 3) for name in names)]
            tables.append(grid(heads, rows, width, left=[1, 2]))
        hidden = [
            key for key, value in before.items() if _is_hidden(value) and value == after.get(key)
        ]
        unknown += hidden
        if before and not (rows or hidden):
            same.append(title.lower())
    changes = map(printable, data_changes(old, new))
    tables.append([line for text in changes for line in paragraph(text, width, style="bold")])
    notes = [f"The code of {run.log} is not kept: {run.not_kept}." for run in runs if run.not_kept]
    if not notes:
        tables.append(code := list(code_diff(old, new, names)))
        sources = (source for run in runs for source in run.sources.values())
        masked = sorted({source.path for source in sources if source.masked_lines})
        unknown += [f"the secrets in {path}" for path in masked]
        same += [] if code or masked else ["code"]
    if unknown:
        notes.append(f"Masked or not kept, and so not compared: {printable(', '.join(unknown))}.")
    notes += [f"The same in both: {', '.join(same)}."] if same else []
    remarks = (line for note in notes for line in paragraph(note, width, style="dim"))
    return sections(*tables, remarks)


def _is_hidden(value: Any) -> bool:
    """Tell whether different values may have been recorded as this one."""
    return MASK in str(value) or value in _STAND_INS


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
    for key in differing_keys([old, new]):
        pair = old.get(key, ...), new.get(key, ...)
        texts = [UNKNOWN if value is ... else printable(value_text(value)) for value in pair]
        if texts[0] == texts[1]:  # As for 1 and "1".
            texts = [UNKNOWN if value is ... else json.dumps(value) for value in pair]
        # Long values go on over further rows, since they may differ anywhere.
        for start in range(0, max(map(len, texts)), room):
            yield ["" if start else key, *(text[start : start + room] for text in texts)]


def code_diff(old: Record, new: Record, names: list[str]) -> Iterator[Text]:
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
