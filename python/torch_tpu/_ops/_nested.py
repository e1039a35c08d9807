"""Nested tensors: jagged ones, the basics of strided ones, and those of nn.TransformerEncoder.

The last keep their padding, so that the shapes on the device never depend on the lengths.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

_aten = torch.ops.aten
_library = torch.library.Library("aten", "IMPL")
_MASK_OF_KEYS = 1


def register() -> None:
    _library.impl("_nested_tensor_from_mask", _from_mask, "PrivateUse1")
    _library.impl("_transformer_encoder_layer_fwd", _encoder_layer, "NestedTensorPrivateUse1")
    _library.impl("to_padded_tensor", _to_padded, "NestedTensorPrivateUse1")
    _library.impl("_nested_get_jagged_dummy", _jagged_dummy, "PrivateUse1")


def _jagged_dummy(like: Tensor) -> Tensor:
    """Jagged tensors are written in Python for any device, but register this for CPU and CUDA."""
    dummy: Tensor = _aten._nested_get_jagged_dummy(torch.empty(0, device="cpu"))
    return dummy


def _nest(padded: Tensor, lengths: Tensor) -> Tensor:
    batch, length, width = padded.shape
    nested: Tensor = torch._nested_view_from_buffer(
        padded.flatten().clone(),
        torch.stack([lengths, torch.full_like(lengths, width)], dim=1),
        lengths.new_tensor([width, 1]).repeat(batch, 1),
        torch.arange(batch, device="cpu") * (length * width),
    )
    return nested


def _keeps_padding(nested: Tensor) -> bool:
    """Whether it is laid out as by _nest."""
    if nested.dim() != 3:
        return False
    widths = nested._nested_tensor_size()[:, 1]
    room, rest = divmod(nested.values().numel(), len(widths))
    width, starts = int(widths[0]), torch.arange(len(widths), device="cpu") * room
    return (
        width > 0
        and not (rest or room % width)
        and bool((widths == width).all())
        and nested._nested_tensor_strides().tolist() == [[width, 1]] * len(widths)
        and starts.equal(nested._nested_tensor_storage_offsets())
    )


def _unnest(nested: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The padded batch, the mask of its padding, and the lengths on the host."""
    sizes = nested._nested_tensor_size()
    if _keeps_padding(nested):
        padded = nested.values().view(len(sizes), -1, int(sizes[0, 1]))
    else:
        padded = _pad_each(nested, 0, None)
    is_padding = torch.arange(padded.shape[1], device="cpu") >= sizes[:, :1]
    return padded, is_padding.to(padded.device), sizes[:, 0]


def _pad_each(nested: Tensor, padding: float, size: Sequence[int] | None) -> Tensor:
    least = [nested.size(0), *nested._nested_tensor_size().amax(0).tolist()]
    size = size or least
    if len(size) != len(least) or any(
        given < each for given, each in zip(size, least, strict=True)
    ):
        raise RuntimeError("Value in output_size is less than NestedTensor padded size.")
    padded = nested.values().new_full((least[0], *size[1:]), padding)
    for place, part in zip(padded, nested.unbind(), strict=True):
        place[tuple(map(slice, part.shape))] = part
    return padded


def _from_mask(padded: Tensor, mask: Tensor, mask_check: bool = True) -> Tensor:
    if mask_check and not torch._nested_tensor_from_mask_left_aligned(padded, mask):
        raise RuntimeError("Mask must be left-aligned without gaps")
    return _nest(padded, mask.cpu().cumprod(dim=1).sum(dim=1))


def _encoder_layer(source: Tensor, *parameters: Any) -> Tensor:
    padded, is_padding, lengths = _unnest(source)
    padded = padded.masked_fill(is_padding[..., None], 0)
    # The dispatcher leaves out the mask and its type, which are None for a nested source.
    output = _aten._transformer_encoder_layer_fwd(padded, *parameters, is_padding, _MASK_OF_KEYS)
    return _nest(output, lengths)


def _to_padded(nested: Tensor, padding: float, size: Sequence[int] | None = None) -> Tensor:
    if not _keeps_padding(nested):
        return _pad_each(nested, padding, size)
    padded, is_padding, lengths = _unnest(nested)
    padded = padded.masked_fill(is_padding[..., None], padding)
    if size is None:
        return padded[:, : int(lengths.max())].contiguous()
    if size[1] < lengths.max() or size[2] < padded.shape[2]:
        raise RuntimeError("Value in output_size is less than NestedTensor padded size.")
    extra = (0, size[2] - padded.shape[2], 0, size[1] - padded.shape[1])
    return torch.constant_pad_nd(padded, extra, padding)
