"""`explog.capture`: the supervisor and the script of `explog run`, both in this process."""

import os
import signal
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from explog.cli.supervisor.launch import Launch, prepare
from explog.cli.supervisor.supervisor import Supervisor
from explog.logging_core.delivery import parse_specs
from explog.logging_core.errors import UsageError
from explog.logging_core.guard import say
from explog.logging_core.hooks.start import Capture
from explog.logging_core.log.paths import home
from explog.logging_core.runs import active
from explog.logging_core.runs.endings import ending_of
from explog.logging_core.runs.settings import VARIABLE, Settings

# Blocks that are open at once, as on several threads, share one run. It ends with the last.
_lock, _capturing, _blocks = threading.Lock(), ExitStack(), 0


@contextmanager
def capture(
    name: str,
    sinks: Iterable[str] = (),
    *,
    log_dir: str | os.PathLike[str] | None = None,
    append: bool = False,
) -> Iterator[Path]:
    """Log the training inside a `with` block as `explog run` would, and give the log's path.

    Args:
        name: The log is `NAME.log`. An earlier one of that name is moved aside.
        sinks: SPEC strings such as `"tensorboard"`.
        log_dir: The log's folder. By default it is `$EXPLOG_DIR`, or the current one.
        append: Continue the log of that name, if there is one.
    """
    global _blocks
    texts = [sinks] if isinstance(sinks, str) else list(sinks)
    if not all(isinstance(text, str) for text in [name, *texts]):
        raise UsageError('explog.capture takes text, as in explog.capture("exp1", ["tensorboard"])')
    with _lock:
        if training := active.training:
            say(f"{name} is part of the run {training.settings.name}, which is being captured")
            log = Path(training.settings.log)
        else:
            folder = home() if log_dir is None else Path(log_dir)
            log = _capturing.enter_context(_captured(name, texts, folder, append))
        _blocks += 1
    with ExitStack() as block:
        block.push(_leave_block)
        yield log


def _leave_block(*exc_info: Any) -> None:
    global _blocks
    with _lock:
        _blocks -= 1
        if not _blocks:
            _capturing.__exit__(*exc_info)


@contextmanager
def _captured(name: str, sinks: list[str], log_dir: Path, append: bool) -> Iterator[Path]:
    specs = parse_specs(sinks)
    # No parser has said which of this process's arguments are secrets, so none is recorded.
    launch = Launch([sys.executable, *sys.argv[:1]], name, 2, [])
    settings = prepare(launch, name, log_dir.expanduser(), append)
    settings = replace(settings, supervisor_pid=os.getppid())  # Its child is "the script".
    with ExitStack() as stack:
        stream = sys.stdout if "ipykernel" in sys.modules else sys.stderr
        stack.callback((supervisor := Supervisor(settings, specs, stream)).close)
        settings = supervisor.settings
        supervisor.watch()
        pid, error = os.getpid(), None
        captured = Capture(asdict(settings), {})
        try:
            captured.training()
            _pass_to_children(settings, captured)
            _rebind_wandb_log(captured)
            yield Path(settings.log)
        except BaseException as raised:
            error = raised
            raise
        finally:
            captured.stop(error)
            if os.getpid() == pid:
                supervisor.end(_status(error))
                supervisor.finish()
            else:  # A forked child has left the block. The run is its parent's to end.
                stack.pop_all()
            del error  # Or this frame would keep the traceback's tensors alive.


def _pass_to_children(settings: Settings, captured: Capture) -> None:
    """Capture the Pythons that the block starts, such as a DataLoader's workers."""
    environment = settings.environment()
    for name in (VARIABLE, "PYTHONPATH"):
        captured.patches.set_variable(name, environment[name])


def _rebind_wandb_log(captured: Capture) -> None:
    """`wandb.init` binds `wandb.log`, so one before the block has left it without the patch."""
    wandb = sys.modules.get("wandb")
    owner = getattr(getattr(wandb, "log", None), "__self__", None)
    if owner is getattr(wandb, "run", None) and (log := getattr(owner, "log", None)):
        captured.patches.set(wandb, "log", log)


def _status(error: BaseException | None) -> int:
    """Return the status with which a script would end on this exception."""
    if isinstance(error, KeyboardInterrupt):
        return -signal.SIGINT
    return int(ending_of(error)["exit_code"] or 0)
