"""Signals and terminals."""

import fcntl
import os
import pty
import select
import signal
import struct
import subprocess
import sys
import termios
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from support import EXPLOG, TIMEOUT, events, rows, wait_for, write

# A signal that goes through explog and comes back shows that it has dealt with those before.
ROUND_TRIP = """
    import os, signal, time
    def round_trip(number):
        back = []
        signal.signal(number, lambda *_: back.append(1))
        for count in (1, 2):  # Explog may handle the first before an earlier signal.
            os.kill(os.getppid(), number)
            while len(back) < count:
                time.sleep(0.01)
"""
HANDLES = f"""{ROUND_TRIP}
    import explog, pathlib, sys
    calls, number = [], int(sys.argv[1])
    signal.signal(number, lambda *_: calls.append(1))
    pathlib.Path("ready").touch()
    while not calls:
        time.sleep(0.01)
    round_trip(signal.SIGABRT if number == signal.SIGALRM else signal.SIGALRM)
    explog.log(calls=len(calls))
"""
WAITS = """
    import explog, pathlib, time
    explog.log(a=1)
    pathlib.Path("ready").touch()
    while not pathlib.Path("go").exists():
        time.sleep(0.01)
    explog.log(b=2)
"""


@contextmanager
def running(source, *arguments, launcher=()):
    command = [*launcher, *EXPLOG, "run", write("t.py", source), *arguments, "--name", "e"]
    with subprocess.Popen(command, start_new_session=True, stderr=subprocess.DEVNULL) as process:
        try:
            wait_for(Path("ready").exists)
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def are_gone(processes):
    def is_gone(process):
        with suppress(psutil.NoSuchProcess):
            return process.status() == psutil.STATUS_ZOMBIE
        return True

    return all(map(is_gone, processes))


@pytest.mark.parametrize(
    ("name", "send"),
    [(name, os.kill) for name in ("TERM", "HUP", "USR1", "USR2", "INT", "ALRM")]
    + [(name, os.killpg) for name in ("TERM", "XCPU", "ABRT", "SEGV", "VTALRM")],
)
def test_the_scripts_handler_runs_once(name, send):
    number = signal.Signals[f"SIG{name}"]
    with running(HANDLES, str(number.value)) as process:
        send(process.pid, number)
        assert process.wait(TIMEOUT) == 0
    assert rows("e.log")[0]["calls"] == 1


@pytest.mark.parametrize(("name", "send"), [("INT", os.kill), ("HUP", os.killpg)])
def test_a_handler_runs_once_for_a_signal_that_the_shell_ignores(name, send):
    """As after `nohup`, or `&` in a batch script."""
    number, shell = signal.Signals[f"SIG{name}"], ["sh", "-c", f'trap "" {name}; exec "$@"', "sh"]
    with running(HANDLES, str(number.value), launcher=shell) as process:
        send(process.pid, number)
        assert process.wait(TIMEOUT) == 0
    assert rows("e.log")[0]["calls"] == 1


def test_a_signal_to_the_group_is_not_repeated_if_another_to_explog_is_handled_first():
    """Python runs the handlers of signals that are pending together in the order of numbers."""
    source = "\n    import signal; signal.signal(signal.SIGHUP, lambda *_: None)" + HANDLES
    with running(source, str(signal.SIGTERM.value)) as process:
        process.send_signal(signal.SIGSTOP)
        wait_for(lambda: psutil.Process(process.pid).status() == psutil.STATUS_STOPPED)
        os.killpg(process.pid, signal.SIGTERM)
        process.send_signal(signal.SIGHUP)
        process.send_signal(signal.SIGCONT)
        assert process.wait(TIMEOUT) == 0
    assert rows("e.log")[0]["calls"] == 1


def signal_each_process(pid, number):
    for process in [top := psutil.Process(pid), *top.children(recursive=True)]:
        process.send_signal(number)


def signal_those_that_name_the_script(pid, number):
    """As `pkill -f t.py` would, within this job."""
    for process in [top := psutil.Process(pid), *top.children(recursive=True)]:
        if "t.py" in " ".join(process.cmdline()):
            process.send_signal(number)


@pytest.mark.parametrize(
    "send", [os.kill, os.killpg, signal_each_process, signal_those_that_name_the_script]
)
def test_a_script_in_a_group_of_its_own_gets_each_signal_once(send):
    with running("\n    import os; os.setpgrp()" + HANDLES, str(signal.SIGTERM.value)) as process:
        send(process.pid, signal.SIGTERM)
        assert process.wait(TIMEOUT) == 0
    assert rows("e.log")[0]["calls"] == 1


def test_without_a_handler_the_signal_ends_everything():
    with running(WAITS) as process:
        children = psutil.Process(process.pid).children(recursive=True)
        process.terminate()
        assert process.wait(TIMEOUT) == 143
        assert are_gone(children)
    (end,) = events("e.log", "end")
    assert (end["status"], end["signal"], len(rows("e.log"))) == ("killed", "SIGTERM", 1)


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_nohup_still_holds(send):
    source = f"{ROUND_TRIP}{WAITS}    round_trip(signal.SIGALRM)"
    with running(source, launcher=["nohup"]) as process:
        send(process.pid, signal.SIGHUP)
        Path("go").touch()
        assert process.wait(TIMEOUT) == 0


def test_a_script_outlives_its_killed_supervisor_and_ends_the_log_itself():
    with running(WAITS) as process:
        children = psutil.Process(process.pid).children(recursive=True)
        process.kill()
        process.wait()
        Path("go").touch()
        wait_for(lambda: are_gone(children))
    assert len(rows("e.log")) == 2
    assert [end["status"] for end in events("e.log", "end")] == ["finished"]
    assert Path("e.log").read_text().count("\ntime_spent,") == 1


class Terminal:
    def __init__(self, source, command=None):
        write("t.py", source)
        self.shown = ""
        self._fd, theirs = pty.openpty()
        fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 31, 97, 0, 0))
        self.process = subprocess.Popen(
            command or [*EXPLOG, "run", "t.py", "--name", "e"],
            **dict.fromkeys(["stdin", "stdout", "stderr"], theirs),
            start_new_session=True,
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
        )
        os.close(theirs)

    def type_after(self, prompt, keys):
        while prompt not in self.shown:
            assert select.select([self._fd], [], [], TIMEOUT)[0], self.shown
            self.shown += os.read(self._fd, 4096).decode(errors="replace")
        os.write(self._fd, keys.encode())

    def finish(self):
        with suppress(OSError):
            while data := os.read(self._fd, 4096):
                self.shown += data.decode(errors="replace")
        os.close(self._fd)
        return self.process.wait(TIMEOUT)


def test_ctrl_c_interrupts_once_and_the_summary_follows():
    terminal = Terminal(f"""{ROUND_TRIP}
    import explog
    try:
        print("training")
        time.sleep(100)
    except KeyboardInterrupt:
        round_trip(signal.SIGALRM)
        explog.log(saved=1)
    """)
    terminal.type_after("training", "\x03")
    assert terminal.finish() == 0
    assert rows("e.log")[0]["saved"] == 1
    assert "killed" in terminal.shown


def test_the_script_has_the_terminal():
    terminal = Terminal("""
        import os, sys
        print(sys.stdout.isatty(), tuple(os.get_terminal_size()), input("name? "))
        breakpoint()
        print("went on")
    """)
    terminal.type_after("name? ", "Ada\n")
    terminal.type_after("(Pdb)", "continue\n")
    assert terminal.finish() == 0
    assert "True (97, 31) Ada" in terminal.shown
    assert "went on" in terminal.shown


def shell(source):
    return Terminal(source, ["env", "PS1=ready$ ", "HISTFILE=", "bash", "--norc", "-i"])


def test_one_ctrl_c_ends_a_shells_loop_of_runs():
    terminal = shell("""
        import sys, time
        print("trial", sys.argv[1])
        time.sleep(100 * (sys.argv[1] == "1"))
    """)
    terminal.type_after("ready$", f"for n in 1 2; do {EXPLOG[0]} run t.py $n --name e; done\n")
    terminal.type_after("trial 1", "\x03")
    terminal.type_after("killed", "exit\n")
    assert terminal.finish() == 130
    assert "trial 2" not in terminal.shown


@pytest.mark.parametrize("wrapper", ["", "timeout 100"])
def test_a_command_in_a_group_of_its_own_is_still_the_shells_job(wrapper):
    terminal = shell(f"""
        import explog, os, signal, time
        explog.log(a=1)
        if not {wrapper!r}:
            os.setpgrp()
        print("hello", input("name? "))
        print("back with", input("again? "))
        signal.signal(signal.SIGINT, lambda *_: os._exit(0))  # `timeout` sends it once more.
        print("training")
        while True:
            time.sleep(0.05)
    """)
    terminal.type_after("ready$", f"{EXPLOG[0]} run -- {wrapper} {sys.executable} t.py\n")
    terminal.type_after("name? ", "Ada\n")
    terminal.type_after("again? ", "\x1a")
    job = psutil.Process(terminal.process.pid).children(recursive=True)
    (script,) = [process for process in job if process.cmdline() == [sys.executable, "t.py"]]
    wait_for(lambda: script.status() == psutil.STATUS_STOPPED)
    terminal.type_after("Stopped", "fg\nBob\n")
    terminal.type_after("training", "\x03")
    terminal.type_after("killed", "exit\n")
    assert terminal.finish() == 0
    assert "hello Ada" in terminal.shown
    assert "back with Bob" in terminal.shown
