"""Turns the events of a training loop into rounds, and decides what each moment was spent on.

A fetch or a module call does not show what it is for, so it is held in a `Lead`. If a backward pass
or an update follows, the lead was training and opens the next round. If the script moves on without
one, the lead was evaluation and trails the round before. docs/capture.md states the rules.

Each event takes the moment at which it happened. Nothing here knows torch.
"""

from typing import Any

from explog.logging_core.capture.loop.lead import Call, Lead, Mode, Sizes, Source
from explog.logging_core.capture.loop.passes import Passes
from explog.logging_core.capture.loop.steps import Steps
from explog.logging_core.capture.loop.stretch import (
    BY_HAND,
    Division,
    Loader,
    PlainStep,
    Reading,
    Stretch,
)
from explog.logging_core.timing.phases import Phases, Times


class Rounds(Phases):
    def __init__(self, now: int) -> None:
        super().__init__(now)
        self.steps = Steps()
        self.started = False
        """Whether there has been any training."""
        self._round = Stretch(self._times)
        self._lead: Lead | None = None
        self._sources: dict[int, Source] = {}
        self._trained: set[Mode] = set()
        self._helpers: set[Mode | str] = set()  # Teachers, roll-outs and timers that lead a step.
        self._passes = Passes()
        self._cleared = self._updated = self._in_closure = self._only_probes = False

    # Events. Each of `fetch`, `call`, `backward`, `update`, `save` and `time` opens a phase.

    def fetch(self, now: int, iterator: int | None) -> None:
        """Wait for a batch from `iterator`, or with None, for a new iterator."""
        if self._lead is not None:
            self._settle_before_fetch(now, self._lead, iterator)
        self._enter_lead(now, "data")

    def opened(self, now: int, iterator: int, loader: Loader) -> None:
        self.leave(now)
        self._sources[iterator] = Source(loader)

    def fetched(self, now: int, iterator: int, sizes: Sizes | None) -> None:
        """End a fetch. `sizes` is None if the iterator was exhausted."""
        self.leave(now)
        source, lead = self._sources.get(iterator), self._lead
        if source is None or lead is None:
            return
        lead.source = source
        if source not in self._passes.fresh:
            self._passes.fresh += (source,)
        if lead.inferred:  # They would have been folded if they were evaluation.
            self._helpers.update(lead.inferred)
            lead.inferred.clear()
        if sizes is not None:
            source.waiting.append(sizes)
            return
        source.exhausted = True
        del self._sources[iterator]
        if not source.waiting and not lead.learning:
            self._fold(evaluation=not source.feeds)

    def call(self, now: int, call: Call) -> None:
        learning = call.grad and (call.mode[1] or call.mode in self._trained)
        lead = self._lead
        if lead is not None and lead.inferred and not lead.learning:
            moves_on = learning or call.mode in self._helpers
            if moves_on and self._evaluates(lead, call.mode[0]):
                self._fold(evaluation=True)
        lead = self._enter_lead(now, "forward")
        if lead.first is None:
            lead.first = call.mode[0]
        if call.grad:
            self._passes.add_call(lead, call)
        if not learning:
            lead.inferred.add(call.mode)
        elif not lead.learning:
            lead.learning = True
            self._trained.add(call.mode)
            self._end_round_before(lead)

    def call_plain(self, now: int, phase: str) -> None:
        """Call a loss, or a module without parameters. On its own it is part of no pass."""
        self.enter(now, phase if self._lead or self._passes.pending else self.phase)

    def backward(self, now: int, loss: Reading | None, division: Division | None = None) -> None:
        lead = self._lead or Lead(now)
        if lead.batches and (call := lead.batches[0].call):
            if not lead.learning:  # This model is trained in evaluation mode.
                self._trained.add(call.mode)
                lead.inferred.discard(call.mode)
            self._only_probes = not call.mode[1] and (call.mode[0], True) in self._trained
            self._passes.drop_abandoned(lead, self.steps.count)
        self._charge(now)
        self._adopt(lead)
        if not self._in_closure:
            if self._cleared and self._passes.pending and self.steps.optimizers == 1:
                self._passes.discard(self._round)
            self._passes.add_pass(self._round, lead, loss, division)
        # An optimizer such as LBFGS calls its closure again and again on the same batch.
        self._in_closure = self.phase == "optimizer"
        self._cleared = False
        self.enter(now, "backward")

    def update(self, now: int) -> None:
        if self._passes.pending and self._lead is None:
            self.enter(now, "optimizer")
        else:
            self._enter_lead(now, "optimizer")

    def updated(self, now: int, optimizer: int, lr: Reading | None) -> None:
        self.leave(now)
        if (lead := self._lead) is not None and not self.started and lead.first is None:
            self._fold(evaluation=False)  # It only quiets a scheduler's warning.
            return
        if lead is not None:
            again = any(update.optimizer == optimizer for update in self._round.updates)
            if self._passes.pending or not (again or lead.first or lead.source):
                self._fold(evaluation=False)
            else:
                self._adopt(lead)
                self._passes.count_samples(self._round, lead, repeats=True)
        self._round.updates.append(self._passes.close(optimizer, lr))
        self._updated, self._in_closure = True, False

    def clear_gradients(self, now: int) -> None:
        self._cleared = True

    def save(self, now: int) -> None:
        self._settle()
        self.enter(now, "checkpoint")

    def time(self, now: int, phase: str) -> None:
        """Begin a user's timer. One that came before the first backward pass leads its step."""
        if not self.started:
            self._helpers.add(phase)
        if phase in self._helpers:
            self._settle()
            self._enter_lead(now, phase)
        else:
            self.enter(now, phase)

    def note(self, now: int, values: dict[str, Any]) -> None:
        (self._lead or self._round).values.update(values)

    def set_optimizers(self, now: int, count: int) -> None:
        self.steps.optimizers = count

    def declare_step(self, now: int, samples: int | None, tokens: int | None) -> None:
        self._settle()
        self._charge(now)
        self._end_round(self._lead.start if self._lead else now, new_batch=True)
        self.steps.declare(samples, tokens)
        self.started = True

    def end_step(self, now: int) -> None:
        """End a plain step, because the next one began at `now`."""
        self._charge(now)
        self._end_round(now, new_batch=True)

    def skip(self, now: int) -> None:
        """Leave the time since the last event, which explog's own set-up took, out of the step."""
        self.last = now

    def excuse(self, now: int) -> None:
        """Charge the time since the last event, which explog itself took, to `other`."""
        self._times["other"] = self._times.get("other", 0) + now - self.last
        self.last = now

    def finish(self, now: int, interrupted: bool = False) -> None:
        """End the run at its last timed activity: what comes after belongs to no step."""
        if interrupted and self._passes.pending and self.steps.optimizers:
            self._round.trained = False  # Its update never came.
        if self.steps.declared and not self._round.trained:
            self._charge(now)
        if (lead := self._lead) is not None:
            feeds = lead.source is not None and lead.source.feeds
            self._fold(evaluation=not feeds and bool(lead.inferred or lead.source))
        self._end_round(self.last, new_batch=True)
        self.steps.finish()

    # Questions.

    def step_in_progress(self) -> int:
        """Return the number of the step that a value logged now belongs to."""
        lead, feeding = self._lead, self._passes.feeding
        has_next_batch = (
            lead is not None
            and lead.source is not None
            and feeding is not None
            and lead.source.loader == feeding.loader
            and not lead.inferred
        )
        moved_on = has_next_batch and not self.steps.declared and self._is_over(new_batch=True)
        return self.steps.count + 1 + moved_on

    def plain_step(self) -> PlainStep | None:
        """Just after an update, describe the step if nothing but its end is still undecided."""
        this, passes = self._round, self._passes
        is_settled = not (self._lead or self._outer or passes.pending or passes.fresh)
        if not (is_settled and self.steps.are_rounds and passes.accumulation == 1):
            return None
        if [update.optimizer for update in this.updates] != [0]:
            return None
        if passes.first is None or (passes.first, True) not in self._trained:
            return None
        source = passes.feeding if this.loader else None
        iterator = next((key for key, known in self._sources.items() if known is source), None)
        if source is not None and (iterator is None or source.waiting):
            return None
        phases = ("data",) * bool(source) + ("forward",) + ("loss",) * ("loss" in this.times)
        return PlainStep((*phases, "backward", "optimizer"), iterator, passes.first)

    def accumulates(self) -> bool:
        """Tell whether the division of a loss that is given to backward now could matter."""
        return self._passes.pending or self._passes.accumulation > 1

    def is_training(self) -> bool:
        """Tell whether training has begun, if only with its first forward pass."""
        return self.started or (self._lead is not None and self._lead.learning)

    def is_inferring(self) -> bool:
        return self._lead is not None and bool(self._lead.inferred) and not self._lead.learning

    def is_evaluating(self) -> bool:
        lead = self._lead
        return lead is not None and bool(lead.inferred) and self._evaluates(lead)

    def take_values(self) -> dict[str, Any]:
        """Return the values that no finished step holds."""
        values: dict[str, Any] = {}
        for holder in (*self.steps.held, self._round, self._lead or self._round):
            values.update(holder.values)
            holder.values.clear()
        return values

    def drain(self, now: int) -> Times:
        """Return the time that no finished step holds."""
        self._charge(now)
        total = Stretch()
        if (lead := self._lead) is not None:
            Lead(now, dict(lead.times)).fold_into(total, self.is_inferring())
            lead.times.clear()
        for stretch in (*self.steps.held, self._round):
            total.add_times(stretch.times)
            stretch.times.clear()
        return total.times

    # The rules.

    def _evaluates(self, lead: Lead, trained_next: int | None = None) -> bool:
        """Tell whether the inference in `lead` was evaluation, rather than help for a step."""
        if lead.source is not None:
            return lead.source.evaluated and not lead.source.feeds
        is_between_steps = self.started and not self._passes.pending
        for module, training in lead.inferred:
            is_trained = module == trained_next or (module, True) in self._trained
            if is_trained and not training:
                return True
            if is_between_steps and (module, training) not in self._helpers:
                return True
        return not self.started and trained_next is None and not any(t for _, t in lead.inferred)

    def _is_over(self, new_batch: bool) -> bool:
        """Tell whether more training would begin a new round."""
        if not self._passes.pending:
            return bool(self._round.updates) or not self.started
        # Gradients that are thrown away unused were a skipped update, or one made by hand.
        never_updates = not self._updated and self._round.loader is None
        return not self.steps.optimizers or (self._cleared and (new_batch or never_updates))

    # Moving time between the lead and the rounds.

    def _enter_lead(self, now: int, phase: str) -> Lead:
        self.enter(now, phase)
        lead = self._lead
        if lead is None:
            lead = self._lead = Lead(now)
            self._times = lead.times
        return lead

    def _settle_before_fetch(self, now: int, lead: Lead, iterator: int | None) -> None:
        source = lead.source
        if source is not None and source.exhausted and not (lead.learning and source.feeds):
            self._fold(evaluation=not source.feeds)
        elif lead.learning:
            return
        elif lead.inferred and (source or self._evaluates(lead)):
            if iterator is not None and self._sources.get(iterator) is source:
                self._charge(now)  # The code between two batches of an evaluation is part of it.
            self._fold(evaluation=True)
        elif iterator is None and source is not None and not self.started:
            self._fold(evaluation=False)  # A look at the data before training.

    def _settle(self) -> None:
        if self.started and self.is_evaluating():
            self._fold(evaluation=True)

    def _fold(self, evaluation: bool) -> None:
        """Add the lead to the round in progress."""
        lead, self._lead, self._times = self._lead, None, self._round.times
        if lead is None:
            return
        lead.fold_into(self._round, evaluation)
        source = lead.source
        if source is not None and (evaluation or source.exhausted or not self.started):
            source.evaluated |= evaluation
            self._passes.fresh = ()
            if evaluation:
                source.waiting.clear()

    def _adopt(self, lead: Lead) -> None:
        """Take the lead as training."""
        self._helpers.update(lead.inferred)
        follows_pass = lead.first is None and lead.source is None and self._passes.first is not None
        if not lead.learning and not (self._passes.pending and follows_pass):
            self._end_round_before(lead)
        this = self._round
        if this.times:
            this.add_times(lead.times)
        else:
            this.times = lead.times
        this.values.update(lead.values)
        this.trained = self.started = True
        self._lead, self._times = None, this.times

    def _end_round_before(self, lead: Lead) -> None:
        new_batch = bool(self._passes.fresh) or any(batch.sources for batch in lead.batches)
        if self._is_over(new_batch):
            self._end_round(lead.start, new_batch)

    def _end_round(self, end: int, new_batch: bool) -> None:
        if self._passes.pending:
            self._round.updates.append(self._passes.close(BY_HAND, None))
            self._in_closure = False
            # Gradients of a model that was put in evaluation mode, and no update: a saliency map.
            self._round.trained &= not (self._only_probes and self._updated)
        ended, self._round = self._round, Stretch()
        ended.end = end
        self.steps.add(ended, new_batch)
        if self._lead is None:
            self._times = self._round.times
