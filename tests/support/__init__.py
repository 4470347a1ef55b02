"""Helpers that tests share. Each test runs in a scratch folder, so paths are relative."""

import io
import json
import os
import subprocess
import sys
import textwrap
import time
from contextlib import redirect_stdout
from pathlib import Path

from explog.logging_core.log.entries import Damage, Event, Rows, scan

ROOT = Path(__file__).parents[2]
SAMPLES = ROOT / "sample_runs"
EXPLOG = [str(Path(sys.executable).with_name("explog"))]
TIMEOUT = 300


def write(name, source):
    """Write an indented script, and return its name."""
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(source))
    return str(name)


def execute(*command, status=0, **options):
    """Run a command to its end and check its status, unless that is None."""
    result = subprocess.run(
        [str(word) for word in command], capture_output=True, text=True, timeout=TIMEOUT, **options
    )
    assert status is None or result.returncode == status, result.stdout + result.stderr
    return result


def explog(*arguments, **options):
    return execute(*EXPLOG, *arguments, **options)


def python(*arguments, **options):
    return execute(sys.executable, *arguments, **options)


def with_import_path(folder):
    """Return an environment in which Python also finds the modules of this folder."""
    paths = filter(None, [str(folder), os.getenv("PYTHONPATH")])
    return os.environ | {"PYTHONPATH": os.pathsep.join(paths)}


def summary(path):
    """Return `explog summarize --json`, parsed strictly. It runs here, which spares a process."""
    from explog.cli.summarize import command

    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    with redirect_stdout(io.StringIO()) as output:
        command.main([str(path), "--json"], standalone_mode=False)
    return json.loads(output.getvalue(), parse_constant=refuse)


def _items(path):
    for entry in scan(Path(path)):
        yield from entry.decode() if isinstance(entry, Rows) else [entry]


def rows(path):
    """Return a log's whole rows as dicts without their empty cells."""
    return [item for item in _items(path) if isinstance(item, dict)]


def column(path, name):
    """Return a column's cell in each timed row."""
    return [row.get(name) for row in rows(path) if "time_spent" in row]


def events(path, kind):
    return [item.fields for item in _items(path) if isinstance(item, Event) and item.kind == kind]


def damage(path):
    return [item for item in _items(path) if isinstance(item, Damage)]


def wait_for(condition, seconds=120):
    """Return the first true result of `condition`."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.05)
    return result
