"""Tells when a process begins an unrelated training: the next fold, trial or job of a sweep."""

from explog.logging_core.steps.events import CALL, FAILURE, OPTIMIZERS, Update
from explog.logging_core.steps.loops import Loops
from explog.logging_core.steps.records import History
from explog.logging_core.steps.windows import Window


def next_run_begins(
    update: Update, last: Window, first: Window, history: History, loops: Loops
) -> int | None:
    """Return the index in `last.gap` at which a new run's set-up begins, if one does.

    `update` is an optimizer's first, and ends the window `first`. That optimizer must have been
    made since the window `last`, for models that have nothing to do with those trained so far.
    """
    optimizer = update.optimizer
    made = [index for index, e in enumerate(last.gap) if e[2] == OPTIMIZERS and e[3][1]]
    if not made or optimizer.related or not optimizer.models:
        return None
    calls = [fact for _, _, kind, fact in last.gap[made[-1] :] + first.events if kind == CALL]
    own = {*optimizer.models, *(call.model for call in calls if call.trained)}
    earlier = {model for model, _ in history.trained} - own
    uses_earlier = any(call.model in earlier for call in calls)
    takes_turns = any(loops.will_return_to(key, update.site or ()) for key in optimizer.others)
    takes_turns &= not any(event[2] == FAILURE for event in last.gap)
    return made[-1] if earlier and not (uses_earlier or takes_turns) else None
