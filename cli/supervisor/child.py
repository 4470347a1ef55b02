"""Runs the command so that signals reach it exactly as they would without explog."""

import os
import signal
import subprocess
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from types import FrameType
from typing import Any

from explog.cli.supervisor.job_control import JobControl
from explog.logging_core.errors import UsageError
from explog.logging_core.exiting import STOP_SIGNALS, Signalled


def _signals(names: str) -> set[int]:
    return {getattr(signal, f"SIG{name}", 0) for name in names.split()} - {0}


# A handler would return to the instruction that caused a real fault, and so repeat it for ever.
_FAULTS = _signals("SEGV BUS FPE ILL")
_HARMLESS = _signals("CHLD CONT URG WINCH INFO TSTP TTIN TTOU")
# Python ignores these, and raises an error from the write that has caused one.
_FAILED_WRITES = _signals("PIPE XFSZ")
_FORWARDED = signal.valid_signals() - _FAULTS - _HARMLESS - _FAILED_WRITES - _signals("KILL STOP")
# Long enough for a scheduler that signals the processes of a job one by one.
_WITNESS_WAIT = 0.2


class Child:
    """The command, with this process's terminal, process group and open files.

    Ctrl-C, `timeout` and schedulers signal the whole group, the command included, while `kill`
    signals explog alone. Only the second kind must be passed on, and a handler cannot tell them
    apart. So an idle shell stands by in the group: if it dies too, the command has its signal.

    A command may leave the group. A second shell, outside it, then shows whether a signal went to
    the group alone, or to every process as from `pkill`.
    """

    def __init__(self, command: Sequence[str], environment: Mapping[str, str]) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._early: list[int] = []
        self.signalled: Signalled | None = None
        """The latest stop signal that came here, and so reached the command."""
        self._ignored = {s for s in _FORWARDED if signal.getsignal(s) == signal.SIG_IGN}
        _handle(_FORWARDED, self._pass_on)
        self._inside, self._outside = _Witness(command, True), _Witness(command, False)
        # The command inherits what is ignored here, as under nohup. It may set a handler all the
        # same, so these signals are passed on like any other.
        _handle(self._ignored, signal.SIG_IGN)
        try:
            self._process = subprocess.Popen(command, env=environment, close_fds=False)
        except OSError as error:
            self._dismiss_witnesses()
            raise UsageError(f"cannot start {command[0]}: {error.strerror}") from None
        self.pid = self._process.pid
        self._job = JobControl(self.pid)
        _handle(self._ignored, self._pass_on)
        _handle(_FAULTS, signal.SIG_IGN)
        for early in self._early:
            os.kill(self.pid, early)

    def wait(self) -> int:
        """Return the exit status, or minus the signal that killed the command."""
        assert self._process is not None
        self._process.returncode = status = self._job.wait()
        self._dismiss_witnesses()
        return status

    def allow_interrupt(self) -> None:
        if signal.SIGINT not in self._ignored:
            signal.signal(signal.SIGINT, signal.default_int_handler)

    def forbid_interrupt(self) -> None:
        signal.signal(signal.SIGINT, signal.SIG_IGN)

    def _pass_on(self, number: int, frame: FrameType | None) -> None:
        has_ended = self._process is not None and self._process.returncode is not None
        if has_ended:  # Ending the logs must not be cut short.
            return
        if number in STOP_SIGNALS and number not in self._ignored:
            self.signalled = Signalled(STOP_SIGNALS[number], time.perf_counter_ns())
        if self._process is None:
            self._early.append(number)
            return
        with suppress(OSError):  # The command may have just ended.
            if not self._inside.got(number):
                os.kill(self.pid, number)
            elif self._job.has_own_group() and not self._outside.got(number):
                os.killpg(os.getpgid(self.pid), number)
            else:
                self._outside.got(number, wait=0)

    def _dismiss_witnesses(self) -> None:
        self._inside.dismiss()
        self._outside.dismiss()


def _handle(numbers: Iterable[int], handler: Any) -> None:
    for number in numbers:
        with suppress(OSError):  # Valgrind and emulators keep a signal for themselves.
            signal.signal(number, handler)


class _Witness:
    """An idle shell that dies of any signal, and is then replaced."""

    def __init__(self, command: Sequence[str], in_group: bool) -> None:
        self._command, self._in_group = command, in_group
        self._shell = self._start()

    def got(self, number: int, wait: float = _WITNESS_WAIT) -> bool:
        shell = self._shell
        with suppress(subprocess.TimeoutExpired):
            shell.wait(wait)
        # The handler of a second signal may have replaced it meanwhile.
        if shell.returncode is not None and shell is self._shell:
            self._shell = self._start()
        return shell.returncode == -number

    def dismiss(self) -> None:
        self._shell.kill()
        self._shell.communicate()

    def _start(self) -> "subprocess.Popen[bytes]":
        # It carries the command's words, so that `pkill -f train.py` hits it too.
        return subprocess.Popen(
            ["/bin/sh", "-c", "ulimit -c 0; read _", "explog", *self._command],
            env={},
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=not self._in_group,
        )
