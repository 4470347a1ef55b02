"""Keeps apart the values that a script reports under one name for different data.

A name stays as the script gave it for as long as it is about one data set.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from explog.logging_core import names
from explog.logging_core.console.wording import COUNTER

if TYPE_CHECKING:
    from explog.logging_core.console.clues import Clue

Clues = Mapping[str, "Clue"]

_MAX_LABEL_WORDS = 3
_MAX_OTHER_WORDS = 2
_MAX_CURVES = 1000
# Lines that differ in these give one score twice, the later time for the whole.
_NO_VARIANT = (
    rf"{COUNTER}|{names.SPLIT}|final|total|overall|average|avg|mean|global|end|done|finish|result"
)
_VALIDATION = ("val", "eval")


@dataclass(slots=True)
class DataSets:
    _columns: dict[tuple[str, "Clue"], str] = field(default_factory=dict)
    """Where the values go that are reported under a name, by what the source says of them."""
    _holders: dict[tuple[str, object], str] = field(default_factory=dict)
    """The split of the values that a name is kept for."""
    _has_validation: bool = False
    _variants: dict[tuple[str, str], str] = field(default_factory=dict)
    """The column for a name in a shape of line, where another line has the name itself."""
    _curves: set[tuple[str, str, object]] = field(default_factory=set)
    """The columns of evaluations inside the loop, each with a line's shape and its statement."""
    ending: Counter[str] = field(default_factory=Counter)
    """The shapes of the lines of the last step."""
    earlier_ending: Counter[str] | None = None
    """Those of the fold before, if there was one."""

    def keep_apart(
        self, reports: Iterable[tuple[Any, ...]], known: Container[str], scores: Container[str]
    ) -> Clues:
        """Rename one step's values in place, and return what the source says of each column.

        Earlier steps have the `known` columns, of which these `scores` only follow evaluations.
        """
        told = []
        for values, _, evaluated in reports:
            if hasattr(values, "said") and (said := values.said()):
                pairs = [(column, said.get(column.partition("/")[2])) for column in values]
                # A validation loss needs a model's call, whatever its variable is called.
                told.append((values, pairs if evaluated else list(map(_unless_loss, pairs))))
        if not told:
            return {}
        found = [(column, clue) for _, pairs in told for column, clue in pairs if clue]
        self._add([pair for pair in found if pair not in self._columns], known, scores)
        for values, pairs in told:
            renamed = {c: self._columns[c, clue] if clue else c for c, clue in pairs}
            if list(renamed) != list(renamed.values()):
                means, numbers = values.line.means if values.line else {}, dict(values)
                values.clear()
                for old, new in renamed.items():
                    mean = means.get(names.plain_name(old)) if old != new else None
                    values[new] = numbers[old] if mean is None else mean
        return {self._columns[pair]: pair[1] for pair in found}

    def keep_baselines_apart(self, reports: Iterable[Any]) -> None:
        """Rename in place the scores from before the training, which may yet use their names."""
        own = [v for v in reports if any(names.is_held_out(c.split) for c in v.said().values())]
        self.keep_apart([(values, "eval", True) for values in own], set().union(*own), ())

    def keep_variants_apart(self, reports: Sequence[tuple[Any, ...]], clues: Clues) -> Clues:
        """Rename in place the scores that would replace those of a line with nearly their words.

        After `Test, old nodes: ap 0.8`, the line `Test, new nodes: ap 0.7` gives `new_test_ap`.
        """
        givers: dict[tuple[str, int | None], list[Any]] = defaultdict(list)
        for values, _, evaluated in reports:
            for column in values if evaluated and getattr(values, "line", None) else ():
                givers[column, values.weights_step].append(values)
        for (column, _), (first, *others) in givers.items():
            if len(others) != 1 or not names.direction(column):  # More are batches or classes.
                continue
            key = column, (second := others[0]).line.shape
            if first[column] != second[column] and (words := _own_words(key[1], first.line.shape)):
                self._variants[key] = _with_words(column, words)
            if name := self._variants.get(key):
                second[name] = second.pop(column)
                pairs = ((column, first.said()), (name, second.said()))
                plain = names.plain_name(column)
                clues = {**clues, **{own: said[plain] for own, said in pairs if plain in said}}
        return clues

    def keep_closing_apart(
        self, reports: Sequence[tuple[Any, ...]], scores: Container[str], is_last: bool
    ) -> None:
        """Rename in place the scores after the loop that would replace the last point of a curve.

        They may be an ensemble's, or the best epoch's. Only a last test counts for more.
        """
        points = {}
        for values, _, evaluated in reports:
            if not (evaluated and getattr(values, "line", None) and values.weights_step is None):
                continue
            for column in list(filter(names.direction, values)):
                clue = values.said().get(names.plain_name(column))
                key = column, values.line.shape, clue and clue.statement
                if not is_last:
                    self._curves |= {key} if len(self._curves) < _MAX_CURVES else set()
                elif key in self._curves:
                    points[column] = values[column]
                elif column in scores and points.get(column, values[column]) != values[column]:
                    if clue and clue.is_record:
                        values[_with_words(column, ["best"])] = values.pop(column)
                    elif names.parse(column).split != "test":
                        values[_with_words(column, ["final"])] = values.pop(column)

    def keep_overall_apart(
        self, reports: Sequence[tuple[Any, ...]], known: Container[str], clues: Clues
    ) -> None:
        """Rename in place the scores that follow a last fold's own, and so sum up all the folds."""
        lines = [values for values, _, _ in reports if getattr(values, "line", None)]
        own, earlier = 0, self.earlier_ending or Counter()
        for count, values in enumerate(lines, 1):
            self.ending[shape := values.line.shape] += 1
            own = count if self.ending[shape] <= earlier[shape] else own
        if self.earlier_ending is None or earlier.keys() - self.ending.keys():  # It is no fold.
            return
        given = {column for values in lines[:own] for column in values}
        for values in lines[own:]:
            for column in list(filter(names.direction, values)):
                is_pooled = column in clues and clues[column].is_pooled
                if is_pooled or (own and (column in given or column in known)):
                    values[_with_words(column, ["all_runs"])] = values.pop(column)

    def _add(
        self, new: Iterable[tuple[str, "Clue"]], known: Container[str], scores: Container[str]
    ) -> None:
        rivals: dict[tuple[str, object], list[Clue]] = defaultdict(list)
        has_validated = self._has_validation
        for column, clue in dict.fromkeys(new):
            own = names.parse(column).split
            # A name that says its split is believed, unless its statement serves other data too.
            rivals[column, clue.statement if own else None].append(clue)
            self._has_validation |= clue.split == "val" or (own == "val" and clue.split != "test")
        for key, clues in rivals.items():
            column, splits = key[0], {clue.split for clue in clues}
            if key not in self._holders:
                own = names.parse(column).split
                is_alone = len(splits) == 1 and (own or column not in known)
                if has_validated and names.own_split(column).startswith("eval"):
                    is_alone = is_alone and splits != {"test"}  # Or it would pass for validation.
                self._holders[key] = clues[0].split if is_alone else own
            for clue in clues:
                split = self._split(column, clue, self._holders[key], splits, column in scores)
                name = _labelled(column, clue, clues)
                self._columns[column, clue] = _in_split(name, split) if split else name

    def _split(self, column: str, clue: "Clue", holder: str, new: set[str], is_score: bool) -> str:
        """Return the split that has to be put into a name, if any."""
        split, name = clue.split, names.parse(column)
        if not split or name.quantity in ("lr", "grad_norm"):
            return ""
        if split == "train":
            is_free = not (name.split or is_score or names.is_held_out(holder))
            return "" if is_free or holder == "train" or name.split == "train" else split
        if name.split:
            is_other = split != holder and split != "eval" and split != name.split
            return split if is_other and (split == "test" or holder != "") else ""
        is_printed = clue.is_traced and column.startswith("printed/")
        if split == "test" and (holder != "test" or is_printed) and self._has_validation:
            return split
        if split == "test" and is_printed and not (clue.is_record or "best" in name.words):
            return split
        if split in _VALIDATION and "test" in new | {holder}:
            return split
        is_taken = not (names.is_held_out(holder) or is_score)
        if is_taken or (is_printed and (names.is_loss(column) or names.is_reward(column))):
            return "eval"
        return split if split == "test" != holder else ""


def _unless_loss(pair: tuple[str, "Clue | None"]) -> tuple[str, "Clue | None"]:
    column, clue = pair
    is_doubtful = clue and names.is_held_out(clue.split) and not names.parse(column).split
    return (column, None) if is_doubtful and names.is_loss(column) else pair


def _labelled(column: str, clue: "Clue", rivals: Sequence["Clue"]) -> str:
    """Name a score by what tells its call from others, as `svhn` does in `test(svhn_loader)`.

    Of two functions, their own names tell, as in `test_clean` and `test_robust`.
    """
    alike = [
        each for each in rivals if (each.statement, each.split) == (clue.statement, clue.split)
    ]
    shared = set(clue.words).intersection(*(each.words for each in alike))
    label = [word for word in clue.words if word not in shared]
    tasks = [each.task for each in rivals if each.task and each.split == clue.split]
    if not label and any(task != clue.task for task in tasks):
        own = (word for word in clue.task if any(word not in task for task in tasks))
        label = [word for word in own if not re.fullmatch(_NO_VARIANT, word)]
    is_score = names.direction(column) and not clue.is_fit
    return _with_words(column, label[:_MAX_LABEL_WORDS]) if is_score else column


def _own_words(shape: str, other: str) -> list[str]:
    """Return the word or two in which a line differs from another, unless they only tell a time."""
    words, others = shape[:-1].split(), other[:-1].split()
    own = [word for word in dict.fromkeys(words) if word not in others]
    lacking = {*others} - {*words}
    is_alike = len(own) <= _MAX_OTHER_WORDS >= len(lacking)
    tells_data = not any(
        names.parse(w).quantity or re.match(_NO_VARIANT, w) for w in {*own, *lacking}
    )
    return own if is_alike and tells_data else []


def _with_words(column: str, words: Sequence[str]) -> str:
    source, _, name = column.partition("/")
    return f"{source}/{'_'.join((*words, name))}"


def _in_split(column: str, split: str) -> str:
    source, _, name = column.partition("/")
    return f"{source}/{names.with_split(name, split)}"
