"""Masks a secret in what a run had written before anything showed that it is one.

The run's processes pass on what they learn, and the supervisor does the work, so that the training
never waits for it.
"""

import json
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from explog.logging_core import masking
from explog.logging_core.guard import Guard
from explog.logging_core.log import format as fmt
from explog.logging_core.log.entries import read_start
from explog.logging_core.log.locks import writer_lock
from explog.logging_core.log.paths import rank_path, record_folder
from explog.logging_core.log.record import OUTPUT, mask_output, mask_sources
from explog.logging_core.runs.settings import Settings
from explog.logging_core.threads import idle, start_hidden_thread

_POLL_INTERVAL = 0.5
# The fields of events that hold the user's text. A password may also spell a name or a folder.
_TEXT_FIELDS = (
    "args",
    "optimizers",
    "error",
    "traceback",
    "path",
    "renamed_from",
    "note",
    "constants",
    "caption",
    "value",
)
_COMMAND_FIELDS = ("command", "job_command")


class LateSecrets:
    """Masks a run's files whenever it has learned a secret, and once more at its end."""

    def __init__(self, settings: Settings, logs: Callable[[], list[Path]]) -> None:
        self._settings, self._known_logs = settings, logs
        self._done, self._watching = threading.Event(), threading.Lock()
        self._guard = Guard("a secret that became known late may be left in the log or its record")
        with self._guard:
            start_hidden_thread(self._watch)

    def finish(self) -> None:
        """Call it when the script has ended, before the logs are ended."""
        self._done.set()
        with self._watching, self._guard:
            self._settings.share_secrets()
            for log in self._logs():
                _mask_files(log)

    def _watch(self) -> None:
        known_at: dict[Path, int] = {}
        with self._watching, self._guard:
            while not idle(_POLL_INTERVAL, self._done.wait):
                self._settings.share_secrets()
                for log in self._logs():
                    if known_at.get(log) != len(masking.known):
                        known_at[log] = len(masking.known)
                        _mask_files(log)

    def _logs(self) -> list[Path]:
        return self._known_logs() if masking.known else []


def mask_log(path: Path) -> None:
    """Overwrite secrets in place. No line moves, so the log's writer and readers go on."""
    with path.open("r+b") as file:
        end, in_cell = 0, False
        for line in file:
            end += len(line)
            if not (in_cell or b'"' in line or line.startswith(b"#")):
                continue
            if in_cell or not line.startswith((b"#", fmt.HEADER_START)):
                pieces = line.split(b'"')
                pieces[not in_cell :: 2] = map(_masked_text, pieces[not in_cell :: 2])
                masked, in_cell = b'"'.join(pieces), in_cell != (len(pieces) % 2 == 0)
            elif line.startswith(b"# {"):
                masked = _masked_event(line)
            else:
                masked = _masked_text(line) if line.startswith(b"#") else line
            if masked != line:
                os.pwrite(file.fileno(), masked, end - len(line))


def _mask_files(log: Path) -> None:
    if (start := read_start(log)) is None:  # The script may have deleted it.
        return
    rank = start.fields.get("rank", 0)
    record = record_folder(log, start.fields["experiment_id"])
    with suppress(FileNotFoundError):
        mask_log(log)
        if rank == 0:
            mask_sources(record)
        if not writer_lock(log).is_held():  # A live script masks its own output again.
            mask_output(rank_path(record / OUTPUT, rank))


def _masked_text(data: bytes) -> bytes:
    """Return as many bytes. Text is masked as it is written, so only known values are left."""
    text = data.decode(errors="surrogateescape")
    for start, stop in sorted(masking.known_spans(text), reverse=True):
        stars = "*" * len(text[start:stop].encode(errors="surrogateescape"))
        text = text[:start] + stars + text[stop:]
    return text.encode(errors="surrogateescape")


def _masked_event(line: bytes) -> bytes:
    with suppress(ValueError):  # A kill may have cut it off.
        fields: dict[str, Any] = json.loads(line[1:])
        masked = fields | masking.mask_args({k: fields[k] for k in _TEXT_FIELDS if k in fields})
        if "cells" in fields:  # A row that another process has added.
            masked["cells"] = _masked_text(fields["cells"].encode()).decode()
        masked |= {k: masking.mask_own_command(fields[k]) for k in _COMMAND_FIELDS if fields.get(k)}
        new = fmt.encode_event(masked)
        if masked != fields and line.endswith(b"\n"):
            # Only a secret of one or two characters is shorter than its mask.
            new = new if len(new) <= len(line) else new.replace(masking.MASK.encode(), b"*")
            return new[:-1].ljust(len(line) - 1) + b"\n" if len(new) <= len(line) else line
    return line
