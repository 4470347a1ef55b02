"""Keeps count of the script's optimizers, and finds out what each of them trains."""

import gc
import itertools
import re
import sys
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial, update_wrapper
from types import CellType, FunctionType
from typing import Any

import torch
from torch import nn

from explog.logging_core.guard import Guard
from explog.logging_core.hooks.models import Models
from explog.logging_core.patching import Function, Patches, Wrapper, after
from explog.logging_core.sampling.stacks import unwrapped
from explog.logging_core.steps.events import Optimizer

_OPTIMIZER_NAME = re.compile(r"Optimi[sz]er|Optim$|^(SGD|Adam\w*|RMS[pP]rop)$")
_NAMED_MODELS = 3
_MAX_COPIES = 100_000
_MAX_GROUPS = 16
# Unless the script seeds it, torch draws a seed of 64 bits.
_MOST_GIVEN_SEED = 2**32
_PLAIN = (bool, int, float, str, tuple, list)

UNSEEN = Optimizer(0)
"""Stands for an optimizer during its first update."""


@dataclass(slots=True)
class _Known:
    key: int
    first: int
    """Optimizers of the same first parameter count as one: a wrapper, or a later stage."""


class Optimizers:
    def __init__(self, models: Models, on_count: Callable[[int, bool], None]) -> None:
        self.count = 0
        self.known: dict[int, _Known] = {}
        self.described: dict[int, Optimizer] = {}
        """Those that have updated. Both are by the optimizer's id."""
        self._copies: set[int] = set()
        """The ids of the parameters that `copy.deepcopy` has made since an optimizer was new."""
        self._models, self._on_count = models, on_count
        self._keys = itertools.count(1)

    def add(self, optimizer: Any, is_new: bool = True) -> _Known:
        key = id(optimizer)
        inner = self.known.get(id(vars(optimizer).get("optimizer")))
        first = inner.first if inner else id(next(_parameters(optimizer), optimizer))
        known = self.known[key] = _Known(next(self._keys), first)
        weakref.finalize(optimizer, self._remove, key).atexit = False
        self._recount(is_new)
        return known

    def copied(self, parameter: Any, *_: Any) -> None:
        if len(self._copies) > _MAX_COPIES:
            self._copies.clear()
        self._copies.add(id(parameter))

    def describe(self, optimizer: Any) -> Optimizer:
        """Describe an optimizer at its first update."""
        known = self.known.get(id(optimizer)) or self.add(optimizer, is_new=False)
        others = [each for each in list(self.known.values()) if each is not known]
        own = set(map(id, _parameters(optimizer)))
        alive = self._models.alive()
        # Sharded and mixed-precision optimizers update flat copies, and so name no model.
        trained = [
            (model, module)
            for model, module in alive
            if not own.isdisjoint(map(id, nn.Module.parameters(module)))
        ]
        updated = [module for model, module in alive if model.was_updated]
        before = {id(p) for module in updated for p in nn.Module.parameters(module)}
        used = (id(p) for _, module in trained for p in nn.Module.parameters(module))
        new = [module for model, module in trained if not model.was_updated]
        described = self.described[id(optimizer)] = Optimizer(
            known.key,
            _names([module for _, module in trained]),
            tuple(model.key for model, _ in trained),
            tuple(each.key for each in others),
            tuple(each.key for each in others if each.first == known.first),
            related=own <= self._copies or not before.isdisjoint(used) or _is_probe(new, updated),
            record={
                "optimizers": [
                    {"class": type(optimizer).__name__, "settings": _settings(optimizer)}
                ],
                "models": list(map(_size, _whole_models(new, own))),
                "seeds": [seed] if (seed := torch.initial_seed()) < _MOST_GIVEN_SEED else [],
            },
        )
        self._copies.clear()
        for model, module in trained:
            model.was_updated, model.probe_name = True, _probe_name(module, own)
        return described

    def _remove(self, key: int) -> None:
        self.known.pop(key, None)
        self.described.pop(key, None)
        self._recount(is_new=False)

    def _recount(self, is_new: bool) -> None:
        self.count = len({known.first for known in list(self.known.values())})
        self._on_count(self.count, is_new)


class Updates:
    """Wraps the methods of the optimizer and scaler classes that a script turns out to have."""

    def __init__(self, optimizers: Optimizers, patches: Patches) -> None:
        self._optimizers, self._patches = optimizers, patches
        self._timed: tuple[Wrapper, Guard] | None = None

    def made_optimizer(self, _: Any, optimizer: Any, /, *__: Any, **___: Any) -> None:
        self._optimizers.add(optimizer)

    def time_steps(self, timed: Wrapper, profiled: Function, guard: Guard) -> Function:
        """Wrap `Optimizer.profile_hook_step`, so that each `step` that it returns is `timed`."""
        base, made = torch.optim.Optimizer, list[Function]()
        self._timed = timed, guard

        def time(step: Function) -> Function:
            return update_wrapper(timed(step, guard), step)

        def profile_hook_step(step: Function) -> Function:
            made.append(time(profiled(step)))
            return made[-1]

        def unwrap_steps() -> None:
            for kind in _subclasses(base):
                if vars(kind).get("step") in made:
                    kind.step = kind.step.__wrapped__
                    kind.step.hooked = True

        # In a notebook, classes may have passed through already, and a scheduler may hold their
        # `step`. So the function that torch's wrapper calls is replaced, inside that wrapper.
        for cell in (cells := _profiled_steps(base, profiled)):
            self._patches.on_undo(partial(setattr, cell, "cell_contents", cell.cell_contents))
            cell.cell_contents = time(cell.cell_contents)
        kinds = set(map(id, _subclasses(base)))
        for found in gc.get_objects() if cells else ():
            if id(type(found)) in kinds:
                self._optimizers.add(found, is_new=False)
        self._patches.on_undo(unwrap_steps)
        return profile_hook_step

    def time_foreign(self) -> None:
        """Call it when training begins. It takes other optimizers only if torch's has none."""
        if self._timed and not self._optimizers.count:
            (timed, guard), self._timed = self._timed, None
            with guard:
                for kind, name in _foreign_optimizers():
                    self._patches.wrap(kind, name, timed, guard)

    def watch_scalers(self, methods: dict[str, Wrapper], init: Function, guard: Guard) -> Function:
        """Wrap `GradScaler.__init__`, so that the `methods` of each scaler's class are wrapped."""
        patched: set[type] = set()

        def patch(scaler: type) -> None:
            for kind in set(scaler.__mro__) - patched:  # A subclass may override either.
                patched.add(kind)
                for name in methods.keys() & vars(kind):
                    self._patches.wrap(kind, name, methods[name], guard)

        for kind in _subclasses(torch.amp.GradScaler):  # In a notebook, scalers may exist already.
            patch(kind)
        return after(lambda _, scaler, *__, **___: patch(type(scaler)))(init, guard)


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


def _foreign_optimizers() -> Iterator[tuple[type, str]]:
    """Yield the classes that are optimizers by their name but not torch's, with their methods."""
    classes, seen = [object], set()
    while classes:
        for kind in type.__subclasses__(classes.pop()):
            if id(kind) in seen or kind is torch.optim.Optimizer:
                continue
            seen.add(id(kind))
            classes.append(kind)
            if _OPTIMIZER_NAME.search(kind.__name__) and not issubclass(
                kind, torch.optim.Optimizer
            ):
                name = "apply" if "apply_gradients" in vars(kind) else "step"  # Keras has `apply`.
                if isinstance(vars(kind).get(name), FunctionType):
                    yield kind, name


def _parameters(optimizer: Any) -> Iterator[Any]:
    groups = vars(optimizer).get("param_groups") or ()
    return (parameter for group in groups for parameter in group["params"])


def _is_probe(new: list[nn.Module], earlier: list[nn.Module]) -> bool:
    """Tell whether a model is a linear probe: one layer, as wide as an earlier model's features.

    An earlier model that has such a layer itself is a rival, and no encoder.
    """

    def matrices(module: nn.Module) -> list[Any]:
        return [p.shape for p in nn.Module.parameters(module) if p.ndim > 1]

    own = [shape for module in new for shape in matrices(module)]
    if len(own) != 1 or len(own[0]) != 2:
        return False
    classes, width = own[0]
    outputs = ({shape[0] for shape in matrices(module)} for module in earlier)
    return any(width in sizes and classes not in sizes for sizes in outputs)


def _probe_name(module: nn.Module, updated: set[int]) -> str:
    """Name the parameter that is surest to change in each step: the last matrix with a gradient."""
    named = {name: p for name, p in nn.Module.named_parameters(module) if id(p) in updated}
    return max(reversed(named), key=lambda n: (named[n].grad is not None, named[n].ndim > 1))


def _settings(optimizer: Any) -> dict[str, Any]:
    """Return each setting as it was before any scheduler, or a list if the groups differ in it."""
    groups, settings = vars(optimizer).get("param_groups") or [], {}
    for name in vars(optimizer).get("defaults") or ():
        values = [group.get(f"initial_{name}", group.get(name)) for group in groups]
        # A tensor may be on a GPU, and reading it would wait.
        if values and all(isinstance(value, _PLAIN) for value in values):
            is_same = len(set(map(repr, values))) == 1
            settings[name] = values[0] if is_same else values[:_MAX_GROUPS]
    return settings


def _whole_models(called: list[nn.Module], updated: set[int]) -> list[nn.Module]:
    """Return the module that these are parts of, if the script only calls another of its methods.

    It is the smallest that has them all, and all that the optimizer updates.
    """

    def ids(module: nn.Module) -> set[int]:
        return set(map(id, nn.Module.parameters(module)))

    if not called or any(updated <= ids(module) for module in called):
        return called
    wanted = updated.union(*map(ids, called))
    # A module does not know its parent. This search takes some 50 ms, once.
    kinds = set(map(id, _subclasses(nn.Module)))
    modules = [found for found in gc.get_objects() if id(type(found)) in kinds]
    owners = [each for each in modules if vars(each).get("_modules") and wanted <= ids(each)]
    return sorted(owners, key=lambda owner: len(list(owner.modules())))[:1] or called


def _size(module: nn.Module) -> dict[str, Any]:
    parameters = list(nn.Module.parameters(module))
    return {
        "class": type(unwrapped(module)).__name__,
        "parameters": sum(parameter.numel() for parameter in parameters),
        "trainable": sum(parameter.numel() for parameter in parameters if parameter.requires_grad),
    }


def _names(modules: list[nn.Module]) -> str:
    """Name models by their classes and, if the script has them in globals, by those too."""
    variables = {id(value): name for name, value in list(vars(sys.modules["__main__"]).items())}
    names = []
    for module in modules[:_NAMED_MODELS]:
        kind, variable = type(module).__name__, variables.get(id(module))
        names.append(f"{variable} ({kind})" if variable else kind)
    return ", ".join(dict.fromkeys(names)) + ", ..." * (len(modules) > _NAMED_MODELS)
