"""The functions of the script's own code that are under way, and where they stand in its source."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from types import CodeType, FrameType

from explog.logging_core.active.project import Project, is_library
from explog.logging_core.console.statements import Place, Source

Stack = tuple[tuple[CodeType, int], ...]
"""Each function with its line, the innermost first."""


class ScriptStack:
    def __init__(self, project: Project) -> None:
        self._project = project
        self._sources: dict[str, Source | None] = {}
        self.logs_by_hand = False
        """Whether one of the files that have been met imports explog."""

    def frames(self) -> Iterator[FrameType]:
        """Yield the innermost first."""
        frame: FrameType | None = sys._getframe(2)
        while frame is not None:
            if (file := frame.f_code.co_filename) not in self._sources:
                self._sources[file] = self._source_of(file)
            if self._sources[file]:
                yield frame
            frame = frame.f_back

    def place_of(self, stack: Stack) -> Place | None:
        place: Place | None = None
        for code, line in reversed(stack):
            if source := self._sources[code.co_filename]:
                place = source.place(line, place)
        return place

    def _source_of(self, file: str) -> Source | None:
        """A file that has changed since it was imported is read as it was then."""
        if is_library(file) or not file.endswith(".py"):
            return None
        if (place := self._project.place_of(file)) and place not in self._project.files:
            self._project.add(place)  # Without a snapshot, imports are not followed.
        with suppress(SyntaxError, ValueError, RecursionError):
            content = self._project.files.get(place or os.path.realpath(file))
            self.logs_by_hand |= bool(re.search(rb"(?:import|from) explog\b", content or b""))
            return Source(content) if content else None
        return None
