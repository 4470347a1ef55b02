"""Which metric judges a run, which way is better, and what the other scores were at its best.

The user's choice comes first, then what the script has declared, and then what the names say.
"""

import math
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import accumulate
from typing import Any, NamedTuple

from explog.logging_core import names
from explog.logging_core.console.lines import is_printed_as
from explog.logging_core.log.events import Facts
from explog.logging_core.log.format import phase_column
from explog.logging_core.log.values import dotted
from explog.logging_core.ranking import most_telling

WAYS = {"min": names.LOWER, "max": names.HIGHER}
# An agent is usually judged by its mean over 100 episodes. A short run has a tenth of its own.
_MOST_EPISODES, _STRETCHES = 100, 10
# The settings by which a script is told which metric picks its checkpoint.
_CHOOSES_METRIC = re.compile(
    r"(?i)(?:.*\.)?metric(?:_name)?|(?:.*[._])?(?:monitor|save_best|metric_(?:for_)?best(?:_model)?"
    r"|(?:monitor|best|main|primary|key|selection|checkpoint|stop|stopping|eval|valid|val)_metric)"
)

Curve = tuple[Sequence[int], Sequence[float]]
"""A metric's finite values, and before them their steps."""
AtSteps = dict[str, tuple[int, float]]
"""For each metric, a step and its value there."""


class Choice(NamedTuple):
    """The column by which a user ranks runs, and which way is better."""

    column: str
    direction: int


@dataclass(frozen=True)
class Judge:
    facts: Facts
    choice: Choice | None = None
    args: Mapping[str, Any] = field(default_factory=dict)
    curve: Callable[[str], Curve] = lambda column: ((), ())
    _decided: dict[tuple[str, ...], str | None] = field(default_factory=dict, init=False)
    """By the candidates. Deciding reads their curves, which may be long."""

    def direction(self, column: str) -> int:
        """Return 1 if higher values are better, -1 if lower ones are, or 0 if nothing tells."""
        if self.choice and column == self.choice.column:
            return self.choice.direction
        return self._declared(column) or names.direction(column) or self._of_other_data(column)

    def is_result(self, column: str) -> bool:
        """Tell whether a metric says how good the model is, beyond its fit to the training data."""
        if not self.direction(column):
            return False
        if names.is_result(column) or names.is_held_out(column) or self._is_monitored(column):
            return True
        if self._declared(column) or (self.choice and column == self.choice.column):
            return names.parse(column).split != "train" and not names.is_loss(column)
        return column in (self.facts.get("after_eval") or ())

    def deciding(self, columns: Iterable[str]) -> str | None:
        """Return the metric that judges the run, unless it has only its training fit."""
        columns = list(columns)
        results = list(filter(self.is_result, columns)) or list(filter(names.is_reward, columns))
        if (key := tuple(results)) not in self._decided:
            self._decided[key] = self._first_of(results)
        return self._decided[key]

    def _first_of(self, results: Sequence[str]) -> str | None:
        if self.choice and self.choice.column in results and self.has_own_best(self.choice.column):
            return self.choice.column
        monitored = list(filter(self._is_monitored, results)) or self._configured(results)
        kinds = self.facts.get("scores") or {}
        declared = [n for n in results if self._declared(n) and kinds.get(n) != "guessed"]
        first = most_telling(monitored or results, declared, kinds)
        judge = replace(self, curve=cache(self.curve))
        if monitored or not (first and judge._gives_way(first, results)):
            return first
        left = [name for name in results if not judge._gives_way(name, results)]
        return most_telling(left, declared, kinds) or first

    def _gives_way(self, name: str, others: Sequence[str]) -> bool:
        """Tell whether a score's values show that it does not judge the model as its name says.

        An empty validation set gives NaN throughout, and the unprocessed input always scores the
        same. What is printed as an evaluation's may be logged as the test's.
        """
        own, values = names.parse(name), self.curve(name)[1]
        alike = (other for other in others if names.parse(other).quantity == own.quantity)
        if len(values) > 1 and own.qualifiers and min(values) == max(values):
            rivals = (other for other in alike if names.parse(other).split == own.split)
            is_picked = (self.facts.get("scores") or {}).get(name) == "saves"
            return not is_picked and any(len(set(self.curve(n)[1])) > 1 for n in rivals)
        if name.startswith("printed/eval_") and len(set(values)) > 1:
            tests = (n for n in alike if n.startswith("logged/") and not self.has_own_best(n))
            return any(_is_same(values, self.curve(other)[1]) for other in tests)
        return not values

    def picks(self, result: str | None) -> list[str]:
        """Return the scores by which the script may pick its weights, if more than a name tells."""
        if result and (self._is_monitored(result) or self._configured([result])):
            return [result]
        saves = [name for name, kind in (self.facts.get("scores") or {}).items() if kind == "saves"]
        return saves if result in saves else []

    def is_one_episode(self, column: str) -> bool:
        """Tell whether a metric is a return that luck alone may make its best."""
        return self.is_training_reward(column) and names.is_episode(column)

    def is_training_reward(self, column: str) -> bool:
        """Tell whether a metric is a return of the training's episodes, or a mean of several."""
        is_evaluated = names.is_held_out(column) or column in (self.facts.get("after_eval") or ())
        return names.is_reward(column) and not is_evaluated

    def best_of(self, column: str, values: Sequence[float]) -> tuple[int, float]:
        """Return the place and value of the best. Episodes count by their mean, at its last one.

        A script's own running mean begins with a single episode, so its first values do not count.
        """
        pick = max if self.direction(column) > 0 else min
        count = episodes_in_mean(len(values)) if self.is_training_reward(column) else 1
        if count == 1 or not self.is_one_episode(column):
            return values.index(best := pick(values[count - 1 :]), count - 1), best
        sums = [0, *accumulate(values)]
        end = pick(range(count, len(sums)), key=lambda end: sums[end] - sums[end - count])
        return end - 1, sum(values[end - count : end]) / count

    def has_own_best(self, column: str) -> bool:
        """A test score has none: its best value is that of weights which nobody could pick."""
        return names.parse(column).split != "test" or self._is_monitored(column)

    def at_best(self, best_steps: Mapping[str, int | None]) -> AtSteps:
        """Return the step and value of each other held-out metric, nearest the run's best step.

        A run that only test scores judge has no best step, and its last one counts. The result
        itself is among them if its curve lacks its best.
        """
        deciding = self.deciding(best_steps)
        best = best_steps[deciding] if deciding and self.has_own_best(deciding) else None
        found = {}
        if deciding and best is not None and (record := self.record(deciding, best_steps)):
            best, found[deciding] = record[0], record
        for column in filter(names.is_held_out, best_steps):
            if column != deciding or best is None:
                points = list(zip(*self.curve(column), strict=True))[::-1]
                if points:
                    found[column] = min(
                        points, key=lambda p: 0 if best is None else abs(p[0] - best)
                    )
        return found

    def other_bests(self, at_best: AtSteps, result: str | None) -> AtSteps:
        """Return those of `at_best` that count as a metric's best, in place of its curve's."""
        return {
            name: point
            for name, point in at_best.items()
            if self.direction(name) and (name == result or not self.has_own_best(name))
        }

    def record(self, column: str, columns: Collection[str]) -> tuple[int, float] | None:
        """Return the best that the script reports of a score, if it is of an unreported evaluation.

        The step is that of the first report of it.
        """
        words, split = names.words_but_split(column), names.parse(column).split
        held_out = filter(names.is_held_out, columns)
        splits = {names.parse(n).split for n in held_out if names.words_but_split(n) == words}
        for name in columns:
            own = names.parse(name).split
            is_of_it = own == split or (not own and splits == {split})
            if is_of_it and name != column and names.words_but_split(name) == words | {"best"}:
                (steps, records), values = self.curve(name), self.curve(column)[1]
                evaluations = sum(map(bool, self.curve(phase_column("eval"))[1]))
                if records and evaluations > len(values) > 0:
                    best, record = self.best_of(column, values)[1], records[-1]
                    is_beyond = (record - best) * self.direction(column) > 0
                    # One of them may be a percentage.
                    if is_beyond and abs(best) / 10 < abs(record) < abs(best) * 10:
                        return steps[records.index(record)], record
        return None

    def notes(self) -> Iterator[str]:
        """Say where the script goes against a name, which is mostly a default left in place."""
        for name, goal in self.facts.get("goals", {}).items():
            if names.direction(name) * WAYS.get(goal, 0) < 0:
                way, other = ("higher", "min") if goal == "max" else ("lower", "max")
                yield (
                    f"The script takes a {way} {name} for better, though its name says otherwise. "
                    f"`explog ls --sort {name}:{other}` goes by the name."
                )

    def _declared(self, column: str) -> int:
        goals = self.facts.get("goals", {})
        # The way of `best_gap` is that of `gap`, too.
        own = (n for n in goals if _means(n, column) or _means(n.removeprefix("best_"), column))
        name = max(own, key=len, default="")
        return WAYS.get(goals.get(name, ""), 0)

    def _of_other_data(self, column: str) -> int:
        """The way of `val_gap` is that of `test_gap`, too."""
        goals = self.facts.get("goals", {}) if names.is_held_out(column) else {}
        twins = (n for n in goals if names.words_but_split(n) == names.words_but_split(column))
        return WAYS.get(goals.get(next(twins, ""), ""), 0)

    def _configured(self, results: Sequence[str]) -> list[str]:
        """Return the results that a setting names, as `monitor: min val_loss` does."""
        for key, value in dotted(self.args).items() if results else ():
            is_chooser = isinstance(value, str) and _CHOOSES_METRIC.fullmatch(key)
            if is_chooser and (named := [name for name in results if _names_it(value, name)]):
                return named
        return []

    def _is_monitored(self, column: str) -> bool:
        return bool(monitor := self.facts.get("monitor")) and _means(monitor or "", column)


def episodes_in_mean(episodes: int) -> int:
    return min(math.ceil(episodes / _STRETCHES), _MOST_EPISODES)


def _is_same(printed: Sequence[float], logged: Sequence[float]) -> bool:
    """Over a whole curve, one decimal is enough to tell."""
    pairs = zip(printed, logged, strict=False)
    agree = (is_printed_as(shown, value) or shown == round(value, 1) for shown, value in pairs)
    return len(printed) == len(logged) and all(agree)


def _names_it(setting: str, column: str) -> bool:
    """A setting may leave out the split, and add the better way."""
    given, own = names.parse(setting), names.parse(names.plain_name(column))
    is_same = names.words_but_split(setting) - {*WAYS} == names.words_but_split(column)
    return is_same and (given.split == own.split or (not given.split and own.split != "test"))


def _means(declared: str, column: str) -> bool:
    """W&B's names may end in `*`, and Lightning adds `_epoch` to one that it logs at each step."""
    declared, name = declared.lower(), names.plain_name(column).lower()
    if declared.endswith("*"):
        return name.startswith(declared[:-1])
    return name in (declared, f"{declared}_epoch")
