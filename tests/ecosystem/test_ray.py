"""Ray asks cloud metadata servers unless it is told about the machine. These settings were read
against one version, and it runs with no network but its own loopback."""

import importlib.metadata
import tempfile
from pathlib import Path

import pytest

from bench.isolation import LOOPBACK_ONLY
from tests.ecosystem import examples
from torch_tpu._startup import _platform

pytestmark = pytest.mark.long

MACHINE = {
    "TPU_ACCELERATOR_TYPE": "v6e-4",
    "TPU_NAME": "local",
    "TPU_WORKER_ID": "0",
    "TPU_TOPOLOGY": "2x2",
    "RAY_USAGE_STATS_ENABLED": "0",
}


def test_the_workers_of_a_slice_follow_the_cpu(tmp_path):
    assert importlib.metadata.version("ray") == "2.61.0", "read its probes again, before it is run"
    has_libtpu = _platform.find_libtpu() is not None
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:  # short, for its sockets
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
        ours, expected = examples.on_both(
            tmp_path,
            "ray_train.py",
            *(["--compile-for=v6e-4"] if has_libtpu else []),
            before=LOOPBACK_ONLY,
            HOME=home,
            RAY_TMPDIR=home,
            **MACHINE,
        )
    assert (ours["device"], expected["device"]) == ("tpu", "cpu")
    assert ours["losses"] == pytest.approx(expected["losses"], rel=1e-4)
    if not has_libtpu:
        pytest.skip("libtpu is not installed")
    assert ours["collectives"] > 0
