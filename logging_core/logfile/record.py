"""What a run keeps under `.explog/`: its packages, and its sources, which are stored by content."""

import hashlib
import json
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

PACKAGES = "packages.txt"
SOURCES = "sources.jsonl"


@dataclass(frozen=True)
class Source:
    """A line of a run's list of sources."""

    path: str
    """Relative to the folder in which the run was started."""
    digest: str | None = None
    masked_lines: list[int] = field(default_factory=list)
    left_out: str | None = None
    """Why the file was not kept."""


def digest_of(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def content_path(record: Path, digest: str) -> Path:
    """Return where all runs beside the one with this record folder keep a content."""
    return record.parents[1] / "sources" / digest


def add_sources(record: Path, sources: Iterable[Source], contents: dict[str, bytes]) -> None:
    """Add to a run's list of sources, and store the contents, by digest, that are new."""
    # The list comes first, so that `explog rm` of another run sees which contents are in use.
    with (record / SOURCES).open("a") as file:
        file.write("".join(json.dumps(asdict(source)) + "\n" for source in sources))
    content_path(record, "any").parent.mkdir(exist_ok=True)
    draft = record / f"{os.getpid()}.draft"
    for digest, content in contents.items():
        if not (path := content_path(record, digest)).exists():
            draft.write_bytes(content)
            draft.replace(path)


def read_sources(record: Path) -> list[Source]:
    """Return a run's sources in the order kept. One that changed during the run comes again."""
    sources = []
    for line in _lines(record / SOURCES):
        with suppress(ValueError, TypeError):  # A kill may have cut the last line off.
            source = Source(**json.loads(line))
            is_sound = re.fullmatch("[0-9a-f]*", source.digest or "") and "\0" not in source.path
            sources += [source] if is_sound else []
    return sources


def read_content(record: Path, source: Source) -> bytes | None:
    """Return a source as it was kept, or None if that is gone or damaged."""
    with suppress(OSError):
        content = content_path(record, source.digest or "none").read_bytes()
        return content if digest_of(content) == source.digest else None
    return None


def remove_unused_contents(record: Path) -> None:
    """Delete the contents that no run beside this one lists."""
    stored = list(content_path(record, "any").parent.glob("*"))  # First, as a run may be starting.
    used = {source.digest for other in record.parent.glob("*") for source in read_sources(other)}
    for path in stored:
        if path.name not in used:
            path.unlink(missing_ok=True)


def write_packages(record: Path, packages: dict[str, str]) -> None:
    lines = (f"{name}=={version}\n" for name, version in sorted(packages.items()))
    (record / PACKAGES).write_text("".join(lines), errors="replace")


def read_packages(record: Path) -> dict[str, str]:
    return dict(line.partition("==")[::2] for line in _lines(record / PACKAGES))


def _lines(path: Path) -> list[str]:
    try:
        return path.read_text(errors="replace").splitlines()
    except OSError:
        return []
