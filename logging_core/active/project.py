"""Reads the project's own files at the moment that the script does, as they may be edited later."""

import os
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from typing import Any

import explog
from explog.logging_core.guard import Guard

_CODE = (".py", ".sh", ".gin", ".cfg", ".conf", ".ini")
CONFIGS = (".yaml", ".yml", ".json", ".toml")
MAX_CODE_BYTES = 10**6
# A larger JSON or YAML file is data.
MAX_CONFIG_BYTES = 10**5
_MAX_BYTES = 2 * 10**7
_MAX_FILES = 2000

_LIBRARIES = tuple(
    folder + os.sep
    for folder in (os.path.dirname(os.__file__), explog.__path__[0], f"{sys.prefix}/bin")
)
_real_folder = cache(os.path.realpath)


def is_library(path: str) -> bool:
    return (
        path.startswith(_LIBRARIES)
        or "/site-packages/" in path
        or "/dist-packages/" in path
        or "/torchinductor_" in path
        or path.endswith("/sitecustomize.py")
    )


def file_of(module: object) -> str | None:
    with suppress(AttributeError, TypeError):  # Asking a lazy module would import it.
        path = object.__getattribute__(module, "__dict__").get("__file__")
        return path if isinstance(path, str) and path.endswith(".py") else None
    return None


class Project:
    def __init__(self, folder: str) -> None:
        """`folder` is the one in which the run was started."""
        self.folder = folder
        self.files: dict[str, bytes | None] = {}
        """By `place_of`. None stands for a file that is beyond the limits."""
        self.words: dict[str, list[str]] = {}
        """How the command names some of them."""
        self.on_file: Callable[[str], object] = lambda path: None
        self.guard = Guard("some of the sources are not kept")
        self._bytes = 0
        self._roots = {_root(folder)}
        for place in os.getenv("PYTHONPATH", "").split(os.pathsep):
            with suppress(OSError):  # A folder that `pip install --target` filled is no project.
                if not any(entry.endswith(".dist-info") for entry in os.listdir(place)):
                    self._roots.add(os.path.join(os.path.realpath(place), ""))

    def will_import(self, loader: Any, path: str) -> None:
        self.add_own(path)

    def add_imported(self) -> None:
        for module in list(sys.modules.values()):
            if path := file_of(module):
                self.add_own(path)

    def add_named(self, words: Iterable[str], folder: str) -> None:
        """Read the code that a command line names. A script's folder is the project's."""
        parts = [part for word in words for part in word.split("=", 1)]
        for option, word in zip(["", *parts], parts, strict=False):
            if not (word.endswith(_CODE) or option == "--flagfile"):
                continue
            path = os.path.realpath(os.path.join(folder, word))
            if not os.path.isfile(path) or is_library(path):
                continue
            if path.endswith(".py"):  # Python, too, looks for its imports where a link leads.
                self._roots = self._roots | {_root(os.path.dirname(path))}
                self.add(path, word)
            else:
                self.add(self.place_of(os.path.join(folder, word)) or path, word)

    def add_own(self, path: str) -> None:
        """Read a file if it is the project's."""
        with self.guard:
            if place := self.place_of(os.fspath(path)):
                self.add(place)

    def place_of(self, path: str) -> str | None:
        """Return where a file belongs in the project, or None if it is no part of it.

        Links are followed as far as the project. One within it counts as the folder or file that
        it stands for, since restored code looks for that under the same name.
        """
        if is_library(path):
            return None
        # What `..` leads to depends on the links before it.
        start, up, rest = path.rpartition("../")
        parts = os.path.abspath(os.path.join(up and os.path.realpath(start + up), rest)).split("/")
        if is_library(os.path.join(_real_folder("/".join(parts[:-1])), parts[-1])):
            return None
        for depth in range(1, len(parts)):
            folder = os.path.join(_real_folder("/".join(parts[:depth]) or "/"), "")
            place = os.path.join(folder, *parts[depth:])
            below = (place[len(root) - 1 :] for root in self._roots if folder.startswith(root))
            if any("/." not in part for part in below):
                return place
        return None

    def add(self, path: str, word: str | None = None) -> None:
        """Read a file. `word` is its name in the command."""
        if word and word not in self.words.setdefault(path, []):
            self.words[path].append(word)
        limit = MAX_CONFIG_BYTES if path.endswith(CONFIGS) else MAX_CODE_BYTES
        content = None
        if not os.path.isfile(path):  # Reading a pipe would take the script's input.
            return
        if len(self.files) < _MAX_FILES and self._bytes < _MAX_BYTES:
            with suppress(OSError), open(path, "rb") as file:
                content = file.read() if os.path.getsize(path) <= limit else None
        if self.files.get(path, ...) != content:
            self.files[path] = content
            self._bytes += len(content or b"")
            self.on_file(path)


def _root(folder: str) -> str:
    """Return the repository around a folder, or else the folder, with a closing slash."""
    parent = folder = os.path.realpath(folder)
    while parent != os.sep and not os.path.exists(os.path.join(parent, ".git")):
        parent = os.path.dirname(parent)
    return os.path.join(folder if parent == os.sep else parent, "")
