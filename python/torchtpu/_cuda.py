"""Makes what a script asks of CUDA happen on the "tpu" device, for the rest of the process. For
a baseline, what it asks of either can go to the CPU or to CUDA instead.

Only the user's own code is told that CUDA is there. PyTorch and other libraries know the device by
its own name, and would otherwise reach for CUDA's real runtime.
"""

import functools
import re
import sys
import threading
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.overrides import TorchFunctionMode

from torch_tpu import _location, tpu

# The functions that take a device among their positional arguments.
_TAKE_A_DEVICE = torch.device, torch.Tensor.to, torch._C._nn._parse_to, torch.Tensor.pin_memory
_AS_IN_CUDA = (
    "current_device current_stream default_stream device device_count device_of empty_cache Event "
    "get_device_capability get_device_name get_device_properties get_rng_state get_rng_state_all "
    "init initial_seed is_available is_bf16_supported is_initialized manual_seed manual_seed_all "
    "max_memory_allocated max_memory_reserved mem_get_info memory_allocated memory_reserved "
    "memory_stats memory_summary reset_peak_memory_stats seed seed_all set_device set_rng_state "
    "set_rng_state_all set_stream Stream stream synchronize"
)


_destination = "tpu"
_BACK_ENDS = {"tpu": "tpu_dist", "cuda": "nccl", "cpu": "gloo"}


def _moved(place: Any) -> Any:
    if isinstance(place, torch.device) and place.type in ("cuda", "tpu"):
        return torch.device(_moved(str(place)))
    if isinstance(place, str) and place.partition(":")[0] in ("cuda", "tpu"):
        return (
            "cpu" if _destination == "cpu" else "".join((_destination, *place.partition(":")[1:]))
        )
    return place


def _on_tpu(place: Any) -> Any:
    """For the functions of torch.tpu, wherever the tensors go."""
    is_device = isinstance(place, torch.device | str) and str(place).startswith(("cuda", "cpu"))
    return "tpu" if is_device else place


class _DeviceArguments(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if "device" in kwargs:
            kwargs = {**kwargs, "device": _moved(kwargs["device"])}
        if any(func is each for each in _TAKE_A_DEVICE):  # Dynamo cannot hash every function
            args = [_moved(each) for each in args]
        return func(*args, **kwargs)


def _translated(function: Callable[..., Any], translate: Callable[[Any], Any] = _moved) -> Any:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*map(translate, args), **{key: translate(x) for key, x in kwargs.items()})

    return call


def _translate_arguments(owner: Any, name: str, translate: Callable[[Any], Any] = _moved) -> None:
    setattr(owner, name, _translated(getattr(owner, name), translate))


class _CudaModule(type(sys)):  # type: ignore[misc]
    """torch.cuda, whose attributes depend on who asks."""

    def __getattribute__(self, name: str) -> Any:
        if name in _STAND_INS and _location.is_own(sys._getframe(1).f_code.co_filename):
            return _STAND_INS[name]
        return super().__getattribute__(name)


_STAND_INS = {name: _translated(getattr(tpu, name), _on_tpu) for name in _AS_IN_CUDA.split()}


def _to_device(tensor: torch.Tensor, device: Any = None, *args: Any, **kwargs: Any) -> torch.Tensor:
    place = f"tpu:{device}" if isinstance(device, int) else device or "tpu"
    return tensor.to(_moved(place), None, *args, **kwargs)


def _back_end(name: Any) -> Any:
    if not isinstance(name, str) or not re.search("nccl|tpu_dist", name.lower()):
        return name
    if ":" in name and _destination != "cpu":
        return f"cpu:gloo,{_destination}:{_BACK_ENDS[_destination]}"
    return _BACK_ENDS[_destination]


def _drop_device_ids() -> None:
    """DDP refuses them for a module on the CPU."""
    parallel: Any = torch.nn.parallel.DistributedDataParallel
    start = parallel.__init__

    def start_without(self: Any, module: Any, *_ids: Any, **settings: Any) -> None:
        start(self, module, **settings | {"device_ids": None, "output_device": None})

    parallel.__init__ = start_without


def _redirect_mixed_precision() -> None:
    autocast, scaler = torch.autocast.__init__, torch.amp.GradScaler.__init__

    def start_autocast(
        self: Any, device_type: str, dtype: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        if device_type in ("cuda", "tpu"):
            dtype = dtype or torch.get_autocast_dtype(device_type)
        autocast(self, _moved(device_type), dtype, *args, **kwargs)

    def start_scaler(self: Any, device: str = "cuda", *args: Any, **kwargs: Any) -> None:
        scaler(self, _moved(device), *args, **kwargs)

    torch.autocast.__init__ = start_autocast  # type: ignore[method-assign]
    torch.amp.GradScaler.__init__ = start_scaler  # type: ignore[method-assign]


def _restore(storage: Any, location: str) -> Any:
    return storage.to(device=torch.device(_destination)) if _moved(location) != location else None


def _enter_on_new_threads(mode: TorchFunctionMode) -> None:
    run = threading.Thread._bootstrap_inner  # type: ignore[attr-defined]

    def run_in_mode(thread: threading.Thread) -> None:
        with mode:
            run(thread)

    threading.Thread._bootstrap_inner = run_in_mode  # type: ignore[attr-defined]


def redirect(destination: str = "tpu") -> None:
    global _destination
    _destination = destination
    if destination != "cuda":
        torch.cuda.__class__ = _CudaModule
    if destination == "cpu":
        _drop_device_ids()
    torch.Tensor.tpu = _to_device  # type: ignore[attr-defined]
    torch.Tensor.cuda = _to_device  # type: ignore[method-assign, assignment]
    _redirect_mixed_precision()
    _translate_arguments(torch, "set_default_device")
    for name in ("init_process_group", "new_group"):
        _translate_arguments(dist, name, _back_end)
    _translate_arguments(dist.device_mesh, "init_device_mesh")
    torch.serialization.register_package(19, lambda _: None, _restore)  # just ahead of CUDA's
    _enter_on_new_threads(_DeviceArguments().__enter__())  # type: ignore[no-untyped-call]
