"""Reads the `trainer_state.json` of Hugging Face's Trainer."""

from pathlib import Path
from typing import Any

from explog.logging_core.importers.converted import Converted, ForeignLog
from explog.logging_core.importers.frames import EXACT_INTEGERS, frame_of
from explog.logging_core.importers.numbers import POINT
from explog.logging_core.logfile.entries import Cells, Damage, Event
from explog.logging_core.logfile.format import STEP
from explog.logging_core.logfile.values import plain_args, plain_values

# The rest of the state is progress, not settings.
_ARGUMENTS = (
    *("eval_steps", "logging_steps", "max_steps", "num_train_epochs", "save_steps"),
    *("train_batch_size", "trial_name", "trial_params"),
)


def read(path: Path, state: dict[str, Any]) -> Converted:
    log = ForeignLog(path, "Hugging Face trainer state")
    log.start["args"] = plain_args({k: state[k] for k in _ARGUMENTS if state.get(k) is not None})
    left_out: dict[str, str] = {}
    rows: list[Cells] = []
    for record in state["log_history"]:
        row = plain_values(record, left_out.__setitem__) if isinstance(record, dict) else {}
        step = POINT.number(str(row.pop("step", "")))
        if step is None or not 0 <= step < EXACT_INTEGERS or step != int(step):
            log.others.append(Damage("an entry of log_history without a step", b""))
        elif rows and rows[-1][STEP] == step and rows[-1].keys() & row.keys() <= {"epoch"}:
            rows[-1].update(row)
        else:
            rows.append({STEP: int(step), **row})
    log.notes += (f"{key} is left out: {reason}." for key, reason in left_out.items())
    # Trainer logs its running time once, when it has finished.
    runtimes = [row["train_runtime"] for row in rows if "train_runtime" in row]
    if runtimes and isinstance(runtimes[-1], int | float):
        log.others.append(Event("end", {"status": "finished", "elapsed": runtimes[-1]}))
    return log.convert(frame_of(rows))
