"""`explog.log`, `timer`, `config` and `step`, which act on whatever log is open."""

import functools
import inspect
import sys
from collections.abc import Generator, Mapping
from contextlib import ContextDecorator, closing
from typing import TYPE_CHECKING, Any, cast

from explog.logging_core.dynamo import F, dynamo_skip_recursive
from explog.logging_core.errors import UsageError
from explog.logging_core.guard import muted
from explog.logging_core.log.values import plain_args, plain_number
from explog.logging_core.runs import active

if TYPE_CHECKING:
    from explog.logging_core.active.run import ActiveRun

_MAX_STEP = 2**53


def is_compiling() -> bool:
    """Tell whether torch.compile is tracing the caller. Traced code must not be timed."""
    compiler = sys.modules.get("torch.compiler")
    return compiler is not None and compiler.is_compiling()


def log(values: Mapping[str, Any] | None = None, /, *, step: Any = None, **keywords: Any) -> None:
    """Log values at `step`, or else the step in progress. They are in the file on return.

    A `step` that is no whole number of at least 0, or that comes alone, is logged as a value.
    """
    if values is not None and not isinstance(values, Mapping):
        raise UsageError(f"explog.log takes a dict or keywords, not {type(values).__name__}")
    if run := active.target():
        row, number = {**(values or {}), **keywords}, None if step is None else plain_number(step)
        if row and number is not None and 0 <= number < _MAX_STEP and number == int(number):
            run.log_values(row, int(number))
        elif row or step is not None:
            run.log_values(row if step is None else row | {"step": step})


def config(args: Any = None, /, **keywords: Any) -> None:
    """Add a dict, a `Namespace`, a dataclass or keywords to the run's arguments."""
    if run := active.target():
        run.add_args(plain_args(args) | plain_args(keywords))


def step(
    samples: int | None = None, tokens: int | None = None, *, number: int | None = None
) -> None:
    """Say that a step begins here, and optionally its size. From now on only these calls do.

    After a resume, `number` says which step comes first, counting from 1. Given alone, it leaves
    it to explog to find where steps begin.
    """
    first = None if number is None else plain_number(number)
    if number is not None and not (isinstance(first, int) and first >= 0):
        raise UsageError(f"explog.step takes a whole number of at least 0, not number={number!r}")
    if (training := active.training) and not muted.depth:
        if first is not None:
            training.number_step(int(first))
        if number is None or samples is not None or tokens is not None:
            training.begin_step(samples, tokens)


class timer(ContextDecorator):
    """Time a block or a function as the phase `name`, which may be a built-in one."""

    def __init__(self, name: str) -> None:
        if not isinstance(name, str) or not name:
            raise UsageError('explog.timer needs a name, as in explog.timer("augment")')
        self.name = name
        self._entered: list[ActiveRun | None] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.name,)  # An open log cannot be copied along.

    def __call__(self, function: F) -> F:
        """Time each call of a function, or each item of a generator."""
        if inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function):
            raise UsageError("explog.timer cannot decorate async code, whose waits overlap")
        if not inspect.isgeneratorfunction(function):
            return super().__call__(function)

        @functools.wraps(function)
        def timed(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
            with closing(function(*args, **kwargs)) as items:
                resume, given = items.send, None
                while True:
                    try:
                        with self:
                            item = resume(given)
                    except StopIteration as stop:
                        return stop.value
                    try:
                        resume, given = items.send, (yield item)
                    except Exception as error:  # noqa: BLE001 - it is thrown into the generator
                        resume, given = items.throw, error

        return cast(F, timed)

    @dynamo_skip_recursive
    def __enter__(self) -> None:
        if is_compiling():
            return
        self._entered.append(run := active.target())
        if run:
            run.enter(self.name)

    @dynamo_skip_recursive
    def __exit__(self, *exc_info: object) -> None:
        if not is_compiling() and self._entered and (run := self._entered.pop()):
            run.leave()
