"""`explog.capture` and the display of a run, in a real Jupyter kernel."""

import os
import textwrap
from pathlib import Path

import pytest
from jupyter_client.manager import start_new_kernel
from rich.text import Text

import explog
from support import TIMEOUT, events, python, rows, summary, write

SETUP = """
    import _thread, argparse, copy, gc, logging, os, sys, threading, time
    import explog, psutil, torch

    def build(kind, **loading):
        torch.manual_seed(0)
        model = torch.nn.Linear(4, 1)
        optimizer = kind(model.parameters(), 0.01)
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 5)
        loader = torch.utils.data.DataLoader(torch.randn(100, 4), 10, **loading)
        return model, optimizer, schedule, loader

    def train(model, optimizer, schedule, loader, accumulate=1, scaler=None):
        scaler = scaler or torch.amp.GradScaler("cpu", enabled=False)
        for index, batch in enumerate(loader, 1):
            loss = model(batch).square().mean()
            scaler.scale(loss).backward()
            if index % accumulate == 0:
                scaler.step(optimizer) if scaler.is_enabled() else optimizer.step()
                scaler.update()
                optimizer.zero_grad()
                schedule.step()
        print("val_acc: 0.5")
        return loss.item()

    def state():
        owners = [
            torch, torch.autograd, torch.nn.Module, torch.optim.Optimizer, torch.optim.SGD,
            torch.amp.GradScaler, torch.utils.data.DataLoader, logging.Handler, os,
            argparse.ArgumentParser, torch.utils.data.dataloader._BaseDataLoaderIter,
        ]
        step = torch.optim.SGD.step.__closure__[0].cell_contents
        return (
            [{k: v for k, v in vars(owner).items() if callable(v)} for owner in owners],
            step, torch.nn.Module.__call__.__code__, [*sys.meta_path], dict(os.environ),
            threading.enumerate(), psutil.Process().children(), sys.stdout.write.__qualname__,
        )
"""


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    home = str(tmp_path_factory.mktemp("jupyter"))
    manager, client = start_new_kernel(env=os.environ | {"IPYTHONDIR": home}, cwd=home)
    try:
        run_cell(client, SETUP)
        yield client
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


@pytest.fixture
def cell(kernel):
    run_cell(kernel, f"os.chdir({os.getcwd()!r})")
    return lambda source, error=None: run_cell(kernel, source, error)


def run_cell(client, source, error=None):
    """Return what a cell shows, by stream or by MIME type."""
    shown = {"stdout": "", "stderr": ""}

    def take(message):
        content = message["content"]
        shown.update(content.get("data", {}))
        if "text" in content:
            shown[content["name"]] += content["text"]

    source = textwrap.dedent(source)
    reply = client.execute_interactive(source, output_hook=take, timeout=TIMEOUT)["content"]
    assert reply.get("ename") == error, "\n".join(reply.get("traceback", ()))
    return shown


def counts(log):
    found = summary(log)
    return found["status"], found["steps"], found["inputs"]


def test_what_exists_already_is_captured_again_and_again_and_left_as_it_was(cell):
    cell("""
        parts, plain = build(torch.optim.SGD), build(torch.optim.SGD)
        train(*parts), train(*plain)
        before, threads = state(), _thread._count()
    """)
    shown = cell("""
        with explog.capture("one", sinks=["tensorboard"]):
            train(*parts)
    """)
    cell("train(*parts); explog.log(outside=1)")
    cell("""
        with explog.capture("two"):
            train(*parts, accumulate=2)
            explog.log(inside=1)
    """)
    cell("""
        assert state() == before
        while _thread._count() > threads:
            time.sleep(0.05)
        train(*plain), train(*plain), train(*plain, accumulate=2)
        assert torch.equal(parts[0].weight, plain[0].weight)
    """)
    assert (counts("one.log"), counts("two.log")) == (("finished", 10, 100), ("finished", 5, 100))
    assert "one · finished · 10 steps · 100 samples" in Text.from_ansi(shown["stdout"]).plain
    assert shown["stderr"] == ""
    assert all(row["time_optimizer"] > 0 for row in rows("one.log") if "time_spent" in row)
    assert summary("one.log")["metrics"]["printed/val_acc"]["count"] == 1
    assert "outside" not in Path("one.log").read_text() + Path("two.log").read_text()
    assert [row["inside"] for row in rows("two.log") if "inside" in row] == [1]
    assert list(Path("runs").glob("one_*/*tfevents*"))


def test_what_one_block_made_is_captured_in_the_next(cell):
    cell("""
        scaler = torch.amp.GradScaler("cpu")
        with explog.capture("one"):
            parts = build(torch.optim.Adam, num_workers=1, persistent_workers=True)
            train(*parts, accumulate=5)
        assert "explog" not in torch.optim.Adam.step.__code__.co_filename
        with explog.capture("two"):
            train(*parts)
        with explog.capture("two", append=True):
            last = train(*parts, scaler=scaler)
        del parts
    """)
    assert (counts("one.log"), counts("two.log")) == (("finished", 2, 100), ("finished", 20, 200))
    last = float(cell("last")["text/plain"])
    assert summary("two.log")["metrics"]["loss"]["last"] == pytest.approx(last)


def test_two_optimizers_that_exist_already_take_turns_within_a_step(cell):
    cell("""
        maker, critic = torch.nn.Linear(4, 4), torch.nn.Linear(4, 1)
        first, second = (torch.optim.SGD(net.parameters(), 0.01) for net in (critic, maker))
        with explog.capture("e"):
            for real in torch.utils.data.DataLoader(torch.randn(60, 4), 10):
                first.zero_grad()
                (critic(maker(torch.randn(10, 4)).detach()) - critic(real)).mean().backward()
                first.step()
                second.zero_grad()
                critic(maker(torch.randn(10, 4))).mean().backward()
                second.step()
    """)
    assert counts("e.log") == ("finished", 6, 60)


@pytest.mark.parametrize(
    ("error", "status"), [("ValueError", "failed"), ("KeyboardInterrupt", "killed")]
)
def test_an_exception_ends_the_run_and_reaches_the_cell(cell, error, status):
    source = f"""
        with explog.capture("e"):
            train(*build(torch.optim.SGD))
            raise {error}("no good")
    """
    cell(source, error)
    cell("with explog.capture('next'): pass")
    assert (counts("e.log"), counts("next.log")[:2]) == ((status, 10, 100), ("finished", 0))
    assert events("e.log", "end")[0]["error"] == f"{error}: no good"


def test_a_run_and_its_summary_are_shown_as_in_the_terminal(cell):
    cell("with explog.capture('e') as log: explog.log({'<b>': 1})")
    for expression in ("explog.read(log)", "explog.read(log).summary"):
        shown = cell(expression)
        assert shown["text/plain"].startswith("e · finished · 1 step")
        assert "&lt;b&gt;" in shown["text/html"]
    assert len(repr(explog.read("e.log").summary)) < 80


def test_a_block_captures_the_pythons_that_it_starts_and_takes_in_a_block_inside_it():
    write("child.py", "import explog\nwith explog.capture('inner'): explog.log(a=1)")
    source = """
        import explog, subprocess, sys
        with explog.capture("e", log_dir="logs"):
            subprocess.run([sys.executable, "child.py"])
    """
    assert "e · finished · 1 step" in python(write("t.py", source)).stderr
    assert [path.as_posix() for path in Path().rglob("*.log")] == ["logs/e.log"]


@pytest.mark.parametrize("arguments", [["a/b"], [None], ["e", ["tensorbord"]], ["e", [object()]]])
def test_wrong_arguments_are_refused_before_the_block(arguments):
    with pytest.raises(explog.ExplogError), explog.capture(*arguments):
        pytest.fail("the block ran")


def test_wandb_may_have_been_started_before_the_block():
    source = """
        import explog, wandb
        wandb.init()
        before = wandb.log
        with explog.capture("e"):
            wandb.log({"score": 0.5})
        assert wandb.log is before
    """
    python(write("t.py", source))
    assert [row["logged/score"] for row in rows("e.log")] == [0.5]
