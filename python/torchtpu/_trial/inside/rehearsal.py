"""Makes a distributed script rank 0 of a job whose other ranks do not exist."""

from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import device_mesh, distributed_c10d

from torch_tpu.tpu.distributed import _backend


class Rehearsal:
    def __init__(self, devices: int) -> None:
        self.world_size = 1  # until the script starts a process group
        self.is_distributed = False
        self._devices = devices
        self._start, self._new_group = distributed_c10d.init_process_group, dist.new_group
        for owner in (dist, distributed_c10d, device_mesh):
            vars(owner).update(
                init_process_group=self._start_alone, new_group=self._new_group_alone
            )
        vars(torch.multiprocessing).update(spawn=_run_first_rank)

    def _start_alone(self, *_args: Any, world_size: int = -1, **_settings: Any) -> None:
        self.is_distributed = True
        self.world_size = world_size if world_size > 0 else self._devices
        _backend.begin_rehearsal(self._start, self.world_size, rank=0)

    def _new_group_alone(
        self, ranks: Any = None, timeout: Any = None, *_args: Any, **settings: Any
    ) -> Any:
        return self._new_group(ranks, timeout, group_desc=settings.get("group_desc"))


def _run_first_rank(fn: Any, args: Any = (), *_args: Any, **_settings: Any) -> None:
    fn(0, *args)
