"""Chooses the PJRT plugin that runs the programs. Nothing here loads one."""

import importlib.util
import os
import re
from pathlib import Path
from typing import NamedTuple

from torch_tpu import _core
from torch_tpu._startup import _settings

# Where to look for chips, and for the files that give this process access to them.
PCI_FOLDER = Path("/sys/bus/pci/devices")
DEVICE_FOLDER = Path("/dev")

# That of the newest libtpu that has compiled our programs, 0.0.55.
NEWEST_TESTED_API = (0, 120)

_CUDA_PACKAGES = (
    "xla_plugins.xla_cuda13_pjrt",
    "xla_plugins.xla_cuda12_pjrt",
    "jax_plugins.xla_cuda13",
    "jax_plugins.xla_cuda12",
)


class Plugin(NamedTuple):
    path: Path
    is_libtpu: bool = False


def find_chips() -> _core.Chips:
    name, count = _settings.declared_chips() or ("", 0)
    _core.call("tt_declare_chips", name.encode(), count)
    return _core.find_chips(PCI_FOLDER, DEVICE_FOLDER)


def count_gpus() -> int:
    """NVIDIA's, as far as CUDA shows them to this process."""
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        return len(re.findall(r"[^,\s]+", _settings.read("CUDA_VISIBLE_DEVICES")))
    return len(list(DEVICE_FOLDER.glob("nvidia[0-9]*")))


def choose_plugin() -> Plugin:
    """The plugin that the settings and the hardware call for. Raises if it is not there."""
    platform, path, chips = _settings.platform(), _settings.plugin(), find_chips()
    if path and not path.is_file():
        raise RuntimeError(f"TORCH_TPU_PLUGIN should name a PJRT plugin, but {path} is not a file.")

    if platform == "tpu" or (path and path.resolve().name.startswith("libtpu")):
        if not chips.number:
            raise RuntimeError(
                f"{'TORCH_TPU_PLATFORM' if platform == 'tpu' else 'TORCH_TPU_PLUGIN'} asks for a "
                "TPU, but this machine has no TPU. Unset it to run on XLA's CPU plugin. If there "
                "is one that was not found, name it in TORCH_TPU_CHIPS, as in 4 x v6e."
            )
        return Plugin(path or _libtpu_for(chips), is_libtpu=True)
    if path:
        return Plugin(path)
    if platform == "auto" and chips.number:
        return Plugin(_libtpu_for(chips), is_libtpu=True)
    return Plugin(_cuda_plugin() if platform == "cuda" else cpu_plugin())


def find_libtpu() -> Path | None:
    """Locates libtpu without importing its package, which changes the environment and prints."""
    path = _settings.libtpu()
    if path and not path.is_file():
        raise RuntimeError(f"TPU_LIBRARY_PATH should name libtpu, but {path} is not a file.")
    return path or _find_in_package("libtpu", "libtpu.so")


def required_libtpu(target: str) -> Path:
    if path := find_libtpu():
        return path
    raise RuntimeError(
        f"Compiling for {target} needs libtpu, which is not installed. Run: pip install libtpu"
    )


def cpu_plugin() -> Path:
    if path := _find_in_package("xla_plugins.xla_cpu_pjrt", "xla_cpu_pjrt.so"):
        return path
    raise RuntimeError("XLA's CPU plugin is not installed. Run: pip install xla-cpu-pjrt==0.0.1")


def _libtpu_for(chips: _core.Chips) -> Path:
    if path := find_libtpu():
        return path
    raise RuntimeError(
        f"This machine has a TPU ({chips.name}), but libtpu is not installed. Run: pip install "
        "libtpu. To run on the CPU instead, set TORCH_TPU_PLATFORM=cpu."
    )


def _cuda_plugin() -> Path:
    for package in _CUDA_PACKAGES:
        if path := _find_in_package(package, "xla_*.so"):
            return path
    raise RuntimeError(
        "TORCH_TPU_PLATFORM is cuda, but no CUDA plugin for PJRT is installed. Run: pip install "
        "'jax[cuda13]', which also brings NVIDIA's libraries, or name a plugin in TORCH_TPU_PLUGIN."
    )


def _find_in_package(package: str, pattern: str) -> Path | None:
    try:
        spec = importlib.util.find_spec(package)
    except ModuleNotFoundError:  # its parent is missing too
        return None
    folders = (spec.submodule_search_locations if spec else None) or []
    return next((path for folder in folders for path in sorted(Path(folder).glob(pattern))), None)
