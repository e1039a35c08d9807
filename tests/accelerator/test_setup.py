"""Finding the hardware, the kit, and the folder that stands in for an installation."""

import lzma
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import torch_tpu
from bench.accelerator import ROOT, StageError, building, kit, machine
from torch_tpu import _core
from torch_tpu._startup import _platform

pytestmark = pytest.mark.not_strict


@pytest.mark.parametrize(
    ("chips", "torch_sees_a_gpu", "listing", "asked", "expected"),
    [
        (0, False, None, "", "cpu"),
        (0, False, "No devices found.", "", "cpu"),
        (0, True, None, "", "cuda"),
        (0, False, "GPU 0: NVIDIA H100", "", "cuda"),
        (4, True, None, "", "tpu"),
        (4, True, None, "cpu", "cpu"),
    ],
)
def test_the_platform(chips, torch_sees_a_gpu, listing, asked, expected, monkeypatch, tmp_path):
    if listing:
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{listing}'\n")
        (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("TORCH_TPU_PLATFORM", asked)
    monkeypatch.setattr(_platform, "find_chips", lambda: SimpleNamespace(number=chips))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: torch_sees_a_gpu)
    gpu = SimpleNamespace(total_memory=80 << 30)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: gpu)
    seen = machine.look()
    assert seen["platform"] == expected
    assert seen["gpu_bytes"] == (80 << 30) * (expected == "cuda" and torch_sees_a_gpu)


@pytest.fixture
def no_plugin(monkeypatch):
    monkeypatch.setattr(kit, "installed_package", lambda: None)


def test_a_kit_brings_the_header_and_a_plugin_that_loads(tmp_path, no_plugin):
    package, folder, site = tmp_path / "package", tmp_path / "kit", tmp_path / "site"
    (package / "include").mkdir(parents=True)
    (package / "include" / kit.HEADER).write_text("a header")
    (package / kit.PLUGIN).symlink_to(_core.LIBRARY_PATH)  # a library that is quick to compress
    assert kit.gather(package, folder, header_only=False) < _core.LIBRARY_PATH.stat().st_size / 2
    assert (kit.header_folder(folder) / kit.HEADER).read_text() == "a header"
    kit.provide_cpu_plugin(folder, site)
    library = site / "xla_plugins" / "xla_cpu_pjrt" / kit.PLUGIN
    subprocess.run(
        [sys.executable, "-c", f"import ctypes; ctypes.CDLL('{library}').tt_find_chips"], check=True
    )
    assert kit.gather(package, folder, header_only=True) == len("a header")


def test_what_a_kit_lacks_is_named(tmp_path, no_plugin):
    with pytest.raises(StageError, match="no pjrt_c_api.h .*make accelerator-kit"):
        kit.header_folder(tmp_path)
    with pytest.raises(StageError, match="needs xla-cpu-pjrt, or xla_cpu_pjrt.so.xz"):
        kit.provide_cpu_plugin(tmp_path, tmp_path)
    (tmp_path / kit.PACKED_PLUGIN).write_bytes(lzma.compress(os.urandom(4096))[:2000])
    with pytest.raises(StageError, match="damaged"):
        kit.provide_cpu_plugin(tmp_path, tmp_path)
    assert not list(tmp_path.rglob(kit.PLUGIN))


def test_the_laid_out_folder_declares_the_version_and_the_entry_points(tmp_path):
    building.lay_out(tmp_path)
    assert not list(tmp_path.rglob("*.so"))  # those of `make build` may be for another PyTorch
    script = (
        "from importlib.metadata import distribution; ours = distribution('torchtpu'); "
        "print(ours.version, *(f'{x.group}/{x.name}={x.value}' for x in ours.entry_points))"
    )
    # With -S nothing else is installed.
    output = subprocess.check_output([sys.executable, "-S", "-c", script], cwd=tmp_path, text=True)
    assert set(output.split()) >= {
        torch_tpu.__version__,
        "torch.backends/torch_tpu=torch_tpu:_autoload",
        "torch_dynamo_backends/tpu=torch_tpu._compile.backend:compile_graph",
    }


def test_the_laid_out_folder_comes_before_an_installation(tmp_path):
    building.lay_out(tmp_path)
    script = "import importlib.util; print(importlib.util.find_spec('torch_tpu').origin)"
    variables = os.environ | building.variables_for(tmp_path)
    origin = subprocess.check_output([sys.executable, "-c", script], env=variables, text=True)
    assert Path(origin).is_relative_to(tmp_path)


@pytest.mark.slow
def test_cmake_refuses_a_folder_without_the_header(tmp_path):
    settings = [f"-DPython_EXECUTABLE={sys.executable}", f"-DTORCHTPU_PJRT_INCLUDE={tmp_path}"]
    command = [building.find_cmake(), "-S", ROOT, "-B", tmp_path, *settings]
    ended = subprocess.run(command, capture_output=True, text=True)
    assert ended.returncode and "no pjrt_c_api.h" in " ".join(ended.stderr.split())
