"""`torchtpu serve`, with a stand-in for the engine. tests/ecosystem tries the real ones."""

import json
import os
import subprocess
import sys
import zipfile

import pytest

pytestmark = [pytest.mark.not_strict]

SERVER = """
import importlib.util, json, os, sys
shared = importlib.util.find_spec("torch").origin
print(json.dumps({"words": sys.argv[1:], "prefix": sys.prefix, "torch": shared, **os.environ}))
"""
COMMAND = """
import sys
sys.argv[0] = "torchtpu"
from torchtpu import __main__, _launcher
_launcher.ENGINES["fake"] = type(_launcher.ENGINES["vllm"])([sys.argv.pop(1)], ["fake"])
sys.exit(__main__.main())
"""


@pytest.fixture
def serve(tmp_path):
    def run(*words):
        recipe = f"--no-index --no-deps {tmp_path}/fake-1-py3-none-any.whl"
        own = ["serve", "--engine=fake", f"--install-dir={tmp_path}/engines"]
        return subprocess.run(
            [sys.executable, "-c", COMMAND, recipe, *own, *words],
            env={k: v for k, v in os.environ.items() if k != "TORCH_TPU_PLATFORM"},
            cwd=tmp_path,
            capture_output=True,
            text=True,
        )

    return run


def write_wheel(folder):
    with zipfile.ZipFile(folder / "fake-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("fake.py", SERVER)
        wheel.writestr("fake-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: fake\nVersion: 1")
        wheel.writestr("fake-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
        wheel.writestr("fake-1.dist-info/RECORD", "")


@pytest.mark.slow
def test_it_installs_once_and_starts_afresh_after_a_failure(serve, tmp_path):
    failed = serve("model")
    assert failed.returncode == 1 and "pip could not install" in failed.stderr
    (folder,) = (x for x in (tmp_path / "engines").iterdir() if x.is_dir())
    (folder / "half done").touch()

    write_wheel(tmp_path)
    first = serve("model", "--port", "1")
    seen = json.loads(first.stdout)
    assert "installing into" in first.stderr and not (folder / "half done").exists()
    assert seen["words"] == ["model", "--port", "1", "--host=127.0.0.1"]
    assert seen["prefix"] == str(folder) and not seen["torch"].startswith(str(folder))
    assert seen["TORCH_TPU_PLATFORM"] == "auto" and seen["VLLM_NO_USAGE_STATS"] == "1"
    assert seen["VLLM_HOST_IP"] == "127.0.0.1"

    second = serve("model", "--host", "elsewhere", "--nnodes=2")
    seen = json.loads(second.stdout)
    assert "installing" not in second.stderr and "VLLM_HOST_IP" not in seen
    assert seen["words"] == ["model", "--host", "elsewhere", "--nnodes=2"]


def test_an_engine_that_is_there_is_only_started(serve, tmp_path, monkeypatch):
    (tmp_path / "fake.py").write_text(SERVER)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert json.loads(serve("model").stdout)["prefix"] == sys.prefix
    assert not (tmp_path / "engines").exists()


@pytest.mark.parametrize(
    ("words", "message"), [([], "name a model"), (["a", "--engine=sglang"], "before the model")]
)
def test_a_wrong_command_installs_nothing(serve, tmp_path, words, message):
    done = serve(*words)
    assert done.returncode == 1 and message in done.stderr and not (tmp_path / "engines").exists()
