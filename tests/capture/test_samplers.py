"""Stack samples find the right line, and the script does not notice them."""

import gc
import sys
import threading
import time

import pytest

import explog as library
from explog.logging_core import threads
from explog.logging_core.sampling import stacks
from explog.logging_core.sampling.stacks import Places, Sample
from support import events, explog, summary, wait_for, write

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="It needs /proc.")

MAIN = ("/p/train.py", 9, "main")
LOOP = ("/v/site-packages/hf/trainer.py", 50, "loop")
NEXT = ("/v/site-packages/torch/utils/data/dataloader.py", 7, "__next__")
RESIZE = ("/v/site-packages/PIL/Image.py", 3, "resize")


@pytest.mark.parametrize(
    ("stack", "sample"),
    [
        (
            [RESIZE, ("/p/d.py", 2, "get"), NEXT],
            [("d.py", 2, "get"), ("PIL/Image.py", 3, "resize")],
        ),
        ([RESIZE, NEXT, ("/p/train.py", 4, "train")], [("PIL/Image.py", 3, "resize")]),
        ([(LOOP[0], 60, "loop")], [("hf/trainer.py", 60, "loop")]),
        ([LOOP], []),
    ],
    ids=["own line", "a library's data set", "a library's loop", "none"],
)
def test_the_call_that_starts_the_training_is_never_the_place(stack, sample):
    places = Places("/p")
    places.add_enclosing([LOOP, MAIN])
    assert places.sample([*stack, MAIN]) == Sample(*sample)


def test_a_line_that_calls_backward_and_then_does_more_is_the_place():
    places = Places("/p")
    places.add_enclosing([line := ("/p/train.py", 4, "train"), MAIN])
    assert places.sample([line, MAIN]) == Sample(("train.py", 4, "train"))


def test_the_gil_changes_hands_quickly_just_before_a_look_and_the_script_cannot_tell(monkeypatch):
    """Or Python code would be blamed on the call that next releases the GIL."""
    real, usual, now, sleeps = sys.getswitchinterval, sys.getswitchinterval(), [0.0], []

    def sleep(seconds):
        now[0] += seconds
        sleeps.append((round(seconds, 3), real() < usual / 10, sys.getswitchinterval()))

    monkeypatch.setattr(stacks, "idle", sleep)
    monkeypatch.setattr(stacks, "monotonic", lambda: now[0])
    stacks.wait_for_look(0)
    assert sleeps == [(0.047, False, usual), (0.006, True, usual)]
    assert (sys.getswitchinterval, sys.getswitchinterval()) == (real, usual)


def test_no_frame_is_held_at_a_moment_when_its_thread_could_run_on():
    """A thread can lose the GIL between any two instructions, and at no other time."""
    ready, done, counts = threading.Event(), threading.Event(), set()

    def _wrapped_call_impl(self):
        self.frame = sys._getframe()
        ready.set()
        done.wait()

    def at_each_instruction(frame, event, _):
        frame.f_trace_opcodes = True
        counts.add(sys.getrefcount(thread.frame))
        return at_each_instruction

    thread, modules, tracer = threading.Thread(), [], sys.gettrace()
    thread.run = lambda: _wrapped_call_impl(thread)
    thread.start()
    ready.wait()
    sys.settrace(at_each_instruction)
    try:
        stack = stacks.stack_of(thread.ident, modules)
    finally:
        sys.settrace(tracer)
        done.set()
    assert "_wrapped_call_impl" in [function for _, _, function in stack]
    assert [module() for module in modules] == [thread]
    assert len(counts) == 1


def test_garbage_is_not_collected_while_a_hidden_thread_works():
    finalized, seen, seen_by_other = [], [], []
    wait_for(lambda: gc.get_threshold()[0] != threads._DEFERRED)
    usual = gc.get_threshold()

    class Cycle:
        def __del__(self):
            finalized.append(threading.get_ident())

    def work():
        threads.idle(0)
        threads.start_hidden_thread(lambda: seen_by_other.append(threads.idle(0)))
        wait_for(lambda: seen_by_other)  # Another thread's end must not allow a collection.
        time.sleep(0.01)
        cycle = Cycle()
        cycle.itself = cycle
        del cycle
        seen.append([[] for _ in range(2 * usual[0])])

    gc.collect()
    threads.start_hidden_thread(work)
    wait_for(lambda: seen and gc.get_threshold() == usual)
    gc.collect()
    assert finalized == [threading.get_ident()]


def test_a_script_that_gevent_has_patched_keeps_its_signals():
    source = """
        from gevent import monkey; monkey.patch_all()
        import explog, signal, time
        for _ in range(3):
            explog.step()
            time.sleep(0.01)  # Any greenlet runs now.
        print(signal.pthread_sigmask(signal.SIG_BLOCK, []))
    """
    command = f"{sys.executable} {write('t.py', source)}; true"
    assert explog("run", "--", "sh", "-c", command).stdout == "set()\n"


def test_a_layer_is_named_by_its_place_in_the_model():
    from torch import nn

    class Probe(nn.Module):
        def forward(self, _):
            stacks.stack_of(threading.get_ident(), modules := [])
            return stacks.layer_of(modules)

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = nn.ModuleList([nn.Identity(), nn.Sequential(nn.Identity(), Probe())])

        def forward(self, x):
            return self.blocks[1](x)

    wrapper = nn.Sequential()
    wrapper.module = Net()
    assert Net()(0) == wrapper(0) == ("Net.blocks.1.1", "Probe")
    assert Probe()(0) is None


@linux_only
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_are_sampled_timed_and_measured_from_before_the_first_step(method):
    write(
        "t.py",
        """
        import ctypes, explog, os, pathlib, sys, time, torch
        vars(os).pop("memfd_create", None)  # As under a Python that was built for an old glibc.
        def hang():
            log = pathlib.Path("e.log")
            while not (log.exists() and '"stall"' in log.read_text()):
                assert ctypes.PyDLL(None).sleep(4) == 0  # It holds the GIL, and is not cut short.
        @explog.timer("warp")
        def warp(): time.sleep(0.04)
        class Data(torch.utils.data.Dataset):
            def __len__(self): return 50
            def __getitem__(self, index):
                if index == 0 and sys.argv[1] == "fork": hang()
                warp()
                return torch.ones(4)
        if __name__ == "__main__":
            model = torch.nn.Linear(4, 1)
            options = {"num_workers": 1, "multiprocessing_context": sys.argv[1]}
            for batch in torch.utils.data.DataLoader(Data(), persistent_workers=True, **options):
                model(batch).sum().backward()
        """,
    )
    patience = 1 if method == "fork" else 1000
    explog("run", "--stall-after", patience, "--name", "e", "t.py", method)
    summary = library.read("e.log").summary
    found = {finding.kind: finding for finding in summary.findings}
    assert found["input_bound"].location.function == "warp"
    assert summary.metrics["timer/warp"].count == 50
    assert 0 < summary.metrics["sys/worker_bytes"].max < summary.metrics["sys/rss_bytes"].max
    if method == "fork":
        stall = events("e.log", "stall")[0]
        assert (stall["step"], stall["location"]["line"], stall["in_worker"]) == (1, 7, True)


@linux_only
def test_a_hang_that_holds_the_gil_is_named_and_no_call_or_signal_is_disturbed():
    write(
        "t.py",
        """
        import ctypes, explog, os, pathlib, signal, time
        def hang():
            while '"stall"' not in pathlib.Path("e.log").read_text():
                assert ctypes.PyDLL(None).sleep(4) == 0
        explog.step()
        beats = [f for f in pathlib.Path("/proc/self/fd").iterdir() if "beat" in f.resolve().name]
        while not any(b"limit" in fd.read_bytes() for fd in beats):
            explog.step()
            time.sleep(0.001)
        hang()
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
        os.kill(os.getpid(), signal.SIGUSR1)
        assert signal.sigwait([signal.SIGUSR1]) == signal.SIGUSR1
        for _ in range(3): explog.step()
        """,
    )
    stderr = explog("run", "--stall-after", "1", "t.py", "--name", "e").stderr
    assert "the script is at t.py:5 in hang" in stderr
    found = library.read("e.log").summary.findings[0]
    assert (found.kind, found.location.function) == ("stall", "hang")
    assert "holds the GIL" in found.evidence


@linux_only
def test_beside_a_script_are_three_processes_and_only_its_log_and_output_change():
    write(
        "t.py",
        """
        import explog, os, pathlib, psutil, time
        def files():
            paths = filter(pathlib.Path.is_file, pathlib.Path().rglob("*"))
            return {path.name: path.read_bytes() for path in paths}
        def train():
            kept = files().get("output.txt")
            while files().get("output.txt") == kept:
                explog.step()
                print("working", flush=True)
                time.sleep(0.05)
        train()
        before = files()
        train(), train()
        changed = sorted(name for name, data in files().items() if before.get(name) != data)
        print(len(psutil.Process(os.getppid()).children(recursive=True)), *changed)
        """,
    )
    last = explog("run", "--name=e", "t.py").stdout.splitlines()[-1]
    assert last == "3 e.log output.txt"  # The script, and two beside the supervisor.


def test_the_time_in_a_models_other_forward_method_is_not_outside_the_model():
    script = """
        import time, torch

        class Net(torch.nn.Linear):
            def forward_features(self, x):
                time.sleep(0.03)
                return self(x)

        model = Net(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for _ in range(60):
            optimizer.zero_grad()
            model.forward_features(torch.ones(2, 4)).sum().backward()
            optimizer.step()
    """
    explog("run", "--name=e", write("t.py", script))
    assert any("untimed_forward" in event["phases"] for event in events("e.log", "hotspots"))
    assert "untimed" not in [finding["kind"] for finding in summary("e.log")["findings"]]
