"""Counts the samples and adds up the losses of the backward passes that precede one update."""

import math

from explog.logging_core.capture.loop.lead import Batch, Call, Lead, Source
from explog.logging_core.capture.loop.stretch import Division, Reading, Stretch, Update

# What happens in at most one of this many steps is no habit of the loop.
_RARELY = 3


class Passes:
    """A pass that brings samples is a micro-batch. Any other only adds to the loss."""

    def __init__(self) -> None:
        self.pending = False
        """Whether there are gradients that no update has used."""
        self.first: int | None = None
        """The module that the first pass began with."""
        self.fresh: tuple[Source, ...] = ()
        """Where the batches came from that the model has not been given yet."""
        self.feeding: Source | None = None
        self.accumulation = 1
        """The micro-batches of the last update. The next may have fewer, at the end of an epoch."""
        self._losses: list[Reading] = []
        self._micro_batches = 0
        self._division: Division | None = None
        self._seen: int | None = None
        self._repeats = self._last_repeat = 0

    def add_call(self, lead: Lead, call: Call) -> None:
        if self.fresh or not lead.batches:
            lead.batches.append(Batch(self.fresh))
            self.fresh = ()
        lead.batches[-1].add(call)

    def add_pass(
        self, this: Stretch, lead: Lead, loss: Reading | None, division: Division | None
    ) -> None:
        if not self.pending:
            self.first = lead.first
        if self.count_samples(this, lead, repeats=lead.first == self.first) or not self.pending:
            self._micro_batches += 1
            self._division = division
        if loss is not None:
            self._losses.append(loss)
        self.pending = True

    def drop_abandoned(self, lead: Lead, steps: int) -> None:
        """Forget forward passes that the script has skipped, as it does for a loss of NaN.

        A script that adds up the losses of several forward passes does so step after step.
        """
        *earlier, last = lead.batches
        abandoned = [batch for batch in earlier if batch.sources == last.sources]
        if not (abandoned or last.earlier):
            return
        since, self._last_repeat = steps - self._last_repeat, steps
        self._repeats += 1
        if since <= 1 or steps < _RARELY * self._repeats:
            return
        for batch in abandoned:
            for source in batch.sources:
                if source.waiting:
                    source.take(batch)
        if (call := last.call) and not last.sources:
            last = Batch(())
            last.add(call)
        lead.batches = [*(batch for batch in earlier if batch.sources != last.sources), last]

    def discard(self, this: Stretch) -> None:
        """Forget the passes whose gradients were cleared, such as those of an attack."""
        self._losses, self._micro_batches = [], 0
        if not this.loader:
            this.samples, this.tokens = None, ()

    def count_samples(self, this: Stretch, lead: Lead, repeats: bool) -> bool:
        """Return whether `lead` has new samples. It `repeats` if it begins as the first did."""
        batches, before = lead.batches, this.samples
        if not batches:  # The forward pass was compiled, and could not be seen.
            batches, self.fresh = [Batch(self.fresh)], ()
            repeats = repeats and self.first is None
        for batch in batches:
            # A loop may fetch all the batches of an accumulation before it trains on any.
            earlier = (self.feeding,) if self.feeding and this.loader and repeats else ()
            if sources := [source for source in batch.sources or earlier if source.waiting]:
                this.add_samples(None, batch.tokens)
            for source in sources:
                this.add_samples(source.take(batch), ())
                this.loader, self.feeding = this.loader or source.loader, source
        self._seen = batch.samples
        if this.samples != before or not repeats:
            return this.samples != before
        if not this.loader:
            this.add_samples(batch.samples, batch.tokens)
            return True
        if is_chunk := (batch.samples or math.inf) < (this.samples or 0):
            this.add_samples(None, batch.tokens)
        return is_chunk

    def close(self, optimizer: int, lr: Reading | None) -> Update:
        update = Update(optimizer, lr, self._losses, self._weight())
        self.accumulation = self._micro_batches or 1
        self._losses, self._micro_batches, self.pending = [], 0, False
        return update

    def _weight(self) -> float:
        """Return what the sum of the losses must be divided by to give their mean."""
        count, division = self._micro_batches or 1, self._division
        if division is None:
            return count
        if division.by is None:
            return 1
        if math.isclose(division.by, count) or math.isclose(division.by, self.accumulation):
            return count / division.by if division.by != 1 else 1
        # A factor is a weight, and so is one over the batch size. Other divisors count the window.
        return count if division.is_factor or division.by == self._seen else 1
