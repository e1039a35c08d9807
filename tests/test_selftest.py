import json
import os
import subprocess
import sys

import pytest
import torch

from torchtpu._selftest import ops, speed

pytestmark = [pytest.mark.slow, pytest.mark.not_strict]


def selftest(folder, *words, **variables):
    command = [sys.executable, "-m", "torchtpu", "selftest", *words]
    return subprocess.run(
        command, cwd=folder, env=os.environ | variables, capture_output=True, text=True
    )


def findings_in(folder):
    report = json.loads((folder / "torchtpu-selftest.json").read_text())
    assert report["format"] == 1 and report["versions"]["torch"] == torch.__version__
    return {finding["name"]: finding for finding in report["findings"]}


def test_it_passes_and_says_that_this_is_no_tpu(tmp_path):
    ended = selftest(tmp_path)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    assert "not a TPU" in ended.stdout and " 0 failed" in ended.stdout
    findings = findings_in(tmp_path)
    assert findings.keys() >= {*ops.checks(), "the disk cache", "out of memory"}
    assert findings["transformer step, fused"]["launches"] == 1
    assert findings["transformer step, fused"]["seconds"] > 0


def test_a_device_that_does_not_open_is_reported_without_the_home_folder(tmp_path):
    missing = str(tmp_path / "plugin.so")
    ended = selftest(tmp_path, "--skip-speed", TORCH_TPU_PLUGIN=missing, HOME=str(tmp_path))
    assert ended.returncode == 1 and "FAILED device" in ended.stdout
    assert "~/plugin.so" in findings_in(tmp_path)["device"]["failure"]


def test_a_report_that_cannot_be_written_is_refused_at_once(tmp_path):
    ended = selftest(tmp_path, "--output", "nowhere/report.json")
    assert ended.returncode == 1 and "nowhere" in ended.stderr and not ended.stdout


def test_a_wrong_answer_fails():
    with pytest.raises(AssertionError, match="not close"):
        ops._compare(lambda x, y: x * (1.001 if x.is_tpu else 1), torch.float32)


@pytest.mark.libtpu
def test_a_tpus_step_stands_beside_its_estimate(monkeypatch):
    monkeypatch.setattr(torch.tpu, "get_device_name", lambda: "TPU v6 lite")
    finding = speed._training_step(lambda: (torch.nn.Linear(4, 4), torch.ones(2, 4)), "fused")
    assert finding["estimated_seconds"][0] > 0
