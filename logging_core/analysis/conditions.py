"""The conditions of `explog ls --where`, and the runs of a table for which they hold."""

import operator
import re
from collections.abc import Callable
from fnmatch import fnmatchcase
from typing import Any

from explog.logging_core.analysis.results import Column, Results
from explog.logging_core.analysis.settings import as_number, spelled
from explog.logging_core.errors import UsageError

AGE_UNITS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_CONDITION = re.compile(r"\s*([^<>=!]+?)\s*([<>=!]=|[<>=])\s*([^<>=!\s].*?)\s*", re.DOTALL)
_ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_WORDS = {"true": True, "false": False, "none": None, "null": None}


def matching(table: Results, condition: str) -> tuple[Column, set[int]]:
    """Parse `KEY OP VALUE`. Return the key's column, and the runs for which it holds."""
    if not (match := _CONDITION.fullmatch(condition)):
        raise UsageError(
            f"--where takes 'KEY OP VALUE' in quotes, such as 'lr < 0.01', not {condition!r}; "
            "OP is one of = != < <= > >="
        )
    key, sign, text = match.groups()
    column = table.column(key)
    holds = _test(column, sign, text[1:-1] if text[0] == text[-1] in "'\"" else text)
    return column, {index for index, value in enumerate(column.values) if holds(value)}


def _test(column: Column, sign: str, text: str) -> Callable[[Any], bool]:
    number = as_number(text)
    if column.qualified == "age" and text[-1:] in AGE_UNITS and (count := as_number(text[:-1])):
        number = count * AGE_UNITS[text[-1]]
    is_numeric = {int, float} & (kinds := set(map(type, column.values))) and str not in kinds
    is_word = text.lower() in (*_WORDS, "nan")
    if number is None and (sign in _ORDERS or (is_numeric and not is_word)):
        raise UsageError(
            f"--where needs a number after '{column.name} {sign}', not {text!r}; "
            "give each condition a --where of its own"
        )
    if sign in _ORDERS and number is not None:
        return lambda value: (own := as_number(value)) is not None and _ORDERS[sign](own, number)

    def equals(value: Any) -> bool:
        if isinstance(value, list) and any(map(equals, value)):
            return True
        if value is None or isinstance(value, bool):
            return _WORDS.get(text.lower(), text) is value
        if number is not None:
            return as_number(value) == number
        own, wanted = spelled(value), text
        if not isinstance(value, str):
            own, wanted = (part.replace(" ", "").lower() for part in (own, wanted))
        return own == wanted or ("*" in wanted and fnmatchcase(own, wanted))

    return lambda value: equals(value) != (sign == "!=")
