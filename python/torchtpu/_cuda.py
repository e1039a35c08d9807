"""Makes what a script asks of CUDA happen on the "tpu" device, for the rest of the process.

Only the user's own code is told that CUDA is there. PyTorch and other libraries know the device by
its own name, and would otherwise reach for CUDA's real runtime.
"""

import functools
import sys
import threading
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.overrides import TorchFunctionMode

from torch_tpu import _location, tpu

# The functions that take a device among their positional arguments.
_TAKE_A_DEVICE = {torch.device, torch.Tensor.to, torch._C._nn._parse_to, torch.Tensor.pin_memory}
_AS_IN_CUDA = (
    "current_device current_stream default_stream device device_count device_of empty_cache Event "
    "get_device_capability get_device_name get_device_properties get_rng_state get_rng_state_all "
    "init initial_seed is_available is_bf16_supported is_initialized manual_seed manual_seed_all "
    "max_memory_allocated max_memory_reserved mem_get_info memory_allocated memory_reserved "
    "memory_stats memory_summary reset_peak_memory_stats seed seed_all set_device set_rng_state "
    "set_rng_state_all set_stream Stream stream synchronize"
)


def _on_tpu(place: Any) -> Any:
    if isinstance(place, torch.device) and place.type == "cuda":
        return torch.device(_on_tpu(str(place)))
    if isinstance(place, str) and place.partition(":")[0] == "cuda":
        return f"tpu{place.removeprefix('cuda')}"
    return place


class _DeviceArguments(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if "device" in kwargs:
            kwargs = {**kwargs, "device": _on_tpu(kwargs["device"])}
        if func in _TAKE_A_DEVICE:
            args = [_on_tpu(each) for each in args]
        return func(*args, **kwargs)


def _translated(function: Callable[..., Any], translate: Callable[[Any], Any] = _on_tpu) -> Any:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*map(translate, args), **{key: translate(x) for key, x in kwargs.items()})

    return call


def _translate_arguments(owner: Any, name: str, translate: Callable[[Any], Any] = _on_tpu) -> None:
    setattr(owner, name, _translated(getattr(owner, name), translate))


def _is_the_users(file: str) -> bool:
    return _location.is_users(file) and "-packages" not in file


class _CudaModule(type(sys)):  # type: ignore[misc]
    """torch.cuda, whose attributes depend on who asks."""

    def __getattribute__(self, name: str) -> Any:
        if name in _STAND_INS and _is_the_users(sys._getframe(1).f_code.co_filename):
            return _STAND_INS[name]
        return super().__getattribute__(name)


_STAND_INS = {name: _translated(getattr(tpu, name)) for name in _AS_IN_CUDA.split()}


def _to_device(tensor: torch.Tensor, device: Any = None, *args: Any, **kwargs: Any) -> torch.Tensor:
    place = torch.device("tpu", device) if isinstance(device, int) else _on_tpu(device) or "tpu"
    return tensor.to(place, None, *args, **kwargs)


def _back_end(name: Any) -> Any:
    is_nccl = isinstance(name, str) and "nccl" in name.lower()
    return name.lower().replace("nccl", "tpu_dist").replace("cuda:", "tpu:") if is_nccl else name


def _redirect_mixed_precision() -> None:
    autocast, scaler = torch.autocast.__init__, torch.amp.GradScaler.__init__

    def start_autocast(
        self: Any, device_type: str, dtype: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        if device_type == "cuda":
            device_type, dtype = "tpu", dtype or torch.float16
        autocast(self, device_type, dtype, *args, **kwargs)

    def start_scaler(self: Any, device: str = "cuda", *args: Any, **kwargs: Any) -> None:
        scaler(self, _on_tpu(device), *args, **kwargs)

    torch.autocast.__init__ = start_autocast  # type: ignore[method-assign]
    torch.amp.GradScaler.__init__ = start_scaler  # type: ignore[method-assign]


def _restore(storage: Any, location: str) -> Any:
    return storage.tpu() if location.startswith("cuda") else None


def _enter_on_new_threads(mode: TorchFunctionMode) -> None:
    run = threading.Thread._bootstrap_inner  # type: ignore[attr-defined]

    def run_in_mode(thread: threading.Thread) -> None:
        with mode:
            run(thread)

    threading.Thread._bootstrap_inner = run_in_mode  # type: ignore[attr-defined]


def redirect() -> None:
    torch.cuda.__class__ = _CudaModule
    torch.Tensor.cuda = _to_device  # type: ignore[method-assign, assignment]
    _redirect_mixed_precision()
    _translate_arguments(torch, "set_default_device")
    for name in ("init_process_group", "new_group"):
        _translate_arguments(dist, name, _back_end)
    _translate_arguments(dist.device_mesh, "init_device_mesh")
    torch.serialization.register_package(19, lambda _: None, _restore)  # just ahead of CUDA's
    _enter_on_new_threads(_DeviceArguments().__enter__())  # type: ignore[no-untyped-call]
