"""Tells which of other tools' runs are only a second record of a run that is listed anyway.

A script may also write to W&B, TensorBoard, MLflow or a table of its own. Taken for runs, those
would count as further seeds. They bear no id of ours, so their figures and times must tell.
"""

import math
import os
from array import array
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import TYPE_CHECKING

from explog.logging_core.log.values import dotted
from explog.logging_core.names import is_episode, parse, plain_name, with_split

if TYPE_CHECKING:
    from explog.logging_core.analysis.listed import ListedRun

# Two runs may share a score of so few digits by chance.
_TELLING_DIGITS = 5
# TensorBoard's single precision keeps no more.
_KEPT_DIGITS = 7
# A script's second training may open its loggers this long before its first step.
_SETUP_SECONDS = 600


class _Figures:
    def __init__(self, run: "ListedRun") -> None:
        self.run = run

    @cached_property
    def scores(self) -> dict[tuple[str, str], set[float]]:
        """The last and the best values of each name, which may be both logged and printed."""
        scores = defaultdict(set)
        for name in self.run.directions:
            metric = self.run.metrics[name]
            for part, value in (("last", metric["last"]), ("best", metric["best"])):
                if value is not None and math.isfinite(value):
                    single = array("f", [value])[0]
                    for spelling in self._spellings(plain_name(name)):
                        scores[spelling, part].add(_rounded(single, _KEPT_DIGITS))
        return dict(scores)

    def _spellings(self, name: str) -> set[str]:
        """Capture has `test_loss` also where the script calls its test's loss `eval_loss`.

        The Trainer gives that to its trackers as `eval/loss`.
        """
        name = name.replace("/", "_")
        if self.run.source or parse(name).split != "test":
            return {name}
        return {name, with_split(name, "eval"), with_split(name, "val")}

    @cached_property
    def settings(self) -> set[tuple[str, object]]:
        """Tools nest the same settings in different ways, and keep only numbers as they were."""
        return {
            (key.rpartition(".")[2], value if isinstance(value, int | float) else str(value))
            for key, value in dotted(self.run.args).items()
        }

    @cached_property
    def numbers(self) -> dict[str, set[object]]:
        """The settings that are numbers, with first those that mostly tell a sweep's runs apart."""
        numbers = defaultdict(set)
        for name, value in sorted(self.settings, key=lambda each: each[0] not in ("seed", "lr")):
            if not isinstance(value, str):
                numbers[name].add(value)
        return dict(numbers)

    def telling_scores(self) -> set[tuple[str, float]]:
        scores = ((name, value) for (name, _), values in self.scores.items() for value in values)
        return {(name, v) for name, v in scores if v != _rounded(v, _TELLING_DIGITS)}


def without_copies(runs: "list[ListedRun]") -> "list[ListedRun]":
    if not any(run.source for run in runs):
        return runs
    owners = [_Figures(run) for run in runs if not run.source]
    by_score = defaultdict(list)
    for own in owners:
        for score in own.telling_scores():
            by_score[score].append(own)
    jobs = [(start, end, own) for own in owners for start, end in own.run.traces["jobs"]]
    jobs.sort(key=lambda job: job[0])
    starts = [start for start, _, _ in jobs]

    def is_copy(other: _Figures) -> bool:
        alike = {own for score in other.telling_scores() for own in by_score.get(score, ())}
        if any(_scores_agree(own, other, [_KEPT_DIGITS]) for own in alike):
            return True
        moment = other.run.start_time
        begun = jobs[: bisect_right(starts, moment + _SETUP_SECONDS)]
        return any(
            _has_written(own, other, is_during=start <= moment)
            for start, end, own in reversed(begun)
            if moment <= end
        )

    return [run for run in runs if not (run.source and owners and is_copy(_Figures(run)))]


def second_records(runs: "Mapping[int, ListedRun]") -> Iterator[int]:
    """Yield the runs that another tool has recorded too, with a status or with more settings."""
    foreign = {index: run for index, run in runs.items() if run.source}
    if len({run.source for run in foreign.values()}) < 2:
        return
    fullness = {i: (run.status != "incomplete", len(run.args)) for i, run in foreign.items()}
    by_score = defaultdict[object, list[_Figures]](list)
    for index in sorted(foreign, key=fullness.__getitem__, reverse=True):
        other = _Figures(foreign[index])
        scores = [(key, value) for key, values in other.scores.items() for value in values]
        alike = (first for score in scores for first in by_score[score])
        if any(
            first.run.source != other.run.source
            and not _contradict(first, other)
            and _scores_agree(first, other, [_KEPT_DIGITS])
            for first in alike
        ):
            yield index
        else:
            for score in scores:
                by_score[score].append(other)


def _contradict(own: _Figures, other: _Figures) -> bool:
    for name, values in other.numbers.items():
        if not values <= own.numbers.get(name, values):
            return True
    return False


def _has_written(own: _Figures, other: _Figures, is_during: bool) -> bool:
    """Judge a record that is of the run's own time. Less evidence will do for that."""
    if _contradict(own, other):
        return False
    path, traces = os.path.abspath(other.run.path), own.run.traces
    is_own_file = path in traces["tables"] or os.path.dirname(path) in traces["saves"]
    if is_during and (is_own_file or (other.settings and other.settings <= own.settings)):
        return True
    return _scores_agree(own, other, range(2, _KEPT_DIGITS + 1))


def _scores_agree(own: _Figures, other: _Figures, digits: Iterable[int]) -> bool:
    """Tell whether most scores are the same, if one side is rounded to any of these digits.

    Another tool keeps each of a step's episodes, so that they may differ says nothing.
    """
    shared = own.scores.keys() & other.scores.keys()
    same = {
        key
        for key in shared
        if any(
            _rounded(one, count) == two or _rounded(two, count) == one
            for one in own.scores[key]
            for two in other.scores[key]
            for count in digits
        )
    }
    others = [name for name, _ in shared - same if not is_episode(name)]
    return len(same) > max(len(others), 1)


def _rounded(value: float, digits: int) -> float:
    return float(f"{value:.{digits}g}")
