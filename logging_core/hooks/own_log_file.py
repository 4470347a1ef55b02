"""Lets a script write its own `train.log` beside a run named `train`.

Just before the script opens that file for writing, or starts a shell that will, the run's log goes
to its spare name. An audit hook would need no patch, but is also called for every `id()` of a step.
"""

import builtins
import functools
import io
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from explog.logging_core.dynamo import dynamo_skip_recursive
from explog.logging_core.guard import Guard
from explog.logging_core.patching import Patches, transparent

# What follows `>`, `tee` or `VARIABLE=` in a shell's text.
_TARGETS = r"""(?:>[|&]?\s*|(?<![^\s;])\w+=)([^\s;|&<>()]+)|\btee\s([^\n;|&<>()]+)"""
_MAX_SHELL_SCRIPT_BYTES = 10**6


def install(patches: Patches, log: str, experiment_id: str) -> None:
    """Watch for writes to the path of `log`, or of another rank or trial of its name."""
    folder, name = os.path.split(log)
    stem = name.removesuffix(".log").removesuffix(".explog")
    if stem == experiment_id:  # No script can guess such a name.
        return
    guard = Guard(f"{name} could not make way for the script's own file")

    def before_write(path: str) -> None:
        place, name = os.path.split(path)
        is_named_alike = re.fullmatch(rf"{re.escape(stem)}(-\d+)?(\.rank\d+)?\.log", name)
        if is_named_alike and os.path.isfile(path) and _is_same_folder(place, folder):
            from pathlib import Path

            from explog.logging_core.log.opening import give_way

            with guard:
                give_way(Path(folder, name))

    @dynamo_skip_recursive
    def before_open(file: Any = None, mode: Any = "r", *_: Any, **__: Any) -> None:
        writes = isinstance(mode, str) and mode.strip("rbt+")
        is_path = writes and isinstance(file, str | bytes | os.PathLike)
        if is_path and (path := os.fsdecode(file)).endswith(".log"):
            before_write(path)

    @dynamo_skip_recursive
    def before_command(command: Any = (), *_: Any, **__: Any) -> None:
        with suppress(TypeError):  # The call itself says what is wrong with its arguments.
            words = command if isinstance(command, list | tuple) else [command]
            for path in shell_targets(list(map(os.fsdecode, words))):
                before_write(path)

    def patch_popen(subprocess: Any) -> None:
        check = dynamo_skip_recursive(lambda popen, command, *_, **__: before_command(command))
        original = subprocess.Popen._execute_child
        patches.set(subprocess.Popen, "_execute_child", _preceded(original, check))

    is_one_function = builtins.open is io.open
    patches.set(io, "open", _like_builtin(io.open, before_open, "io"))
    own = io.open if is_one_function else _like_builtin(builtins.open, before_open, "builtins")
    patches.set(builtins, "open", own)
    patches.set(os, "system", _like_builtin(os.system, before_command, "os"))
    patches.when_imported("subprocess", patch_popen)


def is_shell_target(log: str, command: Sequence[str]) -> bool:
    """Tell whether a command, or a shell script that it names, shows that it writes this path."""
    folder, name = os.path.split(log)
    targets = map(os.path.split, shell_targets(command))
    return any(other == name and _is_same_folder(place, folder) for place, other in targets)


def shell_targets(command: Sequence[str]) -> Iterator[str]:
    """Yield the `.log` files to which a command, or a shell script that it names, sends output."""
    texts = [" ".join(command)]
    for path in [word for word in texts[0].split() if word.endswith(".sh")]:
        with suppress(OSError, ValueError):
            if os.path.isfile(path):
                with open(path, "rb") as file:
                    texts.append(os.fsdecode(file.read(_MAX_SHELL_SCRIPT_BYTES)))
    for text in texts:
        unquoted = os.path.expandvars(re.sub("['\"]", "", text)) if ".log" in text else ""
        for match in re.finditer(_TARGETS, unquoted):
            words = (match[1] or match[2]).split()
            yield from (os.path.expanduser(word) for word in words if word.endswith(".log"))


def _is_same_folder(place: str, folder: str) -> bool:
    with suppress(OSError, ValueError):
        return os.path.samefile(place or os.curdir, folder)
    return False


def _preceded(original: Callable[..., Any], check: Callable[..., None]) -> Callable[..., Any]:
    @functools.wraps(original)
    @transparent
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        try:
            check(*args, **kwargs)
            return original(*args, **kwargs)
        except BaseException as error:
            # A missing file's traceback must end in the script's own line.
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
            raise

    return wrapper


def _like_builtin(original: Any, check: Callable[..., None], module: str) -> Any:
    """Wrap a built-in function. Unlike a Python function, it stays unbound as a class attribute."""

    class Builtin:
        __call__ = staticmethod(_preceded(original, check))

        def __repr__(self) -> str:
            return repr(original)

        def __reduce__(self) -> str:
            return str(original.__name__)

    wrapper = functools.update_wrapper(Builtin(), original)
    wrapper.__module__ = module  # Where pickle looks it up.
    return wrapper
