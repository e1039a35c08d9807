"""What tests/commands/test_run.py runs under `torchtpu run`. It prints each check's error, or null.

The answers are those that CUDA documents.
"""

import inspect
import json
import multiprocessing
import pickle
import subprocess
import sys
import traceback
import warnings

import pytest
import torch
from torch.cuda.random import manual_seed

DEVICE_AT_IMPORT = "cuda" if torch.cuda.is_available() else "cpu"


def draw(**settings):
    return torch.rand(3, device="cuda", **settings).tolist()


def check_custom_functions_follow_autocast():
    seen = []

    def square(decorate_forward, decorate_backward):
        class Square(torch.autograd.Function):
            @staticmethod
            @decorate_forward
            def forward(_context, x):
                return x @ x

            @staticmethod
            @decorate_backward
            def backward(_context, gradient):
                seen.append((gradient.float() @ gradient.float()).dtype)
                return gradient

        with torch.autocast("cuda"):
            y = Square.apply(torch.full((2, 2), 300.0, requires_grad=True).cuda().half())
        y.sum().backward()
        return y[0, 0].item()

    new, old = torch.amp, torch.cuda.amp
    exact = new.custom_fwd(device_type="cuda", cast_inputs=torch.float32)
    assert square(exact, new.custom_bwd(device_type="cuda")) == 180000
    assert square(old.custom_fwd(cast_inputs=torch.float32), old.custom_bwd) == 180000
    assert square(old.custom_fwd, old.custom_bwd) == torch.inf
    assert seen == [torch.float32, torch.float32, torch.float16]


def check_the_state_of_autocast():
    def state():
        x = torch.ones(2, 2).cuda()
        assert torch.is_autocast_enabled() == torch.is_autocast_enabled("cuda")
        return torch.is_autocast_enabled(), torch.get_autocast_dtype("cuda"), (x @ x).dtype

    with torch.autocast("cuda", torch.bfloat16):
        with torch.cuda.amp.autocast(enabled=False):
            assert state() == (False, torch.float16, torch.float32)
        assert state() == (True, torch.bfloat16, torch.bfloat16)
    assert state() == (False, torch.float16, torch.float32)
    torch.set_autocast_enabled("cuda", True)
    assert state() == (True, torch.float16, torch.float16)
    torch.set_autocast_enabled(False)
    assert state() == (False, torch.float16, torch.float32)


def check_seeds():
    torch.cuda.manual_seed(3)
    first = draw()
    for seed in (manual_seed, torch.cuda.random.manual_seed_all):
        seed(3)
        with torch.random.fork_rng():
            draw()
        assert draw() == first
    torch.cuda.default_generators[0].manual_seed(3)
    assert draw() == first == draw(generator=torch.Generator(device="cuda").manual_seed(3))
    assert isinstance(torch.default_generator, torch.Generator)


def check_legacy_tensor_types():
    floats, longs = torch.cuda.FloatTensor, pickle.loads(pickle.dumps(torch.cuda.LongTensor))
    x = floats([1, 2])
    assert x.tolist() == [1, 2] and floats(2, 3).shape == (2, 3) and floats().numel() == 0
    assert isinstance(x, floats) and not isinstance(x, longs) and not isinstance(x.cpu(), floats)
    for name in (longs, "torch.cuda.LongTensor", x.long().type()):
        assert isinstance(torch.ones(2).type(name), longs)
    assert x.type(torch.FloatTensor).is_cpu and x.type(torch.int32).device == x.device
    assert isinstance(torch.nn.Linear(1, 1).type(torch.cuda.HalfTensor).bias, torch.cuda.HalfTensor)
    torch.set_default_tensor_type(torch.cuda.DoubleTensor)
    assert isinstance(torch.ones(1), torch.cuda.DoubleTensor)
    torch.set_default_tensor_type(torch.FloatTensor)
    assert isinstance(torch.ones(1), torch.FloatTensor)


def check_queries_and_ranges():
    properties = torch.cuda.get_device_properties("cuda:0")
    assert torch.cuda.get_device_capability() == (properties.major, properties.minor)
    held = torch.ones(256, device="cuda")
    assert torch.cuda.memory.memory_allocated(held.device) >= 1024
    with torch.cuda.device("cuda:0"), torch.cuda.stream(stream := torch.cuda.streams.Stream()):
        assert torch.cuda.current_stream() == stream and isinstance(stream, torch.cuda.Stream)
    with torch.profiler.profile() as profile, torch.cuda.nvtx.range("outer {}", 1):
        torch.cuda.nvtx.range_push("inner")
        torch.cuda.nvtx.range_pop()
    assert {"outer 1", "inner"} <= {event.name for event in profile.events()}


def check_no_name_reaches_cuda():
    modules = [x for name, x in vars(torch.cuda).items() if name in torch.cuda.__all__]
    refused = set()
    for module in (torch.cuda, *filter(inspect.ismodule, modules)):
        for name in getattr(module, "__all__", ()) if module is not torch.cuda.amp else ():
            value = getattr(module, name)
            if not callable(value) or (inspect.isclass(value) and issubclass(value, Exception)):
                continue
            try:
                value()
            except NotImplementedError as error:
                assert f"{name} needs CUDA" in str(error)
                refused.add(name)
            except TypeError as error:
                assert "required positional argument" in str(error), name
    assert {"CUDAGraph", "memory_snapshot", "FloatStorage", "all_reduce", "start"} <= refused
    assert not refused & {"synchronize", "seed", "memory_cached", "Event", "HalfTensor"}
    with pytest.raises(NotImplementedError, match="torch.compile"):
        torch.cuda.make_graphed_callables(torch.sin, ())


def check_compiled_code():
    def forward(x):
        torch.cuda.nvtx.range_push("forward")
        x = x + torch.ones(2, device=torch.cuda.current_device()).type(torch.cuda.FloatTensor)
        with torch.cuda.amp.autocast(dtype=torch.bfloat16), torch.cuda.nvtx.range("product"):
            y = x @ x * (torch.cuda.is_available() + torch.is_autocast_enabled())
        torch.cuda.nvtx.range_pop()
        torch.cuda.synchronize()
        return y * torch.cuda.device_count()

    x = torch.ones(2, 2).cuda()
    y = torch.compile(forward)(x)
    assert y.dtype == torch.bfloat16 and y.tolist() == forward(x).tolist() == [[16, 16]] * 2

    @torch.compile(fullgraph=True)
    def whole(x):
        with torch.autocast("cuda"):
            return x @ x * torch.cuda.is_available()

    assert whole(x).dtype == torch.float16 and whole(x).tolist() == [[2, 2]] * 2


def report_device(queue):
    queue.put(torch.ones(1, device=DEVICE_AT_IMPORT).device.type)


def check_child_processes():
    context = multiprocessing.get_context("spawn")
    worker = context.Process(target=report_device, args=[queue := context.SimpleQueue()])
    worker.start()
    worker.join()
    assert worker.exitcode == 0 and queue.get() == "tpu"
    assert subprocess.check_output([sys.executable, __file__, "child"], text=True) == "cuda\n"


CHECKS = {name: check for name, check in globals().items() if name.startswith("check_")}


def error_of(check):
    try:
        check()
    except Exception:
        return traceback.format_exc()
    return None


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    if sys.argv[1:] == ["child"]:
        print(DEVICE_AT_IMPORT)
    else:
        print(json.dumps({name: error_of(check) for name, check in CHECKS.items()}))
