"""An unedited script's pictures, histograms, text and tables are kept at their steps."""

from pathlib import Path

import PIL.Image

from explog.logging_core.analysis.loading import load
from support import explog, write

LOOP = """
import os, sys, numpy, torch, PIL.Image
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
def train(steps):
    for _ in range(steps):
        optimizer.zero_grad(); model(torch.ones(4, 2)).sum().backward(); optimizer.step()
def save(path, level=0):
    os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
    PIL.Image.new("L", (2, 2), level).save(path)
"""


def run(source, *arguments):
    write("loop.py", LOOP)
    result = explog("run", "--name", "e", write("script.py", source), *arguments)
    assert "no longer" not in result.stderr and "could not" not in result.stderr
    return load(Path("e.log")).media, result


def steps(media):
    return {name: [item.step for item in series.items] for name, series in media.items()}


def test_what_a_summary_writer_and_wandb_are_given():
    media, result = run("""
        from loop import *
        import pandas, wandb, matplotlib.pyplot as plt
        from torch.utils.tensorboard import SummaryWriter
        writer, other = SummaryWriter("board/train"), SummaryWriter("board/val")
        writer.add_text("settings", "password: hunter2-hunter2")
        for mode in ("offline", "disabled"):
            wandb.init(mode=mode)
            train(3)
            other.add_images("x", torch.ones(2, 3, 4, 4), 77)
            writer.add_histogram(tag="w", values=torch.linspace(-1, 1, 6400))
            white = numpy.full((4, 4, 3), 255, "uint8")
            wandb.log({
                "a": {"pictures": [wandb.Image(white, caption=c) for c in "12"]},
                "h": wandb.Histogram([1, 2, 2], num_bins=2),
                "t": wandb.Table(["x", "y"], [[wandb.Image(white), 0.5]]),
            })
            axes = plt.figure(figsize=(2, 1)).gca()
            axes.plot([1, 2])
            wandb.log({"plt": plt, "axes": axes, "frame": pandas.DataFrame({"n": [1]})})
            wandb.finish()
    """)
    figures = [*media.pop("logged/plt").items, *media.pop("logged/axes").items]
    assert [PIL.Image.open(item.path).size for item in figures] == [(200, 100)] * 4
    assert media.pop("logged/frame").items[1].value == {"columns": ["n"], "rows": [[1]]}
    assert steps(media) == {
        "logged/train/settings": [0],
        **dict.fromkeys(["logged/val/x", "logged/train/w", "logged/h", "logged/t"], [3, 6]),  # noqa: RUF024
        "logged/a/pictures": [3, 3, 6, 6],
    }
    assert "hunter2" not in media["logged/train/settings"].items[0].value
    assert PIL.Image.open(media["logged/val/x"].items[0].path).size == (8, 4)
    pictures = media["logged/a/pictures"].items
    assert [(i.caption, PIL.Image.open(i.path).size) for i in pictures[1:3]] == [
        *[("2", (4, 4)), ("1", (4, 4))]
    ]
    weights = media["logged/train/w"].items[0].value
    assert (weights["edges"][0], weights["edges"][-1], sum(weights["counts"])) == (-1, 1, 6400)
    assert len(weights["counts"]) == 64 and all(95 <= n <= 105 for n in weights["counts"])
    assert media["logged/h"].items[1].value == {"edges": [1, 1.5, 2], "counts": [1, 2]}
    assert media["logged/t"].items[1].value == {"columns": ["x", "y"], "rows": [["<Image>", 0.5]]}
    assert "logged/a/pictures" in result.stderr


def test_saved_files_form_series_and_data_is_left_alone():
    media, _ = run("""
        from loop import *
        import io, matplotlib.figure, matplotlib.image

        class Cached(torch.utils.data.Dataset):
            def __len__(self): return 2
            def __getitem__(self, n):
                save(f"cache/{n}.png")
                return n

        save("data/prepared.png")
        figure = matplotlib.figure.Figure((1, 1))
        figure.savefig("before")
        for epoch in (1, 2):
            train(2)
            for workers in (0, 1):
                list(torch.utils.data.DataLoader(Cached(), num_workers=workers))
            for path in ("last.png", f"images/{epoch}.jpg", f"val/epoch_{epoch}/last_0.5.png"):
                save(path, epoch)
            with open("opened.png", "wb") as file:
                matplotlib.image.imsave(file, numpy.eye(2))
            figure.savefig(io.BytesIO())
            figure.savefig("before.pdf")
        if os.fork() == 0:
            figure.savefig("child.png")
            os._exit(0)
        os.wait()
        for n in range(1200):
            save(f"score/{n:05}.png", n % 256)
    """)
    found = steps(media)
    assert found.pop("saved/score") == [4] * 301
    assert found == {
        "saved/before": [0],
        "saved/child": [4],
        **{f"saved/{n}": [2, 4] for n in ("last", "images", "val/last", "opened", "before.pdf")},
    }
    versions = [PIL.Image.open(item.path).getpixel((0, 0)) for item in media["saved/last"].items]
    assert versions == [1, 2]
    ends = [media["saved/score"].items[at].caption for at in (0, 1, -1)]
    assert ends == ["score/00000.png", "score/00004.png", "score/01199.png"]


def test_a_resume_drops_the_media_of_the_steps_that_it_abandons():
    source = """
        from loop import *
        import matplotlib.image
        level = 1 + os.path.exists("2.pt")
        matplotlib.image.imsave("start.png", numpy.eye(2))
        if level == 1:
            train(2); save("x.png", 1); torch.save(model.state_dict(), "2.pt")
        else:
            model.load_state_dict(torch.load("2.pt"))
        for _ in range(4 - level):
            train(1); save("x.png", level)
    """
    run(source)
    explog("run", "--name", "e", "--append", "script.py")
    media = load(Path("e.log")).media
    assert steps(media) == {"saved/start": [0, 2], "saved/x": [2, 3, 4]}
    assert [PIL.Image.open(item.path).getpixel((0, 0)) for item in media["saved/x"].items] == [
        *[1, 2, 2]
    ]


def test_a_late_secret_is_masked_and_without_a_snapshot_no_file_is_copied():
    source = """
        import os, explog, matplotlib.image
        word = "Zq81kfjw0" + "PPaa7x"
        explog.log(s=explog.Text(word), t=explog.Table(["a"], [[word]], caption=word))
        matplotlib.image.imsave("x.png", [[0, 1]])
        os.environ["LATE_API_KEY"] = word
    """
    explog("run", "--name", "e", "--no-snapshot", write("script.py", source))
    media = load(Path("e.log")).media
    assert {name: series.items[0].value for name, series in media.items()} == {
        "s": "***",
        "t": {"columns": ["a"], "rows": [["***"]]},
    }
    assert "Zq81" not in Path("e.log").read_text()
