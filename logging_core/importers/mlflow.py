"""Reads MLflow's file store, which has a file of `time value step` lines for each metric."""

import re
from pathlib import Path

import polars as pl

from explog.logging_core.errors import LogError
from explog.logging_core.importers.converted import Converted, ForeignLog
from explog.logging_core.importers.frames import frame_of_scalars
from explog.logging_core.importers.reprs import literal
from explog.logging_core.importers.text import read_blocks, read_lines
from explog.logging_core.logfile.entries import Damage
from explog.logging_core.logfile.format import ELAPSED, STEP, is_builtin
from explog.logging_core.logfile.values import plain_args

# Early releases wrote seconds and no step, and late ones may add the name of a data set.
FIRST_LINE = re.compile(r"(\d{13}|\d{10}) (?i:[-+.\de]+|nan|-?inf)( -?\d+( \S+ \S+)?)?\s*")
_UNIX_MILLISECONDS = 1e12


def read(path: Path) -> Converted:
    """Read the file of one metric, or the folder of a run."""
    files = _files_in(path / "metrics") if path.is_dir() else {path.name: path}
    log = ForeignLog(path, "MLflow metrics")
    parts = [_scalars(key, block, log) for key in files for block in read_blocks(files[key])]
    if not any(part.height for part in parts):
        raise LogError(f"{path} is an MLflow run that has logged no metric")
    scalars = pl.concat(parts).sort(ELAPSED, STEP, maintain_order=True)
    start, meta = scalars[ELAPSED][0], path / "meta.yaml"
    if meta.is_file() and (stated := re.search(r"(?m)^start_time: (\d{13})$", _text(meta))):
        start = min(start, int(stated[1]) / 1000)
    else:
        log.notes.append("The time is counted from the first value.")
    params = {name: literal(_text(file)) for name, file in _files_in(path / "params").items()}
    log.start = {"args": plain_args(params), "start_time": start}
    if (title := path / "tags" / "mlflow.runName").is_file():
        log.start["name"] = _text(title)
    return log.convert(frame_of_scalars(scalars.with_columns((pl.col(ELAPSED) - start).round(3))))


def _scalars(name: str, block: bytes, log: ForeignLog) -> pl.DataFrame:
    lines = pl.Series(block.decode().split("\n")).str.strip_chars()
    time, value, step = lines.filter(lines != "").str.split_exact(" ", 2).struct.unnest()
    clock = time.cast(pl.Float64, strict=False)
    scalars = pl.DataFrame(
        {
            STEP: step.fill_null("0").cast(pl.Int64, strict=False),
            ELAPSED: (clock / 1000).zip_with((clock > _UNIX_MILLISECONDS).fill_null(True), clock),
            "value": value.cast(pl.Float64, strict=False),
        }
    )
    whole = scalars.drop_nulls()
    damage = Damage(f"not a time, a value and a step, in {name}", b"")
    log.others += [damage] * (scalars.height - whole.height)
    return whole.with_columns(name=pl.lit(f"user/{name}" if is_builtin(name) else name))


def _files_in(folder: Path) -> dict[str, Path]:
    """Return the files by key. A key with a slash lies in a folder."""
    files = (file for file in sorted(folder.rglob("[!.]*")) if file.is_file())
    return {file.relative_to(folder).as_posix(): file for file in files}


def _text(file: Path) -> str:
    return "\n".join(read_lines(file)).strip()
