import gzip
import io
import os
from pathlib import Path

import polars as pl
import pytest

from explog.logging_core.errors import LogError
from support.reading import read


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"\xef\xbb\xbf \r\n", "is empty"),
        (bytes(range(256)) * 4, "binary"),
        (bytes(500), "binary"),
        (gzip.compress(b"step,loss\n1,0.5\n", mtime=0), "binary"),
        (b"# {", "cut off in line 1"),
        (b'# {"format":1,"name":"ex', "cut off in line 1"),
        (b"# Namespace(lr=0.", "cut off in line 1"),
        (b'# {"format":2}\n', "upgrade explog"),
        (b'\xef\xbb\xbf# {"format":2}\n', "upgrade explog"),
        (b"Loading the data\nTraceback (most recent call last):\n", "no printed metric"),
        (b"10:00:01 INFO net:\tmlp\n10:00:01 INFO width:\t64\n", "console output"),
        (b"net\tmlp\nwidth\t64\ndata\ta.txt\ndepth\t2\nmode\ttrain\nDone\n", "no table of metrics"),
        (b"step,loss\n1,0.5\n2,0,4\n3,0,3\n", "mostly unreadable: 2 of 3 .*3 cells under 2 col"),
        (b'{"text": "a"}\n{"text": "b"}\n', "no numbers"),
        (b'{"log_history": [\n{"loss": 0.5,\n"step": 1},\n{"lo', "not one whole JSON object"),
        (b"step,loss\n", "no row of numbers"),
        (b"1,0.5\n2,0.4\n", "no header"),
        (b"step,loss,acc\n1,0,5,0,25\n", "5 cells under 3 columns, first on line 2"),
        (b'step,tokens\n1,"1,234"\n', "line 2: 1,234 may mean 1234 or 1.234"),
        (b"step;loss\n1;1.234\n", "line 2: 1.234 may mean 1.234 or 1234"),
        (b"time;loss\n0.25;0,5\n1.234;0,4\n", "line 3: 1.234 may mean"),
        (b'{"lr": 0.1}', "no log_history"),
        (b'{"log_history": [{"step": 1', "not one whole JSON object"),
    ],
)
def test_a_file_that_is_no_log_gets_one_line_with_its_name_and_the_cause(content, cause):
    with pytest.raises(LogError, match=rf"\Arun\.log.*{cause}.*\Z"):
        read("run.log", content)


def test_a_missing_file_is_named():
    with pytest.raises(LogError, match=r"gone\.log does not exist"):
        read("gone.log")


def test_a_folder_is_refused_with_a_log_to_name_instead():
    read("logs/version_0/metrics.csv", "step,loss\n1,0.5\n")
    with pytest.raises(LogError, match=r"is a folder.*such as logs/version_0/metrics\.csv"):
        read("logs/version_0")


def test_a_pipe_is_refused_without_waiting_for_it():
    os.mkfifo(Path("pipe.log"))
    with pytest.raises(LogError, match="is a pipe"):
        read("pipe.log")


@pytest.mark.parametrize(("kept", "reason"), [(None, "no export of explog"), (40, "no whole")])
def test_parquet_that_is_not_a_whole_export_is_refused(kept, reason):
    pl.DataFrame({"pixel": [1, 2]}).write_parquet(data := io.BytesIO())
    with pytest.raises(LogError, match=reason):
        read("data.parquet", data.getvalue()[:kept])
