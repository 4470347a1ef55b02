import itertools
import multiprocessing
import os
import threading
from pathlib import Path

import pytest

import explog
from explog.logging_core.log.format import ELAPSED, INPUTS, STEP
from explog.logging_core.log.locks import is_live
from support import damage, events, python, rows, write
from support.disk import Disk, interrupted
from support.trainer_logs import LOG, column, frame, new_log, values, without_git  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
fork = multiprocessing.get_context("fork")


def run_all(workers):
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join(60)
        assert not worker.is_alive()


class Steps(list):
    def set_runtime_args(self, runtime_args):
        pass

    def log(self, log_dict):
        os.sched_yield()
        self.append(log_dict[ELAPSED])


def test_four_threads_lose_and_double_nothing():
    sink = Steps()
    log = new_log(sinks=[sink])

    def work(name):
        for i in range(500):
            row = {name: i, f"{name}{i // 100}": 1}
            log.log(i, i, row) if name in "ab" else explog.log(row)

    run_all([threading.Thread(target=work, args=name, daemon=True) for name in "abcd"])
    log.close()
    assert all(list(frame()[name].dropna()) == list(range(500)) for name in "abcd")
    assert sink == column(ELAPSED) == sorted(sink)


def test_forked_children_log_beside_their_parent():
    log = new_log()

    def work(name):
        for i in range(100):
            log.log(i, i, {name: i, f"{name}{i // 30}": 1})
        if name != "a":
            log.close()

    run_all(
        [
            threading.Thread(target=work, args="a"),
            *(fork.Process(target=work, args=n) for n in "bc"),
        ]
    )
    assert is_live(LOG)
    log.close()
    assert all(list(frame()[name].dropna()) == list(range(100)) for name in "abc")
    assert len(events(LOG, "end")) == 1


def test_a_child_that_logs_during_the_final_rewrite_loses_nothing():
    log, started = new_log(), fork.Event()
    for i in range(5000):
        log.log(i, i, {f"k{i // 1000}": i})

    def work():
        for i in range(300):
            log.log(i, i, {"child": i})
            started.set()

    child = fork.Process(target=work)
    child.start()
    started.wait(60)
    log.close()
    child.join(60)
    assert column("child") == list(range(300))
    assert len(rows(LOG)) == 5300


def test_a_forked_child_does_not_repeat_what_its_parent_holds():
    with new_log() as log:
        with Disk(lambda _, name: name == "write"):
            log.log(1, 1, {"i": 1})
        explog.logging_core.runs.active.add_duration("load", 0.5)
        run_all([fork.Process(target=log.log, args=(2, 2, {"i": 2}))])
    assert sorted(column("i")) == [1, 2]
    assert column("timer/load") == [0.5]


@pytest.mark.parametrize(("work", "status"), [(int, "finished"), (lambda: 1 / 0, "failed")])
def test_a_log_opened_in_a_forked_process_is_closed_with_it(work, status):
    run_all([fork.Process(target=lambda: (new_log().log(1, 1), work()))])
    assert events(LOG, "end")[0]["status"] == status


def held_then_written(log):
    with Disk(lambda _, name: name == "write"):
        log.log(1, 1, {"i": 1})
    return lambda: log.log(2, 2, {"i": 2})


CALLS = {
    "known_keys": lambda log: log.log(1, 1, {"i": 1}) or (lambda: log.log(2, 2, {"i": 2})),
    "new_key": lambda log: log.log(1, 1, {"i": 1}) or (lambda: log.log(2, 2, {"i": 2, "a": 0})),
    "held_rows": held_then_written,
}


def at_each_point(prepare, handle):
    """Yield a log in which `handle(log)` has interrupted the prepared call, for every point."""
    for point in itertools.count():
        log = new_log(path := Path(f"{point}.log"))
        call = prepare(log)
        try:
            with interrupted(point, lambda log=log: handle(log)) as fired:
                call()
        except KeyboardInterrupt:
            pass
        else:
            assert not fired or handle is not press_ctrl_c, fired
        if not fired:
            log.close()
            assert point > 5
            return
        yield log, path


def press_ctrl_c(log):
    raise KeyboardInterrupt


@pytest.mark.parametrize("call", CALLS)
def test_ctrl_c_anywhere_in_a_call_leaves_the_log_usable(call):
    for log, path in at_each_point(CALLS[call], press_ctrl_c):
        log.log(3, 3, {"i": 3})
        log.log(4, 4, {"i": 4})
        log.close()
        assert list(frame(path)["i"]) in ([1, 3, 4], [1, 2, 3, 4])
        assert not damage(path)


@pytest.mark.parametrize("call", CALLS)
def test_a_signal_handler_may_log_anywhere_in_a_call(call):
    for log, path in at_each_point(CALLS[call], lambda log: log.log(9, 9, {"i": 9, "h": 1})):
        assert sorted(column("i", path)) == [1, 2, 9]
        log.close()
        assert sorted(frame(path)["i"]) == [1, 2, 9]


@pytest.mark.parametrize("call", CALLS)
def test_a_signal_handler_may_close_the_log_anywhere_in_a_call(call):
    for _, path in at_each_point(CALLS[call], lambda log: log.close()):
        assert column("i", path) == [1, 2]
        assert len(events(path, "end")) == 1
        assert not is_live(path)


def test_a_signal_handler_may_log_anywhere_in_the_final_rewrite():
    def prepare(log):
        log.log(1, 1, {"i": 1})
        log.log(2, 2, {"i": 2, "a": 0})
        return log.close

    for _, path in at_each_point(prepare, lambda log: log.log(9, 9, {"i": 9})):
        assert column("i", path) == [1, 2, 9]


def test_ctrl_c_while_a_tensor_is_read_is_not_swallowed():
    class Pending:
        errors = iter([KeyboardInterrupt()])

        def item(self):
            for error in self.errors:
                raise error
            return 2

    with new_log() as log:
        log.log(1, 1, {"i": 1})
        with pytest.raises(KeyboardInterrupt):
            log.log(2, 2, {"i": Pending()})


def test_a_storm_of_real_signals_loses_nothing():
    script = """
        import itertools, signal, explog
        log, ticks = explog.ModelTrainerLog("e", {}, filename="e.log"), itertools.count()
        def handler(*_):
            explog.log(tick=next(ticks))
            signal.setitimer(signal.ITIMER_REAL, 0.0002)
        signal.signal(signal.SIGALRM, handler), handler()
        for i in range(1, 5001):
            log.log(i, i, {"i": i})
        signal.signal(signal.SIGALRM, signal.SIG_IGN)
        print(next(ticks))
    """
    ticks = int(python(write("t.py", script)).stdout)
    table = frame()
    assert list(table["tick"].dropna()) == list(range(ticks))
    assert list(table.dropna(subset=INPUTS)[STEP]) == list(range(1, 5001))
