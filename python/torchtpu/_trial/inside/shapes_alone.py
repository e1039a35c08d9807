"""Running without data, on the device and, while the model is being built, on the host."""

import ctypes
import functools
import math
import os
import zipfile
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from torch_tpu import _core, tpu

NOTE = (
    "With --shapes-only a value read from the device is zero, unless it follows from "
    "single numbers "
    "and small integer or boolean tensors alone. Large float tensors that the script makes on the "
    "host before its first step are zero too."
)

_MIN_ELEMENTS = 1 << 16
_M_MMAP_THRESHOLD = -3


def _is_large(value: object) -> bool:
    if not isinstance(value, Tensor) or value.layout != torch.strided:
        return False
    return value.is_floating_point() and value.numel() >= _MIN_ELEMENTS


def _is_large_size(value: object) -> bool:
    is_size = isinstance(value, list) and all(isinstance(each, int) for each in value)
    return is_size and isinstance(value, list) and math.prod(value) >= _MIN_ELEMENTS


class UntouchedHost(TorchDispatchMode):
    """Leaves large float tensors unwritten. Linux gives memory only to pages that are written."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        is_on_host = all(x.is_cpu for x in tensors) and str(kwargs.get("device") or "cpu") == "cpu"
        is_large = any(map(_is_large, tensors)) or any(map(_is_large_size, args))
        is_plain = not types and getattr(func, "namespace", "") == "aten" and not func.is_view
        if not (is_on_host and is_large and is_plain) or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        if func._schema.is_mutable:
            is_in_place = func._schema.name.endswith("_") and _is_large(args[0])
            return args[0] if is_in_place else func(*args, **kwargs)
        like = _on_meta(func, args, kwargs)
        if not _is_large(like):
            return func(*args, **kwargs)
        return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device="cpu")


def _on_meta(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    args, kwargs = tree_map_only(Tensor, lambda x: x.to("meta"), (args, kwargs))
    if any(argument.name == "device" for argument in func._schema.arguments):
        kwargs = kwargs | {"device": torch.device("meta")}
    try:
        return func(*args, **kwargs)
    except (RuntimeError, NotImplementedError):  # its result depends on data
        return None


def write_weights(model: nn.Module) -> None:
    """One that was left empty would be a constant of zeros in each program, and cost nothing."""
    for weight in model.parameters():
        local = getattr(weight, "_local_tensor", weight).data
        is_held = (
            type(local) is Tensor and local.device.type == "tpu" and local.untyped_storage().size()
        )
        if is_held and local.numel() >= _MIN_ELEMENTS:
            local.zero_()
    tpu.synchronize()


def _map_checkpoints() -> None:
    """A file that is mapped takes no memory until it is read, and these weights never are."""
    load = torch.load

    @functools.wraps(load)
    def mapping(f: Any, *args: Any, **options: Any) -> Any:
        if isinstance(f, str | os.PathLike) and zipfile.is_zipfile(f):
            options["mmap"] = True
        return load(f, *args, **options)

    vars(torch).update(load=mapping)


def drop_data() -> UntouchedHost:
    """Gives the mode, which has been entered."""
    _core.check("tt_drop_data")
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, _MIN_ELEMENTS)  # so large blocks are fresh zeros
    _map_checkpoints()
    mode = UntouchedHost()  # type: ignore[no-untyped-call]
    mode.__enter__()  # type: ignore[no-untyped-call]
    return mode
