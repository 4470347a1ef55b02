"""Finds the variables that a script compares with their best, and when they hold such a score."""

import ast
from collections.abc import Iterator
from typing import NamedTuple

from explog.logging_core import names
from explog.logging_core.console.kept_best import compared_in
from explog.logging_core.console.scored_data import (
    held_out,
    only_split,
    split_of_value,
    splits_of,
    trains,
)
from explog.logging_core.console.statements import (
    Around,
    Place,
    Scope,
    Value,
    bare,
    bound_by,
    core_of,
    end_of,
    key_of,
    name_of,
    own_nodes,
)


class Compared(NamedTuple):
    """A variable that the script compares with its best so far, or keeps along with that best."""

    node: ast.expr
    direction: int
    """It is 0 for a test score that is only kept along."""
    name: str
    """As a metric's, or empty unless it is surely an evaluation's score."""


def compared_before(place: Place) -> list[Compared]:
    """Return what was compared on the way to a statement, and is still in its variable.

    A function that is given the score has it from the start, and may save before it compares.
    """
    line = place.statement.lineno
    found: dict[str, Compared] = {}
    for value, way in compared_in(place):
        at, sets = value.place.statement.lineno, _lines_that_set(value.node, place.scope)
        is_given = key_of(value.node) in place.scope.parameters and not sets
        if is_given or (at <= line and not any(at < n < line for n in sets)):
            found |= _described(value, way)
    return list(found.values())


def compared_after(evaluation: Place, line: int | None, has_trained: bool) -> list[Compared]:
    """Return what a loop makes of an evaluation and compares, as far as it can be read at a line.

    Only if the script `has_trained` since may the loop have gone round. With no `line`, return all.
    """
    found: dict[str, Compared] = {}
    for value, way in compared_in(evaluation):
        if _is_made_of(value, evaluation, line, has_trained):
            found |= _described(value, way)
            for name, test in _tests_kept_by(value.place):
                if _is_made_of(test, evaluation, line, has_trained):
                    found[name] = Compared(test.node, names.NEITHER, name)
    return [each for each in found.values() if each.name]


def _described(value: Value, way: int) -> dict[str, Compared]:
    name, split = name_of(core_of(value.node)).lower().strip("_"), split_of_value(value)
    if not (split or trains(value.place.scope)):
        split = only_split(splits_of([value.place.scope.name]))
    if names.own_split(name):
        split = names.parse(name).split
    else:
        name = names.in_split(name, split)
    direction = way or names.direction(name)
    return (
        {name: Compared(value.node, direction, name * bool(held_out(split)))} if direction else {}
    )


def _tests_kept_by(branch: Place) -> Iterator[tuple[str, Value]]:
    """Yield the name and value of `test_acc = tmp_test_acc` below `if val_acc > best`."""
    for statement in getattr(branch.statement, "body", ()):
        for target, value, index in bound_by(statement):
            called = (name_of(core_of(each)).lower() for each in (target, value))
            tests = [n for n in called if names.parse(n).split == "test" and names.direction(n)]
            if tests and index is None and key_of(value):
                yield min(tests, key=len), Value(bare(value), branch)


def _is_made_of(value: Value, evaluation: Place, line: int | None, has_trained: bool) -> bool:
    """Tell whether a variable has got its value since an evaluation, and has it still at a line."""
    scope, comparison = evaluation.scope, value.place.statement
    loops, sets = _loops(scope.statements[comparison]), _lines_that_set(value.node, scope)
    makers = [n for n in sets if evaluation.statement.lineno <= n <= comparison.lineno]
    if not (loops and makers and line):
        return bool(loops and makers)
    # A sum over the batches is whole only after their loop, which may also be the training's.
    inner = [each for each in _loops(tuple(scope.statements)) if each not in loops]
    if any(_has(each, line) and _has(each, evaluation.statement.lineno) for each in inner):
        return False
    made = max([*makers, *(end_of(each) for each in inner if _has(each, max(makers)))])
    later = [n for n in sets if n > comparison.lineno]
    if line > made:
        return all(n >= line for n in later)
    turned = next((each for each in reversed(loops) if _has(each, line)), None)
    if turned is None or (turned is loops[-1] and not has_trained):
        return False
    return not any(_has(turned, n) and (n < line or n in later) for n in sets)


def _lines_that_set(variable: ast.expr, scope: Scope) -> list[int]:
    """Return the last line of each statement that gives a variable a value, or adds one to it."""
    key = key_of(variable)
    lines = [end_of(statement) for statement, _, _ in scope.bindings.get(key, ())]
    for statement in scope.statements:
        stored = (n for n in own_nodes(statement) if isinstance(getattr(n, "ctx", 0), ast.Store))
        if any(isinstance(n, ast.expr) and f"{key}.".startswith(f"{key_of(n)}.") for n in stored):
            lines.append(statement.lineno if hasattr(statement, "body") else end_of(statement))
    return lines


def _loops(statements: Around) -> list[ast.stmt]:
    return [each for each in statements if isinstance(each, ast.For | ast.While)]


def _has(statement: ast.stmt, line: int) -> bool:
    return statement.lineno <= line <= end_of(statement)
