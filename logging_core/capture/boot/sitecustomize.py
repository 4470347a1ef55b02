"""Starts capture in each Python below `explog run`, which puts this folder on PYTHONPATH.

Any Python may run this file, also an old one or one without explog, so it uses no newer syntax.
"""

import os
import sys


def _start():
    # type: () -> None
    try:
        from explog.logging_core.capture.start import start

        start()
    except Exception as error:  # noqa: BLE001 - explog's own guard may be what cannot be imported
        message = "explog: {} cannot load explog ({!r}), so it runs without capture\n"
        sys.stderr.write(message.format(sys.executable, error))


def _chain():
    # type: () -> None
    """Import the `sitecustomize` that this one hides, if there is one."""
    this = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if "sitecustomize" not in str(error):
            raise
    finally:
        sys.modules.setdefault("sitecustomize", this)


_here = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [path for path in sys.path if os.path.abspath(path) != _here]
try:
    _chain()
finally:
    if "EXPLOG_RUN" in os.environ:
        _start()
