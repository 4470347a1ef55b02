"""Notes what a script declares of its metrics: which way is better, and which one decides."""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from explog.logging_core.console.lines import is_printed_as
from explog.logging_core.names import is_about_weights, is_held_out, plain_name

if TYPE_CHECKING:
    from explog.logging_core.active.training import Training

_KERAS_GOALS = {"less": "min", "greater": "max"}


class Declarations:
    """Each hook gets the result of a call, and then its arguments."""

    def __init__(self, training: Callable[[], "Training | None"]) -> None:
        self._training = training
        self._goals: dict[str, str] = {}
        self._monitor: dict[str, str] = {}
        """The metric by which the script keeps its best weights, with its goal."""
        self._declared: object = ({}, {})
        self._plateau: _Plateau | None = None

    def see(self, values: Mapping[str, Any]) -> None:
        """Take each reported line or call."""
        if self._plateau:
            self._plateau.see(values)

    def found_in_source(self, name: str, direction: int) -> None:
        self._goals.setdefault(name, "max" if direction > 0 else "min")
        self._declare()

    def trainer_evaluated(self, _: Any, handler: Any, args: Any, *rest: Any, **more: Any) -> None:
        if name := args.metric_for_best_model:
            name = "eval_" + name.removeprefix("eval_")
            self._monitor = {name: "max" if args.greater_is_better else "min"}
            self._declare()

    def lightning_fit(self, _: Any, loop: Any) -> None:
        callbacks = *loop.trainer.checkpoint_callbacks, *loop.trainer.early_stopping_callbacks
        # A checkpoint that monitors `step` only keeps the latest files.
        found = [c for c in callbacks if (n := getattr(c, "monitor", "")) and is_about_weights(n)]
        self._take_monitors([(callback.monitor, callback.mode) for callback in found])

    def keras_epoch(self, _: Any, listed: Any, *rest: Any, **more: Any) -> None:
        """A callback has worked out its mode `auto` by now. A checkpoint's comes first."""
        picking = [c for c in listed.callbacks if getattr(c, "save_best_only", False)]
        stopping = [c for c in listed.callbacks if hasattr(c, "restore_best_weights")]
        found = []
        for callback in (*picking, *stopping):
            comparison = getattr(getattr(callback, "monitor_op", None), "__name__", "")
            if goal := _KERAS_GOALS.get(comparison):
                found.append((callback.monitor, goal))
        self._take_monitors(found)

    def wandb_metric(
        self,
        _: Any,
        run: Any,
        name: str,
        step_metric: Any = None,
        step_sync: Any = None,
        hidden: Any = None,
        summary: str | None = None,
        *rest: Any,
        **more: Any,
    ) -> None:
        goals = {"min", "max"} & {word.strip() for word in (summary or "").lower().split(",")}
        if len(goals) == 1:
            self._goals[name] = goals.pop()
            self._declare()

    def made_plateau(self, *rest: Any, **more: Any) -> None:
        self._plateau = _Plateau(self._found_watched)

    def plateau_step(self, _: Any, scheduler: Any, metrics: Any, *rest: Any, **more: Any) -> None:
        from explog.logging_core.log.values import plain_number

        # The scheduler has just read a tensor, so reading it again waits for no device.
        # A whole number is an epoch, given by mistake.
        if self._plateau and isinstance(value := plain_number(metrics), float):
            self._plateau.step(value, scheduler.mode)

    def _take_monitors(self, found: list[tuple[str, str]]) -> None:
        """Take metrics with their goals, of which the first decides."""
        self._goals |= dict(reversed(found))
        self._monitor = dict(found[:1])
        self._declare()

    def _found_watched(self, name: str, goal: str, instead_of: str) -> None:
        self._goals.pop(instead_of, None)
        self._goals |= {name: goal} if name else {}
        self._declare()

    def _declare(self) -> None:
        goals = self._goals | self._monitor
        if (goals, self._monitor) != self._declared and (training := self._training()):
            self._declared = goals, self._monitor
            training.run.add_facts(goals=goals, monitor=next(iter(self._monitor), ""))


class _Plateau:
    """Finds the metric that a `ReduceLROnPlateau` watches, of which it is given only the values.

    The script reports that metric either last before the scheduler's step, or first after it.
    """

    def __init__(self, found: Callable[[str, str, str], None]) -> None:
        self._found = found
        self._since_step: dict[str, Any] = {}
        self._value, self._goal, self._name = math.nan, "", ""
        self._matches: Counter[str] = Counter()
        self._chances: Counter[str] = Counter()
        """Before how many of the scheduler's steps each name was reported."""

    def see(self, values: Mapping[str, Any]) -> None:
        if not self._since_step.keys() >= values.keys():
            self._match({k: value for k, value in values.items() if k not in self._since_step})
        self._since_step.update(values)

    def step(self, value: float, goal: str) -> None:
        self._value, self._goal = value, goal
        self._chances.update(set(map(plain_name, self._since_step)))
        self._match(self._since_step)
        self._since_step = {}

    def _match(self, values: Mapping[str, Any]) -> None:
        matches = self._matches
        matches.update(
            plain_name(k) for k, value in values.items() if is_printed_as(value, self._value)
        )
        # `best_loss` agrees with `loss` for as long as that improves.
        usual = (name for name in matches if 2 * matches[name] >= self._chances[name])
        name = min(usual, key=lambda n: (-matches[n], not is_held_out(n), len(n)), default="")
        if name != self._name:
            self._found(name, self._goal, self._name)
            self._name = name
