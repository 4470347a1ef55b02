"""Reads arguments that were written as the repr of a dict or a `Namespace`. Nothing is run."""

import ast
import re
import warnings
from typing import Any

from explog.logging_core.importers.delimited_text import Line
from explog.logging_core.logfile.values import plain_args

OPENING = re.compile(r"\{|[\w.]+\(")
_TOKEN = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|.""")
_ARGUMENT = re.compile(r"""\s*(?:u?(['"])(.*?)\1:|([^=:]+)[=:])\s*(.*)""")


def arguments_above(lines: list[Line]) -> dict[str, Any]:
    """Return the arguments in the first comment that is the repr of a dict or a `Namespace`."""
    for line in lines:
        if line.comment and (opening := OPENING.match(line.comment)):
            found = map(_ARGUMENT.fullmatch, _items(line.comment[opening.end() :]))
            return plain_args({m[2] or m[3]: literal(m[4]) for m in found if m})
    return {}


def literal(text: str) -> Any:
    """Return a literal's value. Anything else, a call above all, stays text."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            return ast.literal_eval(text)
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            return text


def _items(text: str) -> list[str]:
    """Split the inside of a repr at its own commas, up to the bracket that closes it."""
    items, depth = [""], 0
    for token in _TOKEN.findall(text):
        depth += (token in "([{<") - (token in ")]}>")
        if depth < 0:
            break
        if token == "," and not depth:
            items.append("")
        else:
            items[-1] += token
    return items
