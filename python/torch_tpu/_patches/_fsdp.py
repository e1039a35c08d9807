"""FSDP2's collectives, one for each parameter and in that parameter's own shape.

PyTorch packs a layer into a buffer of one long row for each rank. A TPU keeps arrays in tiles, so
that costs two relayouts, and at the size of a real model libtpu needs tens of gigabytes to compile
them. Gloo keeps the packed form, since there each collective ends a program.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from torch_tpu._startup import _versions
from torch_tpu.tpu.distributed import _backend


def _is_plain(parameter: Any) -> bool:
    return (
        parameter.device.type == "tpu"
        and parameter.sharded_state.name == "SHARDED"
        and parameter.fsdp_placement.dim == 0
        and not hasattr(parameter._sharded_local_tensor, "fsdp_pre_all_gather")
    )


def _gather(parameter: Any, group: dist.ProcessGroup) -> Tensor:
    shard = parameter._sharded_param_data.view(parameter.padded_sharded_param_size)
    shard = shard.to(parameter.device, non_blocking=True).to(parameter.param_dtype or shard.dtype)
    whole: Tensor = shard.new_empty(group.size() * len(shard), *shard.shape[1:])
    _versions.all_gather_single(whole, shard, group)
    return whole


def _hand_over(parameter: Any, whole: Tensor, ranks: int) -> None:
    parameter.init_all_gather_outputs([whole.numel() // ranks], [whole.dtype], ranks, whole.device)
    parameter.alloc_all_gather_outputs()
    (flat,) = parameter.all_gather_outputs
    flat.data.view(whole.shape).copy_(whole)  # autograd has saved it, and must see no write


class _ShapedScatter:
    """Gives the flat buffers of one gradient its shape again."""

    def __init__(self, scatter: Any, row_shape: Sequence[int]) -> None:
        self._scatter, self._row_shape = scatter, row_shape
        self.allocate = scatter.allocate

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, **settings: Any) -> Any:
        shaped = (
            x.view(-1, *self._row_shape) if x.numel() else x for x in (output_tensor, input_tensor)
        )
        return self._scatter(*shaped, **settings)


def _reduce_each(reduce: Callable[..., Any], given: dict[str, Any]) -> tuple[Any, ...]:
    gradients, parameters = given["unsharded_grads"], given["fsdp_params"]
    sizes = [parameter.padded_sharded_param_size.numel() for parameter in parameters]
    carried, partials = given["partial_reduce_output"], []
    earlier = [None] * len(parameters) if carried is None else carried.split(sizes)
    for parameter, partial in zip(parameters, earlier, strict=True):
        own = {
            "fsdp_params": [parameter],
            "reduce_scatter_comm": _ShapedScatter(
                given["reduce_scatter_comm"], gradients[0].shape[1:]
            ),
            "unsharded_grads": [gradients.pop(0)],
            "partial_reduce_output": partial,
        }
        _, *others, partial = reduce(**given | own)
        partials.append(partial)
    # FSDP2 only keeps the first alive. It reads the last as one flat tensor.
    kept = torch.empty(0, device=given["device"])
    return kept, *others, None if partials[0] is None else torch.cat(partials)


def unpack_collectives(module: Any) -> None:
    """Takes the module of FSDPParamGroup."""
    gather, copy_out, reduce = (
        module.foreach_all_gather,
        module.foreach_all_gather_copy_out,
        module.foreach_reduce,
    )

    def suits(parameters: Sequence[Any], communicator: object) -> bool:
        is_default = type(communicator) is module.DefaultAllGather
        return _backend.compiles_collectives() and is_default and all(map(_is_plain, parameters))

    @functools.wraps(gather)
    @torch.no_grad()
    def gather_each(parameters: Sequence[Any], group: Any, *others: Any) -> Any:
        if not suits(parameters, others[-1]):
            return gather(parameters, group, *others)
        return module.AllGatherResult(
            [_gather(x, group) for x in parameters], None, None, [], [], []
        )

    @functools.wraps(copy_out)
    @torch.no_grad()
    def hand_each_over(result: Any, parameters: Sequence[Any], group: Any, **options: Any) -> None:
        if not isinstance(result.all_gather_output, list):
            return copy_out(result, parameters, group, **options)  # type: ignore[no-any-return]
        for parameter, whole in zip(parameters, result.all_gather_output, strict=True):
            _hand_over(parameter, whole, group.size())

    @functools.wraps(reduce)
    def reduce_each(*args: Any, **kwargs: Any) -> Any:
        given = dict(inspect.signature(reduce).bind(*args, **kwargs).arguments)
        is_default = type(given["reduce_scatter_comm"]) is module.DefaultReduceScatter
        is_on_device = given["device"].type == "tpu" and _backend.compiles_collectives()
        if is_default and is_on_device and not given["all_reduce_hook"]:
            return _reduce_each(reduce, given)
        return reduce(**given)

    module.foreach_all_gather, module.foreach_reduce = gather_each, reduce_each
    module.foreach_all_gather_copy_out = hand_each_over
