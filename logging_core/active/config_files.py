"""The settings in the YAML, JSON and TOML files that a command line names."""

import json
import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

from explog.logging_core.active.project import CONFIGS, Project
from explog.logging_core.guard import raise_if_signalled
from explog.logging_core.log.record import PUBLIC, mode_for_copy
from explog.logging_core.log.values import dotted, plain_args
from explog.logging_core.masking import MASK, is_secret_name
from explog.logging_core.runs.settings import guess_args

# With more values than this, a file is a vocabulary or other data.
_MAX_VALUES = 1000
_NOT_SETTINGS = r"""(?ix) (?!.*(?:conf|cfg|param)) (?:.*[^a-z])?
    (?: out(?:put)?|save|results?|metrics|log|vocab|labels?|ann(?:s?|o\w*) )(?![a-z])"""
_FLOAT = r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"


class ConfigFiles:
    def __init__(self, project: Project, words: Sequence[str]) -> None:
        """`words` are this process's arguments, with their secrets masked."""
        self._project, self._words = project, words
        self._paths: dict[str, None] = {}
        self._access: dict[str, tuple[set[str], int]] = {}
        """The keys of each config file, and the mode of a copy."""
        self._folder = project.folder
        with suppress(OSError):
            self._folder = os.getcwd()
        self._read_command_line()

    def read(self, args: Mapping[str, Any]) -> None:
        """Read the files that these arguments name. A parser also knows of the default ones."""
        for word, path in self._named(args):
            self._project.add(path, word)
            if not is_secret_name(os.path.basename(path).partition(".")[0]):
                self._paths[path] = None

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
        settings: dict[str, Any] = {}
        for path in self._paths:
            settings = _merged(settings, _settings_in(path, self._project.files.get(path)))
        if not settings:
            return args
        # yacs takes its overrides as `KEY VALUE`.
        words, keys = list(self._words), dotted(settings)
        for index in reversed(range(len(words) - 1)):
            if words[index] in keys and words[index].isupper():
                words[index : index + 2] = ["=".join(words[index : index + 2])]
        settings = _overridden(settings, guess_args(words))
        flat = dotted(settings)
        args = {k: v for k, v in args.items() if not (k in flat and v in (None, flat[k]))}
        # Only the script knows whether its parser's default or the file wins, so both are kept.
        disputed = {key: value for key, value in settings.items() if args.get(key) is not None}
        settled = {key: value for key, value in settings.items() if key not in disputed}
        return args | settled | ({"config_file": disputed} if disputed else {})

    def _read_command_line(self) -> None:
        options = ["", *self._words]
        for option, word in zip(options, self._words, strict=False):
            name, equals, value = word.rpartition("=")
            self.read({name if equals else option if option[:1] == "-" else "": value})

    def _named(self, args: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
        for name, value in args.items():
            for word in value if isinstance(value, list) else [value]:
                if isinstance(word, str) and word.endswith(CONFIGS):
                    path = os.path.join(self._folder, os.path.expanduser(word))
                    if os.path.isfile(path) and not re.match(_NOT_SETTINGS, name):
                        yield word, self._project.place_of(path) or os.path.realpath(path)


def _settings_in(path: str, content: bytes | None) -> dict[str, Any]:
    try:
        settings = _parsed(path, (content or b"").decode("utf-8-sig"))
    except Exception as error:  # noqa: BLE001 - each parser has its own, and the script will say it
        raise_if_signalled(error)
        return {}
    settings = plain_args(settings) if isinstance(settings, dict) else {}
    return settings if len(dotted(settings)) <= _MAX_VALUES else {}


def _parsed(path: str, text: str) -> Any:
    if path.endswith(".json"):
        return json.loads(text)
    if path.endswith(".toml"):
        names = [name for name in ("tomllib", "tomli", "toml") if name in sys.modules]
        return import_module(names[0] if names else "tomllib").loads(text)
    yaml = import_module("yaml")
    loader: Any = type("Loader", (getattr(yaml, "CSafeLoader", yaml.SafeLoader),), {})
    loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(_FLOAT), "-+.0123456789")
    loader.add_multi_constructor("", _untagged)
    return yaml.load(text, loader)


def _untagged(loader: Any, tag: str, node: Any) -> Any:
    """Read what has a tag, such as `!!python/tuple`, as plain data. Nothing is run."""
    if node.id == "scalar":
        return f"{tag} {node.value}".strip()
    return getattr(loader, f"construct_{node.id}")(node, deep=True)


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
