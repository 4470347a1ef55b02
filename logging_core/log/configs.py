"""Parses the text of a config file as plain data of a limited size. Nothing in it is run."""

import re
from collections.abc import Callable
from importlib import import_module
from itertools import islice
from typing import Any

MAX_VALUES = 1000
# In a file with more values than that, a longer entry is a vocabulary or other data.
_MAX_IN_ENTRY = 200
_FLOAT = r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"


def untagged(loader: Any, tag: str, node: Any) -> Any:
    """Read what has a tag, such as `!!python/tuple`, as if it had none."""
    if node.id == "scalar":
        return f"{tag} {node.value}".strip()
    return getattr(loader, f"construct_{node.id}")(node, deep=True)


def parse_yaml(text: str, read_tagged: Callable[[Any, str, Any], Any] = untagged) -> Any:
    """Also take `1e-3` for a number, as all but YAML 1.1 do."""
    yaml = import_module("yaml")
    loader: Any = type("Loader", (getattr(yaml, "CSafeLoader", yaml.SafeLoader),), {})
    loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(_FLOAT), "-+.0123456789")
    loader.add_multi_constructor("", read_tagged)
    return yaml.load(text, loader)


def bounded(settings: dict[Any, Any]) -> dict[Any, Any]:
    """Return the settings, or only their short entries if they have over `MAX_VALUES` values."""
    if _size(settings, MAX_VALUES) <= MAX_VALUES:
        return settings
    kept, room = {}, MAX_VALUES
    for key, value in islice(settings.items(), MAX_VALUES):
        if (size := _size(value, _MAX_IN_ENTRY) + 1) <= min(room, _MAX_IN_ENTRY):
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
