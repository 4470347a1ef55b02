"""`explog rm`."""

import shutil
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import click

from explog.cli.log_path import LOG, own_files
from explog.logging_core.analysis.listing_cache import entry_path
from explog.logging_core.analysis.units import counted, size
from explog.logging_core.errors import LogError
from explog.logging_core.logfile.format import printable
from explog.logging_core.logfile.locks import is_live, writer_lock
from explog.logging_core.logfile.names import record_folder
from explog.logging_core.logfile.record import remove_unused_contents
from explog.logging_core.logfile.scanner import read_start


@click.command()
@click.argument("logs", metavar="LOG...", type=LOG, nargs=-1, required=True)
@click.option("--yes", "-y", is_flag=True, help="Do not ask.")
def command(logs: tuple[Path, ...], yes: bool) -> None:
    """Delete runs: every rank's log, and the output and sources that only they have kept.

    Checkpoints, and what sinks have been sent, stay.
    """
    runs = {files[0].absolute(): files for files in map(own_files, logs)}
    files = {file: _record(file) for each in runs.values() for file in each}
    _refuse_live(files)
    records = sorted(_unshared(files))
    for path in [*files, *records]:
        parts = filter(Path.is_file, path.rglob("*")) if path in records else [path]
        click.echo(f"{size(sum(part.stat().st_size for part in parts)):>9}  {printable(path)}")
    if not yes:
        click.confirm(f"Delete {counted(len(runs), 'run')}? Checkpoints stay.", abort=True)
    _refuse_live(files)  # The answer may have taken hours.
    if any(_record(file) != record for file, record in files.items()):
        raise LogError("another run has since taken one of these names; nothing is deleted")
    with ExitStack() as held:
        for file in files:
            held.callback((lock := writer_lock(file)).release)
            if not lock.acquire():
                raise _still_going(file)
        for file in files:
            file.unlink(missing_ok=True)
            entry_path(file).unlink(missing_ok=True)
    for record in records:
        shutil.rmtree(record)
    for record in {record.parent: record for record in records}.values():
        remove_unused_contents(record)
    click.echo(f"Deleted {counted(len(runs), 'run')}.")


def _record(log: Path) -> Path:
    start = read_start(log)
    return record_folder(log, str(start and start.fields.get("experiment_id")))


def _unshared(files: dict[Path, Path]) -> Iterator[Path]:
    """Yield the record folders that no other log, such as a copy, has a share in."""
    going = {file.absolute() for file in files}
    others = (log for folder in {file.parent for file in going} for log in folder.glob("*.log"))
    kept = {_record(log) for log in others if log not in going}
    return (r for r in set(files.values()) if r.is_dir() and r.absolute() not in kept)


def _refuse_live(files: dict[Path, Path]) -> None:
    for file in filter(is_live, files):
        raise _still_going(file)


def _still_going(file: Path) -> LogError:
    return LogError(f"{file} belongs to a run that is still going; stop it first")
