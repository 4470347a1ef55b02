"""Works out from the words after `explog run` what to start."""

import os
import shutil
import sys
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from explog.logging_core.errors import UsageError
from explog.logging_core.guard import say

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
    script, rest = words[0], iter(words[1:])
    if not os.path.exists(script):
        remedy = (
            f"to run a command, put -- before it: explog run -- {script} ..."
            if _find_program(script)
            else "check the path"
        )
        raise UsageError(f"there is no script {script}; {remedy}")
    if os.path.isdir(script) and not os.path.exists(os.path.join(script, "__main__.py")):
        raise UsageError(f"{script} is a folder; name the script in it")
    args: list[str] = []
    taken = []
    for word in rest:
        option, equals, value = word.partition("=")
        if word == "--":
            args += rest
        elif option in _TAKEN:
            if not equals and (value := next(rest, "--")).startswith("--"):
                raise UsageError(f"{option} needs a value; to give it to the script, put -- first")
            taken.append((option, value))
        else:
            if option in own_options:
                say(f"{option} goes to the script; to give it to explog, put it before {script}")
            args.append(word)
    return Launch([choose_python(python), script, *args], Path(script).stem, 2, taken)


def launch_command(words: Sequence[str], python: str | None) -> Launch:
    """Take the `COMMAND...` after a leading `--` as it is."""
    program = _find_program(words[0])
    if program is None and words[0].endswith(".py") and os.path.isfile(words[0]):
        return launch_command([choose_python(python), *words], None)
    if python is not None:
        raise UsageError("--python is for a script; a command after -- names its own program")
    if program is None:
        raise UsageError(f"cannot find the command {words[0]}; check its spelling and your PATH")
    stem, first_argument = Path(words[0]).stem, 1
    for index, word in enumerate(words):
        is_module = index > 0 and words[index - 1] == "-m" and word != "torch.distributed.run"
        if word.endswith(".py") or is_module:
            stem = word.rpartition(".")[2] if is_module else Path(word).stem
            first_argument = index + 1
            break
    return Launch([program, *words[1:]], stem, first_argument, [])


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
