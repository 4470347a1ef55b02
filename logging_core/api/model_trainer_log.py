"""The successor of Caffe2's `experiment_util.ModelTrainerLog`."""

import atexit
import math
import os
import sys
import threading
import time
import weakref
from collections.abc import Iterable, Mapping
from logging import INFO, getLogger
from pathlib import Path
from time import perf_counter_ns
from typing import Any

from explog.logging_core.active.run import ActiveRun
from explog.logging_core.delivery import deliver, parse_specs
from explog.logging_core.delivery.contained import check_sink
from explog.logging_core.errors import UsageError
from explog.logging_core.exiting import at_child_exit, uncaught_error, unwatch, watch
from explog.logging_core.guard import muted, say
from explog.logging_core.log.entries import read_start
from explog.logging_core.log.format import encode_header, encode_text, ordered_columns
from explog.logging_core.log.paths import home
from explog.logging_core.log.values import plain_args, plain_number
from explog.logging_core.log.writer import EMPTY
from explog.logging_core.masking import scrub
from explog.logging_core.runs import active
from explog.logging_core.runs.endings import ending_of
from explog.logging_core.timing import spans
from explog.logging_core.timing.phases import NANOSECONDS, in_seconds

_echo = getLogger("experiment_logger")
_instances: "weakref.WeakValueDictionary[str, ModelTrainerLog]" = weakref.WeakValueDictionary()


class ModelTrainerLog:
    """Logs throughput and values to a CSV file, and passes each row on to sinks.

    Args:
        expname: The run's name. The log is `<expname>_<YYYYmmdd_HHMMSS>.log`, with a random
            ending if it is not in the current folder.
        runtime_args: A dict, a `Namespace` or a dataclass. Secrets in it are masked.
        external_loggers: Sink objects, which are called in line, and SPEC strings such as
            `"tensorboard:log_dir=runs"`, which run in processes of their own.
        filename: Another path for the log. An earlier log there is moved aside.
        append: Continue the log at `filename`, if there is one.

    Under `explog run`, the first instance joins that run and takes its file and id.
    """

    def __init__(
        self,
        expname: str,
        runtime_args: Any,
        external_loggers: Iterable[Any] | None = None,
        *,
        filename: str | os.PathLike[str] | None = None,
        append: bool = False,
    ) -> None:
        if append and filename is None and active.training is None:
            raise UsageError("append=True needs filename=, the log to continue")
        if isinstance(external_loggers, str) or hasattr(external_loggers, "set_runtime_args"):
            external_loggers = [external_loggers]
        self.external_loggers = list(external_loggers or ())
        for sink in self.external_loggers:
            if not isinstance(sink, str):
                check_sink(sink)
        specs = parse_specs([sink for sink in self.external_loggers if isinstance(sink, str)])
        args = plain_args(runtime_args)

        path = None if filename is None else Path(filename)
        if (training := active.training) and (run := training.join(args)):
            if (path or append) and not training.settings.append:
                say("ModelTrainerLog joins this run, so its file is set by --name and --append")
        else:
            placed = str(expname) if os.sep in str(expname) else os.path.join(home(), str(expname))
            active.logs.append(run := ActiveRun.alone(placed, args, path, append))
        self._attach(run, specs, token=os.urandom(8).hex())
        watch()
        atexit.register(self._close_at_exit)
        at_child_exit(self._close_at_exit)

    def _attach(self, run: ActiveRun, specs: list[Any], token: str) -> None:
        self._run = run
        self._writer = self._run.writer
        self.experiment_id: str = self._run.info.facts["experiment_id"]
        self.filename = str(self._writer.path)
        self.last_input_count: int | float | None = None if run.opened_at.has_rows else 0
        self._logged = self._closed = False
        self._echoed_columns: tuple[str, ...] = ()
        self._pid = os.getpid()
        self._earlier_error = id(sys.exc_info()[1])  # A retry may train within an `except`.
        self._adopted: list[Any] = []
        self._adopt_sinks()
        self._delivery = deliver(lambda: self._writer.path, specs)
        self.start_time = self._started_unix = time.time()
        self._last = self._started = perf_counter_ns()
        run.take_times(self._last)
        self._token, _instances[token] = token, self

    def __reduce__(self) -> tuple[Any, ...]:
        """A model that holds a log can be copied and pickled. The copy writes to the same file."""
        started = self._started_unix - (self._started - self._run.origin) / NANOSECONDS
        return _same_log, (self._token, self.filename, self.experiment_id, started)

    @property
    def headers(self) -> list[str] | None:
        """The columns so far, or None before the first row."""
        return list(ordered_columns(self._writer.all_columns.names)) if self._logged else None

    @property
    def last_time(self) -> float:
        """The Unix time at which the next row begins. Set it to leave a pause out of that row."""
        return self._started_unix + (self._last - self._started) / NANOSECONDS

    @last_time.setter
    def last_time(self, unix_time: float) -> None:
        now = perf_counter_ns()
        self._run.take_times(now)
        self._last = now - round((time.time() - unix_time) * NANOSECONDS)

    def log(
        self, input_count: int, batch_count: int, additional_values: Mapping[str, Any] | None = None
    ) -> None:
        """Write a row. Both counts are cumulative. The row is in the file when the call returns."""
        run = self._run
        total: Any = input_count
        if type(total) is not int or type(batch_count) is not int:
            total = self._count("input_count", input_count)
            step = self._count("batch_count", batch_count)
            batch_count = run.step if step is None else int(step)
        if self.external_loggers != self._adopted:
            self._adopt_sinks()
        values = {} if additional_values is None else additional_values
        with self._writer.lock:
            now = perf_counter_ns()
            spent, self._last = now - self._last, now
            previous, self.last_input_count = self.last_input_count, total
            run.step = batch_count
            run.has_steps = self._logged = True

            seconds = spent / NANOSECONDS
            inputs: Any = EMPTY
            rate: Any = EMPTY
            if total is None:
                total = EMPTY
            elif previous is not None and total >= previous:
                inputs = (
                    total - previous if type(previous) is int else plain_number(total - previous)
                )
                if spent > 0:
                    rate = inputs / seconds
            counts = (
                seconds,
                (now - run.origin) / NANOSECONDS,
                inputs,
                total,
                batch_count,
                rate,
            )
            phases = in_seconds(run.take_times(now), spent) if run.has_phases else None
            if run.waiting:
                values = {**run.take_waiting(), **values}
            line = (run if run.sinks else self._writer).write(counts, values, phases)
        if _echo.isEnabledFor(INFO):
            self._echo_row(line)

    def logstr(self, str: str) -> None:
        """Write free text to the log as a comment."""
        text = scrub(f"{str}")
        self._writer.comment(encode_text(text))
        with muted:
            _echo.info("%s", text)

    def close(self) -> None:
        """End the log and its sinks. It is called at exit if the program has not."""
        if not threading.main_thread().is_alive():  # It is an exit handler of the script's.
            self._close_at_exit()
        error = sys.exc_info()[1]  # In a `finally` or an `except`, this has ended the training.
        self._close(None if id(error) == self._earlier_error else error)

    def __enter__(self) -> "ModelTrainerLog":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._close(error)

    def _close_at_exit(self) -> None:
        self._close(uncaught_error())

    def _adopt_sinks(self) -> None:
        """Set up the new objects in `external_loggers`, which Caffe2's users may add to."""
        with self._writer.lock:
            before, self._adopted = self._adopted, list(self.external_loggers)
            # A sink gets one run, not one for each rank.
            for sink in () if self._run.info.facts["rank"] else self._adopted:
                if not isinstance(sink, str) and not any(sink is old for old in before):
                    self._run.add_sink(sink)

    def _close(self, error: BaseException | None) -> None:
        if self._closed or self._pid != os.getpid():
            return
        self._closed = True
        atexit.unregister(self._close_at_exit)
        if isinstance(error, StopIteration | GeneratorExit):  # These are how loops end.
            error = None
        ending = self._run.with_signals(ending_of(error), since=self._started)
        if ending["status"] != "finished":
            self._run.failure = ending
        unwatch()
        spans.finish()
        if self._run.training is None:
            active.logs[:] = [run for run in active.logs if run is not self._run]
            self._run.end(ending)
        else:  # The run that it has joined goes on until the script ends.
            self._run.flush()
        self._run.close_sinks(ending)
        if self._delivery is not None:
            self._delivery.finish(ending)

    def _count(self, name: str, count: object) -> int | float | None:
        number = plain_number(count)
        if number is not None and math.isfinite(number):
            return number
        if count is not None:
            self._writer.refuse(name, f"it must be a finite number, not {count!r}")
        return None

    def _echo_row(self, line: bytes) -> None:
        with muted:
            if self._echoed_columns != self._writer.columns:
                self._echoed_columns = self._writer.columns
                _echo.info("%s", encode_header(self._echoed_columns)[:-1].decode())
            _echo.info("%s", line[:-1].decode())


def _same_log(token: str, filename: str, experiment_id: str, started: float) -> ModelTrainerLog:
    """Return the log that was pickled, or in another process a secondary writer of its file.

    Checkpoints name this function, so it must keep its name and its arguments.
    """
    if (log := _instances.get(token)) is None:
        log = ModelTrainerLog.__new__(ModelTrainerLog)
        log.external_loggers = []
        start = read_start(path := Path(filename))
        if start is None or start.fields.get("experiment_id") != experiment_id:
            path = path.with_name(f"{experiment_id}.log")  # A later run has moved it aside.
        log._attach(ActiveRun.beside(path, experiment_id, started), [], token)
        log._closed = True  # It is for the original to end the log.
    return log
