"""The process's one device, and what it is."""

import dataclasses
import sys
from typing import Any

import torch
from torch.types import Device

from torch_tpu import _C, _core
from torch_tpu._startup import _launch, _platform, _runtime

_IS_TORCHRUN = any(
    word.rpartition("/")[2] in ("torchrun", "torch.distributed.run") for word in sys.orig_argv[1:3]
)


@dataclasses.dataclass(frozen=True)
class DeviceProperties:
    name: str
    platform: str
    total_memory: int
    plugin_version: str
    pjrt_version: tuple[int, int]
    multi_processor_count: int = 1


def _get_device_index(device: Device, optional: bool = True, allow_cpu: bool = False) -> int:
    """The index that an argument names. None and a bare "tpu" name the current device."""
    if isinstance(device, str):
        device = torch.device(device)
    if isinstance(device, torch.device):
        if allow_cpu and device.type == "cpu":
            return -1
        if device.type != "tpu":
            raise ValueError(f"Expected a tpu device, but got: {device}")
        device = device.index
    if device is None:
        if not optional:
            raise ValueError("Expected a torch.device with a specified index or an integer")
        return current_device()
    if not isinstance(device, int):
        raise TypeError(f"Expected a torch.device, a str or an int, but got: {device!r}")
    return device


def check_device(device: Device) -> int:
    """The argument must name this process's device, whose own index is returned."""
    index = _get_device_index(device)
    if index < 0 or (index >= _C.device_count and not _C.is_device_index(index)):
        raise RuntimeError(
            f"Invalid device index {index}: a process has one device, tpu:{current_device()}."
        )
    return current_device()


def is_available() -> bool:
    """Always true: a faulty set-up raises at first use, so that no job quietly goes without."""
    return True


def is_initialized() -> bool:
    return _runtime.is_open()


def init() -> None:
    """Opens the device now, which otherwise happens at its first use."""
    _runtime.open_device()


def lazy_init() -> None:
    """init(), as PyTorch calls it before anything that touches the device.

    torch.accelerator calls it even to name the current device or stream, which torch.compile asks
    for CPU work too. That must not claim a chip, so there the first allocation opens the device.
    """
    caller = sys._getframe().f_back
    if caller is None or caller.f_globals is not vars(torch.accelerator):
        init()


def device_count() -> int:
    """One; in a worker, as many as its host has workers; and for torchrun, the host's devices."""
    if _IS_TORCHRUN:
        return _launch.host_device_count() or 1
    return _C.device_count


def current_device() -> int:
    return _C.device_index


def set_device(device: Device) -> None:
    """Selects a device. As in torch.cuda, a negative index changes nothing."""
    if _get_device_index(device) >= 0:
        check_device(device)


class device:
    """Selects a device inside a `with`."""

    def __init__(self, device: Device) -> None:
        self.idx = _get_device_index(device)

    def __enter__(self) -> None:
        set_device(self.idx)

    def __exit__(self, *exception: object) -> None:
        """There is no other device to go back to."""


class device_of(device):
    """Selects the device of a tensor or storage, if it is on this back end."""

    def __init__(self, obj: torch.Tensor | torch.UntypedStorage) -> None:
        super().__init__(obj.device if obj.device.type == "tpu" else -1)


def synchronize(device: Device = None) -> None:
    """Launches pending work, waits for it, and raises if any of it failed."""
    check_device(device)
    _core.check("tt_synchronize")


def platform() -> str:
    """What really runs the programs: "tpu", "cpu" or "cuda"."""
    return get_device_properties().platform


def get_device_properties(device: Device = None) -> DeviceProperties:
    check_device(device)
    _runtime.open_device()
    info = _core.device_info()
    if info.platform == "tpu":
        name = tpu_name() or info.kind
    else:
        name = "XLA CPU" if info.platform == "cpu" else info.kind
    return DeviceProperties(name, info.platform, info.memory_bytes, info.version, info.api_version)


def get_device_name(device: Device = None) -> str:
    return get_device_properties(device).name


def get_device_capability(device: Device = None) -> dict[str, Any]:
    """The supported dtypes, as from torch.accelerator. A TPU has no CUDA-style version pair."""
    return torch.accelerator.get_device_capability(check_device(device))


def tpu_name() -> str | None:
    """The machine's TPU as libraries spell it, such as "TPU v6e". Opens nothing."""
    name = _platform.find_chips().name
    return name and f"TPU {name.replace('tpu7x', 'v7')}"


def is_bf16_supported(including_emulation: bool = True) -> bool:
    return True


def is_tf32_supported() -> bool:
    return False
