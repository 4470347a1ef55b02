"""A run is `finished` only if its training came to its own end."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import explog as api
from support import EXPLOG, TIMEOUT, events, explog, python, summary, wait_for, write

# It waits in step 50 of 100 for a signal, and then takes as many more steps as it is told.
PREEMPTIBLE = """
    import explog, os, pathlib, signal, sys, time
    received = []
    signal.signal(signal.Signals[sys.argv[1]], lambda *_: received.append(1))
    for step in range(1, 51 + int(sys.argv[2])):
        explog.step(samples=8)
        if step == 50:
            pathlib.Path("draft").write_text(str(os.getpid()))
            os.rename("draft", "pid")
            while not received:
                time.sleep(0.01)
    sys.exit(int(sys.argv[3]))
"""
BY_HAND = """
import atexit, explog, signal, sys, threading
log = explog.ModelTrainerLog("e", {}, filename="e.log")
log.log(8, 1)
"""


def to_script(_, number):
    os.kill(int(Path("pid").read_text()), number)


def signalled(command, send, number):
    """Run a command, signal it once it is ready, and return its exit status."""
    words = [*EXPLOG, "run", "--name", "e", *command]
    with subprocess.Popen(words, start_new_session=True, stderr=subprocess.DEVNULL) as process:
        wait_for(Path("pid").exists)
        send(process.pid, number)
        return process.wait(TIMEOUT)


def ending(log="e.log"):
    found = summary(log)
    return found["status"], found["signal"], found["exit_code"]


@pytest.mark.parametrize(
    ("name", "send", "more_steps", "code"),
    [
        ("SIGTERM", os.kill, 0, 0),
        ("SIGTERM", os.killpg, 1, 0),
        ("SIGTERM", to_script, 10, 0),
        ("SIGTERM", to_script, 200, 0),
        ("SIGUSR1", to_script, 0, 255),
    ],
)
def test_a_script_that_leaves_on_a_signal_was_stopped(name, send, more_steps, code):
    command = [write("t.py", PREEMPTIBLE), name, str(more_steps), str(code)]
    assert signalled(command, send, signal.Signals[name]) == code
    assert (ending(), summary("e.log")["steps"]) == (("killed", name, code), 50 + more_steps)


@pytest.mark.parametrize(("code", "status"), [(0, "finished"), (2, "failed")])
def test_a_script_that_trains_on_was_not_stopped(code, status):
    command = [write("t.py", PREEMPTIBLE), "SIGUSR1", "50", str(code)]
    assert signalled(command, os.kill, signal.SIGUSR1) == code
    assert ending() == (status, None, code)
    assert "The script handled SIGUSR1 after step 49, and trained on." in summary("e.log")["notes"]


@pytest.mark.parametrize(("seconds", "status"), [(10, "killed"), (200, "finished")])
def test_training_for_longer_than_any_notice_is_training_on(seconds, status, monkeypatch):
    # The signal has a moment on this clock, which later tests must not see.
    monkeypatch.setattr("explog.logging_core.exiting._last_signal", None)
    now = [0]
    for clock in ("time", "explog.logging_core.api.model_trainer_log"):
        monkeypatch.setattr(f"{clock}.perf_counter_ns", lambda: now[0])
    with api.ModelTrainerLog("e", {}, filename="e.log") as log:
        for step in range(1, 111):
            now[0] += seconds * 10**9
            log.log(step, step)
            if step == 100:
                with pytest.raises(KeyboardInterrupt):
                    signal.raise_signal(signal.SIGINT)
    assert summary("e.log")["status"] == status


@pytest.mark.parametrize("send", [os.kill, to_script])
def test_a_launcher_may_stop_its_worker_without_a_signal(send):
    worker = """
        import explog, os, pathlib, time
        explog.step()
        pathlib.Path("draft").write_text(str(os.getppid()))
        os.rename("draft", "pid")
        while not os.path.exists("stop"):
            time.sleep(0.01)
    """
    launcher = f"""
        import pathlib, signal, subprocess, sys
        signal.signal(signal.SIGTERM, lambda *_: pathlib.Path("stop").touch())
        subprocess.run([sys.executable, {write("worker.py", worker)!r}])
    """
    assert signalled([write("t.py", launcher)], send, signal.SIGTERM) == 0
    assert ending() == ("killed", "SIGTERM", 0)


def test_a_signal_that_gevent_handles_in_c_stops_the_run():
    source = """
        import gevent.monkey; gevent.monkey.patch_all()
        import explog, gevent.event, pathlib, signal
        stop = gevent.event.Event()
        gevent.signal_handler(signal.SIGTERM, stop.set)
        explog.step()
        pathlib.Path("pid").touch()
        stop.wait(100)
    """
    assert signalled([write("t.py", source)], os.kill, signal.SIGTERM) == 0
    assert ending() == ("killed", "SIGTERM", 0)


def test_lightning_exits_with_0_when_it_is_preempted():
    source = """
        import lightning, signal, torch
        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.weight = torch.nn.Parameter(torch.ones(2))
            def training_step(self, batch):
                if self.global_step == 2:
                    signal.raise_signal(signal.SIGTERM)
                return (batch * self.weight).sum()
            def configure_optimizers(self):
                return torch.optim.SGD([self.weight], 0.1)
        trainer = lightning.Trainer(max_epochs=9, logger=False, enable_checkpointing=False)
        trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(20, 2), 2))
    """
    stderr = explog("run", write("t.py", source), "--name", "e").stderr
    assert ending() == ("killed", "SIGTERM", 0)
    assert "stopped by SIGTERM after step 3" in stderr


def test_trainer_is_stopped_however_long_it_waits_to_act_on_sigterm():
    source = """
        import signal, torch, transformers
        class Model(torch.nn.Linear):
            def forward(self, x):
                if trainer.state.global_step == 1:
                    signal.raise_signal(signal.SIGTERM)
                return {"loss": super().forward(x).square().mean()}
        args = transformers.TrainingArguments(
            "out", max_steps=10**6, enable_jit_checkpoint=True, use_cpu=True, save_strategy="no"
        )
        trainer = transformers.Trainer(Model(2, 1), args, train_dataset=[{"x": torch.ones(2)}] * 80)
        trainer.train()
    """
    explog("run", write("t.py", source), "--name", "e")
    assert ending() == ("killed", "SIGTERM", 0)


def test_ctrl_c_stops_one_trial_of_several():
    source = """
        import signal, torch
        for trial in range(3):
            model = torch.nn.Linear(2, 1)
            optimizer = torch.optim.SGD(model.parameters(), 0.1)
            try:
                for step, batch in enumerate(torch.utils.data.DataLoader(torch.ones(60, 2), 2)):
                    optimizer.zero_grad()
                    model(batch).sum().backward()
                    optimizer.step()
                    if (trial, step) == (1, 20):
                        signal.raise_signal(signal.SIGINT)
            except KeyboardInterrupt:
                pass
        raise SystemExit(1)
    """
    explog("run", write("t.py", source), "--name", "e", status=1)
    statuses = [ending(log)[0] for log in ("e.log", "e-2.log", "e-3.log")]
    assert statuses == ["finished", "killed", "failed"]
    assert not any("SIGINT" in note for note in summary("e-3.log")["notes"])


@pytest.mark.parametrize(
    ("last_line", "expected"),
    [
        ("pass", ("finished", None, 0)),
        ("1 / 0", ("failed", None, 1)),
        ("raise SystemExit(3)", ("failed", None, 3)),
        ("os.kill(os.getpid(), 9)", ("incomplete", None, None)),
    ],
)
def test_a_pipe_does_not_hide_how_the_script_ended(last_line, expected):
    write("t.py", f"import explog, os\nexplog.log(a=1)\n{last_line}")
    explog("run", "--name", "e", "--", "sh", "-c", '"$0" t.py | cat', sys.executable)
    assert ending() == expected


def test_a_second_os_exit_waits_for_the_first_to_write():
    source = """
        import explog, os, signal, time
        class Slow:
            def set_runtime_args(self, args): pass
            def log(self, row):
                os.kill(os.getpid(), signal.SIGTERM)
                time.sleep(0.1)
                open("delivered", "w").close()
        signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
        explog.ModelTrainerLog("e", {}, [Slow()])
        timer = explog.CPUMetric("read")  # Its duration waits for a row, or for the end.
        timer.record_start()
        timer.record_end()
        signal.raise_signal(signal.SIGTERM)
    """
    explog("run", write("t.py", source), "--name", "e")
    assert Path("delivered").exists()
    assert ending() == ("killed", "SIGTERM", 0)


def test_a_pool_may_end_a_worker_whose_training_has_finished():
    source = """
        import explog, multiprocessing, time
        def train():
            explog.log(a=1)
        if __name__ == "__main__":
            pool = multiprocessing.get_context("spawn").Pool(1)
            pool.apply(train)
            pool.apply_async(time.sleep, [100])
            time.sleep(0.2)
            pool.terminate()
    """
    explog("run", write("t.py", source), "--name", "e")
    assert ending() == ("finished", None, 0)


@pytest.mark.parametrize(
    ("lines", "status", "code", "error"),
    [
        ("sys.exit(1)", "failed", 1, None),
        ("raise SystemExit(3)", "failed", 3, None),
        ("sys.exit('no data')", "failed", 1, "no data"),
        ("raise SystemExit(None)", "finished", 0, None),
        ("try: sys.exit(1)\nexcept SystemExit as error: assert error.code", "finished", None, None),
        ("threading.Thread(target=sys.exit, args=[1]).start()", "finished", None, None),
        ("atexit.register(log.close); sys.exit(2)", "failed", 2, None),
        ("try: next(iter(()))\nexcept StopIteration: log.close()", "finished", None, None),
        ("try: {}[1]\nfinally: log.close()", "failed", 1, "KeyError: 1"),
        ("signal.signal(15, lambda *_: sys.exit()); signal.raise_signal(15)", "killed", 0, None),
        ("try: signal.raise_signal(2)\nexcept KeyboardInterrupt: pass", "killed", None, None),
    ],
)
def test_the_ending_of_a_script_that_logs_by_hand(lines, status, code, error):
    python(write("t.py", BY_HAND + lines), status=None)
    (end,) = events("e.log", "end")
    assert (end["status"], end["exit_code"], end.get("error")) == (status, code, error)


@pytest.mark.parametrize(("name", "code"), [("sys.exit", 0), ("sys.exit", 2), ("exit", 2)])
def test_the_exit_function_may_be_looked_up_before_the_log_is_opened(name, code):
    source = f"""
        import sys
        from sys import exit
        import explog
        def main():
            explog.ModelTrainerLog("e", None, filename="e.log").log(8, 1)
            return {code}
        {name}(main())
    """
    python(write("t.py", source), status=code)
    assert ending() == ("failed" if code else "finished", None, code)


def test_a_joined_log_has_failed_though_the_script_catches_the_error():
    source = """
        import contextlib, explog
        with contextlib.suppress(KeyError), explog.ModelTrainerLog("e", {}) as log:
            log.log(8, 1)
            raise KeyError(1)
    """
    explog("run", write("t.py", source), "--name", "e")
    assert (ending()[0], summary("e.log")["error"]) == ("failed", "KeyError: 1")


def test_a_retry_within_an_except_clause_can_finish():
    try:
        raise MemoryError
    except MemoryError:
        api.ModelTrainerLog("e", {}, filename="e.log").close()
    assert ending()[0] == "finished"


def test_a_script_cannot_tell_that_its_signals_are_watched():
    source = """
        import asyncio, faulthandler, signal, sys, traceback
        def handler(number, frame):
            print(frame.f_code.co_name, [each.name for each in traceback.extract_stack()])
            raise ValueError
        async def main():
            asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, print, "in the loop")
            signal.raise_signal(signal.SIGHUP)
            await asyncio.sleep(0.05)
            signal.raise_signal(signal.SIGINT)
            await asyncio.sleep(100)
        def attempt(function, *args):
            try:
                function(*args)
            except BaseException as error:
                frames = traceback.extract_tb(error.__traceback__)
                print(repr(error), [each.name for each in frames])

        signal.signal(signal.SIGUSR1, lambda *_: print("after the stacks"))
        faulthandler.register(signal.SIGUSR1, sys.stdout, all_threads=False, chain=True)
        START
        signal.raise_signal(signal.SIGUSR1)
        print(signal.getsignal(signal.SIGINT) is signal.default_int_handler)
        print(signal.signal(signal.SIGTERM, handler), signal.getsignal(signal.SIGTERM) is handler)
        attempt(signal.raise_signal, signal.SIGTERM)
        attempt(signal.raise_signal, signal.SIGINT)
        attempt(signal.signal, signal.SIGTERM, "no handler")
        attempt(sys.exit, 3)
        attempt(asyncio.run, main())
        print(signal.signal(signal.SIGTERM, signal.SIG_DFL) is handler)
        error = SystemExit(1)
        error.code = 0
        raise error
    """
    plain = python(write("t.py", source.replace("START", "pass"))).stdout
    assert explog("run", "t.py").stdout == plain
    write("t.py", source.replace("START", "__import__('explog').ModelTrainerLog('e', {})"))
    assert python("t.py").stdout == plain


def test_a_block_leaves_the_handlers_as_they_were():
    source = """
        import _signal, explog, signal
        def state():
            return _signal.signal, _signal.getsignal(2), vars(SystemExit)["code"]
        before = state()
        with explog.capture("e"):
            explog.log(a=1)
            try:
                signal.raise_signal(signal.SIGINT)
            except KeyboardInterrupt:
                pass
        with explog.capture("next"), explog.ModelTrainerLog("next", {}):
            pass
        assert state() == before
    """
    python(write("t.py", source))
    assert (ending()[:2], ending("next.log")[:2]) == (("killed", "SIGINT"), ("finished", None))
