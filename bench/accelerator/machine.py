"""Says what this machine has. Run as a module, it writes one function's answer to a JSON file."""

import importlib.metadata
import json
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

_DISTRIBUTIONS = (
    *("torchtpu", "transformers", "jax", "jaxlib", "triton"),
    *("libtpu", "jax-cuda13-pjrt", "jax-cuda12-pjrt", "xla-cpu-pjrt"),
)


def choose_platform() -> str:
    """The user's choice, or else a TPU, an NVIDIA GPU or the CPU, in that order."""
    from torch_tpu._startup import _platform, _settings

    if (asked := _settings.platform()) != "auto":
        return asked
    if _platform.find_chips().number:
        return "tpu"
    return "cuda" if _torch_gpu_bytes() or _driver_lists_a_gpu() else "cpu"


def _torch_gpu_bytes() -> int:
    import torch

    return torch.cuda.get_device_properties(0).total_memory if torch.cuda.is_available() else 0


def _driver_lists_a_gpu() -> bool:
    """A GPU that PyTorch was not built for must not pass for a machine without one."""
    if not shutil.which("nvidia-smi"):
        return False
    listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, check=False)
    return listing.stdout.startswith("GPU ")


def look() -> dict[str, Any]:
    """Does not open our device."""
    import torch

    import torch_tpu

    versions = {"python": platform.python_version(), "torch": str(torch.__version__)}
    for name in _DISTRIBUTIONS:
        for found in importlib.metadata.distributions(name=name):
            versions.setdefault(name, found.version)
    chosen = choose_platform()
    return {
        "platform": chosen,
        "gpu_bytes": _torch_gpu_bytes() if chosen == "cuda" else 0,
        "cores": len(os.sched_getaffinity(0)),
        "versions": versions,
        "package": torch_tpu.__file__,
    }


def open_device() -> dict[str, Any]:
    import torch

    from torch_tpu import tpu

    device = tpu.get_device_properties()
    if (total := torch.arange(4.0).to("tpu").sum().item()) != 6:
        raise RuntimeError(f"the device gives {total} for 0 + 1 + 2 + 3")
    return {"platform": device.platform, "name": device.name, "bytes": device.total_memory}


if __name__ == "__main__":
    question, path = sys.argv[1:]
    Path(path).write_text(json.dumps({"look": look, "open": open_device}[question]()))
