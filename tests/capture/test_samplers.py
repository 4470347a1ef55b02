"""Stack samples find the right line, and the script does not notice them."""

import sys
import threading
import time
from collections import Counter

import pytest

import explog as library
from explog.logging_core.sampling import stacks
from explog.logging_core.sampling.places import Places, Sample
from support import events, explog, write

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


def test_python_code_is_not_blamed_on_the_call_that_next_releases_the_gil(monkeypatch):
    monkeypatch.setattr(stacks, "_FIRST_INTERVAL", 0.0113)
    seen, main, usual = Counter(), threading.get_ident(), sys.getswitchinterval()

    def sample():
        for _ in range(60):
            stacks.wait_for_look(0)
            seen[any(f.f_code.co_name == "compute" for f in stacks.frames_of(main))] += 1

    def compute():
        until = time.thread_time() + 0.003
        while time.thread_time() < until:
            assert sys.getswitchinterval() == usual

    (sampler := threading.Thread(target=sample)).start()
    while sampler.is_alive():
        compute()
        time.sleep(0)
    assert seen[True] >= 20
    assert (sys.getswitchinterval, sys.getswitchinterval()) == (stacks._get_interval, usual)


def test_a_layer_is_named_by_its_place_in_the_model():
    from torch import nn

    class Probe(nn.Module):
        def forward(self, _):
            return stacks.layer_of(stacks.frames_of(threading.get_ident()))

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
        while not list(pathlib.Path(".explog").rglob("*.trainer")):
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
