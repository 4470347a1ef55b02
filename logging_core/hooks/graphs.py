"""CUDA graphs. Capturing one trains nothing, and each replay does what was captured."""

import dataclasses
import weakref
from typing import Any

from torch import Tensor

from explog.logging_core.hooks.observer import Observer
from explog.logging_core.hooks.wrappers import FAILED, Args, Kwargs
from explog.logging_core.log.format import GRAPH_PHASE
from explog.logging_core.steps import events as ev
from explog.logging_core.timing.clocks import cuda_clock

_captured: "weakref.WeakKeyDictionary[Any, list[ev.Event]]" = weakref.WeakKeyDictionary()


def begin_capture(observer: Observer, args: Args, kwargs: Kwargs) -> None:
    gpu, timeline = cuda_clock(), observer.timeline
    with gpu.lock:  # Another thread may be in the middle of a query.
        gpu.captures += 1
    if not timeline.span:
        observer.captured = []
        timeline.append = observer.captured.append


def end_if_failed(observer: Observer, args: Args, result: Any) -> None:
    if result is FAILED:
        end_capture(observer, args, result)


def end_capture(observer: Observer, args: Args, result: Any) -> None:
    gpu, timeline = cuda_clock(), observer.timeline
    gpu.captures = max(gpu.captures - 1, 0)
    captured, observer.captured, timeline.append = observer.captured, [], timeline.events.append
    if captured and result is not FAILED:
        _captured[args[0]] = [event for event in captured if event[2]]


def begin_replay(observer: Observer, args: Args, kwargs: Kwargs) -> None:
    """Record what the graph does. Its time is one phase, since its parts cannot be told apart."""
    timeline, process = observer.timeline, observer.process
    if timeline.span or not (events := _captured.get(args[0])):
        return
    trains = any(event[2] in (ev.BACKWARD, ev.UPDATED) for event in events)
    if trains and not process.trains(timeline, _loss_of(events)):
        return
    phase, timeline.span = GRAPH_PHASE if trains else "forward", "graph"
    calls = {fact: dataclasses.replace(fact) for _, _, kind, fact in events if kind == ev.CALL}
    observer.replayed = events, calls
    first, *others = calls.values() or [None]
    if timeline.add(phase, ev.CALL if first else ev.OTHER_CALL, first) >= observer.pipeline.due:
        observer.run.drain(timeline)
    for call in others:
        timeline.note(ev.CALL, call)


def end_replay(observer: Observer, args: Args, result: Any) -> None:
    timeline, (events, calls) = observer.timeline, observer.replayed
    for _, _, kind, fact in events:
        if kind == ev.BACKWARD:
            loss = observer.process.read(fact.loss) if isinstance(fact.loss, Tensor) else None
            trained = [calls[call] for call in fact.calls if call in calls]
            timeline.note(kind, ev.Backward(trained, loss, fact.divisor))
        elif kind == ev.UPDATED:
            timeline.note(kind, fact)
    timeline.add(timeline.phase)


def _loss_of(events: list[ev.Event]) -> Any:
    return next((fact.loss for _, _, kind, fact in events if kind == ev.BACKWARD), None)
