"""Turns what the script reported during a step into the step's values."""

from collections import Counter
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice, pairwise
from typing import Any

from explog.logging_core.console.lines import Metrics
from explog.logging_core.log.events import MAX_SCORES
from explog.logging_core.names import (
    direction,
    in_split,
    is_about_weights,
    is_episode,
    is_evaluated_episode,
    is_held_out,
    is_loss,
    is_result,
    may_be_score,
    parse,
    with_split,
)
from explog.logging_core.steps.data_sets import Clues, DataSets
from explog.logging_core.steps.picking import Picking
from explog.logging_core.steps.score_kinds import Kinds, Reported, kinds_of_new, parts

Report = tuple[Mapping[str, Any], str, bool]
"""The values of a line or a call, the phase it came in, and whether the step had evaluated by then.

The values may have the attributes of `reported.columns.Values`.
"""

# More kinds of line than a training loop prints.
_MAX_SHAPES = 1000


@dataclass(slots=True)
class Reports:
    """What the reports of one run have shown so far."""

    training_shapes: set[str] = field(default_factory=set)
    """The shapes of the lines that were printed in a step before any evaluation."""
    training_columns: set[str] = field(default_factory=set)
    columns: set[str] = field(default_factory=set)
    """Those of all steps that have ended."""
    after_eval: list[str] = field(default_factory=list)
    """The scores that name no split, and have only ever been reported after an evaluation."""
    kinds: Kinds = field(default_factory=dict)
    """It is replaced and never changed, as `after_eval` is."""
    _episodes: set[str] = field(default_factory=set)
    """The columns of an agent's single returns."""
    data_sets: DataSets = field(default_factory=DataSets)
    picking: Picking = field(default_factory=Picking)
    scores: dict[int, dict[str, Any]] = field(default_factory=dict)
    """The scores of earlier weights, by their step, for the caller to take."""
    curves: dict[str, list[tuple[int | None, Any]]] = field(default_factory=dict)
    """What was logged after the loop, with the script's own numbers, for the caller to take."""

    def of_next_fold(self) -> "Reports":
        return Reports(data_sets=DataSets(earlier_ending=self.data_sets.ending))

    def merge(
        self, reports: Sequence[Report], is_last: bool = False, is_saved: bool = False
    ) -> dict[str, Any]:
        """Return the last value of each column, but for those that belong to earlier steps."""
        values: dict[str, Any] = {}
        shapes: Counter[object] | None = None
        rarest: dict[int | None, dict[str, int]] = {}
        compared = []
        if has_evaluated := bool(reports) and reports[-1][2]:
            compared = [each for report in reports for each in getattr(report[0], "compared", ())]
            reports = [report for report in reports if not getattr(report[0], "compared", ())]
        clues = self.data_sets.keep_apart(reports, self.columns, self.after_eval)
        if len(reports) > 1 and has_evaluated:
            clues = self.data_sets.keep_variants_apart(reports, clues)
        if has_evaluated:
            self.data_sets.keep_closing_apart(reports, self.kinds, is_last)
        if is_last:
            self.data_sets.keep_overall_apart(reports, self.columns, clues)
            # What `train` returns at the very end is mostly its best validation score.
            new = clues.keys() - self.columns
            clues = {**clues, **{name: clues[name]._replace(is_fit=False) for name in new}}
        curves = self._find_curves(reports) if is_last else {}
        kept = []
        for report, _, evaluated in reports:
            line, step = _line_of(report), getattr(report, "weights_step", None)
            if line and evaluated:
                shapes = shapes or Counter(map(_statement, (each[0] for each in reports)))
                times = shapes[_statement(report)]
                if line.names_split:
                    report = self._in_split_of_line(report)
                else:
                    report = self._apart_from_training(report, line, times, clues)
                report = _without_parts(report, times, rarest.setdefault(step, {}))
            elif line and len(self.training_shapes) < _MAX_SHAPES:
                self.training_shapes.add(line.shape)
                self.training_columns.update(report)
            # A score that first comes after the loop, and beside no loss, is an evaluation's.
            evaluated = evaluated or (is_last and not (curves or any(map(is_loss, report))))
            if evaluated or clues or self.after_eval:
                self._note_scores(report, evaluated, line, values, clues)
            if curves:
                report = {name: value for name, value in report.items() if name not in curves}
            kept.append(report)
            if step is not None:
                scores, report = split_scores(report)
                self.scores.setdefault(step, {}).update(scores)
            values.update(report)
        self.curves.update(curves)
        if is_last or not self.columns.issuperset(values):
            lines = (_line_of(report[0]) for report in reports)
            self._note_kinds(list(zip(kept, lines, strict=True)), is_last, clues)
            self.columns.update(values)
            self._episodes.update(filter(is_episode, values))
        if self._episodes and len(reports) > 1:
            values |= _means_of_episodes(kept, reports, self._episodes)
        if compared:
            self.kinds = self.picking.follow_compared(compared, values, self.kinds, clues)
        # Most scripts save at the end in any case.
        if self.picking.follows_saves(is_saved) and not (is_last and is_saved):
            self.kinds = self.picking.follow_saves(values, is_saved, self.kinds)
        return values

    def _note_kinds(self, reported: Reported, is_last: bool, clues: Clues) -> None:
        new = kinds_of_new(reported, self.columns, self.after_eval, clues, is_last)
        new |= self.picking.follow_records(new, self.kinds, clues)
        new |= dict.fromkeys(parts(new, clues), "batches")
        if new and len(self.kinds) < MAX_SCORES:
            self.kinds = dict(islice((self.kinds | new).items(), MAX_SCORES))

    def _note_scores(
        self,
        report: Mapping[str, Any],
        evaluated: bool,
        line: Metrics | None,
        earlier: Mapping[str, Any],
        clues: Clues,
    ) -> None:
        """The list is replaced and never changed, since the log compares it with the last one.

        Where a line names splits, a score goes with the one before it, as the `accuracy` of
        `train_loss valid_loss accuracy` does. Those before the first go with the line's losses.
        """
        is_ordered = bool(evaluated and line and line.names_split and not line.is_bar)
        is_after_eval = evaluated and not (line and line.names_split)
        if is_ordered and (losses := list(filter(is_loss, report))):
            is_after_eval = all(map(is_held_out, losses))
        for name in report:
            clue = clues.get(name)
            if is_ordered and parse(name).split:
                is_after_eval = is_held_out(name)
            if not (clue and is_held_out(clue.split)) and (
                not is_after_eval or (clue and clue.is_fit)
            ):
                if name in self.after_eval:
                    self.after_eval = [each for each in self.after_eval if each != name]
            elif name not in self.columns and name not in earlier and may_be_score(name):
                self.after_eval = [*self.after_eval, name][:MAX_SCORES]

    def _apart_from_training(
        self, report: Mapping[str, Any], line: Metrics, times: int, clues: Clues
    ) -> Mapping[str, Any]:
        """Keep a line that follows an evaluation out of the training's columns."""
        if times == 1 and line.shape in self.training_shapes:  # The loop prints after it evaluates.
            return report
        # A line of its own may be the evaluation's result or the epoch's training average.
        split = "eval" if times > 1 else "after_eval"
        values = {}
        for column, value in report.items():
            if column in self.training_columns:
                mean = line.means.get(column.partition("/")[2], value)
                is_fit = times == 1 and column in clues and clues[column].is_fit
                column, value = _in_split(column, "train" if is_fit else split), mean
            values[column] = value
        return values

    def _in_split_of_line(self, report: Mapping[str, Any]) -> Mapping[str, Any]:
        """The `acc` of `acc 0.9, test loss 0.3` is no point on the training's curve of `acc`."""
        bare = [name for name in report if name in self.training_columns and not parse(name).split]
        bare = [name for name in bare if direction(name) and not is_loss(name)]
        others = [parse(name) for name in report if direction(name) and name not in bare]
        splits = {other.split_word if other.quantity == "loss" else "" for other in others}
        if not bare or len(splits) != 1 or not is_held_out(split := splits.pop()):
            return report
        return {_in_split(name, split) if name in bare else name: report[name] for name in report}

    def _find_curves(self, reports: Sequence[Report]) -> dict[str, list[tuple[int | None, Any]]]:
        """Return the names that a logger is first given after the loop, and then several times."""
        found: dict[str, list[tuple[int | None, Any]]] = {}
        for report, phase, _ in reports:
            if phase != "eval" and not _line_of(report):
                for name in report.keys() - self.columns:
                    point = getattr(report, "number", None), report[name]
                    found.setdefault(name, []).append(point)
        return {name: points for name, points in found.items() if _is_curve(name, points)}


def split_scores(values: Mapping[Any, Any]) -> tuple[dict[Any, Any], dict[Any, Any]]:
    """Return the values that say something of the weights, and those about the run's progress."""
    scores = {name: value for name, value in values.items() if is_about_weights(str(name))}
    return scores, {name: value for name, value in values.items() if name not in scores}


def steps_of_curve(
    numbers: Sequence[int | None], steps: int, samples: int
) -> tuple[list[int], bool]:
    """Return the steps that a curve's numbers stand for in a run, and whether that is certain.

    They may count steps, epochs or samples. Any other axis is stretched over the whole run.
    """
    given = [n for n in numbers if n is not None] or list(range(len(numbers)))
    stride = max(after - before for before, after in pairwise(given))
    counts = [number + (given[0] == 0 and given[-1] != steps) for number in given]
    if steps - stride < counts[-1] <= steps:
        return counts, True
    if counts == list(range(1, len(counts) + 1)):
        return [count * steps // len(counts) for count in counts], steps % len(counts) == 0
    is_samples = samples - stride <= given[-1] <= samples
    end = samples if is_samples else given[-1]
    return [round(number * steps / end) for number in given], is_samples


def _without_parts(report: Mapping[str, Any], times: int, rarest: dict[str, int]) -> dict[str, Any]:
    """A line for each class or horizon does not replace the score of the whole, printed above it.

    `rarest` has the fewest `times` that a statement has printed each score of these weights.
    """
    for name in filter(is_result, report):
        rarest[name] = min(times, rarest.get(name, times))
    return {name: value for name, value in report.items() if rarest.get(name, times) == times}


def _means_of_episodes(
    kept: Sequence[Mapping[str, Any]], reports: Sequence[Report], columns: Container[str]
) -> dict[str, float]:
    """Return the mean of the episodes that one statement has reported for a step's weights."""
    returns: dict[str, tuple[str, list[float]]] = {}
    for values, (report, _, _) in zip(kept, reports, strict=True):
        statement = line.shape if (line := _line_of(report)) else ""
        if (line and line.is_bar) or getattr(report, "weights_step", None) is not None:
            continue  # A bar may show the sum so far.
        for name in values:
            if name in columns:
                if name not in returns or returns[name][0] != statement:
                    returns[name] = statement, []
                returns[name][1].append(values[name])
    return {
        name: sum(each) / len(each)
        for name, (_, each) in returns.items()
        if all(isinstance(value, int | float) for value in each)
    }


def _is_curve(name: str, points: Sequence[tuple[int | None, Any]]) -> bool:
    """Tell whether there are several points, with numbers that rise or with none at all.

    An evaluation's episodes are numbered too, but all are the last weights'.
    """
    numbers = [number for number, _ in points if number is not None]
    if is_evaluated_episode(name) and max(numbers, default=0) <= len(points):
        return False
    rise = all(0 <= before < after for before, after in pairwise(numbers))
    return len(points) > 1 and rise and len(numbers) in (0, len(points))


def _in_split(column: str, split: str) -> str:
    source, _, name = column.partition("/")
    is_fit = split == "train" and direction(name) and not parse(name).split
    return f"{source}/{with_split(name, split) if is_fit else in_split(name, split)}"


def _statement(report: Mapping[str, Any]) -> object:
    """The training and the validation may end on lines of one shape."""
    line = _line_of(report)
    return line and (line.shape, any(map(is_held_out, report)))


def _line_of(report: Mapping[str, Any]) -> Metrics | None:
    return getattr(report, "line", None)
