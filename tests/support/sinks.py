"""Sinks that record or misbehave, logs with known contents, and a TensorBoard server."""

import json
import re
import subprocess
import sys
import urllib.error
import urllib.request
from contextlib import contextmanager
from pathlib import Path

from explog.logging_core.log import format as fmt
from support import wait_for, write

START_TIME = 1_700_000_000.0

SINKS = '''
    import json, os, signal, sys, time

    class Record:
        """Writes each call as a line of JSON."""

        def __init__(self, out: str = "calls.jsonl", at: int = 0, api_key: str = ""):
            self.out, self.at, self.api_key = out, at, api_key

        def note(self, method, **fields):
            with open(self.out, "a") as file:
                print(json.dumps({"method": method, "pid": os.getpid(), **fields}), file=file)

        def set_runtime_args(self, args):
            self.note("set_runtime_args", args=args, captured="EXPLOG_RUN" in os.environ)

        def update_runtime_args(self, args):
            self.note("update_runtime_args", args=args)

        def log(self, row):
            if row["cumulative_batch_count"] == self.at and not os.path.exists("mended"):
                self.misbehave()
            self.note("log", row=row, wall_time=row.wall_time, step=row.step)

        def alert(self, finding):
            assert finding.kind == finding["kind"]
            self.note("alert", finding=finding)

        def set_log(self, log):
            self.log_path = str(log.path)

        def log_checkpoint(self, saved):
            fields = [saved.path, saved.step, saved.bytes]
            self.note("log_checkpoint", saved=fields, of=self.log_path)

        def set_status(self, status, exit_code):
            self.note("set_status", status=status, exit_code=exit_code)

        def close(self):
            self.note("close")

    class FailsAtSetUp(Record):
        def set_runtime_args(self, args):
            raise OSError(f"no route with {self.api_key}")

    class FailsOnRows(Record):
        def log(self, row):
            raise ValueError("bad row")

    class Raises(Record):
        def misbehave(self):
            raise ConnectionError("down")

    class Hangs(Record):
        def misbehave(self):
            time.sleep(10**6)

    class HangsInClose(Record):
        def close(self):
            time.sleep(10**6)

    class Crashes(Record):
        def misbehave(self):
            os.kill(os.getpid(), signal.SIGKILL)

    class ExitsOnce(Record):
        def misbehave(self):
            open("mended", "w").close()
            sys.exit(0)

    class Slow(Record):
        def log(self, row):
            time.sleep(0.2)
            super().log(row)

    class Buffers(Record):
        rows = ()

        def log(self, row):
            self.rows += (row,)

        def flush(self):
            rows, self.rows = self.rows, ()
            if any(r["cumulative_batch_count"] == self.at for r in rows):
                if not os.path.exists("mended"):
                    raise ConnectionError("down")
            for row in rows:
                super().log(row)
'''


def spec(name="Record", **options):
    """Return the SPEC of one of the sinks above."""
    if not Path("probes.py").exists():
        write("probes.py", SINKS)
    text = ",".join(f"{key}={value}" for key, value in options.items())
    return f"probes.py:{name}:{text}".rstrip(":")


def calls(method, out="calls.jsonl"):
    lines = Path(out).read_text().split("\n")[:-1] if Path(out).exists() else []
    return [call for call in map(json.loads, lines) if call["method"] == method]


def received(key=fmt.STEP, out="calls.jsonl"):
    return [call["row"].get(key) for call in calls("log", out)]


class Log:
    """Writes a log whose times are known: each step takes half a second and 8 samples."""

    def __init__(self, path="e.log", **facts):
        self.path = Path(path).absolute()
        start = {"name": "e", "experiment_id": "e_1", "host": "h", "start_time": START_TIME}
        self.path.write_bytes(fmt.encode_event({"format": 1, **start, "args": {}, **facts}))

    def event(self, kind, /, **fields):
        return self._append(fmt.encode_event({"event": kind, **fields}))

    def end(self, status="finished", exit_code=0):
        return self.event("end", status=status, exit_code=exit_code)

    def steps(self, first, last, **values):
        """Each value is a constant or a function of the step. The loss is the step by default."""
        values = {"loss": float, **values}
        lines = [fmt.encode_header([*fmt.FIXED_COLUMNS, *values])]
        for step in range(first, last + 1):
            cells = [value(step) if callable(value) else value for value in values.values()]
            lines.append(fmt.encode_row([0.5, step / 2, 8, 8 * step, step, 16.0, *cells]))
        return self._append(b"".join(lines))

    def values(self, step, after=None, **values):
        """Write values for a step. They are logged at its end, or at that of the step `after`."""
        row = fmt.encode_row([None, (after or step) / 2, None, None, step, None, *values.values()])
        return self._append(fmt.encode_header([*fmt.FIXED_COLUMNS, *values]) + row)

    def _append(self, data):
        with self.path.open("ab") as file:
            file.write(data)
        return self


@contextmanager
def tensorboard_server(folder, fast):
    """Yield a function that gets, or posts to, a route of a real server. None means not yet."""
    options = ["--logdir", folder, "--host", "127.0.0.1", "--port", "0", f"--load_fast={fast}"]
    options += ["--reload_interval", "1"]
    output = Path("tensorboard.txt")
    with output.open("w") as file:
        command = [sys.executable, "-m", "tensorboard.main", *options]
        server = subprocess.Popen(command, stdout=file, stderr=file)
    try:
        url = wait_for(lambda: re.search(r"http://127\.0\.0\.1:\d+", output.read_text()))[0]
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

        def get(route, body=None):
            data = body and json.dumps(body).encode()
            request = urllib.request.Request(
                url + route, data, {"Content-Type": "application/json"}
            )
            try:
                with opener.open(request) as response:
                    return json.load(response)
            except urllib.error.HTTPError:
                return None

        yield get
    finally:
        server.terminate()
        server.wait()


def tensorboard_scalars(folder, tag):
    """Return `(step, value)` pairs as TensorBoard's own Python reader finds them."""
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

    run = EventAccumulator(str(folder), size_guidance={"tensors": 0}).Reload()
    return [(event.step, event.tensor_proto.float_val[0]) for event in run.Tensors(tag)]
