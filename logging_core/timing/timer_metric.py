"""The successor of torchbearer's `TimerMetric`."""

import sys
from collections.abc import Iterable, MutableMapping
from functools import partial
from typing import Any

from explog.logging_core.timing import spans

State = MutableMapping[Any, Any] | None

_WATCHES = ("batch", "epoch", "train", "validation", "total")
_MISSPELT = {"on_forward_validation": "on_forward_validaiton"}
"""Keys as the original spells them, which code written for it looks up."""


class TimerMetric:
    """A lap timer: each hook gives the seconds since the hook before it.

    Call the hooks from any loop, or give it to a torchbearer `Trial` as a callback or a metric.
    An open log gets each lap as `timer/NAME`.

    Args:
        time_keys: The timings that `process` gives.
        cuda: Time the GPU's work. A lap then appears once the GPU has finished it.
    """

    name = "timer"

    def __init__(self, time_keys: Iterable[str] = (), *, cuda: bool = False) -> None:
        self.time_keys = (time_keys,) if isinstance(time_keys, str) else tuple(time_keys)
        self.time_dict: dict[str, float] = {}
        self._totals: dict[str, float] = {}
        self._cuda = cuda
        self._clocks = spans.ClockChoice()
        self._watches: dict[str, spans.Span] = {}
        self._restart(*_WATCHES)

    def get_timings(self) -> dict[str, float]:
        """Return the latest lap under each name."""
        spans.poll()
        return self.time_dict

    def get_totals(self) -> dict[str, float]:
        """Return the sum of all laps under each name."""
        spans.poll()
        return dict(self._totals)

    def process(self, *args: object) -> dict[str, float]:
        timings = self.get_timings()
        return {key: timings[key] for key in self.time_keys if key in timings}

    def reset(self, state: State = None) -> None:
        """Join the state's callbacks, unless it is among them. A `Trial` calls this on metrics."""
        callbacks = (state or {}).get(_state_key("CALLBACK_LIST"))
        if callbacks is not None and self not in callbacks:
            callbacks.append(self if isinstance(callbacks, list) else [self])
            self.on_start(state)  # The trial has begun, and will not call it.
        self._show(state)

    def on_start(self, state: State = None) -> None:
        self._restart(*_WATCHES)

    def on_start_epoch(self, state: State = None) -> None:
        self._lap("on_start_epoch", state, "epoch")

    def on_start_training(self, state: State = None) -> None:
        self._lap("on_start_training", state, "train")
        self._restart("batch")

    def on_sample(self, state: State = None) -> None:
        self._lap("on_sample", state)

    def on_forward(self, state: State = None) -> None:
        self._lap("on_forward", state)

    def on_criterion(self, state: State = None) -> None:
        self._lap("on_criterion", state)

    def on_backward(self, state: State = None) -> None:
        self._lap("on_backward", state)

    def on_step_training(self, state: State = None) -> None:
        self._lap("on_step_training", state)

    def on_end_training(self, state: State = None) -> None:
        self._lap("train_time", state, "train")
        self._restart("batch", "validation")

    def on_start_validation(self, state: State = None) -> None:
        self._lap("on_start_validation", state)

    def on_sample_validation(self, state: State = None) -> None:
        self._lap("on_sample_validation", state)

    def on_forward_validation(self, state: State = None) -> None:
        self._lap("on_forward_validation", state)

    def on_criterion_validation(self, state: State = None) -> None:
        self._lap("on_criterion_validation", state)

    def on_step_validation(self, state: State = None) -> None:
        self._lap("on_step_validation", state)

    def on_end_validation(self, state: State = None) -> None:
        self._lap("validation_time", state, "validation")

    def on_end_epoch(self, state: State = None) -> None:
        self._restart("batch", "train")

    def on_end(self, state: State = None) -> None:
        self._lap("total_time", state, "total")
        if self._cuda:
            spans.finish()

    def _ignore(self, *args: object, **kwargs: object) -> None:
        """Stand for the methods that torchbearer calls, and that a timer has no use for."""

    on_init = on_checkpoint = process_final = train = eval = _ignore

    def state_dict(self) -> dict[str, Any]:
        return {"totals": self.get_totals()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> "TimerMetric":
        self._totals = dict(state_dict.get("totals", {}))
        return self

    def _lap(self, name: str, state: State, watch: str = "batch") -> None:
        lap = self._watches[watch]
        self._watches[watch] = self._new_span()  # First, so that no time falls between two laps.
        lap.stop(name, partial(self._keep, name))
        self._show(state)

    def _restart(self, *watches: str) -> None:
        for watch in watches:
            if watch in self._watches:
                self._watches[watch].discard()
            self._watches[watch] = self._new_span()

    def _new_span(self) -> spans.Span:
        return spans.Span(*self._clocks.get(self._cuda))

    def _keep(self, name: str, seconds: float) -> None:
        self.time_dict[name] = self.time_dict[_MISSPELT.get(name, name)] = seconds
        self._totals[name] = self._totals.get(name, 0.0) + seconds

    def _show(self, state: State) -> None:
        if isinstance(state, MutableMapping):
            state[_state_key("TIMINGS")] = self.time_dict


def _state_key(name: str) -> Any:
    """Return torchbearer's key if it is in use, since its `State` warns about plain strings."""
    return getattr(sys.modules.get("torchbearer"), name, name.lower())
