"""What the name of a column says about its values."""

import re
from collections.abc import Iterable

from explog.logging_core.logfile import format as fmt

TIMER_PREFIX = "timer/"
RESOURCE_PREFIX = "sys/"
GPU_LEAD, GPU_IDLE, GPU_SYNC = "sys/gpu_lead", "sys/gpu_idle", "sys/gpu_sync"
"""A step's seconds: by which the host ran ahead at most, and that each waited for the other."""
GPU_MEMORY = ("sys/gpu_allocated_bytes", "sys/gpu_memory_bytes", "sys/gpu_peak_bytes")
COUNTS = (fmt.INPUTS, fmt.TOTAL_INPUTS, fmt.TOKENS)
"""Whole numbers, which add up over ranks."""

CAPTURED_LOSS = re.compile(r"loss(?:_\d+)?")
LOSS = re.compile(r"(?!.*(best|min_loss|loss_scale|loss_weight)).*loss", re.IGNORECASE)
HELD_OUT = re.compile(
    r"(?<![a-z])(?:e?val(?:id(?:ation)?|uation)?|test(?:ing)?|dev)(?![a-z])", re.IGNORECASE
)
_TEST = re.compile("test", re.IGNORECASE)
_LOWER_IS_BETTER = re.compile(
    r"(?<![a-z])(?:err(?:or)?|ppl|perplexity|bp[bcd]|nll|r?mse|mae|[wc]er|fid)(?![a-z])",
    re.IGNORECASE,
)
_HIGHER_IS_BETTER = re.compile(
    r"(?<![a-z])(?:acc(?:uracy)?|top|prec(?:ision)?|recall|f1|au(?:ro)?c|m?ap|m?iou|dice|bleu"
    r"|rouge|psnr|ssim|ndcg|hr|mrr|rew(?:ard)?|return|score)s?(?![a-z])",
    re.IGNORECASE,
)
_WHOLE = re.compile(r"(printed|train(ing)?|total|loss|[\W_])+", re.IGNORECASE)
_MAIN = re.compile("train|total", re.IGNORECASE)


def is_metric(column: str) -> bool:
    """Tell whether a column says something about the model, rather than about time or machine."""
    return not (
        fmt.is_builtin(column)
        or column == fmt.TOKENS
        or column.startswith((TIMER_PREFIX, RESOURCE_PREFIX))
    )


def is_amount(column: str) -> bool:
    """Tell whether a column holds seconds or items that belong to its row alone."""
    return (
        column in (fmt.TIME, fmt.INPUTS, fmt.TOKENS)
        or column.startswith(TIMER_PREFIX)
        or fmt.column_phase(column) is not None
    )


def direction(column: str) -> int:
    """Return 1 if higher values are better, -1 if lower ones are, or 0 if that is not known."""
    if not is_metric(column):
        return 0
    if LOSS.match(column) or _LOWER_IS_BETTER.search(column):
        return -1
    return 1 if _HIGHER_IS_BETTER.search(column) else 0


def result_column(names: Iterable[str]) -> str | None:
    """Return the metric by which a run is best judged: a validation score, if it has one."""
    names = list(filter(direction, names))
    held_out = [name for name in names if HELD_OUT.search(name)]

    def rank(name: str) -> tuple[bool, bool, int]:
        return bool(_TEST.search(name)), bool(LOSS.match(name)), len(name)

    return min(held_out, key=rank, default=None) or loss_column(names) or next(iter(names), None)


def loss_column(names: Iterable[str]) -> str | None:
    """Return the name that says most plainly that it is the whole training loss, or any loss."""

    def rank(name: str) -> tuple[int, ...]:
        is_part = not _WHOLE.fullmatch(name)
        return (
            bool(HELD_OUT.search(name)),
            is_part + (is_part and not _MAIN.search(name)),
            len(name),
        )

    return min(
        (n for n in names if LOSS.match(n) and not fmt.is_builtin(n)), key=rank, default=None
    )
