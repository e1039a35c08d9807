"""Google's torch-tpu in an environment of its own, on the same XLA CPU plugin as ours."""

import ctypes.util
import os
import subprocess
import sys
from pathlib import Path

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
FOLDER = CACHE / "torch-tpu-peer"
PYTHON = FOLDER / "bin" / "python"
ADAPTER = FOLDER / "adapter.so"

REQUIREMENTS = [
    "torch==2.13.0",
    "xla-cpu-pjrt==0.0.1",
    "numpy",
    "absl-py",
    "portpicker",
    "frozendict",
    "immutabledict",
    "pyzmq",
    "tensorboard",
]


def _plugin_folder() -> Path:
    return next(FOLDER.glob("lib/python3*/site-packages")) / "xla_plugins" / "xla_cpu_pjrt"


def install() -> None:
    """Leaves libtpu out: the peer would try to open a TPU with it."""
    if ADAPTER.exists():
        return
    print(f"Installing Google's torch-tpu in {FOLDER}; --no-peer skips it", file=sys.stderr)
    pip = [str(PYTHON), "-m", "pip", "install", "--quiet"]
    subprocess.run([sys.executable, "-m", "venv", FOLDER], check=True)
    subprocess.run([*pip, *REQUIREMENTS], check=True)
    subprocess.run([*pip, "--no-deps", "torch-tpu==0.2.0"], check=True)
    source = Path(__file__).with_name("adapter.c")
    include = f"-I{_plugin_folder() / 'include'}"
    subprocess.run(["cc", "-O2", "-shared", "-fPIC", include, source, "-o", ADAPTER], check=True)


def environment() -> dict[str, str]:
    return {
        "PYTHONPATH": "",
        "TPU_SKIP_MDS_QUERY": "1",
        "TPU_LIBRARY_PATH": str(ADAPTER),
        "ADAPTER_PLUGIN": str(_plugin_folder() / "xla_cpu_pjrt.so"),
        "XLA_FLAGS": "--xla_cpu_enable_fast_min_max=false",
        # Its manual asks for tcmalloc.
        "LD_PRELOAD": ctypes.util.find_library("tcmalloc_minimal") or "",
    }
