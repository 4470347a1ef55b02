"""The settings that stand in a script's code, or that it assigns after parsing its arguments.

Variables also hold data, so only what looks like a setting is taken from them.
"""

import dataclasses
import os
import re
import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

from explog.logging_core.active.project import Project, file_of
from explog.logging_core.log.record import mode_for_copy
from explog.logging_core.log.values import plain_args
from explog.logging_core.masking import is_secret
from explog.logging_core.runs.settings import guess_value

_MAX_CONSTANTS, _MAX_ITEMS, _MAX_TEXT, _MAX_DEPTH = 200, 64, 200, 2
_SETTINGS = r"(?i)\w*?(conf(ig)?|cfg|settings|h?params|hp|args|opts?|options|constants)$"
_ASSIGNMENT = r"(?m)^[ \t]*([A-Za-z]\w*) *(?::[^=\n]+)?([-+*/]?)=(?!=) *([^#;\n]*)"
_LITERAL = r"""[-+]?\.?\d[\d._]*(e[-+]?\d+)?|True|False|(["'])[\w./-]{1,40}\2"""
# Any other call may give the time, a random number or data.
_OTHER_CALL = r"\b(?!(?:int|float|bool|str|dict|get|getenv)\()\w+\("


def simple_settings(variables: Mapping[Any, Any]) -> dict[str, Any]:
    """Return those variables that are numbers, short texts or short lists of numbers."""
    return {
        name: list(value) if type(value) in (list, tuple) else value
        for name, value in list(variables.items())
        if isinstance(name, str) and name[:1] != "_" and _is_simple(value)
    }


def config_object() -> dict[str, Any]:
    """Return the script's `args` or `config`, masked. An unknown parser may have filled it."""
    variables = getattr(sys.modules.get("__main__"), "__dict__", {})
    objects = (variables.get(name) for name in ("args", "cfg", "config"))
    found = (_fields(each, 1) for each in objects if type(each) is not dict)
    return plain_args(next(filter(None, found), {}))


def constants_of(project: Project, log: Path) -> dict[str, Any]:
    """Return the constants of the script and of modules such as `config.py`, masked."""
    found: dict[str, Any] = {}
    readers = log.stat().st_mode & 0o044
    for name, module in list(sys.modules.items()):
        is_wanted = name == "__main__" or re.match(_SETTINGS, name.rpartition(".")[2])
        if is_wanted and (file := file_of(module)):
            content = project.files.get(project.place_of(file) or os.path.realpath(file))
            if content and not readers & ~mode_for_copy(Path(file), log.parent):
                found = dict(_constants(content.decode(errors="replace"), vars(module))) | found
    return plain_args(dict(islice(found.items(), _MAX_CONSTANTS)))


def _constants(source: str, variables: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """A global's value counts rather than its text, since the script may have overridden it."""
    assignments = re.findall(_ASSIGNMENT, source)
    counts = Counter(name for name, _, text in assignments if not text.rstrip().endswith(","))
    counters = {name for name, operator, _ in assignments if operator}
    computed = {name for name, _, text in assignments if re.search(_OTHER_CALL, text)}
    for name, _, text in assignments:
        text, is_config = text.rstrip(" ,\r"), re.match(_SETTINGS, name)
        if name in counters:
            continue
        if name not in variables:  # In a function or a class.
            if counts[name] <= 1 and re.fullmatch(_LITERAL, text):
                yield name, text[1:-1] if text[0] in "\"'" else guess_value(text.replace("_", ""))
        elif is_config and (fields := _fields(variables[name], 1)):
            yield name, fields
        elif name.isupper() or name not in computed:
            yield from simple_settings({name: variables[name]}).items()


def _fields(config: Any, depth: int) -> dict[str, Any]:
    kind = type(config)
    if dataclasses.is_dataclass(kind) or re.search(r"(?i)namespace|config|cfg", kind.__name__):
        config = config if issubclass(kind, dict) else getattr(config, "__dict__", None)
    if not issubclass(type(config), dict) or len(config) > _MAX_CONSTANTS:
        return {}
    inner = ((key, _fields(value, depth + 1)) for key, value in dict.items(config))
    nested = {str(k): v for k, v in inner if v and str(k)[:1] != "_"} if depth < _MAX_DEPTH else {}
    return simple_settings(dict(dict.items(config))) | nested


def _is_simple(value: Any) -> bool:
    if type(value) in (list, tuple):
        return 0 < len(value) <= _MAX_ITEMS and all(type(item) in (int, float) for item in value)
    if type(value) is str:
        is_word = len(value) <= _MAX_TEXT and len(value.split()) <= 1
        return is_word and not is_secret("key", value)  # Random text may be a key under any name.
    return issubclass(type(value), int | float)
