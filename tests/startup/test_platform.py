"""Which plugin runs the programs, and what a user sees when there is none. None loads libtpu."""

import sys

import pytest

from torch_tpu import _core
from torch_tpu._internal.utils import hardware
from torch_tpu._startup import _platform

pytestmark = pytest.mark.not_strict

GOOGLE = 0x1AE0
V5E, V6E, V7 = (GOOGLE, 0x0063), (GOOGLE, 0x006F), (GOOGLE, 0x0076)
V3, V4, V8I, V8T = (GOOGLE, 0x0027), (GOOGLE, 0x005E), (GOOGLE, 0x0083), (GOOGLE, 0x007C)
NOT_TPUS = [(GOOGLE, 0x0042), (0x8086, 0x0063)]  # Google's network card, and another vendor's chip


@pytest.fixture
def machine(monkeypatch, mock_pci, tmp_path):
    monkeypatch.setattr(_platform, "DEVICE_FOLDER", tmp_path / "dev")
    for name in ("TORCH_TPU_PLATFORM", "TORCH_TPU_PLUGIN", "TPU_LIBRARY_PATH"):
        monkeypatch.delenv(name, raising=False)
    return lambda *devices: monkeypatch.setattr(_platform, "PCI_FOLDER", mock_pci(*devices))


def test_without_a_tpu_the_cpu_plugin_runs(machine):
    machine(*NOT_TPUS)
    assert _platform.choose_plugin() == (_platform.cpu_plugin(), False)
    assert hardware.get_tpu_device_count() == 0
    with pytest.raises(RuntimeError, match="no TPU"):
        hardware.get_tpu_topology()


@pytest.fixture
def libtpu(monkeypatch, tmp_path):
    """The library of a package that is laid out as libtpu's is, and is empty."""
    (package := tmp_path / "libtpu").mkdir()
    (package / "__init__.py").touch()
    (package / "libtpu.so").touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "libtpu", raising=False)  # JAX imports it
    return package / "libtpu.so"


def test_a_tpu_gets_libtpu_without_importing_it(machine, libtpu):
    machine(*NOT_TPUS, V5E)
    assert _platform.choose_plugin() == (libtpu, True)
    assert "libtpu" not in sys.modules


def test_the_cpu_can_be_chosen_beside_a_tpu(machine, monkeypatch):
    machine(V5E)
    monkeypatch.setenv("TORCH_TPU_PLATFORM", "CPU")
    assert _platform.choose_plugin() == (_platform.cpu_plugin(), False)


@pytest.mark.parametrize("variable", ["TORCH_TPU_PLUGIN", "TPU_LIBRARY_PATH"])
def test_libtpu_by_path(machine, monkeypatch, tmp_path, variable):
    machine(V6E)
    library = tmp_path / "libtpu-nightly.so"
    library.touch()
    monkeypatch.setenv(variable, str(library))
    assert _platform.choose_plugin() == (library, True)


def test_libtpu_is_refused_without_a_tpu(machine, monkeypatch, libtpu):
    machine(*NOT_TPUS)
    monkeypatch.setenv("TORCH_TPU_PLUGIN", str(libtpu))
    with pytest.raises(RuntimeError, match="TORCH_TPU_PLUGIN asks for a TPU"):
        _platform.choose_plugin()
    monkeypatch.delenv("TORCH_TPU_PLUGIN")
    monkeypatch.setenv("TORCH_TPU_PLATFORM", "tpu")
    with pytest.raises(RuntimeError, match="TORCH_TPU_PLATFORM asks for a TPU"):
        _platform.choose_plugin()


def test_the_cuda_plugin_is_found_in_its_package(machine, monkeypatch, tmp_path):
    machine()
    monkeypatch.setenv("TORCH_TPU_PLATFORM", "cuda")
    monkeypatch.setattr(_platform, "_CUDA_PACKAGES", ("mock_plugins.cuda",))
    with pytest.raises(RuntimeError, match=r"no CUDA plugin.*jax\[cuda13\]"):
        _platform.choose_plugin()
    plugin = tmp_path / "mock_plugins/cuda/xla_cuda_plugin.so"
    plugin.parent.mkdir(parents=True)
    plugin.touch()
    monkeypatch.syspath_prepend(tmp_path)
    assert _platform.choose_plugin() == (plugin, False)


@pytest.mark.parametrize(
    ("chips", "name", "devices", "gibibytes", "topology"),
    [
        ([V5E] * 8, "TPU v5e", 8, 16, "2,4,1"),
        ([V6E], "TPU v6e", 1, 32, "1,1,1"),
        ([V7] * 8, "TPU v7", 8, 96, "2,2,1,2"),
        ([V8I] * 4, "TPU v8i", 4, 143, "2,1,1,2"),
        ([V8T] * 4, "TPU v8t", 4, 215, "2,2,1"),
    ],
)
def test_hardware_facts(machine, chips, name, devices, gibibytes, topology):
    machine(*chips)
    assert hardware.get_tpu_device_name() == name
    assert hardware.get_tpu_device_count() == devices
    assert hardware.get_hbm_bytes_per_device() >> 30 == gibibytes
    assert hardware.get_tpu_topology() == topology
    with pytest.raises(ValueError, match="3 devices"):
        hardware.get_tpu_topology(world_size=3)


def add_device_files(*names):
    for name in names:
        (path := _platform.DEVICE_FOLDER / name).parent.mkdir(parents=True, exist_ok=True)
        path.touch()


@pytest.mark.parametrize(
    ("chip", "files", "count"),
    [
        (V6E, ["vfio/vfio", "vfio/11", "vfio/13", "vfio/99"], 2),
        (V6E, ["vfio/devices/vfio2"], 1),
        (V6E, [], 0),
        (V4, ["accel0", "accel1", "accel2"], 3),
        (V3, [f"accel{index}" for index in range(8)], 4),
    ],
)
def test_a_container_has_only_the_chips_whose_files_it_was_given(machine, chip, files, count):
    machine(*[chip] * 4)
    for index, entry in enumerate(sorted(_platform.PCI_FOLDER.iterdir())):
        (entry / "iommu_group").symlink_to(f"../../../kernel/iommu_groups/{10 + index}")
        (entry / f"vfio-dev/vfio{index}").mkdir(parents=True)
    add_device_files(*files)
    assert hardware.get_tpu_device_count() == count


@pytest.mark.parametrize(
    ("text", "chips"),
    [
        ("4 x v6e", (4, "v6e", 1)),
        (" '4\N{MULTIPLICATION SIGN}TPU v7'\r", (8, "tpu7x", 2)),
        ("2*tpu7x", (4, "tpu7x", 2)),
        ("V9X", (1, "v9x", 1)),
    ],
)
def test_chips_that_were_not_found_can_be_named(machine, monkeypatch, libtpu, text, chips):
    machine()
    monkeypatch.setenv("TORCH_TPU_CHIPS", text)
    assert _platform.find_chips() == chips
    assert _platform.choose_plugin() == (libtpu, True)
    for wrong in ("4", "0 x v6e", "v6e-8"):
        monkeypatch.setenv("TORCH_TPU_CHIPS", wrong)
        with pytest.raises(ValueError, match="TORCH_TPU_CHIPS cannot be .*4 x v6e"):
            _platform.choose_plugin()
    monkeypatch.delenv("TORCH_TPU_CHIPS")
    assert not _platform.find_chips().number


def test_the_device_works_once_each_fault_is_corrected(run_script, mock_pci, tmp_path):
    (tmp_path / "text.so").write_text("not a library")
    result = run_script(
        f"""
        import os, sys
        import torch, torch_tpu
        from torch_tpu._startup import _platform

        def fails(exception, *words, **settings):
            os.environ.update(settings)
            try:
                torch.ones(2, device="tpu")
            except exception as error:
                assert all(word in str(error) for word in words), error
            else:
                raise AssertionError(settings)
            assert not torch.tpu.is_initialized()
            for name in settings:
                del os.environ[name]

        fails(ValueError, "debug, strict, fused", TORCH_TPU_EAGER_MODE="fast")
        fails(ValueError, "warn, error", TORCH_TPU_FALLBACK="never")
        fails(RuntimeError, "missing.so", "not a file", TORCH_TPU_PLUGIN="missing.so")
        fails(RuntimeError, "text.so", TORCH_TPU_PLUGIN="text.so")
        fails(RuntimeError, "GetPjrtApi", TORCH_TPU_PLUGIN={str(_core.LIBRARY_PATH)!r})
        fails(ValueError, "compiles, cuts", TORCH_TPU_LOG="all")

        sys.modules["libtpu"] = None  # as if it were not installed
        assert _platform.find_libtpu() is None
        _platform.PCI_FOLDER = {str(mock_pci(V5E))!r}
        fails(RuntimeError, "has a TPU (v5e)", "pip install libtpu")
        _platform.PCI_FOLDER = {str(tmp_path)!r}

        with torch.tpu.capture() as programs:
            assert (torch.ones(2, device="tpu") + 1).tolist() == [2, 2]
        assert torch.tpu.platform() == "cpu" and "TPU" not in torch.tpu.get_device_name()
        try:
            programs[0].compile_for("v6e-1")
        except RuntimeError as error:
            print(error)
        """,
        TORCH_TPU_EAGER_MODE="fast",
        TORCH_TPU_PLATFORM=None,
        TORCH_TPU_PLUGIN=None,
        TPU_LIBRARY_PATH=None,
    )
    assert "needs libtpu, which is not installed" in result.stdout
    assert result.stderr.count("running on XLA's CPU plugin") == 1
