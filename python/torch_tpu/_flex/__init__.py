"""FlexAttention's two higher-order ops on the device, each recorded as one op.

PyTorch traces `score_mod` and `mask_mod` to graphs, in eager mode too, and derives the gradient of
the first. Log-sum-exps and peaks pass between it and us in base 2.
"""

import functools
import importlib
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch.fx import GraphModule

from torch_tpu import _C, _core
from torch_tpu._flex import passes, splash
from torch_tpu._flex.tiles import Tiles
from torch_tpu._startup import _versions

_LOG_2 = math.log(2)

ops: Any = importlib.import_module("torch._higher_order_ops.flex_attention")


def register() -> None:
    if not _versions.FLEX_ATTENTION_KNOWS_THE_DEVICE:
        autocast = DispatchKey.AutocastPrivateUse1  # type: ignore[attr-defined]
        ops.flex_attention.py_impl(autocast)(ops._flex_attention_autocast_impl)
    ops.flex_attention.py_impl(DispatchKey.PrivateUse1)(_forward)
    ops.flex_attention_backward.py_impl(DispatchKey.PrivateUse1)(_backward)


def _as_one_op(
    owner: GraphModule, key: Hashable, function: Callable[..., Any], arguments: Sequence[Any]
) -> Any:
    """`function` may depend on nothing but its arguments, the owner and the key."""
    if _core.call("tt_is_tracing"):
        return function(*arguments)
    traces = vars(owner).setdefault("_tpu_traces", {})
    if key not in traces:
        traces[key] = _C.Traced("flex_attention", function)
    return traces[key](list(arguments))


def _blocks_of(block_mask: Sequence[Any]) -> tuple[list[Tensor], tuple[int, int]]:
    """The counts and indices of the partial blocks, then of any full ones, and the blocks' size."""
    return [x for x in block_mask[2:6] if x is not None], (block_mask[-3], block_mask[-2])


def _like(x: Tensor, model: Tensor) -> Tensor:
    laid_out: Tensor = ops._permute_strides(x.to(model.dtype).clone(), model.stride())
    return laid_out


def _forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Any,
    block_mask: tuple[Any, ...],
    scale: float,
    options: dict[str, Any],
    for_score: tuple[Any, ...] = (),
    for_mask: tuple[Any, ...] = (),
) -> Any:
    mask_mod = block_mask[-1]
    if not _are_graphs(score_mod, mask_mod) or not (query.numel() and value.numel()):
        return ops.sdpa_dense(
            query, key, value, score_mod, block_mask, scale, options, for_score, for_mask
        )
    blocks, block_size = _blocks_of(block_mask)
    wants_peaks = bool(options.get("OUTPUT_MAX", True))
    counts = 3, len(blocks), len(for_score), len(for_mask)

    def attend(*arguments: Any) -> list[Tensor]:
        (query, key, value), blocks, for_score, for_mask = _split(counts, arguments)
        tiles = Tiles(query, key, blocks, block_size)
        mods = passes.Mods(score_mod, for_score, mask_mod, for_mask, scale)
        # The kernel finds no peaks.
        offer = None if wants_peaks else splash.offer(tiles, mods, query, key, value)
        by_tiles = functools.partial(passes.forward, tiles, mods, query, key, value)
        out, logsumexp, peak = offer.forward(by_tiles) if offer else by_tiles()
        return [_like(out, query), logsumexp / _LOG_2, peak / _LOG_2]

    arguments = (query, key, value, *blocks, *for_score, *for_mask)
    trace_key = mask_mod, block_size, scale, wants_peaks
    return tuple(_as_one_op(score_mod, trace_key, attend, arguments))


def _backward(*given: Any) -> Any:
    query, key, value, out, logsumexp, grad_out, grad_logsumexp, score_mod, joint = given[:9]
    block_mask, scale, _, for_score, for_mask = given[9:]
    mask_mod = block_mask[-1]
    if not _are_graphs(score_mod, joint, mask_mod) or not (query.numel() and value.numel()):
        return ops.sdpa_dense_backward(*given)
    blocks, block_size = _blocks_of(block_mask)
    counts = 7, len(blocks), len(for_score), len(for_mask)
    wanted = tuple(grad is not None for grad in joint.graph.output_node().args[0][5:])

    def differentiate(*arguments: Any) -> list[Tensor]:
        tensors, blocks, for_score, for_mask = _split(counts, arguments)
        query, key, value, out, logsumexp, grad_out, grad_logsumexp = tensors
        tiles = Tiles(query, key, blocks, block_size)
        mods = passes.Mods(score_mod, for_score, mask_mod, for_mask, scale, joint, wanted)
        upstream = passes.Upstream(out, logsumexp * _LOG_2, grad_out, grad_logsumexp / _LOG_2)
        offer = splash.offer(tiles, mods, query, key, value)
        by_tiles = functools.partial(passes.backward, tiles, mods, query, key, value, upstream)
        grads = offer.backward(upstream, by_tiles) if offer else by_tiles()
        captured = (x for x, is_wanted in zip(for_score, wanted, strict=True) if is_wanted)
        return [
            *map(_like, grads[:3], (query, key, value)),
            *(grad.to(x.dtype) for grad, x in zip(grads[3:], captured, strict=True)),
        ]

    arguments = (
        *(query, key, value, out, logsumexp),
        torch.zeros_like(out) if grad_out is None else grad_out,
        torch.zeros_like(logsumexp) if grad_logsumexp is None else grad_logsumexp,
        *(*blocks, *for_score, *for_mask),
    )
    # In eager mode the joint graph is made anew at each call, from score_mod.
    trace_key = mask_mod, block_size, scale, joint.code
    grads = iter(_as_one_op(score_mod, trace_key, differentiate, arguments))
    inputs = next(grads), next(grads), next(grads)
    return *inputs, tuple(next(grads) if is_wanted else None for is_wanted in wanted)


def _are_graphs(*functions: object) -> bool:
    """They are not under PyTorch's switch for debugging, and may then capture any tensor."""
    return all(isinstance(function, GraphModule) for function in functions)


def _split(counts: Sequence[int], items: Sequence[Any]) -> list[Sequence[Any]]:
    return [items[sum(counts[:i]) : sum(counts[: i + 1])] for i in range(len(counts))]
