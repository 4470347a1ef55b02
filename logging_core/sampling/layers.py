"""Marks each call of a module in the profiler's trace, by the module's place in its model."""

import gc
import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from explog.logging_core import dynamo
from explog.logging_core.patching import Patches, transparent
from explog.logging_core.sampling.trace import layer_mark
from explog.logging_core.sampling.wrapped_models import children_of, unwrapped


class LayerMarks:
    """Hooks would be saved with a model and make torch.compile warn, so the class is patched."""

    def __init__(self, most_calls: int, on_full: Callable[[], None]) -> None:
        self.calls = 0
        self._most_calls, self._on_full = most_calls, on_full
        self._roots = _roots_of_modules()
        self._names: dict[int, str] = {}
        self._kinds: Counter[str] = Counter()
        self._open: set[Any] = set()
        self._patches = Patches()
        original: Any = nn.Module._call_impl
        enter, leave = dynamo.shield(LayerMarks._enter), dynamo.shield(LayerMarks._leave)

        @transparent
        def _call_impl(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling():
                return original(module, *args, **kwargs)
            mark = enter(self, module)
            try:
                return original(module, *args, **kwargs)
            finally:
                leave(self, mark)

        self._patches.set(nn.Module, "_call_impl", _call_impl)

    def remove(self) -> None:
        """A mark must not outlast its profiler, whose memory it would write to."""
        self._patches.undo()
        self._roots, self._names = {}, {}
        for mark in list(self._open):
            self._leave(mark)

    def _enter(self, module: nn.Module) -> Any:
        self.calls += 1
        if self.calls > self._most_calls:
            self._on_full()
        if id(module) not in self._names:
            if root := self._roots.pop(id(module), None):
                self._name_model(root())
            elif not _is_graph(module) and (children_of(module) or module._parameters):
                self._name_model(module)  # It is new, or `gc.freeze` has hidden it.
        if (name := self._names.get(id(module))) is None:
            return None
        self._open.add(mark := torch._C._profiler._RecordFunctionFast(name))
        mark.__enter__()
        return mark

    def _leave(self, mark: Any) -> None:
        if mark in self._open:
            self._open.remove(mark)
            mark.__exit__(None, None, None)

    def _name_model(self, root: Any) -> None:
        """Models of one class are numbered as they are first called, so an idle copy is not."""
        if root is not None and id(root) not in self._names:
            self._kinds[kind := type(unwrapped(root)).__name__] += 1
            self._name(root, kind if self._kinds[kind] == 1 else f"{kind}#{self._kinds[kind]}")

    def _name(self, module: Any, path: str) -> None:
        if id(module) not in self._names:
            model = unwrapped(module)
            self._names[id(module)] = layer_mark(path, type(model).__name__)
            for name, child in children_of(module).items():
                self._name(child, f"{path}.{name}" if module is model else path)


def _roots_of_modules() -> dict[int, Callable[[], Any]]:
    """Return each module's outermost one, by id. A script may only call a model's parts."""
    modules = [x for x in gc.get_objects() if issubclass(type(x), nn.Module)]
    inner = {id(child) for module in modules for child in children_of(module).values()}
    roots: dict[int, Callable[[], Any]] = {}
    for root in modules:
        parts = [] if id(root) in inner or _is_graph(root) else [root]
        for part in parts:
            if id(part) not in roots:
                roots[id(part)] = weakref.ref(root)
                parts += children_of(part).values()
    return roots


def _is_graph(module: nn.Module) -> bool:
    """Tell the graphs that torch.compile's back ends call, which are none of the user's layers."""
    return issubclass(type(module), torch.fx.GraphModule) and not children_of(module)
