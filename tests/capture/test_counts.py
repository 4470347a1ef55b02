"""Samples, losses, steps and environment steps that need a second look. See scripts/counts.py."""

import json
from pathlib import Path

import pytest
from pytest import approx

from support import column, explog, python, rows, summary, write
from support.cases import logs_of_cases


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    return logs_of_cases(Path(__file__).parent / "scripts/counts.py", tmp_path_factory.mktemp("c"))


def by_step(log, name):
    return [(row["cumulative_batch_count"], row[name]) for row in rows(log) if name in row]


@pytest.mark.parametrize(
    ("case", "samples"),
    {"batch_objects": [7, 5], "rollouts": [6] * 6, "validation_without_a_module": [4] * 4}.items(),
)
def test_samples(logs, case, samples):
    assert column(logs[case], "input_count") == samples


def test_inference_in_declared_steps_is_no_evaluation(logs):
    assert column(logs["inference"], "time_forward") == [0.02] * 4
    assert summary(logs["inference"])["steady_inputs_per_sec"] == approx(300)


def test_answering_prompts_is_part_of_the_step_that_trains_on_the_answers(logs):
    assert column(logs["rollouts"], "time_forward")[1:] == [0.01, 0.02, 0.01, 0.02, 0.01]


@pytest.mark.parametrize(
    "case",
    [
        "masked_means",
        "full_masks",
        "mean_over_the_update",
        "weighted_by_share",
        "summed_samples",
        "summed_targets",
        "printed_sum",
    ],
)
def test_the_loss_is_what_the_script_would_print(logs, case):
    expected = json.loads(logs[case].with_name(f"{case}.json").read_text())
    assert column(logs[case], "loss") == approx(expected, rel=1e-5, abs=1e-5)
    has_note = any("sums over the batch" in note for note in summary(logs[case])["notes"])
    assert has_note == case.startswith("summed")


@pytest.mark.parametrize(
    ("case", "steps"),
    {
        # Until the second roll-out, either of two environments may be the one that is trained on.
        "environment": [None, None, 10, 10, 15, 15],
        "vector": [None, None, 20, 20, 30, 30],
        "vector_of_processes": [None, None, 20, 20, 30, 30],
        "ppo": [16, 16, 32, 32, 48, 48],
        "dqn": [12, 16, 20],
        "rollouts": [None] * 6,
    }.items(),
)
def test_environment_steps_leave_out_evaluation(logs, case, steps):
    assert column(logs[case], "env_steps") == steps


def test_stable_baselines_resumes_from_its_zip_file():
    script = """
        import gymnasium, os
        from stable_baselines3 import PPO
        if os.path.exists("agent.zip"):
            agent = PPO.load("agent", gymnasium.make("CartPole-v1"))
        else:
            agent = PPO("MlpPolicy", "CartPole-v1", n_steps=16, batch_size=8, n_epochs=1).learn(16)
            agent.save("agent")
        agent.learn(32, reset_num_timesteps=False)
        """
    for _ in range(2):
        explog("run", "--name=e", "--append", write("t.py", script))
    found = summary("e.log")
    assert [(Path(c["path"]).name, c["step"]) for c in found["checkpoints"]] == [("agent.zip", 2)]
    assert (found["steps"], found["metrics"]["env_steps"]["last"]) == (6, 48)


def test_a_given_step_places_values_in_a_training(logs):
    log = logs["given_steps"]
    assert (by_step(log, "baseline"), by_step(log, "val_acc")) == ([(0, 1)], [(2, 0.5)])
    assert (by_step(log, "step"), summary(log)["steps"]) == ([(5, 77)], 5)
    assert by_step(log, "ahead") == [(500, 1)]
    assert any("had not reached" in note for note in summary(log)["notes"])


@pytest.mark.parametrize("is_wrapped", [True, False])
def test_a_given_step_is_the_axis_where_nothing_else_makes_steps(is_wrapped):
    calls = """
for trees in (10, 30, 20):
    explog.log(auc=trees / 100, step=trees)
explog.log(auc=0.1, step="final")
"""
    if is_wrapped:
        explog("run", "--name=e", write("t.py", "import explog" + calls))
    else:
        python(
            "-c", "import explog; log = explog.ModelTrainerLog('e', {}, filename='e.log')" + calls
        )
    assert by_step("e.log", "auc") == [(10, 0.1), (30, 0.3), (20, 0.2), (31, 0.1)]
    assert by_step("e.log", "step") == [(31, "final")]


def test_a_workers_values_get_the_step_that_the_training_has_reached(logs):
    found = by_step(logs["logging_worker"], "item")
    assert [item for _, item in found] == list(range(6))
    # An item is loaded as the step before its own begins, so either side of that moment is right.
    assert all(step in (max(item - 1, 1), max(item, 1)) for step, item in found)


def test_seeds_with_a_preview_between_them_are_a_run_each():
    script = """
        import torch
        for steps in (3, 4):
            first, second = torch.nn.Linear(4, 2), torch.nn.Linear(2, 4)
            optimizer = torch.optim.SGD([*first.parameters(), *second.parameters()], 0.01)
            for _ in range(steps):
                second(first(torch.ones(6, 4))).mean().backward()
                optimizer.step()
            preview = second(torch.ones(3, 2))
        """
    explog("run", "--name=e", write("t.py", script))
    assert [column(log, "input_count") for log in ("e.log", "e-2.log")] == [[6] * 3, [6] * 4]


@pytest.mark.parametrize(
    ("change", "logs"),
    [
        ("first.reset_parameters(), last.reset_parameters()", 3),
        ("first.reset_parameters(), last.weight.data.mul_(0.9)", 3),  # Alike by chance.
        ("last.reset_parameters()", 1),
        ("first.reset_parameters()", 1),
        ("first.weight.data[::3] = 0; last.weight.data[::3] = 0", 1),
    ],
)
def test_a_model_with_all_its_weights_drawn_anew_begins_a_run(change, logs):
    script = f"""
        import torch
        torch.manual_seed(0)
        model = torch.nn.Sequential(first := torch.nn.Linear(8, 8), last := torch.nn.Linear(8, 2))
        model.gain = torch.nn.Parameter(torch.ones(1, 8))  # It is the first, and stays as it is.
        for _ in range(3):
            {change}
            optimizer = torch.optim.SGD(model.parameters(), 0.01)
            for _ in range(4):
                optimizer.zero_grad()
                model.train()(torch.ones(6, 8)).mean().backward()
                optimizer.step()
                with torch.no_grad():
                    model.eval()(torch.ones(5, 8))
        """
    explog("run", "--name=e", write("t.py", script))
    assert [len(rows(log)) for log in Path().glob("*.log")] == [12 // logs] * logs


def test_an_evaluation_of_one_sample_at_a_time_ends_its_step():
    script = """
        import torch
        model = torch.nn.Linear(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        loader = torch.utils.data.DataLoader(torch.ones(6, 4), 3)
        for epoch in range(3):
            for batch in loader:
                optimizer.zero_grad()
                model.train()(batch).mean().backward()
                optimizer.step()
            with torch.no_grad():
                for sample in torch.ones(3, 4):
                    model.eval()(sample[None])
            print(f"val acc {epoch}.125")
        """
    explog("run", "--name=e", write("t.py", script))
    assert by_step("e.log", "printed/val_acc") == [(2, 0.125), (4, 1.125), (6, 2.125)]
    assert "eval" in summary("e.log")["phases"]


def test_an_input_is_asked_for_no_attribute_that_it_does_not_have():
    script = """
        import torch
        class Fields(dict):
            __getattr__ = dict.__getitem__
        class Net(torch.nn.Linear):
            def forward(self, fields):
                return super().forward(fields.image)
        model = Net(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        collate = lambda images: Fields(image=torch.stack(images))
        for batch in torch.utils.data.DataLoader(torch.ones(6, 4), 3, collate_fn=collate):
            model(batch).mean().backward()
            optimizer.step()
        """
    assert "KeyError" not in explog("run", "--name=e", write("t.py", script)).stderr
    assert column("e.log", "input_count") == [3, 3]
