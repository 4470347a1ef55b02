"""Makes a `Step` of the events that have been collected for it."""

from itertools import filterfalse
from typing import Any

from explog.logging_core.steps.evaluation import mark_evaluation, next_step_begins, set_aside
from explog.logging_core.steps.events import (
    BACKWARD,
    BATCH,
    CALL,
    FAILURE,
    UPDATED,
    VALUES,
    Batch,
    Event,
)
from explog.logging_core.steps.losses import find_losses
from explog.logging_core.steps.records import History, Step, Window
from explog.logging_core.steps.samples import count_samples, count_tokens, remember_batch


def close(window: Window, following: Window, history: History) -> Step:
    """Divide the gap: evaluation trails this window, and the fetch leads the following one."""
    events = window.events + window.gap
    history.has_begun |= not window.is_setup
    if window.declared and _only_infers(window, history):
        set_aside(events, 0, len(events))
    elif window.has_inference:
        mark_evaluation(events, window.end, history, is_last=False)
    begins = next_step_begins(events, len(window.events), history)
    own, lead = events[:begins], events[begins:]
    if window.has_inference:  # An evaluation's variables may be read only after the next fetch.
        own += filter(_is_compared, lead)
        lead = list(filterfalse(_is_compared, lead))
    step = _step(window, own, lead[0][0] if lead else window.end, history)
    step.carried = window.is_setup and history.has_begun
    following.events[:0] = lead
    return step


def close_last(window: Window, history: History) -> Step:
    """End a run at its last timed activity: what comes after belongs to no step."""
    events = window.events + window.gap
    history.has_begun |= not window.is_setup
    failure = failure_in(events, history)
    if not (window.declared and _only_infers(window, history)):
        mark_evaluation(events, window.end, history, is_last=True)
    has_no_activity = window.declared and not history.trained
    end = window.end if has_no_activity else max((event[0] for event in events), default=0)
    step = _step(window, events, end, history)
    step.is_last, step.failure = True, failure
    return step


def piece(events: list[Event], end: int, window: Window, history: History) -> Step:
    """Give out some of a window's events before their step has ended, for their time alone."""
    history.has_begun |= not window.is_setup
    if window.has_inference and not _only_infers(window, history):
        mark_evaluation(events, end, history, is_last=True)
    has_closure = any(kind == BACKWARD and fact.in_closure for _, _, kind, fact in events)
    return Step(events, end, history, has_closure=has_closure, carried=True, is_part=True)


def join(window: Window, following: Window) -> None:
    """Put a window, and the gap after it, in front of the next one."""
    following.events[:0] = window.events + window.gap
    following.updates[:0] = window.updates
    following.has_batch |= window.has_batch
    following.has_inference |= window.has_inference


def learn(events: list[Event], history: History) -> None:
    """Note which models and which loader these events train on."""
    calls = (fact for _, _, kind, fact in events if kind == CALL and fact.trained)
    history.trained.update((call.model, call.training) for call in calls)
    if batch := batch_before_training(events):
        history.loaders.add(batch.source.loader.key)


def batch_before_training(events: list[Event]) -> Batch | None:
    """Return the batch that directly precedes the first trained call, or the end."""
    batch = None
    for _, _, kind, fact in events:
        if kind == BATCH and fact.sizes is not None:
            batch = fact
        elif kind == CALL:
            if fact.trained:
                break
            batch = None
    return batch


def _is_compared(event: Event) -> bool:
    return event[2] == VALUES and bool(getattr(event[3], "compared", ()))


def _only_infers(window: Window, history: History) -> bool:
    """Tell whether nothing has trained. The calls in a step are then its work, not evaluation."""
    return not (history.trained or history.columns or window.updates or window.unapplied)


def failure_in(events: list[Event], history: History) -> Any:
    """Return the last failure among some events, unless the loop has gone on after it."""
    for _, _, kind, fact in reversed(events):
        if kind == FAILURE:
            return fact
        if kind == UPDATED or (kind == BATCH and fact.source.loader.key in history.loaders):
            break
    return None


def _step(window: Window, events: list[Event], end: int, history: History) -> Step:
    step = Step(events, end, history)
    if window.is_setup:
        for _, _, kind, fact in events:
            if kind == BATCH:
                remember_batch(fact, history)
        return step
    count_samples(step, history)
    step.declared = window.declared
    return complete(step)


def complete(step: Step) -> Step:
    """Give a step whose samples have been counted its tokens, its losses and its number."""
    history, counted = step.history, step.counted
    if counted and (counted[0].tokens is not None or len(counted) > 1):
        count_tokens(step)
    if step.declared:
        samples, tokens = step.declared
        step.samples = step.samples if samples is None else samples
        step.tokens = step.tokens if tokens is None else (tokens,)
    step.losses = find_losses(step, history)
    step.number = history.steps = history.steps + 1
    return step
