"""Wraps functions of other libraries, once the script imports them, to see what they are given."""

import functools
import threading
from collections.abc import Callable
from typing import Any

from explog.logging_core.dynamo import dynamo_skip_frame, with_dynamo_off
from explog.logging_core.guard import Guard, muted
from explog.logging_core.patching import Patches

Function = Callable[..., Any]


class Depth(threading.local):
    """How many calls of some kind this thread is inside of."""

    depth = 0


class Tap:
    """The patches to one library. A function is named as `load` or as `Trainer.log`."""

    def __init__(self, patches: Patches, consequence: str) -> None:
        self.guard = Guard(consequence)
        self._patches = patches

    def wrap(self, module: str, function: str, wrap: Callable[[Function], Function]) -> None:
        """Replace a function by what `wrap` makes of it."""
        *classes, name = function.split(".")

        def patch(imported: Any) -> None:
            if "." not in module and not hasattr(imported, (*classes, name)[0]):
                return  # It is the user's own module of that name, or a folder such as `wandb`.
            owner = functools.reduce(getattr, classes, imported)
            original = getattr(owner, name)
            wrapper = dynamo_skip_frame(wrap(original))
            self._patches.set(owner, name, functools.wraps(original)(wrapper))

        self._patches.when_imported(module, self.guard.wrap(patch))

    def after(self, module: str, function: str, observe: Function) -> None:
        """Call `observe` with the result, and then the arguments, of each call that returns."""

        @with_dynamo_off
        def notify(result: Any, args: Any, kwargs: Any) -> None:
            if not muted.depth:
                with self.guard:
                    observe(result, *args, **kwargs)

        def wrap(original: Function) -> Function:
            def observed(*args: Any, **kwargs: Any) -> Any:
                result = original(*args, **kwargs)
                notify(result, args, kwargs)
                return result

            return observed

        self.wrap(module, function, wrap)
