"""The settings in the YAML, JSON and TOML files that the script opens or is given."""

import json
import os
import re
import sys
from collections.abc import Container, Mapping, Sequence
from contextlib import suppress
from importlib import import_module
from itertools import combinations
from pathlib import Path
from typing import Any

from explog.logging_core.active.project import CONFIGS, MAX_CONFIG_BYTES, Project
from explog.logging_core.guard import raise_if_signalled
from explog.logging_core.log.record import PUBLIC, mode_for_copy
from explog.logging_core.log.values import MAX_VALUES, bounded, dotted, parse_yaml, plain_args
from explog.logging_core.masking import MASK
from explog.logging_core.runs.settings import guess_args

_YACS_KEY = r"[A-Z]\w*(\.[A-Z]\w*)*"
_FURTHER = ("opts", "options", "overrides")
_TOO_LARGE = "The config leaves out {}, since a file may have at most {}."
_BASE = r"(?i)(?<![a-z])(base|defaults?|common)(?![a-z])"


class ConfigFiles:
    def __init__(self, project: Project, words: Sequence[str]) -> None:
        """`words` are this process's arguments, with their secrets masked."""
        self._project, self._words = project, words
        self._paths: dict[str, None] = {}
        self.notes: list[str] = []
        """What had to be left out."""
        self._access: dict[str, tuple[set[str], int]] = {}
        """The keys of each config file, and the mode of a copy."""
        self._folder = project.folder
        with suppress(OSError):
            self._folder = os.getcwd()
        self._read_command_line()

    def read(self, args: Mapping[str, Any]) -> None:
        """Read the files that these arguments name. A parser also knows of the default ones."""
        for name, value in args.items():
            for word in value if isinstance(value, list) else [value]:
                if isinstance(word, str) and word.endswith(CONFIGS):
                    self._read_file(name, word)

    def mode_for_log(self, args: Mapping[str, Any], folder: Path) -> int:
        """Return the mode of a log in `folder`, if it has settings from files that few may read."""
        names = {key.rpartition(".")[2] for key, value in dotted(args).items() if value != MASK}
        mode = PUBLIC
        for path, content in list(self._project.files.items()):
            if content and path.endswith(CONFIGS):
                if path not in self._access:
                    keys = re.findall(r"\b([\w-]+)[\"']? *[:=]", content.decode(errors="replace"))
                    self._access[path] = set(keys), mode_for_copy(Path(path), folder)
                mode &= self._access[path][1] if names & self._access[path][0] else PUBLIC
        return mode

    def merged_with(self, args: dict[str, Any]) -> dict[str, Any]:
        """Return the arguments with the files' settings, as the command line overrides them."""
        if not self._paths:
            self._read_command_line()
        in_files = self._opened_settings()
        for path in self._paths:
            in_files = _merged(in_files, self._settings_in(path))
        words, keys, given = list(self._words), dotted(in_files), args
        args = _with_overrides_named(args, keys)
        if not in_files:
            return args
        # yacs takes its overrides as `KEY VALUE`.
        for index in reversed(range(len(words) - 1)):
            word = words[index]
            if word in keys and (word.isupper() or "." in word or word in args.keys() - given):
                words[index : index + 2] = ["=".join(words[index : index + 2])]
        # What an option means, its parser knows better than a guess.
        options = {key: args.get(key, value) for key, value in guess_args(words).items()}
        overrides = guess_args([word for word in words if word[:1] != "-"])
        settings = _overridden(in_files, options | overrides)
        flat = dotted(settings)
        # A parser may have its defaults from the file, and then they are overridden too.
        args = {
            key: value
            for key, value in args.items()
            if not (key in flat and value in (None, flat[key]))
            and value != in_files.get(key, ...)
            and value != settings.get(key, ...)
        }
        # Only the script knows whether its parser's default or the file wins, so both are kept.
        disputed = {key: value for key, value in settings.items() if args.get(key) is not None}
        settled = {key: value for key, value in settings.items() if key not in disputed}
        return args | settled | ({"config_file": disputed} if disputed else {})

    def _read_command_line(self) -> None:
        options = ["", *self._words]
        for option, word in zip(options, self._words, strict=False):
            name, equals, value = word.rpartition("=")
            self.read({name if equals else option if option[:1] == "-" else "": value})

    def _read_file(self, option: str, word: str) -> None:
        if os.path.isfile(path := os.path.join(self._folder, os.path.expanduser(word))):
            path = self._project.place_of(path) or os.path.realpath(path)
            if self._project.add_config(path, option, word):
                self._paths[path] = None
            elif path not in self._project.files:
                self._paths.pop(path, None)

    def _opened_settings(self) -> dict[str, Any]:
        """Merge the files that no argument names. If they disagree, each goes under its name."""
        paths = [path for path in list(self._project.configs) if path not in self._paths]
        files = {Path(path).stem: self._settings_in(path) for path in paths}
        bases = [files.pop(name) for name in list(files) if re.search(_BASE, name)]
        pairs = combinations(map(dotted, files.values()), 2)
        disagree = any(one | other != other | one for one, other in pairs)
        settings: dict[str, Any] = {}
        for later in [*bases, *([files] if disagree else files.values())]:
            settings = _merged(settings, later)
        return settings

    def _settings_in(self, path: str) -> dict[str, Any]:
        name = os.path.basename(path)
        if (content := self._project.files.get(path, b"")) is None:
            self.notes.append(_TOO_LARGE.format(name, f"{MAX_CONFIG_BYTES // 1000} kB"))
            return {}
        try:
            settings = _parsed(path, content.decode("utf-8-sig"))
        except Exception as error:  # noqa: BLE001 - each parser has its own
            raise_if_signalled(error)
            # The error's text may quote a line with a secret.
            self.notes.append(f"The config leaves out {name}, since its syntax was not understood.")
            return {}
        if isinstance(settings, list) and len(settings) == 1:  # It could list several trainings.
            (settings,) = settings
        if not isinstance(settings, dict):
            return {}
        whole, settings = settings, bounded(settings)
        if others := [str(key) for key in whole if key not in settings]:
            which = ", ".join(others[:3]) + " and more" * (len(others) > 3)
            self.notes.append(_TOO_LARGE.format(f"{which} in {name}", f"{MAX_VALUES:,} values"))
        return plain_args(settings)


def _with_overrides_named(args: dict[str, Any], known: Container[str]) -> dict[str, Any]:
    """Make settings of a parser's list of further words, as `[SOLVER.LR, 0.1]` or `[lr=0.1]`.

    The config files have the `known` keys.
    """
    named: dict[str, Any] = {}
    for key, value in args.items():
        words = value if isinstance(value, list) and set(map(type, value)) == {str} else []
        keys = words[::2] if len(words) % 2 == 0 else []
        if all(re.fullmatch(_YACS_KEY, each) for each in keys):
            is_yacs = key == "opts" or "." in "".join(keys)  # It may be a list of tickers.
        else:
            is_yacs = all(re.fullmatch(_YACS_KEY, each, re.IGNORECASE) for each in keys)
            is_yacs &= any(each in known and (key in _FURTHER or "." in each) for each in keys)
        if keys and is_yacs:
            words = list(map("=".join, zip(keys, words[1::2], strict=True)))
        is_overrides = words and all(re.match(r"[A-Za-z][\w.]*=", word) for word in words)
        named |= guess_args(words) if is_overrides else {key: value}
    return named


def _parsed(path: str, text: str) -> Any:
    if path.endswith(".json"):
        return json.loads(text)
    if path.endswith(".json5"):
        return sys.modules["json5"].loads(text)  # The script's own reader.
    if path.endswith(".toml"):
        names = [name for name in ("tomllib", "tomli", "toml") if name in sys.modules]
        return import_module(names[0] if names else "tomllib").loads(text)
    return parse_yaml(text)


def _merged(base: dict[str, Any], later: dict[str, Any]) -> dict[str, Any]:
    both = [k for k, v in later.items() if isinstance(v, dict) and isinstance(base.get(k), dict)]
    return base | later | {key: _merged(base[key], later[key]) for key in both}


def _overridden(
    settings: dict[str, Any], given: dict[str, Any], prefix: str = ""
) -> dict[str, Any]:
    return {
        key: _overridden(value, given, f"{prefix}{key}.")
        if isinstance(value, dict)
        else given.get(f"{prefix}{key}".replace("-", "_"), value)
        for key, value in settings.items()
    }
