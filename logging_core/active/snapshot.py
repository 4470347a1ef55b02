"""Stores the project's files and the list of packages, once a run has a log."""

import os
import re
import sys
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from explog.logging_core import masking
from explog.logging_core.active.project import Project, file_of
from explog.logging_core.log.paths import record_folder
from explog.logging_core.log.record import (
    PUBLIC,
    Source,
    add_sources,
    content_path,
    digest_of,
    masked,
    mode_for_copy,
    write_packages,
)

# Code that is run without an import, and config files that are opened for reading.
_READ_BY_NAME = rb"""(?x)
    \( (?: (?<=open\() | (?<=load\() | (?<=read\() | (?<=run_path\() | (?<=config_file\()
         | (?<=Path\() (?=[^()\n]*\)\.read_) )
    \s* ["'] ( [\w./-]+ \.(?:py|json|ya?ml|toml|ini|cfg|gin) ) ["'] (?!,\s*(?:mode=)?["'][wax])"""
_RULES_CHANGED = os.stat(masking.__file__).st_mtime

_searched: set[str] = set()
"""The digests of the contents in which this process has found no secret."""


def learn_secrets(project: Project, log: Path) -> None:
    """Search the sources before a log is written, whose arguments may hold their secrets."""
    _add_read_by_name(project)
    for path in list(project.files):
        _copy_of(project, record_folder(log, "any"), path)


def store(project: Project, record: Path, with_sources: bool) -> None:
    """Fill a run's record folder. Files that the script imports later follow at once."""
    project.on_file = lambda path: None
    record.mkdir(parents=True, exist_ok=True)
    write_packages(record, installed_packages())
    if with_sources:
        project.add(os.path.join(project.folder, ".project-root"))  # rootutils fails without it.
        project.on_file = lambda path: _store_files(project, record, [path])
        _store_files(project, record, list(project.files))


def import_path(project: Project) -> list[str]:
    """Return the folders, besides the script's own, from which the project was imported.

    Without them, restored code would import today's files through an editable install.
    """
    folders = set()
    for name, module in list(sys.modules.items()):
        if (file := file_of(module)) and (path := project.place_of(file)) in project.files:
            ending = os.sep + name.replace(".", os.sep)
            if (stem := path.removesuffix("/__init__.py").removesuffix(".py")).endswith(ending):
                folders.add(stem.removesuffix(ending))
    script = os.path.dirname(os.path.realpath(file_of(sys.modules.get("__main__")) or "any"))
    return sorted(os.path.relpath(folder, project.folder) for folder in folders - {script})


def installed_packages() -> dict[str, str]:
    """Take versions from the names of folders, since `importlib.metadata` needs 0.1 s and more."""
    packages: dict[str, str] = {}
    for folder in sys.path:
        with suppress(OSError, TypeError):
            for entry in os.listdir(folder):
                if entry.endswith((".dist-info", ".egg-info")) and "-" in entry[:-10]:
                    name, version, *_ = entry.rpartition(".")[0].split("-")
                    packages.setdefault(re.sub("[_.]+", "-", name).lower(), version)
    return packages


def _add_read_by_name(project: Project) -> None:
    """Add the files that the code names, as in `open("config.json")`. No hook sees these."""
    for path, content in list(project.files.items()):
        if content and path.endswith(".py"):
            for name in re.findall(_READ_BY_NAME, content):
                project.add_own(os.path.join(project.folder, name.decode()))


def _store_files(project: Project, record: Path, paths: Iterable[str]) -> None:
    add_sources(record, [_copy_of(project, record, path) for path in paths])


def _copy_of(project: Project, record: Path, path: str) -> tuple[Source, bytes | None]:
    """Return a file's entry in the list of sources, and its masked content unless that is kept."""
    source = Source(os.path.relpath(path, project.folder), words=project.words.get(path, []))
    if (content := project.files[path]) is None:
        return replace(source, left_out="too large, or one too many"), None
    text = content.decode(errors="surrogateescape")
    stem, syntax = Path(path).name.partition(".")[0], masking.syntax_of(path)
    if masking.may_name_secret(stem):
        masking.learn_secrets_file(text, syntax)
    if syntax != "python" and masking.is_secret_name(stem):
        return replace(source, left_out="its name says that it holds secrets"), None
    mode = mode_for_copy(Path(path), record.parents[2])
    owner = None if mode == PUBLIC else os.geteuid()
    source = replace(source, digest=(digest := digest_of(content)), mode=mode, owner=owner)
    # What an earlier run has stored unchanged, by today's rules, needs no second search.
    copy = content_path(record, source.copy)
    is_kept = os.access(copy, os.R_OK) and copy.stat().st_mtime > _RULES_CHANGED
    if (is_kept or digest in _searched) and not masking.has_known_secret(text):
        return source, None if is_kept else content
    source, content = masked(source, content)
    _searched.update([] if source.masked_lines else [digest])
    return source, content
