"""Marks each call of a module in the profiler's trace, by the module's place in its model."""

import gc
import re
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from explog.logging_core import dynamo
from explog.logging_core.capture.patching import Patches
from explog.logging_core.capture.profiling.trace import layer_mark

# How DistributedDataParallel, FSDP, torch.compile and checkpointing name the module that they wrap.
_WRAPPED = re.compile(r"^module$|^_orig_mod$|^_\w+_wrapped_module$")


class LayerMarks:
    """Hooks would be saved with a model and make torch.compile warn, so the class is patched."""

    def __init__(self, most_calls: int, on_full: Callable[[], None]) -> None:
        self.calls = 0
        self._most_calls, self._on_full = most_calls, on_full
        self._names = _names_of_modules()
        self._open: set[Any] = set()
        self._patches = Patches()
        original: Any = nn.Module._call_impl
        enter, leave = dynamo.shield(LayerMarks._enter), dynamo.shield(LayerMarks._leave)

        @dynamo.dynamo_skip_frame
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
        self._names = {}
        for mark in list(self._open):
            self._leave(mark)

    def _enter(self, module: nn.Module) -> Any:
        self.calls += 1
        if self.calls > self._most_calls:
            self._on_full()
        if (name := self._names.get(id(module))) is None:
            return None
        self._open.add(mark := torch._C._profiler._RecordFunctionFast(name))
        mark.__enter__()
        return mark

    def _leave(self, mark: Any) -> None:
        if mark in self._open:
            self._open.remove(mark)
            mark.__exit__(None, None, None)


def _names_of_modules() -> dict[int, str]:
    """Name all modules by id. A script may call a model's parts and never the model itself."""
    modules = [x for x in gc.get_objects() if issubclass(type(x), nn.Module)]
    children = {id(m): dict(vars(m).get("_modules", {}).items()) for m in modules}
    inner = {id(child) for named in children.values() for child in named.values()}
    names: dict[int, str] = {}
    roots: Counter[str] = Counter()

    def unwrap(module: Any) -> list[Any]:
        named = children.get(id(module), {})
        is_wrapper = len(named) == 1 and _WRAPPED.match(next(iter(named)))
        return [module, *unwrap(*named.values())] if is_wrapper else [module]

    def add(module: Any, path: str) -> None:
        if id(module) not in names:
            wrapped = unwrap(module)
            mark = layer_mark(path, type(wrapped[-1]).__name__)
            names.update(dict.fromkeys(map(id, wrapped), mark))
            for name, child in children.get(id(wrapped[-1]), {}).items():
                add(child, f"{path}.{name}")

    for module in modules:
        # torch.compile's back ends call graphs that are none of the user's layers.
        is_graph = issubclass(type(module), torch.fx.GraphModule) and not children[id(module)]
        if id(module) not in inner and not is_graph:
            kind = type(unwrap(module)[-1]).__name__
            roots[kind] += 1
            add(module, kind if roots[kind] == 1 else f"{kind}#{roots[kind]}")
    return names
