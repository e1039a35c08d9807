"""Opening a TPU or a GPU, with the strict plugin posing as one."""

import re
from pathlib import Path

import pytest

from tests.posing import posing_as

pytestmark = pytest.mark.not_strict  # each starts the strict plugin itself

ROOT = Path(__file__).parents[2]


@pytest.fixture
def on_chip(run_script):
    def run(chip, source, **variables):
        return run_script(source, **posing_as(chip) | {"PYTHONPATH": ROOT} | variables)

    return run


def test_a_tpu_opens_one_device_and_leaves_signals_to_the_program(on_chip):
    script = """
        import os, signal, torch
        from torch_tpu import _core
        from torch_tpu._startup import _runtime

        _runtime._SLOW_START_SECONDS = 0.01
        signal.signal(signal.SIGTERM, lambda *_: print("saved a checkpoint"))
        signal.signal(signal.SIGUSR1, lambda *_: None)
        device = torch.tpu.get_device_properties()
        os.kill(os.getpid(), signal.SIGUSR1)
        print(device.platform, device.name, device.total_memory >> 30, _core.device_place()[2])
        os.kill(os.getpid(), signal.SIGTERM)
        print((torch.ones(2).to("tpu") * 3).tolist())
    """
    result = on_chip("tpu7x", script, STRICT_PLUGIN_OPEN_MILLISECONDS=500)
    assert result.stdout == "tpu TPU v7 96 1\nsaved a checkpoint\n[3.0, 3.0]\n"
    assert "still waiting for libstrict_plugin.so" in result.stderr
    assert "insecure" not in result.stderr and "newer than" not in result.stderr


def test_a_slow_start_of_a_job_gets_advice_and_a_new_plugin_a_warning(on_chip):
    script = """
        import os, torch
        from torch_tpu._startup import _runtime

        _runtime._SLOW_START_SECONDS = 0.01
        torch.tpu.init()
        print(os.environ["LIBTPU_INIT_ARGS"])
    """
    slow = {"STRICT_PLUGIN_OPEN_MILLISECONDS": 500, "STRICT_PLUGIN_API_VERSION": "0.121"}
    result = on_chip("v6e", script, RANK=1, WORLD_SIZE=4, LIBTPU_INIT_ARGS=None, **slow)
    assert re.search("All 4 ranks.*use_insecure_grpc=true.*authentication", result.stderr)
    assert "insecure" not in result.stdout
    assert "PJRT API 0.121, which is newer than any" in result.stderr


def test_a_rank_opens_its_own_gpu(on_chip):
    script = """
        import ctypes, torch
        from tests.posing import controls

        print((torch.ones(2).to("tpu") * 3).tolist(), torch.tpu.get_device_name())
        options = controls().strict_plugin_client_options
        options.restype = ctypes.c_char_p
        print(options().decode())
    """
    result = on_chip("h100", script, LOCAL_RANK=2, CUDA_VISIBLE_DEVICES="4,5,6,7")
    assert result.stdout.splitlines() == [
        "[3.0, 3.0] NVIDIA H100",
        "visible_devices=2 preallocate=0 memory_fraction=0.95 ",
    ]


def test_a_program_that_lands_on_another_device_is_refused(on_chip):
    script = """
        import pytest, torch

        with pytest.raises(RuntimeError, match="loaded it on another device"):
            torch.ones(2).to("tpu").cos().cpu()
    """
    on_chip("v6e", script, STRICT_PLUGIN_LOADS_ELSEWHERE=1)


def test_work_that_is_new_gets_less_of_the_compilers_effort(on_chip, tmp_path):
    script = """
        import torch
        from tests.posing import controls

        with torch.device("tpu"):
            layers = [torch.nn.Linear(4, 4) for _ in range(8)]
        torch.tpu.init()
        controls().strict_plugin_fail_call(1, b"compile")  # as a libtpu that lacks an option would
        layers[0].weight.cpu()
        with torch.tpu.full_compiles():
            torch.nn.Sequential(*layers)(torch.ones(4).to("tpu")).cpu()
        assert controls().strict_plugin_failure_fired()
    """
    on_chip("v6e", script, STRICT_PLUGIN_PROGRAMS=tmp_path)
    effort_o1 = b"\xc0\x01\x13"  # field 24 of the build options
    lowered = {True: [], False: []}
    for path in tmp_path.glob("*.options"):
        options = path.read_bytes()
        assert (effort_o1 in options) == (b"xla_tpu_autofdo" in options)
        lowered[effort_o1 in options].append(path.with_suffix(".mlir").read_text())
    assert lowered[True] and not any("dot_general" in text for text in lowered[True])
    assert any("dot_general" in text for text in lowered[False])


def test_a_compiler_with_one_effort_compiles_a_program_once(on_chip):
    script = """
        import torch

        x = torch.ones(4).to("tpu")
        for _ in range(20000):
            (x + 1).cpu()
        print(torch.tpu.stats()["compiles"], torch.tpu.stats()["provisional_launches"] < 20000)
    """
    assert on_chip("h100", script).stdout == "1 True\n"


@pytest.mark.parametrize(("ignores_load_options", "compiles"), [(0, "100"), (1, "110")])
def test_ranks_share_their_own_programs(on_chip, tmp_path, ignores_load_options, compiles):
    script = """
        import os, torch
        from torch_tpu import _core

        assert (torch.ones(2).to("tpu") * 3).tolist() == [3, 3]
        assert _core.device_place()[0] == 3 - int(os.environ["RANK"])
        print(torch.tpu.stats()["compiles"], end="")
    """
    settings = {
        "WORLD_SIZE": 4,
        "TORCH_TPU_CACHE_DIR": tmp_path / "cache",
        "STRICT_PLUGIN_IGNORES_LOAD_OPTIONS": ignores_load_options,
    }
    ranks = (1, 2, 2 if ignores_load_options else 3)
    assert "".join(on_chip("v6e", script, RANK=r, **settings).stdout for r in ranks) == compiles
