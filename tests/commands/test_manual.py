"""The manual's examples and the notebooks run, and what the manual points at exists."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from torchtpu._trial.jobs import free_port, launcher_variables

pytestmark = [pytest.mark.slow, pytest.mark.not_strict]

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
NOTEBOOKS = sorted(ROOT.glob("examples/notebooks/*.ipynb"))

# What an example may take to be the reader's own.
GIVEN = """
import torch

def make_model():
    return torch.nn.Linear(8, 2)

def train_step():
    model(x).sum().backward()

model, x, tokens = make_model().to("tpu"), torch.ones(4, 8).to("tpu"), torch.ones(2, 9).long()
"""


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


EXAMPLES = {
    f"{page.stem} {number}": source
    for page in PAGES
    for number, source in enumerate(blocks(page, "python"), 1)
}


@pytest.mark.parametrize("name", EXAMPLES)
@pytest.mark.libtpu
def test_an_example_runs(name, run_script):
    source = EXAMPLES[name]
    if name == "profiling 2":  # it goes on from the first
        source = EXAMPLES["profiling 1"] + source
    is_worker = source.startswith("# torchrun")
    run_script(GIVEN + source, **(launcher_variables(0, 1, free_port()) if is_worker else {}))


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
@pytest.mark.libtpu
def test_a_notebook_runs(path, run_script):
    cells = json.loads(path.read_text())["cells"]
    run_script("\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{path}#{anchor}"


def test_the_commands_that_it_names_exist():
    text = "\n".join(page.read_text() for page in PAGES)
    commands = "\n".join(
        [*re.findall(r"`([^`\n]+)`", text), *(x for page in PAGES for x in blocks(page, "sh"))]
    )
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    targets += [f"bench-{module.stem}" for module in ROOT.glob("bench/*.py")]
    targets += [f"bench-{module.parent.name}" for module in ROOT.glob("bench/*/__main__.py")]
    assert set(re.findall(r"^make ([a-z-]+)", commands, re.MULTILINE)) <= set(targets)
    usage = subprocess.check_output([sys.executable, "-m", "torchtpu", "--help"], text=True)
    named = set(re.findall(r"^torchtpu ([a-z]+)", commands, re.MULTILINE))
    assert named == set(re.findall(r"^    ([a-z]+)", usage, re.MULTILINE))
