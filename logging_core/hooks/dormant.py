"""Waits, in each Python below `explog run`, for a sign that there is something to capture.

Most of these Pythons are helpers that never train, and must start as fast as ever. So this module
imports next to nothing, not even `re` or `typing`.
"""

from __future__ import annotations

import atexit
import os
import sys

import explog
from explog.logging_core.imports import when_imported
from explog.logging_core.names import METRIC_HINTS

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from explog.logging_core.hooks.start import Capture

# A script that trains, parses arguments or reports values imports one of these first.
_SIGNS = (
    *("torch", "argparse", "click", "typer", "absl", "logging", "safetensors"),
    *("wandb", "tensorboardX", "transformers", "lightning", "pytorch_lightning"),
)
_NUMBERS = (*"0123456789", "nan", "inf")
# Enough of a line's beginning for the name of a metric.
_KEPT_LENGTH = 200


class Dormant:
    def __init__(self, note_failure: Callable[[Exception], None]) -> None:
        self._note_failure = note_failure
        self._variable = os.environ["EXPLOG_RUN"]  # The script may change its environment.
        self._started = False
        self._capture: Capture | None = None
        self._streams: list[_Stream] = []

    def wait(self) -> None:
        atexit.register(self._finish)  # The first to be registered is the last to run.
        if self._variable.partition("\n")[0] in ("all", str(os.getppid())):
            self._open_run()
            return
        explog._before_first_use = self._open_run
        self._streams = [_Stream(s, self.start) for s in (sys.stdout, sys.stderr) if s is not None]
        for name in _SIGNS:
            when_imported(name, lambda module: self.start(), early=True)

    def start(self) -> None:
        if self._started:
            return
        self._started = True
        try:
            written = {stream.stream: stream.leave() for stream in self._streams}
            import json

            from explog.logging_core.hooks.start import Capture

            self._capture = Capture(json.loads(self._variable.rpartition("\n")[2]), written)
        except Exception as error:  # noqa: BLE001 - explog's own guard may be what is missing
            self._note_failure(error)

    def _open_run(self) -> None:
        self.start()
        if self._capture is not None:
            self._capture.training()

    def _finish(self) -> None:
        if self._capture is not None:
            self._capture.finish()


class _Stream:
    """Looks at what is written to stdout or stderr until a line might hold a metric."""

    def __init__(self, stream: Any, start: Callable[[], None]) -> None:
        self.stream, self._original, self._start = stream, stream.write, start
        self._text = ""
        self._is_watching = hasattr(stream, "__dict__")
        if self._is_watching:
            stream.write = self._write

    def leave(self) -> str:
        """Stop looking, and return what capture has yet to read."""
        self._is_watching = False
        if self.stream.write == self._write:
            self.stream.write = self._original
        return self._text

    def _write(self, text: str, /) -> Any:
        written = self._original(text)
        if self._is_watching:
            self._text += text
            lowered = self._text.lower()
            if all(any(word in lowered for word in words) for words in (METRIC_HINTS, _NUMBERS)):
                self._start()
            self._text = self._text.rpartition("\n")[2][-_KEPT_LENGTH:]
        return written
