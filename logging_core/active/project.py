"""Reads the project's own files at the moment that the script does, as they may be edited later."""

import os
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from typing import Any

import explog
from explog.logging_core import masking
from explog.logging_core.guard import Guard, muted

KEY_VALUE_FILES = (".gin", ".cfg", ".conf", ".config", ".ini")
CODE = (".py", ".sh", *KEY_VALUE_FILES)
CONFIGS = (".yaml", ".yml", ".json", ".json5", ".toml")
MAX_CODE_BYTES = 10**6
# A larger JSON or YAML file is data.
MAX_CONFIG_BYTES = 10**5
_MAX_BYTES = 2 * 10**7
_MAX_FILES = 2000
# A data set may have a JSON file for each sample. After so many, only a file's name counts.
_MAX_LOOKS = 50

# The words by which an option or a path tells what a file holds.
_SETTINGS = r"""(?ix) config | cfg | (?<![a-z]) (?: confs? | (?:h|hyper)?param(?:eter)?s?
    | settings? | hyps? | opts? | args | deepspeed ) (?![a-z])"""
_DATA = r"""(?ix) (?<![a-z]) (?: (?:meta)?data(?:sets?)? | inputs? | ann(?:s?|o[a-z]*) | labels?
    | vocab | prompts? | captions? | splits? | manifest | (?:train|val|valid|dev|test|eval)_?file
    | out(?:put)? | save | results? | metrics | history | log ) (?![a-z])"""
_TRAINING_KEY = rb"""(?ix) \b ( (?:\w+_)? (?: lr | learning_rate | batch_size | epochs | optim
    | optimizer | weight_decay | dropout | scheduler | layers | hidden_(?:size|dim) | gamma
    | (?:max|total|train|warmup)_(?:iters?|steps|timesteps) ) ) ["']? \ * [:=]"""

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
        self.configs: dict[str, None] = {}
        """Those that hold settings, and that the project's own code has opened."""
        self._data: set[str] = set()
        self._looks = 0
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
            if not (word.endswith(CODE) or option == "--flagfile"):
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

    def add_opened(self, path: str, by_project: bool) -> None:
        """Read a config or code that the project's code opens, or a YAML file that any does."""
        is_yaml = path.endswith((".yaml", ".yml"))
        if not (by_project or is_yaml) or not (place := self.place_of(path)):
            return
        if path.endswith(CONFIGS):
            if self.add_config(place) and by_project:
                self.configs[place] = None
        elif place not in self.files:  # A module stays as it was when it was imported.
            self.add(place)

    def add_config(self, path: str, option: str = "", word: str | None = None) -> bool:
        """Read a YAML, JSON or TOML file unless it is data. Tell whether it holds settings.

        The name of the option that gives it decides, then its path, and then its keys. Where none
        does, JSON is data, and the formats that people write by hand are kept as mere sources.
        """
        is_json, name = path.endswith(".json"), "/".join(path.split("/")[-3:])
        name = name if len(name) < len(own := os.path.relpath(path, self.folder)) else own
        if re.search(_SETTINGS, option if is_json else f"{option}/{name}"):
            self._data.discard(path)
        elif re.search(_DATA, option):
            self._data.add(path)
            self.files.pop(path, None)
            self.configs.pop(path, None)
        if path in self._data:
            return False
        if masking.may_name_secret(stem := os.path.basename(path).partition(".")[0]):
            self.add(path, word)  # For its secrets, which are then masked everywhere.
            if masking.is_secret_name(stem):
                return False
        is_config = bool(re.search(_SETTINGS, f"{option}/{name}"))
        if not (is_config or re.search(_DATA, name)):
            is_config = self._has_training_keys(path)
        if is_config or not is_json:
            self.add(path, word)
        return is_config

    def _has_training_keys(self, path: str) -> bool:
        """A key that comes again and again is a table's column."""
        self._looks += path.endswith(".json")
        if self._looks > _MAX_LOOKS and path.endswith(".json"):
            return False
        content = _content(path) or b""
        masking.mask_source(content.decode(errors="replace"), "config")  # Learns its secrets.
        return 1 in Counter(re.findall(_TRAINING_KEY, content)).values()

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
        if not os.path.isfile(path):
            return
        has_room = len(self.files) < _MAX_FILES and self._bytes < _MAX_BYTES
        content = _content(path) if has_room else None
        if self.files.get(path, ...) != content:
            self.files[path] = content
            self._bytes += len(content or b"")
            self.on_file(path)


def _content(path: str) -> bytes | None:
    limit = MAX_CONFIG_BYTES if path.endswith(CONFIGS) else MAX_CODE_BYTES
    with muted, suppress(OSError):
        # Reading a pipe would take the script's input.
        if os.path.isfile(path) and os.path.getsize(path) <= limit:
            with open(path, "rb") as file:
                return file.read()
    return None


def _root(folder: str) -> str:
    """Return the repository around a folder, or else the folder, with a closing slash."""
    parent = folder = os.path.realpath(folder)
    while parent != os.sep and not os.path.exists(os.path.join(parent, ".git")):
        parent = os.path.dirname(parent)
    return os.path.join(folder if parent == os.sep else parent, "")
