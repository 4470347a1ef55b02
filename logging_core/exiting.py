"""Sees how this process ends: by an exception, by `sys.exit`, or after a signal that it handled.

What that makes of a run is decided in `runs/endings.py`.
"""

import functools
import gc
import os
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import Any, NamedTuple

STOP_SIGNALS = {
    getattr(signal, name): name
    for name in ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGXCPU")
}
"""The signals with which people and schedulers end a job, or warn it of its end."""

_signal: Any = sys.modules["_signal"]  # The C module, which `signal` looks its functions up in.
_SIGACTION_BYTES = 256  # More than `struct sigaction` has on any system.


class Signalled(NamedTuple):
    name: str
    moment: int
    """Nanoseconds of `time.perf_counter_ns`, which is the same in all processes of a machine."""


_bootstrap: FrameType | None = None
_last_signal: Signalled | None = None
_system_exit: SystemExit | None = None
_watchers = 0
_undoings: list[Callable[[], None]] = []


def is_multiprocessing_child() -> bool:
    multiprocessing = sys.modules.get("multiprocessing")
    return multiprocessing is not None and multiprocessing.parent_process() is not None


def is_pool_worker() -> bool:
    """Tell whether this process waits for work until its pool ends it, even if all went well."""
    if is_multiprocessing_child():
        return bool(sys.modules["multiprocessing"].current_process().daemon)
    return "RAY_RAYLET_PID" in os.environ


def is_loader_worker() -> bool:
    worker_info = getattr(sys.modules.get("torch.utils.data"), "get_worker_info", None)
    return worker_info is not None and worker_info() is not None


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


def system_exit() -> SystemExit | None:
    """Return what has asked Python to exit, if it does so now and `watch` was called before."""
    return _system_exit


def last_signal() -> Signalled | None:
    """Return the latest of the stop signals that the script has handled."""
    return _last_signal


def note_signal(number: int) -> None:
    global _last_signal
    _last_signal = Signalled(STOP_SIGNALS[number], time.perf_counter_ns())


def watch() -> None:
    """Look out for `SystemExit` and stop signals, until `unwatch` has been called as often."""
    global _watchers
    _watchers += 1
    if not _undoings and not is_pool_worker():
        _undoings.append(_watch_exit())
        _undoings.append(_watch_signals())


def unwatch() -> None:
    global _watchers
    _watchers -= 1
    with suppress(ValueError):  # Only the main thread can set a handler, so they stay watched.
        while _undoings and not _watchers:
            _undoings[-1]()
            _undoings.pop()


def _watch_exit() -> Callable[[], None]:
    """Note the `SystemExit` that nothing has caught. Return a function that takes this back.

    Python has no hook for it, and drops it before the exit handlers run. But first it reads the
    attribute `code`, with no Python frame left. A wrapper of `sys.exit` would miss `raise
    SystemExit`, and would take an exit that the script catches for the end.
    """

    def put(descriptor: object) -> None:
        gc.get_referents(vars(SystemExit))[0]["code"] = descriptor  # `vars` is a read-only view.
        (getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache)()

    put(_WATCHED_CODE)
    return lambda: put(_CODE)


def _read_code(error: SystemExit) -> Any:
    global _system_exit
    code = _CODE.__get__(error)
    if sys._getframe().f_back is None:
        _system_exit = SystemExit(code)  # Without the frames, and the tensors that they hold.
    return code


# Python's caches do not keep a descriptor alive, so these two must last.
_CODE = vars(SystemExit)["code"]
_WATCHED_CODE = property(_read_code, _CODE.__set__, _CODE.__delete__, _CODE.__doc__)


class _Noting:
    """Stands in for a signal's handler."""

    def __init__(self, number: int, handler: Any) -> None:
        self.number, self.handler = number, handler

    @property
    def __call__(self) -> Any:
        """Python calls what this returns, so no frame of explog's is in the handler's stack."""
        note_signal(self.number)
        return self.handler


def _watch_signals() -> Callable[[], None]:
    """Note each call of a stop signal's handler. Return a function that takes this back.

    A signal without a handler gets none: it ends the process, as the supervisor then sees.
    """
    set_handler, get_handler = _signal.signal, _signal.getsignal

    def noting(number: int, handler: Any) -> Any:
        is_watched = bool(_watchers) and callable(handler) and number in STOP_SIGNALS
        return _Noting(number, handler) if is_watched else handler

    def own(handler: Any) -> Any:
        return handler.handler if type(handler) is _Noting else handler

    def wrapped(original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def wrapper(number: int, /, *handler: Any) -> Any:
            try:
                return own(original(number, *(noting(number, each) for each in handler)))
            except BaseException as error:
                error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
                raise

        return wrapper

    def renew_handlers() -> None:
        for number in STOP_SIGNALS:
            if callable(handler := get_handler(number)):
                _keeping_action(number, set_handler, noting(number, own(handler)))

    def undo() -> None:
        renew_handlers()
        _signal.signal, _signal.getsignal = set_handler, get_handler

    _signal.signal, _signal.getsignal = wrapped(set_handler), wrapped(get_handler)
    with suppress(ValueError):  # On another thread, only the handlers to come can be watched.
        renew_handlers()
    return undo


def _keeping_action(number: int, set_handler: Callable[[int, Any], Any], handler: Any) -> None:
    """Set Python's handler, and keep the flags and any handler in C, as of faulthandler."""
    with suppress(ImportError):
        import ctypes

        sigaction = ctypes.CDLL(None).sigaction
        action = ctypes.create_string_buffer(_SIGACTION_BYTES)
        if sigaction(number, None, action) == 0:
            set_handler(number, handler)
            sigaction(number, action, None)


def keep_dying_of_ctrl_c() -> None:
    """Call it last in an exit handler, so that Python still ends by SIGINT after a Ctrl-C.

    Python forgets the interrupt at any `exec` or `eval`, which importing a module may do, and then
    exits with 1. It notes one again when such a call raises it.
    """
    if type(uncaught_error()) is KeyboardInterrupt:
        with suppress(KeyboardInterrupt):
            exec("raise KeyboardInterrupt")
