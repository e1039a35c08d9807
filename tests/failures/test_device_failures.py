"""A compile, launch or transfer that fails is reported, and the device works afterwards."""

from pathlib import Path

import pytest

import torch_tpu
from torch_tpu._startup import _platform

STRICT_PLUGIN = Path(torch_tpu.__file__).with_name("libstrict_plugin.so")

SCRIPT = """
    import ctypes, os, pytest, torch

    plugin = ctypes.CDLL(os.environ["TORCH_TPU_PLUGIN"])
    weight = torch.ones(4).to("tpu")

    # An op that fails at its own line changes nothing.
    for mode, kind in (("debug", b"compile"), ("strict", b"execute")):
        with torch.tpu.set_eager_mode(mode):
            plugin.strict_plugin_fail_call(1, kind)
            with pytest.raises(RuntimeError, match="injected failure"):
                weight.mul_(3)
            assert weight.tolist() == [1] * 4

    # A fused program that fails is run again in parts, so its work is not lost.
    for count, kind in enumerate((b"compile", b"execute"), 1):
        weight.add_(2).sub_(1)
        plugin.strict_plugin_fail_call(1, kind)
        with pytest.raises(RuntimeError, match="injected failure"):
            weight.cpu()
        assert weight.tolist() == [1 + count] * 4

    plugin.strict_plugin_fail_call(1, b"upload")
    with pytest.raises(RuntimeError, match="injected failure"):
        weight.copy_(torch.zeros(4))
    plugin.strict_plugin_fail_call(1, b"read")
    with pytest.raises(RuntimeError, match="injected failure"):
        weight.cpu()
    assert weight.tolist() == [3] * 4

    # The device fills up, and has room again once tensors are freed.
    plugin.strict_plugin_set_memory_limit(ctypes.c_int64(10 << 20))
    held = []
    with torch.tpu.set_eager_mode("debug"):
        with pytest.raises(torch.OutOfMemoryError, match="script.py"):
            for _ in range(4):
                held.append(torch.ones(1 << 20, device="tpu"))
        assert len(held) == 2
        held.clear()
        assert torch.ones(1 << 20, device="tpu").sum().item() == 1 << 20
    assert torch.tpu.memory_stats()["num_ooms"] == 1
"""


@pytest.mark.not_strict  # it starts the strict plugin itself
def test_failures_are_reported_and_lose_nothing(run_script, monkeypatch):
    monkeypatch.setenv("TORCH_TPU_PLATFORM", "cpu")
    cpu_plugin, _ = _platform.choose_plugin()
    run_script(
        SCRIPT,
        TORCH_TPU_PLATFORM=None,
        TORCH_TPU_PLUGIN=STRICT_PLUGIN,
        STRICT_PLUGIN_INNER=cpu_plugin,
    )
