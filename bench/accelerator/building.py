"""Builds torchtpu with CMake alone, and lays it out in a folder as pip would have."""

import configparser
import importlib.metadata
import importlib.util
import os
import shutil
import sys
import sysconfig
import tomllib
from pathlib import Path

from bench.accelerator import ROOT, StageError, kit
from bench.accelerator.processes import Runner

# The import hook of an editable installation comes before PYTHONPATH.
_DROP_THE_EDITABLE_HOOK = """import sys

sys.meta_path[:] = [x for x in sys.meta_path if "torchtpu" not in type(x).__module__]
"""


def workspace() -> Path:
    """A bridge fits one Python and one PyTorch, so each pair has a folder."""
    for name in ("torch", "transformers"):
        if not importlib.util.find_spec(name):
            raise StageError(f"{sys.executable} has no {name}. PYTHON= names another Python.")
    pair = f"{sys.implementation.cache_tag}-torch-{importlib.metadata.version('torch')}"
    return ROOT / "build" / "accelerator" / pair


def build(runner: Runner, folder: Path, kit_folder: Path) -> Path:
    """Returns the folder to put on PYTHONPATH. With nothing changed it takes a few seconds."""
    cmake, tree, site = find_cmake(), folder / "cmake", folder / "site"
    settings = {
        "CMAKE_BUILD_TYPE": "Release",
        "Python_EXECUTABLE": sys.executable,
        "TORCHTPU_PJRT_INCLUDE": kit.header_folder(kit_folder),
    }
    definitions = [f"-D{name}={value}" for name, value in settings.items()]
    jobs = os.environ.get("JOBS") or str(len(os.sched_getaffinity(0)))
    lay_out(site)
    steps: dict[str, list[str | Path]] = {
        "configuring": [cmake, "-S", ROOT, "-B", tree, *definitions],
        "compiling": [cmake, "--build", tree, "--parallel", jobs],
        "installing": [cmake, "--install", tree, "--prefix", site],
    }
    for step, command in steps.items():
        # The flags of the make that started us are not meant for CMake's.
        if failure := runner.run(command, {"MAKEFLAGS": ""}):
            raise StageError(f"{step} failed: {failure}")
    return site


def lay_out(site: Path) -> None:
    """Copies the Python packages, and declares the version and the entry points."""
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    built = shutil.ignore_patterns("*.so", "_C.torch-version", "__pycache__")
    for package in map(Path, settings["tool"]["scikit-build"]["wheel"]["packages"]):
        shutil.rmtree(site / package.name, ignore_errors=True)
        shutil.copytree(ROOT / package, site / package.name, ignore=built)

    project = settings["project"]
    facts = site / f"{project['name']}.dist-info"
    facts.mkdir(exist_ok=True)
    (facts / "METADATA").write_text(
        f"Metadata-Version: 2.1\nName: {project['name']}\nVersion: {project['version']}\n"
    )
    entry_points = configparser.ConfigParser()
    entry_points.read_dict(project["entry-points"])
    with (facts / "entry_points.txt").open("w") as file:
        entry_points.write(file)
    if importlib.util.find_spec("torch_tpu"):
        (site / "sitecustomize.py").write_text(_DROP_THE_EDITABLE_HOOK)


def variables_for(site: Path) -> dict[str, str]:
    """For every process that runs on the build."""
    return {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")])),
        "PYTHONUNBUFFERED": "1",
        # An image may have no bytecode and be read-only: each process would compile PyTorch anew.
        "PYTHONDONTWRITEBYTECODE": "",
        "PYTHONPYCACHEPREFIX": str(site.with_name("bytecode")),
        "HF_HUB_OFFLINE": "1",
        "TORCH_TPU_CACHE_DIR": "off",
        "TORCH_TPU_EAGER_MODE": "fused",
        "TORCH_TPU_FALLBACK": "error",
        "TORCHINDUCTOR_CACHE_DIR": str(site.with_name("inductor")),
    }


def find_cmake() -> str:
    """Python's own comes first: its environment need not have been activated."""
    if cmake := shutil.which("cmake", path=sysconfig.get_path("scripts")) or shutil.which("cmake"):
        return cmake
    raise StageError("CMake is not installed. Version 3.25 or newer is needed.")
