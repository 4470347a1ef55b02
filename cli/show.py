"""`explog show`."""

import json
import os
import re
import sys
from pathlib import Path

import click

from explog.cli.log_path import LOG
from explog.cli.views.progress import load_with_progress
from explog.cli.views.record import record_lines
from explog.cli.views.terminal import console_for, show
from explog.logging_core.analysis.listing import listed
from explog.logging_core.analysis.record import Record, record_of, rerun_words, shell_word
from explog.logging_core.analysis.summary import as_json, summarize
from explog.logging_core.analysis.units import counted
from explog.logging_core.errors import LogError, UsageError
from explog.logging_core.guard import say
from explog.logging_core.log.format import printable
from explog.logging_core.log.paths import rank_path, run_files
from explog.logging_core.log.record import OUTPUT, content_path, mode_for_copy, read_content
from explog.logging_core.masking import MASK

_OF_THE_SUMMARY = (
    *("name", "experiment_id", "tags", "status", "exit_code", "signal", "error", "traceback"),
    *("steps", "checkpoints"),
)


@click.command()
@click.argument("log", type=LOG)
@click.option("--json", "json_output", is_flag=True, help="Print strict JSON, for programs.")
@click.option("--output", is_flag=True, help="Print what the script printed.")
@click.option(
    "--code",
    metavar="DIR",
    type=click.Path(path_type=Path),
    help="Write the run's sources into this new or empty folder.",
)
def command(log: Path, json_output: bool, output: bool, code: Path | None) -> None:
    """Show what a run was: its command, config, code, best values, checkpoints and end."""
    if json_output + output + (code is not None) > 1:
        raise UsageError("give only one of --json, --output and --code")
    if output:
        _print_output(log, record_of(log))
    elif code is not None:
        _restore(record_of(log), code)
    else:
        run = load_with_progress(log)
        summary, record = summarize(run), record_of(log, run.ranks[0].info)
        if json_output:
            fields = {name: getattr(summary, name) for name in _OF_THE_SUMMARY}
            fields["metrics"] = listed(log, run, summary.metrics).metrics
            click.echo(json.dumps(as_json(fields) | as_json(record), indent=2, allow_nan=False))
        else:
            console = console_for(sys.stdout)
            show(console, record_lines(summary, record, console.width))


def _print_output(log: Path, record: Record) -> None:
    rank = next(rank for rank, path in run_files(log).items() if path == log)
    path = rank_path(record.store / OUTPUT, rank)
    if path.exists() and not os.access(path, os.R_OK):
        raise LogError(f"the output of {log} is its owner's alone; ask them to chmod +r {path}")
    if path.exists():
        text = path.read_text(errors="replace")
        click.echo(re.sub(r"[^\n\t -~]+", lambda match: printable(match[0]), text), nl=False)
    elif record.not_kept:
        raise LogError(f"the output of {log} is not kept: {record.not_kept}")
    else:
        say(f"the script of {log} printed nothing")


def _restore(record: Record, target: Path) -> None:
    if not record.sources:
        reason = record.not_kept or "the script had no files of its own"
        raise LogError(f"the sources of {record.log} are not kept: {reason}")
    if os.path.lexists(target) and (not target.is_dir() or any(target.iterdir())):
        raise UsageError(f"{target} is not an empty folder; name a new one")
    # Files may lie above the working folder. The target stands for the folder that holds them all.
    folder = os.path.abspath(record.folder or os.sep)
    paths = {name: os.path.normpath(os.path.join(folder, name)) for name in record.sources}
    top = os.path.commonpath([folder, *map(os.path.dirname, paths.values())])
    working = target / os.path.relpath(folder, top)
    working.mkdir(parents=True, exist_ok=True)
    lost = []
    for name, source in record.sources.items():
        if (content := read_content(record.store, source)) is None:
            reason = source.left_out or "it is gone from .explog/, or you may not read it"
            say(f"{printable(name)} is not kept: {reason}")
            lost.append(source)
            continue
        path = target / os.path.relpath(paths[name], top)
        path.parent.mkdir(parents=True, exist_ok=True)
        mode = source.mode & mode_for_copy(content_path(record.store, source.copy), path.parent)
        path.touch(mode | (mode & 0o444) >> 2 if content.startswith(b"#!") else mode)
        path.write_bytes(content)
        if source.masked_lines:
            lines = ", ".join(map(str, source.masked_lines))
            say(f"{printable(path)} has *** for a secret, to be filled in, on line {lines}")
    click.echo(f"Wrote {counted(len(paths) - len(lost), 'file')} to {printable(target)}.")
    if record.command:
        restored = {path: name for name, path in paths.items() if record.sources[name].digest}
        restored |= {word: s.path for s in record.sources.values() if s.digest for word in s.words}
        again = _command_in(working, record, restored)
        if MASK in again:
            say(f"the command has {MASK} for a secret, to be filled in")
        click.echo(f"Data files are not among them. To run it again:\n  {printable(again)}")
    if any(not source.left_out for source in lost):
        sys.exit(1)


def _command_in(working: Path, record: Record, restored: dict[str, str]) -> str:
    """Return the command for the restored files. An absolute path would run today's file."""
    parts = (word.rpartition("=") for word in record.command)
    words = [option + equals + restored.get(value, value) for option, equals, value in parts]
    if "/" in record.command[0] and "/" not in words[0]:  # Or it would be looked for on PATH.
        words[0] = f"./{words[0]}"
    folders = (os.path.abspath(working / name) for name in record.import_path)
    variable = f"PYTHONPATH={shell_word(':'.join(folders))} " if record.import_path else ""
    return f"cd {shell_word(str(working))} && {variable}{' '.join(rerun_words(words))}"
