"""How a script has spread its model over the ranks."""

import dataclasses
import itertools
import traceback
from typing import Any, NamedTuple

import torch
from torch import nn


@dataclasses.dataclass(frozen=True)
class Parallelism:
    ranks: int
    ranks_of_a_copy: int  # that work on the same examples, as under tensor parallelism
    shards: int  # into which FSDP cuts the weights

    @property
    def copies(self) -> int:
        return self.ranks // self.ranks_of_a_copy


def _fsdp_meshes(model: nn.Module) -> tuple[int, int] | None:
    """The ranks that get different examples, and how many of them share one set of weights."""
    for module in model.modules():
        state: Any = module._get_fsdp_state() if hasattr(module, "_get_fsdp_state") else None  # type: ignore[operator]
        if (
            state
            and (groups := getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group])[
                0
            ]
        ):
            mesh = groups[0].mesh_info
            return mesh.mesh.size(), mesh.shard_mesh_size
        if hasattr(module, "_flat_param") and hasattr(module, "world_size"):  # the first FSDP
            size: Any = module.world_size
            return size, size
    return None


def find(models: list[nn.Module], ranks: int) -> Parallelism:
    if meshes := next(filter(None, map(_fsdp_meshes, models)), None):
        return Parallelism(ranks, ranks // meshes[0], meshes[1])
    weights: list[Any] = [weight for model in models for weight in model.parameters()]
    sizes = (x.device_mesh.size() for x in weights if hasattr(x, "device_mesh"))
    return Parallelism(ranks, max(sizes, default=1), 1)


class Weight(NamedTuple):
    """Its sizes on one device, in elements."""

    shard: int
    whole: int  # with FSDP's shards put together
    item_bytes: int
    is_trained: bool


def weights_of(models: list[nn.Module], parallelism: Parallelism) -> list[Weight]:
    distinct = {id(weight): weight for model in models for weight in model.parameters()}.values()
    shards = ((getattr(x, "_local_tensor", x).numel(), x) for x in distinct)
    return [
        Weight(size, size * parallelism.shards, x.element_size(), x.requires_grad)
        for size, x in shards
    ]


def is_moving_weights() -> bool:
    """Whether the collective that is being recorded is FSDP's or DDP's, and not the model's."""
    frames = (frame for frame, _ in traceback.walk_stack(None))
    for frame in itertools.takewhile(lambda x: x.f_code.co_name != "_call_impl", frames):
        if "/distributed/fsdp/" in frame.f_code.co_filename:
            return True
        if "/distributed/tensor/" in frame.f_code.co_filename:
            return False
    node = torch._C._current_autograd_node()
    return node is not None and "AccumulateGrad" in node.name()  # DDP's hook has no Python frame
