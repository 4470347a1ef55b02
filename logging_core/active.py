"""`explog.log`, `timer`, `config` and `step`, which act on whatever log is open."""

import functools
import inspect
import sys
from collections.abc import Iterator, Mapping
from contextlib import ContextDecorator, closing
from typing import TYPE_CHECKING, Any, Protocol, cast

from explog.logging_core.capture.patching import F, bookkeeping
from explog.logging_core.errors import UsageError
from explog.logging_core.guard import muted
from explog.logging_core.values import plain_args

if TYPE_CHECKING:
    from explog.logging_core.capture.run import CapturedRun


class Target(Protocol):
    """What the functions of this module act on."""

    def log_values(self, values: Mapping[str, Any]) -> None: ...
    def add_args(self, args: dict[str, Any]) -> None: ...
    def add_duration(self, name: str, seconds: float) -> None: ...
    def enter(self, phase: str) -> None: ...
    def leave(self) -> None: ...


run: "CapturedRun | None" = None
"""The run of `explog run`, if this process is part of one."""
logs: list[Target] = []
"""The open `ModelTrainerLog`s, oldest first."""


def target() -> Target | None:
    open_log = run or (logs[-1] if logs else None)
    return None if open_log is None or muted.depth else open_log


def is_compiling() -> bool:
    """Tell whether torch.compile is tracing the caller. Traced code must not be timed."""
    compiler = sys.modules.get("torch.compiler")
    return compiler is not None and compiler.is_compiling()


def log(values: Mapping[str, Any] | None = None, /, **keywords: Any) -> None:
    """Log values at the step in progress. They are in the file when the call returns."""
    if values is not None and not isinstance(values, Mapping):
        raise UsageError(f"explog.log takes a dict or keywords, not {type(values).__name__}")
    if (open_log := target()) and (values or keywords):
        open_log.log_values({**(values or {}), **keywords})


def config(args: Any = None, /, **keywords: Any) -> None:
    """Add a dict, a `Namespace`, a dataclass or keywords to the run's arguments."""
    if open_log := target():
        open_log.add_args(plain_args(args) | plain_args(keywords))


def step(samples: int | None = None, tokens: int | None = None) -> None:
    """Say that a step begins here, and optionally its size. From now on only these calls do."""
    if run and not muted.depth:
        run.begin_step(samples, tokens)


def add_duration(name: str, seconds: float) -> None:
    """Log a duration that may overlap others, as the value `timer/NAME`."""
    if open_log := target():
        open_log.add_duration(name, seconds)


class timer(ContextDecorator):
    """Time a block or a function as the phase `name`, which may be a built-in one."""

    def __init__(self, name: str) -> None:
        if not isinstance(name, str) or not name:
            raise UsageError('explog.timer needs a name, as in explog.timer("augment")')
        self.name = name
        self._entered: list[Target | None] = []

    def __call__(self, function: F) -> F:
        """Time each call of a function, or each item of a generator."""
        if inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function):
            raise UsageError("explog.timer cannot decorate async code, whose waits overlap")
        if not inspect.isgeneratorfunction(function):
            return super().__call__(function)

        @functools.wraps(function)
        def timed(*args: Any, **kwargs: Any) -> Iterator[Any]:
            with closing(function(*args, **kwargs)) as items:
                while True:
                    with self:
                        item = next(items, items)
                    if item is items:
                        return
                    yield item

        return cast(F, timed)

    @bookkeeping
    def __enter__(self) -> None:
        if is_compiling():
            return
        self._entered.append(open_log := target())
        if open_log:
            open_log.enter(self.name)

    @bookkeeping
    def __exit__(self, *exc_info: object) -> None:
        if not is_compiling() and self._entered and (open_log := self._entered.pop()):
            open_log.leave()
