"""Turns the objects that users hand over, and their config files, into plain values."""

import dataclasses
import enum
import math
import os
import re
import sys
from collections.abc import Callable, Mapping, Sequence, Set
from functools import cache
from importlib import import_module
from itertools import islice
from numbers import Number
from pathlib import Path
from typing import Any

from explog.logging_core.errors import UsageError
from explog.logging_core.guard import Guard, raise_if_signalled, say
from explog.logging_core.log.format import (
    MAX_KEY_LENGTH,
    MAX_NESTING,
    MAX_TEXT_LENGTH,
    Value,
    is_builtin,
)
from explog.logging_core.masking import mask_args, scrub

Refusal = Callable[[str, str], None]

# Beyond this a reader could not hold the number as a float.
_MAX_INT_BITS = 1023
# A longer list or dict in a library's config is data, such as a vocabulary.
_MAX_ITEMS = 200
MAX_VALUES = 1000
"""Of one config file."""
_FLOAT = r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"
_REFERENCE = r"\$\{[\w.-]+\}"
_MAX_REFERENCES = 8
_REMEDY = "reduce it first, or wrap it in explog.Image or explog.Histogram"
_ADDRESS = r" at 0x[0-9a-fA-F]{6,}"

_args_guard = Guard("a runtime argument cannot be read, and is logged as ?")
_warn_once = cache(say)


class Content:
    """A value that is no cell of its row: `explog.Image` and its kin, as the log needs them."""

    kind: str
    caption: str | None = None
    problem: str | None = None
    """Why it cannot be logged."""
    value: Any = None
    """What stands in the event of a histogram, a text or a table."""
    format = "png"
    source: Path | None = None
    """The file that a picture was read from."""

    def picture(self) -> bytes:
        raise NotImplementedError


NamedMedia = list[tuple[str, Content]]
_MAY_BE_MEDIA = (Content, list, tuple)


def plain_values(
    values: Mapping[Any, Any], refuse: Refusal, media: NamedMedia | None = None
) -> dict[str, Value]:
    """Flatten `values` to numbers and text by column name, leaving None out.

    `refuse(key, reason)` is called for each value that cannot be logged. Pictures and the like are
    added to `media`.
    """
    if not isinstance(values, dict | Mapping):
        raise UsageError(f"values must be a dict by name, not {type(values).__name__}")
    flat: dict[str, Value] = {}
    _flatten(values, "", (id(values),), flat, refuse, [] if media is None else media)
    for key in list(filter(is_builtin, flat)):
        renamed = f"user/{key}"
        while renamed in flat:
            renamed = f"user/{renamed}"
        flat[renamed] = flat.pop(key)
    return flat


def plain_number(value: Any) -> int | float | None:
    """Return a number, a NumPy scalar or a tensor of one element as a Python number."""
    if isinstance(value, float):
        return float(value)
    try:
        # A wait for the GPU would invalidate a CUDA graph that is being captured.
        if getattr(value, "is_cuda", False) is True and _is_capturing():
            return None
        number = value.item() if hasattr(value, "item") else value
        if isinstance(number, int):
            return int(number)
        return None if isinstance(number, complex) else float(number.__float__())
    except (AttributeError, TypeError, ValueError, RuntimeError, OverflowError) as error:
        raise_if_signalled(error)
        return None


def plain_args(args: Any) -> dict[str, Any]:
    """Return a masked, JSON-ready copy of a dict, a `Namespace` or a dataclass."""
    fields = {} if args is None else _fields(args)
    if fields is None and hasattr(args, "__dict__"):
        fields = vars(args)
    if fields is None:
        raise UsageError(
            f"runtime arguments must be a dict, a Namespace or a dataclass, "
            f"not {type(args).__name__}"
        )
    return mask_args(_jsonable(fields, ()))


def plain_config(config: Any) -> dict[str, Any]:
    """Do as `plain_args` for what was meant for another library, and may hold models or data."""
    fields = _fields(config) or {}
    return plain_args({k: _brief(v, 0) for k, v in fields.items() if not str(k).startswith("_")})


def dotted(args: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    """Return nested arguments as single ones, under names such as `optimizer.lr`."""
    flat: dict[str, Any] = {}
    for key, value in args.items():
        # Asking for `Mapping` takes long, and a listing has the arguments of thousands of runs.
        if not isinstance(value, (str, int, float)) and isinstance(value, Mapping) and value:
            flat |= dotted(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def untagged(loader: Any, tag: str, node: Any) -> Any:
    """Read what has a tag, such as `!!python/tuple`, as if it had none."""
    if node.id == "scalar":
        return f"{tag} {node.value}".strip()
    return getattr(loader, f"construct_{node.id}")(node, deep=True)


def parse_yaml(text: str, read_tagged: Callable[[Any, str, Any], Any] = untagged) -> Any:
    """Run nothing in it, and take `1e-3` for a number, as all but YAML 1.1 do.

    Several documents of settings are read as one.
    """
    yaml = import_module("yaml")
    loader: Any = type("Loader", (getattr(yaml, "CSafeLoader", yaml.SafeLoader),), {})
    loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(_FLOAT), "-+.0123456789")
    loader.add_multi_constructor("", read_tagged)
    documents = [each for each in yaml.load_all(text, loader) if each is not None]
    if len(documents) > 1 and all(isinstance(each, dict) for each in documents):
        return {key: value for each in documents for key, value in each.items()}
    return next(iter(documents), None)


def bounded(settings: dict[Any, Any]) -> dict[Any, Any]:
    """Return the settings, or only their short entries if they have over `MAX_VALUES` values."""
    if _size(settings, MAX_VALUES) <= MAX_VALUES:
        return settings
    kept, room = {}, MAX_VALUES
    for key, value in islice(settings.items(), MAX_VALUES):
        if (size := _size(value, _MAX_ITEMS) + 1) <= min(room, _MAX_ITEMS):
            kept[key], room = value, room - size
    return kept


def _size(value: Any, limit: int) -> int:
    """Count the values within one, but stop past a limit: YAML's aliases can stand for billions."""
    count, waiting = -1, [value]
    while waiting and count <= limit:
        count, item = count + 1, waiting.pop()
        if isinstance(item, dict | list):
            waiting += islice(item.values() if isinstance(item, dict) else item, limit + 1)
    return count


def _is_capturing() -> bool:
    return bool(sys.modules["torch"].cuda.is_current_stream_capturing())


def _flatten(
    values: Mapping[Any, Any],
    prefix: str,
    parents: tuple[int, ...],
    flat: dict[str, Value],
    refuse: Refusal,
    media: NamedMedia,
) -> None:
    for name, value in values.items():
        key = f"{prefix}{name}"
        if value is None:
            continue
        if len(key) > MAX_KEY_LENGTH:
            refuse(key[:40] + "...", f"a key has at most {MAX_KEY_LENGTH:,} characters")
        elif key in flat:
            refuse(key, "two keys of one row have this name, and the first is kept")
        elif type(value) is float:
            flat[key] = value
        elif not isinstance(value, Mapping):
            if isinstance(value, _MAY_BE_MEDIA) and _is_media(key, value, refuse, media):
                continue
            if (cell := _cell(key, value, refuse)) is not None:
                flat[key] = cell
        elif len(parents) <= MAX_NESTING and id(value) not in parents:
            _flatten(value, f"{key}/", (*parents, id(value)), flat, refuse, media)
        else:
            refuse(key.partition("/")[0], f"dicts nest at most {MAX_NESTING} deep")


def _is_media(key: str, value: Any, refuse: Refusal, media: NamedMedia) -> bool:
    """Take a picture or the like, or a list of them."""
    items = [value] if isinstance(value, Content) else value
    if not (items and all(isinstance(item, Content) for item in items)):
        return False
    for item in items:
        if item.problem:
            refuse(key, item.problem)
        else:
            media.append((key, item))
    return True


def _cell(key: str, value: Any, refuse: Refusal) -> Value | None:
    if isinstance(value, enum.Enum):
        value = value.value
    if (number := plain_number(value)) is not None:
        if isinstance(number, float) or number.bit_length() <= _MAX_INT_BITS:
            return number
        refuse(key, "the integer is larger than any float")
    elif getattr(value, "is_cuda", False) is True and value.numel() == 1:
        refuse(key, "the GPU cannot be read here, as during the capture of a CUDA graph")
    elif not isinstance(value, str | os.PathLike):
        refuse(key, f"this {type(value).__name__} is not one number or text; {_REMEDY}")
    elif len(text := str(value)) <= MAX_TEXT_LENGTH:
        return scrub(text)
    else:
        refuse(key, f"a text has at most {MAX_TEXT_LENGTH:,} characters")
    return None


def _brief(value: Any, depth: int) -> Any:
    """Replace objects by the name of their class. Printing them is slow, or waits for a GPU."""
    if depth < MAX_NESTING and (fields := _fields(value)) is not None:
        if len(fields) <= _MAX_ITEMS:
            return {key: _brief(item, depth + 1) for key, item in fields.items()}
    elif isinstance(value, list | tuple | set | frozenset) or type(value).__name__ == "ListConfig":
        if depth < MAX_NESTING and len(items := _unresolved(value)) <= _MAX_ITEMS:
            return _like(value, [_brief(item, depth + 1) for item in items])
    elif (
        isinstance(value, str | Number | enum.Enum | os.PathLike | None)
        or hasattr(value, "__qualname__")
        or type(value).__name__ in ("dtype", "device", "bool", "bool_")
    ):
        return value
    return type(value).__name__


def _unresolved(value: Any) -> Any:
    """Return an OmegaConf as plain containers, with `???` and with its references to itself filled.

    Resolvers are not called: they may make folders, draw random numbers or read secrets.
    """
    if not type(value).__module__.startswith("omegaconf."):
        return value
    to_container = sys.modules["omegaconf"].OmegaConf.to_container
    whole = to_container(value._get_root())
    known = dotted(whole) if isinstance(whole, dict) else {}

    def filled(item: Any, depth: int = 0) -> Any:
        if isinstance(item, dict):
            return {key: filled(each, depth) for key, each in item.items()}
        if isinstance(item, list):
            return [filled(each, depth) for each in item]
        if not isinstance(item, str) or "${" not in item or depth > _MAX_REFERENCES:
            return item
        if re.fullmatch(_REFERENCE, item):
            return filled(known.get(item[2:-1], item), depth + 1)
        return re.sub(_REFERENCE, lambda match: str(filled(match[0], depth + 1)), item)

    return filled(to_container(value))


def _fields(value: Any) -> Mapping[Any, Any] | None:
    if type(value).__name__ == "DictConfig":
        return dict(_unresolved(value) or {})
    if type(value).__name__ == "FlagValues":  # Of absl.
        return dict(value.flag_values_dict())
    if type(value).__name__.endswith("ConfigDict") and hasattr(value, "to_dict"):  # ml_collections
        return dict(value.to_dict())
    if isinstance(value, Mapping):
        return value
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return dict(zip(value._fields, value, strict=False))
    return vars(value) if type(value).__name__.endswith("Namespace") else None


def _jsonable(value: Any, parents: tuple[int, ...]) -> Any:
    with _args_guard:  # A config object may raise when it is read, and any object when printed.
        return _converted(value, parents)
    return "?" if parents else {}


def _converted(value: Any, parents: tuple[int, ...]) -> Any:
    if isinstance(value, enum.Enum):
        return value.value if isinstance(value.value, str) else value.name
    if value is None or isinstance(value, bool):
        return value
    if id(value) in parents:
        return "..."
    if len(parents) > MAX_NESTING:
        _warn_once(f"runtime arguments nest at most {MAX_NESTING} deep; the rest is logged as ...")
        return "..."
    parents = (*parents, id(value))
    if (fields := _fields(value)) is not None:
        return {str(key): _jsonable(item, parents) for key, item in fields.items()}
    if isinstance(value, Sequence | Set) and not isinstance(value, str | bytes | range):
        return _like(value, [_jsonable(item, parents) for item in _unresolved(value)])
    if not isinstance(value, str) and (number := plain_number(value)) is not None:
        return number if math.isfinite(number) else str(number)
    if hasattr(value, "__qualname__"):  # A class or function, whose repr changes with every run.
        return str(value.__qualname__)
    text = str(value)[:MAX_TEXT_LENGTH]
    return text if isinstance(value, str) else re.sub(_ADDRESS, "", text)


def _like(collection: Any, items: list[Any]) -> list[Any]:
    """Sort the items of a set, whose order changes with every run."""
    if isinstance(collection, set | frozenset):
        items.sort(key=lambda item: (item, "") if type(item) in (int, float) else (0, str(item)))
    return items
