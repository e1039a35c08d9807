"""PyTorch's ways to keep tensors on the host, without a wait for each copy.

Both wait unless they are told to pin their memory, which is costly on CUDA. Ours is ordinary
memory, so it is always pinned.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from torch_tpu import _C


class _Saved:
    """Nothing but an upload ever reads it, and that follows the copy in order."""

    def __init__(self, tensor: Tensor) -> None:
        self.device = tensor.device
        self.copy = torch.empty_like(tensor, device="cpu", pin_memory=True)
        self.copy.copy_(tensor, non_blocking=True)


def _is_plain(tensor: Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not tensor.is_nested
    is_ours = tensor.device.type == "tpu"
    return type(tensor) in (Tensor, torch.nn.Parameter) and is_ours and is_dense


def save_without_waiting() -> None:
    """save_on_cpu also asks CUDA whether it may pin, unless it is given another `device_type`."""
    hooks: Any = torch.autograd.graph.save_on_cpu
    initialize = hooks.__init__

    @functools.wraps(initialize)
    def take_our_tensors(self: Any, *args: Any, **kwargs: Any) -> None:
        initialize(self, *args, **kwargs)
        pack, unpack = self.pack_hook, self.unpack_hook
        self.pack_hook = lambda tensor: _Saved(tensor) if _is_plain(tensor) else pack(tensor)
        self.unpack_hook = lambda saved: (
            saved.copy.to(saved.device, non_blocking=True)
            if isinstance(saved, _Saved)
            else unpack(saved)
        )

    hooks.__init__ = take_our_tensors


def overlap_fsdp(module: Any) -> None:
    """Takes the module of FSDPParamGroup, which waits for its gradients when backward ends."""
    shard, reduce = module.FSDPParam._init_sharded_param, module.foreach_reduce

    @functools.wraps(shard)
    def shard_pinned(self: Any, *args: Any, **kwargs: Any) -> None:
        self.pin_memory |= self.offload_to_cpu and self.device.type == "tpu"
        shard(self, *args, **kwargs)

    @functools.wraps(reduce)
    def reduce_without_waiting(*args: Any, **kwargs: Any) -> Any:
        were_late = _C.set_late_conversions(True)
        try:
            return reduce(*args, **kwargs)
        finally:
            _C.set_late_conversions(were_late)

    module.FSDPParam._init_sharded_param = shard_pinned
    module.foreach_reduce = reduce_without_waiting
