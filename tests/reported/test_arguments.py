import json
import textwrap
from pathlib import Path

import pytest

from explog.logging_core.runs.settings import guess_args
from support import python, write

PRELUDE = """
import atexit, json, pathlib
from explog.logging_core.patching import Patches
from explog.logging_core.hooks import config, table
from explog.logging_core.log.values import plain_args
found = {}
parsers = config.Parsers(lambda args, *more: found.update(plain_args(args)), ["--name"])
Patches().apply(table.of_parsers(parsers))
atexit.register(lambda: pathlib.Path("found.json").write_text(json.dumps(found)))
import argparse, sys
parser = argparse.ArgumentParser()
"""


def parse(source, *words, status=0):
    """Return the arguments that were reported, and stderr."""
    result = python(write("script.py", PRELUDE + textwrap.dedent(source)), *words, status=status)
    return json.loads(Path("found.json").read_text()), result.stderr


def test_argparse_gives_defaults_and_subcommands_and_masks_secrets():
    source = """
        parser.add_argument("--api-key")
        parser.add_argument("--max-tokens", type=int)
        fit = parser.add_subparsers(dest="command").add_parser("fit")
        fit.add_argument("--out", type=pathlib.Path, default="runs")
        assert parser.parse_args().api_key == "DUMMY123"
    """
    assert parse(source, "--api-key", "DUMMY123", "--max-tokens", "512", "fit") == (
        {"api_key": "***", "max_tokens": 512, "command": "fit", "out": "runs"},
        "",
    )


def test_a_second_parser_may_take_what_the_first_left():
    source = """
        first = argparse.ArgumentParser()
        first.add_argument("--config")
        parser.add_argument("--lr", type=float)
        parser.parse_intermixed_args(args=first.parse_known_args(sys.argv[1:])[1])
    """
    assert parse(source, "--lr", "0.5", "--config", "a")[0] == {"config": "a", "lr": 0.5}
    assert parse(source, "--config", "a")[0] == {"config": "a", "lr": None}


def test_a_files_options_count_if_they_are_parsed_onto_the_command_lines():
    source = """
        parser.add_argument("--config")
        parser.add_argument("--lr", type=float, default=1)
        parser.parse_args(["--lr", "0.5"], argparse.Namespace(**vars(parser.parse_args())))
    """
    assert parse(source, "--config", "a")[0] == {"config": "a", "lr": 0.5}


def test_parses_of_other_words_are_left_out():
    source = """
        parser.add_argument("--lr", type=float, default=1)
        parser.parse_args()
        parser.parse_args([])
        other = argparse.ArgumentParser()
        other.add_argument("--name")
        other.parse_args(["--name", "x"])
        other.parse_args(word for word in ["--name", "x"])
    """
    assert parse(source, "--lr", "0.5") == ({"lr": 0.5}, "")


def test_an_empty_command_line_counts_for_the_script_but_not_for_a_library():
    write(
        "site-packages/library.py",
        """
        import argparse
        parser = argparse.ArgumentParser()
        parser.add_argument("--internal")
        parser.parse_args([])
        """,
    )
    source = """
        sys.path.append("site-packages")
        import library
        parser.add_argument("--lr", default=1)
        parser.parse_args(sys.argv[1:])
    """
    assert parse(source)[0] == {"lr": 1}


def test_click_gives_the_group_and_its_command():
    source = """
        import click
        @click.group()
        @click.option("--pin", hide_input=True)
        def main(pin): assert pin == "4711"
        @main.command()
        @click.option("--lr", default=0.5)
        @click.option("--resume")
        @click.argument("data", nargs=-1)
        def fit(**options): click.Command("x", params=[click.Option(["-n"])]).main(["-n", "1"])
        main()
    """
    assert parse(source, "--pin", "4711", "fit", "a", "b") == (
        {"pin": "***", "lr": 0.5, "resume": None, "data": ["a", "b"]},
        "",
    )


def test_typer_is_read_like_click():
    source = """
        import typer
        def main(lr: float = 0.5, epochs: int = 1): pass
        typer.run(main)
    """
    assert parse(source, "--epochs", "3") == ({"lr": 0.5, "epochs": 3}, "")


def test_fire_gives_the_arguments_of_a_class_and_its_method():
    source = """
        import fire
        class Job:
            def __init__(self, seed=1): pass
            def fit(self, size, api_key, lr=0.1, steps=5, *, amp=False, clip=1, **more): pass
        fire.Fire(Job)
    """
    expected = {"seed": 1, "size": "small", "api_key": "***", "lr": 0.02, "steps": 5}
    expected |= {"amp": False, "clip": 2, "other": 3}
    words = ["fit", "small", "DUMMY123", "--lr=0.02", "--clip=2", "--other=3"]
    assert parse(source, *words) == (expected, "")


@pytest.mark.parametrize(
    ("source", "status"),
    [
        ('parser.add_argument("--name"); parser.parse_args(); parser.parse_args()', 0),
        ('parser.add_argument("-n", "--name", required=True); parser.parse_args()', 2),
        ('import click; click.Command("x", params=[click.Option(["--name"], required=True)])()', 2),
    ],
)
def test_one_hint_when_explog_took_an_option_of_the_script(source, status):
    _, stderr = parse(source, status=status)
    assert stderr.count("explog:") == 1
    assert "-- --name VALUE" in stderr


def test_a_fault_costs_one_warning_and_not_the_parse():
    source = """
        found = None  # Reporting now raises.
        parser.add_argument("--lr", default=1)
        assert parser.parse_args().lr == parser.parse_args().lr == 1
    """
    _, stderr = parse(source)
    assert stderr.startswith("explog: the script's arguments are not captured (AttributeError")
    assert stderr.count("\n") == 1


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("conf.py --batch_size=12 --compile=False", {"batch_size": 12, "compile": False}),
        ("--max-tokens 512 --amp -lr 1e-3", {"max_tokens": 512, "amp": True, "lr": 0.001}),
        ("lr=0.1 +model.depth=4 tag=", {"lr": 0.1, "model.depth": 4, "tag": ""}),
        ("--shift -1.5 --sizes 1 2 -- rest", {"shift": -1.5, "sizes": [1, 2]}),
        ("--id 007 --day 2031_01 --clip inf", {"id": "007", "day": "2031_01", "clip": "inf"}),
        ("--api-key DUMMY123 hf_token=DUMMY456", {"api_key": "***", "hf_token": "***"}),
        ("--password DUMMY789== --secret -DUMMY0", {"password": "***", "secret": "***"}),
        ("", {}),
    ],
)
def test_arguments_are_guessed_without_a_parser(line, expected):
    assert guess_args(line.split()) == expected
