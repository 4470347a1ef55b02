"""Lets a script write its own `train.log` beside a run named `train`.

Just before the script opens that file for writing, or starts a shell that will, the run's log goes
to its spare name. An audit hook would need no patch, but is also called for every `id()` of a step.
"""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from explog.logging_core.guard import Guard

# What follows `>`, `tee` or `VARIABLE=` in a shell's text.
_TARGETS = r"""(?:>[|&]?\s*|(?<![^\s;])\w+=)([^\s;|&<>()]+)|\btee\s([^\n;|&<>()]+)"""
_MAX_SHELL_SCRIPT_BYTES = 10**6


class OwnLogFile:
    """Watches for writes to the path of a log, or of another rank or trial of its name."""

    def __init__(self, log: str) -> None:
        self._folder, name = os.path.split(log)
        self.stem = name.removesuffix(".log").removesuffix(".explog")
        self._guard = Guard(f"{name} could not make way for the script's own file")

    def will_open(self, file: Any = None, mode: Any = "r", *_: Any, **__: Any) -> None:
        writes = isinstance(mode, str) and mode.strip("rbt+")
        is_path = writes and isinstance(file, str | bytes | os.PathLike)
        if is_path and (path := os.fsdecode(file)).endswith(".log"):
            self._will_write(path)

    def will_open_descriptor(self, path: Any = None, flags: Any = 0, *_: Any, **__: Any) -> None:
        """explog opens its own logs this way too, but never to empty them."""
        if isinstance(flags, int) and flags & os.O_TRUNC:
            self.will_open(path, "w")

    def will_run(self, command: Any = (), *_: Any, **__: Any) -> None:
        with suppress(TypeError):  # The call itself says what is wrong with its arguments.
            words = command if isinstance(command, list | tuple) else [command]
            for path in shell_targets(list(map(os.fsdecode, words))):
                self._will_write(path)

    def will_spawn(self, popen: Any, command: Any, *_: Any, **__: Any) -> None:
        self.will_run(command)

    def _will_write(self, path: str) -> None:
        place, name = os.path.split(path)
        is_named_alike = re.fullmatch(rf"{re.escape(self.stem)}(-\d+)?(\.rank\d+)?\.log", name)
        if is_named_alike and os.path.isfile(path) and _is_same_folder(place, self._folder):
            from pathlib import Path

            from explog.logging_core.log.opening import give_way

            with self._guard:
                give_way(Path(self._folder, name))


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
