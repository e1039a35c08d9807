"""The legacy tensor types, such as torch.cuda.FloatTensor, and their names as strings."""

import functools
from typing import Any

import torch

from torchtpu._cuda import places

_KINDS = "BFloat16 Bool Byte Char Double Float Half Int Long Short"


class _TensorType(type):
    on_host: Any
    dtype: torch.dtype

    def __call__(cls, *args: Any, device: Any = None) -> Any:
        if len(args) == 1 and isinstance(args[0], torch.Tensor):
            return args[0].to(places.device_for(device), cls.dtype)
        return cls.on_host(*args).to(places.device_for(device))

    def __instancecheck__(cls, instance: object) -> bool:
        return (
            isinstance(instance, torch.Tensor)
            and instance.device.type == places.destination
            and (instance.dtype, instance.layout) == (cls.dtype, torch.strided)
        )


def _make_type(name: str) -> _TensorType:
    on_host = getattr(torch, name)
    facts = {"dtype": on_host.dtype, "layout": torch.strided, "is_cuda": True, "is_sparse": False}
    return _TensorType(name, (), {"__module__": __name__, "on_host": on_host, **facts})


TYPES = {f"{kind}Tensor": _make_type(f"{kind}Tensor") for kind in _KINDS.split()}
globals().update(TYPES)  # where pickle looks for them


def find(given: Any) -> _TensorType | None:
    """The type that an argument names, if that is one of CUDA's or of the device's."""
    if isinstance(given, _TensorType):
        return given
    if isinstance(given, type(torch.FloatTensor)):
        given = f"{given.__module__}.{given.__name__}"
    if not isinstance(given, str):
        return None
    module, _, name = given.rpartition(".")
    return TYPES.get(name) if module in ("torch.cuda", "torch.tpu") else None


def convert(tensor: torch.Tensor, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
    """Tensor.type."""
    if found := find(dtype):
        return tensor.to(places.device_for(None), found.dtype, *args, **kwargs)
    return tensor.type(*([] if dtype is None else [dtype]), *args, **kwargs)


def redirect_the_default() -> None:
    original = torch.set_default_tensor_type
    is_on_device = False

    @functools.wraps(original)
    def set_default(t: Any, /) -> None:
        nonlocal is_on_device
        found = find(t)
        original(found.on_host if found else t)
        if found or is_on_device:
            torch.set_default_device(places.device_for(None) if found else None)
        is_on_device = found is not None

    torch.set_default_tensor_type = set_default
