"""A check for the authors of sinks, to be called from pytest."""

import copy
import math
import time
import uuid
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from explog.logging_core.delivery import contained
from explog.logging_core.delivery.external_logger import Checkpoint, LogDict, RunLog
from explog.logging_core.delivery.spec import parse_spec
from explog.logging_core.log import format as fmt
from explog.logging_core.log.media import item_of

__all__ = ["check_sink"]

_ARGS = {"lr": 0.1, "layers": [8, 4], "resume": None, "amp": True, "data": {"path": "dé/jà"}}
_LOSSES = [2.0, 1.5, 1.0, 0.5]
# Rows without timings, as `explog.log` makes them. Their steps may repeat, and go back.
_AWKWARD: list[tuple[int, dict[str, Any]]] = [
    (2, {"a key, first seen late (%)": 1, "précision/top-1": 0.5}),
    (3, {"grad_norm": math.nan, "scale": math.inf, "tokens_seen": 2**70}),
    (2, {"sample": 'text with a comma, a "quote"\nand a second line'}),
]


def check_sink(
    sink: str | Callable[[], Any], read_losses: Callable[[str], Iterable[float]] | None = None
) -> None:
    """Put a sink through what real runs do to it, and let its exceptions out.

    There is a run with awkward arguments and rows, a second instance that continues it as after
    `--append`, and a run that is killed before its first row.

    Args:
        sink: A SPEC, or a class or function that makes the sink when called without arguments.
        read_losses: Given an experiment id, returns each `loss` that has reached the destination
            for that run. They must all be there, once and in order.
    """
    make = parse_spec(sink).create if isinstance(sink, str) else sink
    if not callable(make):
        raise TypeError("several instances are needed: pass the class, or `lambda: MySink(...)`")
    run = f"check_{uuid.uuid4().hex[:8]}"
    timed = [_timed(step, loss) for step, loss in enumerate(_LOSSES, 1)]
    awkward = [{fmt.ELAPSED: 1.0, fmt.STEP: step, **values} for step, values in _AWKWARD]
    _drive(make(), run, timed[:2] + awkward, "failed", 1)
    _drive(make(), run, timed[2:], "finished", None)
    _drive(make(), f"{run}_empty", [], "killed", 137)
    if read_losses and (found := list(read_losses(run))) != _LOSSES:
        raise AssertionError(
            f"two instances in turn logged the losses {_LOSSES} for one run, but it has {found}"
        )


def _timed(step: int, loss: float) -> dict[str, float]:
    counts = (0.5, step * 0.5, 8, step * 8, step, 16.0)
    return dict(zip(fmt.FIXED_COLUMNS, counts, strict=True)) | {"time_other": 0.5, "loss": loss}


def _drive(sink: Any, run: str, rows: list[Any], status: str, exit_code: int | None) -> None:
    def call(method: str, *args: object) -> None:
        if hasattr(sink, method):
            getattr(sink, method)(*copy.deepcopy(args))

    contained.check_sink(sink)
    args = _ARGS | {"experiment_id": run, "hostname": "localhost"}
    call("set_log", RunLog(Path(f"{run}.log").absolute(), time.time()))
    call("set_runtime_args", args)
    reached = 0
    for row in rows:
        call("log", LogDict.of(row, time.time(), is_late=row[fmt.STEP] < reached))
        reached = max(reached, row[fmt.STEP])
    if rows:
        call(
            "log_checkpoint",
            Checkpoint(path=str(Path("last.pt").absolute()), step=reached, bytes=1),
        )
        text = item_of({"name": "a story", "kind": "text", "value": "<é>"}, reached, Path())
        call("log_media", text)
    call("update_runtime_args", args | {"lr": 0.01, "found_later": 1})
    call("flush")
    call("set_status", status, exit_code)
    call("close")
