"""What a run was made of: its command, configuration, code and packages."""

import json
import os
import shlex
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from explog.logging_core.analysis.units import size
from explog.logging_core.importers import open_reader, run_files
from explog.logging_core.log.entries import Event, Rows
from explog.logging_core.log.events import Data
from explog.logging_core.log.format import STEP, is_metric
from explog.logging_core.log.paths import record_folder
from explog.logging_core.log.reader import RunInfo, RunReader
from explog.logging_core.log.record import SOURCES, Source, read_packages, read_sources
from explog.logging_core.log.values import dotted


@dataclass(frozen=True)
class Evaluation:
    """A job that was appended to a run, and did not train."""

    command: list[str]
    folder: str | None
    args: dict[str, Any]
    start_time: float | None
    git: dict[str, Any]
    status: str
    error: str | None
    scores: dict[int, dict[str, Any]]
    """By step."""


@dataclass(frozen=True)
class Record:
    """See docs/record.md. `store` is the run's folder under `.explog/`, which may not exist."""

    log: Path = field(repr=False)
    store: Path = field(repr=False)
    args: dict[str, Any]
    note: str | None
    command: list[str]
    folder: str | None
    import_path: list[str] = field(repr=False)
    host: str | None
    start_time: float | None
    git: dict[str, Any]
    optimizers: list[dict[str, Any]]
    models: list[dict[str, Any]]
    versions: dict[str, Any]
    packages: dict[str, str]
    data: dict[str, Data]
    sources: dict[str, Source]
    changed_sources: list[str]
    """The files that the run used in more than one form, as after `--append`. The last is kept."""
    not_kept: str | None
    """Why there are no sources and no output."""


def record_of(log: Path, info: RunInfo | None = None) -> Record:
    """Return the record of the run that `log` belongs to. `info` saves reading its first rank."""
    log = next(iter(run_files(log).values()))
    if info is None:
        info = open_reader(log, keep_frames=True).skip_rows()
    facts = info.facts
    store = record_folder(log.resolve(), facts.get("experiment_id") or "none")
    listed = read_sources(store)
    sources = {source.path: source for source in listed}
    return Record(
        log=log,
        store=store,
        args=info.args,
        note=facts.get("note") or None,
        command=facts.get("job_command") or facts.get("command", []),
        folder=facts.get("folder"),
        import_path=facts.get("import_path") or [],
        host=facts.get("host"),
        start_time=facts.get("start_time"),
        git=facts.get("git") or {},
        optimizers=facts.get("optimizers", []),
        models=facts.get("models", []),
        versions=facts.get("versions", {}),
        packages=read_packages(store),
        data=facts.get("data") or {},
        sources=dict(sorted(sources.items())),
        changed_sources=sorted({s.path for s in listed if s.digest != sources[s.path].digest}),
        not_kept=_why_not_kept(facts, store),
    )


def data_changes(old: Record, new: Record) -> Iterator[str]:
    """Say which of the files and folders that both runs name were not the same."""
    args = dotted(old.args), dotted(new.args)
    for key in sorted(old.data.keys() & new.data.keys()):
        before, after = old.data[key], new.data[key]
        setting, _, index = key.rstrip("]").partition("[")
        if (value := args[0].get(setting)) != args[1].get(setting):
            continue
        paths = dict(enumerate(value)) if isinstance(value, list) and index.isdigit() else {}
        name = f"{value_text(paths.get(int(index)) if paths else value)} ({setting})"
        if before.get("checksum") != after.get("checksum"):
            sizes = [size(each["bytes"]) for each in (before, after) if each.get("bytes")]
            yield f"{name} has changed" + (", from {} to {}." if len({*sizes}) > 1 else ".").format(
                *sizes
            )
        elif not before.get("is_whole") and before.get("modified") != after.get("modified"):
            yield f"{name} may have changed: it was written to, and is too large to compare whole."


def evaluations_of(log: Path, info: RunInfo) -> list[Evaluation]:
    """Return the evaluations in the log of rank 0, of which `info` has been read."""
    reader = RunReader(log)
    scores: dict[int, dict[int, dict[str, Any]]] = defaultdict(lambda: defaultdict(dict))
    for entry in reader.update() if info.evaluations else ():
        if isinstance(entry, Rows) and reader.info.is_evaluating:
            for row in entry.decode():
                if isinstance(row, dict) and isinstance(step := row.get(STEP), int):
                    values = {name: cell for name, cell in row.items() if is_metric(name)}
                    scores[len(reader.info.evaluations)][step].update(values)
        elif isinstance(entry, Event) and entry.kind == "evaluation":
            scores.pop(len(reader.info.evaluations), None)  # Those of a job that then trained.
    return [
        Evaluation(
            command=job.facts.get("command", []),
            folder=job.facts.get("folder"),
            args=job.args,
            start_time=job.facts.get("start_time"),
            git=job.facts.get("git") or {},
            status=job.status(log)
            if job is reader.info.job
            else (job.end or {}).get("status", "incomplete"),
            error=(job.end or {}).get("error"),
            scores=dict(scores[number]),
        )
        for number, job in enumerate(reader.info.evaluations, 1)
    ]


def value_text(value: Any) -> str:
    return value if isinstance(value, str) and value else json.dumps(value, ensure_ascii=False)


def rerun_words(command: list[str]) -> list[str]:
    """Return the words, quoted for a shell, that run a recorded command under explog again."""
    is_own_python = os.path.dirname(command[0]) == os.path.dirname(sys.executable)
    names_code = "".join(command[1:2]).endswith(".py") or command[1:2] == ["-m"]
    is_script = "python" in os.path.basename(command[0]) and names_code
    is_taken = any(word.partition("=")[0] in ("--", "--name", "--sink") for word in command)
    words = command[1:] if is_own_python and is_script and not is_taken else ["--", *command]
    return ["explog", "run", *map(shell_word, words)]


def shell_word(word: str) -> str:
    """Quote a word so that it can be shown and pasted, also with a newline or a tab in it."""
    if word.isprintable():
        return shlex.quote(word)
    escapes = {"\n": r"\n", "\t": r"\t", "'": r"\'", "\\": r"\\"}

    def spelled(character: str) -> str:
        data = character.encode(errors="replace" if character < "\udc80" else "surrogateescape")
        return character if character.isprintable() else "".join(rf"\x{b:02x}" for b in data)

    return f"$'{''.join(escapes.get(character) or spelled(character) for character in word)}'"


def _why_not_kept(facts: Mapping[str, Any], store: Path) -> str | None:
    if "snapshot" not in facts:
        return "this log was written without `explog run`, or by an earlier release"
    if not facts["snapshot"]:
        return "the run was started with --no-snapshot"
    if os.path.exists(store / SOURCES):
        return None
    if os.path.exists(store.parents[1] / "ids" / store.name):
        return "the run ended before any of its Pythons had logged anything"
    return "its .explog/ folder is not beside the log"
