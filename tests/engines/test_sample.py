"""sample_runs/engines.py under every engine, in one process and in two."""

import json
import runpy
from pathlib import Path

import pytest
import torch

from support import SAMPLES, explog, python, rows, with_import_path, write

SAMPLE = SAMPLES / "engines.py"
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


def on_cpu():
    return with_import_path(SAMPLES) | {"CUDA_VISIBLE_DEVICES": ""}


def train(*arguments):
    runpy.run_path(str(SAMPLE))["main"](list(arguments))


def weights(path):
    return torch.load(path, map_location="cpu")["model_state_dict"]


@pytest.fixture
def one_process():
    train("--epochs", "2", "--save", "one.pt")
    return weights("one.pt")


def assert_same_but_for_rounding(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("engine", ["device", "amp", "dp", "accelerate"])
def test_it_learns_and_a_checkpoint_resumes_to_the_same_weights(engine, capsys):
    train("--engine", engine, "--save", "straight.pt")
    assert float(capsys.readouterr().out.split()[-1]) > 0.95
    train("--engine", engine, "--epochs", "3", "--save", "early.pt")
    train("--engine", engine, "--resume", "early.pt", "--save", "resumed.pt")
    assert capsys.readouterr().out.count("epoch") == 8
    torch.testing.assert_close(weights("resumed.pt"), weights("straight.pt"), rtol=0, atol=0)


def test_two_spawned_ranks_end_with_the_weights_of_one_process(one_process):
    options = ["--engine", "ddp", "--epochs", "2", "--save", "two.pt"]
    explog("run", "--name", "e", SAMPLE, *options, env=on_cpu())
    assert_same_but_for_rounding(weights("two.pt"), one_process)
    for log in ("e.log", "e.rank1.log"):
        steps = [row for row in rows(log) if "time_spent" in row]
        assert [row["input_count"] for row in steps] == [32] * 32


@needs_gpu
def test_it_learns_over_nccl():
    assert float(python(SAMPLE, "--engine", "ddp").stdout.split()[-1]) > 0.95


def test_a_model_that_outlives_cleanup_leaves_the_freeing_of_gloo_to_python():
    """The other order deadlocks in torch, in about one of six endings on a busy machine."""
    script = """
    import weakref, torch, explog
    import torch._dynamo  # If it is imported later, its default arguments keep the group.

    store = torch.distributed.HashStore()
    engine = explog.DistributedDataParallelEngine(process_group_kwargs={"store": store})
    engine.setup_process(0, 1)
    model, *_ = engine.init_components(lambda: torch.nn.Linear(1, 1))
    weakref.finalize(model.process_group, print, "group")
    watch = weakref.ref(model.reducer, lambda _: print("reducer"))
    engine.cleanup_process()
    del model, _
    print("end")
    """
    freed = python(write("one.py", script), env=on_cpu()).stdout.split()
    assert freed == ["reducer", "group", "end"]


RANK_SCRIPT = """
    import json, pathlib, time, torch, engines, explog

    def collectives(engine):
        rank, found = engine.rank, {}
        found["place"] = [engine.world_size, engine.backend, engine.is_worker_process]
        tensor = torch.tensor([1 + rank])
        for mode in ("sum", "mean"):
            found[mode] = engine.sync_tensor(tensor, mode).tolist()
        found["own"] = tensor.tolist()
        found["flags"] = engine.sync_tensor(torch.tensor(True), "sum").item()
        found["all"] = [t.tolist() for t in engine.sync_tensor(torch.ones(1 + rank), "all")]
        metrics = [{"a": 1, "b": torch.tensor(2.0), "c": "text"}, {"b": 4.0, "d": 7, "a": 2}]
        found["metrics"] = engine.sync_metrics(metrics[rank])

        order = pathlib.Path(type(engine).__name__)
        def sign():
            time.sleep(0.2 * engine.is_master_process)
            with order.open("a") as file:
                file.write(str(rank))
            return rank
        found["result"] = engine.ddp_sync_run(sign)
        found["order"] = order.read_text()

        found["errors"] = []
        for culprit in (0, 1):
            try:
                engine.ddp_sync_run(lambda: 1 / (rank - culprit))
            except Exception as error:
                found["errors"].append(str(error))
        engine.barrier()
        frozen, *_ = engine.init_components(lambda: torch.nn.Linear(1, 1).requires_grad_(False))
        found["frozen"] = type(frozen).__name__
        return found

    ddp = explog.DistributedDataParallelEngine()
    ddp.setup_process()
    engines.main(["--engine", "ddp", "--epochs", "1", "--save", "early.pt"])
    ddp.barrier()
    engines.main(["--engine", "ddp", "--epochs", "2", "--resume", "early.pt", "--save", "ddp.pt"])
    found = [collectives(ddp), collectives(explog.AccelerateEngine(cpu=True))]
    pathlib.Path(f"{ddp.rank}.json").write_text(json.dumps(found))
    engines.main(["--engine", "accelerate", "--epochs", "2", "--save", "accelerate.pt"])
    ddp.cleanup_process()
"""


def test_two_ranks_under_torchrun_train_resume_and_agree(one_process):
    launch = ["--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    script = write("ranks.py", RANK_SCRIPT)
    python("-m", "torch.distributed.run", *launch, "--local-addr=127.0.0.1", script, env=on_cpu())
    assert_same_but_for_rounding(weights("ddp.pt"), one_process)
    assert_same_but_for_rounding(weights("accelerate.pt"), one_process)
    cause = "ZeroDivisionError: division by zero"
    for rank in (0, 1):
        errors = [f"ddp_sync_run failed on rank {culprit}: {cause}" for culprit in (0, 1)]
        errors[rank] = "division by zero"
        expected = {
            "place": [2, "gloo", rank == 1],
            "sum": [3],
            "mean": [1.5],
            "own": [1 + rank],
            "flags": 2,
            "all": [[1], [1, 1]],
            "metrics": {"a": 1.5, "b": 3, "d": 7} | ({} if rank else {"c": "text"}),
            "result": rank,
            "order": "01",
            "errors": errors,
            "frozen": "Linear",
        }
        assert json.loads(Path(f"{rank}.json").read_text()) == [expected, expected]
