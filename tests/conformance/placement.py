"""Copies a sample to a device with its strides, offsets and shared storages intact."""

import copy

import torch
from torch.nn.utils.rnn import PackedSequence

_WIDER = {
    torch.float16: torch.float64,
    torch.bfloat16: torch.float64,
    torch.float32: torch.float64,
    torch.complex64: torch.complex128,
}


class Placement:
    """Hands out private copies of samples, in float64 if `widen` is set.

    Each storage is uploaded once and cloned on the device. The forms of one sample therefore read
    the same buffers, and XLA compiles once whatever they turn out to have in common.
    """

    def __init__(self, device, widen=False):
        self.device = torch.device(device)
        self._widen = widen
        self._uploads = {}

    def __call__(self, tree, *, spread=False, grad=False):
        """`spread` leaves gaps between elements; `grad` keeps each tensor's requires_grad."""
        bases, tensors = {}, {}

        def place_tensor(tensor):
            if id(tensor) not in tensors:
                placed = self._tensor(tensor.detach(), bases)
                placed = _spread(placed) if spread else placed
                tensors[id(tensor)] = placed.detach().requires_grad_(grad and tensor.requires_grad)
            return tensors[id(tensor)]

        return self._walk(tree, place_tensor)

    def dtype(self, dtype):
        return _WIDER.get(dtype, dtype) if self._widen else dtype

    def _walk(self, value, place_tensor):
        if isinstance(value, torch.Tensor):
            return place_tensor(value)
        if isinstance(value, torch.nn.Module):
            return _copy_module(value, place_tensor)
        if isinstance(value, PackedSequence):
            moved = self._walk([value.data, *value[2:]], place_tensor)
            return PackedSequence(moved[0], value.batch_sizes, *moved[1:])
        if type(value) in (list, tuple):
            return type(value)(self._walk(item, place_tensor) for item in value)
        if isinstance(value, dict):
            return {key: self._walk(item, place_tensor) for key, item in value.items()}
        if isinstance(value, torch.dtype):
            return self.dtype(value)
        if isinstance(value, (str, torch.device)) and str(value) == "cpu":
            return self.device
        return value

    def _tensor(self, tensor, bases):
        if tensor.layout != torch.strided or tensor.numel() == 0:
            return tensor.to(self.device, self.dtype(tensor.dtype), copy=True)
        key = (tensor.untyped_storage().data_ptr(), tensor.dtype)
        if key not in self._uploads:
            whole = _whole_storage(tensor)
            # Holding the original keeps its address from being used again.
            self._uploads[key] = whole, whole.to(self.dtype(whole.dtype)).to(self.device)
        if key not in bases:
            bases[key] = self._uploads[key][1].clone()
        view = bases[key].as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        view = view.conj() if tensor.is_conj() else view
        return view._neg_view() if tensor.is_neg() else view


def _whole_storage(tensor):
    flat = torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage())
    is_whole = tensor.is_contiguous() and tensor.numel() == flat.numel()
    return flat.view(tensor.shape) if is_whole else flat


def _spread(tensor):
    """The same values, with a conspicuous one before each of them in the storage."""
    if tensor.layout != torch.strided or not tensor.is_contiguous():
        return tensor
    is_inexact = tensor.is_floating_point() or tensor.is_complex()
    gaps = torch.full_like(tensor, torch.nan if is_inexact else 12)
    return torch.stack((gaps, tensor), -1)[..., 1]


def _copy_module(module, place_tensor):
    placed = {id(buffer): place_tensor(buffer) for buffer in module.buffers()}
    for parameter in module.parameters():
        data = place_tensor(parameter)
        placed[id(parameter)] = torch.nn.Parameter(data, data.requires_grad)
    return copy.deepcopy(module, placed)
