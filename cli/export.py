"""`explog export`."""

import io
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import IO

import click
import polars as pl

from explog.cli.log_path import LOG, load_with_progress
from explog.logging_core.analysis import outcome
from explog.logging_core.analysis.run import Run, step_frame
from explog.logging_core.analysis.search import EXPORT_START
from explog.logging_core.analysis.units import counted
from explog.logging_core.errors import UsageError
from explog.logging_core.guard import say
from explog.logging_core.log.disk import drafted
from explog.logging_core.log.format import FIXED_COLUMNS, encode_header, printable

_ENDINGS = {".csv": "csv", ".jsonl": "jsonl", ".ndjson": "jsonl", ".parquet": "parquet"}
_SLICE_ROWS = 50_000


@click.command()
@click.argument("log", type=LOG)
@click.option(
    "-o",
    "--output",
    metavar="FILE",
    default="-",
    type=click.Path(path_type=Path, dir_okay=False, readable=False, allow_dash=True),
    help="Where to write.  [default: standard output]",
)
@click.option(
    "--format",
    "kind",
    type=click.Choice(["csv", "jsonl", "parquet"], case_sensitive=False),
    help="[default: by the ending of FILE, or csv]",
)
def command(log: Path, output: Path, kind: str | None) -> None:
    """Write one row per step as CSV, JSON Lines or Parquet, with all ranks together."""
    to_stdout = str(output) == "-"
    kind = kind or ("csv" if to_stdout else _ENDINGS.get(output.suffix.lower()))
    if kind is None:
        raise UsageError(f"{output} must end in .csv, .jsonl or .parquet, unless --format is given")
    if not to_stdout:
        _check_replaceable(output, log)
    elif kind == "parquet" and sys.stdout.isatty():
        raise UsageError("Parquet is not for a terminal; give -o FILE.parquet")
    run = load_with_progress(log)
    for note in outcome.notes(run):
        say(printable(note))
    with _opened(output) as file:
        for chunk in _chunks(run, kind):
            file.write(_for_terminal(chunk) if file.isatty() else chunk)
    if not to_stdout:
        say(f"wrote {printable(output)} with {counted(run.steps.height, 'row')}")


def _check_replaceable(output: Path, log: Path) -> None:
    if not output.is_file():
        return
    is_log = output.suffix == ".log" or (log.exists() and output.samefile(log))
    if is_log or (output.stat().st_size and not _is_export(output)):
        raise UsageError(
            f"{output} exists and may be a log or data; choose another name, or remove it"
        )


def _is_export(path: Path) -> bool:
    with path.open("rb") as file:
        if EXPORT_START.match(file.read(io.DEFAULT_BUFFER_SIZE)):
            return True
        file.seek(0)
        with suppress(pl.exceptions.PolarsError):
            return tuple(pl.read_parquet_schema(file))[: len(FIXED_COLUMNS)] == FIXED_COLUMNS
    return False


def _opened(output: Path) -> AbstractContextManager[IO[bytes]]:
    """Open the output. A file appears only once it is whole, since half a table looks whole too."""
    if str(output) == "-" or output.is_symlink() or (output.exists() and not output.is_file()):
        return click.open_file(output, "wb")
    return drafted(output)


def _chunks(run: Run, kind: str) -> Iterator[bytes]:
    frame = step_frame(run)
    if kind == "parquet":
        frame.write_parquet(buffer := io.BytesIO())
        yield buffer.getvalue()
    elif kind == "jsonl":
        yield from (part.write_ndjson().encode() for part in frame.iter_slices(_SLICE_ROWS))
    else:
        # The log's own spelling marks any text that a spreadsheet would take for something else.
        texts = [name for name, kind in frame.schema.items() if kind == pl.String]
        frame = frame.with_columns(run.steps[name].alias(name) for name in texts)
        yield encode_header(frame.columns)
        for part in frame.iter_slices(_SLICE_ROWS):
            yield part.write_csv(include_header=False).encode()


def _for_terminal(chunk: bytes) -> bytes:
    return "\n".join(map(printable, chunk.decode(errors="replace").split("\n"))).encode()
