"""What one process learns of another's sampler: a loader's workers, and a script that hangs.

Each sampling thread keeps its latest beat in a piece of memory that others read through `/proc`.

While C code holds the GIL, no Python thread runs. Another process then sends a signal to the
sampling thread alone, so that the script's own calls are not interrupted, and `faulthandler` writes
the stacks behind the beat. That is safe only because they stand still, which the sender makes sure
of first.
"""

import codecs
import faulthandler
import functools
import json
import mmap
import os
import re
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any

from explog.logging_core.guard import say
from explog.logging_core.log.events import Stall
from explog.logging_core.log.writer import LogWriter, secondary_writer
from explog.logging_core.runs.settings import Settings
from explog.logging_core.sampling import stacks
from explog.logging_core.sampling.resources import multiprocessing_children
from explog.logging_core.sampling.stacks import Place, Places, Sample
from explog.logging_core.threads import idle, start_sampler

if TYPE_CHECKING:
    from typing_extensions import Unpack

Beat = dict[str, Any]

_HAS_PROC = sys.platform == "linux"
DUMP_SIGNAL = signal.SIGRTMAX - 3 if sys.platform == "linux" else 0
"""A thread that beats must leave this signal unblocked."""

_WORKER = "worker"
_CLOSE_ON_EXEC = 1
_BEAT_BYTES = 4096
_FIRST_BEAT_SECONDS = 0.1
# A process that has no beat is searched for one ever more rarely, but at least this often.
_SEARCH_SECONDS = 2.0
# A thread that waits for the GIL wakes every 5 ms. One that is stopped, or blocked, does not.
_CHECK_SECONDS = 0.5
_WAKINGS = 10

_said: set[Path] = set()
"""The logs of which a stall has been said."""


class Heartbeat:
    """Construct it on the thread that is sampled, and call `beat` on the one that samples."""

    def __init__(self, settings: Settings, kind: str | None = None) -> None:
        """The `kind` of a training process is its supervisor's token."""
        self._kind = kind or settings.supervisor
        self._memory = _own_memory(os.getpid(), None if _HAS_PROC else settings.folder)

    def beat(self, thread: int | None, **fields: Any) -> None:
        fields |= {"kind": self._kind, "time": time.monotonic(), "pid": os.getpid()}
        fields |= {"thread": thread, "sampler": threading.get_native_id()}
        self._write(json.dumps(fields | {"can_dump": _is_signal_free()}).encode())

    def stop(self) -> None:
        self._write(b"")

    def _write(self, data: bytes) -> None:
        if self._memory is not None:
            self._memory[:] = data[:_BEAT_BYTES].ljust(_BEAT_BYTES)


@functools.cache  # It is never closed, since the script may have reused its descriptor.
def _own_memory(pid: int, folder: Path | None) -> mmap.mmap | None:
    """Without `/proc`, as on macOS, other processes need a file in `folder` to find it by."""
    with suppress(OSError, AttributeError, ImportError):
        if folder is None:
            file = _file_in_memory(_name(pid))
        else:
            file = os.open(folder / _name(pid), os.O_RDWR | os.O_CREAT, 0o600)
        os.write(file, b" " * _BEAT_BYTES)
        if _is_signal_free():
            faulthandler.register(DUMP_SIGNAL, file)
        return mmap.mmap(file, _BEAT_BYTES)
    return None


def _name(pid: int) -> str:
    return f"explog-{pid}.beat"


def _file_in_memory(name: str) -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create(name)
    import ctypes  # Pythons built for an old glibc, such as conda's, lack that function.

    descriptor: int = ctypes.CDLL(None).memfd_create(name.encode(), _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError("memfd_create failed")
    return descriptor


def _is_signal_free() -> bool:
    """Python does not see faulthandler's handler, but it sees any of the script's."""
    return bool(DUMP_SIGNAL) and signal.getsignal(DUMP_SIGNAL) == signal.SIG_DFL


class _Beats:
    """Reads the beats of one kind that other processes on this host have left."""

    def __init__(self, settings: Settings, kind: str, pids: Callable[[], Iterable[int]]) -> None:
        self._folder, self._kind, self._pids = settings.folder, kind, pids
        self._files: dict[int, str] = {}
        self._searches: dict[int, tuple[float, float]] = {}
        """When each process was first seen, and when it is next searched."""

    def latest(self) -> list[Beat]:
        pids, now = list(self._pids()), time.monotonic()
        self._searches = {pid: self._searches.get(pid, (now, now)) for pid in pids}
        self._files = {pid: file for pid in pids if (file := self._file_of(pid, now))}
        beats = filter(None, map(self._read, pids))
        return [beat for beat in beats if beat["kind"] == self._kind]

    def frozen_stack(self, beat: Beat) -> list[Place] | None:
        """Return the stack of a process in which the GIL has been held since `beat`, if it has."""
        pid = beat["pid"]
        status, dump = Path(f"/proc/{pid}/task/{beat['sampler']}/status"), Path(self._files[pid])
        with suppress(OSError, ValueError, AttributeError, IndexError, ImportError):
            wakings = int(_field(status, "voluntary_ctxt_switches"))
            idle(_CHECK_SECONDS)
            if int(_field(status, "voluntary_ctxt_switches")) < wakings + _WAKINGS:
                return None
            # The script may have taken the signal or the descriptor for a purpose of its own.
            is_caught = int(_field(status, "SigCgt"), 16) >> (DUMP_SIGNAL - 1) & 1
            if not (is_caught and beat["can_dump"] and beat == self._read(pid)):
                return None
            import ctypes  # Loaded with torch, and so no import in a process that forks workers.

            earlier = dump.stat().st_size
            ctypes.CDLL(None).tgkill(pid, beat["sampler"], DUMP_SIGNAL)
            idle(_CHECK_SECONDS)
            text = dump.read_bytes()[earlier:].decode()
            own = re.split(rf"hread 0x0*{beat['thread']:x} ", text)[1].partition("\n\n")[0]
            lines = re.findall(r'File "(.*)", line (\d+) in (.*)', own)
            return [(_unescaped(file), int(line), _unescaped(name)) for file, line, name in lines]
        return None

    def _file_of(self, pid: int, now: float) -> str | None:
        if not _HAS_PROC:
            return str(self._folder / _name(pid))
        first, due = self._searches[pid]
        if pid in self._files or now < due:
            return self._files.get(pid)
        self._searches[pid] = first, now + min(now - first, _SEARCH_SECONDS)
        with suppress(OSError):
            # The lowest is the one that `faulthandler` writes to, and the other the mapping's copy.
            for number in sorted(map(int, os.listdir(f"/proc/{pid}/fd"))):
                if _is_beat_file(file := f"/proc/{pid}/fd/{number}", pid):
                    return file
        return None

    def _read(self, pid: int) -> Beat | None:
        file = self._files.get(pid)
        if file and (not _HAS_PROC or _is_beat_file(file, pid)):
            with suppress(OSError, ValueError), open(file, "rb", buffering=0) as memory:
                return dict(json.loads(memory.read(_BEAT_BYTES)))  # It may be half written.
        return None


def _is_beat_file(descriptor: str, pid: int) -> bool:
    with suppress(OSError):
        return _name(pid) in os.readlink(descriptor)
    return False


def _field(status: Path, name: str) -> str:
    return status.read_text().split(f"\n{name}:")[1].split()[0]


def _unescaped(text: str) -> str:
    return codecs.unicode_escape_decode(text)[0]


def record_stall(
    writer: LogWriter, who: str, place: Place | None, **stall: "Unpack[Stall]"
) -> None:
    """Write a `stall` event. Rank 0 also says its first at once; others are left to the alerts."""
    writer.event("stall", **stall, location=place and stacks.location(place))
    if who in ("the script", "rank 0") and writer.path not in _said:
        _said.add(writer.path)
        who = f"a loader's worker of {who}" if stall.get("in_worker") else who
        where = f"at {place[0]}:{place[1]} in {place[2]}" if place else "in C code"
        when = f"for {stall['seconds']:.0f} s at step {stall['step']}"
        say(f"training has stood still {when}; {who} is {where}")


def watch_for_held_gil(settings: Settings, pids: Callable[[], Iterable[int]]) -> None:
    """From now on, record the stalls that these training processes cannot record themselves."""
    beats = _Beats(settings, settings.supervisor, pids)
    longest: dict[int, float] = {}
    recorded: dict[int, float] = {}

    def look() -> bool:
        idle(min(settings.stall_after, 1.0))
        for beat in beats.latest():
            pid, pause = beat["pid"], time.monotonic() - beat["time"]
            limit = max(beat["limit"], 4 * longest.get(pid, 0))
            if pause < limit or recorded.get(pid) == beat["time"]:
                continue
            if stack := beats.frozen_stack(beat):
                longest[pid], recorded[pid] = pause, beat["time"]
                place = Places(settings.start_folder).standing_at(stack)
                stall = Stall(step=beat["step"], seconds=pause, elapsed=beat["elapsed"] + pause)
                writer = secondary_writer(Path(beat["log"]))
                record_stall(writer, beat["who"], place, **stall | {"holds_gil": True})
        return True

    start_sampler(look, "a script that hangs with the GIL held is not noticed")


def watch_worker(settings: Settings) -> None:
    """Call it on a worker's main thread, before it loads anything."""
    heartbeat = Heartbeat(settings, _WORKER)
    places = Places(settings.start_folder)
    thread, looks, since = threading.get_ident(), count(), 0.0
    has_begun = threading.Event()

    def look() -> bool:
        nonlocal since
        stack = _at_work(stacks.stack_of(thread))
        since = (since or time.monotonic()) if stack else 0.0
        heartbeat.beat(
            thread,
            sample=places.sample(stack)[:2],
            standing_at=places.standing_at(stack),
            busy_since=since,
        )
        has_begun.set()
        stacks.wait_for_look(next(looks))
        return True

    start_sampler(look, "a DataLoader's worker is not sampled", DUMP_SIGNAL)
    # Without a beat, nobody could find this worker if its first item hangs while holding the GIL.
    has_begun.wait(_FIRST_BEAT_SECONDS)


class Workers:
    """The DataLoader workers of this process, as its sampling thread sees them."""

    def __init__(self, settings: Settings, places: Places) -> None:
        self._beats, self._places = _Beats(settings, _WORKER, multiprocessing_children), places
        self._sampled_at = 0.0

    def sample(self) -> Sample | None:
        """Return where a busy worker was last seen, or None if none was since the last call."""
        found, since = self._beats.latest(), self._sampled_at
        if not found:  # They are still starting, which no line of theirs explains.
            return Sample(span="data")
        self._sampled_at = time.monotonic()
        fresh = [beat for beat in found if beat["busy_since"] and beat["time"] > since]
        places = max(fresh, key=lambda beat: beat["time"])["sample"] if fresh else None
        return Sample(_place(places[0]), _place(places[1]), span="data") if places else None

    def standing_at(self) -> Place | None:
        """Return the line of the worker that has been busy for longest. The others are idle."""
        found = self._beats.latest()
        oldest = min(found, key=lambda beat: beat["time"], default=None)
        if oldest and (stack := self._beats.frozen_stack(oldest)):
            return self._places.standing_at(_at_work(stack))
        busy = (beat for beat in found if beat["busy_since"])
        first = min(busy, key=lambda beat: beat["busy_since"], default=None)
        return _place(first["standing_at"]) if first else None


def _at_work(stack: list[Place]) -> list[Place]:
    """Return the frames inside the worker's loop, or none if it is waiting for work."""
    depth = next((n for n, place in enumerate(stack) if place[2] == "_worker_loop"), 0)
    return [] if not depth or stack[depth - 1][0].endswith("queues.py") else stack[:depth]


def _place(fields: list[object] | None) -> Place | None:
    return tuple(fields) if fields else None  # type: ignore[return-value]
