"""Finds the evaluation among a step's events, and where the next step's work begins.

A call that no loss depends on is, by the first rule that fits:

1. `eval` if it uses a batch of its own, which is never trained on;
2. `forward` if it stands between a training batch's fetch and its backward pass, as a teacher does;
3. `eval` if it has gradients on between the steps of a loop over a loader, as a preview does;
4. `eval` if it is the trained model in evaluation mode, unless on one sample with no loader;
5. `forward` if it acts on one sample, as a policy does, outside a function such as `evaluate`;
6. `forward` if it lies inside a step, or the same module led up to the first step, as roll-outs do;
7. `eval` otherwise.

Calls on prompts that a new loader's samples are made from are `forward`, and so are all calls in
the steps of a script that only infers.
"""

from explog.logging_core.steps.events import (
    BACKWARD,
    BATCH,
    CALL,
    END,
    FETCH,
    OPTIMIZERS,
    OTHER_CALL,
    OVERHEAD,
    TIMER,
    UPDATE,
    UPDATED,
    Batch,
    Call,
    Event,
    with_facts,
)
from explog.logging_core.steps.records import History

_WORK = ("data", "forward", "loss", "backward", OVERHEAD)
_LEADING = {FETCH, CALL, UPDATE}


def mark_evaluation(events: list[Event], end: int, history: History, is_last: bool) -> None:
    """Give evaluation the phase `eval`, and take away its batches and calls, in place.

    `is_last` says that no training follows these events.
    """
    if history.has_begun and _all_is_training(events, history):
        return
    _set_prompts_aside(events, history)
    evaluated = _evaluated_sources(events, history, is_last)
    batch: Batch | None = None
    first = last = -1
    in_step = False
    for index, (_, _, kind, fact) in enumerate(events):
        if kind == FETCH:
            batch = next((e[3] for e in events[index : index + 64] if e[2] == BATCH), None)
            is_evaluation = batch is not None and batch.source.key in evaluated
        elif kind == CALL and not fact.trained:
            if batch is not None and batch.source.key in evaluated:
                is_helper = (fact.model, fact.training) in history.helpers
                is_evaluation = batch.sizes is not None or not is_helper
            else:
                is_evaluation = _evaluates(fact, batch, in_step, history)
        elif kind in (CALL, BACKWARD, UPDATE, UPDATED):
            is_evaluation, in_step = False, kind != UPDATED
            if kind != CALL or (batch is not None and batch.source.key in evaluated):
                batch = None
        else:
            if kind == OTHER_CALL and first >= 0:
                last = index
            continue
        if is_evaluation:
            first, last = index if first < 0 else first, index
        elif first >= 0:
            _relabel(events, first, last, end)
            first = -1
    if first >= 0:
        _relabel(events, first, last, end)


def set_aside(events: list[Event], start: int, stop: int) -> None:
    """Take away some events' batches and calls, in place. Their time stays in its phases."""
    for index in range(start, stop):
        if events[index][2] in (BATCH, CALL):
            events[index] = (*events[index][:2], END, None)


def next_step_begins(events: list[Event], start: int, history: History) -> int:
    """Return the index, from `start` on, of the first event that serves the training after them.

    That is its fetch, a helper or its update's closure. Evaluation and set-up lie before it.
    """
    begins = count = len(events)
    for index in range(start, count):
        _, phase, kind, fact = events[index]
        if kind in _LEADING:
            if index < begins:
                begins = index
        elif phase == "eval" or (kind == OPTIMIZERS and fact[1] and not history.has_begun):
            begins = count
        elif kind == BATCH and fact.sizes is None:
            # The fetch that ends an epoch belongs to the epoch's last step.
            if not any(event[2] in (BATCH, CALL) for event in events[begins:index]):
                begins = count
        elif kind == TIMER and phase and (phase in history.helpers or not history.has_begun):
            history.helpers.add(phase)
            begins = min(begins, index)
    return begins


def _all_is_training(events: list[Event], history: History) -> bool:
    """Tell whether all batches are a training loader's, and each call trains or helps with one."""
    on_batch = False
    for _, _, kind, fact in with_facts(events):
        if kind == CALL:
            helps = on_batch and (fact.grad or (fact.model, fact.training) in history.helpers)
            if not (fact.trained or helps):
                return False
        elif kind == BATCH:
            if fact.source.loader.key not in history.loaders:
                return False
            queue = history.queues.get(fact.source.key)
            on_batch = queue is not None and queue.used_for_training and fact.sizes is not None
        elif kind in (BACKWARD, UPDATED):
            on_batch = False
    return True


def _set_prompts_aside(events: list[Event], history: History) -> None:
    """Find one batch of a pass that goes on, from which a model has made a new loader's data."""
    batches = [(index, event[3]) for index, event in enumerate(events) if event[2] == BATCH]
    if len(batches) < 2:
        return
    (start, prompts), (stop, made) = batches[-2:]
    calls = [fact for _, _, kind, fact in events[start:stop] if kind == CALL]
    if (
        calls
        and not any(call.grad for call in calls)
        and prompts.source.key in made.source.others
        and sum(batch.source.key == prompts.source.key for _, batch in batches) == 1
        and history.loaders.isdisjoint((prompts.source.loader.key, made.source.loader.key))
        and made.sizes is not None
    ):
        set_aside(events, start, stop)


def _evaluated_sources(events: list[Event], history: History, is_last: bool) -> set[int]:
    """Return the passes over a loader that the script has moved on in without training on them."""
    evaluated: set[int] = set()
    trained = {key for key, queue in history.queues.items() if queue.used_for_training}
    last: Batch | None = None
    seen: dict[int, int] = {}
    inferred = repeated = has_trained_on_batch = False
    needs_no_loader = bool(history.steps) and not history.loaders
    for _, _, kind, fact in with_facts(events):
        if kind == BATCH:
            source = fact.source
            if last is not None and _moves_on(last, fact, inferred, repeated, history):
                evaluated.add(last.source.key)
            repeated = last is not None and last.source.key == source.key
            if not history.has_begun and source.key not in seen:  # These were looks at the data.
                evaluated.update(
                    key
                    for key, loader in seen.items()
                    if key not in source.others or loader == source.loader.key
                )
            last, inferred, seen[source.key] = fact, False, source.loader.key
        elif kind == CALL and not fact.trained:
            inferred = True
            if last is not None and needs_no_loader and _is_set_aside(fact, history):
                evaluated.add(last.source.key)
        elif kind in (CALL, BACKWARD) and last is not None:
            has_trained_on_batch |= last.source.key not in evaluated
            if not inferred and last.sizes is not None:
                trained.add(last.source.key)
            last, seen = None, {}
        elif kind == OPTIMIZERS and fact[1] and last is not None and inferred:
            evaluated.add(last.source.key)  # The script has gone on to its next task.
        elif kind == UPDATED:
            needs_no_loader = not (history.loaders or has_trained_on_batch)
    if is_last and last is not None and (inferred or last.source.loader.key not in history.loaders):
        evaluated.add(last.source.key)
    return evaluated - trained


def _moves_on(last: Batch, batch: Batch, inferred: bool, repeated: bool, history: History) -> bool:
    """Tell whether fetching `batch` shows that `last` was not for training.

    `inferred` says that a model was called in between, and `repeated` that `last` followed another
    batch of its pass. A validation that calls no module shows itself by that alone.
    """
    if batch.source.key == last.source.key:
        return inferred
    if last.source.loader.key in history.loaders:
        return inferred and batch.source.loader.key == last.source.loader.key
    if batch.source.loader.key in history.loaders:
        return last.sizes is None or inferred or (repeated and history.steps > 0)
    return last.sizes is None or (inferred and history.steps > 0)


def _evaluates(call: Call, batch: Batch | None, in_step: bool, history: History) -> bool:
    """Tell evaluation from help for a step, for a call that has no batch of its own."""
    mode = call.model, call.training
    if batch is not None and batch.sizes is not None:
        if not call.grad:
            history.helpers.add(mode)
        return False
    if call.grad and history.loaders and not in_step:  # A preview, or a probe of shapes.
        return True
    may_act = call.rows == 1 and call.tokens is None and not history.loaders
    if (_is_set_aside(call, history) and not may_act) or (call.in_evaluation and not in_step):
        return True
    if call.rows == 1 and (call.training or not history.loaders):
        return False
    if in_step or not history.has_begun or (call.grad and call.training):
        history.helpers.add(mode)
    return mode not in history.helpers


def _is_set_aside(call: Call, history: History) -> bool:
    """Tell whether a model that is trained in training mode was called in evaluation mode."""
    return not call.training and (call.model, True) in history.trained


def _relabel(events: list[Event], first: int, last: int, end: int) -> None:
    """Make evaluation of the events from `first` to the end of the work that `last` began."""
    timed = (index for index in range(last, len(events)) if events[index][1] is not None)
    stop = next((index for index in timed if events[index][1] not in _WORK), len(events))
    between_batches = since = 0
    for index in range(first, min(stop + 1, len(events))):
        time, phase, kind, fact = events[index]
        if kind == FETCH and since:
            between_batches = time - since
        elif kind == BATCH and fact.sizes is None:
            between_batches = 0
        if phase is not None:
            since = time
        if kind in (FETCH, BATCH, CALL):
            kind, fact = END, None
        if index < stop and (phase in _WORK or phase == "other"):
            phase = "eval"
        elif index == stop and between_batches:
            # No event shows where the code after the last batch ends, if the loader is not run
            # to its end. Take it to last as long as it did after the batch before.
            following = next((events[index][0] for index in timed), end)
            time = min(time + between_batches, max(following, time))
        events[index] = time, phase, kind, fact
