"""Makes what a script asks of CUDA happen on the "tpu" device, for the rest of the process and in
its children. For a baseline, what it asks of either can go to the CPU or to CUDA instead.

Only the user's own code is told that CUDA is there. PyTorch and other libraries know the device by
its own name, and would otherwise reach for CUDA's real runtime.
"""

import functools
import os
import re
import threading
from typing import Any

import torch
import torch.distributed as dist
from torch.overrides import TorchFunctionMode

from torch_tpu._startup import _settings
from torchtpu._cuda import names, places, precision, tensor_types
from torchtpu._cuda.places import moved

# The functions that take a device among their positional arguments.
_TAKE_A_DEVICE = torch.device, torch.Tensor.to, torch._C._nn._parse_to, torch.Tensor.pin_memory
_TYPE = torch.Tensor.type
_BACK_ENDS = {"tpu": "tpu_dist", "cuda": "nccl", "cpu": "gloo"}


class _DeviceArguments(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if "device" in kwargs:
            kwargs = {**kwargs, "device": moved(kwargs["device"])}
        if any(func is each for each in _TAKE_A_DEVICE):  # Dynamo cannot hash every function
            args = [moved(each) for each in args]
        elif func is _TYPE:
            return tensor_types.convert(*args, **kwargs)
        return func(*args, **kwargs)


def _to_device(tensor: torch.Tensor, device: Any = None, *args: Any, **kwargs: Any) -> torch.Tensor:
    return tensor.to(places.device_for(device), None, *args, **kwargs)


def _storage_to_device(storage: Any, device: Any = None, non_blocking: bool = False) -> Any:
    return storage.to(device=torch.device(places.device_for(device)), non_blocking=non_blocking)


def _back_end(name: Any) -> Any:
    if not isinstance(name, str) or not re.search("nccl|tpu_dist", name.lower()):
        return name
    if ":" in name and places.destination != "cpu":
        return f"cpu:gloo,{places.destination}:{_BACK_ENDS[places.destination]}"
    return _BACK_ENDS[places.destination]


def _drop_device_ids() -> None:
    """DDP refuses them for a module on the CPU."""
    parallel: Any = torch.nn.parallel.DistributedDataParallel
    start = parallel.__init__

    def start_without(self: Any, module: Any, *_ids: Any, **settings: Any) -> None:
        start(self, module, **settings | {"device_ids": None, "output_device": None})

    parallel.__init__ = start_without


def _redirect_generators() -> None:
    original: Any = torch.Generator

    class GeneratorType(type(original)):  # type: ignore[misc]
        def __call__(cls, device: Any = "cpu") -> Any:
            return original(moved(device))

        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, original)

    vars(torch).update(Generator=GeneratorType("Generator", (original,), {"__module__": "torch"}))
    fork: Any = torch.random.fork_rng

    @functools.wraps(fork)
    def fork_on_device(*args: Any, device_type: str | None = None, **kwargs: Any) -> Any:
        if places.destination == "cpu":  # whose generator is always forked
            return fork([], *args[1:], **{k: x for k, x in kwargs.items() if k != "devices"})
        return fork(*args, device_type=moved(device_type or "cuda"), **kwargs)

    torch.random.fork_rng = fork_on_device


def _restore(storage: Any, location: str) -> Any:
    return _storage_to_device(storage) if moved(location) != location else None


def _enter_on_new_threads(mode: TorchFunctionMode) -> None:
    run = threading.Thread._bootstrap_inner  # type: ignore[attr-defined]

    def run_in_mode(thread: threading.Thread) -> None:
        with mode:
            run(thread)

    threading.Thread._bootstrap_inner = run_in_mode  # type: ignore[attr-defined]


def redirect(destination: str = "tpu") -> None:
    places.destination = os.environ[_settings.REDIRECTION] = destination
    if destination != "cuda":
        names.redirect()
        tensor_types.redirect_the_default()
        torch.UntypedStorage.cuda = _storage_to_device  # type: ignore[method-assign, assignment]
    if destination == "cpu":
        _drop_device_ids()
    torch.Tensor.tpu = _to_device  # type: ignore[attr-defined]
    torch.Tensor.cuda = _to_device  # type: ignore[method-assign, assignment]
    precision.redirect()
    _redirect_generators()
    places.translate_arguments(torch, "set_default_device")
    for name in ("init_process_group", "new_group"):
        places.translate_arguments(dist, name, _back_end)
    for owner in (dist, dist.device_mesh):
        places.translate_arguments(owner, "init_device_mesh")
    places.translate_arguments(dist.device_mesh.DeviceMesh, "__init__")
    torch.serialization.register_package(19, lambda _: None, _restore)  # just ahead of CUDA's
    _enter_on_new_threads(_DeviceArguments().__enter__())  # type: ignore[no-untyped-call]
