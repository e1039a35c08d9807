"""Finds the bridge, `torch_tpu._C`, that matches the running PyTorch, building it if need be.

PyTorch's C++ interface changes with every release, and loading a bridge built for another one can
crash the process. So the version is read from a file beside the binary, never from the binary.
"""

import ctypes
import fcntl
import hashlib
import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from torch_tpu import _core
from torch_tpu._startup import _settings, _versions

_PACKAGE = Path(__file__).parents[1]
_FILE_NAME = f"_C{sysconfig.get_config_var('EXT_SUFFIX')}"
_COMPILE_FLAGS = ("-std=c++20", "-O2", "-DNDEBUG", "-fPIC", "-fvisibility=hidden")
_LIBRARIES = ("torchtpu", "c10", "torch_cpu", "torch_python")
_MAX_PARALLEL_COMPILES = 4  # each takes about a gigabyte


def prepare() -> Path:
    """Returns the path of a bridge that links against this PyTorch, or raises ImportError."""
    _versions.check_torch()
    release = torch.__version__.partition("+")[0]
    path = _PACKAGE / _FILE_NAME
    if _bundled_release() != release or not path.exists():
        path = _cached_build()
    try:
        ctypes.CDLL(str(path))
    except OSError as error:
        raise ImportError(
            f"cannot load torchtpu's bridge to PyTorch: {error}. Delete {path} to have it rebuilt."
        ) from error
    return path


def initialize(path: Path) -> None:
    """Imports the bridge, which registers the device's allocator, guard, hooks and kernels."""
    spec = importlib.util.spec_from_file_location("torch_tpu._C", path)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    sys.modules[spec.name] = module
    vars(sys.modules["torch_tpu"])["_C"] = module


def _bundled_release() -> str | None:
    stamp = _PACKAGE / "_C.torch-version"
    return stamp.read_text().strip() if stamp.exists() else None


def _source_files() -> list[Path]:
    """The bridge's sources and the core's headers: inside a wheel, or else in the checkout."""
    root = _PACKAGE / "src" if (_PACKAGE / "src").is_dir() else _PACKAGE.parent.parent
    files = sorted([*root.glob("bridge/*.cpp"), *root.glob("bridge/*.h")])
    if not files:
        raise ImportError("the source of torchtpu's bridge to PyTorch is missing: reinstall it")
    return [*files, *sorted(root.glob("include/*.h"))]


def _cached_build() -> Path:
    files = _source_files()
    digest = hashlib.sha256(f"{torch.version.git_version} {_COMPILE_FLAGS}".encode())
    for file in files:
        digest.update(file.read_bytes())
    folder = (
        _settings.user_cache_folder() / "bridge" / f"{torch.__version__}-{digest.hexdigest()[:16]}"
    )
    path = folder / _FILE_NAME
    if path.exists():
        return path

    compiler = _find_compiler()
    try:
        # The disk cache is there too, and refuses a folder that others can write.
        _settings.user_cache_folder().mkdir(0o700, parents=True, exist_ok=True)
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # the ranks of a job start together
            if not path.exists():
                _settings.say(
                    f"building the bridge for PyTorch {torch.__version__}, once, in {folder}"
                )
                with tempfile.TemporaryDirectory(dir=folder) as scratch:
                    _build(compiler, files, Path(scratch)).replace(path)
    except OSError as error:
        raise ImportError(
            f"cannot build torchtpu's bridge for PyTorch {torch.__version__}: {error}. "
            "XDG_CACHE_HOME chooses another folder."
        ) from error
    return path


def _find_compiler() -> list[str]:
    chosen = shlex.split(os.environ.get("CXX", ""))
    for command in [chosen] if chosen else [["c++"], ["g++"], ["clang++"]]:
        if shutil.which(command[0]):
            return command
    raise ImportError(
        f"torchtpu has to build its bridge for PyTorch {torch.__version__}, and "
        f"{f'CXX={chosen[0]}' if chosen else 'a C++ compiler'} was not found. Install g++, "
        "or run: pip install torch==2.13.0"
    )


def _build(compiler: list[str], files: list[Path], scratch: Path) -> Path:
    torch_folder = Path(torch.__file__).parent
    includes = [
        *sorted({file.parent for file in files}),
        torch_folder / "include",
        torch_folder / "include" / "kineto",
        Path(sysconfig.get_path("include")),
    ]
    flags = [*_COMPILE_FLAGS, *(f"-I{folder}" for folder in includes)]

    def compile_source(source: Path) -> str:
        output = str(scratch / f"{source.stem}.o")
        _run([*compiler, *flags, "-c", str(source), "-o", output])
        return output

    with ThreadPoolExecutor(min(_MAX_PARALLEL_COMPILES, len(os.sched_getaffinity(0)))) as pool:
        objects = list(pool.map(compile_source, (f for f in files if f.suffix == ".cpp")))
    # No run path is needed: all of these libraries are loaded before the bridge is.
    libraries = [f"-L{_core.LIBRARY_PATH.parent}", f"-L{torch_folder / 'lib'}"]
    libraries += [f"-l{name}" for name in _LIBRARIES]
    output = scratch / _FILE_NAME
    _run([*compiler, "-shared", *objects, *libraries, "-o", str(output)])
    return output


def _run(command: list[str]) -> None:
    result = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if result.returncode:
        raise ImportError(
            f"building torchtpu's bridge for PyTorch {torch.__version__} failed. It needs a C++20 "
            f"compiler and Python's headers.\n{shlex.join(command)}\n{result.stderr[-2000:]}"
        )
