"""The docs' examples run and print what the docs show, and their links lead somewhere.

- A page's `python` blocks run as one program, and its `sh` blocks as one script.
- A comment after `print(...)` is the line that it prints. `...` stands for any text.
- A block that begins with `$ ` and shows output is a transcript. Its commands must print its words.
  Figures may differ, and so may what the machine's speed decides, such as the verdict after a `●`.
"""

import os
import re
import shutil
import sys
from pathlib import Path

import pytest

from support import ROOT, SAMPLES, execute, python, write

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

# It follows the lines in which train.py parses its arguments.
TRAINING_WITHOUT_TORCH = """
import explog
for step in range(1, 41):
    explog.step(samples=args.batch_size)
    explog.log(loss=1 / step)
print("val_acc", args.lr)
"""
TRAINING_UNTIL_STOPPED = """
import itertools, time, torch
model = torch.nn.Linear(1, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for step in itertools.count(1):
    optimizer.zero_grad()
    model(torch.full((16, 1), 1.0 if step <= 20 else torch.nan)).square().mean().backward()
    optimizer.step()
    time.sleep(0.01)
"""
SWEEP = """
for lr in 0.003 0.01; do for size in 256 512 1024; do
    explog run train.py --name run$((n += 1)) --lr $lr --batch-size $size --checkpoint run$n.pt
done; done
"""
# The runs that a transcript may name without making them.
RUNS = {"exp1": "", "exp2": "--lr 0.01", "base": "--batch-size 128", "bigger": ""}

FIGURE = re.compile(r"\d{8}_\w+|[-+]?\d[\d,.]*(e[-+]\d+)?( ?([nµm]?s|min|m|h|[kMGT]?(B|FLOP))\b)?")
BARS = re.compile("[\u2581-\u258f]")
# Lines, and the items of a labelled list, may come in any order, since the slowest comes first.
PIECES = re.compile(r"\n| · |  (?=.* · )|\.\.\.")
SPEED_DECIDES = re.compile(r"^(●|Start-up |Resources ).*(\n  .*)*", re.MULTILINE)


def blocks(page, language):
    found = re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
    return [text for tag, text in found if re.fullmatch(language, tag)]


def transcripts():
    for page in PAGES:
        for number, text in enumerate(blocks(page, "(console)?")):
            commands = re.findall(r"^\$ (.*)", text, re.MULTILINE)
            shown = re.sub(r"(?m)^\$ .*", "", text)
            if text.startswith("$ ") and shown.strip():
                yield pytest.param("\n".join(commands), shown, id=f"{page.name}-{number}")


def words_of(output):
    """Leave out what a faster machine, or a table's other widths, would change."""
    lines = BARS.sub("", output).splitlines()
    masked = (line if line.isdigit() else FIGURE.sub("#", line) for line in lines)
    return f" {' '.join(' '.join(masked).split())} "


def shell(script, options="-ec"):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    result = execute("sh", options, script, env=os.environ | {"PATH": path})
    assert "Traceback" not in result.stderr
    return result.stdout + result.stderr


def replace_training(loop):
    parsing = re.findall(r"^ +(.*\bparser\b.*)", Path("train.py").read_text(), re.MULTILINE)
    write("train.py", "\n".join(["import argparse", *parsing, loop]))


def pages_with(language):
    return pytest.mark.parametrize(
        "page", [page for page in PAGES if blocks(page, language)], ids=lambda page: page.name
    )


@pytest.fixture
def _among_the_samples():
    shutil.copytree(SAMPLES, ".", dirs_exist_ok=True)
    script = Path("train.py")
    script.write_text(script.read_text().replace("default=160_000", "default=4_000"))


@pages_with("python")
@pytest.mark.usefixtures("_among_the_samples")
def test_python_examples_print_what_their_comments_say(page):
    program = "\n".join(blocks(page, "python"))
    result = python(write("example.py", program))
    assert "Traceback" not in result.stderr
    printed = iter(result.stdout.splitlines())
    for shown in re.findall(r"^ *print\(.*\)  # (.*)", program, re.MULTILINE):
        pattern = ".*".join(map(re.escape, shown.split("...")))
        assert any(re.fullmatch(pattern, line) for line in printed), (shown, result.stdout)


@pages_with("sh")
@pytest.mark.usefixtures("_among_the_samples")
def test_shell_examples_run(page):
    if page.name != "guide.md":  # The guide trains for real. The others spare seconds a run.
        replace_training(TRAINING_WITHOUT_TORCH)
    if saved := re.search(r"Save it as `(.*?)`", page.read_text()):
        write(saved[1], blocks(page, "python")[0])
    shell("\n".join(blocks(page, "sh")))


@pytest.mark.parametrize(("commands", "shown"), list(transcripts()))
@pytest.mark.usefixtures("_among_the_samples")
def test_transcripts_show_what_their_commands_print(commands, shown):
    Path("exp1.log").unlink()
    if "--stop-on" in commands:
        replace_training(TRAINING_UNTIL_STOPPED)
    elif "explog ls" in commands:
        replace_training(TRAINING_WITHOUT_TORCH)
        shell(SWEEP)
    elif "explog run" not in commands:
        for name in RUNS.keys() & set(re.findall(r"\w+", commands)):
            shell(f"explog run train.py --name {name} {RUNS[name]}")
    output = shell(commands, "-c")  # One that fails on purpose may be followed by `echo $?`.
    pieces = PIECES.split(SPEED_DECIDES.sub("", shown))
    untrue = [each for each in pieces if each.strip() and words_of(each) not in words_of(output)]
    assert not untrue, output


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []
