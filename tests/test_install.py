"""Installs the package outside the checkout and trains with it. `make test-install` runs these."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.install

CHECKOUT = Path(__file__).parent.parent

TRAIN = """
import sys, torch

def train(device):
    torch.manual_seed(0)
    inputs = torch.randn(512, 20)
    data = torch.utils.data.TensorDataset(inputs, (inputs.sum(1) > 0).long())
    layers = torch.nn.Linear(20, 64), torch.nn.ReLU(), torch.nn.Linear(64, 2)
    model = torch.nn.Sequential(*layers).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    for x, y in torch.utils.data.DataLoader(data, batch_size=64):
        loss = torch.nn.functional.cross_entropy(model(x.to(device)), y.to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        yield loss.item()

torch.testing.assert_close(list(train("tpu")), list(train("cpu")), rtol=0, atol=1e-5)
assert torch.tpu.stats()["launches"] >= 8 and torch.tpu.__file__.startswith(sys.prefix)
print(torch.__version__)
"""


def run(*command, folder):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    environment["XDG_CACHE_HOME"] = str(folder / "cache")
    result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from the source distribution, so that both are tested."""
    folder = tmp_path_factory.mktemp("wheel")
    run(
        sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, CHECKOUT, folder=folder
    )
    (path,) = folder.glob("*.whl")
    return path


@pytest.fixture
def install_and_train(tmp_path):
    """Returns what the training script wrote to standard error."""

    def install_and_train(package, torch_version):
        tools = tmp_path / "venv/bin"
        run(sys.executable, "-m", "venv", "venv", folder=tmp_path)
        for requirement in (f"torch=={torch_version}", package):
            run(tools / "pip", "install", "--no-compile", requirement, folder=tmp_path)
        result = run(tools / "python", "-c", TRAIN, folder=tmp_path)
        assert result.stdout.startswith(torch_version), "the install replaced PyTorch"
        assert "No problem found" in run(tools / "torchtpu", "info", folder=tmp_path).stdout
        return result.stderr

    yield install_and_train
    shutil.rmtree(tmp_path / "venv", ignore_errors=True)  # gigabytes, which pytest would keep


def test_wheel(wheel, install_and_train):
    assert "building the bridge" not in install_and_train(wheel, "2.13.0")


def test_git_url(install_and_train):
    """This installs the last commit, not the working tree."""
    assert "building the bridge" not in install_and_train(f"git+{CHECKOUT.as_uri()}", "2.13.0")


def test_wheel_beside_another_torch(wheel, install_and_train):
    assert install_and_train(wheel, "2.14.1").count("building the bridge for PyTorch 2.14.1") == 1
