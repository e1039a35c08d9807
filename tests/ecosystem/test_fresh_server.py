"""`torchtpu serve` installs each engine over an environment that has only PyTorch and torchtpu."""

import subprocess
import sys
import time
import venv
from pathlib import Path

import pytest

from bench.isolation import LOOPBACK_ONLY
from tests.ecosystem.answers import STORY, greedy_text
from torchtpu._trial import jobs

pytestmark = pytest.mark.long

ROOT = Path(__file__).parents[2]
LIMITS = {
    "vllm": "--max-model-len=128 --max-num-seqs=1 --max-num-batched-tokens=16",
    "sglang": "--context-length=128 --max-running-requests=1 --chunked-prefill-size=16",
}
ASK = """
import json, sys, urllib.request as web
body = json.dumps({"model": "model", "prompt": sys.argv[1], "max_tokens": 8, "temperature": 0})
ask = web.Request(sys.argv[2], body.encode(), {"Content-Type": "application/json"})
print(json.load(web.urlopen(ask))["choices"][0]["text"], end="")
"""


@pytest.fixture(scope="module")
def torchtpu(tmp_path_factory):
    """The command, from a wheel that holds the checkout's own build."""
    folder = tmp_path_factory.mktemp("bare")
    wheel = [sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "--no-build-isolation"]
    built = "sdist.include=python/torch_tpu/*.so;python/torch_tpu/_C.torch-version"
    subprocess.run([*wheel, "-C", "wheel.cmake=false", "-C", built, "-w", folder, ROOT], check=True)
    venv.create(folder, symlinks=True, with_pip=True)
    pip = [folder / "bin" / "pip", "install", "--quiet", "--no-compile"]
    subprocess.run([*pip, "torch==2.13.0", *folder.glob("*.whl")], check=True)
    return str(folder / "bin" / "torchtpu")


@pytest.mark.parametrize("engine", LIMITS)
def test_it_installs_the_engine_and_answers(engine, torchtpu, path, tmp_path, monkeypatch):
    for name in ("TORCH_TPU_PLATFORM", "PYTHONPATH"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.chdir(tmp_path)
    serve = [torchtpu, "serve", f"--engine={engine}", f"--install-dir={tmp_path}"]
    subprocess.run([*serve, "--install-only"], check=True)
    names = [x.name.lower() for x in tmp_path.glob("*/lib/*/site-packages/*.dist-info")]
    assert names and not [x for x in names if x.startswith(("nvidia", "cuda", "torch-"))]

    # The server gets no network, which is why it was installed apart.
    words = f"--dtype=float32 --served-model-name=model --port=8000 {LIMITS[engine]}"
    variables = {"HF_HUB_OFFLINE": "1", "TORCH_TPU_DUMP": str(dump := tmp_path / "dump")}
    log, deadline = tmp_path / "log", time.monotonic() + 1200
    with jobs.started([*LOOPBACK_ONLY, *serve, path, *words.split()], log, variables) as server:
        while "Application startup complete" not in log.read_text():
            assert server.poll() is None and time.monotonic() < deadline, log.read_text()[-12000:]
            time.sleep(0.5)
        inside = ["nsenter", f"--target={server.pid}", "--user", "--net", "--preserve-credentials"]
        ask = [sys.executable, "-c", ASK, STORY, "http://127.0.0.1:8000/v1/completions"]
        assert subprocess.check_output([*inside, *ask], text=True) == greedy_text(path, STORY)
        listening = subprocess.check_output([*inside, "ss", "-Hltn"], text=True)
        assert "127.0.0.1:8000" in listening
    assert any(dump.iterdir())  # the device ran it
