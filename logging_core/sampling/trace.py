"""Adds up a profiler's trace by layer and by operator. It knows no torch.

Time is the GPU's if the trace has kernels, and otherwise the host's. Each moment is charged once:
to the innermost operator and layer, or for a backward pass to the layer that made its node.
"""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from statistics import median
from typing import Any, TypeVar

from explog.logging_core.sampling import flops

Key = TypeVar("Key")

CLOCK_MARK = "explog: start"
"""An event whose time on the host's clock is known."""

_LAYER = re.compile(r"(.*) \((\w+)\) \[layer\]")
_BACKWARD = "autograd::engine::evaluate_function: "
_ON_HOST = ("cpu_op", "user_annotation", "cuda_runtime", "cuda_driver")
_ON_GPU = ("kernel", "gpu_memcpy", "gpu_memset")
_COMPILED = re.compile(r"Torch-Compiled Region|## Call CompiledFxGraph|CompiledFunction")
_TRANSFER = re.compile(r"Memcpy \w+|nccl\w*?Kernel_[A-Za-z]+|gloo:\w+")
_NOT_TRAINING = (None, "data", "eval", "checkpoint")
_MICROSECONDS = 1e6
# The figures go into one line of the log. The trace has the rest.
_MOST_LAYERS = 50
_MOST_OPERATORS = 20


def layer_mark(path: str, kind: str) -> str:
    return f"{path} ({kind}) [layer]"


@dataclass(slots=True, eq=False)
class Span:
    """One event of a trace. Times are in microseconds."""

    name: str
    category: str
    thread: object
    start: float
    duration: float
    node: int | None
    """The number of the autograd node that it made or ran."""
    launch: int | None
    """The number that a launch on the host shares with its work on the GPU."""
    gpu: int | None
    flops: int | None
    # These follow from the spans around it.
    parent: "Span | None" = None
    step: int = 0
    phase: str | None = None
    own_time: float = 0
    operator: str = ""
    layer: tuple[str, str] | None = None
    is_backward: bool = False
    is_recomputed: bool = False
    """Whether it is part of a forward pass that activation checkpointing repeats."""


def read_spans(text: str) -> list[Span]:
    """Return the events of a trace in order of time, each before those inside it."""
    spans = []

    def keep(event: dict[str, Any]) -> dict[str, Any] | None:
        if "ph" not in event:
            return event
        if event["ph"] == "X" and event.get("cat") in (*_ON_HOST, *_ON_GPU):
            name, args = event["name"], event.get("args", {})
            times = float(event["ts"]), float(event["dur"])
            links = args.get("Sequence number"), args.get("correlation"), args.get("device")
            work = flops.count(name, args)
            spans.append(Span(name, event["cat"], event["tid"], *times, *links, work))
        return None  # Kept as dicts, the events would take many times the memory.

    json.loads(text, object_hook=keep, strict=False)
    return sorted(spans, key=lambda span: (span.start, -span.duration))


def figures(
    spans: Sequence[Span], place: Callable[[float], tuple[int, str] | None], steps: int
) -> dict[str, Any]:
    """Return the figures of a usual step. `place` gives a time's step and phase, if it has any."""
    on_host = [span for span in spans if span.category in _ON_HOST]
    _nest(on_host)
    for span in on_host:
        span.step, span.phase = place(span.start) or (0, None)
    on_host = [span for span in on_host if span.phase not in _NOT_TRAINING]
    launches = {span.launch: span for span in on_host if span.launch is not None}
    on_gpu = [
        (launches[s.launch], s) for s in spans if s.category in _ON_GPU and s.launch in launches
    ]
    work = [(launch, kernel.duration) for launch, kernel in on_gpu]
    work = work or [(span, span.own_time) for span in on_host]
    transfers = [
        (found[0], host.step, span.duration)
        for host, span in (*on_gpu, *zip(on_host, on_host, strict=True))
        if (found := _TRANSFER.match(span.name))
    ]
    # An optimizer's own products, as Muon's, and repeated passes are no part of a model's FLOPs.
    of_model = [span for span in on_host if not span.is_recomputed and span.phase != "optimizer"]
    counted = sum(s.flops for s in of_model if s.flops and not any(p.flops for p in _around(s)))
    operators = [(span.operator, span.step, time) for span, time in work if span.operator]
    calls = Counter(span.name for span in on_host if span.name == span.operator)
    return {
        "steps": steps,
        "clock": "cuda" if on_gpu else "host",
        "gpus": len({span.gpu for _, span in on_gpu if span.category == "kernel"}),
        **_layers(work, steps),
        "operators": _slowest(operators, calls, steps),
        "transfers": _slowest(transfers, Counter(name for name, *_ in transfers), steps),
        "flops_per_step": counted / steps or None,
        "flops_missing": _uncounted(of_model, bool(on_gpu)),
    }


def _nest(spans: Sequence[Span]) -> None:
    stacks: dict[object, list[Span]] = defaultdict(list)
    makers: dict[int, tuple[str, str] | None] = {}
    for span in spans:
        stack, span.own_time = stacks[span.thread], span.duration
        while stack and stack[-1].start + stack[-1].duration <= span.start:
            stack.pop()
        if stack:
            span.parent = parent = stack[-1]
            parent.own_time -= min(span.duration, parent.own_time)
            span.operator, span.layer = parent.operator, parent.layer
            span.is_backward, span.is_recomputed = parent.is_backward, parent.is_recomputed
        if span.flops is not None:
            # An operator on a DTensor has the whole tensor's shapes. It ends by calling itself
            # with this rank's shard, which is the work that is done here.
            for outer in stack:
                if outer.name == span.name:
                    outer.flops = span.flops
        stack.append(span)
        if layer := _LAYER.fullmatch(span.name):
            span.layer, span.is_recomputed = (layer[1], layer[2]), span.is_backward
        elif span.name.startswith(_BACKWARD):
            span.is_backward, span.is_recomputed = True, False
            span.layer = None if span.node is None else makers.get(span.node)
            continue
        elif span.category == "cpu_op" and "::" not in span.operator:
            span.operator = span.name  # What one of torch's operators calls is a part of it.
        # Operators that make no node have the next one's number, so the last of them made it.
        if span.node is not None and (span.is_recomputed or not span.is_backward):
            makers[span.node] = span.layer


def _around(span: Span) -> Iterator[Span]:
    while span.parent is not None:
        yield (span := span.parent)


def _usual(work: Iterable[tuple[Key, int, float]], steps: int) -> dict[Key, float]:
    """Return the seconds a step of each key: the median of the steps that have it, by their share.

    In a mean of so few steps, one interruption would make any layer the slowest.
    """
    times: dict[Key, dict[int, float]] = defaultdict(lambda: defaultdict(float))
    for key, step, time in work:
        times[key][step] += time / _MICROSECONDS
    return {key: round(median(t.values()) * len(t) / steps, 9) for key, t in times.items()}


def _layers(work: Sequence[tuple[Span, float]], steps: int) -> dict[str, Any]:
    # A collective runs beside the layer that starts it, and mostly waits for other ranks.
    parts = [
        ((*span.layer, span.is_backward), span.step, time)
        for span, time in work
        if span.layer and "c10d" not in span.operator
    ]
    times: dict[tuple[str, str], list[float]] = defaultdict(lambda: [0.0, 0.0])
    for (path, kind, is_backward), seconds in _usual(parts, steps).items():
        times[path, kind][is_backward] = seconds
    # The model's own name says nothing, unless there are several models.
    models = {path.partition(".")[0] for path, _ in times if "." in path}
    prefix = f"{models.pop()}." if len(models) == 1 else ""
    layers, kinds = [], defaultdict[str, float](float)
    for (path, kind), (forward, backward) in sorted(times.items(), key=lambda x: -sum(x[1])):
        name = kind if len(times) == 1 and "." not in path else path.removeprefix(prefix)
        layers.append({"name": name, "type": kind, "forward": forward, "backward": backward})
        kinds[kind] += forward + backward
    return {"layers": layers[:_MOST_LAYERS], "layer_types": dict(Counter(kinds).most_common())}


def _slowest(
    work: Sequence[tuple[str, int, float]], calls: Counter[str], steps: int
) -> list[dict[str, Any]]:
    slowest = Counter(_usual(work, steps)).most_common(_MOST_OPERATORS)
    return [{"name": name, "seconds": time, "calls": calls[name] / steps} for name, time in slowest]


def _uncounted(spans: Sequence[Span], on_gpu: bool) -> list[str]:
    """Name the work that may hold products of matrices which have not been counted."""
    explained = {outer for span in spans if span.flops is not None for outer in _around(span)}
    names = set()
    for span in spans:
        if span.flops is not None or any(outer.flops is not None for outer in _around(span)):
            continue
        if _COMPILED.match(span.name):
            names.add("any products that torch.compile has fused")
        elif "GraphLaunch" in span.name:
            names.add("CUDA graphs")
        elif flops.UNCOUNTED.match(span.name) and span not in explained:
            names.add(span.operator)
        elif "LaunchKernel" in span.name and on_gpu and "::" not in span.operator:
            names.add(span.operator or "kernels launched outside an operator")
    return sorted(name for name in names if not name.startswith("triton_"))[:_MOST_OPERATORS]
