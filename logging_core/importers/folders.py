"""Where other tools put the logs of a run. `explog ls` needs this without loading polars."""

import re
from pathlib import Path

# Tools give the file of every run the same name, and the folder the run's name.
COMMON_FILES = (
    *("history.csv", "metrics.jsonl", "scalars.json", "wandb-history.jsonl", "metrics.csv"),
    *("monitor.csv", "progress.csv", "results.csv", "summary.csv", "trainer_state.json"),
)
# These names do too, but many a file that has one is no log.
_VAGUE_FILES = ("log.txt", "metrics.json", "result.json", "nohup.out", "output.log")
# Folders between a run's own and its log: MMEngine's and W&B's.
_INNER_FOLDERS = ("vis_data", "files")
_SPLIT = re.compile(r"(?i)(train(ing)?|e?val(id|idation|uation)?|test(ing)?|dev)(_inner|_?\d)?")


def run_name(path: Path) -> str:
    """Name a run after its file, or after its folder if every run's file has that name."""
    if path.name.lower() in COMMON_FILES + _VAGUE_FILES or "tfevents" in path.name:
        return path.parent.parent.name if path.parent.name in _INNER_FOLDERS else path.parent.name
    return path.name if path.is_dir() else path.stem


def event_files(folder: Path) -> list[Path]:
    """Return the TensorBoard files in a folder and its splits; none if it is not one run."""
    own, inner = sorted(folder.glob("*tfevents*")), sorted(folder.glob("*/*tfevents*"))
    splits = [file for file in inner if _SPLIT.fullmatch(file.parent.name)]
    return [file for file in own + splits if file.is_file()] if own or splits == inner else []


def is_event_file(path: Path) -> bool:
    with path.open("rb") as file:
        return "tfevents" in path.name or b"\x1a\rbrain.Event:" in file.read(64)


def is_mlflow_run(folder: Path) -> bool:
    return (folder / "metrics").is_dir() and any(
        (folder / name).exists() for name in ("meta.yaml", "params", "tags")
    )
