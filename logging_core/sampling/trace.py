"""Adds up a profiler's trace by layer, by operator and in FLOPs. It knows no torch.

Time is the GPU's if the trace has kernels, and otherwise the host's. Each moment is charged once:
to the innermost operator and layer, or for a backward pass to the layer that made its node.
"""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import prod
from statistics import median
from typing import Any, TypeVar

Key = TypeVar("Key")
Shapes = list[list[int]]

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

_UNCOUNTED = re.compile(
    r"aten::.*(mm(_|$)|conv(\d|olution|_)|attention|rnn|lstm$|gru$|linear$|fft_|linalg_(?!.*norm))"
    r"|(?!aten|c10d|_c10d|inductor|profiler|autograd|prim|torch|fsdp)\w+::\w+$"
)
"""Operators that may be such products, unless the operators inside them account for them."""

_FUSED_ATTENTION = re.compile(r"aten::_scaled_dot_product_\w+_attention(_for_cpu|_overrideable)?")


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
            work = count_flops(name, args)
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
    operators = [(span.operator, span.step, time) for span, time in work if span.operator]
    calls = Counter(span.name for span in on_host if span.name == span.operator)
    return {
        "steps": steps,
        "clock": "cuda" if on_gpu else "host",
        "gpus": len({span.gpu for _, span in on_gpu if span.category == "kernel"}),
        **_layers(work, steps),
        "operators": _slowest(operators, calls, steps),
        "transfers": _slowest(transfers, Counter(name for name, *_ in transfers), steps),
        "flops_per_step": _flops(of_model) / steps or None,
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


def _flops(spans: Sequence[Span]) -> int:
    """A compiled backward pass hides what it recomputes, but needs at most twice the forward's."""
    eager, compiled = 0, [0, 0]
    for span in spans:
        if span.flops and not any(outer.flops for outer in _around(span)):
            if any(_COMPILED.match(outer.name) for outer in _around(span)):
                compiled[span.is_backward] += span.flops
            else:
                eager += span.flops
    forward, backward = compiled
    return eager + forward + min(backward, 2 * forward)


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
        elif _UNCOUNTED.match(span.name) and span not in explained:
            names.add(span.operator)
        elif "LaunchKernel" in span.name and on_gpu and "::" not in span.operator:
            names.add(span.operator or "kernels launched outside an operator")
    return sorted(name for name in names if not name.startswith("triton_"))[:_MOST_OPERATORS]


def count_flops(name: str, args: Mapping[str, Any]) -> int | None:
    """Return the FLOPs of one call, or None if this operator or its inputs have no formula.

    As in published figures of MFU, these are the products of matrices, two for each multiply-add.
    """
    is_backward = name.endswith("_backward")
    is_attention = _FUSED_ATTENTION.fullmatch(name.removesuffix("_backward"))
    shapes, values = args.get("Input Dims", []), args.get("Concrete Inputs", [])
    try:
        if is_attention:
            return 2 * _attention(shapes[1:]) if is_backward else _attention(shapes)
        if name in _FORMULAS and not _has_sparse_input(args):
            return _FORMULAS[name](shapes, values)
    except (ValueError, LookupError, TypeError):  # Nested tensors have no shapes, for example.
        pass
    return None


def _product(left: list[int], right: list[int]) -> int:
    """The left factor has any batch dimension, and the right one may be a vector."""
    return 2 * left[-1] * prod(left[:-1]) * (right[-1] if len(right) > 1 else 1)


def _attention(shapes: Shapes) -> int:
    """A causal mask is not taken off, as in the usual formula of MFU."""
    query, key, value = shapes[:3]
    return 2 * prod(query[:-1]) * key[-2] * (query[-1] + value[-1])


def _convolution(shapes: Shapes, values: list[str]) -> int:
    inputs, weight = shapes[:2]
    if values[6] == "True":  # A transposed convolution applies its weight at each input position.
        return _at_positions(inputs, weight)
    # One number stands for all dimensions.
    strides, paddings, dilations = (json.loads(text) * len(weight) for text in values[3:6])
    sizes = zip(inputs[2:], weight[2:], strides, paddings, dilations, strict=False)
    output = [(n + 2 * pad - gap * (k - 1) - 1) // stride + 1 for n, k, stride, pad, gap in sizes]
    return _at_positions([*inputs[:2], *output], weight)


def _convolution_backward(shapes: Shapes, values: list[str]) -> int:
    output, inputs, weight = shapes[:3]
    gradients = sum(json.loads(values[10].lower())[:2])  # Of the input and the weight, if needed.
    return int(gradients * _at_positions(inputs if values[7] == "True" else output, weight))


def _at_positions(image: list[int], weight: list[int]) -> int:
    return 2 * image[0] * prod(image[2:]) * prod(weight)


def _recurrent_layer(shapes: Shapes, _: list[str]) -> int:
    return 2 * prod(shapes[0][:-1]) * (prod(shapes[1]) + prod(shapes[2]))


def _has_sparse_input(args: Mapping[str, Any]) -> bool:
    strides = zip(args.get("Input Dims", ()), args.get("Input Strides", ()), strict=False)
    return any(shape and not stride for shape, stride in strides)


_FORMULAS: dict[str, Callable[[Shapes, list[str]], int]] = {
    **dict.fromkeys(
        ("aten::mm", "aten::bmm", "aten::mv", "aten::_scaled_mm"),
        lambda shapes, _: _product(*shapes[:2]),
    ),
    **dict.fromkeys(
        ("aten::addmm", "aten::addmm_", "aten::baddbmm", "aten::baddbmm_", "aten::addbmm"),
        lambda shapes, _: _product(*shapes[1:3]),
    ),
    "aten::addmv": lambda shapes, _: _product(*shapes[1:3]),
    "aten::convolution": _convolution,
    "aten::convolution_backward": _convolution_backward,
    "aten::mkldnn_rnn_layer": _recurrent_layer,
    "aten::mkldnn_rnn_layer_backward": lambda *call: 2 * _recurrent_layer(*call),
}
