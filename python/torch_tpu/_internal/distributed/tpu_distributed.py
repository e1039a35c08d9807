import torch.distributed as dist

from torch_tpu.tpu import devices
from torch_tpu.tpu.distributed import _backend


def all_global_device_ids() -> list[int]:
    """By rank. On a TPU a device's id need not be its rank."""
    return [device.id for device in _backend.rank_devices()]


def global_device_id() -> int:
    return all_global_device_ids()[dist.get_rank()]


def device_debug_string() -> str:
    device = _backend.rank_devices()[dist.get_rank()]
    return f"{devices.get_device_name()} (id={device.id}, coordinates={tuple(device.coordinates)})"
