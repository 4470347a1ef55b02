import json
import math
from pathlib import Path

import pytest
from click.testing import CliRunner

from explog.cli.compare import command
from explog.logging_core.errors import UsageError
from explog.logging_core.log.opening import open_log
from support import explog
from support.synthetic import steps, write_log


@pytest.fixture(autouse=True)
def _logs(_in_scratch_folder):
    write_log("base.log", steps(100, values={"loss": 0.5}), args={"lr": 0.1, "seed": 7})
    slow = steps(100, {"data": 0.027}, {"loss": math.nan, "acc": 0.9})
    write_log("slow.log", slow, args={"lr": 0.2, "seed": 7})


def compare(*arguments, status=0):
    result = CliRunner().invoke(command, arguments, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def cells(output, name):
    return next(line.split()[1:] for line in output.splitlines() if line.startswith(f"{name} "))


def test_the_screen_has_verdict_arguments_phases_metrics_and_caveat():
    output = compare("base.log", "slow.log")
    assert output.startswith("● slow is 1.25x slower than base (95%: 1.25 to 1.25), mostly data")
    assert cells(output, "lr") == ["0.1", "0.2"]
    assert "seed" not in output
    assert cells(output, "data") == ["2.00", "ms", "27.0", "ms", "+1250%"]
    assert (cells(output, "loss"), cells(output, "acc")) == (["0.5", "NaN"], ["-", "0.9"])
    assert "One run each cannot show the noise between runs" in " ".join(output.split())


def test_a_failed_gate_exits_1_and_leaves_stdout_strict_json():
    logs = ("base.log", "base.log", "slow.log")
    result = explog("compare", *logs, "--json", "--fail-if-slower", 5, status=1)
    found = json.loads(result.stdout, parse_constant=pytest.fail)
    assert found["gates"] == ["passed", "failed"]
    assert found["changes"][1]["interval"] == pytest.approx([0.8, 0.8])
    assert [run["args"] for run in found["runs"]] == [{"lr": 0.1}, {"lr": 0.1}, {"lr": 0.2}]
    assert "the gate failed: slow is more than 5% lower" in result.stderr


def test_the_gate_allows_the_given_percentage():
    assert "the gate passed: slow" in compare("base.log", "slow.log", "--fail-if-slower", "21")
    compare("base.log", "slow.log", "--fail-if-slower", "19", status=1)


def test_a_gate_that_noise_leaves_open_passes_and_says_so():
    write_log("noisy.log", steps(100, lambda step: {"data": 0.001 + step // 25 % 2 / 50}))
    assert "passed, but noisy may be" in compare("base.log", "noisy.log", "--fail-if-slower", "5")


def test_logs_without_timings_show_metrics_but_pass_no_gate():
    Path("keras.csv").write_text("epoch,loss\n0,1.5\n1,0.25\n")
    assert cells(compare("base.log", "keras.csv"), "loss") == ["0.5", "0.25"]
    output = compare("base.log", "keras.csv", "--fail-if-slower", "5", status=1)
    assert "the gate cannot be judged, and so fails" in output
    assert "keras has no timings" in output


@pytest.mark.parametrize("percent", ["-1", "100", "nan"])
def test_a_percentage_that_no_run_can_meet_or_miss_is_refused(percent):
    with pytest.raises(UsageError, match="from 0 to below 100"):
        compare("base.log", "slow.log", "--fail-if-slower", percent)


def test_a_run_that_blew_up_is_noted():
    assert "slow: loss became NaN or infinite at step 1." in compare("base.log", "slow.log")


@pytest.mark.parametrize(("length", "seconds", "speedup"), [(100, 20, 1), (400, 60, 0.6)])
def test_a_closing_evaluation_counts_only_between_runs_of_one_length(length, seconds, speedup):
    write_log("a.log", steps(400, lambda step: {"eval": 20} if step == 400 else {}))
    write_log("b.log", steps(length, lambda step: {"eval": seconds} if step == length else {}))
    (change,) = json.loads(compare("a.log", "b.log", "--json"))["changes"]
    assert change["speedup"] == pytest.approx(speedup, rel=0.01)


def test_a_crash_is_noted():
    write_log("dead.log", steps(50), end={"event": "end", "status": "failed", "exit_code": 3})
    assert "dead: The run failed with exit code 3" in compare("base.log", "dead.log")


@pytest.mark.parametrize(
    ("end", "why"),
    [
        ({"event": "end", "status": "failed", "exit_code": 3}, "failed with exit code 3"),
        ({"event": "end", "status": "killed", "signal": "SIGKILL"}, "stopped by SIGKILL"),
        (None, "without saying how the run ended"),
    ],
)
def test_a_run_that_did_not_finish_passes_no_gate_however_fast(end, why):
    write_log("dead.log", steps(50, {"backward": 0.01}), end=end)
    for logs in (("base.log", "dead.log"), ("dead.log", "base.log")):
        result = explog("compare", *logs, "--json", "--fail-if-slower", 90, status=1)
        assert json.loads(result.stdout)["gates"] == ["unjudged"]
        assert "dead did not finish" in result.stderr
        assert why in result.stderr


def test_a_run_that_is_still_going_passes_no_gate():
    writer, _ = open_log(Path("live.log"), {"start_time": 1.0}, append=False)
    writer.write_rows([((0.01, n / 100, 32, 32 * n, n, 3200.0), {}, None) for n in range(1, 101)])
    assert "live is still running" in compare(
        "base.log", "live.log", "--fail-if-slower=5", status=1
    )
    writer.close()


@pytest.mark.parametrize(("length", "status"), [(100, 0), (50, 1)])
def test_another_tools_log_must_be_as_long_as_the_base(length, status):
    for name, count in (("one.csv", 100), ("two.csv", length)):
        rows = (f"{n},{1.7e9 + n},{1 / n}\n" for n in range(1, count + 1))
        Path(name).write_text("step,wall_time,loss\n" + "".join(rows))
    output = compare("one.csv", "two.csv", "--fail-if-slower=5", status=status)
    assert ("ends after 50% of the work" in output) == bool(status)


def test_many_runs_with_long_arguments_fit_and_stay_apart():
    path = "/datasets/imagenet/shards/of/version-{}/train"
    logs = [
        write_log(f"sweep_of_the_learning_rate_{n}.log", steps(40), args={"data": path.format(n)})
        for n in range(6)
    ]
    output = compare(*map(str, logs))
    assert max(map(len, output.splitlines())) <= 80
    assert all(f"{n}/train" in output for n in range(6))


def test_text_from_a_log_stays_plain():
    odd = "[red]\x1b[2J{0}"
    write_log("odd.log", steps(40, {odd: 0.5}, {odd: 1}), name=odd, args={odd: odd})
    output = compare("base.log", "odd.log", "--fail-if-slower", "5", status=1)
    assert "\x1b" not in output
    assert output.count(r"[red]\x1b[2J{0}") == 7


def test_compare_and_diff_agree_on_the_arguments_that_differ():
    nan = float("nan")
    write_log("a.log", steps(5), args={"clip": nan, "decay": 1, "amp": 1, "seed": 1})
    write_log("b.log", steps(5), args={"clip": nan, "decay": 1.0, "amp": True, "seed": "1"})
    for view in ("compare", "diff"):
        names = {line.split(" ")[0] for line in explog(view, "a", "b").stdout.splitlines()}
        assert names & {"clip", "decay", "amp", "seed"} == {"amp", "seed"}
