"""What the comment lines of one log say about its run."""

import shlex
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from explog.logging_core.log.entries import Entry, Event
from explog.logging_core.log.locks import is_live, is_restarting


@dataclass
class RunInfo:
    """The events of a log so far, folded together. Later ones override earlier ones."""

    facts: dict[str, Any] = field(default_factory=dict)
    """The fields of line 1 and of `segment` and `facts` events, except the arguments."""
    args: dict[str, Any] = field(default_factory=dict)
    segments: int = 1
    exit: dict[str, Any] | None = None
    """The last segment's `exit` event: its process shut down in order, perhaps on an error."""
    end: dict[str, Any] | None = None
    """The last segment's `end` event."""
    lost_rows: int = 0
    stalls: list[dict[str, Any]] = field(default_factory=list)
    hotspots: dict[str, Any] | None = None
    checkpoints: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The `path`, `step` and `bytes` of what was last saved under each path, the oldest first."""

    @classmethod
    def of(cls, entries: Iterable[Entry]) -> "RunInfo":
        """Fold together the events among a log's entries."""
        info = cls()
        for entry in entries:
            if isinstance(entry, Event):
                info.add(entry)
        return info

    def add(self, event: Event) -> None:
        fields = dict(event.fields)
        if isinstance(args := fields.pop("args", None), dict):
            self.args.update(args)
        match event.kind:
            case "start" | "facts":
                if isinstance(changes := fields.pop("tag_changes", None), dict):
                    # Its `tags` lack those that another job was adding at the same moment.
                    fields["tags"] = self.tags_after(changes)
                self.facts.update(fields)
            case "segment":
                self.facts.update(fields)
                self.segments += 1
                self.exit = self.end = None
            case "exit":
                self.exit = fields
            case "end":
                self.end = fields
            case "lost":
                self.lost_rows += fields.get("rows", 0)
            case "stall":
                self.stalls.append(fields)
            case "hotspots":
                self.hotspots = fields
            case "checkpoint":
                path = str(fields.get("path"))
                for replaced in (path, str(fields.get("renamed_from", path))):
                    self.checkpoints.pop(replaced, None)
                self.checkpoints[path] = fields
            case "resume" if isinstance(step := fields.get("step"), int):
                self.checkpoints = {
                    path: saved
                    for path, saved in self.checkpoints.items()
                    if not (isinstance(saved.get("step"), int) and saved["step"] > step)
                }

    @property
    def tags(self) -> list[str]:
        tags = self.facts.get("tags")
        return list(map(str, tags)) if isinstance(tags, list) else []

    def tags_after(self, changes: Mapping[str, object]) -> list[str]:
        """Return the tags, with those that `changes` maps to True and without its others."""
        return [
            tag for tag, stays in (dict.fromkeys(self.tags, True) | {**changes}).items() if stays
        ]

    def status(self, path: Path) -> str:
        """Return `finished`, `failed`, `killed`, `running` or `incomplete`."""
        if self.end is not None and not is_restarting(path):
            return str(self.end.get("status"))
        return "running" if is_live(path) else "incomplete"

    def wall_time(self, elapsed: float) -> float:
        """Return the Unix time of a row of the latest segment, from its cumulative time."""
        return float(self.facts.get("start_time", 0.0) + elapsed - self.facts.get("elapsed", 0.0))

    def sink_args(self) -> dict[str, Any]:
        """Return the runtime arguments as a sink gets them, with what tells the run apart."""
        identity = {"experiment_id": "experiment_id", "hostname": "host"}
        args = self.args | {name: self.facts.get(fact) for name, fact in identity.items()}
        if isinstance(command := self.facts.get("job_command") or self.facts.get("command"), list):
            args["run_command"] = shlex.join(map(str, command))
        if "tags" in self.facts:
            args["run_tags"] = self.tags
        if isinstance(git := self.facts.get("git"), dict):
            args |= {"git_commit": git.get("commit"), "git_dirty": git.get("dirty")}
        return args
