"""A SPEC names a sink and its options: `NAME[:key=value,...]`.

The class is found by its entry point, its module or its file. The options are its constructor's
keywords, converted by their annotations.
"""

import collections.abc
import difflib
import enum
import importlib.util
import inspect
import json
import os
import re
import shlex
import sys
import typing
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from functools import cache
from importlib import import_module, metadata
from pathlib import Path
from subprocess import PIPE
from types import ModuleType, SimpleNamespace, UnionType
from typing import Any, Literal

from explog.logging_core.delivery.children import (
    borrowed_python,
    outlast_job_signals,
    start_child,
    stuck_after,
)
from explog.logging_core.delivery.contained import check_sink_class
from explog.logging_core.errors import UsageError
from explog.logging_core.guard import describe_with_line, muted
from explog.logging_core.masking import mask_command, scrub

_CLASS = re.compile(r"([^\W\d][\w.]*)(?::(.*))?", re.DOTALL)
_COMMA = re.compile(r"(?<!\\),")

REQUIRED = inspect.Parameter.empty
_BOOLEANS = dict.fromkeys(("true", "yes", "on", "1"), True)
_BOOLEANS |= dict.fromkeys(("false", "no", "off", "0"), False)
_NAMES = {bool: "true | false", int: "an integer", float: "a number", Path: "a path"}
_COLLECTIONS = (list, tuple, set, frozenset)


@dataclass(frozen=True)
class SinkSpec:
    """A checked SPEC. It holds only text, so that another process can build the sink."""

    name: str
    """The SPEC without its options."""
    target: str
    """`module:Class` or `file.py:Class`."""
    options: dict[str, list[str]] = field(repr=False)
    folder: str
    """Where the SPEC was given. Relative paths begin there."""

    def __str__(self) -> str:
        """Return the SPEC with its secrets masked."""
        pairs = [f"{key}={value}" for key, values in self.options.items() for value in values]
        options = ",".join(pair.replace(",", r"\,") for pair in mask_command(pairs))
        return f"{self.name}:{options}" if options else self.name

    def load(self) -> tuple[type, dict[str, Any]]:
        """Return the sink's class and the keywords for its constructor."""
        str(self)  # From here on, this process's messages mask the secrets among the options.
        cls = load_class(self.target, Path(self.folder))
        try:
            return cls, convert_options(cls, self.options, Path(self.folder))
        except UsageError as error:
            raise UsageError(f"sink {self.name}: {error}") from None

    def create(self) -> Any:
        """Return the sink, whose own late imports will find its siblings."""
        sys.path.append(import_folder(self.target, Path(self.folder)))
        cls, keywords = self.load()
        return cls(**keywords)

    def sync_command(self, log: Path) -> str:
        """Return the command that, given in `folder`, delivers what this sink lacks of `log`."""
        shown = log.relative_to(self.folder) if log.is_relative_to(self.folder) else log
        return shlex.join(["explog", "sync", str(shown), "--sink", str(self)])


def parse_all(texts: Sequence[str]) -> list[SinkSpec]:
    """Parse SPECs here, or in explog's own Python if the script's has no sinks installed."""
    if not borrowed_python():
        return [parse_spec(text) for text in texts]
    child = start_child(__name__, os.environ, awaited=True, stdin=PIPE, stdout=PIPE)
    output = child.communicate(json.dumps(texts).encode())[0]
    if child.returncode:
        raise UsageError("explog's own Python could not check the sinks; try: explog sinks")
    answer = json.loads(output.splitlines()[-1])  # A sink's module may print when it is imported.
    if isinstance(answer, str):
        raise UsageError(answer)
    return [SinkSpec(**fields) for fields in answer]


def main() -> None:
    """Answer `parse_all`, as the child that it starts."""
    outlast_job_signals()
    try:
        answer: object = [asdict(parse_spec(text)) for text in json.load(sys.stdin)]
    except UsageError as error:
        answer = str(error)
    print(f"\n{json.dumps(answer)}")


def parse_spec(text: str) -> SinkSpec:
    """Find the sink and check its options, or raise `UsageError`."""
    name, _, rest = text.partition(":")
    target = installed_sinks().get(name)
    if target is None:
        if not (match := _CLASS.fullmatch(rest)):
            raise unknown_sink(mask_command([name])[0])
        name = target = f"{name}:{match[1]}"
        rest = match[2] or ""
    spec = SinkSpec(name, target, _split_options(name, rest), str(Path.cwd()))
    cls, keywords = spec.load()
    stuck_after()  # A bad limit is refused now as well, and not once training has begun.
    if names_its_destination(cls):
        try:
            cls(**keywords)
        except Exception as error:
            reason = str(error) if isinstance(error, UsageError) else describe_with_line(error)
            raise UsageError(scrub(f"sink {name}: {reason}")) from error
    return spec


def names_its_destination(cls: type) -> bool:
    """A sink with that property promises a constructor that only checks and remembers."""
    return isinstance(getattr(cls, "destination", None), property)


def _split_options(name: str, text: str) -> dict[str, list[str]]:
    options: dict[str, list[str]] = {}
    for number, pair in enumerate(filter(None, _COMMA.split(text)), 1):
        key, equals, value = pair.partition("=")
        if not equals:  # The text is not shown: it may be the rest of a secret.
            raise UsageError(
                rf"sink {name}: option {number} is not key=value; write a comma in a value as \, "
                "and see `explog sinks` for the keys"
            )
        options.setdefault(key.strip().replace("-", "_"), []).append(value.replace(r"\,", ","))
    return options


def installed_sinks() -> dict[str, str]:
    """Return `module:Class` for each name in the entry-point group, the built-in ones included."""
    points = metadata.entry_points(group="explog.sinks")
    return dict(sorted((point.name, f"{point.module}:{point.attr}") for point in points))


def unknown_sink(name: str) -> UsageError:
    names = list(installed_sinks())
    if name.endswith(".py"):
        return UsageError(f"name the sink's class as well: {name}:Class")
    if close := difflib.get_close_matches(name.lower(), names, n=1):
        return UsageError(f"there is no sink {name!r}; did you mean {close[0]}?")
    return UsageError(
        f"there is no sink {name!r}; use {', '.join(names)}, module:Class or file.py:Class"
    )


def load_class(target: str, folder: Path) -> type:
    """Return the class that `module:Class` or `file.py:Class` names, as seen from `folder`."""
    source, _, name = target.rpartition(":")
    if not source:
        raise unknown_sink(target)
    if source == "__main__":
        raise UsageError(f"another process cannot import {target}; pass an instance of the class")
    if source.endswith(".py") and not (folder / source).is_file():
        raise UsageError(f"there is no file {source}; check the path of the sink")
    try:
        with muted, _searching(import_folder(target, folder)):
            module = _run_file(folder / source) if source.endswith(".py") else import_module(source)
    except (Exception, SystemExit) as error:
        raise UsageError(
            f"cannot import the sink {target} ({describe_with_line(error)}); mend or install it"
        ) from error
    found: object = module
    for part in name.split("."):
        found = getattr(found, part, None)
    if not isinstance(found, type):
        sinks = [key for key, value in vars(module).items() if _is_concrete_sink(value)]
        close = difflib.get_close_matches(name, sinks, n=1, cutoff=0)
        remedy = f"did you mean {close[0]}?" if close else "give the sink as file.py:Class"
        raise UsageError(f"{getattr(module, '__file__', source)} has no class {name}; {remedy}")
    check_sink_class(found, name)
    return found


def import_folder(target: str, folder: Path) -> str:
    """Return the folder in which a sink's module and its siblings are looked for."""
    source = target.rpartition(":")[0]
    return str((folder / source).parent if source.endswith(".py") else folder)


@contextmanager
def _searching(folder: str) -> Iterator[None]:
    # It goes last, so that a user's `random.py` or `wandb/` hides nothing that is installed.
    added = folder not in sys.path
    if added:
        sys.path.append(folder)
    try:
        yield
    finally:
        if added and folder in sys.path:
            sys.path.remove(folder)


@cache
def _run_file(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"explog_sink_{path.stem}", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _is_concrete_sink(value: object) -> bool:
    abstract = getattr(value, "__abstractmethods__", None)
    return isinstance(value, type) and hasattr(value, "set_runtime_args") and not abstract


@dataclass(frozen=True)
class Option:
    kinds: tuple[Any, ...]
    """The types that one value may have, in the order in which they are tried."""
    collect: Callable[[list[Any]], Any] | None
    """Makes a collection of the values, if the key may be repeated."""
    default: Any

    def describe(self) -> str:
        words = [
            word for kind in self.kinds for word in _choices(kind) or [_NAMES.get(kind, "text")]
        ]
        return " | ".join(dict.fromkeys(words)) + (", ..." if self.collect else "")

    def convert(self, key: str, text: str, folder: Path) -> Any:
        for kind in self.kinds:
            with suppress(ValueError, KeyError):
                return _convert(text, kind, folder)
        raise UsageError(f"{mask_command([f'{key}={text}'])[0]} must be {self.describe()}")


def options_of(cls: type) -> dict[str, Option]:
    """Return the options of a sink. The key `**` stands for any other keyword."""
    namespace = getattr(inspect.getmodule(cls.__init__), "__dict__", {})  # type: ignore[misc]
    options = {}
    for name, parameter in inspect.signature(cls).parameters.items():
        if parameter.kind is parameter.VAR_KEYWORD:
            options["**"] = _option(parameter, namespace, None)
        elif parameter.kind is not parameter.VAR_POSITIONAL:
            options[name] = _option(parameter, namespace, parameter.default)
    return options


def convert_options(cls: type, given: Mapping[str, list[str]], folder: Path) -> dict[str, Any]:
    """Return the keywords for a sink's constructor, without those that say what it would assume."""
    options, keywords = options_of(cls), {}
    for key, texts in given.items():
        if (option := options.get(key, options.get("**"))) is None:
            close = difflib.get_close_matches(key, options, n=1)
            known = ", ".join(options) or "none"
            remedy = f"did you mean {close[0]}?" if close else f"it has {known}"
            raise UsageError(f"there is no option {key!r}; {remedy}")
        if len(texts) > 1 and not option.collect:
            raise UsageError(f"{key} takes one value; give it once")
        values = [option.convert(key, text, folder) for text in texts]
        if (value := option.collect(values) if option.collect else values[0]) != option.default:
            keywords[key] = value
    for key, option in options.items():
        if option.default is REQUIRED and key not in given:
            raise UsageError(f"the option {key} is missing; add :{key}=VALUE")
    return keywords


def _option(parameter: inspect.Parameter, namespace: dict[str, Any], default: Any) -> Option:
    hint: Any = str if default in (None, REQUIRED) else type(default)
    if parameter.annotation is not parameter.empty:
        # Each is resolved alone, because one may name a type that only a type checker imports.
        holder = SimpleNamespace(__annotations__={"hint": parameter.annotation})
        with suppress(NameError, AttributeError, TypeError, SyntaxError):
            hint = typing.get_type_hints(holder, namespace)["hint"]
    for kind in _alternatives(hint):
        origin = typing.get_origin(kind) or kind
        if origin in _COLLECTIONS or getattr(origin, "__module__", "") == collections.abc.__name__:
            kinds = _alternatives((*typing.get_args(kind), str)[0])
            return Option(kinds, origin if origin in _COLLECTIONS else list, default)
    return Option(_alternatives(hint), None, default)


def _alternatives(hint: Any) -> tuple[Any, ...]:
    is_union = typing.get_origin(hint) in (typing.Union, UnionType)
    kinds = typing.get_args(hint) if is_union else (hint,)
    kinds = tuple(Path if (typing.get_origin(k) or k) is os.PathLike else k for k in kinds)
    # Any text passes as a path or a str, so one of those goes last.
    last = [kind for kind in (Path, str) if kind in kinds][:1]
    return (*(kind for kind in kinds if kind not in (Path, str, type(None))), *last)


def _choices(kind: Any) -> dict[str, Any]:
    if typing.get_origin(kind) is Literal:
        return {str(choice): choice for choice in typing.get_args(kind)}
    members: Any = kind if isinstance(kind, enum.EnumMeta) else ()
    return {str(member.value): member for member in members}


def _convert(text: str, kind: Any, folder: Path) -> Any:
    if choices := _choices(kind):
        return choices[text]
    if kind is bool:
        return _BOOLEANS[text.lower()]
    if kind is Path:
        return folder / os.path.expanduser(text)
    return kind(text) if kind in (int, float) else text
