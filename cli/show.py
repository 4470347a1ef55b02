"""`explog show`: the record of a run on a screen, its output, and its sources as they were."""

import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import click
from rich.text import Text

from explog.cli.log_path import LOG, json_option, load_with_progress
from explog.cli.views.media_files import write_media
from explog.cli.views.summary import headline, metric_table
from explog.cli.views.terminal import (
    console_for,
    fill,
    grid,
    labelled,
    paragraph,
    sections,
    shorten,
    show,
)
from explog.logging_core.analysis.listed import listed
from explog.logging_core.analysis.origins import Origin, checkpoints_at, origins_of
from explog.logging_core.analysis.record import (
    Evaluation,
    Record,
    evaluations_of,
    record_of,
    rerun_words,
    shell_word,
    value_text,
)
from explog.logging_core.analysis.run import Run
from explog.logging_core.analysis.summary import Summary, as_json, strict_json, summarize
from explog.logging_core.analysis.units import counted, figure, local_time, quantity, size, some_of
from explog.logging_core.errors import LogError, UsageError
from explog.logging_core.guard import say
from explog.logging_core.log.format import is_metric, printable
from explog.logging_core.log.paths import home, rank_path, run_files
from explog.logging_core.log.record import OUTPUT, content_path, mode_for_copy, read_content
from explog.logging_core.log.values import dotted
from explog.logging_core.masking import MASK
from explog.logging_core.names import plain_name
from explog.logging_core.ranking import result_column

_OF_THE_SUMMARY = (
    *("name", "experiment_id", "tags", "status", "exit_code", "signal", "error", "traceback"),
    *("steps", "result", "checkpoints"),
)

_LABEL_WIDTH = 11
_LAST_CHECKPOINTS = _MOST_STEPS = 5
_MOST_FILES = 4


@click.command()
@click.argument("log", metavar="LOG|CHECKPOINT", type=LOG)
@json_option
@click.option("--output", is_flag=True, help="Print what the script printed.")
@click.option(
    "--code",
    metavar="DIR",
    type=click.Path(path_type=Path),
    help="Write the run's sources into this new or empty folder.",
)
@click.option(
    "--media",
    metavar="DIR",
    type=click.Path(path_type=Path),
    help="Write its pictures, histograms, text and tables into this new or empty folder.",
)
def command(
    log: Path, json_output: bool, output: bool, code: Path | None, media: Path | None
) -> None:
    """Show what a run was: its command, config, code, best values, checkpoints and end.

    Given a checkpoint, show the run and step that saved it.
    """
    if json_output + output + (code is not None) + (media is not None) > 1:
        raise UsageError("give only one of --json, --output, --code and --media")
    if (new := code or media) and os.path.lexists(new) and (not new.is_dir() or os.listdir(new)):
        raise UsageError(f"{new} is not an empty folder; name a new one")
    if origins := _origins(log):
        log = Path(origins[0].log)
    if output:
        _print_output(log, record_of(log))
    elif code is not None:
        _restore(record_of(log), code)
    elif media is not None:
        click.echo(write_media(load_with_progress(log), media))
    else:
        run = load_with_progress(log)
        summary, record = summarize(run), record_of(log, run.ranks[0].info)
        evaluations = evaluations_of(record.log, run.ranks[0].info)
        if json_output:
            fields = {name: getattr(summary, name) for name in _OF_THE_SUMMARY}
            fields["metrics"] = listed(log, run, summary.metrics).metrics
            fields["checkpoints"] = [as_json(c) | {"state": c.state} for c in summary.checkpoints]
            fields |= {"evaluations": evaluations, "origins": origins}
            click.echo(strict_json(fields | as_json(record)))
        else:
            console = console_for(sys.stdout)
            saved = (line for each in origins for line in _origin(each, run, console.width))
            show(console, sections(saved, _screen(summary, record, evaluations, console.width)))


def _origins(path: Path) -> list[Origin]:
    """Return the runs that saved a checkpoint, or nothing if the path is a log."""
    files = checkpoints_at(path)
    origins = origins_of(files, dict.fromkeys([home(), Path()])) if files else []
    # A folder with checkpoints in it may be another tool's run.
    if files == [path] and not origins:
        raise LogError(
            f"no run below {home().resolve()} has saved {path}; "
            "if your runs are elsewhere, set EXPLOG_DIR to their folder"
        )
    return origins


def _origin(origin: Origin, run: Run, width: int) -> list[Text]:
    text = f"{origin.file} was saved by {origin.log} at step {quantity(origin.step)}"
    if os.path.realpath(origin.saved_as) != os.path.realpath(origin.file):
        text += f", as {_from_here(origin.saved_as)}"
    name = run.judge.deciding(filter(is_metric, run.values.names))
    is_shown = Path(origin.log) == run.ranks[0].path
    scores = dict(zip(*run.judge.curve(name), strict=True)) if name and is_shown else {}
    if origin.abandoned:
        text += ". The run was later resumed from an earlier step"
    elif name and origin.step in scores:
        text += f", where {plain_name(name)} was {figure(scores[origin.step])}"
    return list(paragraph(printable(f"{text}."), width, style="bold"))


def _screen(
    summary: Summary, record: Record, evaluations: list[Evaluation], width: int
) -> list[Text]:
    return sections(
        headline(summary, width),
        _facts(summary, record, width),
        metric_table(summary, width, everything=False),
        _checkpoints(summary, width),
        *(_evaluation(each, record, width) for each in evaluations),
        [Text(printable(line)) for line in (summary.traceback or "").expandtabs().splitlines()],
    )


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
    if when := local_time(record.start_time):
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


def _evaluation(job: Evaluation, record: Record, width: int) -> Iterator[Text]:
    room = width - _LABEL_WIDTH
    status = "" if job.status == "finished" else ": ".join(filter(None, [job.status, job.error]))
    heading = ", ".join(filter(None, [local_time(job.start_time), status]))
    yield from labelled("Evaluated", printable(heading), width, _LABEL_WIDTH)
    if job.folder and job.folder != record.folder:
        yield from _for_a_shell("Folder", [shell_word(job.folder)], room)
    if job.command:
        words = list(map(shell_word, [os.path.basename(job.command[0]), *job.command[1:]]))
        yield from _for_a_shell("Command", words, room)
    for step, scores in list(job.scores.items())[-_MOST_STEPS:]:
        named = {plain_name(name): value for name, value in scores.items()}
        pairs = (f"{k}={figure(v) if isinstance(v, float) else v}" for k, v in named.items())
        text = shorten(printable("  ".join(pairs)), 3 * room)
        yield from labelled("", f"step {step:,}: {text}", width, _LABEL_WIDTH)
    if (hidden := len(job.scores) - _MOST_STEPS) > 0:
        yield from labelled(
            "", f"and {counted(hidden, 'step')} more; --json lists them", width, _LABEL_WIDTH
        )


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
    name = summary.result or result_column(summary.metrics)
    best = summary.metrics[name].best_step if name else None
    stepped = [each for each in saved if each.step is not None and best is not None]
    stepped.sort(key=lambda each: abs((each.step or 0) - (best or 0)))
    present = next((each for each in stepped if each.state == "present"), None)
    nearest = present or next((each for each in stepped if each.state == "gone"), None)
    lost = [each for each in stepped[:1] if each.state == "overwritten"]
    shown = [each for each in saved if each in (nearest, *lost, *saved[-_LAST_CHECKPOINTS:])]
    rows = [
        [_from_here(c.path), quantity(c.step), size(c.bytes), c.state.removeprefix("present")]
        for c in shown
    ]
    lines = grid(["Checkpoint", "step", "size", ""], rows, width)
    if hidden := len(saved) - len(shown):
        lines.append(Text(f"and {hidden:,} more; --json lists them", "dim"))
    for path in (_from_here(each.path) for each in lost):
        text = f"{path} no longer holds this run's weights; `explog show` of it says whose."
        lines += paragraph(printable(text), width, style="yellow")
    if nearest is not None:
        parts = *f"Nearest the best {name} (step {best:,}):".split(), _from_here(nearest.path)
        lines += (Text(line, "bold") for line in fill(map(printable, parts), width))
    return lines


def _from_here(path: str) -> str:
    return path.removeprefix(os.getcwd() + os.sep)


def _pairs(values: object) -> list[str]:
    return [
        f"{key}={value_text(value)}"
        for key, value in dotted(values if isinstance(values, dict) else {}).items()
    ]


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
