"""The patches to torch. Each is tried on its own: a name that has moved costs one measurement.

Hooks on modules would be pickled with them, and torch.compile would trace them. So the functions
themselves are wrapped, and the wrappers are hidden from torch.compile.
"""

import functools
import gc
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from types import CellType, CodeType, FunctionType
from typing import Any

import torch

from explog.logging_core import dynamo
from explog.logging_core.active.run import CapturedRun
from explog.logging_core.guard import Guard, muted
from explog.logging_core.hooks import graphs, saving
from explog.logging_core.hooks.autograd import note_saved_tensor_hooks
from explog.logging_core.hooks.batches import note_indices
from explog.logging_core.hooks.observer import Observer, Threads
from explog.logging_core.hooks.optimizers import foreign_optimizers
from explog.logging_core.hooks.process import Process
from explog.logging_core.hooks.wrappers import (
    Begin,
    End,
    Function,
    Hook,
    noticed,
    surrounded,
    timed,
)
from explog.logging_core.patching import Patches, transparent

_OTHER_SAVERS = {
    "safetensors.torch": ("save_file", "load_file"),
    "torch.distributed.checkpoint": ("save", "load"),
}
# In Python 3.10, pathlib has its own references to the functions of `os`.
_RENAMERS = ((os, "rename"), (os, "replace"), (Path, "rename"), (Path, "replace"), (shutil, "move"))
_FSDP = "torch.distributed.fsdp.fully_sharded_data_parallel"

_explog_call: Function
"""A global of torch's own module, which `_call_stub` finds there."""


def install(run: CapturedRun) -> Callable[[], None]:
    """Patch torch, and return the function that undoes it."""
    with Guard("this torch cannot hide explog from torch.compile, which may break more graphs"):
        _hide_from_dynamo()
    patches = _Patches(run)
    patches.at_fork("after_in_child", patches.restart_after_fork)
    for patch, consequence in (
        (patches.loaders, "data loading is not timed"),
        (patches.modules, "forward passes are not timed"),
        (patches.backward, "backward passes are not timed, and the loss is not logged"),
        (patches.optimizers, "updates are not timed, so each backward pass is a step"),
        (patches.scalers, "the loss may include a scaler's scale"),
        (patches.clipping, "grad_norm is not logged"),
        (patches.savers, "checkpoints are neither timed nor logged"),
        (patches.cleaning, "a training that a caught error has ended may read as finished"),
        (patches.graphs, "replays of CUDA graphs are not counted"),
        (patches.meshes, "ranks that share their samples are not told apart"),
    ):
        with (guard := run.guard(consequence)):
            patches.guards.append(guard)
            patch(guard)
    if run.settings.profile:
        with run.guard("there is no profile"):
            from explog.logging_core.sampling.profiler import Profiler

            run.profiler = Profiler(run, patches)
    return patches.undo


class _Patches(Patches):
    def __init__(self, run: CapturedRun) -> None:
        super().__init__()
        self.guards: list[Guard] = []
        self._process = Process(run)
        self._threads = Threads(self._process)

    def undo(self) -> None:
        for guard in self.guards:
            guard.failed = True  # The wrappers that others still hold only pass their calls on.
        super().undo()

    def restart_after_fork(self) -> None:
        is_loader_worker = self._threads.observer.timeline.span == "data"
        self._process.restart_after_fork()
        self._threads.observer = Observer(self._process)
        if is_loader_worker:
            self._threads.observer.timeline.span = "data"

    def loaders(self, guard: Guard) -> None:
        loading = torch.utils.data.dataloader
        iterator, begin = loading._BaseDataLoaderIter, Observer.begin_fetch
        self._time(iterator, "__next__", "data", guard, begin, Observer.end_fetch)
        self._time(loading.DataLoader, "__iter__", "data", guard, begin)
        self._notice(iterator, "_next_index", guard, note_indices)
        run, worker = self._process.run, torch.utils.data._utils.signal_handling
        self._notice(
            loading.DataLoader, "_get_iterator", guard, lambda *_: run.watcher.start_early()
        )
        # A worker calls this first of all.
        self._notice(worker, "_set_worker_signal_handlers", guard, lambda *_: run.begin_as_worker())

    def modules(self, guard: Guard) -> None:
        """Swap the code of `Module.__call__`, and swap it back while the outermost call lasts.

        Submodules then run stock torch, so a deep model costs no more than a single layer.
        """
        call: Any = torch.nn.Module.__call__
        stock, stub = call.__code__, _call_stub.__code__
        if call.__closure__ or call.__module__ != torch.nn.Module.__module__:
            raise RuntimeError("another tool has replaced Module.__call__")
        hook = Hook(self._threads, guard, Observer.begin_call, Observer.end_call)
        original = FunctionType(stock, call.__globals__)
        call.__globals__["_explog_call"] = timed(original, hook, "forward", (call, stub))
        Observer.swap = call, stock
        call.__code__ = stub
        self.on_undo(lambda: setattr(call, "__code__", stock))

    def backward(self, guard: Guard) -> None:
        begin = Observer.begin_backward
        self._time(torch.autograd, "_engine_run_backward", "backward", guard, begin)
        if not hasattr(torch._C._autograd.SavedTensor, "unpack_hook"):
            hooks = torch.autograd.graph.saved_tensors_hooks
            self._notice(hooks, "__enter__", guard, note_saved_tensor_hooks)

    def optimizers(self, guard: Guard) -> None:
        base: Any = torch.optim.Optimizer
        hooks, known = (Observer.begin_update, Observer.end_update), self._process.optimizers
        profiled = base.profile_hook_step  # torch passes each optimizer class's `step` through it.

        made: list[Function] = []

        def profile_hook_step(step: Function) -> Function:
            made.append(timed(profiled(step), Hook(self._threads, guard, *hooks), "optimizer"))
            return made[-1]

        def unwrap_steps() -> None:
            for kind in _subclasses(base):
                if vars(kind).get("step") in made:
                    kind.step = kind.step.__wrapped__
                    kind.step.hooked = True

        def patch_foreign() -> None:
            with guard:
                for kind, name in () if known.count else foreign_optimizers():
                    self._time(kind, name, "optimizer", guard, *hooks)

        def patch_deepspeed(module: Any) -> None:
            engine, begin = module.DeepSpeedEngine, Observer.begin_engine_update
            self._time(engine, "_take_model_step", "optimizer", guard, begin, Observer.end_update)

        # In a notebook, classes may have passed through already, and a scheduler may hold their
        # `step`. So the function that torch's wrapper calls is replaced, inside that wrapper.
        for cell in (cells := _profiled_steps(base, profiled)):
            step = cell.cell_contents
            cell.cell_contents = timed(step, Hook(self._threads, guard, *hooks), "optimizer")
            self.on_undo(functools.partial(setattr, cell, "cell_contents", step))
        kinds = set(map(id, _subclasses(base)))
        for found in gc.get_objects() if cells else ():
            if id(type(found)) in kinds:
                known.add(found, is_new=False)
        self.on_undo(unwrap_steps)
        self.set(base, "profile_hook_step", staticmethod(profile_hook_step))
        self._notice(base, "__init__", guard, lambda _, args, __: known.add(args[0]))
        for owner in (base, torch.nn.Module):
            self._notice(owner, "zero_grad", guard, Observer.cleared_gradients)
        parameter = torch.nn.Parameter
        self._notice(parameter, "__deepcopy__", guard, lambda _, __, new: known.copied(new))
        self._process.on_training = patch_foreign
        self.when_imported("deepspeed.runtime.engine", guard.wrap(patch_deepspeed))

    def scalers(self, guard: Guard) -> None:
        patched: set[type] = set()

        def patch_class(scaler: type) -> None:
            for kind in set(scaler.__mro__) - patched:  # A subclass may override either.
                patched.add(kind)
                if "scale" in vars(kind):
                    self._notice(kind, "scale", guard, Observer.scaled_loss)
                if "step" in vars(kind):
                    hooks = Observer.begin_scaled_update, Observer.end_update
                    self._time(kind, "step", "optimizer", guard, *hooks)

        def patch_deepspeed(module: Any) -> None:
            self._surround(
                module.DeepSpeedEngine, "backward", guard, Observer.will_scale_loss, _nothing
            )

        base = torch.amp.GradScaler
        self._notice(base, "__init__", guard, lambda _, args, __: patch_class(type(args[0])))
        for kind in _subclasses(base):  # In a notebook, scalers may exist already.
            patch_class(kind)
        self.when_imported("deepspeed.runtime.engine", guard.wrap(patch_deepspeed))

    def clipping(self, guard: Guard) -> None:
        def patch_fsdp(module: Any) -> None:
            model = module.FullyShardedDataParallel
            self._notice(model, "clip_grad_norm_", guard, Observer.clipped_gradients)

        self._notice(torch.nn.utils, "clip_grad_norm_", guard, Observer.clipped_gradients)
        self._notice(torch.nn.utils.clip_grad, "clip_grad_norm_", guard, Observer.clipped_gradients)
        self.when_imported(_FSDP, guard.wrap(patch_fsdp))

    def savers(self, guard: Guard) -> None:
        @functools.cache
        def follow_renames() -> None:
            """Wait for a save, so that no import takes a wrapper for the built-in function."""
            for owner, name in _RENAMERS:
                self._notice(owner, name, guard, saving.renamed)
            self._notice(shutil, "copyfile", guard, saving.copied)

        def end_save(*arguments: Any) -> None:
            follow_renames()
            saving.end_save(*arguments)

        def patch(module: Any) -> None:
            save, load = _OTHER_SAVERS.get(module.__name__, ("save", "load"))
            self._time(module, save, "checkpoint", guard, saving.begin_phase)
            self._surround(module, save, guard, saving.begin_save, end_save)
            self._surround(module, load, guard, saving.begin_load, saving.end_load)

        def patch_lightning(module: Any) -> None:  # It has torch save into memory.
            saver = module.TorchCheckpointIO
            self._surround(saver, "save_checkpoint", guard, saving.begin_method_save, end_save)

        def patch_state_dicts(module: Any) -> None:  # An empty update makes an optimizer's state.
            self._mute(module, "_init_optim_state")

        self.when_imported("torch.distributed.checkpoint.state_dict", guard.wrap(patch_state_dicts))
        patch(torch.serialization)
        self.set(torch, "save", torch.serialization.save)
        self.set(torch, "load", torch.serialization.load)
        self._notice(torch.nn.Module, "load_state_dict", guard, saving.restored)
        for saver in _OTHER_SAVERS:
            self.when_imported(saver, guard.wrap(patch))
        for package in ("lightning.fabric", "lightning_fabric"):
            self.when_imported(f"{package}.plugins.io.torch_io", guard.wrap(patch_lightning))

    def cleaning(self, guard: Guard) -> None:
        look = self._process.failures.look
        for owner, name in ((gc, "collect"), (torch.cuda.memory, "empty_cache")):
            self._notice(owner, name, guard, lambda *_: look())
        self.set(torch.cuda, "empty_cache", torch.cuda.memory.empty_cache)

    def graphs(self, guard: Guard) -> None:
        graph = torch.cuda.CUDAGraph
        self._surround(graph, "capture_begin", guard, graphs.begin_capture, graphs.end_if_failed)
        self._surround(graph, "capture_end", guard, _nothing, graphs.end_capture)
        self._time(graph, "replay", "graph", guard, graphs.begin_replay, graphs.end_replay)
        self._mute(torch.cuda.graphs, "make_graphed_callables")  # Its warm-up trains nothing.
        self.set(torch.cuda, "make_graphed_callables", torch.cuda.graphs.make_graphed_callables)

    def meshes(self, guard: Guard) -> None:
        def patch(module: Any) -> None:
            add = self._process.meshes.setdefault
            self._notice(module.DeviceMesh, "__init__", guard, lambda _, a, __: add(id(a[0]), a[0]))

        self.when_imported("torch.distributed.device_mesh", guard.wrap(patch))

    def _mute(self, owner: Any, name: str) -> None:
        """Record nothing of the passes and updates inside a function."""
        original = getattr(owner, name)

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            with muted:
                return original(*args, **kwargs)

        self.set(owner, name, wrapper)

    def _time(
        self, owner: Any, name: str, span: str, guard: Guard, begin: Begin, end: End = Observer.end
    ) -> None:
        hook = Hook(self._threads, guard, begin, end)
        self.set(owner, name, timed(getattr(owner, name), hook, span))

    def _notice(self, owner: Any, name: str, guard: Guard, end: End) -> None:
        self.set(owner, name, noticed(getattr(owner, name), Hook(self._threads, guard, end, end)))

    def _surround(self, owner: Any, name: str, guard: Guard, begin: Begin, end: End) -> None:
        self.set(
            owner, name, surrounded(getattr(owner, name), Hook(self._threads, guard, begin, end))
        )


@transparent
def _call_stub(self: Any, *args: Any, **kwargs: Any) -> Any:
    try:
        return _explog_call(self, *args, **kwargs)  # noqa: F821
    except BaseException as error:
        error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
        raise


def _nothing(*_: object) -> None:
    pass


def _subclasses(base: type) -> set[Any]:
    return {base}.union(*map(_subclasses, type.__subclasses__(base)))


def _profiled_steps(base: type, profiled: Function) -> list[CellType]:
    """Return the cells in which torch's wrappers of optimizers' `step` keep the step itself."""
    code, cells = profiled(lambda: None).__code__, {}
    for kind in _subclasses(base):
        step: Any = vars(kind).get("step")
        while isinstance(step, FunctionType) and step.__code__ is not code:
            step = getattr(step, "__wrapped__", None)
        if isinstance(step, FunctionType) and step.__closure__:
            cells[step] = step.__closure__[code.co_freevars.index("func")]
    return list(cells.values())


def _hide_from_dynamo() -> None:
    frames: Any = torch._C._dynamo.eval_frame
    if hasattr(frames, "set_code_exec_strategy"):
        skip, default = frames._FrameAction.SKIP, frames._FrameAction.DEFAULT

        def hide(code: CodeType, callees: bool) -> None:
            strategy = frames._FrameExecStrategy(skip, skip if callees else default)
            frames.set_code_exec_strategy(code, strategy)
    else:  # An older torch can skip only a frame itself.

        def hide(code: CodeType, callees: bool) -> None:
            frames.skip_code(code)

    if hasattr(frames, "skip_code"):
        dynamo.set_eval_frame = frames.set_eval_frame
    for code, callees in dynamo.hidden.items():
        hide(code, callees)
    dynamo.hide_now = hide
