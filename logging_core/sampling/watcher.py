"""Looks at the training thread from the side: where its time goes, stalls and resources."""

import re
from contextlib import ExitStack
from threading import get_ident
from time import perf_counter_ns
from typing import TYPE_CHECKING, Any

from explog.logging_core.exiting import is_loader_worker
from explog.logging_core.guard import Guard
from explog.logging_core.log.events import Stall
from explog.logging_core.runs.launchers import find_rank
from explog.logging_core.sampling import stacks
from explog.logging_core.sampling.heartbeat import DUMP_SIGNAL, Heartbeat, Workers, record_stall
from explog.logging_core.sampling.resources import Resources, memory_limit
from explog.logging_core.sampling.stacks import Places, hotspots
from explog.logging_core.steps.events import STACK
from explog.logging_core.threads import idle, start_sampler
from explog.logging_core.timing.phases import NANOSECONDS

if TYPE_CHECKING:
    from explog.logging_core.active.training import Training

# After so many nanoseconds past a drain that was due, no step is about to begin.
_OVERDUE = 100_000_000
_RESOURCE_INTERVAL = 1.0
_EARLY_INTERVAL = 0.2
# After so many nanoseconds without an event, the training thread is not about to poll the GPU.
_GPU_PAUSE = 1_000_000_000
_BEAT_INTERVAL = 500_000_000
# Places are written after so many samples, again each time these have doubled, and at the end.
_FIRST_REPORT = 20
# A pause is a stall when it is also this many times the mean step.
_STALL_STEPS = 20
# Also `forward_features`, but `forward_backward` is a whole step.
_FORWARD = re.compile(r"forward(?!.*backward)")


class Watcher:
    def __init__(self, training: "Training") -> None:
        self._training = training
        self.sees_training = self._is_looking = self._stopped = False
        self._places = Places(training.settings.start_folder)
        self._workers = Workers(training.settings, self._places)
        self._heartbeat: Heartbeat | None = None
        self._resources: Resources | None = None
        self._rows = training.pipeline.rows
        self._looks = self._reported = self._longest_stall = self._stalled_at = self._beat_at = 0
        self._began = self._last = self._looked_at = perf_counter_ns()
        """When training began, was last seen to do something, and was last looked at."""

    def start_early(self) -> None:
        """Look for stalls from now on: a DataLoader may hang before the first step."""
        if not (self._is_looking or is_loader_worker()):
            self._is_looking = True
            self._last = self._looked_at = perf_counter_ns()
            start_sampler(self._wait_and_look, "stacks and stalls are not looked at", DUMP_SIGNAL)

    def start(self) -> None:
        """Call it on the training thread, once the log is open."""
        self.sees_training, self._began = True, perf_counter_ns()
        with Guard(lost := "resources are not sampled"):
            self._places.add_enclosing(stacks.stack_of(get_ident()))
            self._heartbeat = Heartbeat(self._training.settings)
            self._training.run.add_facts(memory_limit=memory_limit())
            self._resources = probe = Resources()

            def sample() -> bool:
                self._training.pipeline.rows.resources = probe.read()
                idle(_RESOURCE_INTERVAL)
                return not self._stopped

            start_sampler(sample, lost)
        self.start_early()

    def stop(self) -> None:
        with self._training.pipeline.lock:
            self._stopped = True

    def _wait_and_look(self) -> bool:
        if self.sees_training:
            stacks.wait_for_look(self._looks)
        else:
            idle(_EARLY_INTERVAL)
        if self._stopped:
            if self._heartbeat is not None:
                self._heartbeat.stop()
            return False
        self.look()
        return True

    def look(self) -> None:
        pipeline, now = self._training.pipeline, perf_counter_ns()
        if self.sees_training:
            self._look_at_gpu()  # First, since the GPU runs dry while this thread has the GIL.
            self._sample(now)
        # If this thread stood still too, the job was suspended, which is no stall, or the GIL was
        # held, which the supervisor reports.
        if now - self._looked_at > max(self._training.settings.stall_after, 1) * NANOSECONDS:
            self._last = now
        self._looked_at = now
        if not self.sees_training:
            self._look_at_loading(now)
            return
        if pipeline.gpu is not None and now - self._last > _GPU_PAUSE:
            pipeline.gpu.poll_from_the_side()
        # The training thread drains when a step begins. This is for when none does.
        if now > pipeline.due + _OVERDUE:
            self._drain()
        else:
            self._last = now
        if pipeline.rows is not self._rows:
            self._rows, self._reported, self._began = pipeline.rows, 0, now
        if self._rows.places.copy().total() >= 2 * self._reported + _FIRST_REPORT:
            self.report_places()
        if steps := max(pipeline.tracker.history.steps, pipeline.handovers - 1):
            self._check_for_stall(now, _STALL_STEPS * (self._last - self._began) / steps)
        elif pipeline.timeline.span == "data":
            self._check_for_stall(now)

    def _look_at_gpu(self) -> None:
        gpu = self._training.pipeline.gpu
        looks = self._resources.stream_looks if self._resources else None
        if gpu is not None and looks is not None and (is_busy := gpu.is_busy()) is not None:
            looks.append(is_busy)

    def _sample(self, now: int) -> None:
        timeline = self._training.pipeline.timeline
        modules: list[Any] = []
        span = timeline.span
        stack = stacks.stack_of(timeline.thread.ident, modules if span == "forward" else None)
        self._looks += 1
        functions = [function for _, _, function in stack]
        if "_engine_run_backward" in functions:
            self._places.add_enclosing(stack[functions.index("_engine_run_backward") :])
        elif not span and any(map(_FORWARD.match, functions)):  # The script calls that itself.
            span = "forward"
        if span == "data" and "_get_data" in functions:  # It waits for the workers.
            sample = self._workers.sample()
        else:
            sample = self._places.sample(stack)._replace(layer=stacks.layer_of(modules), span=span)
        if sample is not None:
            timeline.note(STACK, (now, sample))

    def _look_at_loading(self, now: int) -> None:
        """Before the first step only a fetch can stall. Setting up and compiling may take long."""
        timeline = self._training.pipeline.timeline
        if timeline.span != "data":
            self._last = now
        # A stall opens the log, and a helper that only loads data must not take the run's name.
        elif self._training.settings.is_first_process() or find_rank()[1] > 1:
            self._last = max(self._last, timeline.events[-1][0] if timeline.events else 0)
            self._check_for_stall(now)

    def _drain(self) -> None:
        """Wait for neither lock, since the script's own calls take them in either order."""
        pipeline, joined = self._training.pipeline, self._training.joined
        with ExitStack() as held:
            for lock in (self._training.run.open().writer.lock, pipeline.lock):
                if not lock.acquire(blocking=False):
                    return
                held.callback(lock.release)
            if not self._stopped:
                pipeline.collect() if joined else pipeline.drain()
                self._last = max(pipeline.tracker.last_time() or 0, self._last)

    def report_places(self) -> None:
        samples = self._training.pipeline.rows.places.copy()
        if (total := samples.total()) > self._reported:
            self._reported = total
            self._training.run.open().writer.event("hotspots", **hotspots(samples))

    def _check_for_stall(self, now: int, usual: float = 0) -> None:
        training, pause = self._training, now - self._last
        limit = max(training.settings.stall_after * NANOSECONDS, usual, 4 * self._longest_stall)
        if self._heartbeat is not None and now > self._beat_at + _BEAT_INTERVAL:
            self._beat_at, run = now, training.run.open()
            self._heartbeat.beat(
                training.pipeline.timeline.thread.ident,
                log=str(run.writer.path),
                who=self._who(),
                step=run.step + 1,
                elapsed=run.elapsed(),
                limit=limit / NANOSECONDS,
            )
        if pause < limit or self._last == self._stalled_at:
            return
        self._stalled_at, self._longest_stall = self._last, pause
        timeline, run = training.pipeline.timeline, training.run.open()
        # Compiling a model for evaluation can take minutes, and is no stall.
        is_eval = timeline.phase == "forward" and training.pipeline.tracker.is_inferring()
        stall: Stall = {
            "step": max(training.step_in_progress(), training.run.opened_at.step + 1),
            "seconds": pause / NANOSECONDS,
            "elapsed": run.elapsed(),
            "phase": "eval" if is_eval else timeline.phase,
        }
        place = self._places.standing_at(stacks.stack_of(timeline.thread.ident))
        if timeline.span == "data" and (in_worker := self._workers.standing_at()):
            place, stall["in_worker"] = in_worker, True
        record_stall(run.writer, self._who(), place, **stall)

    def _who(self) -> str:
        facts = self._training.run.open().info.facts
        return f"rank {facts['rank']}" if facts["world_size"] > 1 else "the script"
