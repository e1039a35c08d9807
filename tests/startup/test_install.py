"""Installs the package outside the checkout and trains with it. `make test-install` runs these."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.install

CHECKOUT = Path(__file__).parents[2]
EXAMPLE = re.search(r"```python\n(.*?)```", (CHECKOUT / "README.md").read_text(), re.DOTALL)[1]
OTHER_PYTHON = "python3.12" if sys.version_info < (3, 12) else "python3.11"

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

def example_loss(device):
    torch.manual_seed(0)
    exec(sys.argv[1].replace('"tpu"', repr(device)), names := {})
    assert names["loss"].device.type == device
    return names["loss"].item()

torch.testing.assert_close(example_loss("tpu"), example_loss("cpu"), rtol=0, atol=1e-5)
assert not torch.tpu.stats()["fallbacks"]
print(torch.__version__)
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Commands share one cache, so pip builds a commit once for each Python."""
    folder = tmp_path_factory.mktemp("home")
    dropped = ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE")  # pip compiles nothing, so imports must
    variables = {name: value for name, value in os.environ.items() if name not in dropped}
    variables["XDG_CACHE_HOME"] = str(folder / "cache")

    def run(*command):
        result = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
        return result

    yield run
    shutil.rmtree(folder)  # gigabytes, which pytest would keep


@pytest.fixture(scope="module")
def git_url(run):
    """This names the last commit, not the working tree."""
    commit = run("git", "-C", CHECKOUT, "rev-parse", "HEAD").stdout.strip()
    return f"git+{CHECKOUT.as_uri()}@{commit}"


@pytest.fixture(scope="module")
def wheel(run, tmp_path_factory):
    """Built from the source distribution, so that both are tested."""
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, CHECKOUT)
    (path,) = folder.glob("*.whl")
    return path


class Environment:
    """A new virtual environment that holds one release of PyTorch."""

    def __init__(self, run, folder, python, release):
        self._run, self._tools, self._release = run, folder / "bin", release
        run(python, "-m", "venv", folder)
        self.pip("install", "--no-compile", f"torch=={release}")

    def pip(self, *arguments):
        self._run(self._tools / "pip", *arguments)

    def train_with(self, *package):
        """Installs it, trains and removes it. Returns how often the bridge was rebuilt."""
        self.pip("install", "--no-compile", *package)
        result = self._run(self._tools / "python", "-c", TRAIN, EXAMPLE)
        version = result.stdout.splitlines()[-1]
        assert version.startswith(self._release), "the install replaced PyTorch"
        assert "No problem found" in self._run(self._tools / "torchtpu", "info").stdout
        self.pip("uninstall", "--yes", "torchtpu")
        return result.stderr.count(f"building the bridge for PyTorch {self._release}")


@pytest.fixture
def environment(run, tmp_path):
    yield lambda python, release: Environment(run, tmp_path / "venv", python, release)
    shutil.rmtree(tmp_path / "venv", ignore_errors=True)


def test_the_torch_that_pip_builds_against(environment, wheel, git_url):
    usual = environment(sys.executable, "2.13.0")
    assert usual.train_with(wheel) == 0
    assert usual.train_with(git_url) == 0


def test_the_newest_torch_rebuilds_the_bridge_once(environment, wheel, git_url):
    newest = environment(sys.executable, "2.16.0")
    assert newest.train_with(wheel) == 1
    assert newest.train_with(git_url) == 0, "the same source was built again"


def test_building_against_the_oldest_torch_under_the_other_python(environment, git_url, tmp_path):
    assert shutil.which(OTHER_PYTHON), f"put {OTHER_PYTHON} on the PATH"
    oldest = environment(OTHER_PYTHON, "2.11.0")
    oldest.pip("install", "scikit-build-core", "xla-cpu-pjrt==0.0.1")
    assert oldest.train_with("--no-build-isolation", git_url) == 0
    oldest.pip("wheel", "--no-build-isolation", "--no-deps", "--wheel-dir", tmp_path, git_url)
    assert oldest.train_with(*tmp_path.glob("*.whl")) == 0
