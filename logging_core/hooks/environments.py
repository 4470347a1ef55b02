"""Counts the steps that an agent takes in Gymnasium's environments, or in Stable-Baselines3."""

import weakref
from collections.abc import Callable
from typing import Any

from explog.logging_core.patching import Around, Depth

_ALGORITHM = 0


class Environments:
    def __init__(self) -> None:
        self.in_use = False
        self._steps: dict[int, int] = {}
        """Those since the last update, by the environment's id."""
        self._in_vector = Depth()
        self._algorithm: Callable[[], Any] = lambda: None
        self._timesteps = 0
        """The algorithm's own count, when it was last read."""

    def stepped(self, _: Any, environment: Any, /, *__: Any, **___: Any) -> None:
        if not self._in_vector.depth and self._algorithm() is None:
            self._add(id(environment), vars(environment).get("num_envs", 1))

    def step_vector(self, vector: Any, /, *_: Any, **__: Any) -> Around:
        yield from self._in_vector.count()
        self.stepped(None, vector)

    def set_up_learning(self, algorithm: Any, /, *_: Any, **__: Any) -> Around:
        """Go by the algorithm's count, which leaves out evaluation. This call may reset it."""
        self._read_algorithm()
        yield
        self._steps = {key: steps for key, steps in self._steps.items() if key == _ALGORITHM}
        self._algorithm, self._timesteps = weakref.ref(algorithm), algorithm.num_timesteps
        self.in_use = True

    def take(self) -> tuple[tuple[int, int], ...]:
        self._read_algorithm()
        steps, self._steps = self._steps, {}
        return tuple(steps.items())

    def _read_algorithm(self) -> None:
        if (algorithm := self._algorithm()) and algorithm.num_timesteps > self._timesteps:
            self._add(_ALGORITHM, int(algorithm.num_timesteps - self._timesteps))
            self._timesteps = algorithm.num_timesteps

    def _add(self, key: int, steps: int) -> None:
        self.in_use, self._steps[key] = True, self._steps.get(key, 0) + steps
