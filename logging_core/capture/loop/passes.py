"""Counts the samples and adds up the losses of the backward passes that precede one update."""

from explog.logging_core.capture.loop.lead import Batch, Call, Lead, Source
from explog.logging_core.capture.loop.stretch import Reading, Stretch, Update


class Passes:
    """A pass that begins with the same module as the first, or follows a fetch, is a micro-batch.

    Any other pass, such as a critic's on fake samples, adds to the loss but brings no samples.
    """

    def __init__(self) -> None:
        self.pending = False
        """Whether there are gradients that no update has used."""
        self.first: int | None = None
        """The module that the first pass began with."""
        self.fresh: Source | None = None
        """Where a batch came from that the model has not been given yet."""
        self.feeding: Source | None = None
        self._losses: list[Reading] = []
        self._undivided = 0

    def add_call(self, lead: Lead, call: Call) -> None:
        if self.fresh is not None or not lead.batches:
            lead.batches.append(Batch(self.fresh, call))
            self.fresh = None
        if call.tokens is not None:
            batch = lead.batches[-1]
            if not batch.tokens or (batch.call and batch.call.mode == call.mode):
                batch.tokens += (call.tokens,)

    def add_pass(self, this: Stretch, lead: Lead, loss: Reading | None, divided: bool) -> None:
        if not self.pending:
            self.first = lead.first
        repeats = lead.first == self.first
        if repeats and not divided and (not self.pending or lead.first or lead.source):
            self._undivided += 1
        if loss is not None:
            self._losses.append(loss)
        self.pending = True
        self.count_samples(this, lead, repeats)

    def count_samples(self, this: Stretch, lead: Lead, repeats: bool) -> None:
        batches = lead.batches
        if not batches:  # The forward pass was compiled, and could not be seen.
            batches, self.fresh = [Batch(self.fresh)], None
            repeats = repeats and self.first is None
        for batch in batches:
            seen = batch.call.samples if batch.call else None
            # A loop may fetch all the batches of an accumulation before it trains on any.
            source = batch.source or (self.feeding if this.loader and repeats else None)
            if source is not None and source.waiting:
                this.add_samples(source.take(seen), batch.tokens)
                this.loader, self.feeding = source.loader, source
        if repeats and not this.loader:
            this.add_samples(seen, batch.tokens)

    def close(self, optimizer: int, lr: Reading | None) -> Update:
        update = Update(optimizer, lr, self._losses, self._undivided or 1)
        self._losses, self._undivided, self.pending = [], 0, False
        return update
