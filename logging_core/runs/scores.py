"""Puts scores at a step that has passed, without replacing what was logged there before.

The script's process does so itself. For a helper, which opens no log, the supervisor does.
"""

import math
import re
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from explog.logging_core.log.entries import Cells, Event
from explog.logging_core.log.events import MAX_SCORES, Facts, checked
from explog.logging_core.log.format import STEP, TIME
from explog.logging_core.log.paths import find_script
from explog.logging_core.log.reader import RunInfo, RunReader
from explog.logging_core.log.values import dotted, plain_number
from explog.logging_core.log.writer import LogWriter
from explog.logging_core.names import is_about_weights, may_be_score, plain_name

# These options say where the weights are, and how an evaluation runs, but not what it measures.
_INCIDENTAL = (
    r"(?i)(?<![a-z])(ckpt|checkpoint|weights|resume|load|model|device|gpus?|cuda|workers|batch|bs"
    r"|out(put)?|save|log|verbose|debug|progress)(?![a-z])[^.]*$"
)
_DATA = r"(?i)data|split|test|corrupt|domain|task|bench"
_MAX_MARK_LENGTH = 60

Setup = Mapping[str, Any]
"""An evaluation's script and options."""


class StepScores:
    """What a log has at a step, and under which names the latest job may add to it."""

    def __init__(self, path: Path, step: int, helpers: Iterable[Setup] = ()) -> None:
        """`helpers` are the setups of the job's processes, if they have left scores."""
        reader, setups = RunReader(path), []
        self._first_setups: dict[Any, Setup] = {}
        """By a score's name, the setup for which that name is kept at this step."""
        own: Cells = {}
        untimed: Cells = {}
        for item in reader.backwards(lambda rows: rows.at_count(step)):
            if isinstance(item, dict):
                own = item | own if item.get(STEP) == step else own
            elif item.kind == "evaluation":
                facts = checked(Facts, item.fields)
                setups.append(setup_of(facts.get("command", []), facts.get("args", {})))
                self._first_setups |= dict.fromkeys(own, setups[-1])
                own = {}
            elif item.kind == "segment":
                if TIME in own:
                    break
                own, untimed = {}, untimed or own
        self._data: dict[str, Any] = {}
        """The data that was scored first. It keeps the plain names at every step."""
        for setup in (*setups_in(reader.info), *helpers):
            self._data = {k: v for k, v in setup.items() if re.search(_DATA, k)} | self._data
        self._own = own if TIME in own else untimed or own
        """The values from the job that trained this step, and not from later ones."""
        self._setup = setups[0] if setups and reader.info.is_evaluating else None

    def beside(self, scores: Mapping[Any, Any], setup: Setup | None = None) -> dict[Any, Any]:
        """Return the scores that are news. One that differs from the step's own gets a new name."""
        own = self._own
        news = {
            marked(name, "reloaded") if name in own else name: value
            for name, value in scores.items()
            if name not in own or (is_about_weights(name) and not _is_same(own[name], value))
        }
        return self.apart(news, setup)

    def apart(self, scores: Mapping[Any, Any], setup: Setup | None = None) -> dict[Any, Any]:
        """Name scores by how their setup, or else the job's, differs from the first."""
        if (setup := setup or self._setup) is None:
            return dict(scores)
        named, first = {}, {key: self._data.get(key, value) for key, value in setup.items()}
        for name, value in scores.items():
            mark = _difference(self._first_setups.setdefault(name, first), setup)
            named[marked(str(name), mark) if mark else name] = value
        return named


def note_new_scores(writer: LogWriter, info: RunInfo, names: Iterable[object]) -> None:
    """Call it before an evaluation's values are written: its `accuracy` judges the run."""
    known, kinds = info.facts.get("after_eval") or [], info.facts.get("scores") or {}
    new = [n for n in map(str, names) if n not in writer.all_columns.names and may_be_score(n)]
    if new := new[: max(MAX_SCORES - len(known), 0)]:
        facts = {"after_eval": known + new, "scores": kinds | dict.fromkeys(new, "final")}
        writer.event("facts", **facts)
        info.add(Event("facts", facts))


def setup_of(command: list[str], args: Mapping[str, Any]) -> Setup:
    options = {k: v for k, v in dotted(args).items() if not re.search(_INCIDENTAL, k)}
    return {"": find_script(command)[0]} | options


def setups_in(info: RunInfo) -> list[Setup]:
    return [setup_of(job.facts.get("command", []), job.args) for job in info.evaluations]


def marks_of(setup: Setup) -> list[str]:
    """Return the words by which other evaluations would name this one's scores."""
    return [_difference({}, {key: setup[key]}) for key in sorted(setup) if key]


def _difference(first: Setup, setup: Setup) -> str:
    """Return what sets an evaluation apart from the first, as in `dataset_noisy`."""
    keys = sorted(key for key in {*first, *setup} if first.get(key) != setup.get(key))
    if "" in keys:  # Another script has other options anyway.
        keys = [key for key in keys if key in first and key in setup]
    words = "_".join(f"{key}_{setup.get(key)}" for key in keys)
    mark = re.sub(r"[^\w.-]+", "_", words).strip("_")
    if len(mark) <= _MAX_MARK_LENGTH:
        return mark
    return f"{mark[-_MAX_MARK_LENGTH:]}_{zlib.crc32(ascii(words).encode()):08x}"


def marked(name: str, mark: str) -> str:
    plain = plain_name(name)
    return f"{name.removesuffix(plain)}{mark}/{plain}"


def _is_same(logged: object, value: object) -> bool:
    number = plain_number(value)
    is_number = isinstance(logged, int | float) and number is not None
    return math.isclose(logged, number, rel_tol=1e-6) if is_number else logged == value  # type: ignore[arg-type]
