from pathlib import Path

from explog.logging_core.log import reader as following
from explog.logging_core.log.entries import Damage, Event
from explog.logging_core.log.paths import LogTracker
from explog.logging_core.log.reader import RunReader
from support.trainer_logs import LOG, new_log, without_git  # noqa: F401


def reader_of_log():
    return RunReader(LogTracker(LOG, hold=False))


def news(follower):
    def short(item):
        if isinstance(item, Damage):
            return "damage"
        return item.kind if isinstance(item, Event) else item["i"]

    return [short(item) for item in follower.items()]


def segment(*numbers, path=LOG, append=True):
    with new_log(path, append=append) as log:
        for i in numbers:
            log.log(i, i, {"i": i, f"k{i}": "a\nb"})
    return Path(path).read_bytes()


def test_each_item_comes_once_across_the_rewrite_and_an_append():
    follower = reader_of_log()
    assert news(follower) == []
    with new_log() as log:
        log.log(1, 1, {"i": 1})
        log.logstr("two\nlines")
        assert news(follower) == ["start", 1, "text", "text"]
        log.log(2, 2, {"i": 2, "a": 0})
    assert news(follower) == [2, "end"]
    segment(3, 4)
    assert news(follower) == ["segment", 3, 4, "end"]
    assert news(follower) == []


def test_a_log_that_grows_byte_by_byte_gives_only_whole_items():
    follower, seen = reader_of_log(), []
    with LOG.open("ab", buffering=0) as file:
        for byte in segment(1, 2, path="whole.log"):
            file.write(bytes([byte]))
            seen += news(follower)
    assert seen == ["start", 1, 2, "end"]


def test_a_torn_row_is_damage_only_once_the_log_goes_on():
    LOG.write_bytes(segment(1) + b"0.5,1")
    follower = reader_of_log()
    assert news(follower) == ["start", 1, "end"]
    segment(2)
    assert news(follower) == ["damage", "segment", 2, "end"]


def test_a_rewritten_log_that_got_the_same_inode_is_recognised():
    LOG.write_bytes(segment(1, path="other.log"))
    follower = reader_of_log()
    news(follower)
    LOG.write_bytes(segment(2, 3, path="other.log"))
    assert news(follower) == ["segment", 2, 3, "end"]


def test_another_run_under_the_name_is_not_read():
    segment(1)
    moved, same_inode = reader_of_log(), reader_of_log()
    assert news(moved) == news(same_inode) == ["start", 1, "end"]
    LOG.write_bytes(segment(7, 8, 9, path="other.log"))
    assert (news(same_inode), same_inode.superseded) == ([], True)
    segment(5, append=False)
    assert (news(moved), moved.superseded) == ([], True)


def test_a_poll_that_was_abandoned_loses_nothing():
    with new_log() as log:
        for i in range(4):
            log.log(i, i, {"i": i})
    follower = reader_of_log()
    items = follower.items()
    next(items), next(items)
    items.close()
    assert news(follower) == [1, 2, 3, "end"]


def with_hole():
    data = segment(1, 2, 3)
    start = data.index(b",2,2,")
    LOG.write_bytes(data[:start] + b"\0" * 4 + data[start + 4 :])
    return data


def test_a_hole_that_fills_is_waited_for():
    data, follower = with_hole(), reader_of_log()
    assert (news(follower), news(follower), follower.at_hole) == (["start", 1], [], True)
    LOG.write_bytes(data)
    assert (news(follower), follower.at_hole) == ([2, 3, "end"], False)


def test_a_hole_that_stays_is_passed(monkeypatch):
    monkeypatch.setattr(following, "_HOLE_PATIENCE", 0)
    with_hole()
    follower = reader_of_log()
    assert news(follower) == ["start", 1]
    assert [item for item in news(follower) if item != "damage"] == [3, "end"]
