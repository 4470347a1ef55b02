"""Changes to other people's objects that can be taken back."""

import functools
import os
from collections.abc import Callable
from types import CodeType
from typing import Any

from explog.logging_core.dynamo import F, dynamo_skip_frame
from explog.logging_core.imports import forget, when_imported


def transparent(wrapper: F) -> F:
    """Hide a wrapper's frame from torch.compile, and from a warning that names its caller."""
    wrapper.__code__ = _skipped_by_warnings(wrapper.__code__)
    return dynamo_skip_frame(wrapper)


@functools.cache
def _skipped_by_warnings(code: CodeType) -> CodeType:
    # A warning's `stacklevel` does not count the frames whose file name has these two words.
    return code.replace(co_filename=f"{code.co_filename} (skipped like importlib._bootstrap)")


class Patches:
    def __init__(self) -> None:
        self._undoings: list[Callable[[], object]] = []

    def set(self, owner: Any, name: str, value: object) -> None:
        """Set an attribute of a module, a class or an instance."""
        before = vars(owner).get(name, self)
        setattr(owner, name, value)

        def restore() -> None:
            if vars(owner).get(name) is not value:  # Another tool has since built on this patch.
                return
            if before is self:
                delattr(owner, name)
            else:
                setattr(owner, name, before)

        self._undoings.append(restore)

    def when_imported(self, module: str, patch: Callable[[Any], object]) -> None:
        self._undoings.append(lambda: forget(module, patch))
        when_imported(module, patch)

    def set_variable(self, name: str, value: str) -> None:
        before, os.environ[name] = os.getenv(name), value

        def restore() -> None:
            if os.getenv(name) == value:
                del os.environ[name]
                os.environ.update({} if before is None else {name: before})

        self._undoings.append(restore)

    def at_fork(self, moment: str, function: Callable[[], object]) -> None:
        """Call `function` `before` each fork or `after_in_child`, until this is undone."""
        functions = [function]
        os.register_at_fork(**{moment: lambda: [each() for each in functions]})
        self._undoings.append(functions.clear)

    def on_undo(self, function: Callable[[], object]) -> None:
        self._undoings.append(function)

    def undo(self) -> None:
        while self._undoings:
            self._undoings.pop()()
