"""Each event is declared once: the manual lists its fields, and the reader enforces their types."""

import re
from pathlib import Path

import pytest

from explog import ModelTrainerLog
from explog.logging_core.log import events
from explog.logging_core.log.events import Facts, Hotspots, checked
from explog.logging_core.log.format import encode_event
from support import ROOT, summary

KINDS = {
    "facts": events.Facts,
    "end": events.Ending,
    "checkpoint": events.Checkpoint,
    "resume": events.Resume,
    "stall": events.Stall,
    "hotspots": events.Hotspots,
    "lost": events.Lost,
    "media": events.Media,
    "thinned": events.Thinned,
}


@pytest.mark.parametrize("kind", KINDS.values())
def test_the_manual_names_each_field(kind):
    named = set(re.findall(r"`\"?(\w+)", (ROOT / "docs/log-format.md").read_text()))
    assert set(kind.__annotations__) - named == set()


def test_values_of_the_wrong_type_are_dropped_and_unknown_fields_stay():
    fields = {"rank": "0", "world_size": 2.0, "tags": ["a", 1], "git": None, "new": [None]}
    assert checked(Facts, fields) == {"world_size": 2, "tags": ["a"], "git": None, "new": [None]}
    nested = {"phases": {"data": {"places": [{"line": float("inf"), "file": "a.py"}]}, "loss": 1}}
    assert checked(Hotspots, nested) == {"phases": {"data": {"places": [{"file": "a.py"}]}}}


@pytest.mark.parametrize("value", [None, "text", -1.5, 1e308, [[]], {"a": []}])
def test_a_log_opens_whatever_its_fields_were_edited_to(value):
    with ModelTrainerLog("e", {}, filename="e.log") as log:
        for step in range(1, 4):
            log.log(8 * step, step, {"loss": 1 / step})
    with Path("e.log").open("ab") as file:
        for name, kind in KINDS.items():
            file.write(encode_event({"event": name} | dict.fromkeys(kind.__annotations__, value)))
    assert summary("e.log")["metrics"]["loss"]["count"] == 3
