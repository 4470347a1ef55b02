"""Tells from places in the script whether its training loop has gone round, or another has begun.

With several optimizers, the order of their updates cannot tell an update that is sometimes left
out (TD3) from an inner loop of updates (WGAN). The loops around each update can.
"""

from functools import lru_cache

from explog.logging_core.steps.events import CALL, OPTIMIZERS, Batch, Site, Update
from explog.logging_core.steps.records import History, Window

ANY_LOOP: Site = ()
"""Stands for the loop that went round, where a step is over whatever the loops are."""

# A loop that updates more often than this in a row is no inner loop of one step.
_MAX_INNER_UPDATES = 32
# How many updates wait for an optimizer that has made none yet, and may end their loop.
_MAX_UNDECIDED = 10
# A `for` fetches with the instruction that begins its loop, or with the one after a prefix.
_LOOP_HEAD_BYTES = 2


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


def next_run_begins(
    update: Update, last: Window, first: Window, history: History, loops: Loops
) -> int | None:
    """Return the index in `last.gap` at which a new fold or trial begins, if one does.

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
    return made[-1] if earlier and not (uses_earlier or takes_turns) else None


@lru_cache(maxsize=1024)
def crossed(before: Site, after: Site) -> Site | None:
    """Return the loop that has gone round between two places, or was left for another loop.

    None means that the script has gone straight on, within one turn of the loops around both.
    """
    common = shared(before, after)
    depth = len(common)
    if depth < min(len(before), len(after)):
        (function, offset, _), (next_function, next_offset, _) = before[depth], after[depth]
        if function == next_function and offset < next_offset:
            left = loops_of(before, depth)
            return left[0] if left and loops_of(after, depth) else None
    return innermost(common)


def is_over_batches(loop: Site, fetch: Site) -> bool:
    """Tell whether a fetch is the loop's own, as in `for batch in loader:`, or comes after it."""
    if not loop or not is_in(fetch, loop):
        return True
    return fetch[len(loop)][1] - loop[-1][1] <= _LOOP_HEAD_BYTES


def is_in(site: Site, loop: Site) -> bool:
    return site[: len(loop)] == loop


def innermost(site: Site) -> Site:
    return max(loops_of(site, 0), key=len, default=())


def is_nested(loop: Site) -> bool:
    return bool(innermost(loop[:-1]))


def loops_of(site: Site, depth: int) -> list[Site]:
    return [site[: index + 1] for index in range(depth, len(site)) if site[index][2]]


def shared(one: Site, other: Site) -> Site:
    differing = (index for index, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return one[: next(differing, len(other))]
