"""How this process ends."""

import os
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import Any

from explog.logging_core.guard import Guard, describe
from explog.logging_core.masking import scrub

_MAX_TRACEBACK = 20_000

_bootstrap: FrameType | None = None


def is_multiprocessing_child() -> bool:
    multiprocessing = sys.modules.get("multiprocessing")
    return multiprocessing is not None and multiprocessing.parent_process() is not None


def parent_pid() -> int:
    """Return the process that asked for this one, which a forkserver may have forked for it."""
    is_child = is_multiprocessing_child()
    return int(sys.modules["multiprocessing"].parent_process().pid) if is_child else os.getppid()


def at_child_exit(function: Callable[[], object], last: bool = False) -> None:
    """In a child of multiprocessing, which may run no `atexit` function, call one at its end."""
    global _bootstrap
    if is_multiprocessing_child():
        sys.modules["multiprocessing.util"].Finalize(None, function, exitpriority=-last)
        # multiprocessing catches the child's exception. Only this frame keeps a trace of it.
        _bootstrap = sys._getframe()
        while _bootstrap and _bootstrap.f_code.co_name != "_bootstrap":
            _bootstrap = _bootstrap.f_back


def uncaught_error() -> BaseException | None:
    """Return the exception that is ending this process. A prompt or notebook has none."""
    if _bootstrap is not None:
        code = _bootstrap.f_locals.get("exitcode")
        return sys.exc_info()[1] or (SystemExit(code) if code else None)
    return None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)


def ending_of(error: BaseException | None) -> dict[str, Any]:
    """Return the fields of an `end` event for a run that this exception, or none, has ended."""
    if error is None:
        return {"status": "finished", "exit_code": None}
    if isinstance(error, SystemExit):
        code = error.code if isinstance(error.code, int) else int(error.code is not None)
        return {"status": "failed" if code else "finished", "exit_code": code}
    status, code = ("killed", 130) if isinstance(error, KeyboardInterrupt) else ("failed", 1)
    text = describe(error)
    return {"status": status, "exit_code": code, "error": text, **_traceback(error)}


def _traceback(error: BaseException) -> dict[str, str]:
    """Return what Python prints for an exception, masked, with the middle of a long one cut out."""
    with Guard("the traceback is not kept"):
        import traceback

        text = re.sub(r"\x1b\[[\d;]*m", "", "".join(traceback.format_exception(error)))
        text = scrub(text)
        half = _MAX_TRACEBACK // 2
        is_long = len(text) > _MAX_TRACEBACK
        return {"traceback": f"{text[:half]}\n...\n{text[-half:]}" if is_long else text}
    return {}


def keep_dying_of_ctrl_c() -> None:
    """Call it last in an exit handler, so that Python still ends by SIGINT after a Ctrl-C.

    Python forgets the interrupt at any `exec` or `eval`, which importing a module may do, and then
    exits with 1. It notes one again when such a call raises it.
    """
    if type(uncaught_error()) is KeyboardInterrupt:
        with suppress(KeyboardInterrupt):
            exec("raise KeyboardInterrupt")
