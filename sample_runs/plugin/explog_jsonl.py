"""An example plug-in. A sink needs no import of explog: two methods are enough."""

import json
import math
from pathlib import Path


class JsonLinesSink:
    """Appends each row to a file of JSON Lines.

    Args:
        folder: Where `<experiment id>.jsonl` goes.
    """

    def __init__(self, folder: Path = Path("jsonl")):
        self.folder = Path(folder).absolute()

    def set_runtime_args(self, runtime_args):
        self.folder.mkdir(parents=True, exist_ok=True)
        self.file = (self.folder / f"{runtime_args['experiment_id']}.jsonl").open("a")

    def log(self, log_dict):
        row = {k: v for k, v in log_dict.items() if not isinstance(v, float) or math.isfinite(v)}
        print(json.dumps({"time": log_dict.wall_time, **row}), file=self.file)

    def flush(self):
        self.file.flush()

    def close(self):
        self.file.close()
