"""Reads console output line by line, with what the earlier lines have shown."""

import re
from collections.abc import Sequence
from contextlib import suppress

from explog.logging_core.console.lines import PROGRESS, Metrics, compiled, parse, split_of
from explog.logging_core.console.tables import Tables
from explog.logging_core.names import own_split

# Room for a dict with a score for each of ImageNet's classes.
MAX_LINE_LENGTH = 65_536
# A longer line is read only if it begins or ends with metrics. Most are generated text or data.
_SHORT = 2000
_MAX_ON_SCREEN = 2000

_TERMINAL_CODE = r"\x1b\[[0-?]*[ -/]*[@-~]|\x08+"


def without_codes(line: str) -> str:
    return compiled(_TERMINAL_CODE).sub("", line) if "\x1b" in line or "\b" in line else line


class LineReader:
    def __init__(self, patterns: Sequence[str] = ()) -> None:
        """`patterns` are regular expressions whose named groups are metrics too."""
        self.tables = Tables()
        self.left_out = False
        """Whether a line with metrics was too long to be read."""
        self._patterns = [re.compile(pattern) for pattern in patterns]
        self._heading = ""
        self._on_screen: dict[str, str] = {}

    def read(self, line: str, redrawn: bool = False) -> Metrics:
        """Return a line's metrics. Of one that is `redrawn`, return only those that changed."""
        is_promising = len(line) <= _SHORT or bool(parse(line[:_SHORT]) or parse(line[-_SHORT:]))
        if len(line) > MAX_LINE_LENGTH:
            self.left_out |= is_promising
            return Metrics()
        if not (line := without_codes(line)).strip():
            return Metrics()
        metrics = self._read_by_rules(line) if is_promising else Metrics()
        for pattern in self._patterns:
            for match in pattern.finditer(line):
                for name, text in match.groupdict("").items():
                    with suppress(ValueError):
                        metrics[name] = float(re.sub(r",(?=\d{3}\b)|%$", "", text))
        if redrawn and metrics:
            self._drop_unchanged(metrics)
        return metrics

    def _read_by_rules(self, line: str) -> Metrics:
        if (values := self.tables.read(line)) is None:
            if metrics := parse(line, self._split_above(line)):
                return metrics
            values = self.tables.read_rest(line)
        metrics = Metrics(values)
        metrics.shape, metrics.names_split = " ".join(values), any(map(own_split, values))
        return metrics

    def _split_above(self, line: str) -> str:
        """Return the split of the line under which this one is indented or listed."""
        if line[0] in " \t*-" and not compiled(PROGRESS).search(line.lower()):
            return split_of(self._heading.lower())
        self._heading = line
        return ""

    def _drop_unchanged(self, metrics: Metrics) -> None:
        """Drop what a progress bar merely shows again, such as the last epoch's validation loss."""
        if len(self._on_screen) > _MAX_ON_SCREEN:
            self._on_screen.clear()
        for name, value in list(metrics.items()):
            if self._on_screen.get(name) == (text := repr(value)):
                del metrics[name]
            self._on_screen[name] = text
