"""The command on a mock GPU machine, whose processes can be made to fail."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from bench.accelerator import ROOT, building, report, stages
from bench.accelerator.__main__ import main
from bench.accelerator.processes import Runner
from bench.accelerator.sizes import WORKLOADS

pytestmark = pytest.mark.not_strict

LOSSES = [4.0, 3.0, 2.0, 1.0]
SECONDS = {"ours:fused": 0.01, "cuda:eager": 0.02, "cuda:inductor": 0.015, "jax:jit": 0.008}
HANG = "import time; time.sleep(600)"


class MockMachine:
    """Stands in for each child. `answers` changes one's figures, and `scripts` is run for it."""

    def __init__(self, folder):
        self.folder, self.answers, self.scripts, self.variables = folder, {}, {}, {}

    def identify(self, words):
        if "bench.accelerator.contender" in words:
            job = json.loads(words[-2])
            seconds = SECONDS[job["contender"]]
            times = {"seconds": seconds, "rounds": [seconds], "first_seconds": 1}
            return f"{job['name']} on {job['contender']}", times | {"losses": LOSSES}
        if "--device" in words:
            figures = {"weights": "random", "losses": LOSSES, "held_out": [5, 2]}
            return f"demo on {words[words.index('--device') + 1]}", figures
        if "selftest" in words:
            return "selftest", {"findings": [{"name": "device", "summary": "a mock"}]}
        if "open" in words:
            return "open", {"platform": "cuda", "name": "Mock 80GB", "bytes": 60 << 30}
        facts = {"platform": "cuda", "gpu_bytes": 80 << 30, "package": str(self.folder / "x.py")}
        return "look", facts | {"cores": 16, "versions": {"torch": "2.11.0", "jax": "0.11.2"}}

    def run(self, *arguments):
        return main([*arguments, "--output", str(self.folder)])

    @property
    def page(self):
        return (self.folder / report.PAGE).read_text()


@pytest.fixture
def gpu(tmp_path, monkeypatch):
    machine = MockMachine(tmp_path)

    class MockRunner(Runner):
        def run(self, command, variables=None, jobs_after=0):
            name, answer = machine.identify(command)
            machine.variables[name] = self.variables | (variables or {})
            if script := machine.scripts.get(name):
                return super().run([sys.executable, "-S", "-c", script], variables, jobs_after)
            command[-1].write_text(json.dumps(answer | machine.answers.get(name, {})))
            return ""

    monkeypatch.setattr(stages, "Runner", MockRunner)
    monkeypatch.setattr(building, "build", lambda *_: tmp_path)
    return machine


def test_a_whole_run_has_the_verdicts_and_the_table(gpu):
    gpu.answers["adds on cuda:eager"] = {"seconds": 0.02 * 2 ** len(WORKLOADS)}
    assert gpu.run() == 0
    for words in (
        "a GPU, not a TPU: Mock 80GB, with 80 GiB",
        "The losses match those of PyTorch's `cuda` back end",
        "| 2 | 3.00000 | 3.00000 |",
        "1 passed and 0 failed",
        "| workload | Fused, ms | CUDA eager | Inductor | JAX twin |",
        "| llama | 10 | 2.00 | 1.50 | 0.80 |",
        "| geometric mean |  | 4.00 | 1.50 | 0.80 |",
        "| without adds and mlp |  | 2.00 | 1.50 | 0.80 |",
        "The aim of 1.3 is met",
        "1.25 times as long as the JAX twins. The aim of 1.15 is missed",
    ):
        assert words in gpu.page
    assert report.load(gpu.folder).sizes["resnet"] == {"side": 224, "batch": 1280}


def test_only_our_processes_register_the_device_and_none_asks_the_hub(gpu):
    gpu.run()
    for name in ("demo on tpu", "selftest", "mlp on ours:fused"):
        assert gpu.variables[name]["TORCH_TPU_PLATFORM"] == "cuda"
        assert "TORCH_DEVICE_BACKEND_AUTOLOAD" not in gpu.variables[name]
    for name in ("demo on cuda", "mlp on cuda:eager", "mlp on jax:jit"):
        assert gpu.variables[name]["TORCH_DEVICE_BACKEND_AUTOLOAD"] == "0"
    assert {variables["HF_HUB_OFFLINE"] for variables in gpu.variables.values()} == {"1"}


def test_a_hang_a_crash_and_a_lack_of_memory_leave_the_rest(gpu):
    gpu.scripts = {
        "adds on cuda:inductor": HANG,
        "bert on jax:jit": "import os; os.kill(os.getpid(), 9)",
        "bert on cuda:eager": "raise MemoryError('CUDA out of memory')",
    }
    assert gpu.run("bench-1", "bench-2", "--seconds", "6") == 1
    assert report.load(gpu.folder).stages["bench-1"]["seconds"] <= 6
    for words in (
        "adds on cuda:inductor: it did not end within",
        "bert on jax:jit: it ended in a signal: Killed",
        "    MemoryError: CUDA out of memory",
        "| bert | 10 | none | 1.50 | none |",
        "| transformer | 10 | 2.00 | 1.50 | 0.80 |",
        "| geometric mean |  | 2.00 (5 of 14) | 1.50 (5 of 14) | 0.80 (5 of 14) |",
        "| bench-1 | FAILED |",
        "| bench-2 | passed |",
        "| bench-3 | not run |",
    ):
        assert words in gpu.page


@pytest.mark.parametrize("last", [1.02, float("nan")])
def test_a_time_with_other_losses_is_left_out(gpu, last):
    gpu.answers["cnn on ours:fused"] = {"losses": [*LOSSES[:-1], last]}
    assert gpu.run("bench-2") == 1
    assert "| cnn | 10 | none | none | none |" in gpu.page
    assert "cnn on ours:fused: the losses differ from cuda:eager's" in gpu.page


def test_losses_that_nothing_checked_do_not_pass(gpu):
    assert gpu.run("bench", "--workloads", "mlp", "--contenders", "fused") == 1
    assert "no peer ran" in gpu.page


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        ({"losses": [4.0, 3.0, 2.01, 1.0]}, "The losses DIFFER"),
        ({"held_out": [5, float("nan")]}, "The losses DIFFER"),
        ({"weights": "pretrained"}, "The losses were not compared"),
    ],
)
def test_the_demos_verdict(gpu, answer, words):
    gpu.answers["demo on tpu"] = answer
    assert gpu.run("demo") == 1 and words in gpu.page


def test_a_failed_stage_does_not_stop_the_next(gpu):
    gpu.scripts["demo on tpu"] = "raise SystemExit('no kernel')"
    gpu.answers["selftest"] = {"findings": [{"name": "fft", "failure": "not close"}]}
    assert gpu.run() == 1
    for words in ("    no kernel", "0 passed and 1 failed", "fft: not close", "bench-3 | passed"):
        assert words in gpu.page


def test_a_device_that_does_not_open_stops_the_run(gpu):
    gpu.scripts["open"] = "raise SystemExit('no CUDA plugin')"
    assert gpu.run() == 1
    assert "    no CUDA plugin" in gpu.page and "| demo | not run |" in gpu.page


def test_the_cpu_plugin_never_passes_for_a_gpu(gpu):
    gpu.answers["open"] = {"platform": "cpu"}
    assert gpu.run() == 1 and "the plugin's is cpu" in gpu.page


def test_stages_add_to_one_report_and_a_run_can_be_repeated(gpu):
    gpu.scripts["mlp on jax:jit"] = "raise SystemExit(1)"
    assert (gpu.run("demo"), gpu.run("bench-2")) == (0, 1)
    gpu.scripts, gpu.variables = {}, {}
    assert gpu.run("bench", "--workloads", "mlp", "--contenders", "jax") == 0
    assert set(gpu.variables) == {"look", "open", "mlp on jax:jit"}
    assert "The losses match" in gpu.page and "| mlp | 10 | 2.00 | 1.50 | 0.80 |" in gpu.page


def test_figures_of_other_sizes_or_another_device_are_not_mixed(gpu):
    gpu.run("demo", "bench-2")
    gpu.run("bench", "--workloads", "cnn", "--contenders", "fused", "eager", "--memory", "16")
    assert "| cnn | 10 | 2.00 | none | none |" in gpu.page
    gpu.answers["open"] = {"name": "Another"}
    assert gpu.run("selftest") == 0 and "| demo | not run |" in gpu.page
    assert json.loads((gpu.folder / "previous.json").read_text())["demo"]


def test_a_wrong_stage_and_a_file_that_is_no_report(gpu, capsys):
    with pytest.raises(SystemExit):
        gpu.run("benchmark")
    assert "The stages are build, demo" in capsys.readouterr().err
    (gpu.folder / report.FIGURES).write_text("[1]")
    with pytest.raises(SystemExit, match="not a report"):
        gpu.run("demo")


def test_a_process_that_ignores_an_interrupt_is_ended_with_its_children(tmp_path):
    script = f"trap '' INT; sleep 600 & echo $! > {tmp_path}/child; wait"
    runner = Runner(tmp_path / "log", seconds=1)
    assert "did not end" in runner.run(["sh", "-c", script])
    assert "no time left" in runner.run(["true"])
    time.sleep(0.5)
    status = Path("/proc", (tmp_path / "child").read_text().strip(), "status")
    assert not status.exists() or "zombie" in status.read_text()


@pytest.mark.long
def test_the_whole_target_on_the_cpu_plugin(tmp_path):
    command = ["make", "accelerator", f"PYTHON={sys.executable}", f"ARGS=--output {tmp_path}"]
    variables = os.environ | {"TORCH_TPU_PLATFORM": "cpu"}
    ended = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    page = (tmp_path / report.PAGE).read_text()
    assert "No TPU or GPU is in use" in page and "No TPU or GPU is in use" in ended.stdout
    assert page.count("| passed |") == 6 and "| none |" not in page and "The aim" not in page
