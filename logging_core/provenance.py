"""Facts that say where a run came from. The environment is never among them."""

import os
import subprocess
import sys
from typing import Any

import explog

# A huge or remote repository must not hold up the start of training.
_GIT_TIMEOUT = 2.0


def host_facts() -> dict[str, Any]:
    """Describe this machine and this Python, with the libraries that it has imported so far."""
    system = os.uname()
    versions = {"explog": explog.__version__, "python": sys.version.split()[0]}
    for name in ("torch", "numpy", "lightning", "transformers", "accelerate"):
        if version := getattr(sys.modules.get(name), "__version__", None):
            versions[name] = str(version)
    hardware = {
        "system": f"{system.sysname} {system.machine}",
        "cpus": len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count(),
        "memory": physical_memory(),
    }
    if cuda := initialized_cuda():
        hardware["gpu"] = cuda.get_device_name()
    return {"host": system.nodename, "versions": versions, "hardware": hardware}


def physical_memory() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def initialized_cuda() -> Any:
    """Return `torch.cuda` if the script has initialised CUDA, which explog must never do first."""
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    return cuda if cuda is not None and cuda.is_initialized() else None


def git_state(folder: str) -> dict[str, Any] | None:
    """Return the commit and branch of the repository around `folder`, and whether it is dirty."""
    command = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "-uno"]
    try:
        result = subprocess.run(
            command,
            cwd=folder,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_GIT_TIMEOUT,
            check=True,
        )
    except (OSError, subprocess.SubprocessError):
        return None
    lines = result.stdout.decode(errors="replace").splitlines()
    branch = dict(line[2:].split(" ", 1) for line in lines if line.startswith("# "))
    return {
        "commit": branch.get("branch.oid"),
        "branch": branch.get("branch.head"),
        "dirty": len(lines) > len(branch),
    }
