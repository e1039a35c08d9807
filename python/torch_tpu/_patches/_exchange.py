"""Patches for handing tensors to other libraries and to other processes."""

import functools
import os
from multiprocessing import resource_sharer
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch.utils.dlpack import DLDeviceType

from torch_tpu import _core


def name_the_device_for_dlpack() -> None:
    """PyTorch's DLPack takes an external device only if that has not been given a name."""
    describe = torch.Tensor.__dlpack_device__

    @functools.wraps(describe)
    def describe_ours(self: torch.Tensor) -> Any:
        if self.device.type != "tpu":
            return describe(self)
        return DLDeviceType.kDLExtDev, self.device.index

    torch.Tensor.__dlpack_device__ = describe_ours  # type: ignore[method-assign]


def send_copies_to_other_processes(module: Any) -> None:
    """torch.multiprocessing shares the memory of a CPU or a GPU, and takes any other for a CPU's.

    A copy is sent in its place. core/engine/values/holders.h says why the two stay equal.
    """

    def reduce_storage(storage: torch.UntypedStorage) -> Any:
        if storage.device.type != "tpu":
            return module.reductions.reduce_storage(storage)
        data = bytearray(storage.nbytes())
        if not data:
            return _receive, (data, None)
        _storage_over(data).copy_(storage)
        descriptor = _core.send_storage(storage)
        try:
            return _receive, (data, resource_sharer.DupFd(descriptor))
        finally:
            os.close(descriptor)

    ForkingPickler.register(torch.UntypedStorage, reduce_storage)


def _storage_over(data: bytearray) -> torch.UntypedStorage:
    return torch.frombuffer(data, dtype=torch.uint8).untyped_storage()


def _receive(data: bytearray, holders: resource_sharer.DupFd | None) -> torch.UntypedStorage:
    storage = torch.UntypedStorage(len(data), device="tpu")
    if holders is not None:
        storage.copy_(_storage_over(data))
        _core.receive_storage(storage, holders.detach())
    return storage
