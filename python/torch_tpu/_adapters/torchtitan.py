"""TorchTitan 0.3."""

import functools
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch import Tensor

from torch_tpu._adapters import experts


def _set_timeout(timeout: timedelta, group: dist.ProcessGroup | None = None) -> None:
    (group or dist.distributed_c10d._get_default_group()).set_timeout(timeout)


def supply_set_timeout(_module: object) -> None:
    """It calls a function that PyTorch 2.13 lacks, on any device, after its first step."""
    vars(dist).setdefault("set_timeout", _set_timeout)


def exchange_tokens_in_fixed_shapes(module: Any) -> None:
    """Its expert parallelism reads the sizes of each exchange from the device."""
    kind = getattr(module, "AllToAllTokenDispatcher", None)
    if not hasattr(module, "BaseEPTokenDispatcher") or kind is None:  # another version's interface
        return
    dispatch, combine = kind.dispatch, kind.combine

    def suits(self: Any, tokens: Tensor) -> bool:
        if type(self) is not kind or self.ep_mesh is None:  # a subclass has rows of its own form
            return False
        return experts.suits(tokens, min(self.ep_mesh.size(), self.num_experts / self.top_k))

    @functools.wraps(dispatch)
    def dispatch_to_all(self: Any, x: Tensor, scores: Tensor, ids: Tensor, counts: Tensor) -> Any:
        if not suits(self, x):
            return dispatch(self, x, scores, ids, counts)
        group = self.ep_mesh.get_group()
        held = self.num_experts // group.size()
        seating = experts.seat(
            experts.held_here(experts.share(ids.int(), group), held, group), held
        )
        rows = seating.rows_of(experts.share(x, group))
        return rows, seating.counts, (seating, experts.share(scores, group))

    @functools.wraps(combine)
    def combine_from_all(self: Any, rows: Tensor, metadata: Any, x: Tensor) -> Any:
        if not suits(self, x):
            return combine(self, rows, metadata, x)
        seating, scores = metadata
        return experts.bring_back(seating.weighted_sums(rows, scores), self.ep_mesh.get_group())

    kind.dispatch, kind.combine = dispatch_to_all, combine_from_all
