"""The runner, on a file that is written as PyTorch's tests are."""

import subprocess
import sys
from pathlib import Path

import pytest

TESTS = """
import os
import torch
from torch.testing._internal.common_device_type import instantiate_device_type_tests, onlyCPU
from torch.testing._internal.common_utils import TestCase

class TestSample(TestCase):
    def test_right(self, device):
        self.assertEqual(torch.ones(3, device=device).sum(), 3)

    def test_wrong(self, device):
        self.assertEqual(torch.ones(3, device=device).device.type, "cpu")

    def test_bucketization(self, device):
        self.assertEqual(device, "cpu")

    def test_of_another_release(self, device):
        torch.no_such_function()

    def test_unique_dim(self, device):
        os._exit(1)

    @onlyCPU
    def test_only_for_the_cpu(self, device):
        self.fail()

instantiate_device_type_tests(TestSample, globals())
"""


@pytest.mark.long
def test_each_outcome_is_told_apart(tmp_path):
    (tmp_path / "test_torch.py").write_text(TESTS)
    command = [sys.executable, "-m", "tests.device_generic", tmp_path]
    run = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert run.returncode == 1
    assert "undefined\n  test_bucketization_tpu\n" in run.stdout
    assert "New: test_torch.py test_wrong_tpu failed" in run.stdout
    assert "New: test_torch.py test_unique_dim_tpu crashed" in run.stdout
    assert "Of 4 tests that apply, 1 pass (25.0%)" in run.stdout
