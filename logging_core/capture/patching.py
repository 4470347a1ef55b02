"""Changes to other people's modules: made when they are imported, and unseen by torch.compile."""

import importlib.util
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import CodeType, FrameType, ModuleType
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])
Patch = Callable[[ModuleType], object]

hidden: dict[CodeType, bool] = {}
"""The code that torch.compile must skip, and whether it must skip all that the code calls too."""
hide_now: Callable[[CodeType, bool], object] | None = None
"""Set once torch has been imported."""
_bookkeeping: dict[int, CodeType] = {}  # By id, because hashing code is slow.


def passes_through(function: F) -> F:
    """Mark a wrapper: torch.compile skips its frame, and treats what it calls as before."""
    return _hide(function, callees=False)


def bookkeeping(function: F) -> F:
    """Mark a function of ours: torch.compile skips it and all that it calls."""
    _bookkeeping[id(function.__code__)] = function.__code__
    return _hide(function, callees=True)


shield: Callable[[F], F] = bookkeeping
"""Does as `bookkeeping` for a hook. For an older torch it is replaced by a slower way."""


def is_interruption() -> bool:
    """Tell a hook whether it runs inside another, as it does in a signal handler now and then."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and id(frame.f_code) in _bookkeeping:
        frame = frame.f_back
    while frame is not None and id(frame.f_code) not in _bookkeeping:
        frame = frame.f_back
    return frame is not None


def when_imported(name: str, patch: Patch) -> None:
    """Call `patch(module)` as soon as the module `name` has been imported. It must not raise."""
    if name in sys.modules:
        patch(sys.modules[name])
        return
    _finder.patches.setdefault(name, []).append(patch)
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)


def _hide(function: F, callees: bool) -> F:
    if function.__code__ not in hidden:
        hidden[function.__code__] = callees
        if hide_now is not None:
            hide_now(function.__code__, callees)
    return function


class _Finder:
    def __init__(self) -> None:
        self.patches: dict[str, list[Patch]] = {}
        self._searching: set[str] = set()

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self.patches or name in self._searching:
            return None
        self._searching.add(name)
        try:
            spec = importlib.util.find_spec(name)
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
        self._loader.exec_module(module)
        for patch in _finder.patches.pop(name, ()):
            patch(module)


_finder = _Finder()
