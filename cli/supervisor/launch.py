"""Turns the words of `explog run` into the command to start and the settings of its run."""

import os
import re
import shutil
import sys
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from explog.logging_core.errors import UsageError
from explog.logging_core.guard import say
from explog.logging_core.hooks.own_log_file import is_shell_target
from explog.logging_core.log.opening import check_folder, place_for
from explog.logging_core.log.paths import (
    check_name,
    checked_tags,
    find_script,
    new_experiment_id,
    spare_path,
)
from explog.logging_core.masking import mask_command
from explog.logging_core.provenance import git_state
from explog.logging_core.runs.launchers import may_span_nodes
from explog.logging_core.runs.settings import Settings

# Only these are explog's after the script. Adding to them would take an option from some script.
_TAKEN = ("--name", "--sink")


@dataclass(frozen=True)
class Launch:
    command: list[str]
    stem: str
    """The run's name, unless one is given."""
    first_argument: int
    """Where in the command the script's own arguments begin."""
    taken: list[tuple[str, str]]
    """The options for explog, with their values, that stood after the script."""


def launch_script(words: Sequence[str], own_options: Collection[str], python: str | None) -> Launch:
    """Take `SCRIPT [ARG...] [-- ARG...]` apart."""
    script = words[0]
    if not os.path.exists(script):
        remedy = (
            f"to run a command, put -- before it: explog run -- {script} ..."
            if _find_program(script)
            else "check the path"
        )
        raise UsageError(f"there is no script {script}; {remedy}")
    if os.path.isdir(script) and not os.path.exists(os.path.join(script, "__main__.py")):
        raise UsageError(f"{script} is a folder; name the script in it")
    args, taken = _arguments(words, own_options)
    return Launch([choose_python(python), script, *args], Path(script).stem, 2, taken)


def launch_module(words: Sequence[str], own_options: Collection[str], python: str | None) -> Launch:
    """Take the `MODULE [ARG...] [-- ARG...]` after `-m` apart."""
    if "/" in words[0] or (os.path.isfile(words[0]) and words[0].endswith(".py")):
        raise UsageError(f"-m takes a module, as in pkg.train; to run {words[0]}, leave it out")
    args, taken = _arguments(words, own_options)
    command = [choose_python(python), "-m", words[0], *args]
    return Launch(command, *find_script(command), taken)


def _arguments(
    words: Sequence[str], own_options: Collection[str]
) -> tuple[list[str], list[tuple[str, str]]]:
    """Divide the words after a script into its arguments, and the options that explog takes."""
    script, rest = words[0], iter(words[1:])
    args: list[str] = []
    taken = []
    for word in rest:
        option, equals, value = word.partition("=")
        if word == "--":
            args += rest
        elif option in _TAKEN and option in own_options:
            if not equals and (value := next(rest, "--")).startswith("--"):
                raise UsageError(f"{option} needs a value; to give it to the script, put -- first")
            taken.append((option, value))
        else:
            if option in own_options:
                say(f"{option} goes to the script; to give it to explog, put it before {script}")
            args.append(word)
    return args, taken


def launch_command(words: Sequence[str], python: str | None) -> Launch:
    """Take the `COMMAND...` after a leading `--` as it is."""
    program = _find_program(words[0])
    if program is None and words[0].endswith(".py") and os.path.isfile(words[0]):
        return launch_command([choose_python(python), *words], None)
    if python is not None:
        raise UsageError("--python is for a script; a command after -- names its own program")
    if program is None:
        raise UsageError(f"cannot find the command {words[0]}; check its spelling and your PATH")
    return Launch([program, *words[1:]], *find_script(words), [])


def choose_python(given: str | None) -> str:
    """Return `--python` if it is given, else explog's own if that can train, else that on PATH."""
    if given is not None:
        path = os.path.join(given, "bin", "python") if os.path.isdir(given) else given
        if found := shutil.which(path):
            return found
        raise UsageError(f"--python {given} is no program; name a Python, or a venv's folder")
    if not _is_tool_install() and find_spec("torch"):
        return sys.executable
    return shutil.which("python") or shutil.which("python3") or sys.executable


def _is_tool_install() -> bool:
    """Tell whether pipx or uv made this environment for explog alone."""
    prefix = Path(sys.prefix)
    is_marked = any((prefix / mark).exists() for mark in ("pipx_metadata.json", "uv-receipt.toml"))
    return is_marked or prefix.resolve().parent.name.startswith("archive-v")  # Made by `uvx`.


def _find_program(name: str) -> str | None:
    """Look on PATH, and then beside this Python, whose venv may not be activated."""
    return name if shutil.which(name) else shutil.which(name, path=os.path.dirname(sys.executable))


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
