"""Short ways to write a log with `ModelTrainerLog`, and to check it."""

from pathlib import Path

import pandas
import pytest

from explog import ModelTrainerLog
from explog.logging_core.active import run
from explog.logging_core.log.format import FIXED_COLUMNS
from support import rows

LOG = Path("e.log")


@pytest.fixture(autouse=True)
def without_git(monkeypatch):
    """Spare a process for each log, in tests that open hundreds."""
    monkeypatch.setattr(run, "git_state", lambda folder: None)


def new_log(path=LOG, sinks=None, **options):
    return ModelTrainerLog("e", {"lr": 0.1}, sinks, filename=path, **options)


def values(path=LOG):
    """Return the rows without the fixed columns."""
    return [{k: v for k, v in row.items() if k not in FIXED_COLUMNS} for row in rows(path)]


def column(name, path=LOG):
    return [row[name] for row in rows(path) if name in row]


def frame(path=LOG):
    return pandas.read_csv(path, comment="#")
