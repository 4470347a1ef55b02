"""Makes chosen I/O operations fail, and interrupts a call at a chosen point."""

import errno
import fcntl
import io
import itertools
import os
import pathlib
import sys
import threading
from contextlib import contextmanager

import pytest

_OS_CALLS = (
    *("open", "write", "pwrite", "pread", "fsync", "ftruncate", "stat", "lstat", "fstat"),
    *("rename", "replace", "mkdir", "chmod", "unlink"),
)


class Disk:
    """Counts this thread's I/O operations, and fails those for which `fails(number, name)` holds.

    With `short`, the first write that fails takes half its bytes instead.
    """

    def __init__(self, fails=lambda number, name: False, short=False, code=errno.EIO):
        self.fails, self.short, self.code = fails, short, code
        self.operations = []
        self._thread = threading.get_ident()

    def __enter__(self):
        self._patch = patch = pytest.MonkeyPatch()
        for name in _OS_CALLS:
            patch.setattr(os, name, self._faulty(name, getattr(os, name)))
        patch.setattr(fcntl, "flock", self._faulty("flock", fcntl.flock))
        patch.setattr(io, "open", self._faulty("open", self._opener(io.open)))
        if accessor := getattr(pathlib, "_normal_accessor", None):  # Python 3.10 binds them early.
            patch.setattr(accessor, "open", io.open)
            for name in ("stat", "rename", "replace", "mkdir", "chmod", "unlink"):
                patch.setattr(accessor, name, getattr(os, name))
        return self

    def __exit__(self, *exc_info):
        self._patch.undo()

    def _faulty(self, name, real):
        def call(*args, **kwargs):
            if threading.get_ident() != self._thread:
                return real(*args, **kwargs)
            self.operations.append(name)
            if not self.fails(len(self.operations) - 1, name):
                return real(*args, **kwargs)
            if name == "write" and self.short:
                self.short = False
                return real(args[0], bytes(args[1])[: len(args[1]) // 2])
            raise OSError(self.code, os.strerror(self.code))

        return call

    def _opener(self, real):
        class File(io.FileIO):
            write = self._faulty("write", io.FileIO.write)
            readinto = self._faulty("read", io.FileIO.readinto)

        def open_(file, mode="r", *args, **kwargs):
            buffered = {"rb": io.BufferedReader, "wb": io.BufferedWriter}.get(mode)
            return buffered(File(file, mode)) if buffered else real(file, mode, *args, **kwargs)

        return open_


@contextmanager
def interrupted(point, handler):
    """Call `handler` at the nth place in the block where Python could run a signal handler.

    Those are the start of a function and the return from one. Yields a list, empty until then.
    """
    places, fired = itertools.count(), []

    def profile(frame, event, argument):
        in_explog = "logging_core" in frame.f_code.co_filename
        if in_explog and event in ("call", "c_return") and next(places) == point:
            fired.append(frame.f_code.co_name)
            handler()

    sys.setprofile(profile)
    try:
        yield fired
    finally:
        sys.setprofile(None)
