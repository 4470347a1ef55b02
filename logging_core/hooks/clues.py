"""Finds the statement of the script that reports a value, and asks its source about that value.

Amid training only the first line of each shape is looked into. After an evaluation the stack tells
each time, since one function may print the validation's scores and the test's.
"""

import re
from collections.abc import Callable, Hashable
from types import CodeType

from explog.logging_core import names
from explog.logging_core.active.columns import Values
from explog.logging_core.console.clues import NUMBER, Reading, read_call, read_line
from explog.logging_core.console.lines import Metrics
from explog.logging_core.console.reader import without_codes
from explog.logging_core.console.statements import Place
from explog.logging_core.guard import Guard
from explog.logging_core.hooks.script_stack import ScriptStack, Stack

_MAX_READINGS = 4096
# A longer line without a metric's name is text or data.
_MAX_NAMELESS_LENGTH = 300
# ImageNet's example has made this the title of a validation's progress.
_TEST_PROGRESS = r"(?i)\btest\w*:? *\[ *\d+ */"
_NOTHING = Reading()


class Clues:
    def __init__(self, stack: ScriptStack, declare: Callable[[str, int], None]) -> None:
        """`declare` takes a metric's name, and the better way that the source has shown."""
        self._stack, self._declare = stack, declare
        self._guard = Guard("the script's source is not asked what its metrics are")
        self._readings: dict[Hashable, tuple[Reading, Stack]] = {}
        """By the shape and the stack. Each holds its code, so that no other gets the same id."""
        self._by_shape: dict[Hashable, Reading] = {}
        self.repeated: dict[Hashable, Reading] = {}
        """The shapes that only one statement prints, if what it says matters amid training too."""
        self._wordings: dict[object, dict[tuple[str, ...], Hashable]] = {}
        """Each statement's shapes, by the words that tell its calls apart."""
        self._steady_calls: set[str] = set()
        """The first column of each call that a logger has had amid training."""
        self._titles_tests = False
        """Whether the script has shown the progress of a validation as a test's."""
        self.traced: set[CodeType] = set()
        """The functions that were under way as a value was reported whose best is kept."""

    def add_to_line(self, line: str, metrics: Metrics, redrawn: bool) -> bool:
        """Take a line that is being written, with the metrics that its words have given.

        Tell whether it has others. Then only the stack tells it from another statement's line.
        """
        is_text = redrawn or len(line) > _MAX_NAMELESS_LENGTH or "." not in line
        if not metrics and (is_text or not re.search(r"\d\.\d", line)):
            return False
        with self._guard:
            text, shape = without_codes(line), _shape(line, metrics, redrawn)
            room = _MAX_READINGS if metrics else _MAX_READINGS // 2  # Text has ever new shapes.
            reading = self._read(shape, lambda at: self._of_line(at, text, metrics, redrawn), room)
            _add(reading, metrics)
            numbers = NUMBER.findall(text) if reading.nameless else ()
            for name, indices in reading.nameless.items():
                if indices[-1] < len(numbers):
                    metrics[name] = sum(float(numbers[index]) for index in indices) / len(indices)
                    metrics.shape = metrics.shape or name
            return bool(reading.nameless)
        return False

    def add_again(self, line: str, metrics: Metrics, redrawn: bool) -> None:
        """Take a line that was written amid training, after one of its shape."""
        if metrics and (reading := self.repeated.get(_shape(line, metrics, redrawn))):
            _add(reading, metrics)

    def add_to_call(self, values: Values, is_steady: bool) -> None:
        """Take what a logger is being given."""
        shape = next(iter(values))
        if is_steady and shape in self._steady_calls:
            if shape in self.repeated:
                values.clues = self.repeated[shape].clues
            return
        if is_steady:
            self._steady_calls.add(shape)
        with self._guard:
            given = list(map(names.plain_name, values))
            values.clues = self._read(shape, lambda at: read_call(at, given)).clues

    def _read(
        self, shape: Hashable, read: Callable[[Place], Reading], room: int = _MAX_READINGS
    ) -> Reading:
        frames = list(self._stack.frames())
        key = shape, *((id(each.f_code), each.f_lasti) for each in frames)
        if found := self._readings.get(key):
            return found[0]
        if len(self._readings) >= room:
            return _NOTHING
        stack = tuple((each.f_code, each.f_lineno) for each in frames)
        self._readings[key] = _NOTHING, stack  # A fault is not met twice.
        reading = read(place) if (place := self._stack.place_of(stack)) else _NOTHING
        self._readings[key] = reading, stack
        if self._by_shape.setdefault(shape, reading) != reading:
            self.repeated.pop(shape, None)
            self._by_shape[shape] = _NOTHING
        elif any(names.is_held_out(c.split) for c in reading.clues.values()):
            self.repeated[shape] = reading
        else:
            self._note_rivals(shape, reading)
        for name, clue in reading.clues.items():
            if clue.direction:
                self._declare(name, clue.direction)
            if clue.is_compared:
                self.traced.update(code for code, _ in stack)
        return reading

    def _note_rivals(self, shape: Hashable, reading: Reading) -> None:
        """One statement may score several outputs amid training, each in a shape of its own."""
        for clue in reading.clues.values():
            if clue.statement:
                shapes = self._wordings.setdefault(clue.statement, {})
                shapes[clue.words] = shape
                if len(set(shapes.values())) > 1:
                    self.repeated |= {each: self._by_shape[each] for each in shapes.values()}

    def _of_line(self, place: Place, line: str, metrics: Metrics, redrawn: bool) -> Reading:
        reading = read_line(place, line, metrics)
        clues, renamed = reading.clues, {}
        tests = [name for name in metrics if names.parse(name).split == "test"]
        is_said = any(names.own_split(name) in line.lower() for name in tests)
        is_progress = re.search(_TEST_PROGRESS, line) or not is_said
        if is_progress or self._titles_tests or any(each.is_compared for each in clues.values()):
            renamed = {n: names.with_split(n, "val") for n in tests if clues[n].split == "val"}
            self._titles_tests |= bool(renamed)
        clues = {renamed.get(name, name): clue for name, clue in clues.items()}
        return Reading(clues, {} if redrawn else reading.nameless, renamed)


def _shape(line: str, metrics: Metrics, redrawn: bool) -> Hashable:
    if redrawn:
        return metrics.shape, *metrics
    return line.encode("utf-8", "replace").translate(None, b"0123456789- "), *metrics


def _add(reading: Reading, metrics: Metrics) -> None:
    metrics.clues = reading.clues
    for name, new in reading.renamed.items():
        metrics[new] = metrics.pop(name)
