"""Runs each `case_` function of a script in a forked child, so that torch is imported once.

Under `explog run`, each child that trains gets a log of its own, as the trials of a sweep do.
"""

import multiprocessing
from pathlib import Path

import explog
from explog.logging_core.log.entries import read_start
from support import ROOT, with_import_path
from support import explog as run_explog


def run_cases(namespace, status=0):
    import torch._dynamo  # noqa: F401 - or each child's optimizer would, which takes a second

    for name, case in list(namespace.items()):
        if name.startswith("case_"):
            child = multiprocessing.get_context("fork").Process(target=_run, args=[name[5:], case])
            child.start()
            child.join()
            assert child.exitcode == status, name


def _run(name, case):
    explog.config(case=name)
    case()


def run_script(script, *options, **how):
    """Run a script that imports `support`. Its clock may stand still, which is then no stall."""
    environment = with_import_path(ROOT / "tests")
    return run_explog("run", "--stall-after=1e9", *options, script, env=environment, **how)


def logs_by_case(folder):
    return {read_start(log).fields["args"]["case"]: log for log in Path(folder).glob("*.log")}


def logs_of_cases(script, folder):
    """Run the script's cases, and return their logs by name. explog must have no complaint."""
    result = run_script(script, "--name=c", cwd=folder)
    said = [line for line in result.stderr.splitlines() if line.startswith("explog: ")]
    said = [line for line in said if "loss became NaN" not in line]  # Some cases plant one.
    assert [line.split()[1] for line in said] in (["running"], ["running", "wrote"]), said
    return logs_by_case(folder)
