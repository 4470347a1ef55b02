"""Runs torch's profiler for a few steps after the warm-up, and writes what it saw to the log."""

import functools
import gc
import gzip
import math
import os
import tempfile
import threading
import warnings
import weakref
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from time import perf_counter_ns
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling
from torch.cuda import is_current_stream_capturing

from explog.logging_core import dynamo
from explog.logging_core.guard import muted
from explog.logging_core.log.paths import record_folder
from explog.logging_core.patching import Patches, transparent
from explog.logging_core.sampling import trace
from explog.logging_core.sampling.stacks import children_of, unwrapped
from explog.logging_core.steps import events as ev
from explog.logging_core.steps.records import Step

PEAK_VARIABLE = "EXPLOG_PEAK_TFLOPS"

if TYPE_CHECKING:
    from explog.logging_core.active.training import Training

_WARM_UP = 10
_STEPS = 5
# A call of a layer makes about 10 kB of trace. Long or large steps are profiled in smaller numbers.
_ENOUGH_CALLS = 4_000
_MOST_CALLS = 20_000
_ENOUGH_NANOSECONDS = 5_000_000_000
_WORK = (ev.CALL, ev.BACKWARD, ev.UPDATE)
_OWN_PROFILER = "the script runs a profiler of its own"

_uses_cuda: Callable[[], bool] = torch.cuda.is_initialized


class Profiler:
    """Decides when to profile. Only the first rank does."""

    def __init__(self, training: "Training") -> None:
        self._training, self._guard = training, training.new_guard("there is no profile")
        self._window: _Window | None = None
        self._steps = 0
        self._is_over = False
        self._has_rival = bool(os.getenv("NSYS_PROFILING_SESSION_ID"))
        """Whether the script runs, or has run, another profiler."""

    def before_step(self) -> None:
        """Start or stop. The training thread calls it after it has drained the pipeline."""
        if self._is_over:
            return
        self._training.pipeline.due = 0
        if _uses_cuda() and is_current_stream_capturing():
            if self._window is not None:  # The operators that go into a graph do not run now.
                self._window.until = min(self._window.until, perf_counter_ns())
            return
        before, self._steps = self._steps, self._training.pipeline.tracker.history.steps
        if self._window is not None:
            if self._window.has_enough():
                self._training.pipeline.timeline.add(
                    ev.SETUP
                )  # Reading the trace is no step's time.
                self._stop("the script was capturing a CUDA graph")
        elif self._steps >= _WARM_UP and (self._steps > before or self._steps > _WARM_UP):
            self._training.pipeline.timeline.add(ev.SETUP)
            self._start()

    def finish(self, interrupted: bool) -> None:
        if self._steps:
            self._stop(f"it needs {_WARM_UP + 1} steps, and the run ended before", interrupted)

    def _start(self) -> None:
        if self._training.run.open().info.facts.get("rank"):
            self._is_over = True
        elif self._has_rival or torch._C._autograd._profiler_enabled():
            self._stop(_OWN_PROFILER)
        else:
            self._is_over = True  # It stays so if starting fails.
            with self._guard, muted:
                too_long = functools.partial(self._stop, "a step calls too many layers")
                self._window, self._is_over = _Window(self._training, too_long), False

    def _stop(self, reason: str, interrupted: bool = False) -> None:
        """Write the profile of the steps so far, or else a note that gives the `reason`."""
        window = self._window
        # A profiler belongs to the thread that started it.
        if self._is_over or (window is not None and window.thread != threading.get_ident()):
            return
        self._window, self._is_over = None, True
        with self._guard, muted:
            if window is None or not window.close(interrupted):
                self._training.run.add_note(f"There is no profile: {reason}.")

    def make_way(self, *_: Any, **__: Any) -> None:
        """Take the start of another profiler. A process can have only one at a time."""
        self._has_rival |= not muted.depth
        self._stop_early(_OWN_PROFILER)

    def before_swap(self, *_: Any, **__: Any) -> None:
        """torch's profiler keeps weak references to operators' inputs, and a swap refuses those."""
        self._stop_early("the script swaps tensors")

    def _stop_early(self, reason: str) -> None:
        if self._window is not None and not muted.depth:
            self._stop(reason)

    def leave_to_parent(self) -> None:
        """A DataLoader's worker would otherwise record for as long as it lives."""
        if self._window is not None:
            torch._C._autograd._enable_record_function(False)
            self._window.marks.remove()
            self._is_over = True


class _Window:
    """A profiler that is running, and the steps that have ended since it started."""

    def __init__(self, training: "Training", on_full: Callable[[], None]) -> None:
        self.thread, self._training = threading.get_ident(), training
        self._first = training.step_in_progress()
        training.run.add_facts(
            profiled_steps=[self._first, self._first + _STEPS + 1]
        )  # An estimate.
        self.until = math.inf
        """Steps that end after this moment do not count."""
        self._ended: dict[Step, Step] = {}
        self._device = getattr(training.pipeline.gpu, "device", None)
        activities = [torch.profiler.ProfilerActivity.CPU]
        if _uses_cuda():
            activities.append(torch.profiler.ProfilerActivity.CUDA)
        self._profile = torch.profiler.profile(activities=activities, record_shapes=True)
        quiet = Patches()
        quiet.set_variable("KINETO_LOG_LEVEL", os.getenv("KINETO_LOG_LEVEL", "6"))
        self.marks = LayerMarks(_MOST_CALLS, on_full)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                self._profile.start()
        except BaseException:
            self.marks.remove()
            raise
        finally:
            quiet.undo()
        self._marked: list[int] = []
        for _ in range(3):  # Several tries, as a pause may come between a mark and the clock.
            with torch._C._profiler._RecordFunctionFast(trace.CLOCK_MARK):
                self._marked.append(perf_counter_ns())
        training.pipeline.on_steps = self._keep

    def has_enough(self) -> bool:
        if self.until < math.inf:
            return True
        is_long = perf_counter_ns() - self._marked[0] > _ENOUGH_NANOSECONDS
        is_large = self.marks.calls > _ENOUGH_CALLS
        return len(self._whole_steps()) > (0 if is_long or is_large else _STEPS)

    def close(self, interrupted: bool) -> bool:
        """Stop, and write the profile. Return False if no whole step was seen."""
        training = self._training
        self.marks.remove()
        training.pipeline.on_steps = None
        if interrupted:  # Stopping waits for the GPU, which may be what hangs.
            self._profile.profiler.use_device = None  # type: ignore[union-attr]
        with nullcontext() if self._device is None else torch.cuda.device(self._device):
            self._profile.stop()
        training.run.add_facts(profiled_steps=[self._first, training.step_in_progress()])
        # The first step pays for the profiler's own warm-up.
        steps = self._whole_steps()[1:] or self._whole_steps()
        try:
            if not steps:
                return False
            with tempfile.TemporaryDirectory() as folder:
                self._profile.export_chrome_trace(file := os.path.join(folder, "trace.json"))
                text = Path(file).read_text(errors="replace")
        finally:
            # The results refer to tensors, and would otherwise live until a garbage collection.
            self._profile.profiler = None
        spans = trace.read_spans(text)
        profile = trace.figures(spans, self._step_and_phase(steps, spans), len(steps))
        training.run.add_facts(profile=profile | self._device_facts() | {"trace": self._save(text)})
        return True

    def _keep(self, steps: list[Step]) -> None:
        for step in steps:  # Copies, because a GPU's times later replace the host's.
            self._ended.setdefault(step, replace(step))

    def _whole_steps(self) -> list[list[Step]]:
        """Return the pieces of each step that did all its training inside the window."""
        steps: list[list[Step]] = [[]]
        for piece in list(self._ended.values()):
            steps[-1].append(piece)
            if piece.number and piece.end < self.until:
                steps.append([])

        def is_whole(step: list[Step]) -> bool:
            # The profiler starts inside a call, but before any of that call's work.
            early = (e[2] for piece in step for e in piece.events if e[0] < self._marked[0])
            return [kind for kind in early if kind in _WORK] in ([], [ev.CALL])

        return list(filter(is_whole, steps[:-1]))

    def _step_and_phase(
        self, steps: list[list[Step]], spans: list[trace.Span]
    ) -> Callable[[float], tuple[int, str] | None]:
        """Return a function that gives the step and the phase of a time in the trace."""
        marks = (span.start for span in spans if span.name == trace.CLOCK_MARK)
        offset = max(mark - time / 1000 for mark, time in zip(marks, self._marked, strict=True))
        starts, places = [], []
        for number, step in enumerate(steps):
            for time, phase, _, _ in (event for piece in step for event in piece.events):
                if phase is not None:
                    starts.append(time / 1000 + offset)
                    places.append((number, phase))
        starts.append(steps[-1][-1].end / 1000 + offset)
        padded = [None, *places, None]
        return lambda time: padded[bisect_right(starts, time)]

    def _device_facts(self) -> dict[str, Any]:
        name = torch.cuda.get_device_name(self._device) if _uses_cuda() else None
        peak = None
        with self._training.new_guard(f"{PEAK_VARIABLE} is left out, since it is no number"):
            peak = float(os.getenv(PEAK_VARIABLE) or 0) or None
        return {"gpu": name, "peak_tflops": peak}

    def _save(self, text: str) -> str | None:
        """Return the trace's path from the log's folder."""
        run = self._training.run.open()
        log = run.writer.path
        path = record_folder(log, run.info.facts["experiment_id"]) / "trace.json.gz"
        with self._training.new_guard("the profiler's trace was not kept"):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(gzip.compress(text.encode(), compresslevel=1))
            return os.path.relpath(path, log.parent)
        return None


class LayerMarks:
    """Hooks would be saved with a model and make torch.compile warn, so the class is patched."""

    def __init__(self, most_calls: int, on_full: Callable[[], None]) -> None:
        self.calls = 0
        self._most_calls, self._on_full = most_calls, on_full
        self._roots = _roots_of_modules()
        self._names: dict[int, str] = {}
        self._kinds: Counter[str] = Counter()
        self._open: set[Any] = set()
        self._patches = Patches()
        original: Any = nn.Module._call_impl
        enter, leave = dynamo.shield(LayerMarks._enter), dynamo.shield(LayerMarks._leave)

        @transparent
        def _call_impl(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling():
                return original(module, *args, **kwargs)
            mark = enter(self, module)
            try:
                return original(module, *args, **kwargs)
            finally:
                leave(self, mark)

        self._patches.set(nn.Module, "_call_impl", _call_impl)

    def remove(self) -> None:
        """A mark must not outlast its profiler, whose memory it would write to."""
        self._patches.undo()
        self._roots, self._names = {}, {}
        for mark in list(self._open):
            self._leave(mark)

    def _enter(self, module: nn.Module) -> Any:
        self.calls += 1
        if self.calls > self._most_calls:
            self._on_full()
        if id(module) not in self._names:
            if root := self._roots.pop(id(module), None):
                self._name_model(root())
            elif not _is_graph(module) and (children_of(module) or module._parameters):
                self._name_model(module)  # It is new, or `gc.freeze` has hidden it.
        if (name := self._names.get(id(module))) is None:
            return None
        self._open.add(mark := torch._C._profiler._RecordFunctionFast(name))
        mark.__enter__()
        return mark

    def _leave(self, mark: Any) -> None:
        if mark in self._open:
            self._open.remove(mark)
            mark.__exit__(None, None, None)

    def _name_model(self, root: Any) -> None:
        """Models of one class are numbered as they are first called, so an idle copy is not."""
        if root is not None and id(root) not in self._names:
            self._kinds[kind := type(unwrapped(root)).__name__] += 1
            self._name(root, kind if self._kinds[kind] == 1 else f"{kind}#{self._kinds[kind]}")

    def _name(self, module: Any, path: str) -> None:
        if id(module) not in self._names:
            model = unwrapped(module)
            self._names[id(module)] = trace.layer_mark(path, type(model).__name__)
            for name, child in children_of(module).items():
                self._name(child, f"{path}.{name}" if module is model else path)


def _roots_of_modules() -> dict[int, Callable[[], Any]]:
    """Return each module's outermost one, by id. A script may only call a model's parts."""
    modules = [x for x in gc.get_objects() if issubclass(type(x), nn.Module)]
    inner = {id(child) for module in modules for child in children_of(module).values()}
    roots: dict[int, Callable[[], Any]] = {}
    for root in modules:
        parts = [] if id(root) in inner or _is_graph(root) else [root]
        for part in parts:
            if id(part) not in roots:
                roots[id(part)] = weakref.ref(root)
                parts += children_of(part).values()
    return roots


def _is_graph(module: nn.Module) -> bool:
    """Tell the graphs that torch.compile's back ends call, which are none of the user's layers."""
    return issubclass(type(module), torch.fx.GraphModule) and not children_of(module)
