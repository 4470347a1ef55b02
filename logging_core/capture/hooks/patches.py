"""The patches to torch. Each is tried on its own: a name that has moved costs one measurement.

Hooks on modules would be pickled with them, and torch.compile would trace them. So the functions
themselves are wrapped, and the wrappers are hidden from torch.compile.
"""

import functools
import os
from collections.abc import Callable, Container
from types import CodeType, FunctionType, ModuleType
from typing import Any, cast

import torch
from torch.compiler import is_compiling, is_dynamo_compiling

from explog.logging_core.capture import patching
from explog.logging_core.capture.hooks.observer import FAILED, Args, Kwargs, Observer
from explog.logging_core.capture.run import CapturedRun
from explog.logging_core.guard import Guard

Function = Callable[..., Any]
Begin = Callable[[Args, Kwargs], bool]
End = Callable[[Args, Any], None]

# What a call may be inside of, and still be a phase of its own. Closures run inside an update, and
# Lightning under DDP runs whole steps inside a forward pass.
_WITHIN = {
    "data": {"", "forward", "optimizer"},
    "forward": {"", "forward", "optimizer"},
    "backward": {"", "forward", "optimizer"},
    "optimizer": {"", "forward"},
    "checkpoint": {"", "forward", "optimizer"},
}
_OTHER_SAVERS = {"safetensors.torch": "save_file", "torch.distributed.checkpoint": "save"}

_explog_call: Function
"""A global of torch's own module, which `_call_stub` finds there."""


def install(run: CapturedRun) -> None:
    observer = Observer(run)
    os.register_at_fork(after_in_child=observer.restart_after_fork)

    def time(owner: Any, name: str, span: str, begin: Begin, end: End, guard: Guard) -> None:
        setattr(owner, name, _timed(getattr(owner, name), observer, span, begin, end, guard))

    with Guard("this torch cannot hide explog from torch.compile, which may break more graphs"):
        _hide_from_dynamo()

    with (guard := Guard("data loading is not timed")):
        loading = torch.utils.data.dataloader
        base = loading._BaseDataLoaderIter
        time(loading.DataLoader, "__iter__", "data", observer.begin_iter, observer.end_iter, guard)
        time(base, "__next__", "data", observer.begin_next, observer.end_next, guard)

    with (guard := Guard("forward passes are not timed")):
        _patch_module_call(observer, guard)

    with (guard := Guard("backward passes are not timed, and the loss is not logged")):

        def begin(args: Args, kwargs: Kwargs) -> bool:
            return not is_compiling() and observer.begin_backward(args, kwargs)

        end = observer.end_backward
        time(torch.autograd, "_engine_run_backward", "backward", begin, end, guard)

    with (guard := Guard("updates are not timed, so each backward pass is a step")):
        _patch_optimizers(observer, guard)

    with (guard := Guard("the loss may include GradScaler's scale")):
        scaler = torch.amp.GradScaler
        _notice(scaler, "scale", observer.scaled_loss, guard)
        time(scaler, "step", "optimizer", observer.begin_scaled_update, observer.end_update, guard)

    saving = Guard("checkpoints are not timed")

    def time_saver(module: ModuleType) -> None:
        with saving:
            name = _OTHER_SAVERS.get(module.__name__, "save")
            time(module, name, "checkpoint", observer.begin_save, observer.end, saving)

    time_saver(torch.serialization)
    torch.save = torch.serialization.save
    for saver in _OTHER_SAVERS:
        patching.when_imported(saver, time_saver)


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

    for code, callees in patching.hidden.items():
        hide(code, callees)
    patching.hide_now = hide


def _unseen(function: patching.F) -> patching.F:
    """Keep torch.compile out of `function` and all that it calls."""
    frames: Any = getattr(getattr(torch._C, "_dynamo", None), "eval_frame", None)
    if not hasattr(frames, "skip_code"):
        return patching.bookkeeping(function)

    @patching.passes_through
    def with_dynamo_off(*args: Any) -> Any:
        callback = frames.set_eval_frame(None)
        try:
            return function(*args)
        finally:
            frames.set_eval_frame(callback)

    return cast(patching.F, with_dynamo_off)


def _patch_module_call(observer: Observer, guard: Guard) -> None:
    """Swap the code of `Module.__call__`, and swap it back while the outermost call lasts.

    Submodules then run stock torch, so a deep model costs no more than a single layer.
    """
    call: Any = torch.nn.Module.__call__
    stock, stub, is_tracing = call.__code__, _call_stub.__code__, torch._C._is_tracing
    if call.__closure__ or call.__module__ != torch.nn.Module.__module__:
        raise RuntimeError("another tool has replaced Module.__call__")

    def begin(args: Args, kwargs: Kwargs) -> bool:
        return not is_compiling() and not is_tracing() and observer.begin_call(args, kwargs)

    original, swap = FunctionType(stock, call.__globals__), (call, stock, stub)
    timed = _timed(original, observer, "forward", begin, observer.end, guard, swap)
    call.__globals__["_explog_call"] = timed
    call.__code__ = stub


@patching.passes_through
def _call_stub(self: Any, *args: Any, **kwargs: Any) -> Any:
    try:
        return _explog_call(self, *args, **kwargs)  # noqa: F821
    except BaseException as error:
        error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
        raise


def _patch_optimizers(observer: Observer, guard: Guard) -> None:
    base: Any = torch.optim.Optimizer
    profiled = base.profile_hook_step  # torch passes each optimizer class's `step` through it.

    def profile_hook_step(step: Function) -> Function:
        begin, end = observer.begin_update, observer.end_update
        return _timed(profiled(step), observer, "optimizer", begin, end, guard)

    base.profile_hook_step = staticmethod(profile_hook_step)
    _notice(base, "__init__", observer.made_optimizer, guard)
    for owner in (base, torch.nn.Module):
        _notice(owner, "zero_grad", observer.cleared_gradients, guard)


def _timed(
    original: Function,
    observer: Observer,
    span: str,
    begin: Begin,
    end: End,
    guard: Guard,
    swap: tuple[Any, CodeType, CodeType] | None = None,
) -> Function:
    def before(args: Args, kwargs: Kwargs) -> bool:
        try:
            if observer.shortcut and observer.shortcut.begin(span, args, kwargs):
                return True
            return not guard.failed and begin(args, kwargs)
        except Exception:
            with guard:
                raise
        return False

    def after(args: Args, result: Any) -> None:
        try:
            if result is FAILED or not observer.shortcut or not observer.shortcut.end(result):
                end(args, result)
        except Exception:
            with guard:
                raise

    before, after = _unseen(before), _unseen(after)
    within: Container[str] = _WITHIN[span]
    call, stock, stub = swap or (None, None, None)

    @patching.passes_through
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return original(*args, **kwargs)
        outer, result = observer.span, FAILED
        if watched := outer in within and before(args, kwargs):
            observer.span = span
            if call and observer.looking_into is None:
                call.__code__ = stock
        try:
            result = original(*args, **kwargs)
            return result
        except BaseException as error:
            # Leaves this frame out of the script's tracebacks, from Python 3.11 on.
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
            raise
        finally:
            if watched:
                observer.span = outer
                if call:
                    call.__code__, observer.looking_into = stub, None
                after(args, result)

    return functools.wraps(original)(wrapper)


def _notice(owner: Any, name: str, notice: End, guard: Guard) -> None:
    original, after = getattr(owner, name), _unseen(guard.wrap(notice))

    @patching.passes_through
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        if not is_dynamo_compiling():
            after(args, result)
        return result

    setattr(owner, name, functools.wraps(original)(wrapper))
