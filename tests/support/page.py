"""Writes reports and reads their data, and starts the server of `explog ui`."""

import http.client
import json
import re
import subprocess
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import polars as pl
import pytest
from click.testing import CliRunner

from explog.cli.report import command
from explog.logging_core.log import format as fmt
from support import EXPLOG, TIMEOUT
from support.synthetic import HEALTHY

MARKUP = "</script><b>&amp;%{x}$a$<!--"
LINK = '<a href="#x" onclick=x>a</a><br>'


def report(*logs):
    CliRunner().invoke(command, [*map(str, logs), "-o", "r.html"], catch_exceptions=False)
    return Path("r.html").read_text(encoding="utf-8")


def embedded(page, name):
    text = re.search(f'<script id="{name}"[^>]*>(.*?)</script>', page)[1]
    return json.loads(text, parse_constant=pytest.fail)


def points(curve):
    return dict(zip(curve["steps"], curve["values"], strict=True))


def write_columns(path, count, columns):
    """Write a long run quickly: healthy steps, and these values."""
    step, seconds = np.arange(1, count + 1), np.random.default_rng(0).uniform(0.1, 0.11, count)
    fixed = (seconds, seconds.cumsum(), 32, 32 * step, step, 32 / seconds)
    phases = {fmt.phase_column(name): 10 * seconds * share for name, share in HEALTHY.items()}
    frame = pl.DataFrame(dict(zip(fmt.FIXED_COLUMNS, fixed, strict=True)) | phases | columns)
    with open(path, "wb") as file:
        file.write(fmt.encode_event({"format": fmt.VERSION, "name": path}))
        frame.write_csv(file)
    return path


class Server:
    """`explog ui` on a free port of loopback."""

    def __init__(self, *arguments):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        self._process = subprocess.Popen([*EXPLOG, "ui", "--port=0", *arguments], **pipes)
        self.address = self._process.stdout.readline().strip()
        self.token = self.address.partition("token=")[2]
        self.stderr = None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()
        assert "Traceback" not in self.stderr and "the page lacks" not in self.stderr

    def stop(self):
        if self.stderr is None:
            self._process.terminate()
            self.stderr = self._process.communicate(timeout=TIMEOUT)[1]

    def request(self, path, body=None, **headers):
        """Return the status and the content. `TOKEN` in the path stands for the token."""
        connection = http.client.HTTPConnection(urlsplit(self.address).netloc, timeout=TIMEOUT)
        content = body if body is None or isinstance(body, bytes) else json.dumps(body)
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        method = "GET" if body is None else "POST"
        connection.request(method, path.replace("TOKEN", self.token), content, headers)
        with connection.getresponse() as response:
            answer = response.status, response.read()
        connection.close()
        return answer

    def table(self):
        return json.loads(self.request("/api/table?token=TOKEN")[1])

    def ask(self, what, run, name=None, steps=None):
        return json.loads(self.request("/api/ask?token=TOKEN", [[what, run, name, steps]])[1])[0]
