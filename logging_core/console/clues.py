"""What a script's source says of a reported number: its name, its data, and its better way.

`print("Accuracy:", acc)` says little. `acc = evaluate(test_loader)` above it names the data, and
`if acc > best: best = acc` the better way.
"""

import ast
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import filterfalse
from typing import NamedTuple

from explog.logging_core import names
from explog.logging_core.console.formats import Field, fields_of_call, fields_of_line
from explog.logging_core.console.kept_best import holds_record, record_like, record_of
from explog.logging_core.console.lines import certainty, parse_as_measured
from explog.logging_core.console.scored_data import (
    held_out,
    identifiers,
    is_training,
    only_split,
    split_of_call,
    split_of_callers,
    split_of_loop,
    split_of_value,
    splits_in,
    splits_of,
    trains,
)
from explog.logging_core.console.statements import Place, Value, core_of, key_of, name_of

NUMBER = re.compile(r"(?<![\w.])-?\d+(?:\.\d*)?(?:e[-+]?\d+)?|(?<![\w.])nan\b")
# As a variable's name, these are as often a time, an exception or a model's output.
_VAGUE = ("cost", "error", "score")
# An unknown quantity, and one that is printed with either sign.
_WAYLESS = ("", "elbo")
_ASIDE = r"(?i)best|better|improv|creas|sav|stop|prev|high|low|m(?:in|ax)\b|from|->"
_NO_QUANTITY = r"^(?:get|compute|calc(?:ulate)?)_|_(?:list|history|array)$"
_MEANS = {"mean", "nanmean", "average", "sum"}
_NO_LABEL = r"loader|data(?:set|loader)?|set|iter|dl|ds|model|net|self|args|"

_Nameless = tuple[str, Value, Sequence[int]]
"""A name that the source gives, its value, and which of the line's `NUMBER`s that fills in."""


class Clue(NamedTuple):
    """What the source says of one value of one statement, as it was called."""

    split: str = ""
    """As `scored_data` has found it."""
    is_traced: bool = False
    """Whether its own variable was found, and not only the calls that led to its report."""
    is_fit: bool = False
    """Whether the training itself has made it."""
    is_kept: bool = False
    """Whether the script keeps the best value of it, or of a variable of the same quantity."""
    is_compared: bool = False
    """Whether that is its very variable."""
    is_record: bool = False
    """Whether its variable holds the best so far, which the line need not say."""
    is_holder: bool = False
    """Whether that is the very record which each new score has to beat, under a plain name."""
    is_pooled: bool = False
    """Whether it is the mean of a list to which each round of a loop of trainings has added."""
    direction: int = names.NEITHER
    """The better way, where the reported name does not tell it or tells the other."""
    is_guessed: bool = False
    """Whether only the name of a variable or a function tells that."""
    statement: object = None
    """Equal for the statements of one function that differ only in their variables."""
    words: tuple[str, ...] = ()
    """Those that may tell this call of the statement from others, such as a data set's name."""
    task: tuple[str, ...] = ()
    """The words in the name of the outermost function that evaluates, such as `test_robust`."""


@dataclass(frozen=True)
class Reading:
    """What the source adds to all lines that differ from one only in their digits."""

    clues: dict[str, Clue] = field(default_factory=dict)
    nameless: dict[str, Sequence[int]] = field(default_factory=dict)
    """The metrics that only their variables name. Each is the mean of these of the `NUMBER`s."""
    renamed: dict[str, str] = field(default_factory=dict)


def read_line(place: Place, line: str, metrics: Mapping[str, float]) -> Reading:
    fields = fields_of_line(place, line)
    unused, values = list(fields), {}
    wholes = {name: number for name, number in metrics.items() if not name.endswith("]")}
    for name, number in wholes.items():
        alike = (each for each in unused if number in _numbers_in(each))
        # A score of 0.0 is not the 0 of the first epoch.
        if found := min(alike, key=lambda each: each.text.isdigit(), default=None):
            values[name] = found.value
            unused.remove(found)
            unused += [found] * found.text.startswith("{")  # A dict has several.
    nameless, named = {}, {key_of(value.node) for value in values.values()} - {""}
    unused = [each for each in unused if key_of(each.value.node) not in named]  # A meter's mean.
    for name, value, indices in _in_words(_nameless(unused, line, wholes), line, metrics):
        values[name], nameless[name] = value, indices
    labels = [each.text for each in fields if re.fullmatch(r"[A-Za-z][\w.+-]{0,30}", each.text)]
    clues = {name: _clue(name, values.get(name), place, labels) for name in (*metrics, *nameless)}
    return Reading(clues, nameless)


def read_call(place: Place, given: Iterable[str]) -> Reading:
    """Take the names that a logger was given."""
    fields = fields_of_call(place)
    values = {n: each.value for n in given for each in fields if n.endswith(each.label)}
    return Reading({name: _clue(name, values.get(name), place, ()) for name in given})


def _clue(name: str, value: Value | None, place: Place, labels: Sequence[str]) -> Clue:
    own, place = ("", place) if value is None else (split_of_value(value), value.place)
    outer, is_given = split_of_callers(place)
    if value is None and not is_given:  # A library may report for this very call.
        outer = held_out(split_of_call(place, place.calls()) or split_of_loop(place)) or outer
    # A function for any data may well call its loss `val_loss`.
    is_shared = is_given and not trains(place.scope) and len(splits_in(place.scope)) < 2
    split = outer if outer and (is_shared or own in ("", "eval")) else own
    if said := only_split(splits_of(labels)):
        split = said
    own_way = record_of(value) if value else None
    way = record_like(name, split, place) if own_way is None else own_way
    parsed, direction = names.parse(name), names.NEITHER
    is_open = not parsed.direction or parsed.quantity == "score"
    if way and way != parsed.direction and (is_open or (value and record_of(value, surely=True))):
        direction = way
    elif value and is_open and (opposite := _way_of_negated(value)):
        direction = -opposite
    elif value and parsed.quantity in _WAYLESS and (parsed.split or held_out(split)):
        direction = next(filter(None, map(names.direction, _names_of(value))), names.NEITHER)
    return Clue(
        split,
        is_traced=value is not None,
        is_fit=split == own == "train",
        is_kept=way is not None and "best" not in parsed.words,
        is_compared=own_way is not None and "best" not in parsed.words,
        is_record=_shows_records(place) or (value is not None and _is_record(value.node)),
        is_holder=value is not None and "best" not in parsed.words and holds_record(value),
        is_pooled=value is not None and _is_pooled(value),
        direction=direction,
        is_guessed=bool(direction) and way is None,
        statement=_wording(place) if value else None,
        words=_words(labels or _arguments(value)) if value else (),
        task=_task(place),
    )


def _way_of_negated(value: Value) -> int:
    """Return the way of `reward`, if a value has come from `-reward`."""
    match core_of(list(value.trail())[-1].node):
        case ast.UnaryOp(ast.USub(), negated):
            return names.direction(name_of(core_of(negated)))
    return names.NEITHER


def _numbers_in(field: Field) -> list[float]:
    return list(map(float, NUMBER.findall(field.text)))


def _in_words(
    scores: Iterable[_Nameless], line: str, metrics: Mapping[str, float]
) -> Iterator[_Nameless]:
    """Give each score the name that the line's words give it whenever it has more digits."""
    taken = set(metrics)
    for name, value, indices in scores:
        numbers = [float(NUMBER.findall(line)[index]) for index in indices]
        spelled = (n for n, x in parse_as_measured(line).items() if [x] == numbers)
        taken.add(own := next(filterfalse(taken.__contains__, spelled), name))
        yield own, value, indices


def _nameless(
    fields: Iterable[Field], line: str, metrics: Mapping[str, float]
) -> Iterator[_Nameless]:
    """Yield the scores that the line does not name, and the means of arrays of them.

    If a line names a quantity and yet gives no metric, it is an aside, as `best acc so far`,
    unless it is in plain words and its variables say that they are about held-out data.
    """
    said = {names.parse(word).quantity for word in re.findall(r"[A-Za-z]\w*", line)} - {""}
    taken = {names.parse(name).quantity for name in metrics} - {""}
    starts = [found.start() for found in NUMBER.finditer(line)]
    for each in fields:
        own = [i for i, start in enumerate(starts) if 0 <= start - each.start < len(each.text)]
        if not re.fullmatch(r"(?:[-\d.e\s,()\[\]]|tensor|array|np\.float\d+)*\d\.[^:]*", each.text):
            continue
        is_of_matrix = "[[" in each.text or (line[0] == " " and not each.label)
        if each.text[0] == "[" and (is_of_matrix or _is_history(each.value)):
            continue
        parts = each.value.elements() if len(own) > 1 else []
        if len(parts) == len(own):
            found = [(_name_of(part), part, [i]) for part, i in zip(parts, own, strict=True)]
        elif len(own) > 1 and each.text[0] in "[(ta":
            words = re.findall(r"[A-Za-z][\w@]*", each.label.lower())[-2:]
            label = names.joined(*filter(_says_something, words))
            name = label if _is_score(label) else _name_of(each.value)
            is_whole = each.text.rstrip()[-1] in ")]" and "..." not in each.text  # NumPy wraps.
            if name and is_whole and names.parse(name).quantity not in taken | {"loss"}:
                yield names.joined("mean", name), each.value, own
            continue
        elif not metrics and (label := _vague_label(each)) and record_of(each.value):
            yield label, each.value, own[:1]
            continue
        else:
            found = [(_name_of(each.value), each.value, own[:1])]
        for name, value, indices in found:
            is_said = names.parse(name).quantity in said | taken or (said and not metrics)
            if is_said and not (metrics or re.search(_ASIDE, line)):
                is_said = not names.is_held_out(name_of(core_of(value.node)))
            is_own_loss = names.is_loss(name) and not held_out(split_of_value(value))
            if name and name not in metrics and not (is_said or is_own_loss):
                split = names.own_split(each.label.lower())
                yield names.in_split(name, split), value, indices


def _vague_label(field: Field) -> str:
    """Return the label of `error: 0.5`, which needs the source to show that it is a metric's."""
    words = re.findall(r"[a-z]+", field.label.lower())
    return words[0] if len(words) == 1 and names.parse(words[0]).quantity in _VAGUE else ""


def _is_record(node: ast.expr) -> bool:
    is_extreme = isinstance(node, ast.Call) and getattr(node.func, "id", "") in ("min", "max")
    return is_extreme or "best" in names.parse(key_of(node)).words


def _shows_records(place: Place) -> bool:
    """Tell whether a statement only passes on what is named best, as `show(best_scores)` does."""
    given = [each for call in place.calls() for each in call.args]
    variables = [each for each in given if not isinstance(each, ast.Constant | ast.Call | ast.List)]
    return bool(variables) and all(map(_is_record, variables))


def _is_history(value: Value) -> bool:
    """Tell whether a list grows in a loop that also prints it."""
    return _filling_loop(value) in value.place.scope.statements[value.place.statement]


def _is_pooled(value: Value) -> bool:
    is_mean = False
    for each in value.trail():
        is_mean |= not _MEANS.isdisjoint(map(name_of, ast.walk(each.node)))
        if loop := _filling_loop(each):
            calls = [node for node in ast.walk(loop) if isinstance(node, ast.Call)]
            functions = filter(None, map(each.place.scope.source.function, map(name_of, calls)))
            return is_mean and (any(map(is_training, calls)) or any(map(trains, functions)))
    return False


def _filling_loop(value: Value) -> ast.stmt | None:
    """Return the innermost loop in which a list is added to."""
    bound = value.place.binding(value.node)
    if not (bound and isinstance(bound.place.statement, ast.Expr)):
        return None
    around = bound.place.scope.statements[bound.place.statement]
    return next((each for each in reversed(around) if isinstance(each, ast.For | ast.While)), None)


def _says_something(word: str) -> bool:
    return bool(names.own_split(word) or names.parse(word).quantity)


def _is_score(name: str) -> bool:
    found = names.parse(name)
    if (
        found.quantity in _VAGUE
        and (found.qualifiers or not found.split)
        and not names.is_reward(name)
    ):
        return False
    is_likely = found.split or certainty(name, name) >= names.LIKELY
    return bool(found.direction and found.quantity != "cost" and is_likely)


def _name_of(value: Value) -> str:
    """Return the nearest name that is a metric's, or that of a value whose best is kept."""
    called = [re.sub(_NO_QUANTITY, "", name.lower().strip("_")) for name in _names_of(value)]
    split = next(filter(None, map(names.own_split, called[:1])), "")
    specific = (name for name in called[1:] if names.parse(name).quantity not in _VAGUE)
    if name := next(filter(_is_score, (*called[:1], *specific)), ""):
        return names.joined(split * (not names.own_split(name)), name)
    return called[0] if called and record_of(value) else ""


def _names_of(value: Value) -> Iterator[str]:
    made = ""
    for each in value.trail():
        if each is not value and each.place.has_rival():
            return
        yield from filter(None, [name_of(core_of(each.node))])
        made = f"{ast.unparse(each.node)} {made}"  # Hits may be counted here, and divided later.
        if re.search(r"(?i)(?:correct|\.eq\(| == ).*(?: / |\.mean\()", made):
            yield "accuracy"


def _wording(place: Place) -> object:
    nodes = ast.walk(place.statement)
    texts = (n.value for n in nodes if isinstance(n, ast.Constant) and isinstance(n.value, str))
    return place.scope, "".join(texts).strip() or place.statement


def _arguments(value: Value) -> Iterator[str]:
    """Yield what is given to the call that makes a value, and to those that lead to its report."""
    made = (core for each in value.trail() if isinstance(core := core_of(each.node), ast.Call))
    for call in (next(made, None), *(each.called_by() for each in value.place.outwards())):
        if call:
            yield from identifiers((*call.args, *(each.value for each in call.keywords)))


def _task(place: Place) -> tuple[str, ...]:
    functions = [each.scope for each in place.outwards() if names.is_held_out(each.scope.name)]
    return names.parse(functions[-1].name).words if functions and not trains(functions[-1]) else ()


def _words(texts: Iterable[str]) -> tuple[str, ...]:
    words = (word for text in texts for word in re.split(r"[\W_]+", text.lower()))
    own = (word for word in words if not re.fullmatch(_NO_LABEL + names.SPLIT + "|", word))
    return tuple(dict.fromkeys(own))
