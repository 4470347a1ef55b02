"""Capture changes nothing about training, and a fault in it costs one measurement."""

import re
from pathlib import Path

import pytest

from support import column, explog, python, rows, summary, write
from support.cases import logs_of_cases

SCRIPT = Path(__file__).parent / "scripts/unchanged.py"


@pytest.fixture(scope="module")
def captured(tmp_path_factory):
    folder = tmp_path_factory.mktemp("captured")
    patient = "--stall-after=1e9"  # Compiling is slow on a busy machine.
    return folder, explog("run", patient, SCRIPT, "saved.pt", "--name", "e", cwd=folder)


def test_weights_graphs_warnings_and_tracebacks_are_those_of_a_plain_run(captured):
    folder, result = captured
    assert result.stdout == python(SCRIPT, "saved.pt").stdout
    assert (folder / "saved.pt").stat().st_size == Path("saved.pt").stat().st_size
    assert b"explog" not in (folder / "saved.pt").read_bytes()
    trainings = {"e.log", *(f"e-{number}.log" for number in range(2, 13))}
    assert {path.name for path in folder.glob("*.log")} == trainings
    assert re.findall(r"^explog: (\w+)", result.stderr, re.MULTILINE) == ["running", "wrote"]


def test_planted_sleeps_show_in_their_phases(captured):
    steps = [row for row in rows(captured[0] / "e.log") if "time_spent" in row][:10]
    planted = {
        "data": 0.010,
        "forward": 0.020,
        "backward": 0.030,
        "optimizer": 0.005,
        "other": 0.035,
    }
    for phase, pause in planted.items():
        # A busy machine wakes the script late, but not in all ten steps.
        assert pause <= min(row[f"time_{phase}"] for row in steps) < pause + 0.05
    for row in steps:
        phases = [time for name, time in row.items() if name.startswith("time_")]
        assert sum(phases) == pytest.approx(2 * row["time_spent"])


def test_submodules_run_none_of_explogs_code():
    write(
        "t.py",
        """
        import sys, torch
        model, calls = torch.nn.Sequential(*[torch.nn.Linear(2, 2)] * 9), []
        sys.setprofile(lambda frame, *_: calls.append(frame.f_globals["__name__"]))
        model(torch.ones(1, 2))
        sys.setprofile(None)
        layers = [at for at, name in enumerate(calls) if name == "torch.nn.modules.linear"]
        for part in (calls[: layers[0]], calls[layers[0] : layers[-1]]):
            print(any(name.startswith("explog") for name in part))
        """,
    )
    assert explog("run", "t.py").stdout.split() == ["True", "False"]


def test_what_a_signal_handler_raises_inside_explog_reaches_the_script():
    write(
        "t.py",
        """
        import functools, os, signal, sys, torch, explog
        from support.cases import run_cases

        def signalling(function):
            def wrapper(*args):
                result = function(*args)
                if armed and sys._getframe(1).f_globals["__name__"].startswith("explog"):
                    signal.raise_signal(armed.pop())
                return result
            return wrapper

        def train(error):
            def handler(*_):
                raise error("time is up")
            signal.signal(signal.SIGUSR1, handler)

            model, caught = torch.nn.Linear(2, 1), 0
            optimizer = torch.optim.SGD(model.parameters(), 0.1)
            for owner, name in ((os, "write"), (torch.Tensor, "item")):
                setattr(owner, name, signalling(original := getattr(owner, name)))
                for step in range(20):
                    try:
                        optimizer.zero_grad()
                        armed[:] = [signal.SIGUSR1] * (step == 10)
                        model(torch.ones(1, 2)).sum().backward()
                        optimizer.step()
                        armed[:] = [signal.SIGUSR1] * (step == 15)
                        explog.log(value=torch.tensor(step))
                    except error:
                        caught += 1
                setattr(owner, name, original)
            assert caught == 4

        explog.logging_core.active.pipeline.DRAIN_INTERVAL = 0
        armed, errors = [], [Exception, TimeoutError, RuntimeError]
        run_cases({f"case_{e.__name__}": functools.partial(train, e) for e in errors})
        """,
    )
    logs = logs_of_cases("t.py", ".")
    for error in ("Exception", "TimeoutError", "RuntimeError"):
        assert column(logs[error], "cumulative_batch_count") == list(range(1, 39))


def test_a_moved_name_or_a_fault_turns_one_measurement_off():
    write(
        "t.py",
        """
        from explog.logging_core import imports
        def rename(module):
            del module._BaseDataLoaderIter
        imports.when_imported("torch.utils.data.dataloader", rename)
        import torch

        class Odd(dict):
            def values(self):
                raise KeyError("unusual batch")
        class Model(torch.nn.Linear):
            def forward(self, batch):
                return super().forward(batch["x"])

        model = Model(4, 1)
        for _ in range(3):
            model(Odd(x=torch.ones(2, 4))).sum().backward()
        """,
    )
    stderr = explog("run", "t.py", "--name", "e").stderr
    assert stderr.count("explog: data loading is not timed (AttributeError") == 1
    assert stderr.count("explog: samples and tokens are not counted (KeyError") == 1
    assert [row.keys() & {"loss", "time_forward", "input_count"} for row in rows("e.log")] == [
        {"loss", "time_forward"}
    ] * 3


def test_a_count_that_was_turned_off_halfway_is_no_total():
    write(
        "t.py",
        """
        import torch

        class Odd(dict):
            def values(self):
                raise KeyError("unusual batch")
        class Model(torch.nn.Embedding):
            def forward(self, batch):
                return super().forward(batch["x"])

        model = Model(4, 1)
        for kind in [dict] * 3 + [Odd] + [dict] * 2:
            model(kind(x=torch.ones(2, 4, dtype=torch.long))).sum().backward()
        """,
    )
    explog("run", "t.py", "--name", "e")
    found = summary("e.log")
    assert (found["steps"], found["inputs"], found["tokens"]) == (6, None, None)
    assert [note.partition(", so")[0] for note in found["notes"]] == [
        "After a fault, samples and tokens are not counted.",
        "Samples were counted in only 3 of 6 steps",
        "Tokens were counted in only 3 of 6 steps",
    ]


def test_nothing_is_kept_alive_and_an_optimizer_class_pickles_by_value():
    write(
        "t.py",
        """
        import gc, weakref, cloudpickle, torch
        import torch._dynamo  # If an optimizer imports it, torch itself keeps that one alive.
        gc.disable()
        class Mine(torch.optim.SGD):
            def step(self):
                super().step()
        first, second = torch.nn.Linear(4, 4), torch.nn.LSTM(4, 1)
        optimizer, scaler = Mine(second.parameters(), 0.1), torch.amp.GradScaler("cpu")
        for x in torch.utils.data.DataLoader(torch.ones(8, 2, 4), 2):
            hidden = first(x).exp()
            loss = second(hidden)[0].sum()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            unused = second(first(x).exp())[0]
        watched = list(map(weakref.ref, [x, hidden, loss, unused, first, second, optimizer]))
        copied = cloudpickle.dumps(Mine)
        del x, hidden, loss, unused, first, second, optimizer
        print([ref() is None for ref in watched].count(False))
        open("class.pickle", "wb").write(copied)
        """,
    )
    assert explog("run", "t.py").stdout == "0\n"
    use = (
        "import pickle, sys, torch; sys.modules['explog'] = None; "
        "pickle.load(open('class.pickle', 'rb'))([torch.ones(1)], 0.1).step()"
    )
    python("-c", use)
