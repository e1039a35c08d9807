"""The peers whose pins clash with ours, each in an environment of its own.

Neither gets libtpu: it would try to open a TPU with it.
"""

import ctypes.util
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
FOLDERS = {"google": CACHE / "torch-tpu-peer", "xla": CACHE / "torch-xla-peer"}
ADAPTER = FOLDERS["google"] / "adapter.so"

MODELS = ("transformers==5.27.1", "numpy", "absl-py")
REQUIREMENTS = {
    "google": (
        *("torch==2.13.0", "xla-cpu-pjrt==0.0.1", *MODELS),
        *("portpicker", "frozendict", "immutabledict", "pyzmq", "tensorboard"),
        *("torchdiffeq==0.2.5", "torchmetrics==1.9.0"),
    ),
    "xla": ("torch==2.9.1", *MODELS, "pyyaml", "requests"),
}
PACKAGES = {"google": "torch-tpu==0.2.0", "xla": "torch-xla==2.9.0"}


def python(peer: str) -> Path:
    return FOLDERS[peer] / "bin" / "python"


def _plugin_folder() -> Path:
    packages = next(FOLDERS["google"].glob("lib/python3*/site-packages"))
    return packages / "xla_plugins" / "xla_cpu_pjrt"


def _build_adapter() -> None:
    """Google's torch-tpu runs on the same XLA CPU plugin as ours, through this."""
    source = Path(__file__).with_name("adapter.c")
    include = f"-I{_plugin_folder() / 'include'}"
    subprocess.run(["cc", "-O2", "-shared", "-fPIC", include, source, "-o", ADAPTER], check=True)


def install(peer: str) -> None:
    stamp = FOLDERS[peer] / "installed"
    wanted = " ".join([PACKAGES[peer], *REQUIREMENTS[peer]])
    if stamp.exists() and stamp.read_text() == wanted:
        return
    print(f"Installing {PACKAGES[peer]} in {FOLDERS[peer]}", file=sys.stderr)
    pip = [str(python(peer)), "-m", "pip", "install", "--quiet", "--no-compile"]
    if not python(peer).with_name("pip").exists():
        subprocess.run([sys.executable, "-m", "venv", FOLDERS[peer]], check=True)
    subprocess.run([*pip, *REQUIREMENTS[peer]], check=True)
    subprocess.run([*pip, "--no-deps", PACKAGES[peer]], check=True)
    if peer == "google":
        _build_adapter()
    stamp.write_text(wanted)


def environment(peer: str) -> dict[str, str]:
    shared = {
        "PYTHONPATH": "",
        "PYTHONDONTWRITEBYTECODE": "",  # the install leaves that to the first import
        "TPU_SKIP_MDS_QUERY": "1",
        "XLA_FLAGS": "--xla_cpu_enable_fast_min_max=false",
        # Both manuals ask for tcmalloc.
        "LD_PRELOAD": ctypes.util.find_library("tcmalloc_minimal") or "",
    }
    if peer == "xla":
        return shared | {
            "PJRT_DEVICE": "CPU",
            "LD_LIBRARY_PATH": sysconfig.get_config_var("LIBDIR"),
        }
    return shared | {
        "TPU_LIBRARY_PATH": str(ADAPTER),
        "ADAPTER_PLUGIN": str(_plugin_folder() / "xla_cpu_pjrt.so"),
    }
