"""Reads a number from a variable of the script, and keeps none of its objects alive."""

import ast
import inspect
import sys
from types import FrameType

from explog.logging_core.log.values import plain_number


def may_read(function: ast.AST) -> bool:
    """Reading would refresh the dict that `locals()` has given to a function."""
    calls = (node for node in ast.walk(function) if isinstance(node, ast.Call))
    called = {(getattr(call.func, "id", ""), bool(call.args)) for call in calls}
    return called.isdisjoint({("locals", False), ("vars", False), ("exec", True)})


def number_in(frame: FrameType, variable: ast.expr) -> int | float | None:
    """Return the value of `acc`, `meter.avg`, `stats["acc"]` or `losses[-1]`, if it is a number."""
    own = frame.f_locals
    try:
        return plain_number(_value_of(variable, own, frame.f_globals))
    finally:
        # Before Python 3.13 this is a copy, which the frame keeps with every tensor in it.
        if sys.version_info < (3, 13) and frame.f_code.co_flags & inspect.CO_OPTIMIZED:
            own.clear()


def _value_of(node: ast.expr, own: dict[str, object], shared: dict[str, object]) -> object:
    match node:
        case ast.Name(name):
            return own.get(name, shared.get(name))
        case ast.Attribute(owner, name):
            return inspect.getattr_static(_value_of(owner, own, shared), name, None)
        case ast.Subscript(
            owner, ast.Constant() | ast.UnaryOp(ast.USub(), ast.Constant()) as index
        ):
            whole, key = _value_of(owner, own, shared), ast.literal_eval(index)
            if isinstance(whole, dict):
                return dict.get(whole, key)
            if isinstance(whole, list | tuple) and isinstance(key, int):
                return whole[key] if -len(whole) <= key < len(whole) else None
    return None
