"""Finds out from its graph whether the script has divided a loss for accumulation."""

from typing import Any

from explog.logging_core.capture.loop.stretch import Division

# As in `a / 4 + b / 4`.
_MAX_SUMS = 8


def division_of(loss: Any) -> Division | None:
    """Return the division that made `loss`, if that was its last operation."""
    node = getattr(loss, "grad_fn", None)
    for _ in range(_MAX_SUMS):
        if not type(node).__name__.startswith("AddBackward"):
            break
        node = node.next_functions[0][0]  # type: ignore[union-attr]
    name = type(node).__name__
    if not name.startswith(("DivBackward", "MulBackward", "CompiledFunction")):
        return None
    number = _constant(node)
    if name.startswith("Mul") and number:
        return Division(1 / number, is_factor=True)
    return Division(number or None)


def _constant(node: Any) -> float | None:
    """Return the second operand if it is a plain number, and reading it can have no effect."""
    # Unpacking what activation checkpointing has saved would run its recomputation.
    if getattr(getattr(node, "_raw_saved_other", None), "unpack_hook", True) is not None:
        return None
    other = node._saved_other
    is_plain = other is not None and other.is_cpu and not other.dim() and not other.requires_grad
    return float(other.item()) if is_plain else None
