"""Attention and its gradient, tile by tile, with a softmax that is rescaled as its peak rises."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import _vmap_for_bhqkv

from torch_tpu._flex.tiles import Tile, Tiles, put, take


@dataclasses.dataclass(frozen=True)
class Mods:
    """The user's functions of one score, each with what it captured."""

    score: Any
    for_score: Sequence[Any]
    mask: Any
    for_mask: Sequence[Any]
    scale: float
    joint: Any = None  # gives the gradients of score's arguments
    wanted: Sequence[bool] = ()  # which of those for `for_score` it gives

    def apply(self, scores: Tensor, tile: Tile) -> tuple[Tensor, Tensor]:
        """The new scores, and which of them the mask keeps."""
        where = _positions(scores, tile)
        score = _vmap_for_bhqkv(self.score, (0,), (None,) * len(self.for_score))
        with _indexing_by_tensors():
            changed = score(scores, *where, *self.for_score)
        is_kept = self.keeps(tile, *where[:2])
        return torch.where(is_kept, changed.to(scores.dtype), -math.inf), is_kept

    def keeps(self, tile: Tile, batches: Tensor, heads: Tensor) -> Tensor:
        mask = _vmap_for_bhqkv(self.mask, (), (None,) * len(self.for_mask))
        with _indexing_by_tensors():
            passes: Tensor = mask(batches, heads, tile.queries, tile.keys, *self.for_mask)
        return tile.is_full | (tile.is_partial & passes)

    def pull_back(self, scores: Tensor, tile: Tile, grad: Tensor) -> list[Tensor]:
        """The gradients of the old scores and of the captured tensors."""
        shared = [None] * len(self.for_score)
        joint = _vmap_for_bhqkv(self.joint, (0,), (0, *shared), [0, *[None] * 4, *shared])
        with _indexing_by_tensors():
            grads = joint(scores, *_positions(scores, tile), grad, *self.for_score)
        own = torch.zeros_like(grad) if grads[0] is None else grads[0]
        return [own, *(each for each in grads[5:] if each is not None)]


class Upstream(NamedTuple):
    out: Tensor
    logsumexp: Tensor
    grad_out: Tensor
    grad_logsumexp: Tensor


def _indexing_by_tensors() -> Any:
    # Dynamo may be halfway through its own import when this module is imported.
    from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex

    return TransformGetItemToIndex()


def _positions(scores: Tensor, tile: Tile) -> tuple[Tensor, ...]:
    batches, heads = (torch.arange(size, device=scores.device) for size in scores.shape[:2])
    return batches, heads, tile.queries, tile.keys


def _wide(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


def _product(left: Tensor, right: Tensor) -> Tensor:
    """Takes its operands in the dtype of the right one, and sums in float32."""
    pair = left.to(right.dtype).flatten(0, 1), right.flatten(0, 1)
    is_narrow = right.dtype != _wide(right)
    product = torch.bmm(*pair, torch.float32) if is_narrow else torch.bmm(*pair)
    return torch.unflatten(product, 0, left.shape[:2])


def _grouped(x: Tensor, key_heads: int) -> Tensor:
    """Stacks the rows of the heads that share a key."""
    return torch.unflatten(x, 1, (key_heads, -1)).flatten(2, 3)


def _by_keys(x: Tensor, keys: Tensor) -> Tensor:
    """x @ keys, where several of x's heads may share a head of the keys."""
    return _product(_grouped(x, keys.size(1)), keys).reshape(*x.shape[:3], -1)


def _finite(peak: Tensor) -> Tensor:
    """A query that has seen no key has a peak of -inf, from which nothing can be measured."""
    return torch.where(peak == -math.inf, 0, peak)


def _cut_inputs(tiles: Tiles, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
    shared = (x.to(query.dtype).expand(len(query), -1, -1, -1) for x in (key, value))
    return [tiles.rows.cut(query), *map(tiles.columns.cut, shared)]


def forward(
    tiles: Tiles, mods: Mods, query: Tensor, key: Tensor, value: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The output, and each query's log-sum-exp and peak."""
    queries, keys, values = _cut_inputs(tiles, query, key, value)

    def absorb(tile: Tile, totals: list[Tensor]) -> list[Tensor]:
        old_peak, total, mixed = (take(x, tile.row) for x in totals)
        products = _by_keys(take(queries, tile.row), take(keys, tile.column).mT)
        scores, _ = mods.apply(products * mods.scale, tile)
        peak = torch.maximum(old_peak, scores.amax(3, keepdim=True))
        powers, decay = (scores - _finite(peak)).exp(), (old_peak - _finite(peak)).exp()
        total = total * decay + powers.sum(3, keepdim=True)
        mixed = mixed * decay + _by_keys(powers, take(values, tile.column))
        return [put(x, tile.row, new) for x, new in zip(totals, (peak, total, mixed), strict=True)]

    initial = [
        queries.new_full((*queries.shape[:4], depth), fill, dtype=_wide(query))
        for depth, fill in ((1, -math.inf), (1, 0), (value.size(3), 0))
    ]
    peak, total, mixed = map(tiles.rows.join, tiles.walk(absorb, initial))
    out = mixed / torch.where(peak == -math.inf, 1, total)
    return out, (peak + total.log()).squeeze(3), peak.squeeze(3)


def backward(
    tiles: Tiles, mods: Mods, query: Tensor, key: Tensor, value: Tensor, upstream: Upstream
) -> list[Tensor]:
    """The gradients of the query, the key, the value and the captured tensors that want one."""
    wide, key_heads = _wide(query), key.size(1)
    queries, keys, values = _cut_inputs(tiles, query, key, value)
    mean = (upstream.out.to(wide) * upstream.grad_out.to(wide)).sum(3)
    grads = tiles.rows.cut(upstream.grad_out.to(query.dtype))
    normalisers = tiles.rows.cut(_finite(upstream.logsumexp)[..., None])
    baselines = tiles.rows.cut((mean - upstream.grad_logsumexp)[..., None])

    def absorb(tile: Tile, totals: list[Tensor]) -> list[Tensor]:
        some_queries, some_keys = take(queries, tile.row), take(keys, tile.column)
        grad = take(grads, tile.row)
        before = _by_keys(some_queries, some_keys.mT) * mods.scale
        scores, is_kept = mods.apply(before, tile)
        weights = (scores - take(normalisers, tile.row)).exp()
        surplus = _by_keys(grad, take(values, tile.column).mT) - take(baselines, tile.row)
        grad_scores, *captured = mods.pull_back(before, tile, weights * surplus)
        grad_scores = torch.where(is_kept, grad_scores * mods.scale, 0)
        parts = (
            (tile.row, _by_keys(grad_scores, some_keys)),
            *(
                (tile.column, _product(_grouped(left, key_heads).mT, _grouped(right, key_heads)))
                for left, right in ((grad_scores, some_queries), (weights, grad))
            ),
        )
        return [
            *(put(x, at, take(x, at) + part) for x, (at, part) in zip(totals, parts, strict=False)),
            *(x + part for x, part in zip(totals[3:], captured, strict=True)),
        ]

    captured = [x for x, is_wanted in zip(mods.for_score, mods.wanted, strict=True) if is_wanted]
    zeros = [x.new_zeros(x.shape, dtype=_wide(x)) for x in (queries, keys, values, *captured)]
    grad_queries, grad_keys, grad_values, *rest = tiles.walk(absorb, zeros)
    return [
        tiles.rows.join(grad_queries),
        tiles.columns.join(grad_keys).sum_to_size(key.shape),
        tiles.columns.join(grad_values).sum_to_size(value.shape),
        *rest,
    ]
