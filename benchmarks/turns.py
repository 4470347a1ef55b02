"""Lets long-lived processes take turns at short blocks of work, so that all meet the same noise.

Only one variant runs at a time. The others are frozen with all their threads and helper processes,
so a variant's background work can fall only into its own blocks. The working thread has a core to
itself, the same for all, and the rest get the other cores, as they would on a large machine.
"""

import os
import random
import select
import signal
import subprocess
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass

import psutil
from figures import check_recorded, crashed, scratch_folder

# The median of single blocks would drop what happens now and then, such as a flush or a garbage
# collection. So a sample is the mean of this many, which take a second or two.
ROUNDS_PER_SAMPLE = 10


@dataclass(frozen=True)
class Plan:
    block: int
    """Steps in a turn."""
    samples: int
    """Samples from each launch."""
    launches: int
    """A process keeps its luck in memory layout for life, so one launch is not enough."""


def take_turns(variants, plan, options):
    """Return paired samples of the seconds per step of each variant, by name."""
    samples = {name: [] for name in variants}
    order = random.Random(0)
    for _ in range(1 if options.quick else plan.launches):
        with ExitStack() as stack:
            players = [stack.enter_context(closing(_Player(*item))) for item in variants.items()]
            for player in players:
                player.await_start()
            for player in players:
                player.warm_up(plan.block)
            for _ in range(plan.samples):
                spent = dict.fromkeys(variants, 0.0)
                for _ in range(ROUNDS_PER_SAMPLE):
                    for player in order.sample(players, len(players)):
                        wall, cpu = player.play(plan.block)
                        spent[player.name] += cpu if options.cpu else wall
                for name, seconds in spent.items():
                    samples[name].append(seconds / ROUNDS_PER_SAMPLE / plan.block)
            for player in players:
                player.finish()
    return samples


class _Player:
    def __init__(self, name, variant):
        self.name, self._variant, self._steps = name, variant, 0
        self._folder = scratch_folder()
        self._asks, self._answers = self._fifo("asks"), self._fifo("answers")
        with (self._folder / "output").open("w") as output:
            self._process = psutil.Popen(
                variant.command,
                cwd=self._folder,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        self._tree = [self._process]

    def await_start(self):
        self._worker = int(self._answer())

    def warm_up(self, block):
        """Get past what the first steps start and import, then find and pin every thread."""
        self.play(block)
        self._tree += self._process.children(recursive=True)
        self._signal(signal.SIGSTOP)
        if not hasattr(os, "sched_setaffinity"):
            return
        *others, own = sorted(os.sched_getaffinity(0))
        for process in self._tree:
            with suppress(psutil.NoSuchProcess, ProcessLookupError):
                for thread in process.threads():
                    shares = others and thread.id != self._worker
                    os.sched_setaffinity(thread.id, others if shares else [own])

    def play(self, block):
        """Return the wall and CPU seconds of one block."""
        self._signal(signal.SIGCONT)
        self._asks.write(b"%d\n" % block)
        wall, cpu = map(float, self._answer().split())
        self._signal(signal.SIGSTOP)
        self._steps += block + 1
        return wall, cpu

    def finish(self):
        self._signal(signal.SIGCONT)
        self._asks.close()
        if self._process.wait():
            raise crashed(self.name, self._process.returncode, self._folder)
        check_recorded(self.name, self._variant, self._folder, self._steps)

    def close(self):
        if self._process.poll() is None:
            self._tree += self._process.children(recursive=True)
        self._signal(signal.SIGKILL)
        self._asks.close()
        self._answers.close()

    def _fifo(self, name):
        os.mkfifo(self._folder / name)
        # Opened for both, so that this does not wait for a process that may never start.
        return (self._folder / name).open("r+b", buffering=0)

    def _answer(self):
        while not select.select([self._answers], [], [], 1)[0]:
            if self._process.poll() is not None:
                raise crashed(self.name, self._process.returncode, self._folder)
        return self._answers.readline()

    def _signal(self, number):
        # Parents stop first and wake last, so that none sees its child stopped.
        for process in self._tree[:: -1 if number == signal.SIGCONT else 1]:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)
