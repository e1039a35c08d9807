"""torchao, where it asks CUDA about the hardware or works round cuBLAS."""

import functools
from typing import Any
from unittest import mock

import torch
from torch import Tensor


def multiply_int8_directly(module: Any) -> None:
    """It prints an operand to see whether it is fake, which reads from the device in each layer,
    and it sends sizes that cuBLAS refuses to the CPU."""
    original = module.safe_int_mm

    @functools.wraps(original)
    def safe_int_mm(input: Tensor, mat2: Tensor) -> Any:
        is_ours = input.device.type == "tpu" and input.dtype == mat2.dtype == torch.int8
        return (torch._int_mm if is_ours else original)(input, mat2)

    module.safe_int_mm = safe_int_mm


def allow_float8_activations(module: Any) -> None:
    """It wants a recent GPU even for the scales that _scaled_mm takes. The others need Triton."""
    if not (original := getattr(module, "_check_hardware_support", None)):
        return

    @functools.wraps(original)
    def check(granularities: Any) -> None:
        if set(map(type, granularities)) not in ({module.PerTensor}, {module.PerRow}):
            original(granularities)

    module._check_hardware_support = check


def allow_packed_int4(module: Any) -> None:
    """It asks CUDA for a capability, wherever the weight is."""
    packed = module.Int4TilePackedTo4dTensor
    original = packed.from_hp.__func__

    @functools.wraps(original)
    def from_hp(cls: type, hp_tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        if hp_tensor.device.type != "tpu":
            return original(cls, hp_tensor, *args, **kwargs)
        with mock.patch.object(torch.cuda, "get_device_capability", return_value=(8, 0)):
            return original(cls, hp_tensor, *args, **kwargs)

    packed.from_hp = classmethod(from_hp)
