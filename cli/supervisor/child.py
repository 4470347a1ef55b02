"""Runs the command so that signals reach it exactly as they would without explog."""

import signal
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from types import FrameType

from explog.logging_core.errors import UsageError

_FORWARDED = (
    signal.SIGINT,
    signal.SIGTERM,
    signal.SIGHUP,
    signal.SIGQUIT,
    signal.SIGUSR1,
    signal.SIGUSR2,
)
# Long enough for a scheduler that signals the processes of a job one by one.
_WITNESS_WAIT = 0.2


class Child:
    """The command, with this process's terminal, process group and open files.

    Ctrl-C, `timeout` and schedulers signal the whole group, the command included, while `kill`
    signals explog alone. Only the second kind must be passed on, and a handler cannot tell them
    apart. So an idle shell stands by in the group: if it dies too, the command has its signal.
    """

    def __init__(self, command: Sequence[str], environment: Mapping[str, str]) -> None:
        self._command = command
        self._witness = self._new_witness()
        self._process: subprocess.Popen[bytes] | None = None
        self._early: list[int] = []
        # A signal that is ignored here, as under nohup, stays ignored in the command.
        self._signals = [s for s in _FORWARDED if signal.getsignal(s) != signal.SIG_IGN]
        for number in self._signals:
            signal.signal(number, self._pass_on)
        try:
            self._process = subprocess.Popen(command, env=environment, close_fds=False)
        except OSError as error:
            self._dismiss_witness()
            raise UsageError(f"cannot start {command[0]}: {error.strerror}") from None
        self.pid = self._process.pid
        for early in self._early:
            self._process.send_signal(early)

    def wait(self) -> int:
        """Return the exit status, or minus the signal that killed the command."""
        assert self._process is not None
        status = self._process.wait()
        # Ending the logs is brief and must not be cut short. Ctrl-C may still stop the waiting.
        for number in self._signals:
            signal.signal(number, signal.SIG_IGN)
        self._dismiss_witness()
        return status

    def allow_interrupt(self) -> None:
        if signal.SIGINT in self._signals:
            signal.signal(signal.SIGINT, signal.default_int_handler)

    def _pass_on(self, number: int, frame: FrameType | None) -> None:
        if self._process is None:
            self._early.append(number)
            return
        witness = self._witness
        with suppress(subprocess.TimeoutExpired):
            witness.wait(_WITNESS_WAIT)
        if witness.returncode is not None and witness is self._witness:
            self._witness = self._new_witness()
        if witness.returncode != -number:
            self._process.send_signal(number)

    def _new_witness(self) -> "subprocess.Popen[bytes]":
        # It carries the command's words, so that `pkill -f train.py` counts as the whole group.
        return subprocess.Popen(
            ["/bin/sh", "-c", "ulimit -c 0; read _", "explog", *self._command],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )

    def _dismiss_witness(self) -> None:
        self._witness.kill()
        self._witness.communicate()
