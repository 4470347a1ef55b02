"""Finds the lines of saved console output that have metrics, and what each says about its place."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime

from explog.logging_core.console.lines import Metrics
from explog.logging_core.console.names import SPLIT
from explog.logging_core.console.reader import MAX_LINE_LENGTH, LineReader, without_codes

_BEFORE_COUNT = r"['\"]?[\s:=#\[(|]*"
_WHOLE = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d{1,15})(?![\d.]*[a-z]|\.\d)"
_SHORTENED = r"(?<!batch.)(?<!batch..)\d{1,6}(?:\.\d+)?[km]\b(?! \d+s)"  # `3k`, but not `3m 20s`.
_EPOCH = re.compile(
    rf"(?<![a-z_])(?:epoch(?:\(train\))?|ep|train:){_BEFORE_COUNT}({_WHOLE})(?: ?/ *\d+)?"
)
_STEP = re.compile(
    r"(?<![a-z_/])(?:(?:global_|total_time|num_)?(?:step|update)s?|iter(?:ation)?(?:\(train\))?|it"
    rf"|batch(?:_idx?)?|episode){_BEFORE_COUNT}({_WHOLE}|{_SHORTENED})"
    r"(?: ?/ *(\d{1,15}))?"
)
_FACTORS = {"k": 10**3, "m": 10**6}
_FRACTION = re.compile(r"(?<![\w/.:-])(\d{1,15}) ?/ *(\d{1,15})(?![\w/.:-])")
_RANK = re.compile(r"(?<![a-z])(?:rank|gpu)[ :=_]{0,2}(\d{1,5})(?![\w.%]| ?[%kmg]\b)")
_CLOCK = re.compile(r"(\d{4})[-/](\d\d)[-/](\d\d)[ T_](\d\d):(\d\d):(\d\d)(?:[.,](\d{1,6}))?")
# tqdm's bar, unless an ordinary line has been printed onto its end.
_BAR = re.compile(r"%\|[^\]]*\]\s*$")
# A heading names a split and little else, as `Validating...` or `INFO: Running evaluation` does.
_FILLER = (
    r"start(?:ing)?|begin|run(?:ning)?|final|on|the|at|after|for|set|model|results?|metrics|phase"
    r"|epoch|step|rank"
)
_ANY_SPLIT = re.compile("val|test|train")  # It spares most lines the slow pattern.
_HEADING = re.compile(
    rf"(?:^|info\b|: | - |\] )[^a-z]*(?:(?:{_FILLER}|{SPLIT})[^a-z]+){{0,4}}({SPLIT})"
    rf"(?:[^a-z]+(?:{_FILLER})){{0,4}}[^a-z]*(?:$|%\|)"
)
# A heading says nothing about metrics that come more than this many other lines later.
_HEADING_REACH = 3


@dataclass(slots=True)
class Line:
    """A line that has metrics, with where it says that the training stood."""

    metrics: Metrics
    epoch: int | None
    """The last that this line or an earlier one has named."""
    names_epoch: bool
    heading: str
    """The split of a heading that stands between this line and the one before, such as `test`."""
    is_bar: bool
    clock: float | None
    rank: int | None
    count: int | None = None
    """Its step, which may be counted within the epoch."""
    total: int = 0
    is_bare: bool = False
    """Whether neither a word nor a progress bar says what is counted, as in `[10/500]`."""
    is_rounded: bool = False
    """Whether the count is shortened, as in `step 3k`."""


def metric_lines(texts: Iterable[str]) -> Iterator[Line]:
    reader, epoch = LineReader(), None
    heading, heading_at = "", 0
    for number, text in enumerate(t for t in texts if t.strip() and len(t) <= MAX_LINE_LENGTH):
        text, reader.tables.counts = without_codes(text), {}
        is_bar, lower = bool(_BAR.search(text)), text.lower()
        metrics = reader.read(text, redrawn=is_bar)
        if not metrics and _ANY_SPLIT.search(lower) and (found := _HEADING.search(lower)):
            heading, heading_at = found[1], number
        if not metrics and "epoch" not in lower:
            continue
        counts = " ".join(map(" ".join, reader.tables.counts.items())) or lower
        if named := _EPOCH.search(counts):
            epoch, counts = _whole(named[1]), counts.replace(named[0], " ")
        if metrics:
            heading = heading if number - heading_at <= _HEADING_REACH + 1 else ""
            line = Line(metrics, epoch, bool(named), heading, is_bar, _clock(text), _rank(lower))
            _read_count(line, counts)
            yield line
            heading = ""


def _read_count(line: Line, text: str) -> None:
    # A fraction that follows a metric's name is that metric, as in `Accuracy: 45/50`.
    found, fraction = _STEP.search(text), _FRACTION.search(text.partition("acc")[0])
    # A `batch 16` after the fraction is more likely the batch's size.
    if fraction and (not found or (found[0][0] == "b" and fraction.end() < found.start())):
        found, line.is_bare = fraction, "%|" not in text
    if found and (factor := _FACTORS.get(found[1][-1])):
        line.count, line.is_rounded = round(float(found[1][:-1]) * factor), True
    elif found:
        line.count, line.total = _whole(found[1]), int(found[2] or 0)


def _whole(digits: str) -> int:
    return int(digits.replace(",", "")[:15])


def _rank(text: str) -> int | None:
    found = ("rank" in text or "gpu" in text) and _RANK.search(text)
    return int(found[1]) if found else None


def _clock(text: str) -> float | None:
    if clock := _CLOCK.search(text):
        with suppress(ValueError):
            whole = datetime.fromisoformat("{}-{}-{} {}:{}:{}+00:00".format(*clock.groups()))
            return whole.timestamp() + float(f"0.{clock[7] or 0}")
    return None
