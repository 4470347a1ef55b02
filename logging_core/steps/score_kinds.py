"""Tells how a script reports each score: as a curve, for each batch, as a record, or once."""

import re
from collections import Counter
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any

from explog.logging_core.console.lines import Metrics
from explog.logging_core.names import is_headline, is_held_out, is_result, parse
from explog.logging_core.steps.data_sets import Clues

Kinds = dict[str, str]
"""How each score is reported, as the fact `scores` has it."""
Reported = Sequence[tuple[Mapping[str, Any], Metrics | None]]
"""A step's reports, each with its line if it was printed."""

_COUNTS_BATCHES = r"\b(?:iter|iteration|batch)\b"


def kinds_of_new(
    reported: Reported,
    known: Container[str],
    after_eval: Container[str],
    clues: Clues,
    is_last: bool,
) -> Kinds:
    """Return the kinds of the scores that a step has for the first time."""

    def is_score(name: str) -> bool:
        has_own_way = name in clues and clues[name].direction and not clues[name].is_fit
        return bool(has_own_way) or ((is_result(name) or name in after_eval) and is_headline(name))

    given = [
        (name, line.shape if line else name)
        for values, line in reported
        for name in values
        if name not in known and is_score(name)
    ]
    batches = _of_each_batch(given, [line for _, line in reported if line], clues)
    compared = {parse(n).quantity for n, _ in given if n in clues and clues[n].is_compared}
    statements = dict(given)  # The last statement to give a score has its value.
    kinds = {name: "final" if is_last else _kind(name, clues, compared) for name in statements}
    return kinds | {n: "batches" for n in kinds if statements[n] in batches and is_held_out(n)}


def parts(scores: Iterable[str], clues: Clues) -> list[str]:
    """Return the scores that one statement gives for each class, where another gives the whole."""
    own = (name for name in scores if name in clues and not clues[name].is_record)
    made = {name: (parse(name).quantity, clues[name].statement) for name in own}
    counts = Counter(made.values())
    wholes = {quantity for (quantity, _), count in counts.items() if count == 1}
    return [name for name, each in made.items() if counts[each] > 2 and each[0] in wholes]


def _kind(name: str, clues: Clues, compared: Container[str]) -> str:
    """Where the source leads to the very variable that is `compared`, none of its like counts."""
    if not (clue := clues.get(name)):
        return "curve"
    if clue.is_record:
        return "record"
    if clue.is_guessed:
        return "guessed"
    if clue.is_kept:
        return "saves" if clue.is_compared or parse(name).quantity not in compared else "curve"
    return "validates" if clue.split in ("val", "eval") and not is_held_out(name) else "curve"


def _of_each_batch(
    given: Sequence[tuple[str, str]], lines: Sequence[Metrics], clues: Clues
) -> set[str]:
    """Return the statements that are about one batch. `given` has each score with its statement."""
    statements = dict(given)
    # A progress bar gives a score again only if it has changed, so any one of its scores tells.
    repeated = {statement for (_, statement), count in Counter(given).items() if count > 1}
    # A line with running means is a batch's, also if a short evaluation prints only one.
    running = {line.shape for line in lines if line.means and "averaged" not in line.shape}
    # A bar ends on the whole's score, if that is what the script compares with its best.
    compared = {s for name, s in statements.items() if name in clues and clues[name].is_compared}
    wholes = compared & {line.shape for line in lines if line.is_bar}
    return (repeated | running | _first_batches(statements)) - wholes


def _first_batches(statements: Mapping[str, str]) -> set[str]:
    """Return the lines that count batches, if a line that does not gives their quantity too."""
    counting = {name for name, shape in statements.items() if re.search(_COUNTS_BATCHES, shape)}
    wholes = {(parse(n).split, parse(n).quantity) for n in statements.keys() - counting}
    return {statements[n] for n in counting if (parse(n).split, parse(n).quantity) in wholes}
