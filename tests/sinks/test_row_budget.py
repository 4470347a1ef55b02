import math

import pytest

from explog.sinks.wandb import RowBudget


def thinned(rows, per_minute):
    budget = RowBudget()
    batches = (budget.take(row, n * 60 / per_minute if per_minute else None) for n, row in rows)
    return [row for batch in batches for row in batch] + budget.release()


def losses(count):
    return ((n, {"loss": n}) for n in range(count))


@pytest.mark.parametrize("per_minute", [990, None], ids=["within the rate", "without times"])
def test_a_run_that_does_not_exceed_the_rate_is_whole(per_minute):
    assert len(thinned(losses(20_000), per_minute)) == 20_000


def test_a_faster_run_leaves_half_of_the_rate_to_the_script():
    sent = [row["loss"] for row in thinned(losses(30_000), 6000)]
    assert sent[:5000] == list(range(5000)) and sent[-1] == 29_999
    assert sum(12_000 <= n < 18_000 for n in sent) == pytest.approx(500, abs=2)


def test_a_run_of_three_months_stays_within_the_steps_and_goes_on_to_its_end():
    budget, day = RowBudget(), 24 * 3600
    budget.sent = 400_000
    times = [t for t in range(0, 90 * day, 20) if budget.take({"loss": 1.0}, t)]
    assert budget.sent < 500_000
    assert sum(t > 89 * day for t in times) > 50


def test_rows_that_take_turns_are_thinned_alike():
    sent = thinned(((n, {"ab"[n % 2]: n}) for n in range(20_000)), 10_000)[-400:]
    assert sum("a" in row for row in sent) == 200


def test_rare_values_arrive_also_in_bursts_but_endless_nan_is_no_flood():
    def row(n):
        rare = {"val": n} if n % 50 == 0 else {"test": n} if 10_000 < n < 10_500 else {}
        return {"n": n, "loss": math.nan if n >= 15_000 else 1.0, **rare}

    sent = {row["n"] for row in thinned(((n, row(n)) for n in range(30_000)), 600_000)}
    assert sent >= {*range(0, 30_000, 50), *range(10_001, 10_500), *range(15_000, 16_000)}
    assert len(sent) < 7700
