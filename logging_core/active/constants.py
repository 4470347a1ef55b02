"""The settings that stand in a script's code, or that it assigns after parsing its arguments.

Variables also hold data, so only what looks like a setting is taken from them.
"""

import ast
import dataclasses
import os
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import accumulate, islice
from pathlib import Path
from typing import Any

from explog.logging_core.active.project import KEY_VALUE_FILES, Project, file_of, is_library
from explog.logging_core.console.statements import name_of, parse_quietly
from explog.logging_core.log.record import mode_for_copy
from explog.logging_core.log.values import plain_args
from explog.logging_core.masking import is_secret, mask_own_command
from explog.logging_core.names import is_held_out, is_result
from explog.logging_core.runs.settings import guess_value

_MAX_CONSTANTS, _MAX_ITEMS, _MAX_TEXT, _MAX_DEPTH = 200, 64, 200, 2
_SETTINGS = r"(?i)\w*?(conf(ig)?|cfg|settings|h?params|hp|args|opts?|options|constants)$"
_ASSIGNMENT = r"(?m)^[ \t]*([A-Za-z]\w*) *(?::[^=\n]+)?([-+*/]?)=(?!=) *([^#;\n]*)"
_LITERAL = r"""[-+]?\.?\d[\d._]*(e[-+]?\d+)?|True|False|(["'])[\w./-]{1,40}\2"""
_ENTRY = r"(?m)^\ufeff?([A-Za-z][\w.]*) *[=:] *([^\s#;]+)(?=[ \t\r]*$|[ \t]+[#;])"
# JSON and HOCON also go by `.conf`. Text in their nested entries may be a part of a secret.
_NESTED_NUMBER = r'(?m)(?:^[ \t]+|")([A-Za-z][\w.]*)"? *[=:] *(-?\d[\d.e-]*)[ \r]*(?:$|[,}#])'
_MAX_OF_A_NAME = 4
# Parsing so much of the project's other modules takes about 30 ms.
_MAX_PARSED = 60_000
# Besides classes, these are given settings without a keyword.
_CALLS = ("range", "dropout", "clip_grad_norm_", "manual_seed", "train", "fit")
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
    """Return the constants of the script, and of files such as `config.py` and `run.ini`, masked.

    Of the project's other modules the numbers in capitals count, and all those of the shortest.
    """
    found: dict[str, Any] = {}
    lesser: dict[str, Any] = {}
    texts: list[str] = []
    others: list[str] = []
    readers = log.stat().st_mode & 0o044

    def text_of(file: str) -> str:
        content = project.files.get(project.place_of(file) or os.path.realpath(file))
        is_readable = content and not readers & ~mode_for_copy(Path(file), log.parent)
        return content.decode(errors="replace") if content and is_readable else ""

    for name, module in list(sys.modules.items()):
        file = file_of(module)
        if not (file and (name == "__main__" or not is_library(file)) and (text := text_of(file))):
            continue
        if name == "__main__" or re.match(_SETTINGS, name.rpartition(".")[2]):
            found = dict(_constants(text, vars(module))) | found
            texts.append(text)
        else:
            others.append(text)
            own = list(vars(module).items())
            lesser |= {k: v for k, v in own if str(k).isupper() and type(v) in (int, float, bool)}
    for path in [path for path in list(project.files) if path.endswith(KEY_VALUE_FILES)]:
        entries = re.findall(_NESTED_NUMBER, text := text_of(path)) + re.findall(_ENTRY, text)
        found |= simple_settings({key: guess_value(value) for key, value in entries})
    found = dict(_from_argv(texts)) | found
    others.sort(key=len)
    sizes = accumulate(map(len, others))
    texts += sorted(text for text, size in zip(others, sizes, strict=True) if size <= _MAX_PARSED)
    for more in (lesser, _inline_numbers(texts)):
        found |= {k: v for k, v in more.items() if k.partition("#")[0] not in found}
    settings = (pair for pair in found.items() if not _is_outcome(*pair))
    return plain_args(dict(islice(settings, _MAX_CONSTANTS)))


def _is_outcome(name: str, value: object) -> bool:
    """A global may still hold the score of the fold before."""
    is_score = isinstance(value, float) and is_held_out(name) and is_result(name)
    return name.startswith("best") or (is_score and name.islower())


def _from_argv(sources: Iterable[str]) -> Iterator[tuple[str, Any]]:
    """Name the words of the command line as `lr = float(sys.argv[1])` or `a, b = argv[1:]` does."""
    words = list(map(guess_value, mask_own_command(sys.argv)))
    for source in filter(lambda text: "argv[" in text, sources):
        with suppress(SyntaxError, ValueError, RecursionError):
            for node in ast.walk(parse_quietly(source)):
                match node:
                    case ast.Assign([target], value):
                        called = list(map(name_of, getattr(target, "elts", [target])))
                    case ast.keyword(str(name), value):
                        called = [name]
                    case _:
                        continue
                taken = _taken(ast.unparse(value), words)
                if len(taken) == len(called) and all(called):
                    yield from simple_settings(dict(zip(called, taken, strict=True))).items()


def _taken(expression: str, words: list[Any]) -> list[Any]:
    """Return the words that an expression takes from `argv`, if it only converts them."""
    if re.search(_OTHER_CALL, re.sub(r"\b(?:len|map)\(", "(", expression)):
        return []
    places = dict.fromkeys(re.findall(r"\bargv\[(\d+)(:?)(\d*)\]", expression))
    ends = ((int(a), int(b or len(words)) if colon else int(a) + 1) for a, colon, b in places)
    return [word for start, stop in ends for word in words[start:stop]]


def _inline_numbers(sources: Iterable[str]) -> dict[str, Any]:
    """Return the numbers that stand in code, as in `Adam(weights, lr=0.1)` and `Dropout(0.5)`.

    The second that has a name is `NAME#2`. Those that only a call names come last, as `Dropout()`.
    """
    given: dict[str, list[Any]] = defaultdict(list)
    for source in sources:
        with suppress(SyntaxError, ValueError, RecursionError):
            for name, node in _named_nodes(parse_quietly(source)):
                if name[:1] not in "_(" and (numbers := _numbers(node)) is not None:
                    given[name].append(numbers)
    return {
        f"{name}#{index + 1}" if index else name: values[index]
        for is_call in (False, True)
        for index in range(_MAX_OF_A_NAME)
        for name, values in given.items()
        if name.endswith("()") == is_call and index < len(values)
    }


def _named_nodes(tree: ast.AST) -> Iterator[tuple[str, ast.AST | None]]:
    """Of a global, its value counts and not its text."""
    for node in ast.walk(tree):
        match node:
            case ast.Assign(col_offset=0):
                continue
            case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)) | ast.Dict(targets, values):
                for target, value in zip(targets, values, strict=False):
                    key = getattr(target, "value", None)
                    yield key if isinstance(key, str) else name_of(target or node), value
            case ast.Assign([target], value) | ast.AnnAssign(target, _, value):
                yield name_of(target), value
            case ast.arguments(_, names, _, keywords, more_defaults, _, defaults):
                pairs = (
                    *zip(names[::-1], defaults[::-1], strict=False),
                    *zip(keywords, more_defaults, strict=True),
                )
                yield from ((each.arg, default) for each, default in pairs)
            case ast.Call(_, values, named):
                called = name_of(node)
                for name, value in ((each.arg or "__", each.value) for each in named):
                    yield name if len(name) > 1 else f"{called}.{name}", value  # As `dropout.p`.
                if called[:1].isupper() or called in _CALLS:
                    yield from ((f"{called}()", value) for value in values)


def _numbers(node: ast.AST | None) -> Any:
    """Return the number, or the short list of them, that is written out."""
    if isinstance(node, ast.Call) and name_of(node) in ("int", "float") and node.args:
        node = node.args[0]
    if isinstance(node, ast.Constant | ast.UnaryOp | ast.List | ast.Tuple):
        with suppress(ValueError, TypeError):
            if not isinstance(value := ast.literal_eval(node), str) and _is_simple(value):
                return list(value) if isinstance(value, tuple) else value
    return None


def _constants(source: str, variables: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """A global's value counts rather than its text, since the script may have overridden it."""
    assignments = re.findall(_ASSIGNMENT, source)
    counts = Counter(name for name, _, text in assignments if not text.rstrip().endswith(","))
    counters = {name for name, operator, _ in assignments if operator}
    counters.update(re.findall(r"(\w+)\.(?:append|extend)\(", source))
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
