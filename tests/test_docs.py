"""The docs' examples run, and their links lead somewhere."""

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
print("val_acc 0.5")
"""


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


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
def test_python_examples_run(page):
    assert "Traceback" not in python(write("example.py", "\n".join(blocks(page, "python")))).stderr


@pages_with("sh")
@pytest.mark.usefixtures("_among_the_samples")
def test_shell_examples_run(page):
    if page.name != "guide.md":  # The guide trains for real. The others spare seconds a run.
        parsing = re.findall(r"^ +(.*\bparser\b.*)", Path("train.py").read_text(), re.MULTILINE)
        write("train.py", "\n".join(["import argparse", *parsing, TRAINING_WITHOUT_TORCH]))
    if saved := re.search(r"Save it as `(.*?)`", page.read_text()):
        write(saved[1], blocks(page, "python")[0])
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    result = execute("sh", "-ec", "\n".join(blocks(page, "sh")), env=os.environ | {"PATH": path})
    assert "Traceback" not in result.stderr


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
