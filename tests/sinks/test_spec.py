import sys
from pathlib import Path

import pytest

from explog import ModelTrainerLog
from explog.logging_core.delivery.spec import parse_spec
from explog.logging_core.errors import UsageError
from support import write

TYPED = """
    from __future__ import annotations
    import dataclasses, enum, typing
    from pathlib import Path

    class Level(enum.Enum):
        LOW = "low"

    class Methods:
        def set_runtime_args(self, args): ...
        def log(self, row): ...

    @dataclasses.dataclass
    class Typed(Methods):
        channel: str
        count: int = 1
        rate: typing.Optional[float] = None
        loud: bool = True
        out: Path | None = None
        sizes: list[int] = ()
        mode: typing.Literal["a", "b"] = "a"
        level: Level | None = None
        either: str | int = ""
        api_token: int = 0
        unresolved: OnlyForTypeCheckers = 0.5

    class Loose(Methods):
        def __init__(self, retries=3, **extra): ...

    class Half(__import__("explog").ExternalLogger):
        def set_runtime_args(self, args): ...
"""


@pytest.fixture(autouse=True)
def _sink_files():
    write("mine.py", TYPED)
    write("broken.py", "import not_installed")
    write("exits.py", "raise SystemExit(2)")
    Path("taken").touch()


def test_options_are_converted_by_their_annotations(tmp_path):
    text = r"channel=a\,b=c:d,count=3,rate=1e-3,loud=no,out=x/y,sizes=1,sizes=2,mode=b,level=low"
    _, keywords = parse_spec(f"mine.py:Typed:{text},either=7,unresolved=2").load()
    assert keywords.pop("level").name == "LOW"
    expected = {"channel": "a,b=c:d", "count": 3, "rate": 0.001, "loud": False, "sizes": [1, 2]}
    expected |= {"out": tmp_path / "x/y", "mode": "b", "either": 7, "unresolved": 2.0}
    assert keywords == expected


def test_without_annotations_the_default_gives_the_type_and_other_keywords_are_text():
    assert parse_spec("mine.py:Loose:retries=5,any-key=6").load()[1] == {
        "retries": 5,
        "any_key": "6",
    }


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("tensorbord", "did you mean tensorboard"),
        ("WANDB:project=x", "did you mean wandb"),
        ("zzz", "module:Class or file.py:Class"),
        ("", "there is no sink"),
        ("mine.py", "mine.py:Class"),
        ("absent.py:Sink", "there is no file absent.py"),
        ("absent:Sink", "No module named 'absent'"),
        ("broken.py:Sink", "No module named 'not_installed'"),
        ("exits.py:Sink", "cannot import"),
        ("__main__:Sink", "pass an instance"),
        ("mine.py:Tiped", "has no class Tiped; did you mean Typed"),
        ("mine.py:Level", "Level is not a sink"),
        ("mine.py:Half", "it has no method log"),
        ("mine.py:Typed", "channel is missing"),
        ("mine.py:Typed:channel=a,count=x", "count=x must be an integer"),
        ("mine.py:Typed:channel=a,loud=maybe", "true | false"),
        ("mine.py:Typed:channel=a,channel=b", "give it once"),
        ("tensorboard:logdir=x", "did you mean log_dir"),
        ("tensorboard:runs", "not key=value"),
        ("tensorboard:log_dir=taken/runs", "not a writable folder"),
        ("wandb:mode=sideways", "online | offline"),
        ("wandb:project=a/b", "a project has"),
        ("wandb:tags=", "a tag has"),
        ("stdout:every=-1", "0 or more"),
    ],
)
def test_a_bad_spec_is_refused_in_one_line_before_a_log_exists(text, message):
    with pytest.raises(UsageError) as refusal:
        ModelTrainerLog("e", {}, [text])
    assert message in str(refusal.value)
    assert "\n" not in str(refusal.value)
    assert not list(Path().glob("*.log"))


@pytest.mark.parametrize(
    "text", ["mine.py:Typed:api_token=SECRET1", "nosuch:token=SECRET1", "wandb:key=ab,SECRET1"]
)
def test_a_refusal_shows_no_secret(text):
    with pytest.raises(UsageError) as refusal:
        parse_spec(text)
    assert "SECRET1" not in str(refusal.value)


def test_a_spec_prints_as_a_spec_without_its_secrets():
    spec = parse_spec(r"mine.py:Loose:password=ab\,cd,channel=a\,b")
    assert str(spec) == r"mine.py:Loose:password=***,channel=a\,b"
    assert "cd" not in repr(spec).replace(spec.folder, "")


def test_checking_a_spec_neither_builds_the_sink_nor_changes_the_import_path():
    write("eager_sink.py", "from mine import Methods\nclass Sink(Methods):\n def __init__(s): 1/0")
    before = list(sys.path)
    parse_spec("eager_sink:Sink")
    assert sys.path == before
