"""A run as its sinks see it: rank 0's events and rows, with the other ranks' merged in."""

import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from explog.logging_core.delivery.ranks import Ranks, RankValues
from explog.logging_core.importers import read_entries
from explog.logging_core.log.entries import Cells, Damage, Event, Rows
from explog.logging_core.log.follower import Follower
from explog.logging_core.log.moves import LogTracker

POLL_SECONDS = 0.1

Item = Event | Cells | RankValues | Damage | None
"""None says that nothing is new, and that the stream is about to wait."""


def replay(log: Path) -> Iterator[Item]:
    """Yield what any log holds now, beginning with its `start` event."""
    entries = read_entries(log)
    items = (i for e in entries for i in (e.decode() if isinstance(e, Rows) else (e,)))
    return _with_all_ranks(items, Ranks(log, is_over=lambda: True))


def follow(log: LogTracker, is_over: Callable[[], bool]) -> Iterator[Item]:
    """Yield what a log holds and gets, until `is_over` or until another run takes its name."""
    return _with_all_ranks(_growing(log, is_over), Ranks(log.path, is_over))


def _growing(log: LogTracker, is_over: Callable[[], bool]) -> Iterator[Item]:
    follower = Follower(log)
    while True:
        last = is_over()  # Asked first, so that the poll after it misses nothing.
        yield from follower.poll()
        if follower.superseded or (last and not follower.at_hole):
            return
        yield None
        time.sleep(POLL_SECONDS)


def _with_all_ranks(items: Iterable[Item], ranks: Ranks) -> Iterator[Item]:
    for item in items:
        if item is None:
            yield from ranks.alerts()
        elif isinstance(item, Event):
            if item.kind == "segment":
                yield from ranks.rest()
            ranks.note(item)
        elif isinstance(item, dict) and ranks.size > 1:
            for news in ranks.add_to(item):
                yield news
                if news is None:
                    time.sleep(POLL_SECONDS)
            yield item
            yield from ranks.due()
            continue
        yield item
    if ranks.has_ended():
        yield from ranks.rest()
    yield from ranks.alerts(is_last=True)
