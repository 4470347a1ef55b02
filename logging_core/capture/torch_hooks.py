"""The patches to torch. Each is tried on its own: a name that has moved costs one measurement.

Hooks on modules would be pickled with them, and torch.compile would trace them. So the functions
themselves are wrapped, and the wrappers are hidden from torch.compile.
"""

import functools
import os
from collections.abc import Callable
from types import CodeType, ModuleType
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from explog.logging_core.capture import patching
from explog.logging_core.capture.observer import FAILED, Args, Kwargs, Observer
from explog.logging_core.capture.run import CapturedRun
from explog.logging_core.guard import Guard

Function = Callable[..., Any]
Begin = Callable[[Args, Kwargs], bool]
End = Callable[[Args, Any], None]

_OTHER_SAVERS = {"safetensors.torch": "save_file", "torch.distributed.checkpoint": "save"}


def install(run: CapturedRun) -> None:
    observer = Observer(run)
    os.register_at_fork(after_in_child=observer.after_fork)
    with Guard("this torch cannot hide explog from torch.compile, which may break more graphs"):
        _hide_from_dynamo()

    with (guard := Guard("data loading is not timed")):
        loading = torch.utils.data.dataloader
        base = loading._BaseDataLoaderIter
        _patch(loading.DataLoader, "__iter__", guard, observer.begin_iter, observer.end_iter)
        _patch(base, "__next__", guard, observer.begin_next, observer.end_next)

    with (guard := Guard("forward passes are not timed")):
        _patch_module_call(observer, guard)

    with (guard := Guard("backward passes are not timed, and the loss is not logged")):
        _patch(torch.autograd, "_engine_run_backward", guard, observer.begin_backward, observer.end)

    with (guard := Guard("updates are not timed, so each backward pass is a step")):
        _patch_optimizers(observer, guard)

    with (guard := Guard("the loss may include GradScaler's scale")):
        _patch(torch.amp.GradScaler, "scale", guard, _always, observer.end_scale)
        _patch(torch.amp.GradScaler, "step", guard, observer.begin_update, observer.end_update)

    with (guard := Guard("checkpoints are not timed")):
        _patch(torch.serialization, "save", guard, observer.begin_save, observer.end)
        torch.save = torch.serialization.save
        for name in _OTHER_SAVERS:
            patching.when_imported(name, functools.partial(_patch_saver, observer, guard))


def _hide_from_dynamo() -> None:
    frames: Any = torch._C._dynamo.eval_frame
    if hasattr(frames, "set_code_exec_strategy"):
        skip, default = frames._FrameAction.SKIP, frames._FrameAction.DEFAULT

        def hide(code: CodeType, callees: bool) -> None:
            strategy = frames._FrameExecStrategy(skip, skip if callees else default)
            frames.set_code_exec_strategy(code, strategy)
    else:  # Before torch 2.7, only a frame itself can be skipped.

        def hide(code: CodeType, callees: bool) -> None:
            frames.skip_code(code)

    for code, callees in patching.hidden.items():
        hide(code, callees)
    patching.hide_now = hide


def _patch_module_call(observer: Observer, guard: Guard) -> None:
    original = torch.nn.Module.__call__
    outermost = _wrapped(original, guard, observer.begin_call, observer.end_call)

    @patching.passes_through
    def call(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or observer.busy:
            return original(*args, **kwargs)
        return outermost(*args, **kwargs)

    torch.nn.Module.__call__ = functools.wraps(original)(call)


def _patch_optimizers(observer: Observer, guard: Guard) -> None:
    # torch passes the `step` of each optimizer class through this method once.
    base: Any = torch.optim.Optimizer
    profiled = base.profile_hook_step

    def profile_hook_step(step: Function) -> Function:
        return _wrapped(profiled(step), guard, observer.begin_update, observer.end_update)

    base.profile_hook_step = staticmethod(profile_hook_step)
    _patch(base, "__init__", guard, _always, observer.end_optimizer_init)
    for owner in (base, torch.nn.Module):
        _patch(owner, "zero_grad", guard, observer.begin_zero_grad, observer.end)


def _patch_saver(observer: Observer, guard: Guard, module: ModuleType) -> None:
    with guard:
        _patch(module, _OTHER_SAVERS[module.__name__], guard, observer.begin_save, observer.end)


def _always(args: Args, kwargs: Kwargs) -> bool:
    return True


def _patch(owner: Any, name: str, guard: Guard, begin: Begin, end: End) -> None:
    setattr(owner, name, _wrapped(getattr(owner, name), guard, begin, end))


def _wrapped(original: Function, guard: Guard, begin: Begin, end: End) -> Function:
    before = patching.bookkeeping(guard.wrap(begin))
    after = guard.wrap(end)

    @patching.passes_through
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or not before(args, kwargs):
            return original(*args, **kwargs)
        result = FAILED
        try:
            result = original(*args, **kwargs)
            return result
        finally:
            after(args, result)

    return functools.wraps(original)(wrapper)
