"""Each script runs with and without the watcher, and must write the same bytes both times."""

import json
import os
import pty
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from explog.cli.supervisor.launch import check_pattern
from explog.logging_core.errors import UsageError
from explog.logging_core.hooks.console import MAX_COLUMNS
from support import TIMEOUT, write

PRELUDE = """
import atexit, json, logging, os, pathlib, sys
from explog.logging_core.patching import Patches
from explog.logging_core.hooks import console, table
from explog.logging_core.guard import muted
step, seen = 0, []
def report(values):
    seen.append([step, {key.removeprefix("printed/"): value for key, value in values.items()}])
watcher = console.Console(lambda values: report(values), sys.argv[2:])
if sys.argv[1] == "on":
    watcher.watch(patches := Patches(), {}, keeps_output=False)
    patches.apply(table.of_console(watcher))
    atexit.register(lambda: pathlib.Path("seen.json").write_text(json.dumps(seen)))
"""


def run(source, *arguments, **options):
    script = write("script.py", PRELUDE + textwrap.dedent(source))
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
    return subprocess.run(
        [sys.executable, script, *arguments], timeout=TIMEOUT, check=True, **options
    )


def seen():
    return [tuple(item) for item in json.loads(Path("seen.json").read_text())]


def watch(source, *patterns):
    """Return the step and values of each report."""
    plain, watched = run(source, "off"), run(source, "on", *patterns)
    assert (watched.stdout, watched.stderr) == (plain.stdout, plain.stderr)
    return seen()


def test_values_are_reported_as_their_line_is_written():
    assert watch(r"""
        step = 1; print("loss", 0.5, "acc", 0.25)
        step = 2; print("\x1b[1;32mval loss\x1b[0m: \x1b[36m2.5\x1b[0m", file=sys.stderr)
        step = 3; sys.stdout.writelines("loss 0.125\r\n")
        step = 4; print("loss 4.0\nnothing\nppl 9.0")
        step = 5; print("loss 4.0")
    """) == [
        (1, {"loss": 0.5, "acc": 0.25}),
        (2, {"val_loss": 2.5}),
        (3, {"loss": 0.125}),
        (4, {"loss": 4}),
        (4, {"ppl": 9}),
        (5, {"loss": 4}),
    ]


def test_the_streams_stay_what_they_were():
    assert not watch(r"""
        print(sys.stdout is sys.__stdout__, type(sys.stdout), sys.stdout.fileno())
        print(sys.stdout.write("héllo\n"), sys.stdout.isatty(), sys.stdout.line_buffering)
        os.write(1, b"overtakes what is buffered\n")
        sys.stdout.flush()
        sys.stdout.buffer.write(b"\xff\n")
        try:
            sys.stdout.write(b"loss 1.0\n")
        except TypeError as error:
            print(error)
    """)


@pytest.mark.parametrize(
    "draw", [r'print("\r" + text, end="")', r'print(text, end="\r")', r'print("\r", text, end="")']
)
def test_a_redrawn_line_reports_what_changed_at_once(draw):
    assert watch(f"""
        for step in (1, 2):
            text = f"loss={{step}}.5 val_loss=9.0"
            {draw}
        step = 3
        print()
    """) == [(1, {"loss": 1.5, "val_loss": 9}), (2, {"loss": 2.5})]


def test_a_bars_title_does_not_outlast_a_line_with_its_own_split():
    assert watch(r"""
        print("  - (Validation) :  80%|#### | 4/5 [00:01<00:00, 4.00it/s]")
        print("  - (Testing) accuracy: 0.625")
        print("  - RMSE: 0.375")
    """) == [(0, {"test_accuracy": 0.625}), (0, {"rmse": 0.375})]


def test_tqdm_at_a_terminal():
    leader, follower = pty.openpty()
    source = """
        import tqdm
        assert sys.stdout.isatty()
        bar = tqdm.tqdm([1, 2], ncols=80, nrows=24, mininterval=0, colour="green")
        for step in bar:
            bar.set_postfix(loss=step / 4)
            bar.write("accuracy 1.0")
        step = 3
    """
    run(source, "on", stdout=follower, stderr=follower)
    os.close(leader)
    os.close(follower)
    assert seen() == [
        (1, {"loss": 0.25}),
        (1, {"accuracy": 1}),
        (2, {"loss": 0.5}),
        (2, {"accuracy": 1}),
    ]


@pytest.mark.parametrize(
    "handlers",
    [
        "logging.FileHandler('out.txt')",
        "logging.StreamHandler()",
        "logging.StreamHandler(sys.stdout), logging.FileHandler('out.txt')",
        "logging.handlers.MemoryHandler(2, target=logging.StreamHandler())",
        "logging.handlers.QueueHandler(records)",
    ],
)
def test_a_record_is_read_once_wherever_it_goes(handlers):
    assert watch(f"""
        import logging.handlers, queue
        listener = logging.handlers.QueueListener(records := queue.Queue(), logging.StreamHandler())
        logging.basicConfig(handlers=[{handlers}], level="INFO", format="%(lineno)d %(message)s")
        step = 1; logging.info("loss %.2f", 0.5)
        step = 2; logging.debug("loss 7.0"); logging.getLogger("experiment_logger").info("loss 8.0")
        step = 3; logging.getLogger("mine").info("Epoch 1\\n\\tVal loss: 2.0")
        step = 4; listener.start(); listener.stop(); logging.shutdown()
    """) == [(1, {"loss": 0.5}), (3, {"val_loss": 2})]


def test_a_record_is_neither_formatted_again_nor_kept():
    assert watch("""
        class Loss:
            def __str__(self):
                print("formatted")
                return "0.5"
            def __del__(self):
                print("freed")
        logging.warning("loss %s", Loss())
        print("after")
    """) == [(0, {"loss": 0.5})]


def test_a_handler_that_looks_for_the_caller_still_finds_it():
    assert watch("""
        class Handler(logging.Handler):
            def emit(self, record):
                frame = sys._getframe(1)
                while frame.f_code.co_filename == logging.__file__:
                    frame = frame.f_back
                print(frame.f_code.co_name, frame.f_lineno)
        logging.basicConfig(handlers=[Handler()])
        logging.warning("loss %s", 0.5)
        logging.warning("loss %d", "no number")
    """) == [(0, {"loss": 0.5})]


def test_threads_do_not_mix_their_lines():
    assert watch("""
        import threading
        print("val", end=" ")
        thread = threading.Thread(target=print, args=["loss 1.0"])
        thread.start(); thread.join()
        print("acc 0.5")
    """) == [(0, {"loss": 1}), (0, {"val_acc": 0.5})]


def test_a_reopened_stdout_is_watched_once():
    assert watch("""
        sys.stdout = open(1, "w", buffering=1, closefd=False)
        watcher.follow(); watcher.follow()
        print("loss 1.0")
    """) == [(0, {"loss": 1})]


def test_a_stdout_that_is_wrapped_anew_is_read_from_its_first_line():
    assert watch("""
        import io
        sys.stdout = io.TextIOWrapper(sys.stdout.detach(), encoding="utf-8")
        print("loss 1.0")
    """) == [(0, {"loss": 1})]


def test_a_file_in_stdouts_place_is_read_and_still_closes_when_it_is_dropped():
    assert watch("""
        import gc, io
        gc.disable()
        for step, stream in enumerate([open(os.devnull, "w"), io.StringIO(), open("out", "w")]):
            sys.stdout = stream
            watcher.follow()
            print("loss 1.0")
        stream = sys.stdout = sys.__stdout__
        assert open("out").read() == "loss 1.0\\n"
    """) == [(2, {"loss": 1})]


@pytest.mark.parametrize("files", ["sys.stdout, open('out', 'w')", "open('out', 'w')"])
def test_a_tee_is_read_once(files):
    assert watch(f"""
        class Tee:
            files = [{files}]
            def write(self, message):
                for file in self.files:
                    file.write(message)
            def flush(self):
                pass
        sys.stdout = Tee()
        watcher.follow()
        print("loss 1.0")
        sys.stdout.write(message="done")
    """) == [(0, {"loss": 1})]


def test_explogs_own_output_and_tracebacks_are_not_read():
    assert not watch("""
        import traceback
        with muted:
            print("loss 1.0")
            logging.warning("loss 1.0")
        try:
            loss = 1.0; raise ValueError("loss is nan")
        except ValueError:
            traceback.print_exc()
    """)


def test_a_users_pattern_adds_and_overrides():
    assert watch(
        'print("elo 1,250 of 3; loss 1.0 (0.5)"); print("elo unknown"); print("won 7.5%")',
        r"elo (?P<Elo>\S+)|won (?P<won>\S+)",
        r"\((?P<loss>.*)\)",
    ) == [(0, {"Elo": 1250, "loss": 0.5}), (0, {"won": 7.5})]


@pytest.mark.parametrize(
    ("pattern", "complaint"), [("(?P<a>", "not a regular expression"), (r"(\d+)", "named group")]
)
def test_a_bad_pattern_is_explained(pattern, complaint):
    with pytest.raises(UsageError, match=complaint):
        check_pattern(pattern)


def test_an_overlong_line_is_skipped_whole_and_the_next_is_read():
    source = r"""
        print("loss 1.0 " * 1_000_000 + "\nacc 0.5")
        for _ in range(20_000):
            print("loss 1.0", end=" ")
        print("\nloss 2.0")
    """
    assert run(source, "on").stderr.decode().splitlines() == [
        "explog: of one write, only the last 262,144 characters are read for metrics",
        "explog: a line of over 65,536 characters is not read for metrics",
    ]
    assert seen() == [(0, {"acc": 0.5}), (0, {"loss": 2})]


def test_a_score_for_each_of_1000_classes_is_read_and_long_prose_is_not():
    ((_, values),) = watch("""
        print({"eval_accuracy": 0.8} | {f"eval_f1_class{n}": 0.5123 for n in range(1000)})
        print("So it goes. " * 200 + "Then the loss: 3.25 was hers. " + "So it goes. " * 200)
        print("So it goes. " * 10_000)
    """)
    assert (len(values), values["eval_accuracy"], values["eval_f1_class999"]) == (1001, 0.8, 0.5123)


def test_ever_new_names_are_cut_off_with_one_warning():
    source = """
        for step in range(2000):
            print(f"loss 1.0 loss_{step} 2.0")
        print("class 7: acc 0.25\\nval_acc: 0.75")
    """
    result = run(source, "on")
    assert len({name for _, values in seen() for name in values}) == MAX_COLUMNS + 1
    assert seen()[-2:] == [(1999, {"loss": 1}), (1999, {"val_acc": 0.75})]
    assert result.stderr.count(b"explog:") == 1


def test_a_fault_turns_the_watcher_off_with_one_warning():
    result = run('report = None; print("loss 1.0"); print("loss 2.0")', "on")
    assert result.stdout == b"loss 1.0\nloss 2.0\n"
    assert result.stderr.startswith(b"explog: printed metrics are no longer captured")
    assert result.stderr.count(b"\n") == 1
