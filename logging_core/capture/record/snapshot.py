"""Stores the project's files and the list of packages, once a run has a log."""

import os
import re
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from explog.logging_core.capture.record.project import Project, file_of
from explog.logging_core.logfile.record import (
    Source,
    add_sources,
    content_path,
    digest_of,
    write_packages,
)
from explog.logging_core.masking import has_known_secret, is_surely_secret
from explog.logging_core.masking.sources import mask_source

_EXECUTED = rb"""(?:exec\(\s*open|run_path)\(\s*["']([\w./-]+\.py)["']"""


def store(project: Project, record: Path, with_sources: bool) -> None:
    """Fill a run's record folder. Files that the script imports later follow at once."""
    project.on_file = lambda path: None
    record.mkdir(parents=True, exist_ok=True)
    write_packages(record, installed_packages())
    if with_sources:
        _add_executed(project)
        project.add(os.path.join(project.folder, ".project-root"))  # rootutils fails without it.
        project.on_file = lambda path: _store_files(project, record, [path])
        _store_files(project, record, list(project.files))


def import_path(project: Project) -> list[str]:
    """Return the folders, besides the script's own, from which the project was imported.

    Without them, restored code would import today's files through an editable install.
    """
    folders = set()
    for path in list(project.files):
        folder, name = os.path.split(path.removesuffix("/__init__.py").removesuffix(".py"))
        file = file_of(sys.modules.get(name))
        if file and os.path.realpath(file) == os.path.realpath(path):
            folders.add(folder)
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


def _add_executed(project: Project) -> None:
    """Add what is run without an import, as by `exec(open("configurator.py").read())`."""
    for content in list(project.files.values()):
        if content and (b"exec(" in content or b"run_path(" in content):
            for name in re.findall(_EXECUTED, content):
                project.add_own(os.path.join(project.folder, name.decode()))


def _store_files(project: Project, record: Path, paths: Iterable[str]) -> None:
    sources, contents = [], {}
    for path in paths:
        name, content = os.path.relpath(path, project.folder), project.files[path]
        if content is None:
            sources.append(Source(name, left_out="too large, or one too many"))
        elif not path.endswith(".py") and is_surely_secret(Path(path).stem):
            sources.append(Source(name, left_out="its name says that it holds secrets"))
        else:
            digest, text = digest_of(content), content.decode(errors="surrogateescape")
            lines: list[int] = []
            # What an earlier run has stored unchanged needs no second search.
            if has_known_secret(text) or not content_path(record, digest).exists():
                text, lines = mask_source(text, path.endswith(".py"))
                content = text.encode(errors="surrogateescape")
                contents[digest := digest_of(content)] = content
            sources.append(Source(name, digest, lines))
    add_sources(record, sources, contents)
