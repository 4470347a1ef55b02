"""Filters, sorts and groups the results table. A run is given by its index in the table."""

import math
import operator
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from explog.logging_core.analysis import fields
from explog.logging_core.analysis.results import RUN, Column, Results, as_number, identity, spelled
from explog.logging_core.errors import UsageError

AGE_UNITS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_CONDITION = re.compile(r"\s*([^<>=!]+?)\s*([<>=!]=|[<>=])\s*([^<>=!\s].*?)\s*", re.DOTALL)
_ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_MOST_INFLUENCES = 4
_WORDS = {"true": True, "false": False, "none": None, "null": None}


@dataclass(frozen=True)
class Group:
    """The runs that agree in some arguments, and the statistics of one figure over them."""

    args: dict[str, Any]
    runs: int
    count: int
    """How many of the runs have the figure."""
    mean: float | None
    stdev: float | None
    min: float | None
    max: float | None
    best_run: str | None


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


def in_order(table: Results, column: Column, reverse: bool = False) -> list[int]:
    """Return the runs with the best or else the lowest first, and those without a value last."""
    values = [run.path for run in table.runs] if column.qualified == "name" else column.values
    keys = {}
    for index, value in enumerate(values):
        if value is not None and value == value:  # NaN is not equal to itself.
            number = None if column.kind == RUN and isinstance(value, str) else as_number(value)
            keys[index] = (1, 0.0, spelled(value)) if number is None else (0, number, "")
    known = sorted(keys, key=keys.__getitem__, reverse=(column.direction > 0) != reverse)
    return known + [index for index in range(len(values)) if index not in keys]


def groups(
    table: Results, by: Sequence[Column], figure: Column, order: Sequence[int] | None = None
) -> list[Group]:
    """Pool the runs that agree in `by`. Without an order of runs, the best mean comes first."""
    found, sign = [], -1 if figure.direction > 0 else 1
    for members in _partition(by, order or range(len(table.runs))):
        known = _finite(figure, members)
        values = list(known.values())
        best = min(known, key=lambda i: sign * known[i], default=None) if figure.direction else None
        found.append(
            Group(
                args={column.name: column.values[members[0]] for column in by},
                runs=len(members),
                count=len(values),
                mean=sum(values) / len(values) if values else None,
                stdev=math.sqrt(_squares(values) / (len(values) - 1)) if values[1:] else None,
                min=min(values, default=None),
                max=max(values, default=None),
                best_run=None if best is None else table.runs[best].path,
            )
        )
    if order is None:
        found.sort(key=lambda group: math.inf if group.mean is None else sign * group.mean)
    return found


def influences(table: Results, figure: Column) -> dict[str, float]:
    """Return the shares of a figure's variance that the most telling arguments explain.

    Each is judged on what those before it leave. Its share is epsilon squared, which gives an
    argument no credit for merely having many values.
    """
    left = _finite(figure, range(len(table.runs)))
    total, freedom = _squares(list(left.values())), len(left) - 1
    candidates = {column.name: _partition([column], left) for column in table.differing}
    shares: dict[str, float] = {}

    def share(name: str) -> float:
        within = sum(_squares([left[index] for index in part]) for part in candidates[name])
        unexplained = within * freedom / (freedom - len(candidates[name]) + 1)
        return (_squares(list(left.values())) - unexplained) / total

    while 0 < total < math.inf and len(shares) < _MOST_INFLUENCES:
        names = [
            n for n, parts in candidates.items() if n not in shares and 1 < len(parts) <= freedom
        ]
        if not names:
            break
        best = max(names, key=share)
        shares[best] = max(share(best), 0)
        freedom -= len(candidates[best]) - 1
        for part in candidates[best]:
            mean = sum(left[index] for index in part) / len(part)
            left.update({index: left[index] - mean for index in part})
    return shares


def _partition(by: Sequence[Column], runs: Iterable[int]) -> list[list[int]]:
    parts = defaultdict(list)
    for index in runs:
        parts[tuple(identity(column.values[index]) for column in by)].append(index)
    return list(parts.values())


def _finite(column: Column, runs: Iterable[int]) -> dict[int, float]:
    numbers = ((index, fields.number(as_number(column.values[index]))) for index in runs)
    return {index: value for index, value in numbers if value is not None}


def _squares(values: Sequence[float]) -> float:
    mean = sum(values) / max(len(values), 1)
    return sum((value - mean) * (value - mean) for value in values)
