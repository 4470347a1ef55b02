"""Looks after one run, from before its command starts until its logs are ended and summarized."""

import itertools
import math
import os
import re
import shutil
import threading
import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

from explog.cli.supervisor.alerts import Alerts
from explog.cli.supervisor.child import Child
from explog.cli.supervisor.monitor import Monitor
from explog.logging_core.delivery import deliver
from explog.logging_core.exiting import Signalled
from explog.logging_core.guard import Guard, say
from explog.logging_core.log import locks
from explog.logging_core.log.entries import read_start
from explog.logging_core.log.events import Ending
from explog.logging_core.log.format import printable
from explog.logging_core.log.opening import check_ours, give_way, in_use, take_over
from explog.logging_core.log.paths import (
    LogTracker,
    path_of,
    rank_files,
    rank_path,
    run_files,
)
from explog.logging_core.runs import endings
from explog.logging_core.runs.claims import (
    Claim,
    adopt_scores,
    adopt_values,
    adopted_args,
    move_ranks_aside,
    open_own_log,
    read_claims,
)
from explog.logging_core.runs.launchers import announce_task
from explog.logging_core.runs.secrets import LateSecrets
from explog.logging_core.runs.settings import BOOT_FOLDER, VARIABLE, Settings, spare_folder
from explog.logging_core.threads import idle, start_hidden_thread

if TYPE_CHECKING:
    from explog.logging_core.delivery.processes import Delivery
    from explog.logging_core.delivery.spec import SinkSpec

_POLL_INTERVAL = 0.2
_POLLS_PER_SEARCH = 5
# boot/sitecustomize.py writes these into the supervisor's folder.
_LOADED, _FAILED = "loaded", "failed"
_KEEP_THE_PATH = "add to it instead, as in PYTHONPATH=.:$PYTHONPATH"
_NO_STEPS = (
    "no Python that this command started has trained or logged. If its workers run on another "
    "machine, in a container or under a daemon (ssh, pdsh, Ray), put explog run into their command"
)


class Supervisor:
    """Learns of each log that a child opens, starts its sinks, and says how its run ended.

    Call `watch`, `end`, `finish` and, in any case, `close`.
    """

    def __init__(self, settings: Settings, specs: "list[SinkSpec]", stream: TextIO | None) -> None:
        """Take the run's name, or raise `UsageError`. `stream` gets the summary."""
        self._name = _reserve(settings)
        self._specs = specs
        self._log = Path(settings.log)
        self._alerts = Alerts(self._log)
        self._monitor = Monitor(stream, lambda **alert: self._alerts.take(**alert))
        self._late_secrets: LateSecrets | None = None
        self._claims: dict[str, Claim] = {}
        self._trackers: dict[str, LogTracker] = {}
        self._released: dict[Claim, float] = {}
        self._ended: set[str] = set()
        self._deliveries: dict[str, Delivery] = {}
        self._to_summarize: list[Path] = []
        self._started = time.monotonic()
        self._done, self._watching = threading.Event(), threading.Lock()
        self._pid: int | None = None
        self._signalled: Signalled | None = None
        self._has_rows = self._has_captured = False
        self._lock = locks.supervisor_lock(self._log, settings.supervisor)
        try:
            if settings.alone and not settings.append:
                move_ranks_aside(self._log, first_rank=0)
            if self._log != (usual := locks.usual_path(self._log)):
                give_way(usual)
        except BaseException:
            self._name.release()
            raise
        self._lock.acquire(log=usual.name)
        if not os.path.isdir(settings.folder):  # `.explog/` is a teammate's, or the disk is full.
            with suppress(OSError):
                (spare := spare_folder(settings.supervisor)).mkdir(0o700)
                settings = replace(settings, spare_folder=str(spare))
        self.settings = settings
        """What the run's processes are to be told."""
        announce_task(settings)

    def watch(self, child: Child | None = None, stop_on: Collection[str] = ()) -> None:
        """Look out for logs from now on, of the command or else of this very process."""
        with Guard("there will be no alerts and no summary"):
            self._monitor.start(self.settings.stall_after, self.settings.words if child else [])
        if child is not None:
            # Imported once the command has started, which should wait for as little as possible.
            from explog.logging_core.sampling.heartbeat import watch_for_held_gil

            self._pid, child.went_beyond_group = child.pid, self._monitor.got
            self._alerts = Alerts(self._log, stop_on, child.pid)
            watch_for_held_gil(self.settings, self._alerts.writers.copy)
        with Guard("sinks start only when the script has ended"):
            start_hidden_thread(self._watch)
        self._late_secrets = LateSecrets(self.settings, self._paths)

    def end(self, status: int, signalled: Signalled | None = None) -> int:
        """End the logs, given the command's status and last signal. Return the run's status."""
        status = self._alerts.wind_up(status)
        self._done.set()
        with Guard("the run could not be wound up"):
            noted = self.settings.read_note(endings.SIGNAL_NOTE, None)
            self._signalled = Signalled(*noted) if noted else signalled
            self._name.note(restarting=False)
            with self._watching:
                self._read_claims()
            if not self._claims or self._is_folder_lost():
                self._find_unclaimed()
            if self._late_secrets is not None:
                self._late_secrets.finish()
            self._monitor.end_alerts(is_deciding=self._awaits_alert())
            self._to_summarize = self._end_logs(status)
        self._remove_notes()
        return status or int(self._alerts.has_failed_run)

    def finish(self) -> None:
        """Wait for the sinks, and print the summary."""
        with Guard("the run could not be wound up"):
            for delivery in self._deliveries.values():
                delivery.finish()
            self._monitor.show(self._to_summarize)

    def close(self) -> None:
        self._done.set()
        self._monitor.close()
        self._remove_notes()
        self._name.release()

    def _remove_notes(self) -> None:
        folder = self._settings_now().folder
        self._lock.release()
        for each in {folder, self.settings.folder}:
            shutil.rmtree(each, ignore_errors=True)

    def _paths(self) -> list[Path]:
        return [tracker.path for tracker in list(self._trackers.values())]

    def _end_logs(self, status: int) -> list[Path]:
        """Return the logs that are worth a summary."""
        if not self._claims and self.settings.alone and not locks.is_written(self._log):
            with Guard("no log could be written"):
                args = adopted_args(self.settings)
                open_own_log(self.settings, args, trains=False)[0].close(finished=False)
            self._read_claims()
        why = {"stopped_on": self._alerts.stopped_on} if self._alerts.stopped_on else {}
        claims = list(self._claims.values())
        moments = [self._released.get(claim, math.inf) for claim in claims]
        is_sweep = sum(claim.rank == 0 for claim in claims) > 1
        for claim, moment in zip(claims, moments, strict=True):
            order = sum(other < moment for other in moments)
            ranked = {"order": order} if claim.world_size > 1 else {}
            self._end(claim, endings.ending_of_status(status), is_sweep, **why, **ranked)
        paths = [self._trackers[claim.log].path for claim in claims if claim.rank == 0]
        first = self._trackers[claims[0].log].path if claims else None
        if first and not paths and (reason := _explain_lone_rank(first)):
            say(printable(reason))
        # A process that outlives the command may yet write rows.
        is_empty = status == 0 and not self._has_rows and self._ended >= self._claims.keys()
        if self._pid and not self._has_captured:
            reason = _why_uncaptured(self.settings, is_empty, self._is_folder_lost())
            if reason is None:
                return paths
            say(f"no training was captured: {printable(reason)}")
            return paths if self._has_rows or reason == _NO_STEPS else []
        return paths

    def _settings_now(self) -> Settings:
        """Return the settings, with the log in its folder's new place if that was renamed."""
        if self._lock.fd is None or os.path.exists(self._lock.path):
            return self.settings
        lock = path_of(self._lock.fd) or self._lock.path
        folder = lock.parents[len(self._lock.path.relative_to(self._log.parent).parts) - 1]
        return replace(self.settings, log=str(folder / self._log.name))

    def _is_folder_lost(self) -> bool:
        """Tell whether the script has cleared or renamed the log's folder, and so the notes."""
        return self._lock.fd is not None and not os.path.exists(self._lock.path)

    def _watch(self) -> None:
        with self._watching, Guard("sinks start only when the script has ended"):
            for polls in itertools.count(1):
                if idle(_POLL_INTERVAL, self._done.wait):
                    return
                self._read_claims()
                if polls % _POLLS_PER_SEARCH == 0 and self._is_folder_lost():
                    self._find_unclaimed()
                # Listing processes is slow on a busy machine, so it is done ever more rarely.
                if self._pid and not self._claims and math.isqrt(polls) ** 2 == polls:
                    _note_uncaptured_python(self.settings, self._pid)
                if self._awaits_alert() and self._monitor.has_stopped_watching:
                    self._alerts.stop_on = ()
                    say("the run is no longer watched, so --stop-on will not stop it")

    def _awaits_alert(self) -> bool:
        return bool(self._alerts.stop_on) and not self._alerts.has_failed_run

    def _read_claims(self) -> None:
        for claim in read_claims(self._settings_now()):
            if self._claims.get(claim.log) != claim:
                self._add(claim, Path(self._settings_now().log).with_name(Path(claim.log).name))
        for log in self._trackers.keys() - self._ended:
            self._trackers[log].locate()

    def _find_unclaimed(self) -> None:
        """Find by their first lines the logs whose claims were deleted before they were read."""
        with suppress(OSError):
            for rank, path in rank_files(self._log).items():
                log = str(locks.usual_path(path))
                start = None if log in self._claims else read_start(path)
                if start and start.fields.get("supervisor") == self.settings.supervisor:
                    world_size = start.fields.get("world_size", 1)
                    self._add(Claim(log, rank, world_size, pid=0, parent=0), path)

    def _add(self, claim: Claim, path: Path) -> None:
        tracker = self._trackers[claim.log] = LogTracker(path)
        self._name.note(restarting=False)
        if claim.rank == 0 and claim.log not in self._claims:
            self._end_past_trials()
            if delivery := deliver(tracker.locate, self._specs):
                self._deliveries[claim.log] = delivery
        self._claims[claim.log] = claim
        self._alerts.writers.add(claim.pid)
        self._monitor.follow(tracker.path, claim.rank)
        if claim.world_size > 1:
            threading.Thread(target=self._await_release, args=[claim], daemon=True).start()

    def _has_writer(self, claim: Claim) -> bool:
        """Tell whether a writer has the log, under its first name or its present one."""
        paths = {Path(claim.log), self._trackers[claim.log].path}
        if self._done.is_set():  # The command may have had workers on other nodes, as `srun` has.
            return any(locks.writer_lock(p, locks.SHORT_LEASE).is_held(sure=True) for p in paths)
        return any(locks.writer_lock(path).is_held() for path in paths)

    def _await_release(self, claim: Claim) -> None:
        """Note when a rank ends, since the first to end is likely the cause of a failure."""
        lock = locks.writer_lock(Path(claim.log))
        if not lock.is_held():
            self._released[claim] = 0.0  # Ranks that were gone at the first look are in no order.
        else:
            lock.await_release()
            self._released[claim] = time.monotonic()

    def _end_past_trials(self) -> None:
        """End what a sweep has finished with, so that its sinks' processes do not pile up."""
        for claim in self._claims.values():
            if claim.world_size == 1 and not self._has_writer(claim):
                self._end(claim, endings.INCOMPLETE, is_trial=True)
                if delivery := self._deliveries.pop(claim.log, None):
                    delivery.finish()

    def _end(self, claim: Claim, command: Ending, is_trial: bool, **more: Any) -> None:
        if claim.log in self._ended:
            return
        tracker = self._trackers[claim.log]
        path = tracker.locate()
        # A process that outlives the command ends its own log. After a restart, a rank may also
        # have moved to another node.
        ours = self.settings.supervisor
        has_moved = locks.writer_lock(path).holder().get("supervisor", ours) != ours
        if has_moved or self._has_writer(claim):
            return
        self._ended.add(claim.log)
        with Guard(f"could not add to {path} how the run ended"):
            tracker.restore()
            tracker.close()
            writer, progress = take_over(tracker.path)
            # A script whose folder was deleted finds no supervisor, and writes an `end` itself.
            job = progress.info.job
            own = job.exit or job.end or {}
            if not progress.has_rows and len(self._claims) == 1:
                progress.has_rows = adopt_values(self.settings, writer)
            elif claim.rank == 0 and not is_trial:
                adopt_scores(self.settings, writer, progress)
            self._has_rows |= progress.has_rows
            self._has_captured |= progress.has_timed_rows or "error" in own
            facts = job.facts
            waited = max(facts["start_time"] - self.settings.start_time, 0.0)
            elapsed = facts.get("elapsed", 0.0) + time.monotonic() - self._started - waited
            is_direct = claim.pid in (self._pid, os.getpid(), 0) or "pool_worker" in facts
            ending = endings.final_ending(command, own, is_trial, is_direct)
            if self._signalled:
                at = elapsed - (time.perf_counter_ns() - self._signalled.moment) / 1e9
                if at <= own.get("elapsed", elapsed):
                    ending = endings.after_signal(ending, tracker.path, self._signalled.name, at)
            writer.event("end", **{"elapsed": max(elapsed, progress.elapsed)} | ending | more)
            writer.close()


def _reserve(settings: Settings) -> locks.Lock:
    """Refuse a log that this run could not have. Other nodes of its own job may have it already."""
    log, host = Path(settings.log), os.uname().nodename
    check_ours(log)
    # Here a job that was requeued on another node waits until its last life is surely over.
    if locks.is_written(log, sure=True) and settings.alone:
        start = read_start(log)
        is_distributed = start is not None and start.fields.get("world_size", 1) > 1
        if not (is_distributed and locks.writer_lock(log).holder().get("host") != host):
            raise in_use(log)
    name = locks.name_lock(log)
    is_taken = not name.acquire(restarting=settings.append)
    if is_taken and settings.alone and name.holder().get("host", host) == host:
        raise in_use(log)
    return name


def _why_uncaptured(settings: Settings, is_empty: bool, are_notes_lost: bool) -> str | None:
    """Return why no step was captured, if that is known.

    Args:
        is_empty: The command has ended well, and without a row in any log.
    """
    with suppress(OSError):
        return (settings.folder / _FAILED).read_text(errors="replace")
    if are_notes_lost or (settings.folder / _LOADED).exists():
        return _NO_STEPS if is_empty else None
    return (
        "no Python loaded explog. Either the command started none on this machine and outside a "
        f"container, or it gave Python -I, -E or -S, or it replaced PYTHONPATH ({_KEEP_THE_PATH})"
    )


def _explain_lone_rank(log: Path) -> str | None:
    """Return why a log has had no sink and no summary, unless rank 0 surely sees to them."""
    start = read_start(log)
    if start is None or "launch" in start.fields.get("group", {}) or 0 in run_files(log):
        return None
    return (
        f"{log.name} is rank {start.fields['rank']} of {start.fields['world_size']} by the "
        f"launcher's variables, so sinks and the summary are left to rank 0, whose "
        f"{rank_path(log, 0).name} is not here. If the tasks are separate trainings, give them one "
        f"--log-dir and a --name each. See this one with: explog summarize {os.path.relpath(log)}"
    )


def _note_uncaptured_python(settings: Settings, pid: int) -> None:
    """Look, among a process and its descendants, for a Python that cannot have loaded capture."""
    import psutil  # Not before the command has started.

    with suppress(psutil.Error, OSError):
        top = psutil.Process(pid)
        for process in [top, *top.children(recursive=True)]:
            with suppress(psutil.Error):
                if reason := _obstacle(process.cmdline(), process.environ()):
                    (settings.folder / _FAILED).write_text(reason, errors="replace")


def _obstacle(command: list[str], environment: dict[str, str]) -> str | None:
    is_python = command and re.fullmatch(r"[Pp]ython[\d.]*", os.path.basename(command[0]))
    # Tools such as uv ask a Python about itself with `-I -c`. That trains nothing.
    if not is_python or not environment or "-c" in command[:5]:
        return None
    for word in command[1:]:
        if flag := re.match(r"-[bBdiOPqsuv]*([IES])", word):
            return (
                f"{command[0]} ran with -{flag[1]}, which keeps explog out; leave that option off"
            )
        if not re.fullmatch(r"-[bBdiOPqsuv]+", word):
            break
    if VARIABLE not in environment:
        return f"{command[0]} ran in a cleared environment; pass on {VARIABLE} and PYTHONPATH"
    if BOOT_FOLDER not in environment.get("PYTHONPATH", ""):
        return f"{command[0]} ran with PYTHONPATH replaced; {_KEEP_THE_PATH}"
    return None
