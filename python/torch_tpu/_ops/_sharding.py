"""What bridge/attention.cpp must know of a query that is a tensor subclass."""

import enum
import sys

import torch


class Sharding(enum.IntEnum):
    """The values of the bridge's enum of this name."""

    NONE = 0
    DTENSOR = 1
    RING = 2  # its sequence is split, under context parallelism
    BESIDE_RING = 3  # it is not, but a fused op would be run as a ring all the same


def sharding_of(query: torch.Tensor) -> Sharding:
    dtensor = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)
    if dtensor is None or not isinstance(query, dtensor):
        return Sharding.NONE
    # Context parallelism takes over this op while it is on.
    op = torch.ops.aten._scaled_dot_product_cudnn_attention.default
    if op not in dtensor._op_dispatcher._custom_op_handlers:
        return Sharding.DTENSOR
    is_split = any(placement.is_shard(2) for placement in query.placements)
    return Sharding.RING if is_split else Sharding.BESIDE_RING
