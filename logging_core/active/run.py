"""The part of a run that lives in one process: what the hooks and the script's own calls act on."""

import threading
from collections import Counter
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from explog.logging_core.active.checkpoints import Checkpoints
from explog.logging_core.active.joined import JoinedRun
from explog.logging_core.active.pipeline import Pipeline
from explog.logging_core.active.process_log import ProcessLog, is_loader_worker
from explog.logging_core.active.rows import GRAD_NORM, apart_from_captured, read_values
from explog.logging_core.active.untrained import LastLogCall, Untrained
from explog.logging_core.dynamo import dynamo_skip_recursive, is_interruption
from explog.logging_core.exiting import uncaught_error
from explog.logging_core.guard import Guard
from explog.logging_core.hooks import printed
from explog.logging_core.hooks.columns import Values
from explog.logging_core.log.values import plain_number
from explog.logging_core.names import TIMER_PREFIX
from explog.logging_core.provenance import host_facts
from explog.logging_core.runs.settings import Settings
from explog.logging_core.sampling.resources import gpu_memory
from explog.logging_core.sampling.watcher import Watcher
from explog.logging_core.sampling.workers import watch_worker
from explog.logging_core.steps import events as ev
from explog.logging_core.steps.events import Timeline
from explog.logging_core.steps.phases import charge
from explog.logging_core.steps.reports import split_scores
from explog.logging_core.timing import spans
from explog.logging_core.timing.side_timers import SideTimers

if TYPE_CHECKING:
    from explog.logging_core.sampling.profiler import Profiler

_OTHER_THREADS = "Several threads trained at once; only the first one's steps are logged."
_NUMBERED_LATE = "`explog.step(number=N)` came after the first step, and so changed nothing."


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.timeline = Timeline()


class CapturedRun:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.log = ProcessLog(settings, self.finish)
        self.read_later: Callable[[Any], Any] = float
        """Reads a tensor without waiting for its device, once torch is there."""
        self.scored_step: Callable[[], int | None] = lambda: None
        """Gives the step of the weights that were last called, if they are not the latest."""
        self.look_for_failure: Callable[[BaseException | None], None] = lambda _: None
        """Takes an exception that the script has caught, and that may have ended its training."""
        self.profiler: Profiler | None = None
        self._start()

    def _start(self) -> None:
        self.threads = _PerThread()
        self.timeline = self.threads.timeline
        """The training thread's: at first this one, and then the first that trains."""
        self._guard = self.guard("a step could not be logged")
        self.pipeline = Pipeline(self.log, self.timeline, self._guard)
        self.started = self.is_learning = False
        self.joined: JoinedRun | None = None
        self.watcher = Watcher(self)
        self.checkpoints = Checkpoints(self.log)
        self._is_worker = self._is_numbered = False
        self._untrained, self._last_log_call = Untrained(self.log), LastLogCall()
        self._timers: list[str] = []
        self._side_timers = SideTimers()
        self._has_timers = self._finished = False

    # For the hooks.

    def guard(self, consequence: str) -> Guard:
        """Return a guard whose first fault is also noted in the log, for the summary to say."""
        return Guard(consequence, lambda: self.log.add_note(f"After a fault, {consequence}."))

    def adopt(self, timeline: Timeline, optimizers: int | None = None) -> bool:
        """Make a thread the training thread, unless another that is alive has trained."""
        with self.pipeline.lock:
            if self.started and timeline is self.timeline:
                return True
            if self.started and self.timeline.thread.is_alive():
                self.log.add_note(_OTHER_THREADS)
                return False
            if self.started:
                self.pipeline.drain()
            timeline.keep_all()
            if optimizers is not None:
                timeline.events.appendleft((0, None, ev.OPTIMIZERS, (optimizers, False)))
            self.timeline = self.pipeline.timeline = timeline
            return True

    def begin_training(self) -> None:
        """Open the log: now it is sure that this is no launcher, and its rank is known."""
        self.started = True
        facts, clock = host_facts(), "cuda" if self.pipeline.gpu else "host"
        self.log.add_facts(clock=clock, versions=facts["versions"], hardware=facts["hardware"])
        self.log.open().has_steps = True
        self.pipeline.writes = self.joined is None
        if self.joined is None and not self._is_numbered:
            with self.guard("the steps are counted on from the log's last"):
                self.checkpoints.resume()
        if values := self._untrained.take_first_step():
            self.report(Values(values))
        self._watch()

    def drain(self, timeline: Timeline) -> None:
        """Write the steps before an event that may begin one. Hooks call it once it is `due`."""
        pipeline = self.pipeline
        printed.watch_reopened()
        if self.started and timeline is self.timeline:
            phase = timeline.phase
            timeline.add(ev.OVERHEAD)
            if pipeline.gpu is not None:
                pipeline.gpu.poll()
            pipeline.drain(wait=False)
            if self.profiler is not None:
                self.profiler.before_step()
            timeline.add(phase)

    def drain_at_checkpoint(self) -> None:
        """Write the steps that a checkpoint holds: those before it now, and the last at its end."""
        if self.started:
            self.pipeline.drain()
            self.pipeline.due = 0

    def report(self, values: Values) -> None:
        """Take values that the script has printed, or given to another logger."""
        step = values.weights_step = self.scored_step()
        if not self.started:
            follows_log = self._last_log_call.precedes_caller()
            if step is not None:
                self.pipeline.rows.write_scores(read_values(values), step)
                return
            if self.joined is None:
                self._untrained.report(values, self.is_learning, follows_log)
                return
            if follows_log:
                self.joined.recorder.write_values(read_values(values), self.joined.recorder.step)
                return
        for key, value in values.items():  # In place, since the dict also says where it came from.
            if hasattr(value, "device"):
                values[key] = self.read_later(value)
        self.timeline.note(ev.VALUES, values)

    def step_in_progress(self) -> int:
        if not self.started or self.joined is not None:
            return self.log.open().step
        with self.pipeline.lock:
            self.pipeline.drain()
            return self.log.opened_at.step + self.pipeline.tracker.step_in_progress()

    def steps_completed(self) -> int | None:
        """Return the step that a checkpoint saved now holds, or None before any training."""
        if not self.started or self.joined is not None:
            return self.log.recorder.step if self.log.recorder and self.joined else None
        with self.pipeline.lock:
            self.pipeline.drain()
            return self.log.opened_at.step + self.pipeline.tracker.steps_completed()

    def may_know_weights(self) -> bool:
        """Tell whether there are earlier weights: of this training, or in a log that goes on."""
        return self.started or (self.settings.append and not self._untrained.is_helper())

    def steps_of(self, fingerprints: set[float]) -> dict[float, int]:
        """Return the step of each fingerprint that the weights had at one earlier step alone."""
        latest = self.steps_completed()
        evaluated, saved = self.pipeline.rows.evaluated, self.checkpoints.known()
        found = {}
        for fingerprint in fingerprints:
            steps = {each["step"] for each in saved if fingerprint in each.get("fingerprints", ())}
            steps.update([evaluated[fingerprint]] if fingerprint in evaluated else [])
            if len(steps) == 1 and (step := steps.pop()) is not None:
                found[fingerprint] = step
        return {} if self.started and latest in found.values() else found

    def _watch(self) -> None:
        if not self.watcher.sees_training:
            printed.watch_reopened()
            self._untrained.flush(trained=True)
            self.watcher.start()

    def begin_as_worker(self) -> None:
        """Take this process for a DataLoader's worker, whose timers overlap the training."""
        self._is_worker = True
        watch_worker(self.settings)

    # For the script's own calls.

    @dynamo_skip_recursive
    def log_values(self, values: Mapping[str, Any]) -> None:
        with self._guard:
            if self.log.pass_to_parent(values):
                return
            if self.started and self.joined is None:
                step = self.step_in_progress()  # It may begin another run's log.
                self.pipeline.rows.logs_grad_norm &= GRAD_NORM not in values
                values = apart_from_captured(values)
            if (earlier := self.scored_step()) is not None:
                scores, values = split_scores(values) if self.started else (dict(values), {})
                self.pipeline.rows.write_scores(scores, earlier)
                if not values:
                    return
            if self.joined is not None:
                self.log.open().write_values(values, self.log.open().step_for_call())
            elif self.started:
                self.log.open().write_values(values, step)
            else:
                self._last_log_call.mark()
                self._untrained.log(values, self._time_in_timers())

    def _time_in_timers(self) -> dict[str, int]:
        times: Counter[str] = Counter()
        if self._has_timers and self.threads.timeline is self.timeline:
            self.pipeline.hand_over_time()
            while self.pipeline.tracker.done:
                times.update(charge(self.pipeline.tracker.done.pop())[0])
        return dict(times)

    def add_args(self, args: dict[str, Any]) -> None:
        self.log.add_args(args)

    @dynamo_skip_recursive
    def add_duration(self, name: str, seconds: float) -> None:
        with self._guard:
            if not self.log.pass_to_parent({f"{TIMER_PREFIX}{name}": seconds}):
                step = self.step_in_progress()
                self.log.open().add_value(f"{TIMER_PREFIX}{name}", seconds, step)

    @dynamo_skip_recursive
    def enter(self, phase: str) -> None:
        if self.threads.timeline is self.timeline and not (self._is_worker or is_interruption()):
            self._has_timers = True
            self._timers.append(self.timeline.phase)
            self.timeline.add(phase, ev.TIMER)
        else:
            self._side_timers.start(phase)

    @dynamo_skip_recursive
    def leave(self) -> None:
        if self._side_timers.open:
            self.add_duration(*self._side_timers.stop())
        elif self._timers:
            self.threads.timeline.add(self._timers.pop())

    @dynamo_skip_recursive
    def begin_step(self, samples: object, tokens: object) -> None:
        with self._guard:
            counts = [None if n is None else int(n) for n in map(plain_number, (samples, tokens))]
            if self.adopt(timeline := self.threads.timeline):
                if not self.started:
                    self.begin_training()
                timeline.add(timeline.phase, ev.DECLARED, tuple(counts))
                self.pipeline.drain()

    @dynamo_skip_recursive
    def number_step(self, number: int) -> None:
        """Number the first step of this process. Later calls could only repeat that."""
        if self._is_numbered or self.joined is not None or is_loader_worker():
            return
        self._is_numbered = True
        with self._guard, self.pipeline.lock:
            if self.started:
                self.pipeline.drain()
            if self.pipeline.tracker.steps_completed():
                self.log.add_note(_NUMBERED_LATE)
            elif self.log.open().resumed or number != 1:
                self.checkpoints.resume_after(number - 1)

    def join(self, args: dict[str, Any]) -> JoinedRun | None:
        """Hand the run's log to a `ModelTrainerLog`, unless one has had it."""
        if self.joined is not None or is_loader_worker():
            return None
        self.log.add_args(args)
        with self.pipeline.lock:
            if self.started:
                self.pipeline.finish(interrupted=False)
            else:
                self.adopt(self.threads.timeline)
            # Its rows are written at once, so they cannot wait for a GPU.
            self.pipeline.writes, self.pipeline.gpu = False, None
            self.timeline.use_host_clock()
            self.pipeline.tracker.splits_runs = False
            self.log.add_facts(joined=True, clock="host")
            self.joined = JoinedRun(self.pipeline, self.log.open(), self._mark_log_call)
        self._watch()
        return self.joined

    def _mark_log_call(self) -> None:
        if not self.started:
            self._last_log_call.mark()

    # The life of the process.

    def restart_after_fork(self) -> None:
        """A forked child adds to its parent's log, until it trains and gets one of its own."""
        if self.log.recorder is not None and self.started and self.joined is None:
            self.log.recorder.step = self.log.opened_at.step + self._step_at_fork
        self.log.restart_after_fork()
        self._start()

    def before_fork(self) -> None:
        self._step_at_fork = 0
        if self.started and self.joined is None:
            with self._guard:
                self._step_at_fork = self.step_in_progress() - self.log.opened_at.step

    def has_unwritten(self) -> bool:
        """Tell whether `finish` has anything to do."""
        is_script = self.settings.alone and self.settings.is_first_process()
        has_log = self.log.recorder is not None or is_script or self._untrained.has_values()
        return has_log and not self._finished

    @dynamo_skip_recursive
    def finish(self, error: BaseException | None = None) -> None:
        """End this process's part, on `error` or else on the exception that is ending it."""
        self.watcher.stop()
        if not self.has_unwritten() or self.log.is_launcher():
            return
        self._finished, error = True, error or uncaught_error()
        with Guard("the last steps could not be timed"):
            spans.finish()
            self.pipeline.finish(bool(error))
            if self.profiler is not None:
                self.profiler.finish(bool(error))
            if self.joined is not None:
                self.joined.collect()
            if type(error).__name__ == "OutOfMemoryError":
                self.log.add_facts(out_of_memory=gpu_memory())
        with Guard("the log could not be closed"):
            self._untrained.flush(trained=False)
            self.watcher.report_places()
            if not self._untrained.is_helper():
                self.log.close(error)
