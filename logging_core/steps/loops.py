"""Tells from places in the script whether its training loop has gone round.

With several optimizers, the order of their updates cannot tell an update that is sometimes left
out (TD3) from an inner loop of updates (WGAN). The loops around each update can.
"""

from explog.logging_core.steps.events import CALL, Batch, Site, Update
from explog.logging_core.steps.nesting import (
    crossed,
    innermost,
    is_nested,
    is_over_batches,
    loops_of,
    shared,
)
from explog.logging_core.steps.windows import Window

ANY_LOOP: Site = ()
"""Stands for the loop that went round, where a step is over whatever the loops are."""

# A loop that updates more often than this in a row is no inner loop of one step.
_MAX_INNER_UPDATES = 32
# How many updates wait for an optimizer that has made none yet, and may end their loop.
_MAX_UNDECIDED = 10


class Loops:
    """The loops in which one run's optimizers update. A loop is known by its own site."""

    def __init__(self) -> None:
        self.inner: set[Site] = set()
        """Loops that lie within one step."""
        self.main: set[Site] = set()
        """Loops of which each turn is a step."""
        self.sites: dict[int, Site] = {}
        """Where each optimizer made its first update, by its key."""
        self._idle_optimizers = 0
        """How many optimizers have let a whole round pass without an update."""

    def add(self, update: Update, before: list[Update]) -> None:
        """Learn from an optimizer's first update, given those before it that may share its step."""
        site, optimizer = update.site or (), update.optimizer
        self.sites = {key: other for key, other in self.sites.items() if key in optimizer.others}
        take_turns = len({each.optimizer.key for each in before}) == len(before)
        for other in self.sites.values():
            if other == site and take_turns and is_nested(innermost(site)):
                self.inner |= {innermost(site)} - self.main  # As in `for optimizer in optimizers:`.
            elif other != site and (common := innermost(shared(site, other))):
                below = {*loops_of(site, len(common)), *loops_of(other, len(common))}
                self.main |= {common} - self.inner
                if not below & self.main:  # Or this is another stage of the training.
                    self.inner |= below
        self.sites[optimizer.key] = site

    def turned(
        self, update: Update, batch: Batch | None, site: Site | None, optimizers: int
    ) -> Site | None:
        """Return the loop that has gone round from an update, by way of a fetch, to `site`."""
        if optimizers <= 1 or site is None:
            return ANY_LOOP
        # While an optimizer is the only one, only its first update has a site.
        if not (before := update.site or self.sites.get(update.optimizer.key)):
            return ANY_LOOP
        if batch is None or batch.site is None:
            return crossed(before, site)
        if (loop := crossed(before, batch.site)) is None:
            return crossed(batch.site, site)
        if loop not in self.main and is_over_batches(loop, batch.site):
            self._make_main(loop)
        return loop

    def may_be_inner(self, held: list[Window], optimizers: int, batch: Batch | None) -> bool:
        """Tell whether some windows should wait, as turns of a loop within one step."""
        if not (loop := held[-1].loop) or loop in self.main:
            return False
        on_one_batch = held[0].has_batch and batch is None
        unseen = optimizers - len(self.sites) - self._idle_optimizers
        if loop in self.inner and len(held) <= _MAX_INNER_UPDATES:
            # A loop over optimizers begins its next round at the same site as its next turn.
            site = held[-1].updates[-1].site or ()
            turns = list(self.sites.values()).count(site)
            taken = sum(update.site == site for window in held for update in window.updates)
            if turns == 1 or on_one_batch or taken < turns + (unseen > 0):
                return True
            self._idle_optimizers += unseen
            held[-1].loop = ANY_LOOP
            return False
        if unseen > 0 and len(held) <= _MAX_UNDECIDED and is_nested(loop):
            # A critic's inner loop shows itself by its use of the generator, or of one batch.
            own = {model for window in held for u in window.updates for model in u.optimizer.models}
            called = {e[3].model for e in held[-1].events + held[-1].gap if e[2] == CALL}
            if len(held) == 1 or called - own or on_one_batch:
                return True
        self._make_main(loop)
        return False

    def will_return_to(self, optimizer: int, site: Site) -> bool:
        """Tell whether the loops around `site` also hold another update, that of `optimizer`."""
        other = self.sites.get(optimizer)
        return other is not None and other != site and bool(innermost(shared(site, other)))

    def _make_main(self, loop: Site) -> None:
        self.inner.discard(loop)
        self.main.add(loop)
