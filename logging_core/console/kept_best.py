"""Finds in a script's source the values of which it keeps the best, and which way that is.

`if acc > best: best = acc` says that `acc` picks the weights, and that higher is better.
"""

import ast
import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import product
from typing import NamedTuple

from explog.logging_core import names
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
    parts_of,
)

# Under any other name, `limit = min(x, limit)` only clips.
_RECORD = r"(?i)best|(?<![a-z])(?:min|max|low|high|top|record|prev)"
_STOPPER = r"(?i)stop|is_?(?:best|better)|improve"
_EXTREMES = {
    **dict.fromkeys(("min", "argmin", "nanargmin"), names.LOWER),
    **dict.fromkeys(("max", "argmax", "nanargmax"), names.HIGHER),
}


class _Records(NamedTuple):
    ways: dict[str, int]
    """The variables whose best a function keeps, each with the better way if that shows."""
    holders: set[str]
    """Those with which it compares them."""
    sure: dict[str, int]
    """The ways of those that it saves by or calls best. `max_loss` may hold the worst."""


def record_of(value: Value, surely: bool = False) -> int | None:
    """Return the better way of a value of which the script keeps the best, or 0, or else None."""

    def ways_in(scope: Scope) -> dict[str, int]:
        return _records(scope).sure if surely else _records(scope).ways

    keys = {key: each.place for each in value.trail() if (key := _element(each.node))}
    for key, place in keys.items():
        if key in (ways := ways_in(place.scope)):
            return ways[key]
    returned = set(keys)
    for place in value.place.outwards():
        if not (place.caller and place.called_by()):
            break
        returned = {
            _element(variable) + ending + key.removeprefix(own)
            for variable, _, index in bound_by(place.caller.statement)
            for result in place.scope.results
            for ending, part in _received(result, index, place)
            for key in returned
            if (own := _element(part)) and f"{key}.".startswith(f"{own}.")
            if ending or not _returns_either(place, index)
        }
        ways = ways_in(place.caller.scope)
        if kept := returned & ways.keys():
            return ways[min(kept)]
    return None


def _returns_either(place: Place, index: int | None) -> bool:
    """Tell whether a function returns one quantity or another, so that only the run tells which."""
    wholes = (dict(_received(result, index, place)).get("") for result in place.scope.results)
    return len({names.parse(_element(each)).quantity for each in wholes if each} - {""}) > 1


def holds_record(value: Value) -> bool:
    """Tell whether a value is the `best` of `if acc > best`."""
    return _element(value.node) in _records(value.place.scope).holders


def compared_in(place: Place) -> Iterator[tuple[Value, int]]:
    """Yield each score that is compared with its best whenever a statement runs, with its way."""
    scope = place.scope
    around = scope.statements[place.statement]
    ways = dict(_beating_a_given_best(around)) | _records(scope).ways
    for statement, own in scope.statements.items() if ways else ():
        at = Place(scope, statement, place.caller)
        for side in map(bare, _compared_by(at)) if own == around[: len(own)] else ():
            if _element(side) in ways:
                yield Value(side, at), ways[_element(side)]


def _beating_a_given_best(around: Around) -> Iterator[tuple[str, int]]:
    """Yield the score and its way of `if acc > best: save()`, where the caller keeps `best`.

    A function may have such a branch for each of several scores, so only one that was taken counts.
    """
    for branch in around:
        match branch:
            case ast.If(ast.Compare(score, [_], [best])) if _saves(branch):
                if "best" in _element(best).lower() and names.parse(_element(score)).quantity:
                    yield _element(score), _way(branch.test, _element(score), _element(best))[0]


def _compared_by(place: Place) -> Iterator[ast.expr]:
    for node in own_nodes(place.statement):
        if isinstance(node, ast.Compare):
            yield from (node.left, *node.comparators)
        elif isinstance(node, ast.Call) and (name_of(node) in ("min", "max") or _stops(node)):
            yield from node.args


def _stops(call: ast.Call) -> bool:
    """Tell whether a call is given a score to compare with its best, as an early stopper is."""
    is_given = bool(call.args) and not re.search("(?i)best", _element(call.args[0]))
    return is_given and bool(re.search(_STOPPER, _element(call.func)))


def _received(result: ast.Return, index: int | None, at: Place) -> Iterator[tuple[str, ast.expr]]:
    """Yield what a caller's variable gets, and each of its parts, with that part's ending."""
    if (whole := result.value if index is None else _parts(result, at).get(index)) is not None:
        yield "", whole
    for key, part in _parts(result, at).items() if index is None else ():
        yield f".{key}", part


def _parts(result: ast.Return, at: Place) -> dict[int | str, ast.expr]:
    value = result.value or ast.Constant(None)
    bound = Place(at.scope, result, None).binding(value)
    return parts_of(bound.node if bound and isinstance(value, ast.Name) else value)


def record_like(name: str, split: str, place: Place) -> int | None:
    """A score may be printed from one variable and compared in another, as `stats["acc1"]`."""
    quantity = names.parse(name).quantity
    for each in place.outwards():
        for key in _records(each.scope).ways:
            other = names.parse(key)
            may_be_fit = other.split == "train" or (quantity == "loss" and not other.split)
            is_of_other_data = (split, other.split) == ("test", "val")
            if other.quantity == quantity != "" and not (may_be_fit or is_of_other_data):
                return names.NEITHER
    return None


@lru_cache(maxsize=256)
def _records(scope: Scope) -> _Records:
    """If a function saves weights for some of the scores whose best it keeps, only those count."""
    found: dict[str, int] = {}
    holders: dict[str, str] = {}
    saved_by: set[str] = set()
    for call in scope.nodes:
        if isinstance(call, ast.Call) and _stops(call):
            found[_element(getattr(call.args[0], "operand", call.args[0]))] = names.NEITHER
    for statement, around in scope.statements.items():
        for score, way in _picked_from_history(Place(scope, statement, None)):
            found[score] = way
            saved_by |= {score} if isinstance(statement, ast.If) else set()
        for target, value, _ in bound_by(statement):
            best = _element(target)
            is_named = re.search(_RECORD, best)
            if isinstance(value, ast.Call) and name_of(value) in ("max", "min"):
                if is_named and best in (keys := set(map(_element, value.args))):
                    found |= dict.fromkeys(keys - {best}, _EXTREMES[name_of(value)])
                continue
            branches = (each for each in around if isinstance(each, ast.If))
            for branch, score in product(branches, _terms(value)):
                way, part = _way(_condition(scope, branch), score, best)
                if way and (is_named or _saves(branch)):
                    score += part
                    found[score] = way if statement.lineno <= end_of(branch.body[-1]) else -way
                    saved_by |= {score} if _saves(branch) else set()
                    holders[score] = best + part
    kept = {key: way for key, way in found.items() if key and key in (saved_by or found)}
    for key, way in list(kept.items()):  # As in `losses.append(loss)`, `if losses[-1] < best`.
        added = (v for s, v, _ in scope.bindings.get(key, ()) if isinstance(s, ast.Expr))
        kept |= dict.fromkeys(filter(None, map(_element, added)), way)
    sure = saved_by | {score for score, best in holders.items() if "best" in best.lower()}
    own_holders = {best for score, best in holders.items() if score in kept}
    return _Records(kept, own_holders, {key: kept[key] for key in sure & kept.keys()})


def _terms(node: ast.expr) -> list[str]:
    """Return the variable, or those of a sum or a tuple of scores."""
    if isinstance(node, ast.Tuple | ast.List):
        return [term for each in node.elts for term in _terms(each)]
    if isinstance(core := core_of(node), ast.BinOp) and isinstance(core.op, ast.Add):
        return [*_terms(core.left), *_terms(core.right)]
    return list(filter(None, [_element(node)]))


def _picked_from_history(place: Place) -> Iterator[tuple[str, int]]:
    """Yield the score and its way, if a statement picks weights by a list of that score's values.

    It finds the best's place, as `best_epoch = np.argmin(losses)`, or saves at `min(losses)`.
    """
    statement, calls = place.statement, place.calls()
    is_named = any(re.search(_RECORD, _element(each[0])) for each in bound_by(statement))
    for call in calls:
        if not (way := _EXTREMES.get(name := name_of(call))):
            continue
        if isinstance(statement, ast.If):
            picks = _saves(statement)
        else:
            picks = is_named and ("arg" in name or "index" in map(name_of, calls))
        history = key_of(call.args[0]) if picks and len(call.args) == 1 else ""
        for added, value, _ in place.scope.bindings.get(history, ()) if history else ():
            score, is_looped = _element(value), bool(place.scope.statements[added])
            if is_looped and names.parse(score).quantity and way != -names.direction(score):
                yield score, way


def _condition(scope: Scope, branch: ast.If) -> ast.expr:
    """Return what a branch asks, also if a flag such as `is_best` holds the answer."""

    def given(node: ast.expr) -> ast.expr:
        bound = Place(scope, branch, None).binding(node) if key_of(node) else None
        return bound.node if bound else node

    match condition := given(branch.test):
        case ast.Compare(gain, [sign], [_]):  # `acc - best > least` asks what `acc > best` does.
            match given(gain):
                case ast.BinOp(one, ast.Sub(), other) if _element(one) and _element(other):
                    return ast.BoolOp(ast.Or(), [condition, ast.Compare(one, [sign], [other])])
    return condition


def _way(condition: ast.expr, score: str, best: str) -> tuple[int, str]:
    """Return 1 if a condition asks whether a score is above the best, and -1 if below.

    If both are whole results, also return the part that is compared, such as `.rmse`.
    """
    for test in ast.walk(condition):
        if isinstance(test, ast.Compare):
            sign = type(test.ops[0])
            way = (sign in (ast.Gt, ast.GtE)) - (sign in (ast.Lt, ast.LtE))
            left, right = (
                {_element(node) for node in ast.walk(side) if isinstance(node, ast.expr)}
                for side in (test.left, test.comparators[0])
            )
            if order := (score in left and best in right) - (score in right and best in left):
                parts = (key.removeprefix(score) for key in left | right)
                shared = (part for part in parts if part[:1] == "." and best + part in left | right)
                return way * order, max(shared, key=len, default="")
    return 0, ""


def _element(node: ast.expr) -> str:
    """`scores[1]` is not `scores[2]`, but `losses[-1]` is what was last added to `losses`."""
    parts = (each for each in ast.walk(node) if isinstance(each, ast.Subscript))
    indices = [ast.unparse(each.slice) for each in parts if key_of(each) == key_of(each.value)]
    return key_of(node) and ".".join((key_of(node), *(i for i in indices if i != "-1")))


def _saves(branch: ast.If) -> bool:
    calls = (node for node in ast.walk(branch) if isinstance(node, ast.Call))
    return any(re.search("save|checkpoint|deepcopy", name_of(call)) for call in calls)
