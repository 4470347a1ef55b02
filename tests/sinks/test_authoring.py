import json
from pathlib import Path

import pytest

from explog.testing import check_sink
from support import SAMPLES, explog, python, with_import_path, write
from support.sinks import Log


def test_the_sample_plug_in_is_installed_listed_and_used_by_name(tmp_path):
    options = ["--no-deps", "--no-build-isolation", "--no-index", "--disable-pip-version-check"]
    python("-m", "pip", "install", *options, "--target", "site", SAMPLES / "plugin")
    environment = with_import_path(tmp_path / "site")
    assert "Appends each row" in explog("sinks", env=environment).stdout
    Log().steps(1, 2).end()
    explog("sync", "e.log", "--sink", "jsonl:folder=out", env=environment)
    assert losses("out/e_1.jsonl") == [1, 2]


def losses(path):
    rows = map(json.loads, Path(path).read_text().splitlines())
    return [row["loss"] for row in rows if "loss" in row]


def test_the_sample_sinks_pass_the_check():
    plug_in = f"{SAMPLES}/plugin/explog_jsonl.py:JsonLinesSink"
    check_sink(plug_in, lambda run: losses(f"jsonl/{run}.jsonl"))
    check_sink(f"{SAMPLES}/custom_sink.py:BestValue")
    assert [*json.loads(Path("best.json").read_text()).values()] == [{"loss": 0.5, "step": 4}]


def test_the_list_gives_options_and_survives_a_broken_plug_in(tmp_path):
    write("site/x-1.dist-info/METADATA", "Name: x\nVersion: 1\n")
    write("site/x-1.dist-info/entry_points.txt", "[explog.sinks]\nbroken = gone:Sink\n")
    page = explog("sinks", env=with_import_path(tmp_path / "site")).stdout
    assert max(map(len, page.splitlines())) <= 80
    for words in ("No module named 'gone'", "mlflow:", "log_dir The folder", "default runs"):
        assert words in " ".join(page.split())


class Forgetful:
    """Starts afresh where it should continue a run."""

    def set_runtime_args(self, runtime_args):
        self.path = Path(runtime_args["experiment_id"])
        self.path.write_text("")

    def log(self, log_dict):
        with self.path.open("a") as file:
            print(json.dumps(log_dict), file=file)


class ExpectsEveryKey(Forgetful):
    def log(self, log_dict):
        print(log_dict["loss"])


class ExpectsNumbers(Forgetful):
    def log(self, log_dict):
        sum(log_dict.values())


@pytest.mark.parametrize(
    ("sink", "error"),
    [(Forgetful, AssertionError), (ExpectsEveryKey, KeyError), (ExpectsNumbers, TypeError)],
)
def test_the_check_catches_common_mistakes(sink, error):
    with pytest.raises(error):
        check_sink(sink, losses)
