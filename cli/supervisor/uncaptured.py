"""Finds out why a command's training was not captured, or got no sink."""

import os
import re
from contextlib import suppress
from pathlib import Path

from explog.logging_core.log.entries import read_start
from explog.logging_core.log.paths import rank_path, run_files
from explog.logging_core.runs.settings import BOOT_FOLDER, VARIABLE, Settings

# boot/sitecustomize.py writes these into the supervisor's folder.
_LOADED, _FAILED = "loaded", "failed"
_KEEP_THE_PATH = "add to it instead, as in PYTHONPATH=.:$PYTHONPATH"
NO_STEPS = (
    "no Python that this command started has trained or logged. If its workers run on another "
    "machine, in a container or under a daemon (ssh, pdsh, Ray), put explog run into their command"
)


def explain(settings: Settings, is_empty: bool) -> str | None:
    """Return why no step was captured, if that is known.

    Args:
        is_empty: The command has ended well, and without a row in any log.
    """
    with suppress(OSError):
        return (settings.folder / _FAILED).read_text(errors="replace")
    # A script that clears the log's folder takes the notes with it, and the supervisor's lock.
    if (settings.folder / _LOADED).exists() or not (settings.folder / "lock").exists():
        return NO_STEPS if is_empty else None
    return (
        "no Python loaded explog. Either the command started none on this machine and outside a "
        f"container, or it gave Python -I, -E or -S, or it replaced PYTHONPATH ({_KEEP_THE_PATH})"
    )


def explain_lone_rank(log: Path) -> str | None:
    """Return why a log has had no sink and no summary, unless rank 0 surely sees to them."""
    start = read_start(log)
    if start is None or "launch" in start.fields.get("group", {}) or 0 in run_files(log):
        return None
    return (
        f"{log.name} is rank {start.fields['rank']} of {start.fields['world_size']} by the "
        f"launcher's variables, so sinks and the summary are left to rank 0, whose "
        f"{rank_path(log, 0).name} is not here. If the tasks are separate trainings, give them one "
        f"--log-dir and a --name each. See this one with: explog summarize {os.path.relpath(log)}"
    )


def note_uncaptured_python(settings: Settings, pid: int) -> None:
    """Look, among a process and its descendants, for a Python that cannot have loaded capture."""
    import psutil  # Not before the command has started.

    with suppress(psutil.Error, OSError):
        top = psutil.Process(pid)
        for process in [top, *top.children(recursive=True)]:
            with suppress(psutil.Error):
                if reason := _obstacle(process.cmdline(), process.environ()):
                    (settings.folder / _FAILED).write_text(reason, errors="replace")


def _obstacle(command: list[str], environment: dict[str, str]) -> str | None:
    is_python = command and re.fullmatch(r"[Pp]ython[\d.]*", os.path.basename(command[0]))
    # Tools such as uv ask a Python about itself with `-I -c`. That trains nothing.
    if not is_python or not environment or "-c" in command[:5]:
        return None
    for word in command[1:]:
        if flag := re.match(r"-[bBdiOPqsuv]*([IES])", word):
            return (
                f"{command[0]} ran with -{flag[1]}, which keeps explog out; leave that option off"
            )
        if not re.fullmatch(r"-[bBdiOPqsuv]+", word):
            break
    if VARIABLE not in environment:
        return f"{command[0]} ran in a cleared environment; pass on {VARIABLE} and PYTHONPATH"
    if BOOT_FOLDER not in environment.get("PYTHONPATH", ""):
        return f"{command[0]} ran with PYTHONPATH replaced; {_KEEP_THE_PATH}"
    return None
