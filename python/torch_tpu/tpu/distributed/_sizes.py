"""Has the ranks' hosts agree on a size, while their pending work stays pending."""

import weakref
from typing import Any

import torch
from torch._C._distributed_c10d import PrefixStore
from torch.distributed import ProcessGroup, ReduceOp

from torch_tpu.tpu.distributed import _backend

# A host tensor sent by the group itself would first launch the group's pending collectives.
_connections: weakref.WeakKeyDictionary[ProcessGroup, Any] = weakref.WeakKeyDictionary()


@torch.compiler.disable  # type: ignore[untyped-decorator]
def common_size(size: int, group: ProcessGroup) -> int:
    """Gives the size if all ranks have it, and otherwise one of few that hold the largest."""
    if _backend._is_rehearsing:
        return max(size, 1)
    if group not in _connections:
        store: Any = PrefixStore("sizes", group.get_group_store())
        _connections[group] = _backend._connect(store, group.rank(), group.size(), store.timeout)
    extremes = torch.tensor([size, -size], device="cpu")
    _connections[group].allreduce(extremes, ReduceOp.MAX).wait()
    largest, least = extremes.abs().tolist()
    step = 1 if largest == least else 1 << max(largest.bit_length() - 3, 0)
    return max(largest + -largest % step, 1)
