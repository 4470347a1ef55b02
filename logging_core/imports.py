"""Patches other people's modules at the moment that the script imports them."""

from __future__ import annotations

import sys

TYPE_CHECKING = False  # Every Python below `explog run` loads this, and `typing` is slow to import.
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

    Patch = Callable[[ModuleType], object]


def when_imported(name: str, patch: Patch, early: bool = False) -> None:
    """Call `patch(module)` as soon as the module `name` has been imported. It must not raise.

    With `early`, call it just before the module runs.
    """
    if name in sys.modules and name not in _finder.running:
        patch(sys.modules[name])
        return
    _finder.patches.setdefault(name, []).append((patch, early))
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)


def forget(name: str, patch: Patch) -> None:
    """Take back a call of `when_imported` whose module has not come."""
    if waiting := [other for other in _finder.patches.pop(name, ()) if other[0] is not patch]:
        _finder.patches[name] = waiting
    if not _finder.patches and _finder in sys.meta_path:
        sys.meta_path.remove(_finder)


class _Finder:
    def __init__(self) -> None:
        self.patches: dict[str, list[tuple[Patch, bool]]] = {}
        self.running: set[str] = set()
        self._searching: set[str] = set()

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self.patches or name in self._searching:
            return None
        self._searching.add(name)
        try:
            finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
            specs = (finder.find_spec(name, path, target) for finder in finders)
            spec = next(filter(None, specs), None)
        finally:
            self._searching.discard(name)
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
        return spec


class _Loader:
    """Stands in for a module's loader until the module runs, and leaves no trace on it."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        name = module.__spec__.name
        module.__spec__.loader = module.__loader__ = self._loader
        _finder.running.add(name)
        try:
            for patch in [patch for patch, early in _finder.patches.get(name, ()) if early]:
                patch(module)
            self._loader.exec_module(module)
        finally:
            _finder.running.discard(name)
        for patch, early in _finder.patches.pop(name, ()):
            if not early:
                patch(module)


_finder = _Finder()
