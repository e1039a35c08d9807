"""TorchTitan 0.3 calls a function that PyTorch 2.13 lacks, on any device, after its first step."""

from datetime import timedelta

import torch.distributed as dist


def _set_timeout(timeout: timedelta, group: dist.ProcessGroup | None = None) -> None:
    (group or dist.distributed_c10d._get_default_group()).set_timeout(timeout)


def supply_set_timeout(_module: object) -> None:
    vars(dist).setdefault("set_timeout", _set_timeout)
