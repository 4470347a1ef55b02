"""Checks what a run was asked to be, and turns that into its settings."""

import os
import re
import sys
import time
from pathlib import Path
from typing import Any

from explog.cli.supervisor.command_line import Launch
from explog.logging_core.errors import UsageError
from explog.logging_core.hooks.own_log_file import is_shell_target
from explog.logging_core.log.opening import check_folder, place_for
from explog.logging_core.log.paths import (
    check_name,
    checked_tags,
    new_experiment_id,
    spare_path,
)
from explog.logging_core.masking import mask_command
from explog.logging_core.provenance import git_state
from explog.logging_core.runs.launchers import may_span_nodes
from explog.logging_core.runs.settings import Settings


def prepare(
    launch: Launch, name: str | None, log_dir: Path, append: bool, **options: Any
) -> Settings:
    """`options` are the fields of `Settings` that have a default."""
    if name is not None:
        check_name(name)
    for pattern in options.get("patterns", ()):
        check_pattern(pattern)
    options["tags"] = checked_tags(options.get("tags", ()))
    folder = log_dir.absolute()
    check_folder(folder)
    experiment_id = new_experiment_id(name or launch.stem, folder)
    log = folder / f"{name or experiment_id}.log"
    return Settings(
        name=name or launch.stem,
        experiment_id=experiment_id,
        log=str(spare_path(log) if is_shell_target(str(log), launch.command) else place_for(log)),
        append=append,
        supervisor=os.urandom(8).hex(),
        supervisor_pid=os.getpid(),
        alone=not may_span_nodes(launch.command),
        words=mask_command(launch.command),
        first_argument=launch.first_argument,
        python=sys.executable,
        taken=[option for option, _ in launch.taken],
        git=git_state(os.getcwd()),
        start_time=time.time(),
        start_folder=os.getcwd(),
        **options,
    )


def check_pattern(text: str) -> None:
    """Raise `UsageError` unless `text` is a regular expression with a named group."""
    example = r"as in 'score (?P<score>\S+)'"
    try:
        groups = re.compile(text).groupindex
    except (re.error, OverflowError, RecursionError) as error:
        raise UsageError(f"--pattern {text!r} is not a regular expression: {error}") from None
    if not groups:
        raise UsageError(f"--pattern {text!r} names no metric; add a named group, {example}")
