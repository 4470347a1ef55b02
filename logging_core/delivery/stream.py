"""A run as its sinks see it: rank 0's events and rows, with the other ranks' counts added."""

import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import orjson

from explog.logging_core.delivery.ranks import Ranks
from explog.logging_core.logfile.entries import Cells, Damage, Event, Rows
from explog.logging_core.logfile.follower import Follower
from explog.logging_core.logfile.format import TIME
from explog.logging_core.readers import read_entries

POLL_SECONDS = 0.1
# Turns digits into 0, what may stand before an integer into a comma, and text into ?.
_KINDS = {b"0123456789": b"0", b",-\n": b",", b".+einfa": b"."}
_SHAPE = b"".join(next((v for k, v in _KINDS.items() if byte in k), b"?") for byte in range(256))
_LONG_INTEGER = b"," + b"0" * 19  # orjson would round it.

Item = Event | Cells | None
"""None says that nothing is new, and that the stream is about to wait."""


def replay(log: Path, on_damage: Callable[[Damage], object] | None = None) -> Iterator[Item]:
    """Yield what any log holds now, beginning with its `start` event."""
    entries = read_entries(log)
    items = (i for e in entries for i in (_decode(e) if isinstance(e, Rows) else (e,)))
    return _with_all_ranks(items, Ranks(log, is_over=lambda: True), on_damage)


def follow(
    log: Path, is_over: Callable[[], bool], on_damage: Callable[[Damage], object] | None = None
) -> Iterator[Item]:
    """Yield what a log holds and gets, until `is_over` or until another run takes its name."""
    return _with_all_ranks(_growing(log, is_over), Ranks(log, is_over), on_damage)


def _decode(rows: Rows) -> Iterator[Cells | Damage]:
    """Do what `rows.decode` does. Plain numbers are JSON, which orjson reads far faster."""
    shape = b",%b" % rows.data.translate(_SHAPE)
    if b"?" in shape or _LONG_INTEGER in shape:
        yield from rows.decode()
        return
    for record in filter(None, rows.records()):
        filled = (b",%b," % record).replace(b",,", b",null,").replace(b",,", b",null,")
        try:
            cells = dict(zip(rows.columns, orjson.loads(b"[%b]" % filled[1:-1]), strict=True))
        except ValueError:
            yield rows.decode_record(record)
        else:
            sparse = b"null" in filled
            yield (
                {name: cell for name, cell in cells.items() if cell is not None}
                if sparse
                else cells
            )


def _growing(log: Path, is_over: Callable[[], bool]) -> Iterator[Item | Damage]:
    follower = Follower(log)
    while True:
        last = is_over()  # Asked first, so that the poll after it misses nothing.
        yield from follower.poll()
        if follower.superseded or (last and not follower.at_hole):
            return
        yield None
        time.sleep(POLL_SECONDS)


def _with_all_ranks(
    items: Iterable[Item | Damage], ranks: Ranks, on_damage: Callable[[Damage], object] | None
) -> Iterator[Item]:
    for item in items:
        if isinstance(item, dict):
            if ranks.size > 1 and TIME in item:
                for news in ranks.add_to(item):
                    yield news
                    if news is None:
                        time.sleep(POLL_SECONDS)
            yield item
        elif isinstance(item, Damage):
            if on_damage:
                on_damage(item)
        else:
            if item is not None:
                ranks.note(item)
            yield item
