"""What `explog.Image` and its kin are given comes back from `explog show --media` as expected."""

import csv
import io
import shutil
import stat
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
import torch
from click.testing import CliRunner

import explog
from explog import Histogram, Image, ModelTrainerLog, Table, Text
from explog.cli import rm, show
from explog.logging_core.active import media as bounds
from explog.logging_core.analysis.loading import load
from support import events, python, rows, summary
from support.sinks import Log


def logged(*steps, first=1, **options):
    with ModelTrainerLog("e", {}, filename="e.log", **options) as log:
        for step, values in enumerate(steps, first):
            log.log(8 * step, step, {"loss": 1 / step, **values})
    return load(Path("e.log")).media


def pixels(data, **options):
    (item,) = logged({"x": Image(data, **options)})["x"].items
    return np.asarray(PIL.Image.open(item.path))


def written(log="e.log", folder="out"):
    result = CliRunner().invoke(show.command, [log, "--media", folder], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return sorted(str(p.relative_to(folder)) for p in Path(folder).rglob("*") if p.is_file())


def stored():
    return list(Path(".explog").glob("runs/*/media*/*"))


def steps(series):
    return [item.step for item in series.items]


RGB = np.random.default_rng(0).integers(0, 256, (5, 7, 3), dtype=np.uint8)
RGB[0, 0] = 0, 128, 255
CHW = torch.tensor(RGB).permute(2, 0, 1)


@pytest.mark.parametrize(
    "data",
    [
        *(RGB, RGB / 255, RGB.astype(float), RGB.astype(int), RGB.tolist(), CHW.numpy()),
        RGB.astype(">f4"),
        *(CHW, CHW / 255, CHW / 127.5 - 1, CHW[None], torch.tensor(RGB), (CHW / 255).half()),
        *((CHW / 255).requires_grad_(), (CHW - 120.0) / 50, PIL.Image.fromarray(RGB), [CHW]),
    ],
)
def test_any_layout_type_and_range_gives_the_same_picture(data):
    assert (pixels(data) == RGB).all()


def test_an_overshoot_is_clipped_nan_is_black_and_a_given_range_holds():
    data = torch.tensor([[-0.1, 0.5], [1.1, torch.nan]])
    assert pixels(data).tolist() == [[0, 128], [255, 0]]
    assert pixels(data.bfloat16(), value_range=(-1, 3))[0, 1] == 96
    assert pixels(data > 0).tolist() == [[0, 255], [255, 0]]


def test_a_pil_image_of_floats_is_scaled_as_an_array_is():
    assert pixels(PIL.Image.fromarray(np.float32([[0, 0.5, 1]]))).tolist() == [[0, 128, 255]]


def test_a_batch_becomes_a_grid_as_in_torchvision():
    grid = pixels(torch.arange(1, 11, dtype=torch.uint8).view(10, 1, 1, 1).expand(10, 1, 5, 6))
    expected = np.zeros((2 + 2 * 7, 2 + 8 * 8))
    for n in range(10):
        top, left = 2 + n // 8 * 7, 2 + n % 8 * 8
        expected[top : top + 5, left : left + 6] = n + 1
    assert (grid == expected).all()


def test_a_figure_is_drawn_and_a_file_is_kept_as_it_is_and_as_private():
    from matplotlib.figure import Figure

    assert pixels(Figure((2, 1), dpi=50)).shape[:2] == (50, 100)
    PIL.Image.fromarray(RGB).save("own.jpg")
    Path("own.jpg").chmod(0o600)
    (item,) = logged({"x": Image("own.jpg")})["x"].items
    assert written() == ["index.csv", "x/step_0000001.jpg"]
    for copy in (item.path, Path("out/x/step_0000001.jpg")):
        assert copy.read_bytes() == Path("own.jpg").read_bytes()
        assert stat.S_IMODE(copy.stat().st_mode) == 0o600


def test_the_data_is_copied_at_once_and_neither_it_nor_the_random_state_changes():
    data, state = torch.full((4, 4), 1.0), torch.get_rng_state()
    values = {"x": Image(data), "h": Histogram(data)}
    assert (data == 1).all() and torch.equal(state, torch.get_rng_state())
    data.zero_()
    media = logged(values)
    assert np.asarray(PIL.Image.open(media["x"].items[0].path)).min() == 255
    assert media["h"].items[0].value == {"edges": [0.5, 1.5], "counts": [16]}


@pytest.mark.parametrize("convert", [list, np.array, torch.tensor])
def test_a_histogram_counts_as_numpy_does(convert):
    values = np.random.default_rng(1).normal(size=1000).astype("float32").astype(float)
    (item,) = logged({"h": Histogram(convert([*values.tolist(), np.inf, np.nan]))})["h"].items
    counts, edges = np.histogram(values, 64)
    assert item.value["counts"] == counts.tolist()
    assert item.value["edges"] == pytest.approx(edges, abs=1e-4)


def test_what_is_unfit_gets_one_warning_and_the_row_is_kept(capsys):
    Path("notes.png").write_text("no picture")
    unfit = [torch.ones(5), torch.ones(2, 5, 8, 8), "none.png", "notes.png", None, np.ones((0, 3))]
    values = {f"x{n}": Image(data) for n, data in enumerate([*unfit, np.array([["a"]])])}
    values |= {"h": Histogram([]), "t": Table(["a"], [[1, 2]])}
    assert logged(values, values) == {}
    assert [row["loss"] for row in rows("e.log")] == [1, 0.5]
    warnings = capsys.readouterr().err.splitlines()
    assert [line.split("'")[1] for line in warnings] == list(values)
    assert "the shape (5,)" in warnings[0]


def test_nothing_needs_numpy_or_pil():
    python(
        "-c",
        "import sys; sys.modules['numpy'] = sys.modules['PIL'] = None\n"
        "import explog, torch\n"
        "values = {'x': explog.Image(torch.eye(8)), 'h': explog.Histogram(torch.eye(8))}\n"
        "explog.ModelTrainerLog('e', {}, filename='e.log').log(1, 1, values)",
    )
    media = load(Path("e.log")).media
    assert (np.asarray(PIL.Image.open(media["x"].items[0].path)) == 255 * np.eye(8)).all()
    assert sum(media["h"].items[0].value["counts"]) == 64


def test_all_kinds_are_listed_and_written_out_with_text_as_text():
    table = Table(["q", "a"], [["=1+1", torch.tensor(2)], {"q": "b,\nc"}])
    values = {"../x": [Image(RGB, "one"), Image(CHW)], "in": {"story": Text("é\n")}, "t": table}
    logged(values, {"h": Histogram([1, 1])})
    assert summary("e.log")["media"]["../x"] == {"kind": "image", "count": 2, "last_step": 1}
    assert written() == [
        *["__/x/step_0000001.png", "__/x/step_0000001_00001.png", "h/step_0000002.csv"],
        *["in/story/step_0000001.txt", "index.csv", "t/step_0000001.csv"],
    ]
    assert Path("out/in/story/step_0000001.txt").read_text() == "é\n"
    cells = csv.reader(io.StringIO(Path("out/t/step_0000001.csv").read_text()))
    assert list(cells) == [["q", "a"], ["'=1+1", "2"], ["b,\nc", ""]]
    assert '"../x",1,"one"' in Path("out/index.csv").read_text()


def test_secrets_are_masked(monkeypatch):
    monkeypatch.setenv("MEDIA_API_KEY", secret := "Zq81kfjw0PPaa7x")
    table = Table(["password", "note"], [["plain-words-77", secret]])
    logged({"s": Text(f"use {secret}"), "x": Image(RGB, secret), "t": table})
    assert secret not in Path("e.log").read_text()
    assert "plain-words" not in Path("e.log").read_text()
    assert events("e.log", "media")[0]["value"] == "use ***"


def numbered(count, first=1):
    return [{"x": Image(np.uint8([divmod(n, 256)]))} for n in range(first, first + count)]


def test_a_long_series_is_thinned_evenly_also_across_segments():
    series = logged(*numbered(1100))["x"]
    assert steps(series) == [*range(1, 1100, 4), 1100]
    assert len(stored()) == len(series.items)
    assert "x (1 in 4)" in summary("e.log")["notes"][-1]
    series = logged(*numbered(1000, 1101), first=1101, append=True)["x"]
    assert steps(series) == [*range(1, 2100, 8), 2100]
    assert sorted(stored()) == sorted(item.path for item in series.items)


def test_a_full_run_thins_its_largest_series(monkeypatch):
    monkeypatch.setattr(bounds, "MAX_PICTURE_BYTES", 30_000)
    noise = np.random.default_rng(0).random((100, 32, 32))
    media = logged(*({"big": Image(x), "small": Image(x[:2, :2])} for x in noise))
    assert sum(path.stat().st_size for path in stored()) <= 30_000
    assert steps(media["big"]) == [*range(1, 100, 8), 100]
    assert steps(media["small"]) == list(range(1, 101))


def test_redone_steps_lose_their_media_and_a_count_that_restarts_goes_on():
    logged(*[{"s": Text("old")}] * 5)
    items = logged({"s": Text("new")}, {}, first=4, append=True)["s"].items
    assert [(item.step, item.value) for item in items] == [
        *[(1, "old"), (2, "old"), (3, "old"), (4, "new")]
    ]
    with ModelTrainerLog("f", {}, filename="f.log") as log:
        for n in range(9):
            log.log(8 * (n + 1), n % 3 + 1, {"loss": 1.0})
            explog.log(s=Text("") if n % 3 == 0 else None)
    assert steps(load(Path("f.log")).media["s"]) == [1, 4, 7]


def test_a_copied_log_opens_without_its_pictures_and_rm_frees_them():
    logged({"x": Image(RGB), "s": Text("kept")})
    Path("away").mkdir()
    shutil.copy("e.log", "away")
    assert summary("away/e.log")["media"]["x"]["count"] == 1
    assert written("away/e.log") == ["index.csv", "s/step_0000001.txt"]
    assert stored()
    assert CliRunner().invoke(rm.command, ["e.log", "--yes"]).exit_code == 0
    assert stored() == []


def test_an_edited_event_names_no_file_outside_the_store():
    Path("own.png").write_text("private")
    (store := Path(".explog/runs/e_1/media")).mkdir(parents=True)
    (store / f"{'a' * 32}.png").symlink_to(Path("own.png").absolute())
    log = Log().steps(1, 2)
    for file in ("../../../../own.png", str(Path("own.png").absolute()), f"{'a' * 32}.png", 7):
        log.event("media", name="x", kind="image", step=1, file=file)
    for kind in ("histogram", "text", "table"):
        log.event("media", name=kind, kind=kind, step=1, value={"counts": [1], "rows": [3, [{}]]})
    assert [item.path for item in load(log.path).media["x"].items] == [None] * 4
    assert not any("png" in name for name in written())
