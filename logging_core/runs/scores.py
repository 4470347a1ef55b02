"""Puts scores at a step that has passed, without replacing what the training logged there.

The script's process does so itself. For a helper, which opens no log, the supervisor does.
"""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from explog.logging_core.log.entries import Cells
from explog.logging_core.log.format import STEP, TIME
from explog.logging_core.log.reader import RunReader
from explog.logging_core.log.values import plain_number
from explog.logging_core.names import is_about_weights, plain_name


def values_of_step(path: Path, step: int) -> Cells:
    """Return what a log has at a step from the job that trained it, and not from later ones."""
    own: Cells = {}
    untimed: Cells = {}
    for item in RunReader(path).backwards(lambda rows: rows.at_count(step)):
        if isinstance(item, dict):
            own = item | own if item.get(STEP) == step else own
        elif item.kind == "evaluation":
            own = {}
        elif item.kind == "segment":
            if TIME in own:
                break
            own, untimed = {}, untimed or own
    return own if TIME in own else untimed or own


def beside(own: Cells, scores: Mapping[Any, Any]) -> dict[Any, Any]:
    """Return the scores that are news to a step. One that differs from its own gets a new name."""
    return {
        marked(name, "reloaded") if name in own else name: value
        for name, value in scores.items()
        if name not in own or (is_about_weights(name) and not _is_same(own[name], value))
    }


def marked(name: str, mark: str) -> str:
    plain = plain_name(name)
    return f"{name.removesuffix(plain)}{mark}/{plain}"


def _is_same(logged: object, value: object) -> bool:
    number = plain_number(value)
    is_number = isinstance(logged, int | float) and number is not None
    return math.isclose(logged, number, rel_tol=1e-6) if is_number else logged == value  # type: ignore[arg-type]
