import gc
import os
import signal
from pathlib import Path

import pytest

from explog.logging_core.runs import active

# Tests reach loopback only, and share two cores.
os.environ.update(
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    WANDB_X_DISABLE_STATS="true",
    WANDB_X_DISABLE_META="true",
    WANDB_X_DISABLE_MACHINE_INFO="true",
    MLFLOW_DISABLE_TELEMETRY="true",
    HF_HUB_OFFLINE="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    DO_NOT_TRACK="1",
    GLOO_SOCKET_IFNAME="lo" if os.uname().sysname == "Linux" else "lo0",
    OMP_NUM_THREADS="1",
    COLUMNS="80",
)
for name in ("WANDB_API_KEY", "PYTHONUNBUFFERED", "PYTHONDONTWRITEBYTECODE", "FORCE_COLOR"):
    os.environ.pop(name, None)
os.environ.pop("EXPLOG_DIR", None)
# A shell's background job ignores Ctrl-C, and so would every script that a test starts.
signal.signal(signal.SIGINT, signal.default_int_handler)

QUICK_START = Path(__file__).parent / "support/quick_start"
# These folders test how a script starts and exits, so their Pythons stay as users have them.
STOCK_PYTHON = {"run", "cuda"}


@pytest.fixture(autouse=True, scope="session")
def _own_cache(tmp_path_factory):
    """`explog ls` keeps the figures of other tools' runs there."""
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


def pytest_collection_finish():
    """Spare the garbage collector the libraries that the test files have imported."""
    gc.freeze()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Unlike a fixture, this also reaches the processes that module-scoped fixtures start."""
    with pytest.MonkeyPatch.context() as patch:
        if item.path.parent.name not in STOCK_PYTHON:
            patch.setenv("PYTHONPATH", str(QUICK_START), prepend=os.pathsep)
        return (yield)


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    """Run each test in a folder of its own, with no log left open by another."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(active, "logs", [])
