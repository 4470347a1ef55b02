"""The training that one process is seen to do: what the hooks act on.

Until it has `started`, values wait or make steps of their own. From then on the pipeline makes the
rows, unless a `ModelTrainerLog` has `joined`, whose calls of `log` make them instead.
"""

import os
import threading
from collections import Counter
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from explog.logging_core.active.columns import Values
from explog.logging_core.active.pending import LastLogCall, PendingValues
from explog.logging_core.active.pipeline import Pipeline
from explog.logging_core.active.record import Record
from explog.logging_core.active.rows import apart_from_captured, read_values
from explog.logging_core.active.run import ActiveRun, SharedStep
from explog.logging_core.dynamo import dynamo_skip_recursive, is_interruption
from explog.logging_core.exiting import is_loader_worker, uncaught_error
from explog.logging_core.guard import Guard
from explog.logging_core.log.values import Content, plain_number
from explog.logging_core.provenance import host_facts
from explog.logging_core.sampling.heartbeat import watch_worker
from explog.logging_core.sampling.resources import gpu_memory
from explog.logging_core.sampling.watcher import Watcher
from explog.logging_core.steps import events as ev
from explog.logging_core.steps.events import Timeline
from explog.logging_core.steps.phases import charge
from explog.logging_core.steps.reports import split_scores
from explog.logging_core.timing import spans
from explog.logging_core.timing.phases import Times

if TYPE_CHECKING:
    from explog.logging_core.hooks.variables import Variables
    from explog.logging_core.sampling.profiler import Profiler

_OTHER_THREADS = "Several threads trained at once; only the first one's steps are logged."
_NUMBERED_LATE = "`explog.step(number=N)` came after the first step, and so changed nothing."
_STEP_AHEAD = (
    "`explog.log(step=N)` named a step that the training had not reached, so N may count something "
    "else. Without `step`, values stand at the training's own step."
)


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.timeline = Timeline()


class Training:
    def __init__(
        self, record: Record, follow_streams: Callable[[], None], catch_up: Callable[[], None]
    ) -> None:
        """Take what finds a replaced stdout or stderr, and what reads the lines that wait."""
        self.record, self.settings = record, record.settings
        self._follow_streams, self._catch_up = follow_streams, catch_up
        self.read_later: Callable[[Any], Any] = float
        """Reads a tensor without waiting for its device, once torch is there."""
        self.scored_step: Callable[[bool], int | None] = lambda may_wait: None
        """Gives the step of the weights that were last called, if they are not the latest."""
        self.is_in_step: Callable[[], bool] = lambda: False
        """Tells whether the script has an optimizer, and has made a forward pass for training."""
        self.has_paused: Callable[[], bool] = lambda: True
        """Tells whether the script has evaluated or loaded weights since it last trained."""
        self.on_values: Callable[[Mapping[str, Any]], None] | None = None
        """Is shown what the script reports or logs, while a check for bugs waits for a score."""
        self.variables: Variables | None = None
        self.on_finish: Callable[[bool], None] = lambda has_failed: None
        self.profiler: Profiler | None = None
        self._begin_process(ActiveRun(record))

    def _begin_process(self, run: ActiveRun) -> None:
        run.training = self
        self.threads = _PerThread()
        self.timeline = self.threads.timeline
        """The training thread's: at first this one, and then the first that trains."""
        self.guard = self.new_guard("a step could not be logged")
        self.pipeline = Pipeline(run, self.timeline, self.guard, self._catch_up)
        self.started = self.joined = False
        self.is_learning = False
        """Whether a model has been called in training mode."""
        self.has_timers = False
        self.watcher = Watcher(self)
        self._pending, self._last_log_call = PendingValues(run, self.record), LastLogCall()
        self._is_worker = self._is_numbered = self._finished = False
        self._step_at_fork = 0
        self._early_names: set[str] = set()
        self._own_names: set[str] = set()
        """Those logged before `explog.step` began the training. They stay until a model trains."""

    @property
    def run(self) -> ActiveRun:
        """Each fold or trial that the process trains is a new one."""
        return self.pipeline.run

    def new_guard(self, consequence: str) -> Guard:
        """Return a guard whose first fault is also noted in the log, for the summary to say."""
        return Guard(consequence, lambda: self.run.add_note(f"After a fault, {consequence}."))

    # For the hooks.

    def adopt(self, timeline: Timeline, optimizers: int | None = None) -> bool:
        """Make a thread the training thread, unless another that is alive has trained."""
        with self.pipeline.lock:
            if self.started and timeline is self.timeline:
                return True
            if self.started and self.timeline.thread.is_alive():
                self.run.add_note(_OTHER_THREADS)
                return False
            if self.started:
                self.pipeline.drain()
            timeline.keep_all()
            if optimizers is not None:
                timeline.events.appendleft((0, None, ev.OPTIMIZERS, (optimizers, False)))
            self.timeline = self.pipeline.timeline = timeline
            return True

    def start(self) -> None:
        """Open the log: now it is sure that this is no launcher, and its rank is known."""
        self.started = True
        facts, clock = host_facts(), "cuda" if self.pipeline.gpu else "host"
        self.run.add_facts(clock=clock, versions=facts["versions"], hardware=facts["hardware"])
        self.run.open_to_train().has_steps = True
        self.pipeline.writes = not self.joined
        if not (self.joined or self._is_numbered):
            with self.new_guard("the steps are counted on from the log's last"):
                self.pipeline.checkpoints.resume()
        with self.pipeline.lock:
            self.run.media.release(self.run.opened_at.step)
            data_sets = self.pipeline.tracker.history.reports.data_sets
            data_sets.keep_baselines_apart(self._pending.waiting)
        if values := self._pending.take_first_step():
            first = Values(values)
            first.clues = values.said()
            self.report(first)
        self.pipeline.share_step()
        self._watch()

    def made_loader_pass(self, workers: int) -> None:
        self.watcher.start_early()
        if workers and self.pipeline.shared_step is None:
            self.pipeline.shared_step = SharedStep(self.settings.folder, os.getpid())
            self.pipeline.share_step()

    def start_as_worker(self) -> None:
        """Take this process for a DataLoader's worker, whose timers overlap the training."""
        self._is_worker = True
        watch_worker(self.settings)

    def drain(self, timeline: Timeline) -> None:
        """Write the steps before an event that may begin one. Hooks call it once it is `due`."""
        pipeline = self.pipeline
        self._follow_streams()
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

    def is_steady(self) -> bool:
        """Tell whether `report` would only note its values, and a drain is sure to follow."""
        return self.started and not (self._finished or self.on_values or self.has_paused())

    def report(self, values: Values) -> None:
        """Take values that the script has printed, or given to another logger."""
        if self.on_values:
            self.on_values(values)
        step = values.weights_step = self.scored_step(_are_numbers(values))
        if not self.started:
            follows_log = self._last_log_call.precedes_caller()
            if step is not None and (self.run.is_open or self.settings.is_first_process()):
                self.run.write_scores(read_values(values), step)
                return
            if not self.joined:
                self._pending.report(self._of_checkpoint(values), self.is_learning, follows_log)
                return
            if follows_log:
                self.run.write_values(read_values(values), self.run.step)
                return
        for key, value in values.items():  # In place, since the dict also says where it came from.
            if hasattr(value, "device"):
                values[key] = self.read_later(value)
        self.note_values(values)

    def note_values(self, values: Values) -> None:
        self.timeline.events.append((0, None, ev.VALUES, values))

    def keep_media(self, name: str, content: Content, is_saved: bool = False) -> None:
        """Take a picture or the like that the script has saved, or given to another logger."""
        if is_loader_worker():
            return
        step = self.scored_step(False)
        with self.pipeline.lock:
            if self.started or self.joined:
                now = self.step_in_progress()  # It may begin the next run.
                self.run.add_media([(name, content)], now if step is None else step, is_saved)
            else:
                step = step or self._of_checkpoint(Values()).weights_step
                self.run.add_early_media(name, content, step or self._pending.last_step(), is_saved)

    def step_in_progress(self) -> int:
        if not self.started or self.joined:
            return self.run.open().step
        with self.pipeline.lock:
            self.pipeline.drain()
            return self.run.opened_at.step + self.pipeline.tracker.step_in_progress()

    def steps_completed(self) -> int | None:
        """Return the step that a checkpoint saved now holds, or None before any training."""
        if not self.started or self.joined:
            return self.run.step if self.joined else None
        with self.pipeline.lock:
            self.pipeline.drain()
            return self.run.opened_at.step + self.pipeline.tracker.steps_completed()

    def may_know_weights(self) -> bool:
        """Tell whether there are earlier weights: of this training, or in an earlier one's log."""
        return self.started or self.settings.append or self._pending.follows_training()

    def needs_optimizer(self) -> bool:
        """Tell whether this job is appended to a training that had one."""
        earlier = self.pipeline.checkpoints.logs() if self.settings.append else []
        return any(info.facts.get("optimizers") for info in earlier)

    def steps_of(self, fingerprints: set[float]) -> dict[float, int]:
        """Return the step of each fingerprint that the weights had at one earlier step alone."""
        latest = self.steps_completed()
        evaluated, saved = self.pipeline.rows.evaluated, self.pipeline.checkpoints.known()
        found = {}
        for fingerprint in fingerprints:
            steps = {c.get("step") for c in saved if fingerprint in c.get("fingerprints", ())}
            steps.update([evaluated[fingerprint]] if fingerprint in evaluated else [])
            if len(steps) == 1 and (step := steps.pop()) is not None:
                found[fingerprint] = step
        return {} if self.started and latest in found.values() else found

    def knows_weights_after(self, step: int) -> bool:
        saved = (each.get("step") for each in self.pipeline.checkpoints.known())
        return any(
            later and later > step for later in (*saved, *self.pipeline.rows.evaluated.values())
        )

    def _of_checkpoint(self, values: Values) -> Values:
        """Go by the script's files, where its models have not shown whose weights were scored."""
        checkpoints = self.pipeline.checkpoints
        if values.weights_step is None and self.may_know_weights():
            values.weights_step = checkpoints.step_in_use()
            values.overwritten = None if values.weights_step else checkpoints.overwritten()
        return values

    def _watch(self) -> None:
        if not self.watcher.sees_training:
            self._follow_streams()
            self._pending.flush(trained=True)
            self.watcher.start()

    # For the script's own calls.

    def log_values(self, values: Mapping[str, Any], given: int | None) -> None:
        """Write values at the step that the script has `given`, or else find their step."""
        if self.on_values:
            self.on_values(values)
        step = None
        if self.started and not self.joined:
            step = self.step_in_progress()  # It may begin the next run.
            self.pipeline.rows.optional.difference_update(values)
            values = apart_from_captured(values, () if self.is_learning else self._own_names)
            if given is not None and given > step + 1:
                self.run.add_note(_STEP_AHEAD)
        earlier = self.scored_step(_are_numbers(values)) if given is None else None
        if earlier is not None and (
            self.started or self.run.open().opened_at.has_rows or self.joined
        ):
            scores, values = split_scores(values) if self.started else (dict(values), {})
            self.run.write_scores(scores, earlier)
        if values and (self.started or self.joined):
            self.run.write_values(values, step if given is None else given)
        elif values:
            self._last_log_call.mark()
            if self.is_in_step():
                self.run.open_to_train()
                values = apart_from_captured(values)
            self._early_names |= values.keys() & {"loss", "lr"}
            own = (
                self._of_checkpoint(Values(values))
                if self.run.open().info.is_evaluating
                else Values(values)
            )
            self._pending.log(own, self._time_in_timers(), given)

    def _time_in_timers(self) -> Times:
        times: Counter[str] = Counter()
        if self.has_timers and self.threads.timeline is self.timeline:
            self.pipeline.hand_over_time()
            while self.pipeline.tracker.done:
                times.update(charge(self.pipeline.tracker.done.pop())[0])
        return dict(times)

    @dynamo_skip_recursive
    def timeline_for_timer(self) -> Timeline | None:
        """Return the timeline in which a timer that starts now is a phase, if it is one."""
        if self.threads.timeline is not self.timeline or self._is_worker or is_interruption():
            return None
        self.has_timers = True
        return self.timeline

    @dynamo_skip_recursive
    def begin_step(self, samples: object, tokens: object) -> None:
        with self.guard:
            counts = [None if n is None else int(n) for n in map(plain_number, (samples, tokens))]
            if self.adopt(timeline := self.threads.timeline):
                if not self.started:
                    self._own_names = self._early_names
                    self.start()
                timeline.add(timeline.phase, ev.DECLARED, tuple(counts))
                self.pipeline.drain()

    @dynamo_skip_recursive
    def number_step(self, number: int) -> None:
        """Number the first step of this process. Later calls could only repeat that."""
        if self._is_numbered or self.joined or is_loader_worker():
            return
        self._is_numbered = True
        with self.guard, self.pipeline.lock:
            if self.started:
                self.pipeline.drain()
            if self.pipeline.tracker.steps_completed():
                self.run.add_note(_NUMBERED_LATE)
            elif self.run.open().opened_at.has_rows or number != 1:
                self.pipeline.checkpoints.resume_after(number - 1)

    def join(self, args: dict[str, Any]) -> ActiveRun | None:
        """Hand the run to a `ModelTrainerLog`, unless one has had it."""
        if self.joined or is_loader_worker():
            return None
        self.run.add_args(args)
        with self.pipeline.lock:
            if self.started:
                self.pipeline.finish(interrupted=False)
            else:
                self.adopt(self.threads.timeline)
            # Its rows are written at once, so they cannot wait for a GPU.
            self.pipeline.writes, self.pipeline.gpu = False, None
            self.timeline.use_host_clock()
            self.pipeline.tracker.splits_runs = False
            self.run.add_facts(joined=True, clock="host")
            self.joined = self.run.open_to_train().has_phases = True
            self.run.media.release(self.run.opened_at.step)
        self._watch()
        return self.run

    def take_times(self) -> Times:
        if not self.started and self.pipeline.handovers:  # The first only starts the clock.
            self._last_log_call.mark()
        return self.pipeline.take_times()

    # The life of the process.

    def before_fork(self) -> None:
        if self.started and not self.joined:
            with self.guard:
                self._step_at_fork = self.step_in_progress()

    def restart_after_fork(self) -> None:
        if self.started and not self.joined:
            self.run.step = self._step_at_fork
        self.record.restart_after_fork()
        self._begin_process(self.run.for_forked_child())

    def has_unwritten(self) -> bool:
        """Tell whether `finish` has anything to do."""
        is_script = self.settings.alone and self.settings.is_first_process()
        return not self._finished and (self.run.is_open or is_script or self._pending.has_values())

    @dynamo_skip_recursive
    def finish(self, error: BaseException | None = None) -> None:
        """End this process's part, on `error` or else on the exception that is ending it."""
        self.watcher.stop()
        if not self.has_unwritten():
            return
        if self._pending.is_launcher():
            with Guard("the scores of a checkpoint are not logged"):
                self._pending.flush(trained=False)
            return
        self._finished, error = True, error or uncaught_error()
        with Guard("the last steps could not be timed"):
            spans.finish()
            if self.variables and not error:
                self.variables.evaluation_ends(has_trained=False)
            self.pipeline.finish(bool(error))
            self.on_finish(bool(error))
            if self.profiler is not None:
                self.profiler.finish(bool(error))
            if self.joined:
                self.pipeline.collect()
            if type(error).__name__ == "OutOfMemoryError":
                self.run.add_facts(out_of_memory=gpu_memory())
        with Guard("the log could not be closed"):
            self._pending.finish()
            self.watcher.report_places()
            if not self._pending.is_helper():
                self.run.media.release()
                self.record.end_last(self.run.open(), error)


def _are_numbers(values: Mapping[str, Any]) -> bool:
    """Tell whether values are on the host, so that the script has waited for its device."""
    return all(getattr(value, "is_cpu", True) for value in values.values())
