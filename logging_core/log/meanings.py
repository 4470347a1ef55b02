"""What the name of a column says about its values."""

import re
from collections.abc import Iterable
from functools import lru_cache

from explog.logging_core.log import format as fmt

TIMER_PREFIX = "timer/"
RESOURCE_PREFIX = "sys/"
GRAPH_PHASE = "graph"
"""The replay of a CUDA graph, which holds the forward and backward passes themselves."""
GPU_LEAD, GPU_IDLE, GPU_SYNC = "sys/gpu_lead", "sys/gpu_idle", "sys/gpu_sync"
"""A step's seconds: by which the host ran ahead at most, and that each waited for the other."""
GPU_MEMORY = ("sys/gpu_allocated_bytes", "sys/gpu_memory_bytes", "sys/gpu_peak_bytes")
COUNTS = (fmt.INPUTS, fmt.TOTAL_INPUTS, fmt.TOKENS)
"""Whole numbers, which add up over ranks."""

CAPTURED_LOSS = re.compile(r"loss(?:_\d+)?")
LOSS = re.compile(r"(?!.*(best|min_loss|loss_scale|loss_weight)).*loss", re.IGNORECASE)
# A word ends at anything but a letter, or where a capital follows, as in `valLoss`.
HELD_OUT = re.compile(
    r"(?:(?<![A-Za-z])|(?<=[a-z])(?=[A-Z]))"
    r"(?i:e?val(?:id(?:ation)?|uation)?|test(?:ing)?|(?<!std.)(?<!std)dev|h[eo]ld_?out)"
    r"(?:(?![A-Za-z])|(?<=[a-z])(?=[A-Z])|(?=loss|acc))"
)
SOURCE_PREFIXES = ("logged/", "printed/")
"""What capture puts before a name that the script gave to another logger, or printed."""

# Each of these is searched for in the words of a name, in lower case and set apart by spaces.
_NO_QUALITY = (
    r"std|var(iance)?|(run)?time|steps|count|num|scale|weight|coef|norm|lr|len(gth)?|values"
    r"|(?<!cross )entropy|approx kl|clipfrac|rejected|thresh(old)?"
)
_LOWER_IS_BETTER = (
    r"err(or)?s?|ppl|perplexity|bp[bcd]|nll|r?msl?e|map?e|[wce]er|fid|lpips|b?ce|cross ?entropy"
)
# Scripts seldom compute these on training batches, so they judge a run even without `val`.
_FINAL_SCORE = (
    r"m? ?ap|(sacre)?bleu|rouge|meteor|cider|n ?dcg|hr|hits?|mrr|fid"
    r"|rew(ard)?s?|returns?|success|win rate"
)
_HIGHER_IS_BETTER = (
    rf"{_FINAL_SCORE}|(val|test|train)?acc(urac(y|ies))?|top \d+|prec(ision)?|recall|f 1|f?scores?"
    r"|au(ro|pr)?c|m? ?io ?u|jaccard|dice|psnr|ssim|em|exact match|pearsonr?|spearmanr?|matthews"
    r"|mcc|kappa|r 2"
)
_PROGRESS = r"train(ing)?|epochs?|steps?|lr|learning rate|(run)?time|seconds?"
_SECONDARY = r"best|step|batch|min|max|5|prec(ision)?(?! 1)|recall"
_PART = r"class(es)?|category|labels?|layers?"
_NUMBERED = re.compile(r"[_/. ]\d")
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+(?:\.\d+)?")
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


@lru_cache(maxsize=4096)
def direction(column: str) -> int:
    """Return 1 if higher values are better, -1 if lower ones are, or 0 if that is not known."""
    if not is_metric(column) or _says(column, _NO_QUALITY):
        return 0
    if LOSS.match(column) or _says(column, _LOWER_IS_BETTER):
        return -1
    return 1 if _says(column, _HIGHER_IS_BETTER) else 0


def result_column(names: Iterable[str]) -> str | None:
    """Return the metric by which a run is best judged: a validation score, if it has one."""
    names = list(filter(direction, names))

    def rank(name: str) -> tuple[int, ...]:
        is_loss = bool(LOSS.match(name))
        is_test = "test" in name.lower()
        return is_test, is_loss, not HELD_OUT.search(name), _says(name, _SECONDARY), len(name)

    results = filter(is_result, names)
    return min(results, key=rank, default=None) or loss_column(names) or next(iter(names), None)


def is_result(column: str) -> bool:
    """Tell whether a column says how good the model is, beyond its fit to the training data."""
    is_final = _says(column, _FINAL_SCORE) and not _says(column, "train(ing)?|loss")
    return bool(direction(column) and (HELD_OUT.search(column) or is_final))


@lru_cache(maxsize=4096)
def is_headline(column: str) -> bool:
    """Tell whether a column judges the whole model, and not one of many classes or layers."""
    return not _says(column, _PART) and not _NUMBERED.search(column) and bool(direction(column))


@lru_cache(maxsize=4096)
def is_about_weights(column: str) -> bool:
    """Tell whether a value may be a score, rather than say how far or how fast the run goes."""
    return is_result(column) or not _says(column, _PROGRESS)


def plain_name(column: str) -> str:
    """Return a column's name as the script gave it."""
    return column.partition("/")[2] if column.startswith(SOURCE_PREFIXES) else column


def _says(column: str, words: str) -> bool:
    return bool(re.search(f" (?:{words}) ", f" {' '.join(_WORD.findall(column))} ".lower()))


def loss_column(names: Iterable[str]) -> str | None:
    """Return the name that says most plainly that it is the whole training loss, or any loss."""

    def rank(name: str) -> tuple[int, ...]:
        is_part = not _WHOLE.fullmatch(name)
        is_minor_part = is_part and not _MAIN.search(name)
        return bool(HELD_OUT.search(name)), is_part, is_minor_part, len(name)

    losses = (name for name in names if LOSS.match(name) and not fmt.is_builtin(name))
    return min(losses, key=rank, default=None)
