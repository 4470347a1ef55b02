"""Follows a number in a script's source: from an expression to its variable, and on back.

Only syntax is read. A frame's variables are not, since reading them would keep its tensors alive.
"""

import ast
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

# A value is followed back through so many assignments and calls.
MAX_HOPS = 6
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
# These give the number that they get, or its mean.
_SAME_NUMBER = {
    *("item", "cpu", "numpy", "detach", "tolist", "float", "int", "round", "str", "array", "data"),
    *("long", "view", "reshape", "squeeze", "unsqueeze", "tensor", "asarray", "stack"),
    *("mean", "nanmean", "average", "sum", "avg", "global_avg", "val", "value", "compute"),
}
_GATHERS = ("append", "extend", "update", "add")

Around = tuple[ast.stmt, ...]


def parse_quietly(source: str | bytes) -> ast.Module:
    """Python has already warned of a bad escape. `catch_warnings` would repeat others."""
    filters = warnings.filters
    warnings.filters = [("ignore", None, Warning, None, 0)]
    try:
        return ast.parse(source)
    finally:
        warnings.filters = filters


class Source:
    """One file."""

    def __init__(self, content: bytes) -> None:
        tree = parse_quietly(content)
        self._module = Scope(tree, self)
        self._functions = [Scope(n, self) for n in ast.walk(tree) if isinstance(n, _FUNCTIONS)]

    def place(self, line: int, caller: "Place | None") -> "Place | None":
        around = (each for each in reversed(self._functions) if each.has(line))
        scope = next(around, self._module)
        found = [each for each in scope.statements if each.lineno <= line <= end_of(each)]
        return Place(scope, found[-1], caller) if found else caller

    def function(self, name: str) -> "Scope | None":
        found = [each for each in self._functions if each.name == name]
        return found[0] if len(found) == 1 else None


class Scope:
    """A function, or a module without its functions."""

    def __init__(self, node: ast.Module | ast.FunctionDef | ast.AsyncFunctionDef, source: Source):
        self.node, self.source, self.name = node, source, getattr(node, "name", "")

    def has(self, line: int) -> bool:
        return self.node.body[0].lineno <= line <= end_of(self.node.body[-1])

    @cached_property
    def statements(self) -> dict[ast.stmt, Around]:
        """In their order, each with the loops and branches around it."""
        return dict(_statements(self.node, ()))

    @cached_property
    def nodes(self) -> list[ast.AST]:
        return [node for statement in self.statements for node in own_nodes(statement)]

    @cached_property
    def bindings(self) -> dict[str, list[tuple[ast.stmt, ast.expr, int | None]]]:
        """The statements that set each variable or add to it, with the value and its index."""
        found: dict[str, list[tuple[ast.stmt, ast.expr, int | None]]] = {}
        for statement in self.statements:
            for target, value, index in bound_by(statement):
                found.setdefault(key_of(target), []).append((statement, value, index))
        return found

    @cached_property
    def results(self) -> list[ast.Return]:
        return [each for each in self.statements if isinstance(each, ast.Return) and each.value]

    @cached_property
    def parameters(self) -> list[str]:
        if isinstance(self.node, ast.Module):
            return []
        given = self.node.args
        every = (*given.posonlyargs, *given.args, *given.kwonlyargs)
        return [each.arg for each in every if each.arg not in ("self", "cls")]


@dataclass(frozen=True)
class Place:
    """A statement, and the one that has called its function."""

    scope: Scope
    statement: ast.stmt
    caller: "Place | None"

    def outwards(self) -> Iterator["Place"]:
        yield self
        yield from self.caller.outwards() if self.caller else ()

    def calls(self) -> list[ast.Call]:
        return [node for node in own_nodes(self.statement) if isinstance(node, ast.Call)]

    def called_by(self) -> ast.Call | None:
        calls = self.caller.calls() if self.caller else ()
        return next((call for call in calls if name_of(call) == self.scope.name), None)

    def binding(self, variable: ast.expr) -> "Value | None":
        """Return what a variable was last given above this statement, or by the caller."""
        key = key_of(variable)
        for statement, value, index in reversed(self.scope.bindings.get(key, ())):
            if statement.lineno < self.statement.lineno and self._may_follow(statement):
                return Value(value, Place(self.scope, statement, self.caller), index)
        if self.caller and key in self.scope.parameters and (call := self.called_by()):
            given = dict(zip(self.scope.parameters, call.args, strict=False))
            given |= {each.arg or "": each.value for each in call.keywords}
            return Value(given[key], self.caller) if key in given else None
        return None

    def has_rival(self) -> bool:
        """Tell whether this is in an `else`, whose `if` gives its variable another value."""
        branch = next(reversed(self.scope.statements[self.statement]), None)
        if not (isinstance(branch, ast.If) and self.statement in branch.orelse):
            return False
        own = {key_of(to): name_of(core_of(value)) for to, value, _ in bound_by(self.statement)}
        others = (bound for statement in branch.body for bound in bound_by(statement))
        return any(own.get(key_of(to), "") not in ("", name_of(core_of(v))) for to, v, _ in others)

    def _may_follow(self, earlier: ast.stmt) -> bool:
        """Nothing comes here from a branch beside it that ends by leaving."""
        around, own = self.scope.statements[earlier], self.scope.statements[self.statement]
        branch = around[-1] if around else None
        if not isinstance(branch, ast.If) or branch in own or around[:-1] != own[: len(around) - 1]:
            return True
        block = branch.body if earlier in branch.body else branch.orelse
        return not isinstance(block[-1], ast.Break | ast.Continue | ast.Return | ast.Raise)


@dataclass(frozen=True)
class Value:
    """An expression where it stands, or one element of it."""

    node: ast.expr
    place: Place
    index: int | None = None

    def trail(self) -> Iterator["Value"]:
        """Yield this, and then each expression from which the same number has come."""
        value: Value | None = self
        for _ in range(MAX_HOPS):
            if value is not None:
                yield value
                value = value._before()

    def elements(self) -> list["Value"]:
        """Return its parts, if it was written as a tuple or a list."""
        whole = next((each for each in self.trail() if hasattr(each.node, "elts")), self)
        return [Value(each, whole.place) for each in getattr(whole.node, "elts", ())]

    def _before(self) -> "Value | None":
        node, place, index = core_of(self.node), self.place, self.index
        if isinstance(self.node, ast.Subscript) and isinstance(self.node.slice, ast.Constant):
            index = self.node.slice.value if isinstance(self.node.slice.value, int) else None
        if isinstance(node, ast.Tuple | ast.List):
            has_element = index is not None and index < len(node.elts)
            return Value(node.elts[index or 0], place) if has_element else None
        if isinstance(node, ast.Call):
            function = place.scope.source.function(name_of(node))
            if not (function and function.results):
                return None
            result = function.results[-1]
            return Value(result.value or node, Place(function, result, place), index)
        found = place.binding(node) or place.binding(getattr(node, "value", node))
        if found and found.index is None:
            return Value(found.node, found.place, index)
        return found


def core_of(node: ast.expr) -> ast.expr:
    """Strip what leaves a number the same quantity, as all but `acc` of `100 * acc.item() / n`."""
    match node:
        case ast.BinOp(ast.Constant(), ast.Mult(), inner) | ast.BinOp(inner, ast.Div()):
            return core_of(inner)
        case ast.BinOp(inner, ast.Mult(), ast.Constant()):
            return core_of(inner)
        case ast.Call(function, given) if name_of(function) in _SAME_NUMBER:
            owner = getattr(function, "value", None)
            is_function = owner is None or name_of(owner) in ("np", "numpy", "torch", "statistics")
            number = given[0] if given and is_function else owner
            return core_of(number) if number else node
        case ast.Call(
            ast.Attribute(_, "cat" | "concatenate"), [ast.Tuple([_, new]) | ast.List([_, new])]
        ):
            return core_of(new)
        case ast.Attribute(inner, name) if name in _SAME_NUMBER:
            return core_of(inner)
        case ast.Subscript(inner, index) if not isinstance(getattr(index, "value", 0), str):
            return core_of(inner)
    return node


def bare(node: ast.expr) -> ast.expr:
    """Strip only what leaves a number the very same."""
    match node:
        case ast.Call(ast.Attribute(inner, "item"), []) | ast.Call(ast.Name("float"), [inner]):
            return bare(inner)
    return node


def parts_of(node: ast.expr) -> dict[int | str, ast.expr]:
    """Return what is written out in a tuple, a list or a dict, by its index or key."""
    match node:
        case ast.Tuple(parts) | ast.List(parts):
            return dict(enumerate(parts))
        case ast.Dict(keys, values):
            pairs = zip(keys, values, strict=True)
            return {str(k.value): value for k, value in pairs if isinstance(k, ast.Constant)}
        case ast.Call(ast.Name("dict" | "OrderedDict"), [], keywords):
            return {each.arg: each.value for each in keywords if each.arg}
    return {}


def key_of(node: ast.expr) -> str:
    """Return a variable's whole name, as `self.acc`. Any other expression has none."""
    match core_of(node):
        case ast.Name(name):
            return name
        case ast.Attribute(owner, name) | ast.Subscript(owner, ast.Constant(str(name))):
            return f"{key_of(owner)}.{name}"
    return ""


def name_of(node: ast.AST) -> str:
    match node:
        case ast.Name(name) | ast.Attribute(_, name) | ast.Subscript(_, ast.Constant(str(name))):
            return name
        case ast.Call(function):
            return name_of(function)
    return ""


def bound_by(statement: ast.stmt) -> Iterator[tuple[ast.expr, ast.expr, int | None]]:
    """Yield each variable that a statement sets or adds to, its value, and its index in that."""
    match statement:
        case ast.Assign(targets, value):
            for target in targets:
                parts = getattr(target, "elts", None)
                if parts and len(parts) == len(values := getattr(value, "elts", ())):
                    yield from ((*pair, None) for pair in zip(parts, values, strict=True))
                else:
                    for index, part in enumerate(parts or [target]):
                        yield part, value, index if parts else None
        case ast.AugAssign(target, ast.Add(), value) | ast.AnnAssign(
            target, _, ast.expr() as value
        ):
            yield target, value, None
        case ast.Expr(ast.Call(ast.Attribute(target, method), [value, *_])) if method in _GATHERS:
            yield target, value, None


def end_of(statement: ast.stmt) -> int:
    return statement.end_lineno or statement.lineno


def _statements(node: ast.AST, around: Around) -> Iterator[tuple[ast.stmt, Around]]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.stmt) and not isinstance(child, (*_FUNCTIONS, ast.ClassDef)):
            yield child, around
            yield from _statements(child, (*around, child))
        elif isinstance(child, ast.excepthandler | ast.match_case):
            yield from _statements(child, around)


def own_nodes(statement: ast.stmt) -> Iterator[ast.AST]:
    """Yield a statement's expressions, without those of the statements inside it."""
    for child in ast.iter_child_nodes(statement):
        if isinstance(child, ast.expr | ast.withitem):
            yield from ast.walk(child)
