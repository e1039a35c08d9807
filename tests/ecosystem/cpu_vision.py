"""torchvision with its compiled ops. PyPI's is built for CUDA's PyTorch, so beside the CPU's they
do not load, and conda-forge has a build for the CPU."""

import shutil
import subprocess
import sys
import sysconfig

PACKAGE = f"torchvision=0.28.0=cpu_py{sysconfig.get_config_var('py_version_nodot')}*"


def add_to(environment):
    prefix = environment / "conda"
    link = next(environment.glob("lib/python*/site-packages")) / "conda.pth"
    if link.exists():
        return
    if not shutil.which("micromamba"):
        sys.exit(f"Install micromamba, which fetches {PACKAGE}, or choose other --groups.")
    options = ["--yes", "--quiet", "--no-deps", "--override-channels", "--channel", "conda-forge"]
    command = ["micromamba", "create", *options, "--prefix", prefix, "libstdcxx", PACKAGE]
    subprocess.run(command, check=True)
    packages = next(prefix.glob("lib/python*/site-packages"))
    runtime = str(prefix / "lib" / "libstdc++.so.6")  # the system's may be too old for it
    link.write_text(f"import ctypes; ctypes.CDLL({runtime!a})\n{packages}\n")
