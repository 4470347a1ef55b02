"""A sink's options are its constructor's keywords, converted by their annotations."""

import collections.abc
import difflib
import enum
import inspect
import os
import types
import typing
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from explog.logging_core.errors import UsageError
from explog.logging_core.masking import mask_command

REQUIRED = inspect.Parameter.empty
_BOOLEANS = dict.fromkeys(("true", "yes", "on", "1"), True)
_BOOLEANS |= dict.fromkeys(("false", "no", "off", "0"), False)
_NAMES = {bool: "true | false", int: "an integer", float: "a number", Path: "a path"}
_COLLECTIONS = (list, tuple, set, frozenset)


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
        holder = types.SimpleNamespace(__annotations__={"hint": parameter.annotation})
        with suppress(NameError, AttributeError, TypeError, SyntaxError):
            hint = typing.get_type_hints(holder, namespace)["hint"]
    for kind in _alternatives(hint):
        origin = typing.get_origin(kind) or kind
        if origin in _COLLECTIONS or getattr(origin, "__module__", "") == collections.abc.__name__:
            kinds = _alternatives((*typing.get_args(kind), str)[0])
            return Option(kinds, origin if origin in _COLLECTIONS else list, default)
    return Option(_alternatives(hint), None, default)


def _alternatives(hint: Any) -> tuple[Any, ...]:
    is_union = typing.get_origin(hint) in (typing.Union, types.UnionType)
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
