"""Kill runs at random moments, and check that no row whose call had returned is lost or doubled.

python benchmarks/kills.py [--runs 200] [--seed 0]
"""

import argparse
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import pandas

import explog
from explog.logging_core.log.entries import Event, Rows, scan

ROWS = 20_000
# After each call the script adds a byte to a file, whose size is thus the count of returned rows.
# Its keys keep changing, so that every run that gets to its end rewrites its log.
SCRIPT = f"""
import os, sys, explog
returned = os.open("returned", os.O_WRONLY | os.O_APPEND)
log = explog.ModelTrainerLog("e", {{}}, filename="e.log") if sys.argv[1] == "object" else None
print(os.getpid(), flush=True)
for i in range({ROWS}):
    values = {{"i": i, f"key{{i // 2000}}": i / 7}}
    log.log(8 * i, i, values) if log else explog.log(values)
    os.write(returned, b".")
"""
VICTIMS = ("plain script", "plain script", "script under run", "supervisor", "both")


def start(folder, victim, chance):
    (folder / "t.py").write_text(SCRIPT)
    (folder / "returned").touch()
    if victim == "plain script":
        command = ["t.py", "object"]
    else:
        command = ["-m", "explog", "run", "--name", "e", "t.py", chance.choice(["object", "calls"])]
    return subprocess.Popen(
        [sys.executable, *command], cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    )


def await_moment(folder, process, chance):
    """Wait for a random row, or for the final rewrite and a little longer."""
    row = chance.choice([chance.randrange(ROWS), chance.randrange(ROWS), None])
    while process.poll() is None:
        if row is None and (folder / "e.log").exists() and is_rewriting(folder):
            time.sleep(chance.random() * 0.03)
            return
        if row is not None and (folder / "returned").stat().st_size >= row:
            return
        time.sleep(0.001)


def is_rewriting(folder):
    return (folder / ".explog" / "e.log.draft").exists()


def kill(process, script, victim):
    # Only while our child lives is the script's process id sure to be the script's.
    if victim in ("script under run", "both") and process.poll() is None:
        with suppress(ProcessLookupError):
            os.kill(script, signal.SIGKILL)
    if victim != "script under run":
        process.kill()
    process.communicate(timeout=120)  # Ends when the script, too, has closed the pipe.


def read(log):
    """Return the value `i` of each row, and the status at the end if there is one."""
    found, status = [], None
    for entry in scan(log) if log.exists() else ():
        if isinstance(entry, Rows):
            found += [row["i"] for row in entry.decode() if isinstance(row, dict) and "i" in row]
        elif isinstance(entry, Event) and entry.kind == "end":
            status = entry.fields["status"]
    return found, status


def check(folder, victim):
    log, returned = folder / "e.log", (folder / "returned").stat().st_size
    tally = Counter(runs=1, rows=returned, in_rewrite=is_rewriting(folder))
    tally["stopped"] = victim == "supervisor" and returned < ROWS
    try:
        found, status = read(log)
        tally["lost"] = len(set(range(returned)) - set(found))
        tally["doubled"] = len(found) - len(set(found))
        tally["false_end"] = status == "finished" and returned < ROWS
        # The next run must be able to take the log, and leave it as plain CSV.
        with explog.ModelTrainerLog("e", {}, filename=log, append=True) as resumed:
            resumed.log(0, 0, {"i": -1})
        tally["unreadable"] = list(pandas.read_csv(log, comment="#")["i"].dropna()) != [*found, -1]
    except (explog.ExplogError, ValueError) as error:
        print(f"{victim}: {error}", file=sys.stderr)
        tally["unreadable"] = 1
    return tally


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    chance, tallies = random.Random(args.seed), {victim: Counter() for victim in VICTIMS}
    for number in range(args.runs):
        victim = VICTIMS[number % len(VICTIMS)]
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            process = start(folder, victim, chance)
            script = int(process.stdout.readline())
            await_moment(folder, process, chance)
            kill(process, script, victim)
            tallies[victim].update(check(folder, victim))

    faults = ("lost", "doubled", "unreadable", "false_end", "stopped")
    columns = ("runs", "rows", "in_rewrite", *faults)
    print(f"{'SIGKILL to':16}", *(f"{name:>7}" for name in columns))
    for victim, tally in tallies.items():
        print(f"{victim:16}", *(f"{tally[name]:>{max(len(name), 7)}d}" for name in columns))
    return int(any(tally[name] for tally in tallies.values() for name in faults))


if __name__ == "__main__":
    sys.exit(main())
