"""Reads any log through the readers, into plain lists."""

from dataclasses import dataclass
from pathlib import Path

from explog.logging_core.importers import open_reader
from explog.logging_core.log.entries import Damage, Event, Rows


@dataclass
class Found:
    start: dict
    rows: list
    events: list
    damage: list

    @property
    def notes(self):
        return " ".join(self.start.get("notes", ()))

    @property
    def steps(self):
        return self.column("cumulative_batch_count")

    def column(self, name):
        return [row[name] for row in self.rows if name in row]


def read(path, content=None):
    """Return what a log holds, after writing `content` to it if that is given."""
    path = Path(path)
    if content is not None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    start, *items = (
        item
        for entry in open_reader(path).update()
        for item in (entry.decode() if isinstance(entry, Rows) else [entry])
    )
    assert start.kind == "start"
    kinds = ([item for item in items if isinstance(item, kind)] for kind in (dict, Event, Damage))
    return Found(start.fields, *kinds)
