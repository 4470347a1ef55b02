"""Sees what is written to stdout and stderr, which stay the objects and the files that they are."""

import functools
import gc
import io
import os
import sys
import threading
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from explog.logging_core.dynamo import dynamo_skip_frame, dynamo_skip_recursive
from explog.logging_core.guard import Guard, muted
from explog.logging_core.patching import Patches

Listener = Callable[[str], None]


class _Writes(threading.local):
    count = 0


class Streams:
    """Shadows `write` on each object that the script has as `sys.stdout` or `sys.stderr`."""

    def __init__(
        self, listen: Callable[[], Listener], patches: Patches, written: Mapping[Any, str]
    ) -> None:
        """`listen` makes a stream's listener, which first gets what is `written` to that stream."""
        self._listen = listen
        self._guard = Guard("stdout or stderr is not captured")
        self._watched: weakref.WeakSet[Any] = weakref.WeakSet()
        self._writes = _Writes()
        self._is_on = True
        patches.on_undo(lambda: setattr(self, "_is_on", False))
        for stream in (sys.stdout, sys.stderr):
            with self._guard:
                if stream is not None and stream not in self._watched:
                    write = self._shadow(stream, stream.write, written.get(stream, ""))
                    patches.set(stream, "write", functools.wraps(stream.write)(write))
                    if isinstance(stream, io.TextIOWrapper):
                        self._follow_wrappers(stream.buffer, patches)

    def follow(self) -> None:
        """Watch what the script has put in their place, unless that is to hide its output."""
        for stream in (sys.stdout, sys.stderr):
            # These errors say that it is closed, or can take no attribute of ours.
            with self._guard, suppress(AttributeError, TypeError, ValueError):
                is_new = stream not in self._watched and not isinstance(stream, io.StringIO)
                if is_new and getattr(stream, "name", "") != os.devnull:
                    self._watch(stream)

    def _watch(self, stream: Any) -> None:
        # A strong reference would put off a dropped file's closing until a garbage collection.
        method, reference, attributes = type(stream).write, weakref.ref(stream), vars(stream)

        @dynamo_skip_frame
        def original(*args: Any, **kwargs: Any) -> Any:
            return 0 if (alive := reference()) is None else method(alive, *args, **kwargs)

        attributes["write"] = self._shadow(stream, attributes.get("write", original))

    def _shadow(self, stream: Any, original: Any, written: str = "") -> Callable[..., Any]:
        listener, writes = self._listen(), self._writes
        is_file, is_tee = type(stream) is io.TextIOWrapper, False
        self._watched.add(stream)
        listener(written)

        @dynamo_skip_recursive
        def write(*args: Any, **kwargs: Any) -> Any:
            nonlocal is_tee
            writes.count = count = writes.count + 1
            result = original(*args, **kwargs)
            # What a tee passes on is read in the stream that it passes it to.
            is_tee = not is_file and (is_tee or writes.count != count)
            if self._is_on and not (is_tee or muted.depth) and args and isinstance(args[0], str):
                listener(args[0])
            return result

        return write

    def _follow_wrappers(self, buffer: Any, patches: Patches) -> None:
        """Watch an `io.TextIOWrapper(sys.stdout.buffer)` from its first line on."""
        original = buffer.readable

        @dynamo_skip_recursive
        def readable() -> Any:  # A new wrapper asks this of the buffer that it already refers to.
            with self._guard:
                for each in gc.get_referrers(buffer):
                    if type(each) is io.TextIOWrapper and each not in self._watched:
                        self._watch(each)
            return original()

        patches.set(buffer, "readable", readable)
