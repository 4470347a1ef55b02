"""Starts capture in each Python below `explog run`, which puts this folder on PYTHONPATH.

Any Python may run this file, also a very old one, so it uses no newer syntax. It prints nothing,
since another program may be reading this one's output. It leaves notes for the supervisor instead.
"""

import os
import sys

_here = os.path.dirname(os.path.abspath(__file__))


def _start():
    # type: () -> None
    try:
        if sys.version_info[:2] < (3, 10):  # noqa: UP036
            raise RuntimeError("it needs Python 3.10 or later")
        _import_explog()
        from explog.logging_core.hooks.dormant import Dormant

        _note("loaded", "")
        Dormant(_note_failure).wait()
    except Exception as error:  # noqa: BLE001 - explog's own guard may be what cannot be imported
        _note_failure(error)


def _note_failure(error):
    # type: (Exception) -> None
    _note("failed", "{} cannot load explog ({})".format(sys.executable, error))  # noqa: UP032


def _import_explog():
    # type: () -> None
    """Import the explog that this file is part of, without making anything beside it importable."""
    from importlib.machinery import PathFinder

    class Finder:
        @staticmethod
        def find_spec(name, path=None, target=None):  # type: ignore[no-untyped-def]
            packages = os.path.normpath(os.path.join(_here, "../../../.."))
            return PathFinder.find_spec(name, [packages]) if name == "explog" else None

    sys.meta_path.insert(0, Finder)
    try:
        __import__("explog")
    finally:
        sys.meta_path.remove(Finder)


def _note(name, text):
    # type: (str, str) -> None
    try:
        folder = os.environ["EXPLOG_RUN"].partition("\n")[2].rpartition("\n")[0]
        with open(os.path.join(folder, name), "wb") as file:
            file.write(text.encode("utf-8", "replace"))
    except (IOError, OSError, ValueError):  # noqa: UP024
        pass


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


sys.path[:] = [path for path in sys.path if os.path.abspath(path) != _here]
try:
    _chain()
finally:
    if "EXPLOG_RUN" in os.environ:
        _start()
