"""Runs the command so that signals and the terminal reach it as they would without explog."""

import os
import select
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from types import FrameType
from typing import Any

from explog.logging_core.errors import UsageError
from explog.logging_core.exiting import STOP_SIGNALS, Signalled

PASSED_ON = {*STOP_SIGNALS, signal.SIGALRM, signal.SIGABRT}
"""The signals that people, schedulers and watchdogs send to a job's first process."""
WITNESS_WAIT = 0.2
"""Long enough for a scheduler that signals the processes of a job one by one."""

_ANSWER_WAIT = 2.0
_NOT_FATAL = ("CHLD", "CONT", "URG", "WINCH", "INFO", "TSTP", "TTIN", "TTOU")
_LEFT_ALONE = {getattr(signal, f"SIG{name}", 0) for name in (*_NOT_FATAL, "KILL", "STOP")}
# Sent to the whole group, these are the command's to deal with, and must not end explog.
_OUTLASTED = signal.valid_signals() - PASSED_ON - _LEFT_ALONE
# Nothing announces a change of group. Most commands make theirs at once, and many end soon.
_FIRST_PAUSE = 0.005
_LONGEST_PAUSE = 0.05


class Child:
    """The command, with this process's terminal, process group and open files.

    Ctrl-C, `timeout` and schedulers signal the whole group, the command included, while `kill`
    signals explog alone. Only the second kind must be passed on, and a handler cannot tell them
    apart. So an idle shell stands by in the group: if it dies too, the command has its signal.
    """

    def __init__(self, command: Sequence[str], environment: Mapping[str, str]) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._early: list[int] = []
        self._waiting: list[int] = []
        self._passing = threading.Lock()
        self.signalled: Signalled | None = None
        """The latest stop signal that came here, and so reached the command."""
        self.went_beyond_group: Callable[[int], bool] = lambda number: False
        """Tells whether a signal went to every process, as from `pkill`, and so also to a command
        that has left the group."""
        self._ignored = {s for s in PASSED_ON if signal.getsignal(s) == signal.SIG_IGN}
        _handle(PASSED_ON, self._pass_on)
        self._witness = _Witness(command)
        # The command inherits what is ignored here, as under nohup. It may set a handler all the
        # same, so these signals are passed on like any other.
        _handle(self._ignored, signal.SIG_IGN)
        try:
            self._process = subprocess.Popen(command, env=environment, close_fds=False)
        except OSError as error:
            self._witness.dismiss()
            raise UsageError(f"cannot start {command[0]}: {error.strerror}") from None
        self.pid = self._process.pid
        self._job = _JobControl(self.pid)
        _handle(self._ignored, self._pass_on)
        _handle(_OUTLASTED, signal.SIG_IGN)
        for early in self._early:
            os.kill(self.pid, early)

    def wait(self) -> int:
        """Return the exit status, or minus the signal that killed the command."""
        assert self._process is not None
        self._process.returncode = status = self._job.wait()
        self._witness.dismiss()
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
        # One at a time: a handler that interrupts another would use up its wait for a witness.
        self._waiting.append(number)
        while self._waiting and self._passing.acquire(blocking=False):
            try:
                if self._waiting:
                    self._send_unless_it_has(self._waiting.pop(0))
            finally:
                self._passing.release()

    def _send_unless_it_has(self, number: int) -> None:
        with suppress(OSError):  # The command may have just ended.
            if not self._witness.got(number):
                os.kill(self.pid, number)
            elif self._job.has_own_group() and not self.went_beyond_group(number):
                os.killpg(os.getpgid(self.pid), number)


def _handle(numbers: Iterable[int], handler: Any) -> None:
    for number in numbers:
        with suppress(OSError):  # Valgrind and emulators keep a signal for themselves.
            signal.signal(number, handler)


class _Witness:
    """An idle shell that dies of any signal, and is then replaced."""

    def __init__(self, command: Sequence[str]) -> None:
        self._command = command
        self._shell = self._start()
        self._deaths: set[int] = set()
        """The signals of which it has died, until each is asked about."""

    def got(self, number: int) -> bool:
        if number not in self._deaths:
            self._wait_for_death()
        has_got = number in self._deaths
        self._deaths.discard(number)
        return has_got

    def dismiss(self) -> None:
        self._shell.kill()
        self._shell.communicate()

    def _wait_for_death(self) -> None:
        shell = self._shell
        with suppress(subprocess.TimeoutExpired):
            shell.wait(WITNESS_WAIT)
        if shell.returncode is None and not _answers(shell):
            with suppress(subprocess.TimeoutExpired):
                shell.wait(_ANSWER_WAIT)
        if shell.returncode is not None:
            self._deaths.add(-shell.returncode)
            self._shell = self._start()

    def _start(self) -> "subprocess.Popen[bytes]":
        # It carries the command's words, so that `pkill -f train.py` hits it too.
        return subprocess.Popen(
            ["/bin/sh", "-c", "ulimit -c 0; while read _; do echo; done", "explog", *self._command],
            env={},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )


def _answers(shell: "subprocess.Popen[bytes]") -> bool:
    """On a busy machine a witness may be slow to die, but it cannot answer once it has a signal."""
    assert shell.stdin and shell.stdout
    with suppress(OSError):
        os.write(shell.stdin.fileno(), b"\n")
        if select.select([shell.stdout], [], [], _ANSWER_WAIT)[0]:
            return bool(os.read(shell.stdout.fileno(), 1))
    return False


class _JobControl:
    """Gives the terminal to a command that makes a process group of its own, as `timeout` does.

    A shell makes each job the leader of a group, so without explog such a command would stay in
    the foreground. Below explog it really leaves, and explog must act as its shell.
    """

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._terminal = -1
        if os.getpgrp() == os.getpid():
            with suppress(OSError):
                self._terminal = os.open("/dev/tty", os.O_RDONLY | os.O_NONBLOCK)

    def has_own_group(self) -> bool:
        with suppress(OSError):
            return os.getpgid(self._pid) != os.getpgrp()
        return False

    def wait(self) -> int:
        """Return the command's exit status, or minus the signal that killed it.

        It polls, since a signal that another thread receives would not end a blocking wait, and so
        would not be passed on.
        """
        pause, group = _FIRST_PAUSE, 0
        while True:
            if not group and self._terminal >= 0 and self.has_own_group():
                group = self._pid
            changed, status = os.waitpid(self._pid, os.WNOHANG | os.WUNTRACED)
            if changed and not os.WIFSTOPPED(status):
                self._pass_terminal(group, os.getpgrp())
                return os.waitstatus_to_exitcode(status)
            if group:
                self._follow(group, os.WSTOPSIG(status) if changed else 0)
            time.sleep(pause := min(2 * pause, _LONGEST_PAUSE))

    def _follow(self, group: int, stopped_by: int) -> None:
        """Keep the command's group in the foreground, stopped or running as the job is."""
        if self._pass_terminal(os.getpgrp(), group):
            _resume(group)  # It may have been stopped for using the terminal before it had it.
        elif stopped_by in (signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU):
            os.killpg(0, stopped_by)  # The shell sees the job stop. This returns at `fg` or `bg`.
            self._pass_terminal(os.getpgrp(), group)
            _resume(group)

    def _pass_terminal(self, owner: int, heir: int) -> bool:
        # A process in the background is stopped for this, unless it blocks the signal.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTTOU])
        try:
            if is_owner := os.tcgetpgrp(self._terminal) == owner:
                os.tcsetpgrp(self._terminal, heir)
            return is_owner
        except OSError:  # The terminal has hung up, or the command is in another session.
            return False
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _resume(group: int) -> None:
    with suppress(OSError):
        os.killpg(group, signal.SIGCONT)
