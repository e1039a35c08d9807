"""A program that never asks for the device runs as if the package were absent."""

import json

import pytest
import torch

pytestmark = [pytest.mark.slow, pytest.mark.not_strict]

UNASKED = {"TORCH_TPU_PLATFORM": None, "TORCH_TPU_PLUGIN": None}

CPU_PROGRAM = """
import multiprocessing, os, re, sys, torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file

def train():
    torch.nn.DataParallel(torch.nn.Linear(2, 2))(torch.ones(2, 2)).sum().backward()

def fork():
    child = multiprocessing.get_context("fork").Process(target=train)
    child.start()
    child.join()
    return child.exitcode

def start_group():
    dist.init_process_group(store=dist.HashStore(), rank=0, world_size=1)
    return dist.get_backend_config()

def probe_as_a_library():
    return eval(compile("hasattr(torch, 'tpu')", "site-packages/library.py", "eval"))

print(re.findall("SigCgt.*", open("/proc/self/status").read()))
save_file({"x": torch.ones(1)}, "x")
for attempt in (
    train,
    fork,
    start_group,
    probe_as_a_library,
    lambda: __import__("torch.utils._pallas").utils._pallas.has_torch_tpu(),
    lambda: load_file("x", device=0),
    lambda: torch.load(sys.path[0] + "/saved", map_location="cpu"),
    lambda: torch.device(0),
    lambda: torch.device("tpus"),
    lambda: torch.ones(1).pin_memory(),
    torch.accelerator.current_accelerator,
    lambda: torch.utils.rename_privateuse1_backend("other"),
):
    try:
        print(attempt())
    except Exception as error:
        print(type(error), str(error)[:50])
"""


def test_a_cpu_program_notices_nothing(run_script, tmp_path):
    pytest.importorskip("safetensors")
    torch.save(torch.ones(1, device="tpu"), tmp_path / "saved")
    absent, present = (
        run_script(CPU_PROGRAM, TORCH_DEVICE_BACKEND_AUTOLOAD=x, GLOO_SOCKET_IFNAME="lo", **UNASKED)
        for x in "01"
    )
    assert present.stdout == absent.stdout and "torchtpu" not in present.stderr


WAYS = {
    "a factory": "assert torch.ones(1, device='tpu:0').is_tpu",
    "a device": "torch.device('tpu')",
    "a method": "assert torch.nn.Linear(1, 1).tpu().bias.is_tpu",
    "autocast": "assert torch.autocast('tpu').fast_dtype == torch.bfloat16",
    "the module": "assert torch.tpu.is_available()",
    "an import of the module": "import torch.tpu.amp; from torch.tpu import synchronize",
    "the package": "import torch_tpu; assert torch_tpu._startup._settings.MODES",
    "a checkpoint": "assert torch.load('saved').is_tpu",
    "safetensors": "assert load_file('x', device='tpu')['x'].is_tpu",
    "a back end": "dist.init_process_group('tpu_dist', None, None, 1, 0, dist.HashStore())",
    "a seed from before": """
torch.manual_seed(5)
first = torch.rand(2, device='tpu')
torch.manual_seed(5)
assert first.equal(torch.rand(2, device='tpu'))""",
    "a backward pass from before": """
x = torch.ones(2, requires_grad=True)
x.sum().backward()
x.to('tpu').cpu().sum().backward()
assert x.grad.tolist() == [2, 2]""",
    "a spawned worker": """
torch.device('tpu')
with multiprocessing.get_context('spawn').Pool(1) as pool:
    assert pool.apply(eval, ['str(__import__("torch").accelerator.current_accelerator())']) == 'tpu'
""",
}

# Each way starts in a fork of one process, since importing torch is what takes the time.
EACH_WAY = f"""
import json, multiprocessing, os, traceback, torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file

if __name__ == "__main__":
    save_file({{"x": torch.ones(1)}}, "x")
    statuses = {{}}
    for name, source in {WAYS!r}.items():
        assert torch.accelerator.current_accelerator() is None
        if not os.fork():
            try:
                exec(source)
                assert torch.accelerator.current_accelerator().type == "tpu"
            except BaseException:
                traceback.print_exc()
                os._exit(1)
            os._exit(0)
        statuses[name] = os.wait()[1]
    print(json.dumps(statuses))
"""


def test_each_way_of_asking(run_script, tmp_path):
    pytest.importorskip("safetensors")
    torch.save(torch.ones(1, device="tpu"), tmp_path / "saved")
    result = run_script(EACH_WAY, GLOO_SOCKET_IFNAME="lo", **UNASKED)
    assert json.loads(result.stdout) == dict.fromkeys(WAYS, 0), result.stderr


@pytest.mark.long
def test_asking_late_from_compiled_code(run_script, tmp_path):
    pytest.importorskip("transformers")
    run_script(
        """
        import torch
        from transformers.utils import is_torch_tpu_available

        torch.compile(torch.sin, backend="eager")(torch.ones(1))
        assert not is_torch_tpu_available() and torch.accelerator.current_accelerator() is None

        @torch.compile(fullgraph=True)
        def double(x):
            x = x.to("tpu")
            return x * 2 if x.device.type == "tpu" else x

        assert double(torch.ones(2)).tolist() == [2, 2] and is_torch_tpu_available()
        """,
        **UNASKED,
    )
