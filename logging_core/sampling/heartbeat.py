"""A small file that each sampling thread rewrites, and the stack of one that no longer can.

While C code holds the GIL, no Python thread runs. Another process then sends a signal to the
sampling thread alone, so that the script's own calls are not interrupted, and `faulthandler` writes
the stacks. That is safe only because they stand still, which the sender makes sure of first.
"""

import codecs
import faulthandler
import json
import os
import re
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from explog.logging_core.guard import Guard
from explog.logging_core.sampling.stacks import Place
from explog.logging_core.threads import start_hidden_thread

Beat = dict[str, Any]

_SIGNAL = signal.SIGRTMAX - 3 if sys.platform == "linux" else 0
_DUMP_NAME = "explog-stacks"
_CLOSE_ON_EXEC = 1
_BEAT_BYTES = 2000
# A thread that waits for the GIL wakes every 5 ms. One that is stopped, or blocked, does not.
_CHECK_SECONDS = 0.5
_WAKINGS = 10

_dump: int | None = None


def start_sampler(look: Callable[[], bool], lost: str) -> None:
    """Call `look` on a hidden thread for as long as it returns True."""

    def loop() -> None:
        # The kernel must not pick this thread for a signal that the script blocks, to wait for it.
        faults = {signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL}
        signal.pthread_sigmask(signal.SIG_SETMASK, signal.valid_signals() - faults - {_SIGNAL})
        with Guard(lost):
            while look():
                pass

    with suppress(RuntimeError):  # The system allows no more threads.
        start_hidden_thread(loop)


class Heartbeat:
    """Construct it on the thread that is sampled, and call `beat` on the one that samples."""

    def __init__(self, folder: Path, kind: str) -> None:
        global _dump
        self._path = folder / f"{os.uname().nodename}.{os.getpid()}.{kind}"
        if _dump is None and _is_signal_free():  # A forked child shares its parent's file.
            with suppress(OSError, AttributeError, ImportError):
                _dump = _file_in_memory()
                faulthandler.register(_SIGNAL, _dump)

    def beat(self, thread: int | None, **fields: Any) -> None:
        dump = _dump if _is_signal_free() else None
        fields |= {"time": time.monotonic(), "pid": os.getpid(), "thread": thread}
        fields |= {"sampler": threading.get_native_id(), "dump": dump}
        flags = os.O_WRONLY | os.O_CREAT  # Truncating it would show readers an empty file.
        with suppress(OSError), open(os.open(self._path, flags, 0o600), "wb", buffering=0) as file:
            file.write(json.dumps(fields).ljust(_BEAT_BYTES).encode())

    def remove(self) -> None:
        with suppress(OSError):
            self._path.unlink()


def beats(folder: Path, kind: str) -> list[Beat]:
    """Return the latest beats of this host's living processes, and delete those of the dead."""
    found, host = [], os.uname().nodename
    with suppress(OSError):
        for name in os.listdir(folder):
            if match := re.fullmatch(rf"{re.escape(host)}\.(\d+)\.{kind}", name):
                with suppress(OSError, ValueError):  # It may be half written.
                    try:
                        os.kill(int(match[1]), 0)
                        found.append(json.loads((folder / name).read_bytes()))
                    except ProcessLookupError:
                        (folder / name).unlink()
    return found


def frozen_stack(beat: Beat, folder: Path, kind: str) -> list[Place] | None:
    """Return the stack of a process in which the GIL has been held ever since `beat`, if it has."""
    process = Path(f"/proc/{beat['pid']}")
    status, dump = process / f"task/{beat['sampler']}/status", process / f"fd/{beat['dump']}"
    with suppress(OSError, ValueError, AttributeError, IndexError, ImportError):
        wakings = int(_field(status, "voluntary_ctxt_switches"))
        time.sleep(_CHECK_SECONDS)
        if int(_field(status, "voluntary_ctxt_switches")) < wakings + _WAKINGS:
            return None
        # The script may have taken the signal or the descriptor for a purpose of its own.
        is_caught = int(_field(status, "SigCgt"), 16) >> (_SIGNAL - 1) & 1
        if not (is_caught and _DUMP_NAME in os.readlink(dump) and beat in beats(folder, kind)):
            return None
        import ctypes  # Loaded with torch, and so no import in a process that forks workers.

        earlier = dump.stat().st_size
        ctypes.CDLL(None).tgkill(beat["pid"], beat["sampler"], _SIGNAL)
        time.sleep(_CHECK_SECONDS)
        text = dump.read_bytes()[earlier:].decode()
        own = re.split(rf"hread 0x0*{beat['thread']:x} ", text)[1].partition("\n\n")[0]
        lines = re.findall(r'File "(.*)", line (\d+) in (.*)', own)
        return [(_unescaped(file), int(line), _unescaped(name)) for file, line, name in lines]
    return None


def _file_in_memory() -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create(_DUMP_NAME)
    import ctypes  # Pythons built for an old glibc, such as conda's, lack that function.

    descriptor: int = ctypes.CDLL(None).memfd_create(_DUMP_NAME.encode(), _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError("memfd_create failed")
    return descriptor


def _is_signal_free() -> bool:
    """Python does not see faulthandler's handler, but it sees any of the script's."""
    return bool(_SIGNAL) and signal.getsignal(_SIGNAL) == signal.SIG_DFL


def _field(status: Path, name: str) -> str:
    return status.read_text().split(f"\n{name}:")[1].split()[0]


def _unescaped(text: str) -> str:
    return codecs.unicode_escape_decode(text)[0]
