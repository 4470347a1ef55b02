"""Rows as lines of text."""

import math
import os
import shutil
import sys
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any

from explog.logging_core.delivery.external_logger import ExternalLogger, LogDict
from explog.logging_core.errors import UsageError
from explog.logging_core.log.format import RATE, is_metric, printable
from explog.logging_core.names import TIMER_PREFIX
from explog.sinks.common import as_float, is_late, split_row

# Most numbers fit in this, so columns seldom have to widen.
_VALUE_WIDTH = 7
_MAX_TEXT = 60
_DIM, _PLAIN = "\x1b[2m", "\x1b[0m"


class StdoutSink(ExternalLogger):
    """Prints the latest values as aligned lines.

    Args:
        every: The least seconds of the run between lines; 0 prints every row.
        keys: Patterns of the columns to show, such as `time_*`. By default, throughput and values.
    """

    def __init__(self, every: float = 1.0, keys: Sequence[str] = ()) -> None:
        if not every >= 0:
            raise UsageError(f"every must be 0 or more seconds, not {every}")
        self._every = every
        self._patterns = [keys] if isinstance(keys, str) else list(keys)
        self._step, self._printed_at = 0, -math.inf
        self._waiting: dict[str, Any] = {}
        self._late: dict[str, tuple[int, Any]] = {}
        """Values of earlier steps, each with its step. They get lines of their own."""
        self._widths: dict[str, int] = {}

    @property
    def destination(self) -> str:
        return f"stdout {self._every:g} {self._patterns}"

    def set_runtime_args(self, runtime_args: dict[str, Any]) -> None:
        _write(f"run {printable(runtime_args.get('experiment_id'))}")

    def log(self, log_dict: LogDict) -> None:
        step, wall_time, cells = split_row(log_dict)
        if is_late(log_dict):
            self._late |= {key: (step, cell) for key, cell in cells.items()}
        else:  # A rare value, such as a validation score, waits for the next line.
            self._step, self._waiting = step, self._waiting | cells
        if not 0 <= wall_time - self._printed_at < self._every:
            self._printed_at = wall_time
            self._print()

    def close(self) -> None:
        self._print()

    def _shows(self, key: str) -> bool:
        if self._patterns:
            return any(fnmatchcase(key, pattern) for pattern in self._patterns)
        return key == RATE or is_metric(key) or key.startswith(TIMER_PREFIX)

    def _print(self) -> None:
        lines = {self._step: self._waiting} if self._waiting else {}
        for key, (step, cell) in self._late.items():
            lines.setdefault(step, {})[key] = cell
        self._waiting, self._late = {}, {}
        for step, cells in lines.items():
            self._print_line(step, cells)

    def _print_line(self, step: int, cells: dict[str, Any]) -> None:
        texts = {printable(k): _format(v) for k, v in cells.items() if self._shows(k)}
        for key, text in texts.items():
            self._widths[key] = max(self._widths.get(key, _VALUE_WIDTH), len(text))
        terminal = sys.stdout.isatty()
        room = shutil.get_terminal_size().columns if terminal else math.inf
        dim, plain = (_DIM, _PLAIN) if terminal and not os.environ.get("NO_COLOR") else ("", "")
        head = f"step {step:<{_VALUE_WIDTH}}"
        lines, used = [head], len(head)
        for key, width in self._widths.items():
            size = len(key) + width + 2
            if used + size > room and used > len(head):
                lines.append(" " * len(head))
                used = len(head)
            lines[-1] += f" {dim}{key}={plain}{texts[key]:<{width}}" if key in texts else " " * size
            used += size
        _write("\n".join(line.rstrip() for line in lines if line.strip()))


def _format(value: Any) -> str:
    if isinstance(value, str):
        return printable(value if len(value) <= _MAX_TEXT else f"{value[:_MAX_TEXT]}...")
    if isinstance(value, int) and abs(value) < 10**15:
        return str(value)
    number = as_float(value)
    return f"{number:.0f}" if 1e4 <= abs(number) < 1e7 else f"{number:.4g}"


def _write(text: str) -> None:
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    sys.stdout.write(f"{text}\n".encode(encoding, "backslashreplace").decode(encoding))
    sys.stdout.flush()
