"""Decides where one step ends and the next begins.

Events collect in a tail until a backward pass or an update shows what they were for. A step is over
once training is seen again after its update.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

from explog.logging_core.steps import events as ev
from explog.logging_core.steps import windows
from explog.logging_core.steps.events import Backward, Batch, Call, Event, Site, Update
from explog.logging_core.steps.loops import ANY_LOOP, Loops, innermost, next_run_begins
from explog.logging_core.steps.records import History, Step, Window


@dataclass(slots=True)
class _Tail:
    """The events since the last backward pass or update."""

    events: list[Event]
    batch: Batch | None = None
    has_call: bool = False
    has_unclassified_call: bool = False
    """Whether it has a call of which only a backward pass can tell the purpose."""
    has_probes: bool = False
    """Whether it has backward passes that count only if nothing clears their gradients."""
    has_new_optimizer: bool = False


class StepTracker:
    def __init__(self) -> None:
        self.done: list[Step] = []
        """For the caller to take."""
        self.history = History()
        self.splits_runs = True
        self._loops = Loops()
        self._optimizers = 0
        self.drop_step()

    def drop_step(self) -> None:
        """Begin afresh, as after a fault in these rules."""
        self._held: list[Window] = []
        """Windows that may be steps of their own, or the first part of this one."""
        self._window, self._tail = Window(is_setup=True), _Tail([])

    def add(self, events: Iterable[Event]) -> None:
        for event in events:
            self._tail.events.append(event)
            if (fact := event[3]) is not None and event[2] in _HANDLERS:
                _HANDLERS[event[2]](self, fact)
        if len(self._tail.events) > ev.MAX_EVENTS:
            self._shorten_tail()

    def steps_completed(self) -> int:
        """Return how many steps the weights have behind them."""
        return self._steps_ended() + self._is_complete()

    def step_in_progress(self) -> int:
        """Return the number of the step that a value logged now belongs to."""
        window, tail = self._window, self._tail
        last = next((e for e in reversed(tail.events) if e[2] in (ev.BATCH, ev.CALL)), None)
        has_moved_on = self._is_for_training(tail.batch)
        if last is not None and last[2] == ev.CALL:
            mode = last[3].model, last[3].training
            if last[3].grad and last[3].training and not last[3].in_evaluation:
                has_moved_on = tail.batch is not None or self._optimizers <= 1
            else:
                has_moved_on &= mode in self.history.helpers
        has_moved_on &= self._is_complete() and not window.declared
        return self._steps_ended() + 1 + has_moved_on

    def open_events(self) -> int:
        """Return how many of the events so far are in no step yet."""
        held = sum(len(window.events) + len(window.gap) for window in self._held)
        return held + len(self._window.events) + len(self._tail.events)

    def state(self) -> object:
        """Return what the rules carry from one step to the next, to see whether it changes."""
        history, loops = self.history, self._loops
        queues = [([*q.waiting], q.left_to_take, q.in_a_row) for q in history.queues.values()]
        learned = {*history.trained}, {*history.helpers}, {*history.loaders}, {*loops.main}
        return (
            self.open_events(),
            queues,
            [*history.fetched],
            history.last_batch,
            learned,
        )

    def last_time(self) -> int:
        events = chain(reversed(self._tail.events), reversed(self._window.events))
        return next((event[0] for event in events if event[0]), 0)

    def is_inferring(self) -> bool:
        call = next((e[3] for e in reversed(self._tail.events) if e[2] == ev.CALL), None)
        return call is not None and not (call.grad and call.training)

    def hand_over_time(self, now: int, phase: str) -> None:
        """Give out all the time up to now, for a caller that makes its own rows."""
        self._release()
        events, self._window.events = self._window.events + self._tail.events, []
        self._tail.events = [(now, phase, ev.END, None)]
        for _, _, kind, fact in events:
            if kind == ev.CALL:
                fact.trained |= fact.grad and fact.training
        self.done.append(windows.piece(events, now, self._window, self.history))

    def finish(self, now: int, interrupted: bool = False) -> None:
        self._release()
        window, history = self._window, self.history
        if window.declared:
            # A call at the bottom of the loop begins one step more than the script takes.
            window.is_setup = bool(history.trained) and not (window.updates or window.unapplied)
        elif not window.updates:
            by_hand = not history.columns and (history.steps or not self._optimizers)
            window.is_setup |= interrupted or not (window.unapplied and (by_hand or window.cleared))
            if window.unapplied and window.is_setup and not (history.steps or interrupted):
                history.notes["updates"] = "No optimizer applied the gradients, so no step counts."
        window.gap, window.end = self._tail.events, now
        self.drop_step()
        self.done.append(windows.close_last(window, history))

    def _steps_ended(self) -> int:
        steps = (not held.is_setup and held.loop not in self._loops.inner for held in self._held)
        return self.history.steps + sum(steps)

    def _is_complete(self) -> bool:
        return not self._optimizers if self._window.unapplied else bool(self._window.updates)

    def _on_batch(self, batch: Batch) -> None:
        if batch.sizes is not None or self._tail.batch is None:
            self._tail.batch = batch
        if batch.source.loader.key not in self.history.loaders:
            self._window.has_inference = True

    def _on_call(self, call: Call) -> None:
        """End the step already at a call that is plainly training, so that a kill spares it."""
        window, tail, mode = self._window, self._tail, (call.model, call.training)
        if not call.grad or mode not in self.history.trained or call.in_evaluation:
            window.has_inference |= not (
                call.grad and call.training and self._is_for_training(tail.batch)
            )
            tail.has_unclassified_call |= (
                call.grad and not tail.batch and mode not in self.history.helpers
            )
            return
        if self._optimizers > 1:
            is_plain = call.site is not None and (
                not tail.batch or self._is_for_training(tail.batch)
            )
        else:
            is_plain = self._is_for_training(tail.batch) if tail.batch else not window.has_batch
        may_end = is_plain and not (tail.has_unclassified_call or tail.has_probes)
        if may_end and (loop := self._loop_turned(call.site)) is not None:
            self._cut(len(tail.events) - 1, loop)
        tail.has_call = True

    def _on_backward(self, backward: Backward) -> None:
        calls = backward.calls
        if calls and self._optimizers and self._may_be_probe(calls):
            self._tail.has_probes = self._window.has_inference = True
        else:
            self._train(calls, None)
            self._window.unapplied, self._window.cleared = True, False

    def _on_update(self, update: Update) -> None:
        window, tail, key = self._window, self._tail, update.optimizer.key
        if tail.has_probes:
            self._train([], update.site)
        elif not window.unapplied:  # The gradients came from `autograd.grad`, or are shared.
            calls = [event[3] for event in tail.events if event[2] == ev.CALL]
            if not (calls or tail.batch or window.updates or self.history.steps):
                tail.events[-1] = (*tail.events[-1][:2], ev.END, None)
                return  # It only quiets a scheduler's warning.
            again = any((u.optimizer.key, u.group) == (key, update.group) for u in window.updates)
            if calls or again or (tail.batch and tail.batch.sizes is not None):
                self._train([call for call in calls if call.grad], update.site)
        window = self._window
        window.events += self._tail.events
        window.updates.append(update)
        window.unapplied = window.cleared = window.is_setup = False
        self._tail = _Tail([])
        if key not in self._loops.sites:
            self._on_first_update(update)
        if self._held and (last := self._held[-1]).loop is None:
            batch = windows.batch_before_training(last.gap)
            if last.updates:
                before = last.updates[-1]
                last.loop = self._loops.turned(before, batch, update.site, self._optimizers)
            if last.loop is None:
                windows.join(self._held.pop(), window)
            elif not self._loops.may_be_inner(self._held, self._optimizers, batch):
                self._release()

    def _on_first_update(self, update: Update) -> None:
        held, window = self._held, self._window
        if held and held[-1].loop is None and self.splits_runs:
            begins = next_run_begins(update, held[-1], window, self.history, self._loops)
            if begins is not None:
                self._begin_run(held.pop(), begins)
        self._loops.add(update, [each for window in held for each in window.updates])
        if held and held[-1].loop is not None:
            self._release()

    def _on_cleared(self, _: bool) -> None:
        tail = self._tail
        if tail.has_probes:
            tail.has_probes = False
            tail.events = [
                (*event[:2], ev.OTHER_CALL, None) if event[2] == ev.BACKWARD else event
                for event in tail.events
            ]
        elif self._window.unapplied:
            self._window.cleared = True
            if self._optimizers <= 1:
                return
        tail.events.pop()  # It may be another optimizer's, and says nothing about these passes.

    def _on_optimizers(self, change: tuple[int, bool]) -> None:
        count, is_new = change
        window, history = self._window, self.history
        if is_new and not (self._optimizers or history.steps or window.updates):
            window.is_setup = not window.declared
        elif is_new and self._has_failed():
            self._begin_retry()
        self._optimizers = count
        self._tail.has_new_optimizer |= is_new

    def _has_failed(self) -> bool:
        window = self._window
        may_split = self.splits_runs and not window.declared and bool(self._loops.sites)
        return may_split and bool(
            windows.failure_in(window.events + self._tail.events, self.history)
        )

    def _begin_retry(self) -> None:
        """End the run at the optimizer that is made after its failure, whatever that trains."""
        made = self._tail.events.pop()
        self.finish(self.last_time(), interrupted=True)
        self.done[-1].ends_run = True
        self.history, self._loops = History(), Loops()
        self._tail.events.append(made)

    def _on_declared(self, counts: tuple[int | None, int | None]) -> None:
        self._cut(len(self._tail.events) - 1, ANY_LOOP)
        self._window.declared = counts

    def _is_for_training(self, batch: Batch | None) -> bool:
        if batch is None or batch.sizes is None:
            return False
        return batch.source.loader.key in self.history.loaders

    def _may_be_probe(self, calls: Sequence[Call]) -> bool:
        """Tell whether a backward pass may serve an attack or a saliency map."""
        if calls[0].input_grad and self._optimizers == 1:
            return True
        return not calls[0].training and all(
            not call.training and (call.model, True) in self.history.trained for call in calls
        )

    def _train(self, calls: Sequence[Call], site: Site | None) -> None:
        """Take the tail as training, in which these calls were trained on."""
        window, tail = self._window, self._tail
        if tail.has_probes:
            calls = [call for e in tail.events if e[2] == ev.BACKWARD for call in e[3].calls]
        for call in calls:
            call.trained = True
        goes_on = window.unapplied and self._optimizers and not window.cleared
        if tail.has_new_optimizer and self._may_be_abandoned(calls):
            window.is_setup = True
            self._cut(self._first_trained(calls), None if self._steps_ended() else ANY_LOOP)
            window = self._window
            window.has_inference = True
        elif window.is_setup or ((window.updates or window.unapplied) and not goes_on):
            self._cut_with_hindsight(calls, calls[0].site if calls else site)
            window = self._window
        if window.has_inference:
            windows.learn(tail.events, self.history)
        window.has_batch |= tail.batch is not None
        window.events += tail.events
        self._tail = _Tail([])
        if len(window.events) > 4 * ev.MAX_EVENTS:
            self.history.notes["updates"] = "Steps end where very many passes had no update."
            window.is_setup, window.declared = False, None
            self._cut(0, ANY_LOOP)

    def _may_be_abandoned(self, calls: Sequence[Call]) -> bool:
        """Tell whether the script trains a new model from the middle of a step, as a retry does."""
        window = self._window
        return not (window.updates or window.is_setup or window.declared) and self._are_new(calls)

    def _are_new(self, calls: Sequence[Call]) -> bool:
        trained = self.history.trained
        for call in calls:
            if (call.model, True) in trained or (call.model, False) in trained:
                return False
        return bool(calls)

    def _first_trained(self, calls: Sequence[Call]) -> int:
        kinds, events = (ev.CALL,) if calls else (ev.BACKWARD, ev.UPDATED), self._tail.events
        trains = (i for i, e in enumerate(events) if e[2] in kinds and (not calls or e[3].trained))
        return next(trains, 0)

    def _cut_with_hindsight(self, calls: Sequence[Call], site: Site | None) -> None:
        """End the step before a pass, if it is over and no call has shown that yet."""
        window, tail, trained = self._window, self._tail, self.history.trained
        is_second_loss = window.unapplied and not calls and tail.batch is None
        if is_second_loss and (self._optimizers or trained):
            return
        if (loop := self._loop_turned(site)) is None:
            return
        if window.is_setup:
            window.has_inference = True
            windows.learn(tail.events, self.history)
        # A new model may begin another run, and a pass with no site may be of the same turn.
        has_ended = window.updates and not (window.unapplied or window.is_setup)
        if has_ended and ((site is None and self._optimizers > 1) or self._are_new(calls)):
            loop, window.has_inference = None, True
        self._cut(self._first_trained(calls), loop)
        self._window.has_inference = True

    def _loop_turned(self, site: Site | None) -> Site | None:
        """Return the loop that has gone round, if training at `site` ends the window."""
        window = self._window
        if window.declared:
            return None
        if window.is_setup:
            return ANY_LOOP
        if window.unapplied:
            return ANY_LOOP if not self._optimizers or self._was_skipped(site) else None
        if not window.updates:
            return None
        return self._loops.turned(window.updates[-1], self._tail.batch, site, self._optimizers)

    def _was_skipped(self, site: Site | None) -> bool:
        """Tell whether the loop has gone on after it dropped its gradients."""
        window, has_batch = self._window, self._tail.batch is not None
        if not window.cleared:
            return False
        first = next((e[3].site for e in window.events if e[2] == ev.CALL and e[3].trained), None)
        if not self.history.steps and not window.updates:  # It may be a warm-up before the loop.
            elsewhere = bool(site and first and innermost(site) != innermost(first))
            window.is_setup = elsewhere or (has_batch and not window.has_batch)
        is_again = site is not None and site == first and self._optimizers == 1
        if is_again or has_batch:  # What an epoch leaves of an accumulation is no skipped update.
            passes = sum(event[2] == ev.BACKWARD for event in window.events)
            usual = self.history.accumulations[0].micro_batches
            window.is_setup |= passes < usual and not window.updates
        return window.is_setup or is_again or has_batch

    def _cut(self, index: int, loop: Site | None) -> None:
        """Begin a window at an index of the tail."""
        window, tail = self._window, self._tail
        events = tail.events
        window.end = (events and events[index][0]) or max(e[0] for e in window.events + events)
        window.gap, window.loop = events[:index], loop
        window.has_inference |= tail.has_call
        tail.events, self._window = events[index:], Window()
        self._held += (window,)
        if loop is not None and not self._loops.may_be_inner(
            self._held, self._optimizers, tail.batch
        ):
            self._release()

    def _release(self) -> None:
        """Make steps of the held windows. Turns of an inner loop join what follows them."""
        held = self._held
        while held:
            following = held[1] if len(held) > 1 else self._window
            if held[0].loop in self._loops.inner:
                windows.join(held[0], following)
            else:
                self.done += (windows.close(held[0], following, self.history),)
            del held[0]

    def _begin_run(self, last: Window, begins: int) -> None:
        setup = Window(gap=last.gap[begins:], end=last.end, is_setup=True, has_inference=True)
        first, self._window, last.gap = self._window, last, last.gap[:begins]
        self._release()
        self.done.append(windows.close_last(last, self.history))
        self.done[-1].ends_run = True
        self.history = History(reports=self.history.reports.of_next_fold())
        self._loops, self._window = Loops(), first
        windows.learn(setup.gap + first.events, self.history)
        self.done.append(windows.close(setup, first, self.history))

    def _shorten_tail(self) -> None:
        """Give out the older half of a long tail, so that memory stays flat."""
        events, window = self._tail.events, self._window
        ends = (
            i
            for i in range(len(events) - ev.MAX_EVENTS // 2, len(events))
            if events[i][1] == "other"
        )
        count = next(ends, len(events) - 1) + 1
        old, self._tail.events = events[:count], events[count:]
        if times := [event[0] for event in old if event[0]]:
            window.events += [
                (times[0], ev.SETUP, ev.END, None),
                (times[-1], "other", ev.END, None),
            ]
            if not window.is_setup:
                self.done.append(windows.piece(old, times[-1], window, self.history))


_HANDLERS: dict[int, Callable[[StepTracker, Any], None]] = {
    ev.BATCH: StepTracker._on_batch,
    ev.CALL: StepTracker._on_call,
    ev.BACKWARD: StepTracker._on_backward,
    ev.UPDATED: StepTracker._on_update,
    ev.CLEARED: StepTracker._on_cleared,
    ev.OPTIMIZERS: StepTracker._on_optimizers,
    ev.DECLARED: StepTracker._on_declared,
}
