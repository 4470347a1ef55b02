"""Looks after the logs of one `explog run`, from before its command starts until they are ended."""

import itertools
import math
import os
import shutil
import threading
import time
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from explog.cli.supervisor.uncaptured import (
    NO_STEPS,
    explain,
    explain_lone_rank,
    note_uncaptured_python,
)
from explog.logging_core.delivery import deliver
from explog.logging_core.exiting import Signalled
from explog.logging_core.guard import Guard, say
from explog.logging_core.log import locks
from explog.logging_core.log.entries import read_start
from explog.logging_core.log.format import printable
from explog.logging_core.log.opening import check_ours, give_way, in_use, take_over
from explog.logging_core.log.paths import LogTracker, located, path_of
from explog.logging_core.runs import endings
from explog.logging_core.runs.helpers import adopt_values, adopted_args
from explog.logging_core.runs.launchers import announce_task
from explog.logging_core.runs.log_registry import Claim, move_ranks_aside, open_own_log, read_claims
from explog.logging_core.runs.settings import Settings
from explog.logging_core.sampling.stalls import watch_for_held_gil
from explog.logging_core.threads import start_hidden_thread

if TYPE_CHECKING:
    from explog.logging_core.delivery.processes import Delivery
    from explog.logging_core.delivery.spec import SinkSpec

_POLL_INTERVAL = 0.2


def reserve(settings: Settings) -> locks.Lock:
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


class Logs:
    """Learns of each log that a child opens, starts its sinks, and says how its run ended."""

    def __init__(self, settings: Settings, specs: "list[SinkSpec]", name: locks.Lock) -> None:
        """`name` is what `reserve` has returned."""
        self._name = name
        self._settings = settings
        self._specs = specs
        self._log = Path(settings.log)
        self._claims: dict[str, Claim] = {}
        self._trackers: dict[str, LogTracker] = {}
        self._released: dict[Claim, float] = {}
        self._ended: set[str] = set()
        self._deliveries: dict[str, Delivery] = {}
        self._started = time.monotonic()
        self._done = threading.Event()
        self._watching = threading.Lock()
        self._pid: int | None = None
        self._signalled: Signalled | None = None
        self._has_rows = self._has_captured = False
        if settings.alone and not settings.append:
            move_ranks_aside(self._log, first_rank=0)
        if self._log != (usual := locks.usual_path(self._log)):
            give_way(usual)
        self._lock = locks.supervisor_lock(self._log, settings.supervisor)
        self._lock.acquire(log=usual.name)
        announce_task(settings)

    def watch(self, pid: int | None = None) -> None:
        """Look out for logs from now on. `pid` is the command's, if there is one."""
        self._pid = pid
        start_hidden_thread(self._watch)
        if pid:
            watch_for_held_gil(self._settings)

    def end(self, status: int, signalled: Signalled | None = None, **why: Any) -> list[Path]:
        """End the logs with the command's status and `why` it stopped. Return those to show."""
        noted = self._settings.read_note(endings.SIGNAL_NOTE, None)
        self._signalled = Signalled(*noted) if noted else signalled
        self._done.set()
        self._name.note(restarting=False)
        with self._watching:
            self._read_claims()
        if not self._claims and (claim := self._lost_claim()):
            self._add(claim, self._log)
        if not self._claims and self._settings.alone and not locks.is_written(self._log):
            with Guard("no log could be written"):
                open_own_log(self._settings, adopted_args(self._settings))[0].close(finished=False)
            self._read_claims()
        claims = list(self._claims.values())
        moments = [self._released.get(claim, math.inf) for claim in claims]
        is_sweep = sum(claim.rank == 0 for claim in claims) > 1
        for claim, moment in zip(claims, moments, strict=True):
            order = sum(other < moment for other in moments)
            ranked = {"order": order} if claim.world_size > 1 else {}
            self._end(claim, endings.ending_of_status(status), is_sweep, **why, **ranked)
        paths = [self._trackers[claim.log].path for claim in claims if claim.rank == 0]
        first = self._trackers[claims[0].log].path if claims else None
        if first and not paths and (reason := explain_lone_rank(first)):
            say(printable(reason))
        # A process that outlives the command may yet write rows.
        is_empty = status == 0 and not self._has_rows and self._ended >= self._claims.keys()
        if self._pid and not self._has_captured and (reason := explain(self._settings, is_empty)):
            say(f"no training was captured: {printable(reason)}")
            paths = paths if self._has_rows or reason == NO_STEPS else []
        self.close()
        return paths

    def close(self) -> None:
        folder = self._settings_now().folder
        self._lock.release()
        shutil.rmtree(folder, ignore_errors=True)

    def finish_sinks(self) -> None:
        for delivery in self._deliveries.values():
            delivery.finish()

    def _lost_claim(self) -> Claim | None:
        """Stand in for a claim that the script deleted, with its folder, before it was read."""
        start = read_start(located(self._log))
        if start is None or start.fields.get("supervisor") != self._settings.supervisor:
            return None
        return Claim(str(self._log), 0, start.fields.get("world_size", 1), pid=0, parent=0)

    def _settings_now(self) -> Settings:
        """Return the settings, with the log in its folder's new place if that was renamed."""
        if self._lock.fd is None or os.path.exists(self._lock.path):
            return self._settings
        lock = path_of(self._lock.fd) or self._lock.path
        folder = lock.parents[len(self._lock.path.relative_to(self._log.parent).parts) - 1]
        return replace(self._settings, log=str(folder / self._log.name))

    def _watch(self) -> None:
        with self._watching, Guard("sinks start only when the script has ended"):
            for polls in itertools.count(1):
                if self._done.wait(_POLL_INTERVAL):
                    return
                self._read_claims()
                # Listing processes is slow on a busy machine, so it is done ever more rarely.
                if self._pid and not self._claims and math.isqrt(polls) ** 2 == polls:
                    note_uncaptured_python(self._settings, self._pid)

    def _read_claims(self) -> None:
        settings = self._settings_now()
        for claim in read_claims(settings):
            if self._claims.get(claim.log) != claim:
                self._add(claim, Path(settings.log).with_name(Path(claim.log).name))
        for log in self._trackers.keys() - self._ended:
            self._trackers[log].locate()

    def _add(self, claim: Claim, path: Path) -> None:
        tracker = self._trackers[claim.log] = LogTracker(path)
        self._name.note(restarting=False)
        if claim.rank == 0 and claim.log not in self._claims:
            self._end_past_trials()
            if delivery := deliver(tracker.locate(), self._specs):
                self._deliveries[claim.log] = delivery
        self._claims[claim.log] = claim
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

    def _end(self, claim: Claim, command: endings.Ending, is_trial: bool, **more: Any) -> None:
        if claim.log in self._ended:
            return
        tracker = self._trackers[claim.log]
        path = tracker.locate()
        # A process that outlives the command ends its own log. After a restart, a rank may also
        # have moved to another node.
        ours = self._settings.supervisor
        has_moved = locks.writer_lock(path).holder().get("supervisor", ours) != ours
        if has_moved or self._has_writer(claim):
            return
        self._ended.add(claim.log)
        with Guard(f"could not add to {path} how the run ended"):
            tracker.restore()
            tracker.close()
            writer, progress = take_over(tracker.path)
            # A script whose folder was deleted finds no supervisor, and writes an `end` itself.
            own = progress.info.exit or progress.info.end or {}
            if not progress.has_rows and len(self._claims) == 1:
                progress.has_rows = adopt_values(self._settings, writer)
            self._has_rows |= progress.has_rows
            self._has_captured |= progress.has_timed_rows or "error" in own
            facts = progress.info.facts
            waited = max(facts["start_time"] - self._settings.start_time, 0.0)
            elapsed = facts.get("elapsed", 0.0) + time.monotonic() - self._started - waited
            is_direct = claim.pid in (self._pid, os.getpid(), 0) or "pool_worker" in facts
            ending = endings.final_ending(command, own, is_trial, is_direct)
            if self._signalled:
                at = elapsed - (time.perf_counter_ns() - self._signalled.moment) / 1e9
                if at <= own.get("elapsed", elapsed):
                    ending = endings.after_signal(ending, tracker.path, self._signalled.name, at)
            writer.event("end", **{"elapsed": max(elapsed, progress.elapsed)} | ending | more)
            writer.close()
