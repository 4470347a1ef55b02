"""Finding the runs of a whole project, for every command that takes a folder."""

import io
import json
import os
import pty
import subprocess
import time
from pathlib import Path

import polars as pl
import pytest
from click.testing import CliRunner
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import explog
from explog.cli.main import cli
from explog.logging_core.analysis.listing import Listing
from explog.logging_core.errors import LogError, UsageError
from explog.logging_core.log.locks import writer_lock
from support import EXPLOG, TIMEOUT, with_import_path, write
from support import explog as run_explog
from support.synthetic import steps, write_log


def command(*arguments, status=0):
    result = CliRunner().invoke(cli, arguments, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def log(path, count=2, values=None, **facts):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    rows = steps(count, values=values or {"loss": 0.5})
    return write_log(path, rows, **{"experiment_id": str(path).replace("/", "_")} | facts)


def paths(*arguments):
    listed = json.loads(command("ls", "--json", "--sort=name", *arguments).stdout)
    return [run["path"] for run in listed]


def test_runs_are_found_at_any_depth_and_each_once():
    for path in ("a.log", "2026/01/a.log", "2026/02/deep/er/b.log"):
        log(path)
    write("2026/02/keras.csv", "epoch,loss\n0,0.25\n")
    Path("latest").symlink_to("2026/02")
    Path("best.log").symlink_to("2026/01/a.log")
    Path("2026/up").symlink_to("..")
    Path("loop").symlink_to("loop")
    below = ["2026/01/a.log", "2026/02/deep/er/b.log", "2026/02/keras.csv"]
    assert paths() == paths("2026", ".", "2026/01") == [*below, "a.log"]
    assert paths("2026") == below
    assert paths("a.log", "2026/01") == ["2026/01/a.log", "a.log"]
    assert command("ls", "2026", "--sort=name").stdout.splitlines()[1].startswith("01/a.log ")


def test_a_link_to_another_disk_is_followed():
    log("scratch/runs/a.log")
    Path("project").mkdir()
    Path("project/logs").symlink_to("../scratch/runs")
    assert paths("project") == ["project/logs/a.log"]


def test_environments_and_data_sets_are_not_searched(monkeypatch):
    for folder in (".git", "env/lib", "conda/lib", "node_modules/x"):
        log(f"{folder}/stray.log")
    write("env/pyvenv.cfg", "")
    write("conda/conda-meta/history", "")
    write("data/payments.csv", "step,amount\n1,9.5\n")
    write("data/ppo/progress.csv", "epoch,loss\n1,9.5\n")
    for number in range(200):
        write(f"images/class{number:03}/0.jpg", "")
        write(f"labels/{number}.txt", "3 0.5 0.5\n")
    log("images/class101/among_them.log")
    Path("images/class101/.explog").mkdir()
    log("labels/z.log")
    touched = []

    def spy(function):
        return lambda path, *rest, **more: (
            touched.append(str(path)) or function(path, *rest, **more)
        )

    monkeypatch.setattr(os, "scandir", spy(os.scandir))
    monkeypatch.setattr("builtins.open", spy(open))
    assert paths() == ["data/ppo/progress.csv", "images/class101/among_them.log", "labels/z.log"]
    for folder in ("images/", "labels/"):
        assert 0 < sum(path.startswith(folder) for path in touched) < 60
    assert paths("env/lib") == ["env/lib/stray.log"]


def test_one_run_among_many_folders_without_any_is_found():
    for day in range(100):
        write(f"outputs/{day:03}/config.yaml", "lr: 1\n")
    log("outputs/041/a.log")
    assert paths() == ["outputs/041/a.log"]


def test_a_listing_reads_only_what_has_changed():
    listing, read = Listing([Path()]), []

    def update():
        read.clear()
        runs = listing.update(
            lambda unread: read.extend(each.path.name for each in unread) or unread
        )
        return [(run.name, run.status, run.steps) for run in runs]

    log("x/a.log")
    write("x/b.csv", "epoch,loss\n0,0.25\n")
    (lock := writer_lock(Path("x/c.log"))).acquire()
    log("x/c.log", end=None)
    first = update()
    assert (len(read), first[2]) == (3, ("c", "running", 2))
    assert (update(), read) == (first, [])
    lock.release()
    assert (update()[2], read) == (("c", "incomplete", 2), ["c.log"])
    log("x/a.log", count=3)
    os.remove("x/c.log")
    assert (update(), read) == ([("a", "finished", 3), first[1]], ["a.log"])
    listing = Listing([Path()])
    assert (len(update()), read) == (2, [])


def test_no_log_is_read_twice_for_another_deciding_metric_or_for_its_error():
    curve = {"val_acc": (0.75, 0.5), "val_loss": (2, 1), "test_acc": (0.25, 0.125)}
    rows = [",".join(map(str, row)) for row in zip((1, 2), *curve.values(), strict=True)]
    table = write("a/history.csv", "\n".join([f"epoch,{','.join(curve)}", *rows]))
    write("b/history.csv", "epoch,loss\n")
    asked = ("ls", "--sort=val_loss", "--show=test_acc", "--format=markdown")
    first = command(*asked)
    assert "0.125" in first.stdout and "left out" in first.stderr
    write("no/polars.py", "raise SystemExit('a log was read')")
    again = run_explog(*asked, env=with_import_path(Path("no").resolve()))
    assert (again.stdout, again.stderr) == (first.stdout, first.stderr)
    Path(table).write_text(Path(table).read_text().replace("0.125", "0.375"))
    assert "0.375" in command(*asked).stdout


def test_listing_leaves_another_tools_folder_as_it_is():
    write("theirs/version_0/metrics.csv", "loss,step\n0.5,9\n")
    before = sorted(Path().rglob("*"))
    assert paths() == paths() == ["theirs/version_0/metrics.csv"]
    assert sorted(Path().rglob("*")) == before


def test_the_first_pass_shows_its_progress_in_a_terminal():
    for number in range(20):
        log(f"{number}/a.log")

    def shown():
        outer, inner = pty.openpty()
        options = {"stdout": subprocess.DEVNULL, "env": os.environ | {"TERM": "xterm"}}
        subprocess.run([*EXPLOG, "ls"], stderr=inner, check=True, timeout=TIMEOUT, **options)
        os.write(inner, b"end")
        with open(outer, "rb", buffering=0) as screen, open(inner):
            return screen.read(2**16)

    assert b"Reading runs" in shown()
    assert shown() == b"end"


def test_what_the_scripts_own_logger_wrote_of_a_run_is_no_second_run():
    curve = {1: (0.7123456, 0.5), 2: (0.3456789, 0.75)}
    log("a.log", values=lambda s: {"logged/val_loss": curve[s][0], "logged/val_acc": curve[s][1]})
    rows = "step,val_loss,val_acc\n1,0.7123456,0.5\n2,{},0.75\n"
    write("lightning_logs/version_0/metrics.csv", rows.format(0.3456789))
    write("lightning_logs/version_1/metrics.csv", rows.format(0.3456123))
    assert paths() == ["a.log", "lightning_logs/version_1/metrics.csv"]
    assert len(paths("lightning_logs")) == 2


def test_a_record_from_a_runs_own_time_is_its_copy_also_with_few_digits():
    began, saved = 1_700_000_000, os.path.abspath("out/checkpoint-1/model.safetensors")
    rows = steps(2, values=lambda s: {"printed/val_acc": (0.66, 0.63)[s - 1]})
    rows = [*rows, {"event": "checkpoint", "path": saved, "step": 1}]
    end = {"event": "end", "status": "finished", "elapsed": 100}
    write_log("a.log", rows, end, start_time=began, args={"seed": 0, "lr": 0.1})

    def table(folder, after, scores="0.66 0.63", hparams=""):
        lines = "".join(f"{step},{score}\n" for step, score in enumerate(scores.split(), 1))
        write(f"{folder}/hparams.yaml", hparams)
        os.utime(write(f"{folder}/metrics.csv", f"step,val_acc\n{lines}"), (0, began + after))

    table("same", 50)
    table("unrounded", 50, "0.6612 0.6297")
    table("cut_short", 50, "0.66", "seed: 0\nlr: 0.1\n")
    table("later", 150)
    table("long_before", -5000)
    table("other_seed", 50, hparams="seed: 1\n")
    table("other_scores", 50, "0.66 0.61")
    state = '{"global_step": 1, "log_history": [{"step": 1, "eval_loss": 0.5}]}'
    for folder in ("out", "others_out"):
        os.utime(write(f"{folder}/checkpoint-1/trainer_state.json", state), (0, began + 50))
    assert {Path(path).parts[0] for path in paths()} == {
        *("a.log", "later", "long_before", "other_seed", "other_scores", "others_out")
    }


def test_a_table_that_the_script_has_written_is_no_run_until_something_else_writes_it():
    script = """
        import explog
        explog.log(val_acc=0.5)
        for name in "scores.csv", "val.log":
            with open(name, "w") as table:
                table.write("step,reward\\n1,3.5\\n2,4.5\\n")
    """
    run_explog("run", "--name=a", write("t.py", script))
    assert paths() == ["a.log"]
    os.utime("scores.csv", (0, time.time() + 3600))
    assert paths() == ["a.log", "scores.csv"]


def test_a_board_that_the_script_has_opened_is_no_run_whatever_it_holds():
    script = """
        import explog
        from torch.utils.tensorboard import SummaryWriter
        explog.log(val_acc=0.5)
        with SummaryWriter("runs/board") as board:
            for step in 1, 2:
                board.add_scalar("tokens", 100 * step, step)
    """
    run_explog("run", "--name=a", write("t.py", script))
    assert (paths(), paths("runs")) == (["a.log"], ["runs/board"])


def test_a_backup_of_a_log_is_no_second_seed_and_the_fuller_one_counts():
    log("new/a.log", values={"val_acc": 0.5}, start_time=1000.0, rank=0)
    write("backup/a.log", Path("new/a.log").read_text())
    job = "import explog; explog.log(test_acc=0.25)"
    run_explog("run", "--log-dir=new", "--name=a", "--append", write("t.py", job))
    log("b.log", values={"val_acc": 0.7}, args={"lr": 1})
    groups = json.loads(command("ls", "--json", "--group-by=lr", "--show=test_acc").stdout)
    (group,) = (each for each in groups if each["mean"] == 0.25)
    assert (group["runs"], list(group["left_out"])) == (1, ["backup/a.log"])


def test_a_run_that_two_tools_have_recorded_is_one_seed():
    for seed, score in enumerate((0.5, 0.7)):
        write(f"{seed}/hparams.yaml", f"lr: 0.1\nseed: {seed}\nwidth: 8\n")
        write(f"{seed}/metrics.csv", f"step,val_acc\n1,0.25\n2,{score}\n")
    rows = [{"lr": 0.1}, {"step": 1, "val_acc": 0.25}, {"step": 2, "val_acc": 0.7}]
    write("again/metrics.jsonl", "".join(json.dumps(row) + "\n" for row in rows))
    (group,) = json.loads(command("ls", "--json", "--group-by=lr").stdout)
    assert (group["mean"], list(group["left_out"])) == (0.6, ["again/metrics.jsonl"])


def test_media_that_were_written_out_are_no_run():
    with explog.ModelTrainerLog("a", {}, filename="a.log") as own:
        own.log(1, 1, {"loss": 1.0, "story": explog.Text("Once")})
    command("show", "a.log", "--media", "out")
    assert paths() == ["a.log"]


def test_explog_dir_is_the_home_of_the_runs(monkeypatch):
    log("a.log", count=7)
    log("home/day1/b.log", count=5)
    monkeypatch.setenv("EXPLOG_DIR", "home")
    run_explog("run", "--name", "a", write("t.py", "import explog; explog.log(loss=1.0, step=3)"))
    with explog.ModelTrainerLog("own", {}) as own:
        assert Path(own.filename).parent.name == "home"
    assert [Path(path).parts[0] for path in paths()] == ["home"] * 3
    assert explog.runs()["path"].to_list() == paths()

    def last_step(name):
        return pl.read_csv(command("export", name).stdout.encode())["cumulative_batch_count"][-1]

    assert [last_step(name) for name in ("a", "./a", "a.log", "day1/b")] == [3, 7, 7, 5]
    assert last_step("b") == 5
    with pytest.raises(LogError, match="home/b does not exist"):
        command("rm", "b", "--yes")
    assert paths("day1") == ["home/day1/b.log"]
    assert "home/day1/b.log" in command("export").stdout
    with pytest.raises(LogError, match="home/c does not exist"):
        command("summarize", "c")
    log("home/day2/b.log")
    with pytest.raises(UsageError, match=r"2 runs have the name 'b'.*day1/b\.log, day2/b\.log"):
        command("show", "b")
    monkeypatch.delenv("EXPLOG_DIR")
    with pytest.raises(UsageError, match="name a log or a folder"):
        command("export")


@pytest.mark.parametrize("kind", ["csv", "jsonl", "parquet"])
def test_a_folder_is_exported_with_a_column_for_the_run(kind):
    log("=x/a.log", values={"loss": 1, "run": 7, "^a.*$": 2})
    log("y/a.log", count=3, values={"loss": 0.5, "said": "=1+1"})
    log("y/empty.log", count=0)
    for _ in range(2):  # An earlier export is replaced, and is not taken for a run.
        said = command("export", ".", "-o", f"all.{kind}").stderr
    assert "5 rows of 3 runs" in said
    read = {"csv": pl.read_csv, "jsonl": pl.read_ndjson, "parquet": pl.read_parquet}[kind]
    frame, mark = (
        read(io.BytesIO(Path(f"all.{kind}").read_bytes())).to_dict(),
        "'" * (kind == "csv"),
    )
    assert list(frame)[:2] == ["run", "time_spent"]
    assert frame["run"].to_list() == [f"{mark}=x/a.log"] * 2 + ["y/a.log"] * 3
    assert frame["loss"].to_list() == [1, 1, 0.5, 0.5, 0.5]
    assert frame["metrics.run"].to_list() == [7, 7, None, None, None]
    assert frame["^a.*$"].to_list() == [2, 2, None, None, None]
    assert frame["said"].to_list() == [None, None, *[f"{mark}=1+1"] * 3]


def test_a_folder_is_reported():
    log("logs/1/first.log")
    log("logs/2/second.log")
    assert "with 2 runs" in command("report", "logs", "logs/1/first").stderr
    Path("empty").mkdir()
    with pytest.raises(LogError, match="no runs in empty"):
        command("report", "empty")


def test_a_folder_is_synced_but_not_the_copies_that_this_makes():
    log("1/a.log")
    write("2/history.csv", "epoch,loss\n0,0.25\n")
    for _ in range(2):
        command("sync", ".", "--sink", "tensorboard")
    sent = [EventAccumulator(str(run)).Reload().Scalars("loss") for run in Path("runs").iterdir()]
    assert sorted([event.value for event in curve] for curve in sent) == [[0.25], [0.5, 0.5]]
    assert paths() == ["1/a.log", "2/history.csv"]
    Path("newer.log").write_bytes(b'# {"format":2}\n')
    assert "left out" in command("sync", ".", "--sink", "tensorboard", status=1).stderr
