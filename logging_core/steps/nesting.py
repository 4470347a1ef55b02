"""Compares places in the script: which loops hold them, and which lie between two of them."""

from functools import lru_cache

from explog.logging_core.steps.events import Site

# A `for` fetches with the instruction that begins its loop, or with the one after a prefix.
_LOOP_HEAD_BYTES = 2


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
