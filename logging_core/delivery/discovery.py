"""Finds a sink's class by its name, its module or its file."""

import difflib
import importlib.util
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module, metadata
from pathlib import Path
from types import ModuleType

from explog.logging_core.delivery.contained import check_sink_class
from explog.logging_core.errors import UsageError
from explog.logging_core.guard import describe_with_line, muted


def installed_sinks() -> dict[str, str]:
    """Return `module:Class` for each name in the entry-point group, the built-in ones included."""
    points = metadata.entry_points(group="explog.sinks")
    return dict(sorted((point.name, f"{point.module}:{point.attr}") for point in points))


def unknown_sink(name: str) -> UsageError:
    names = list(installed_sinks())
    if name.endswith(".py"):
        return UsageError(f"name the sink's class as well: {name}:Class")
    if close := difflib.get_close_matches(name.lower(), names, n=1):
        return UsageError(f"there is no sink {name!r}; did you mean {close[0]}?")
    return UsageError(
        f"there is no sink {name!r}; use {', '.join(names)}, module:Class or file.py:Class"
    )


def load_class(target: str, folder: Path) -> type:
    """Return the class that `module:Class` or `file.py:Class` names, as seen from `folder`."""
    source, _, name = target.rpartition(":")
    if not source:
        raise unknown_sink(target)
    if source == "__main__":
        raise UsageError(f"another process cannot import {target}; pass an instance of the class")
    if source.endswith(".py") and not (folder / source).is_file():
        raise UsageError(f"there is no file {source}; check the path of the sink")
    try:
        with muted, _searching(import_folder(target, folder)):
            module = _run_file(folder / source) if source.endswith(".py") else import_module(source)
    except (Exception, SystemExit) as error:
        raise UsageError(
            f"cannot import the sink {target} ({describe_with_line(error)}); mend or install it"
        ) from error
    found: object = module
    for part in name.split("."):
        found = getattr(found, part, None)
    if not isinstance(found, type):
        sinks = [key for key, value in vars(module).items() if _is_concrete_sink(value)]
        close = difflib.get_close_matches(name, sinks, n=1, cutoff=0)
        remedy = f"did you mean {close[0]}?" if close else "give the sink as file.py:Class"
        raise UsageError(f"{getattr(module, '__file__', source)} has no class {name}; {remedy}")
    check_sink_class(found, name)
    return found


def import_folder(target: str, folder: Path) -> str:
    """Return the folder in which a sink's module and its siblings are looked for."""
    source = target.rpartition(":")[0]
    return str((folder / source).parent if source.endswith(".py") else folder)


@contextmanager
def _searching(folder: str) -> Iterator[None]:
    # It goes last, so that a user's `random.py` or `wandb/` hides nothing that is installed.
    added = folder not in sys.path
    if added:
        sys.path.append(folder)
    try:
        yield
    finally:
        if added and folder in sys.path:
            sys.path.remove(folder)


@cache
def _run_file(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"explog_sink_{path.stem}", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _is_concrete_sink(value: object) -> bool:
    abstract = getattr(value, "__abstractmethods__", None)
    return isinstance(value, type) and hasattr(value, "set_runtime_args") and not abstract
