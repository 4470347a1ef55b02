"""The process in which `WandbSink` drives the W&B client."""

import hashlib
import json
import os
import queue
import re
import signal
import threading
from contextlib import suppress
from typing import Any

from explog.logging_core.delivery.children import outlast_job_signals
from explog.logging_core.guard import describe, say
from explog.logging_core.logfile.format import STEP

# How long this process may outlive a parent that was killed.
_ORPHAN_SECONDS = 120
# Of an id, a tag and the title of an alert.
_MAX_LENGTH = 64


class _Client:
    """Each method is a call that the parent can make. One that returns a value is answered."""

    run: Any = None

    def init(self, options: dict[str, Any], config: dict[str, Any]) -> None:
        import wandb

        name = str(config["experiment_id"])
        settings: dict[str, Any] = {"console": "off", "symlink": False, "disable_code": True}
        if hasattr(wandb.Settings(), "finish_timeout"):
            settings |= {"finish_timeout_raises": True}
        if commit := config.get("git_commit"):  # W&B would take that of the current folder.
            settings |= {"git_commit": commit}
        options |= {"id": run_id(name), "name": name, "config": config, "settings": settings}
        try:
            self.run = wandb.init(**options, resume="allow")
        except wandb.Error as error:
            wandb.teardown()
            options["mode"] = "offline"
            self.run = wandb.init(**options)
            cause = "has no API key" if "API key" in str(error) else f"failed ({describe(error)})"
            say(f"W&B {cause}, so it logs offline; to upload later: wandb sync {self._folder()}")
        # W&B drops a row whose own step goes back, so ours is a field that serves as the x axis.
        self.run.define_metric(STEP, hidden=True)
        self.run.define_metric("*", step_metric=STEP)
        if self.mode() == "online":
            say(f"W&B run: {self.run.url}")

    def configure(self, config: dict[str, Any]) -> None:
        self.run.config.update(config, allow_val_change=True)
        # Tags are only added, so that those given in W&B's own pages stay.
        given, tags = self.run.tags or (), (tag[:_MAX_LENGTH] for tag in config.get("run_tags", ()))
        if new := [tag for tag in dict.fromkeys(tags) if tag and tag not in given]:
            self.run.tags = (*given, *new)

    def alert(self, finding: dict[str, Any]) -> str:
        text = "\n".join(str(finding.get(part) or "") for part in ("message", "evidence", "advice"))
        title = str(finding.get("message"))[:_MAX_LENGTH]
        self.run.alert(title=title, text=text.strip(), level="WARN")
        return "sent"

    def log(self, row: dict[str, Any]) -> None:
        self.run.log(row)

    def count_rows(self) -> int:
        return int(self.run.step or 0)

    def mode(self) -> str:
        return "disabled" if self.run.disabled else "offline" if self.run.offline else "online"

    def finish(self, exit_code: int) -> str:
        mode, folder = self.mode(), self._folder()
        try:
            self.run.finish(exit_code=exit_code)
        except TimeoutError:
            say(f"W&B's server has not taken everything; to send the rest: wandb sync {folder}")
        return mode

    def _folder(self) -> str:
        return os.path.dirname(str(self.run.dir))


def run_id(experiment_id: str) -> str:
    """Return the experiment id, or a stand-in of its own where W&B would refuse it."""
    plain = re.sub(r"[^\w.-]", "_", experiment_id, flags=re.ASCII)
    if plain == experiment_id and len(plain) <= _MAX_LENGTH:
        return plain
    return f"{plain[:50]}-{hashlib.sha256(ascii(experiment_id).encode()).hexdigest()[:12]}"


def _read_calls(calls: "queue.SimpleQueue[list[Any]]") -> None:
    """Empty the pipe at once, so that the parent never waits for W&B."""
    with suppress(ValueError), open(0, "rb", closefd=False) as pipe:
        for line in pipe:
            calls.put(json.loads(line))
    calls.put(["finish", 1])
    signal.alarm(_ORPHAN_SECONDS)


def main() -> None:
    outlast_job_signals()
    for number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)  # W&B's own process inherits this.
    answers = os.dup(1)
    os.dup2(2, 1)
    calls: queue.SimpleQueue[list[Any]] = queue.SimpleQueue()
    threading.Thread(target=_read_calls, args=(calls,), daemon=True).start()

    def answer(**fields: object) -> None:
        with suppress(BrokenPipeError):
            os.write(answers, json.dumps(fields).encode() + b"\n")

    client, method = _Client(), None
    try:
        while method != "finish":
            method, *arguments = calls.get()
            if (result := getattr(client, method)(*arguments)) is not None:
                answer(result=result)
    except Exception as error:  # noqa: BLE001 (the parent raises it again, within its Guard)
        answer(error=describe(error))
        os._exit(1)  # W&B's exit handler would print the same fault as a long traceback.
