import enum
import itertools
import math
from collections import OrderedDict
from decimal import Decimal
from pathlib import Path
from types import MappingProxyType

import numpy as np
import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from explog.logging_core.log import format as fmt
from explog.logging_core.log.opening import open_log
from explog.logging_core.log.writer import EMPTY
from support import damage, events, rows
from support.trainer_logs import LOG, column, frame, new_log, values, without_git  # noqa: F401

seeded = settings(
    derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
fresh = (Path(f"{number}.log") for number in itertools.count())

awkward = st.text(",\"'#\n\r\t =+-@\\{}_01.ena\0\ud800\u2028\x85é", max_size=6)
lookalikes = st.sampled_from(["nan", "1_0", " 1", "-inf", "1e5", '\'\\"a"', "time_spent,", "٣"])
texts = awkward | lookalikes | st.text(max_size=8)
keys = texts.filter(lambda key: not fmt.is_builtin(key))  # Those are kept as `user/KEY`.
numbers = st.floats() | st.integers(-(2**70), 2**70)


def logged(all_rows, check_live=lambda path: None):
    path = next(fresh)
    with new_log(path) as log:
        for step, row in enumerate(all_rows):
            log.log(step, step, row)
        check_live(path)
    return path


def spelled(all_rows):
    """Tell 1 from 1.0 and 0.0 from -0.0, and let NaN equal NaN."""
    return [{key: repr(value) for key, value in row.items()} for row in all_rows]


@seeded
@given(st.lists(st.dictionaries(keys, numbers | texts, max_size=4), max_size=6))
@example([{"": ""}, {" ": " "}, {"a\r": "\r"}])
def test_any_keys_and_values_read_back_exactly(all_rows):
    def check(path):
        assert spelled(values(path)) == spelled(all_rows)
        assert not damage(path)

    check(logged(all_rows, check))


@seeded
@given(st.lists(st.dictionaries(keys, st.floats() | st.integers(-99, 99), max_size=4), max_size=6))
def test_pandas_finds_the_same_numbers_under_the_same_names(all_rows):
    table = frame(logged(all_rows))
    assert len(table) == len(all_rows)
    names = {fmt.unescape(name): name for name in table.columns}
    for index, row in enumerate(all_rows):
        for key, value in row.items():
            if key and key[0] not in "=+-@\t\r'" and "\0" not in key and "\ud800" not in key:
                assert names[key] == key
            if math.isfinite(value):  # Some versions of pandas drop digits after the 16th.
                assert table[names[key]][index] == pytest.approx(value, rel=1e-11, abs=1e-300)


@seeded
@given(st.lists(texts, max_size=4))
def test_free_text_is_never_taken_for_a_row_or_an_event(notes):
    with new_log(path := next(fresh)) as log:
        for step, note in enumerate(notes):
            log.logstr(note)
            log.log(step, step, {f"k{step}": step})
    lines = [line for note in notes for line in note.splitlines() or [""]]
    assert [event["text"] for event in events(path, "text")] == lines
    assert len(frame(path)) == len(notes)


class Level(enum.Enum):
    HIGH = 2
    NAMED = "named"


odd = [None, True, False, [], [1], (1,), {}, {"x": 1}, b"1", 1j, Decimal("0.1"), Path("p"), *Level]
odd += [np.float32(0.1), np.float64("nan"), np.int64(3), np.bool_(True), np.ones(1), np.ones(2)]
odd += [np.str_("7"), np.complex64(1), np.longdouble(1.5), np.timedelta64(1, "s"), object()]


@settings(seeded, max_examples=300)
@given(
    st.dictionaries(st.sampled_from("abc"), numbers | st.sampled_from(odd) | texts),
    st.dictionaries(st.sampled_from(["data", "other", "mine"]), st.floats(0, 9)),
    st.sampled_from([dict, OrderedDict, MappingProxyType]),
)
def test_the_fast_path_writes_what_the_plain_path_does(row, phases, kind):
    writer, _ = open_log(next(fresh), {}, append=False)
    counts = (0.5, 1e-7, EMPTY, 2**40, 3, EMPTY)
    writer.write(counts, {"a": 1, "b": 1}, {"mine": 1.0})
    line = writer.write(counts, kind(row), phases)
    cells = writer.cells(counts, row, phases)
    assert line == fmt.encode_row(map(cells.get, writer.columns))
    assert cells.keys() <= set(writer.columns)
    writer.close(finished=False)


def test_known_keys_with_numbers_take_the_fast_path(monkeypatch):
    writer, _ = open_log(LOG, {}, append=False)
    writer.write((1,) * 6, {"a": 1, "b": 1}, {"data": 1.0})
    monkeypatch.setattr(writer, "cells", None)
    writer.write((1,) * 6, {"b": np.float32(0.5), "a": -1e-30}, {"forward": 2.0})
    writer.close()
    assert values()[1] == {"time_forward": 2.0, "a": -1e-30, "b": 0.5}


@pytest.mark.parametrize("text", ["=1+1", "+1", "-x", "@SUM(A1)", "\t=1"])
def test_a_formula_stays_text_in_a_spreadsheet(text):
    table = frame(logged([{text: text}]))
    assert table[f"'{text}"][0] == f"'{text}"


def test_a_late_key_that_sorts_first_and_one_that_vanishes_keep_their_names():
    all_rows = [{"m": i, "z": -i} for i in range(1000)] + [{"a": 0.5, "m": 1000}]
    table = frame(logged(all_rows))
    assert list(table.columns) == [*fmt.FIXED_COLUMNS, "m", "z", "a"]
    assert list(table["a"].dropna().items()) == [(1000, 0.5)]
    assert (table["m"][1000], table["z"].count()) == (1000, 1000)


def nested(depth):
    return {"n": nested(depth - 1)} if depth else 1


def circular():
    loop = {}
    loop.update(dict.fromkeys("abcdefghij", loop))
    return loop


@pytest.mark.parametrize(
    ("row", "limit"),
    [
        ({"k" * 2001: 1}, "2,000 characters"),
        ({"k": "x" * 100_001}, "100,000 characters"),
        ({"k": nested(17)}, "16 deep"),
        ({"k": circular()}, "16 deep"),
        ({"k": 10**400}, "larger than any float"),
        ({f"k{i}": "x" * 100_000 for i in range(170)}, "16 MB"),
    ],
    ids=["key", "text", "nesting", "circle", "integer", "line"],
)
def test_what_exceeds_a_limit_is_refused_once_and_the_rest_is_kept(row, limit, capsys):
    assert values(logged([row | {"ok": 1}] * 2)) == [{"ok": 1}] * 2
    (message,) = capsys.readouterr().err.splitlines()
    assert limit in message


def test_what_just_meets_the_limits_is_kept():
    row = {"k" * 2000: "x" * 100_000, "d": nested(16)}
    assert values(logged([row])) == [{"k" * 2000: "x" * 100_000, "d" + "/n" * 16: 1}]


def test_keys_beyond_the_last_column_are_refused_in_one_line(capsys):
    path = logged([{"ok": 0}, {"ok": 1} | {f"k{i}": i for i in range(5000)}])
    assert [len(row) for row in rows(path)] == [7, fmt.MAX_COLUMNS]
    (message,) = capsys.readouterr().err.splitlines()
    assert "4,096 columns" in message


def test_a_full_log_keeps_the_loss_and_the_fast_path(monkeypatch, capsys):
    writer, _ = open_log(LOG, {}, append=False)
    wide = {f"a{i}": 0.5 for i in range(4200)} | {"train/loss": 0.25}
    writer.write((1,) * 6, wide)
    writer.write((1,) * 6, {"val_loss": 2, "other": 3}, {"data": 1.0})
    writer.write((1,) * 6, wide)
    monkeypatch.setattr(writer, "cells", None)
    writer.write((1,) * 6, wide | {"train/loss": 0.125, "other": 4})
    writer.close()
    assert column("train/loss") == [0.25, 0.25, 0.125]
    assert values()[1] == {"time_data": 1.0, "val_loss": 2}
    assert [len(row) for row in rows(LOG)] == [4096, 8, 4096, 4096]
    assert len(capsys.readouterr().err.splitlines()) == 1


def test_a_new_key_in_each_row_costs_the_same_however_many_came_before(monkeypatch, capsys):
    monkeypatch.setattr(fmt, "MAX_COLUMNS", 2007)
    logged_rows, sizes = [], []
    with new_log() as log:
        for step in range(2100):
            logged_rows += [{"loss": step}, {f"k{step:04}": step}]
            for row in logged_rows[-2:]:
                log.log(step, step, row)
            sizes.append(LOG.stat().st_size)
        kept = logged_rows[:4000] + [row if "loss" in row else {} for row in logged_rows[4000:]]
        assert values() == kept
        assert len(log.headers) == 2007
    assert sizes[1999] - sizes[1499] < 1.5 * (sizes[999] - sizes[499])
    assert values() == kept
    assert LOG.read_text().count("time_spent,c") == 1
    assert len(capsys.readouterr().err.splitlines()) == 1


def test_keys_that_take_turns_in_a_wide_log_end_up_under_one_header():
    with new_log() as log:
        for step in range(900):
            log.log(step, step, {f"k{step % 300}": step})
            if step == 599:
                size = LOG.stat().st_size
        assert b"time_spent" not in LOG.read_bytes()[size:]


def test_the_limit_counts_the_columns_of_a_killed_segment(monkeypatch):
    monkeypatch.setattr(fmt, "MAX_COLUMNS", 306)
    for keys in (range(290), range(290, 400)):
        writer, _ = open_log(LOG, {}, append=True)
        for key in keys:
            writer.write((1,) * 6, {f"k{key}": key})
        writer.close(finished=False)
    assert [key for row in values() for key in row.values()] == list(range(300))


def test_a_header_never_outgrows_what_the_reader_accepts(monkeypatch, capsys):
    monkeypatch.setattr(fmt, "MAX_RECORD_BYTES", 5000)
    path = logged([{"ok": 0}, {"ok": 1, "€" * 2000: 1}])
    assert values(path) == [{"ok": 0}, {"ok": 1}]
    assert "a line has at most" in capsys.readouterr().err
