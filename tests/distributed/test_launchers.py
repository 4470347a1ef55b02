"""Real gloo ranks on loopback, under each launcher."""

import os
import re
import shutil
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from explog.logging_core.runs.launchers import launcher_rank, may_span_nodes
from support import events, explog, rows, summary, write

SCRIPT = Path(__file__).with_name("ddp.py")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def torchrun(*options, port=None):
    address = ["--master-addr=127.0.0.1", f"--master-port={port or free_port()}"]
    return ["--", "torchrun", *address, *options, SCRIPT]


def logs(folder="."):
    return sorted(path.name for path in Path(folder).glob("*.log"))


def at_once(*calls):
    with ThreadPoolExecutor() as pool:
        return [future.result() for future in [pool.submit(call) for call in calls]]


def two_nodes(folders, *options):
    port = free_port()

    def node(rank):
        launcher = torchrun("--nnodes=2", f"--node-rank={rank}", port=port)
        return lambda: explog("run", "--name", "e", "--log-dir", folders[rank], *options, *launcher)

    return at_once(node(0), node(1))


def check_whole_run(log="e.log"):
    found = summary(log)
    assert (found["status"], found["world_size"]) == ("finished", 2)
    assert (found["steps"], found["inputs"]) == (6, 96)
    assert (found["metrics"]["loss"]["last"], found["metrics"]["loss"]["count"]) == (1.5, 6)
    assert [(rank["rank"], rank["inputs"]) for rank in found["ranks"]] == [(0, 48), (1, 48)]
    assert found["args"]["dies_at"] is None


@pytest.mark.parametrize("way", ["fsdp", "spawn", "lightning", "accelerate"])
def test_ranks_make_one_run(way):
    command = {
        "fsdp": [*torchrun("--nproc-per-node=2"), "--way=fsdp"],
        "accelerate": [
            *["--", "accelerate", "launch", "--multi_gpu", "--num_processes=2"],
            *["--main_process_ip=127.0.0.1", f"--main_process_port={free_port()}", SCRIPT],
        ],
    }.get(way, [SCRIPT, f"--way={way}"])
    explog("run", "--name", "e", *command)
    assert logs() == ["e.log", "e.rank1.log"]
    check_whole_run()


def test_the_rank_that_was_killed_is_named():
    result = explog("run", "--name", "e", *torchrun("--nproc-per-node=2"), "--dies-at=4", status=1)
    assert [len(rows(log)) for log in logs()] == [3, 3]
    assert [events(log, "end")[0]["order"] for log in logs()] == [1, 0]
    assert not events("e.rank1.log", "exit")
    assert summary("e.log")["status"] == "failed"
    assert re.search(r"Rank 1 on \S+ stopped first", " ".join(result.stderr.split()))


def test_a_restart_adds_a_segment_and_loses_nothing():
    launcher = torchrun("--nproc-per-node=2", "--max-restarts=1")
    explog("run", "--name", "e", *launcher, "--dies-at=4")
    assert logs() == ["e.log", "e.rank1.log"]
    for log in logs():
        assert [row["cumulative_batch_count"] for row in rows(log)] == list(range(1, 10))
        assert (len(events(log, "segment")), len(events(log, "end"))) == (1, 1)
    assert summary("e.log")["inputs"] == 9 * 16


def test_two_nodes_on_a_shared_folder_give_one_run_without_an_earlier_runs_ranks():
    write("earlier.py", "import explog; explog.log(loss=100)")
    for rank in range(3):
        ranked = os.environ | {"RANK": str(rank), "WORLD_SIZE": "3"}
        explog("run", "earlier.py", "--name", "e", env=ranked)
    two_nodes([".", "."], "--sink", "tensorboard")
    check_whole_run()
    assert len(logs()) == 2 + 3
    (run,) = Path("runs").iterdir()
    assert run.name == events("e.rank1.log", "start")[0]["experiment_id"]
    scalars = EventAccumulator(str(run)).Reload()
    assert [point.value for point in scalars.Scalars("loss")] == [1.5] * 6


def test_files_of_nodes_own_disks_are_matched_once_copied_together():
    two_nodes(["a", "b"])
    assert (logs("a"), logs("b")) == (["e.log"], ["e.rank1.log"])
    assert len(summary("a/e.log")["ranks"]) == 1
    shutil.copy("b/e.rank1.log", "a")
    check_whole_run("a/e.log")


@pytest.mark.parametrize(
    ("rank", "size"),
    [("SLURM_PROCID", "SLURM_NTASKS"), ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE")],
)
def test_one_explog_run_for_each_task(rank, size):
    write("t.py", "import explog\nfor _ in range(3): explog.step(samples=5)")

    def task(number):
        environment = os.environ | {rank: str(number), size: "4", "SLURM_JOB_ID": "7"}
        return lambda: explog("run", "t.py", "--name", "e", "--sink=tensorboard", env=environment)

    at_once(*map(task, range(4)))
    found = summary("e.log")
    assert (found["world_size"], found["steps"], found["inputs"]) == (4, 3, 60)
    assert len(list(Path("runs").iterdir())) == 1


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({"RANK": "2", "WORLD_SIZE": "4", "SLURM_PROCID": "0", "SLURM_NTASKS": "2"}, (2, 4)),
        ({"PMI_RANK": "1", "PMI_SIZE": "2"}, (1, 2)),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "8", "ENVIRONMENT": "BATCH"}, (0, 1)),
        ({"SLURM_PROCID": "3", "SLURM_STEP_NUM_TASKS": "8", "ENVIRONMENT": "BATCH"}, (3, 8)),
        ({"RANK": "-1", "WORLD_SIZE": "1"}, (0, 1)),
    ],
)
def test_the_rank_from_a_launchers_variables(environment, expected):
    assert launcher_rank(environment) == expected


def slurm(name, tasks, step, step_tasks, **others):
    """Return the variables of task 0, as SLURM 22.05 sets them below a terminal."""
    named = {"JOB_NAME": name, "NTASKS": tasks, "STEP_ID": step, "STEP_NUM_TASKS": step_tasks}
    named |= {"PROCID": 0, "PTY_PORT": 41365}
    return {f"SLURM_{k}": str(v) for k, v in named.items() if v is not None} | others


@pytest.mark.parametrize(
    ("environment", "size"),
    [
        pytest.param(slurm("interactive", 4, 4294967290, 1), 1, id="salloc"),
        pytest.param(slurm("interactive", 4, None, None), 1, id="salloc without a step"),
        pytest.param(slurm("interactive", 2, 0, 2), 2, id="srun in salloc"),
        pytest.param(slurm("bash", 4, 0, 4), 1, id="srun --pty bash"),
        pytest.param(slurm("bash", 4, 0, 4, PMI_RANK="0", PMI_SIZE="4"), 1, id="with pmi2"),
        pytest.param(slurm("bash", 2, 1, 2), 2, id="srun in that shell"),
        pytest.param(slurm("bash", 4, 0, 4, RANK="0", WORLD_SIZE="2"), 2, id="torchrun in it"),
        pytest.param(slurm("explog", 2, 0, 2), 2, id="srun --pty explog"),
    ],
)
def test_a_prompt_in_a_slurm_allocation_is_one_process(environment, size):
    assert launcher_rank(environment) == (0, size)


@pytest.mark.skipif(not Path("/proc/self").exists(), reason="needs /proc")
@pytest.mark.parametrize(("words", "size"), [([], 1), (["-c", "echo; read _"], 4)])
def test_in_a_named_slurm_job_the_tasks_command_tells_a_prompt(words, size):
    with subprocess.Popen(["sh", *words], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as task:
        os.write(task.stdin.fileno(), b"" if words else b"echo\n")
        task.stdout.readline()
        assert launcher_rank(slurm("mine", 4, 0, 4, SLURM_TASK_PID=str(task.pid))) == (0, size)


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("torchrun --nproc-per-node 8 t.py", False),
        ("torchrun --nnodes=1 --node_rank 0 t.py", False),
        ("torchrun --nnodes 1:4 t.py", True),
        ("accelerate launch --num_machines=2 t.py", True),
        ("python t.py trainer.num_nodes=2", True),
    ],
)
def test_a_command_shows_whether_other_nodes_may_take_part(command, expected):
    assert may_span_nodes(command.split()) == expected


def task_of_two(number, job="7"):
    variables = {"SLURM_PROCID": str(number), "SLURM_STEP_NUM_TASKS": "2", "SLURM_JOB_ID": job}
    return os.environ | variables


@pytest.mark.parametrize(
    ("jobs", "expected"),
    [("77", ["seed0.log", "seed1.log"]), ("78", ["seed0.log", "seed1.rank1.log"])],
)
def test_tasks_of_one_job_with_names_of_their_own_are_separate_runs(jobs, expected):
    source = """
        import explog, glob, os, pathlib, time
        def meet(name):
            pathlib.Path(name + os.environ["SLURM_PROCID"]).touch()
            while len(glob.glob(name + "?")) < 2:
                time.sleep(0.01)
        meet("started")
        for _ in range(3):
            explog.step(samples=5)
        meet("trained")
    """
    command = ["run", write("t.py", source), "--sink=tensorboard"]

    def task(n):
        return lambda: explog(*command, f"--name=seed{n}", env=task_of_two(n, jobs[n]))

    stderr = at_once(task(0), task(1))[1].stderr
    assert logs() == expected
    if jobs == "77":
        assert "seed1 · finished · 3 steps · 15 samples" in stderr
        assert [summary(log)["world_size"] for log in logs()] == [1, 1]
        assert len(list(Path("runs").iterdir())) == 2
    else:
        assert "seed1.rank1.log is rank 1 of 2" in stderr
        assert "left to rank 0, whose seed1.log is not here" in stderr


@pytest.mark.parametrize(
    ("line", "status", "is_said"),
    [("pass", 0, True), ("explog.log(a=1)", 0, False), ("raise SystemExit(2)", 2, False)],
)
def test_a_launcher_whose_workers_are_out_of_reach_is_told_so(line, status, is_said):
    stderr = explog("run", write("t.py", f"import explog\n{line}"), status=status).stderr
    assert ("no training was captured" in stderr and "another machine" in stderr) == is_said
