import json
import os
import subprocess
import sys
import time

import pytest
import torch

from torchtpu import _selftest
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


WORKER = """
import json, os, sys, time
skipped, path, *names = sys.argv[1:]
for done, name in list(enumerate(names, 1))[int(skipped):]:
    with open(path, "a", buffering=1) as results:
        print(json.dumps({"starting": name, "left": len(names) - done}), file=results)
        if name == "crashes":
            os._exit(3)
        time.sleep(600 * (name == "hangs"))
        print(json.dumps({"name": name}), file=results)
"""


@pytest.fixture
def use_checks(monkeypatch):
    def use(*names):
        def command(part, skipped, results):
            return [sys.executable, "-c", WORKER, str(skipped), results, *names]

        monkeypatch.setattr(_selftest, "_command", command)

    return use


def test_a_check_that_crashes_or_hangs_is_named_and_the_rest_still_run(tmp_path, use_checks):
    use_checks("first", "crashes", "second", "hangs", "third")
    findings = _selftest._run_part("ops", tmp_path, seconds=60, patience=3)
    assert [(each["name"], each.get("failure")) for each in findings] == [
        ("first", None),
        ("crashes", "it ended with status 3"),
        ("second", None),
        ("hangs", "it did not end within 3 seconds"),
        ("third", None),
    ]


def test_a_part_that_keeps_crashing_is_given_up(tmp_path, use_checks):
    use_checks(*["crashes"] * 20)
    *crashes, rest = _selftest._run_part("ops", tmp_path, seconds=60, patience=30)
    assert len(crashes) == 4 and "too many crashed" in rest["failure"]


def test_the_report_is_written_within_the_timeout(tmp_path, use_checks):
    use_checks(*["hangs"] * 20)
    start = time.monotonic()
    assert _selftest.run(tmp_path / "torchtpu-selftest.json", False, timeout=2) == 1
    assert time.monotonic() - start < 6
    assert "no time left" in findings_in(tmp_path)["the rest of 'speed'"]["failure"]


def test_a_wrong_answer_fails():
    with pytest.raises(AssertionError, match="not close"):
        ops._compare(lambda x, y: x * (1.001 if x.is_tpu else 1), torch.float32)


def test_a_tpus_step_stands_beside_its_estimate(monkeypatch):
    monkeypatch.setattr(torch.tpu, "get_device_name", lambda: "TPU v6 lite")
    finding = speed._training_step(lambda: (torch.nn.Linear(4, 4), torch.ones(2, 4)), "fused")
    assert finding["estimated_seconds"][0] > 0
