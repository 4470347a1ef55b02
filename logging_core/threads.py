"""Threads that the script does not see."""

import os
import re
import sys
import threading
import warnings
from _thread import start_new_thread
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

_FORK_WARNING = r"This process \(pid=\d+\) is multi-threaded"


def start_hidden_thread(function: Callable[[], object]) -> None:
    """Call `function` on a daemon thread that `threading` does not list.

    Some scripts join every thread, or wait until theirs is the only one left. The function must
    not call `threading.current_thread`, as `logging` does, or the thread is listed after all.
    """
    if sys.version_info >= (3, 12):
        _hide_from_forks()
    start_new_thread(function, ())


@cache
def _hide_from_forks() -> None:
    """Python warns of a fork beside other threads. Let it only if the script has some itself."""
    ignore = ("ignore", re.compile(_FORK_WARNING), DeprecationWarning, None, 0)

    def before_fork() -> None:
        filters: Any = warnings.filters
        with suppress(ValueError):
            filters.remove(ignore)
        if threading.active_count() == 1:
            filters.insert(0, ignore)

    os.register_at_fork(before=before_fork)
