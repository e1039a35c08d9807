"""Runs `torchtpu check` and `torchtpu pilot` on scripts, as a user would."""

import dataclasses
import json
import subprocess
import sys
import textwrap

import pytest

MLP = """
import torch
from torch import nn

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.set_float32_matmul_precision("medium")
model = nn.Sequential(nn.Linear(20, 64), nn.ReLU(), nn.Linear(64, 2)).to(device)
optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
while True:
    x = torch.randn(32, 20).to(device)
    loss = model(x).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
"""


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent.name == "trial":
            item.add_marker(pytest.mark.slow)


@dataclasses.dataclass
class Outcome:
    status: int
    output: str
    errors: str
    report: dict | None
    source: str

    def line_of(self, words):
        (number,) = (i for i, line in enumerate(self.source.splitlines(), 1) if words in line)
        return number


@pytest.fixture
def trial(tmp_path):
    """Takes the command's words before the script, and the script's source."""

    def run(words, source, *arguments):
        source = textwrap.dedent(source).lstrip("\n")
        (tmp_path / "train.py").write_text(source)
        (report := tmp_path / "report.json").unlink(missing_ok=True)
        files = ["--json", report, "--html", "report.html", "train.py", *arguments]
        command = [sys.executable, "-m", "torchtpu", *words.split(), *files]
        ended = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=1500)
        found = json.loads(report.read_text()) if report.exists() else None
        return Outcome(ended.returncode, ended.stdout, ended.stderr, found, source)

    return run
