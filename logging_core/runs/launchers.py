"""Finds a process's rank, and what it shares with the other ranks of its job."""

import json
import os
import sys
import zlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

from explog.logging_core.log.locks import supervisor_folder, usual_path
from explog.logging_core.runs.settings import Settings

# The variables for the rank and the world size: of torchrun, SLURM, Open MPI, MPICH and MVAPICH.
_VARIABLES = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
    ("LOCAL_RANK", "WORLD_SIZE"),
)
_JOB_VARIABLES = (
    "TORCHELASTIC_RUN_ID",
    "MASTER_ADDR",
    "MASTER_PORT",
    "SLURM_JOB_ID",
    "SLURM_STEP_ID",
    "SLURM_RESTART_COUNT",
    "PMIX_NAMESPACE",
    "OMPI_MCA_ess_base_jobid",
    "PMI_JOBID",
)
_SHELLS = ("sh", "bash", "zsh", "fish", "csh", "tcsh", "ksh", "dash")
# The id of the step in which `salloc` starts its shell.
_INTERACTIVE_STEP = str(0xFFFFFFFA)
_NODE_COUNTS = ("nnodes", "num_nodes", "num_machines", "nodes")
_NODE_RANKS = ("node_rank", "machine_rank")
_TASK_NOTE = "task"


def find_rank() -> tuple[int, int]:
    """Return the rank and the world size, from torch.distributed or else from the launcher."""
    return _group_rank() or launcher_rank(os.environ)


def rank_in_run(settings: Settings) -> tuple[int, int]:
    """Return the rank and the world size of this process's log.

    `srun` and `mpirun` number their tasks whether or not these train together. With no process
    group, a task is a run of its own if the job's other tasks write logs of other names.
    """
    if found := _group_rank():
        return found
    rank, world_size = launcher_rank(os.environ)
    own = settings.read_note(_TASK_NOTE, None)
    if own is None or own["job"] != job_key(world_size):
        return rank, world_size
    # A task takes its note away when it ends, so this one keeps what it has learned.
    others = set(own["others"])
    for path in supervisor_folder(Path(settings.log), "any").parent.glob(f"*/{_TASK_NOTE}"):
        with suppress(OSError, ValueError):
            task = json.loads(path.read_bytes())
            if task["job"] == own["job"] and task["rank"] != rank:
                others.add(task["log"])
    settings.write_note(_TASK_NOTE, own | {"others": sorted(others)})
    return (0, 1) if others and own["log"] not in others else (rank, world_size)


def announce_task(settings: Settings) -> None:
    """Tell the other tasks of `srun` or `mpirun` which log this one is going to write."""
    rank, world_size = launcher_rank(os.environ)
    if world_size > 1 and "RANK" not in os.environ:  # That variable is for a process group.
        task = {
            "job": job_key(world_size),
            "rank": rank,
            "log": usual_path(Path(settings.log)).name,
        }
        settings.write_note(_TASK_NOTE, task | {"others": []})


def _group_rank() -> tuple[int, int] | None:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return None


def launcher_rank(environment: Mapping[str, str]) -> tuple[int, int]:
    for rank_name, size_name in _VARIABLES:
        rank, size = environment.get(rank_name, ""), environment.get(size_name, "")
        if rank.isdecimal() and size.isdecimal() and int(rank) < int(size):
            # SLURM may set the PMI variables too. MPICH's own launcher adds MPI_LOCALRANKID.
            is_slurms = rank_name == "SLURM_PROCID" or (
                rank_name == "PMI_RANK"
                and size == environment.get("SLURM_STEP_NUM_TASKS")
                and "MPI_LOCALRANKID" not in environment
            )
            if not (is_slurms and int(rank) == 0 and _is_slurm_shell(environment, size_name)):
                return int(rank), int(size)
    return 0, 1


def _is_slurm_shell(environment: Mapping[str, str], size_name: str) -> bool:
    """Tell whether the variables are those of a batch script or a prompt, which is one process.

    An `srun` from there inherits the job's name and the terminal's port, so neither tells alone.
    """
    name, step = environment.get("SLURM_JOB_NAME"), environment.get("SLURM_STEP_ID")
    has_terminal = "SLURM_PTY_PORT" in environment
    if step == _INTERACTIVE_STEP:
        return True
    if "SLURM_STEP_NUM_TASKS" not in environment:  # No `srun` has started this process.
        is_batch = environment.get("ENVIRONMENT") == "BATCH"
        is_prompt = has_terminal or name in (*_SHELLS, "interactive")
        return size_name == "SLURM_NTASKS" and (is_batch or is_prompt)
    if not has_terminal:
        return False
    # `srun -n 4 --pty bash` does start four tasks, but only the first shell gets any input.
    with suppress(OSError):
        task = Path(f"/proc/{environment.get('SLURM_TASK_PID')}/cmdline").read_bytes()
        program, *words = os.fsdecode(task).rstrip("\0").split("\0")
        if os.path.basename(program).lstrip("-") in _SHELLS:
            return set(words) <= {"-i", "-l", "-il", "-li", "--login"}
    return name in _SHELLS and step in ("0", None)  # That `srun` also made the job, and named it.


def job_key(world_size: int) -> str | None:
    """Return a digest of what the launcher tells all ranks alike. A rerun may have the same."""
    if world_size == 1:
        return None
    facts = [world_size, *map(os.environ.get, _JOB_VARIABLES)]
    return f"{zlib.crc32(repr(facts).encode()):08x}"


def may_span_nodes(command: Sequence[str]) -> bool:
    """Tell whether other `explog run`s may be supervising other ranks of this command's job."""
    if launcher_rank(os.environ)[1] > 1 or {"NODE_RANK", "PET_NODE_RANK"} & os.environ.keys():
        return True
    words = [part for word in command for part in word.split("=", 1)]
    options = {
        word.lstrip("-").replace("-", "_").rpartition(".")[2]: value
        for word, value in pairwise(words)
    }
    counts = [options.get(name, "1") for name in _NODE_COUNTS] + [os.getenv("PET_NNODES", "1")]
    if any(count not in ("1", "1:1") for count in counts):
        return True
    return any(options.get(name, "0") != "0" for name in _NODE_RANKS)
