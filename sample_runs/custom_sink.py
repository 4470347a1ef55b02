"""An example sink: explog run train.py --sink custom_sink.py:BestValue:key=loss"""

import json
import math
from pathlib import Path

import explog


class BestValue(explog.ExternalLogger):
    """Keeps the best value of one column, for each run, in a JSON file.

    Args:
        key: The column to watch.
        highest: Whether higher is better.
        path: The file to keep it in.
    """

    def __init__(self, key: str = "loss", highest: bool = False, path: Path = Path("best.json")):
        self.key = key
        self.sign = 1 if highest else -1
        self.path = Path(path).absolute()

    def set_runtime_args(self, runtime_args):
        self.run = runtime_args["experiment_id"]
        # A run that is continued, or whose sink is restarted, has a best value already.
        self.runs = json.loads(self.path.read_text()) if self.path.exists() else {}

    def log(self, log_dict):
        value = log_dict.get(self.key)
        if not isinstance(value, int | float) or not math.isfinite(value):
            return
        best = self.runs.get(self.run)
        if best is None or self.sign * value > self.sign * best[self.key]:
            self.runs[self.run] = {self.key: value, "step": log_dict.step}
            self.path.write_text(json.dumps(self.runs, indent=2))
