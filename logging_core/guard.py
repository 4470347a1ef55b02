"""The border that keeps faults of sinks and hooks away from the user's training."""

import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import ParamSpec, TypeVar

from explog.logging_core.errors import ExplogError
from explog.logging_core.masking import scrub

P = ParamSpec("P")
T = TypeVar("T")


class _Muted(threading.local):
    """A context in which this thread's output and calls are explog's, and are not captured."""

    depth = 0

    def __enter__(self) -> None:
        self.depth += 1

    def __exit__(self, *exc_info: object) -> None:
        self.depth -= 1


muted = _Muted()


def say(message: str) -> None:
    """Write one of explog's own messages to stderr, unless stderr itself is broken."""
    with muted, suppress(OSError, ValueError, AttributeError, RuntimeError):
        sys.stderr.write(f"explog: {scrub(message)}\n")
        sys.stderr.flush()


def describe(error: BaseException) -> str:
    """Return an exception as one short line."""
    text = ""
    with suppress(Exception):  # An exception's own __str__ may be broken.
        text = " ".join(scrub(str(error)).split())[:500]
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def describe_with_line(error: BaseException) -> str:
    """Do as `describe`, and add the last line that ran in the file that explog called."""
    trace, file, place = error.__traceback__, None, ""
    while trace is not None and not isinstance(error, ExplogError):
        code, module = trace.tb_frame.f_code, str(trace.tb_frame.f_globals.get("__name__"))
        if file is None and not module.startswith(("explog.logging_core.", "importlib")):
            file = code.co_filename
        if code.co_filename == file:
            place = f", at {file}:{trace.tb_lineno} in {code.co_name}"
        trace = trace.tb_next
    return describe(error) + place


def raise_if_signalled(error: BaseException) -> None:
    """Raise `error` again if a signal handler raised it, as for a time limit: it is the script's.

    A handler is known by the frame that it interrupted, which it gets as an argument.
    """
    trace = error.__traceback__
    while trace is not None and trace.tb_next is not None:
        interrupted, trace = trace.tb_frame, trace.tb_next
        code, variables = trace.tb_frame.f_code, trace.tb_frame.f_locals
        # One name more than the named arguments takes in `*args`.
        for value in map(variables.get, code.co_varnames[: code.co_argcount + 1]):
            if any(each is interrupted for each in (value if type(value) is tuple else [value])):
                raise error


class Guard:
    """Contains exceptions, and says once what was lost by them.

    Use it as a context manager to try again next time, or `wrap` a function to turn it off at
    its first fault.
    """

    def __init__(
        self,
        consequence: str,
        on_fault: Callable[[], object] | None = None,
        describe: Callable[[BaseException], str] = describe,
    ) -> None:
        self.consequence = consequence
        self._on_fault, self._describe = on_fault, describe
        self.failed = False

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> bool:
        if not isinstance(error, Exception):
            return False
        self.contain(error)
        return True

    def contain(self, error: Exception) -> None:
        """Take what a hook has caught: in each step, `try` is free where `with` makes two calls."""
        raise_if_signalled(error)
        if not self.failed:
            self.failed = True
            say(f"{self.consequence} ({self._describe(error)})")
            if self._on_fault is not None:
                self._on_fault()

    def wrap(self, function: Callable[P, T]) -> Callable[P, T | None]:
        """Return `function`, made to return None from the guard's first fault on."""

        def guarded(*args: P.args, **kwargs: P.kwargs) -> T | None:
            try:
                return None if self.failed else function(*args, **kwargs)
            except Exception as error:  # noqa: BLE001
                self.contain(error)
            return None

        return guarded
