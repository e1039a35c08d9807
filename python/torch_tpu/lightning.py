"""PyTorch Lightning on the device. `Trainer(accelerator="tpu")` chooses among these by itself."""

from typing import Any

import torch
from lightning.pytorch.accelerators import Accelerator
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy

from torch_tpu import tpu
from torch_tpu._startup import _platform

__all__ = ["SingleTPUStrategy", "TPUAccelerator", "TPUDDPStrategy"]


class TPUAccelerator(Accelerator):  # type: ignore[misc]
    """Each process has one device, so `devices` is a number of processes."""

    def setup_device(self, device: torch.device) -> None:
        if device.type != "tpu":
            raise ValueError(
                f'TPUAccelerator needs the "tpu" device, and the strategy has {device}.'
            )

    def get_device_stats(self, device: Any) -> dict[str, Any]:
        return tpu.memory_stats(device)

    def teardown(self) -> None:
        tpu.synchronize()

    @staticmethod
    def parse_devices(devices: Any) -> int:
        count = int(devices) if isinstance(devices, int | str) else len(devices)
        return TPUAccelerator.auto_device_count() if count == -1 else count

    @staticmethod
    def get_parallel_devices(devices: int) -> list[torch.device]:
        return [torch.device("tpu", index) for index in range(devices)]

    @staticmethod
    def auto_device_count() -> int:
        return max(_platform.find_chips().number, tpu.device_count())

    @staticmethod
    def is_available() -> bool:
        return True

    @staticmethod
    def name() -> str:
        return "torchtpu"


class SingleTPUStrategy(SingleDeviceStrategy):  # type: ignore[misc]
    def __init__(self, **settings: Any) -> None:
        super().__init__(torch.device("tpu", tpu.current_device()), **settings)


class TPUDDPStrategy(DDPStrategy):  # type: ignore[misc]
    def determine_ddp_device_ids(self) -> None:
        """With ids, Lightning would build the wrapper on a CUDA stream."""
