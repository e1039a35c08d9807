"""Google's questions about the machine's TPUs. Launchers ask them, so they claim no chip."""

from typing import NamedTuple

from torch_tpu._startup import _platform
from torch_tpu.tpu import devices


class _Model(NamedTuple):
    bytes_per_device: int
    topologies: dict[int, str]  # by the number of devices on one host


_MODELS = {
    "TPU v4": _Model(32 << 30, {1: "1,1,1", 2: "1,2,1", 4: "2,2,1"}),
    "TPU v5p": _Model(95 << 30, {1: "1,1,1", 2: "1,2,1", 4: "2,2,1", 8: "2,2,2"}),
    "TPU v5e": _Model(16 << 30, {1: "1,1,1", 4: "2,2,1", 8: "2,4,1"}),
    "TPU v6e": _Model(32 << 30, {1: "1,1,1", 4: "2,2,1", 8: "2,4,1"}),
    "TPU v7": _Model(96 << 30, {2: "1,1,1,2", 4: "1,2,1,2", 8: "2,2,1,2"}),
    "TPU v8t": _Model(231 * 10**9, {1: "1,1,1", 2: "1,2,1", 4: "2,2,1"}),
    "TPU v8i": _Model(309 * 10**9 // 2, {2: "1,1,1,2", 4: "2,1,1,2", 8: "4,1,1,2"}),
}


def get_tpu_device_count() -> int:
    """The machine's real TPU devices: none on the CPU plugin."""
    return _platform.find_chips().number


def get_tpu_device_name() -> str:
    return devices.tpu_name() or devices.get_device_name()


def get_hbm_bytes_per_device() -> int:
    if model := _MODELS.get(devices.tpu_name() or ""):
        return model.bytes_per_device
    return devices.get_device_properties().total_memory


def get_tpu_topology(world_size: int | None = None) -> str:
    name = devices.tpu_name()
    if name is None:
        raise RuntimeError("This machine has no TPU, so it has no TPU topology.")
    count = get_tpu_device_count() if world_size is None else world_size
    if name not in _MODELS or count not in _MODELS[name].topologies:
        raise ValueError(f"No topology is known for {count} devices of {name}.")
    return _MODELS[name].topologies[count]
