"""A run's arguments are the configuration that the script really had."""

import json
import os
import re
import sys
from pathlib import Path

import pytest
from omegaconf import OmegaConf

from explog.logging_core.active.config_files import ConfigFiles
from explog.logging_core.active.project import Project
from explog.logging_core.analysis.listing import Listing
from explog.logging_core.analysis.record import record_of
from explog.logging_core.analysis.results import Results
from explog.logging_core.log.values import plain_args, plain_config
from support import events, explog, summary, write

FILES = {
    "c.yaml": "\ufeffoptim:\r\n  lr: 2e-1\r\n  betas: !!python/tuple [1, 2]\r\napi_key: DUMMY\r\n",
    "c.json": '{"optim": {"lr": 0.2, "betas": [1, 2]}, "api_key": "DUMMY"}',
    "c.toml": 'api_key = "DUMMY"\n[optim]\nlr = 0.2\nbetas = [1, 2]\n',
}


def merged(words, args=None):
    return ConfigFiles(Project(os.getcwd()), words.split()).merged_with(args or {})


def differing_in(folder):
    runs = [
        run for run in Listing([Path(folder)]).update() if Path(run.path).parent == Path(folder)
    ]
    return {column.name: column.values for column in Results(runs).differing}


def all_kept_text():
    files = [*Path().glob("*.log"), *Path(".explog").rglob("*")]
    return "".join(path.read_text() for path in files if path.is_file())


@pytest.mark.parametrize("name", FILES)
def test_a_file_that_the_command_line_names_is_read(name):
    if name.endswith("toml"):
        pytest.importorskip("tomllib")
    Path(name).write_bytes(FILES[name].encode())
    expected = {"optim": {"lr": 0.2, "betas": [1, 2]}, "api_key": "***"}
    assert merged(f"--config {name}") == merged(f"--config={name}") == merged(name) == expected


def test_later_files_and_the_command_line_override_a_file():
    write("a.yaml", "{optim: {lr: 1, wd: 2}, SOLVER: {STEPS: 3}, seed: 4, batch_size: 5}")
    write("b.yaml", "{optim: {wd: 6}}")
    assert merged("a.yaml b.yaml optim.lr=7 --batch-size 8 SOLVER.STEPS 9") == {
        "optim": {"lr": 7, "wd": 6},
        "SOLVER": {"STEPS": 9},
        "seed": 4,
        "batch_size": 8,
    }


def test_a_default_that_disagrees_with_the_file_is_kept_beside_it():
    write("a.yaml", "{lr: 1, wd: 2, seed: 3}")
    expected = {"lr": 5, "wd": 2, "seed": 3, "config_file": {"lr": 1}}
    assert merged("a.yaml", {"lr": 5, "wd": None, "seed": 3}) == expected


def test_results_data_secrets_and_broken_files_are_no_config():
    write("old.json", '{"acc": 1}')
    write("secrets.yaml", "pin: DUMMY")
    write("words.json", str({str(n): n for n in range(1001)}).replace("'", '"'))
    write("broken.yaml", "a: [")
    os.mkfifo("pipe.yaml")
    assert merged("--output old.json secrets.yaml words.json broken.yaml pipe.yaml no.toml") == {}


PEOPLE = '{"p1": {"steps": 9, "finding": "PRIVATE"}, "p2": {"steps": 4, "finding": "PRIVATE"}}'


def test_data_that_is_named_or_opened_is_kept_nowhere():
    source = """
        import argparse, glob, explog, yaml
        parser = argparse.ArgumentParser()
        for name in ("first", "--data", "--patients"):
            parser.add_argument(name)
        parser.add_argument("--val-file", default="d.yaml")
        parser.parse_args()
        for name in glob.glob("*.json") + glob.glob("*.yaml"):
            yaml.safe_load(open(name))
        explog.log(loss=1)
    """
    for name in ("a.json", "b.yaml", "c.json", "d.yaml", "e.json"):
        write(name, PEOPLE)
    explog("run", "--name=e", write("t.py", source), "a.json", "--data=b.yaml", "--patients=c.json")
    assert list(record_of(Path("e.log")).args) == ["first", "data", "patients", "val_file"]
    assert "PRIVATE" not in all_kept_text()


def test_files_that_the_script_opens_give_settings_but_those_that_it_copies_do_not():
    source = """
        import json, pathlib, runpy, shutil, explog, yaml
        folder = pathlib.Path(__file__).parent / "configs"
        shutil.copytree(folder, "backup")
        for name in ("small", "base"):
            yaml.safe_load((folder / f"{name}.yaml").read_text())
        json.load(open("run" + ".json"))
        runpy.run_path("more" + ".py")
        explog.log(loss=1)
    """
    write("configs/base.yaml", "width: 1\ndepth: 2\npassword: DUMMY123")
    write("configs/small.yaml", "width: 3")
    write("configs/unused.yaml", "width: 4")
    write("run.json", '{"lr": 0.5}')
    write("more.py", "")
    explog("run", write("t.py", source))
    record = record_of(next(Path().glob("*.log")))
    assert record.args == {"width": 3, "depth": 2, "password": "***", "lr": 0.5}
    assert {"configs/base.yaml", "run.json", "more.py"} <= set(record.sources)
    assert "DUMMY" not in all_kept_text()


def test_opened_files_that_disagree_are_kept_under_their_names():
    project = Project(os.getcwd())
    for name, lr in (("gen", 1), ("critic", 2)):
        project.add_opened(write(f"{name}.yaml", f"lr: {lr}"), by_project=True)
    assert ConfigFiles(project, []).merged_with({}) == {"gen": {"lr": 1}, "critic": {"lr": 2}}


def test_overrides_also_replace_the_defaults_that_a_parser_has_from_the_file():
    write("a.yaml", "{batch_size: 16, amp: true, optim: {lr: 1, wd: 2}}")
    parsed = {"batch_size": 16, "amp": True, "optim": {"lr": 1, "wd": 2}}
    expected = {"batch_size": 2, "amp": True, "optim": {"lr": 5, "wd": 2}}
    assert merged("--amp a.yaml optim.lr=5 batch_size=2", parsed) == expected


def test_what_is_past_the_limits_is_left_out_with_a_note():
    write("a.json", json.dumps({"lr": 0.1, "id2label": dict.fromkeys(range(1000), "cat")}))
    write("b.json", json.dumps({"text": "x" * 10**5}))
    lines = [f"n{i}: &n{i} [{', '.join([f'*n{i - 1}'] * 300)}]" for i in range(1, 6)]
    write("c.yaml", "\n".join(["n0: &n0 1", *lines, "loop: &loop [*loop]"]))
    write("d.yaml", "lr: [0.2")
    options = ["--config=a.json", "--cfg=b.json", "--params=c.yaml", "--hparams=d.yaml"]
    explog("run", "--name=e", write("t.py", "import explog; explog.log(loss=1)"), *options)
    found = summary("e.log")
    assert found["args"] == {"config": "a.json", "cfg": "b.json", "params": "c.yaml"} | {
        "hparams": "d.yaml",
        "lr": 0.1,
        "n0": 1,
    }
    assert [note for note in found["notes"] if "config" in note] == [
        "The config leaves out id2label in a.json, since a file may have at most 1,000 values.",
        "The config leaves out b.json, since a file may have at most 100 kB.",
        "The config leaves out n1, n2, n3 and more in c.yaml, since a file may have at most "
        "1,000 values.",
        "The config leaves out d.yaml, since its syntax was not understood.",
    ]


def test_options_that_every_parser_leaves_and_those_that_the_script_changes():
    source = """
        import argparse, explog
        first, second = argparse.ArgumentParser(), argparse.ArgumentParser()
        first.add_argument("--arch")
        second.add_argument("-l", dest="lr", type=float)
        second.add_argument("--texts")
        args, _ = second.parse_known_args(first.parse_known_args()[1])
        args.lr *= 8
        args.total, args.texts, args.password = 64, ["private".upper()], "dummy123".upper()
        explog.log(loss=1)
    """
    words = ["--arch=tiny", "-l", "0.25", "--texts=a.txt", "--rounds", "5", "--api-key=DUMMY456"]
    explog("run", "--name=e", write("t.py", source), *words)
    expected = {"arch": "tiny", "lr": 2, "texts": "a.txt", "total": 64, "rounds": 5}
    assert record_of(Path("e.log")).args == expected | {"password": "***", "api_key": "***"}
    assert not re.search("DUMMY|PRIVATE", all_kept_text())


def test_ls_shows_constants_only_where_the_arguments_are_the_same(monkeypatch):
    source = """
        import os, time, explog, config
        SETTINGS = {{"rate": {rate}, "rows": 8}}
        API_KEY = "DUMMY123"
        SERVICE = "3f9a0c1e7b55d2a{depth}"
        width = int(os.environ["WIDTH"])
        start = time.time()
        best_acc, best_f1 = 0, 0
        best_f1 = {rate}
        model_args = dict(width=width)
        def main():
            depth = {depth}
            explog.log(loss=1)
        main()
        start = width
    """
    for name, rate, size in (("a", 0.125, 1), ("b", 0.25, 2)):
        monkeypatch.setenv("WIDTH", str(size * 16))
        write("config.py", f"KIND = '{name * size}'")
        write("t.py", source.format(rate=rate, depth=size))
        explog("run", "--name", name, "t.py")
        explog("run", "--log-dir=seeds", "--name", name, "t.py", f"--seed={size}")
    differing = {"SETTINGS.rate": [0.125, 0.25], "width": [16, 32], "depth": [1, 2]}
    assert differing_in(".") == differing | {"KIND": ["a", "bb"]}
    assert differing_in("seeds") == {"seed": [1, 2]}
    assert "0.125" in explog("ls").stdout
    assert "DUMMY" not in all_kept_text()


def test_ls_shows_a_number_that_was_edited_in_a_call_a_module_or_an_ini_file():
    source = """
        import explog, agent
        class Net:
            def __init__(self, heads: int = {n}, bias=True):
                self.drop = 0.{n}  # self.drop = 0.9
        def main():
            open("run.ini").close()
            explog.log(loss=len(dict(a=Net(), width={n}6, b={{"decay": {n}e-3}})))
        main()
    """
    for name, n in (("a", 1), ("b", 2)):
        write("agent.py", f"GAMMA = 0.9{n * '9'}\nseen = {n}")
        write("run.ini", f"[model]\r\nlayers = {n} ; deep\r\npassword: DUMMY12{n}\r\n#old = {n}")
        explog("run", "--name", name, write("t.py", source.format(n=n)))
    assert differing_in(".") == {
        "layers": [1, 2],
        "heads": [1, 2],
        "drop": [0.1, 0.2],
        "width": [16, 26],
        "decay": [0.001, 0.002],
        "GAMMA": [0.99, 0.999],
    }
    assert "DUMMY" not in all_kept_text()


def test_neither_a_runs_description_nor_the_name_of_its_config_hides_what_is_in_that():
    script = "import explog, sys\nopen(sys.argv[2]).close()\nexplog.log(loss=1)"
    for name, n in (("a", 1), ("b", 2)):
        settings = {"optim": {"lr": n / 8, "depth": n}, "token": {"value": f"DUMMY12{n}"}}
        write(f"{name}.conf", json.dumps(settings, indent=n * 2 - 2 or None))
        options = ["--config", f"{name}.conf", "--run_description", name]
        explog("run", "--name", name, write("t.py", script), *options)
    assert differing_in(".") == {
        "config": ["a.conf", "b.conf"],
        "lr": [0.125, 0.25],
        "depth": [1, 2],
        "run_description": ["a", "b"],
    }
    assert "DUMMY" not in Path("b.log").read_text()


def test_json5_is_read_as_the_script_reads_it():
    write("c.json5", "{optim: {lr: .5, /* as in the paper */}, api_key: 'DUMMY123'}")
    explog("run", "--name=e", write("t.py", "import explog, json5\nexplog.log(loss=1)"), "c.json5")
    assert summary("e.log")["args"] == {"optim": {"lr": 0.5}, "api_key": "***"}
    assert "DUMMY" not in all_kept_text()


@pytest.mark.parametrize(
    ("name", "text"),
    [("config.json", '[{"lr": 0.5, "depth": 2}]'), ("config.yaml", "lr: 0.5\n---\ndepth: 2\n---")],
)
def test_a_config_may_be_a_list_of_one_or_several_documents(name, text):
    write(name, text)
    explog("run", "--name=e", write("t.py", "import explog\nexplog.log(loss=1)"), name)
    assert summary("e.log")["args"] == {"lr": 0.5, "depth": 2}


def test_words_of_the_command_line_go_by_the_names_that_the_script_gives_them():
    source = """
        import explog, sys
        def main():
            data, lr = sys.argv[1:3]
            api_key = sys.argv[4]
            print(dict(depth=int(sys.argv[3]) if len(sys.argv) > 3 else 1))
            size = ord(sys.argv[1])
            explog.log(loss=1)
        main()
    """
    for name, n in (("a", 1), ("b", 2)):
        words = name, f"{n}e-3", str(n), f"DUMMY12{n}"
        explog("run", "--name", name, write("t.py", source), *words)
    assert differing_in(".") == {"data": ["a", "b"], "lr": [0.001, 0.002], "depth": [1, 2]}


def test_docopts_defaults_count():
    script = """
        "Usage: t.py <data> [options]\\n\\n--drop-out=<p>  [default: 0.3]\\n--api-key=<key>  A key."
        import explog
        from docopt import docopt
        def main():
            docopt(__doc__)
            explog.log(loss=1)
        main()
    """
    explog("run", "--name=e", write("t.py", script), "wiki", "--api-key", "DUMMY123")
    assert summary("e.log")["args"] == {"data": "wiki", "drop_out": 0.3, "api_key": "***"}
    assert "DUMMY" not in all_kept_text()


def test_ls_shows_an_edit_though_each_run_has_its_own_folder_and_puts_that_last():
    source = """
        import explog, net
        def main():
            rate, sizes = 0.{n}, [8, {n}]
            first, second = dict(batch=32), dict(batch={n}6)
            explog.log(loss=1)
        main()
    """
    for name, n in (("a", 1), ("b", 2)):
        write("net.py", f"def build(): return dict(heads={n}), sorted(k={n})")
        explog("run", "--name", name, write("t.py", source.format(n=n)), f"--save_dir=out/{name}")
    assert list(differing_in(".").items()) == [
        ("rate", [0.1, 0.2]),
        ("sizes", [[8, 1], [8, 2]]),
        ("heads", [1, 2]),
        ("sorted.k", [1, 2]),
        ("batch#2", [16, 26]),
        ("save_dir", ["out/a", "out/b"]),
    ]


def test_a_number_without_a_name_is_shown_by_the_class_that_it_is_given_to():
    for name, n in (("a", 1), ("b", 2)):
        source = f"import explog, fractions\nfractions.Fraction(0.{n})\nexplog.log(loss=1)"
        explog("run", "--name", name, write("t.py", source))
    assert differing_in(".") == {"Fraction()": [0.1, 0.2]}


def test_without_a_known_parser_the_scripts_config_object_gives_the_defaults():
    source = """
        import dataclasses, sys, explog
        @dataclasses.dataclass
        class Args:
            lr: float = 0.1
            envs: int = 4
            api_key: str = "DUMMY123"
        args = Args(float(sys.argv[2]) * 2)
        explog.log(loss=1)
    """
    explog("run", "--name=e", write("t.py", source), "--lr", "0.25", "--fast")
    assert record_of(Path("e.log")).args == {"lr": 0.5, "envs": 4, "api_key": "***", "fast": True}


def test_a_log_that_others_can_read_has_no_constants_of_a_private_script():
    Path(write("t.py", "import explog\nACCOUNT = 4711\nexplog.log(loss=1)")).chmod(0o600)
    before = os.umask(0o022)
    try:
        explog("run", "--name=e", "t.py")
    finally:
        os.umask(before)
    assert "ACCOUNT" not in Path("e.log").read_text()


def test_equal_settings_are_written_alike():
    class Jitter:
        pass

    given = {"layers": {"v", "q", "k", "gate"}, "steps": frozenset([16, 8, 100]), "f": Jitter()}
    expected = {"layers": ["gate", "k", "q", "v"], "steps": [8, 16, 100]}
    assert plain_config(given) == expected | {"f": "Jitter"}
    assert plain_args(given) == expected | {"f": plain_args({"f": Jitter()})["f"]}
    assert plain_args(given)["f"].endswith("Jitter object>")


def test_omegaconf_keeps_missing_values_and_calls_no_resolver():
    calls = []
    OmegaConf.register_new_resolver("draw", lambda: calls.append(1), replace=True)
    given = {"a": {"b": 2}, "c": "${a.b}", "d": ["x${c}", "???"], "e": "${draw:}", "f": "${f}"}
    assert plain_args(OmegaConf.create(given)) == given | {"c": 2, "d": ["x2", "???"]}
    assert calls == []


def test_absl_gives_the_scripts_flags_and_only_those_of_its_own_that_are_set():
    source = """
        from absl import app, flags
        import explog
        flags.DEFINE_float("rate", 0.3, "")
        flags.DEFINE_integer("steps", 1, "", short_name="s")
        app.run(lambda argv: explog.log(a=1))
    """
    write("f.txt", "--verbosity=1")
    explog("run", "--name", "e", write("t.py", source), "-s", "2", "--flagfile=f.txt")
    record = record_of(Path("e.log"))
    assert record.args == {"rate": 0.3, "steps": 2, "verbosity": 1}
    assert list(record.sources) == ["f.txt", "t.py"]


@pytest.mark.skipif(sys.version_info >= (3, 14), reason="Hydra 1.3 itself fails there.")
def test_each_hydra_job_has_its_own_config_command_files_and_ending(monkeypatch):
    monkeypatch.setenv("MY_SERVICE_TOKEN", "DUMMY456789")
    write("conf/config.yaml", "defaults: [{model: a}, _self_]\nlr: 0.1\napi_key: DUMMY123")
    write("conf/model/a.yaml", "width: 2\nonly_a: ${lr}")
    write("conf/model/b.yaml", "width: 3")
    source = """
        import hydra, os, torch
        @hydra.main("conf", "config", version_base=None)
        def main(config):
            print("width", config.model.width, os.environ["MY_SERVICE_TOKEN"])
            model = torch.nn.Linear(config.model.width, 1)
            optimizer = torch.optim.SGD(model.parameters(), config.lr)
            for _ in range(3):
                model(torch.ones(2, config.model.width)).sum().backward()
                optimizer.step()
            assert config.model.width == 3, config.api_key
        main()
    """
    explog("run", "--name", "e", write("t.py", source), "-m", "model=a,b", "lr=0.5", status=1)
    first, second = record_of(Path("e.log")), record_of(Path("e-2.log"))
    both = {"lr": 0.5, "api_key": "***"}
    assert first.args == both | {"hydra": {"model": "a"}, "model": {"width": 2, "only_a": 0.5}}
    assert second.args == both | {"hydra": {"model": "b"}, "model": {"width": 3}}
    groups = json.loads(explog("ls", "--group-by", "model", "--json").stdout)
    assert sorted(group["args"]["hydra.model"] for group in groups) == ["a", "b"]
    assert second.command[1:] == ["t.py", "model=b", "lr=0.5"]
    assert {"t.py", "conf/config.yaml", "conf/model/b.yaml"} <= set(second.sources)
    for log, width in (("e.log", 2), ("e-2.log", 3)):
        output = explog("show", log, "--output").stdout.splitlines()
        assert [line for line in output if line.startswith("width")] == [f"width {width} ***"]
    ends = [events(log, "end")[0] for log in ("e.log", "e-2.log")]
    assert [end["status"] for end in ends] == ["failed", "finished"]
    assert ends[0]["traceback"].endswith("AssertionError: ***\n")
    assert "DUMMY" not in all_kept_text()


def test_a_section_of_which_wandb_makes_text_is_no_second_setting():
    write("conf.yaml", "optim:\n  lr: 0.5\n")
    source = """
        import hydra, wandb
        @hydra.main(config_path=".", config_name="conf", version_base=None)
        def main(cfg):
            wandb.init(config=dict(cfg), mode="disabled")
        main()
    """
    explog("run", "--name", "e", write("t.py", source))
    assert record_of(Path("e.log")).args == {"optim": {"lr": 0.5}}


def test_each_of_optunas_trials_has_its_own_settings():
    source = """
        import optuna, torch
        def objective(trial):
            depth = trial.suggest_int("depth", 1, 2)
            widths = [trial.suggest_int(f"width{i}", 1, 9) for i in range(depth)]
            model = torch.nn.Linear(1, sum(widths))
            optimizer = torch.optim.SGD(model.parameters(), 0.1)
            for _ in range(5):
                optimizer.zero_grad()
                model(torch.ones(2, 1)).sum().backward()
                optimizer.step()
            return 0
        study = optuna.create_study()
        for params in TRIALS:
            study.enqueue_trial(params)
        study.optimize(objective, n_trials=3)
        objective(optuna.trial.FixedTrial({"depth": 1, "width0": 9}))
    """
    trials = [{"depth": 2, "width0": 3, "width1": 4}, *({"depth": 1, "width0": n} for n in (5, 6))]
    explog("run", "--name", "e", write("t.py", source.replace("TRIALS", str(trials))))
    logs = "e.log", "e-2.log", "e-3.log"
    assert [record_of(Path(log)).args for log in logs] == [{"trial": each} for each in trials]
    assert record_of(Path("e-4.log")).args == {}


def test_what_wandb_lightning_and_the_trainer_are_given():
    source = """
        import argparse, lightning, torch, transformers, wandb
        parser = argparse.ArgumentParser()
        parser.add_argument("--body", default="small")
        parser.parse_args()
        wandb.init(config={"size": 1, "password": "DUMMY123"}, mode="disabled")
        wandb.config.update({"later": 2})
        wandb.config = {"assigned": 3, "api_key": "DUMMY789"}
        class Model(lightning.LightningModule):
            def __init__(self, body, rate, words, hidden, pin="DUMMY123"):
                super().__init__()
                self.save_hyperparameters(ignore="hidden")
        model = Model(torch.nn.Linear(1, 1), 0.5, list(range(1000)), 3)
        assert model.hparams.rate == 0.5
        given = transformers.TrainingArguments("out", learning_rate=0.25, hub_token="DUMMY456")
        transformers.Trainer(torch.nn.Linear(1, 1), given)
    """
    assert "not recorded" not in explog("run", "--name", "e", write("t.py", source)).stderr
    args = record_of(Path("e.log")).args
    expected = {"size": 1, "later": 2, "assigned": 3, "rate": 0.5, "words": "list"}
    expected |= {"body": "small", "hparams.body": "Linear"}
    expected |= {"learning_rate": 0.25, "lr_scheduler_type": "linear", "hub_token": "***"}
    assert {key: args.get(key) for key in expected} == expected
    assert "hidden" not in args
    assert "DUMMY" not in all_kept_text()


def test_a_run_without_an_option_shows_its_constant_and_no_list_of_results():
    source = """
        import sys, explog
        rate = 0.5
        scores = []
        scores.append(len(sys.argv))
        explog.log(loss=1)
    """
    explog("run", "--name=a", write("t.py", source))
    explog("run", "--name=b", "t.py", "--rate=0.25")
    assert differing_in(".") == {"rate": [0.5, 0.25]}
    assert "scores" not in Path("a.log").read_text()


def test_overrides_of_a_file_are_not_also_kept_as_a_list():
    write("config.yaml", "SOLVER:\n  LR: 0.1\nwidth: 8\n")
    for given, expected in {
        "SOLVER.LR 0.5 KD.T 4": {"SOLVER": {"LR": 0.5}, "width": 8, "KD.T": 4},
        "width=16": {"SOLVER": {"LR": 0.1}, "width": 16},
        "AAPL MSFT": {"SOLVER": {"LR": 0.1}, "width": 8, "more": ["AAPL", "MSFT"]},
    }.items():
        assert merged(f"--config config.yaml {given}", {"more": given.split()}) == expected


def test_overrides_in_small_letters_are_known_by_the_files_keys():
    write("config.yaml", "{train: {lr: 0.1}, seed: 1}")
    for name, given, expected in (
        ("more", "train.lr 0.5 seed 2", {"train": {"lr": 0.5}, "seed": 2}),
        ("options", "seed 2", {"train": {"lr": 0.1}, "seed": 2}),
        ("more", "a.txt b.txt", {"train": {"lr": 0.1}, "seed": 1, "more": ["a.txt", "b.txt"]}),
    ):
        assert merged(f"--config config.yaml {given}", {name: given.split()}) == expected


def test_the_score_of_an_earlier_fold_is_no_setting():
    for name, n in (("a", 1), ("b", 2)):
        source = f"import explog\ntest_acc = 0.{n}\nval_split = 0.{n}\nexplog.log(loss=1)"
        explog("run", "--name", name, write("t.py", source))
    assert differing_in(".") == {"val_split": [0.1, 0.2]}


def test_a_number_that_the_parser_left_as_text_is_one_setting_with_wandbs():
    source = """
        import argparse, explog, wandb
        parser = argparse.ArgumentParser()
        parser.add_argument("--alpha")
        wandb.init(mode="disabled", config={"alpha": float(parser.parse_args().alpha)})
        explog.log(loss=1)
    """
    explog("run", "--name=e", write("t.py", source), "--alpha=2.5")
    assert summary("e.log")["args"] == {"alpha": 2.5}


def test_a_second_name_is_the_scripts():
    explog("run", "--name=e", write("t.py", "import explog; explog.log(loss=1)"), "--name", "own")
    assert summary("e.log")["args"] == {"name": "own"}


def test_ls_names_the_model_and_takes_no_record_for_a_setting():
    source = """
        import torch
        model = torch.nn.{0}(2, 2)
        best_step = 0
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        best_step = {1}
        model(torch.ones(3, 2)).sum().backward()
        optimizer.step()
    """
    for name in "Linear", "RNNCell":
        explog("run", "--name", name, write("t.py", source.format(name, len(name))))
    assert differing_in(".") == {"model": ["Linear", "RNNCell"], "parameters": [6, 12]}
