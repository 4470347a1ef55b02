"""Finds in a script's source the data that a number is about: training, validation or test data.

A split is `train`, `val`, `test`, `eval` for held-out data of either kind, or else empty.
"""

import ast
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import islice

from explog.logging_core import names
from explog.logging_core.console.statements import (
    Place,
    Scope,
    Value,
    bound_by,
    core_of,
    key_of,
    name_of,
)

_NOT_DATA = r"step|epoch|runs|size|interval|freq|every|num|writer|logger|dir|transform|mode\b|^is_"
_GLUED_DATA = r"(?<![a-z])(train|valid|val|dev|eval|test)(?:data)?(?:loader|set|iter|data|x|y)\b"
_TRAINS = r"(?i)backward|zero_grad|fit|learn|(?:\w+_)?train(?!ing_?[a-z]|_?(?:data|load))\w*"
# `valid` is also a GAN's label, `val` any value, and `dev` a device.
_AMBIGUOUS = ("val", "valid", "dev")


def split_of_value(value: Value) -> str:
    """Go by its variables' names, then by the call that makes it, then by the loop that does."""
    is_fit = any(_is_backpropagated(each.place) for each in list(value.trail())[1:])
    if is_fit and not held_out(_made_of(value)):  # One function may train and evaluate.
        return "train"
    trail = []
    for each in value.trail():
        trail.append(each)
        if isinstance(made := core_of(each.node), ast.Call):
            if is_training(made):
                # A function that trains may end with an evaluation, and return its score.
                returned = next(islice(each.trail(), 1, None), None)
                if returned and (split := held_out(split_of_value(returned))):
                    return split
                return "" if splits_of(identifiers(ast.walk(made))) - {"train"} else "train"
            given = held_out(_split_of_arguments(made, each.place))
            if split := only_split({given, _split_in(name_of(made))} - {""}) or given:
                return split
            break
        if split := only_split(splits_of(identifiers(ast.walk(made)))):
            return "val" if split == "test" and _made_of(each) == "val" else split
    for each in trail[1:]:
        # A training loop may evaluate now and then, and so says nothing of what is in a branch.
        around = each.place.scope.statements[each.place.statement]
        split = split_of_loop(each.place)
        if held_out(split) if any(isinstance(s, ast.If) for s in around) else split:
            return split
    inputs = (node for node in ast.walk(trail[-1].node) if isinstance(node, ast.Name))
    bindings = filter(None, map(trail[-1].place.binding, inputs))
    return only_split({held_out(split_of_loop(each.place)) for each in bindings} - {""})


def _made_of(value: Value) -> str:
    """Return the data that it is computed from. Many have `test_stats = evaluate(val_loader)`."""
    made = next((each for each in value.trail() if isinstance(core_of(each.node), ast.Call)), value)
    call = core_of(made.node)
    return _split_of_arguments(call, made.place) if isinstance(call, ast.Call) else ""


def _is_backpropagated(place: Place) -> bool:
    """Tell whether a backward pass follows from a variable, before that is set again."""
    keys = {key_of(target) for target, _, _ in bound_by(place.statement)} - {""}
    for later in place.scope.statements if keys else ():
        if later.lineno > place.statement.lineno:
            calls = Place(place.scope, later, None).calls()
            if any(name_of(call) == "backward" for call in calls):
                parts = (node for node in ast.walk(calls[0]) if isinstance(node, ast.expr))
                if not keys.isdisjoint(map(key_of, parts)):
                    return True
            if isinstance(later, ast.Assign) and not keys.isdisjoint(map(key_of, later.targets)):
                break
    return False


def split_of_callers(place: Place) -> tuple[str, bool]:
    """Return the data that a statement's function was called for, and whether it was given that.

    What a function is called, such as `test`, counts for less than what it is given.
    """
    by_name = ""
    for inner in place.outwards():
        if not inner.caller or re.fullmatch(_TRAINS, inner.scope.name):
            break
        call = inner.called_by()
        split = split_of_call(inner.caller, [call] if call else [])
        if trains(inner.scope):  # It may serve for both, and evaluate if given no optimizer.
            is_given = inner is place and held_out(split) and not splits_in(inner.scope)
            return (split, True) if is_given else (by_name, False)
        if split not in ("", "eval"):
            return split, True
        own = held_out(_split_in(inner.scope.name))
        by_name = own if own in ("val", "test") else by_name or own or split
    return by_name, False


def split_of_call(place: Place, calls: Sequence[ast.Call]) -> str:
    """Return the data that a statement passes to some calls, or names their result by."""
    if not calls or any(map(is_training, calls)):
        return ""
    given = only_split({_split_of_arguments(call, place) for call in calls} - {""})
    named = only_split(splits_of(identifiers(target for target, _, _ in bound_by(place.statement))))
    return named if given in ("", "eval") and named else given


def _split_of_arguments(call: ast.Call, place: Place) -> str:
    given = (*call.args, *(keyword.value for keyword in call.keywords))
    evaluates = bool(held_out(_split_in(name_of(call))))
    splits = {_split_of_data(each, place, evaluates) for each in given}
    return only_split((splits | splits_of(identifiers(call.keywords))) - {""})


def split_of_loop(place: Place) -> str:
    for loop in reversed(place.scope.statements[place.statement]):
        head = Place(place.scope, loop, place.caller)
        if isinstance(loop, ast.For) and (split := _split_of_data(loop.iter, head, True)):
            return split
    return ""


def _split_of_data(data: ast.expr, place: Place, is_data: bool) -> str:
    """What the caller passes counts for more than the name of the parameter."""
    for node in ast.walk(data):
        if isinstance(node, ast.Name) and (given := place.binding(node)):
            is_wrapped = name_of(given.node) in ("tqdm", "enumerate", "iter")
            is_followed = is_wrapped or given.place is place.caller
            if is_followed and (split := _split_of_data(given.node, given.place, is_data)):
                return split
            is_loader = name_of(given.node) == "DataLoader"  # As `test_loader` of `val_set` is.
            if is_loader and only_split(splits_of(identifiers(ast.walk(given.node)))) == "val":
                return "val"
    if is_data and name_of(data) in _AMBIGUOUS and not isinstance(data, ast.Call):
        return "val"
    return only_split(splits_of(identifiers(ast.walk(data))))


@lru_cache(maxsize=256)
def trains(scope: Scope) -> bool:
    return bool(re.fullmatch(_TRAINS, scope.name)) or any(map(is_training, scope.nodes))


def is_training(node: ast.AST) -> bool:
    """`model.train()` only sets a mode, but `trainer.train()` trains."""
    if not (isinstance(node, ast.Call) and re.fullmatch(_TRAINS, name_of(node))):
        return False
    if not (isinstance(node.func, ast.Attribute) and node.func.attr == "train"):
        return True
    has_data = any(not isinstance(each, ast.Constant) for each in node.args)
    return has_data or "train" in name_of(node.func.value).lower()


@lru_cache(maxsize=256)
def splits_in(scope: Scope) -> set[str]:
    """Return the kinds of held-out data that a function names."""
    return splits_of(identifiers(scope.nodes)) & {"val", "test"}


def identifiers(nodes: Iterable[ast.AST]) -> Iterator[str]:
    for node in nodes:
        match node:
            case ast.Name(name) | ast.Attribute(_, name) if name not in _AMBIGUOUS:
                yield name
            case ast.keyword(str(name), ast.Constant(True)):
                yield name
            case ast.Constant(str(text)) if text.isidentifier():
                yield text


def splits_of(identifiers: Iterable[str]) -> set[str]:
    return set(map(_split_in, identifiers)) - {""}


def _split_in(identifier: str) -> str:
    """`eval_steps` and `test_dir` name no data."""
    if re.search(_NOT_DATA, text := identifier.lower()) and not re.search(r"(?<!_)_epoch$", text):
        return ""
    glued = re.search(_GLUED_DATA, " ".join(names.parse(identifier).words))
    name = names.parse(glued[1] if glued else identifier)
    return "eval" if name.split_word.startswith("eval") else name.split


def only_split(splits: set[str]) -> str:
    specific = splits - {"eval"} if splits & {"val", "test"} else splits
    return next(iter(specific)) if len(specific) == 1 else ""


def held_out(split: str) -> str:
    return "" if split == "train" else split
