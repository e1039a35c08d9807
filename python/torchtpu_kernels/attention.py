"""Attention as JAX's splash kernel, told by arrays which keys each query sees.

See core/ops/lib/splash.h. Queries are [N, key heads, group, L, depth] and already scaled. Keys and
values are [N, key heads, S, depth]. What is seen is [N or 1, L] or [N or 1, S].
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental.pallas.ops.tpu.splash_attention import splash_attention_kernel as splash
from jax.experimental.pallas.ops.tpu.splash_attention.splash_attention_mask_info import MaskInfo

from torchtpu_kernels.tuning import Blocks, Call, blocks_for, round_up

_SEES_ALL, _SEES_PREFIX, _SEES_SPAN = range(3)
_HIDDEN = splash.DEFAULT_MASK_VALUE
_POSITION_BITS = 16
# One kernel can give all three gradients, but it stores the queries' once for each block of keys.
_MAX_FUSED_BLOCKS = 8


class _Sight(NamedTuple):
    """Of one sequence. A query sees the keys in use from `first` up to `end`."""

    end: Array
    first: Array | None = None
    is_used: Array | None = None


# ---- Masks, in the kernel's terms ----
#
# It hands a mask's function one int32 for each query, meant for the query's position. Ours holds
# the query's span, so the mask is data and still takes no memory.


def _in_prefix(end: Array, key: Array) -> Array:
    return key < end


def _in_span(span: Array, key: Array) -> Array:
    first = jax.lax.shift_right_logical(span, jnp.int32(_POSITION_BITS))
    return (first <= key) & (key <= span & ((1 << _POSITION_BITS) - 1))


def _packed(sight: _Sight) -> Array:
    if sight.first is None:
        return sight.end
    return jnp.where(
        sight.end > 0, sight.first << _POSITION_BITS | sight.end - 1, 1 << _POSITION_BITS
    )


def _upcoming(is_needed: Array, blocks: Array) -> Array:
    """Along the last axis and round again, the block of the next step that is not skipped."""
    count = is_needed.shape[-1]
    steps = jnp.where(is_needed, jnp.arange(count), count)
    steps = jax.lax.cummin(steps, steps.ndim - 1, reverse=True)
    steps = jnp.where(steps == count, steps[..., :1] % count, steps)
    return blocks[steps].astype(jnp.int16)


def _mask_info(sight: _Sight, keys: int, blocks: Blocks, walks_queries: bool) -> Any:
    """Skips the blocks that no span of their queries reaches."""
    end = sight.end.reshape(-1, blocks.queries)
    first = 0 if sight.first is None else sight.first.reshape(end.shape)
    lowest = jnp.where(end > 0, first, keys).min(1, keepdims=True)
    starts = jnp.arange(0, keys, blocks.keys)
    is_needed = (starts < end.max(1, keepdims=True)) & (starts + blocks.keys > lowest)
    rows, columns = is_needed.shape
    if walks_queries:
        fetched = _upcoming(is_needed.T, jnp.arange(rows)).T
    else:
        fetched = _upcoming(is_needed.ravel(), jnp.arange(rows * columns) % columns)
    return MaskInfo(
        data_next=fetched.reshape(1, rows, columns),
        mask_next=None,
        block_mask=is_needed.astype(jnp.int8)[None],
        partial_mask_blocks=None,
        q_sequence=_packed(sight),
    )


class _Mask(NamedTuple):
    function: Callable[[Array, Array], Array] | None
    by_keys: Any
    by_queries: Any
    segments: Any


def _mask(sight: _Sight, keys: int, blocks: Blocks, hides_nothing: bool) -> _Mask:
    if hides_nothing:
        nothing = MaskInfo(None, None, None, None, None)
        return _Mask(None, nothing, nothing, None)
    infos = (_mask_info(sight, keys, blocks, walks_queries) for walks_queries in (False, True))
    if sight.is_used is None:
        return _Mask(_in_prefix, next(infos), next(infos), None)
    if keys > 1 << _POSITION_BITS:
        raise NotImplementedError(f"a mask may have {1 << _POSITION_BITS} keys, and has {keys}")
    segments = splash.SegmentIds(jnp.ones_like(sight.end), sight.is_used.astype(jnp.int32))
    return _Mask(_in_span, next(infos), next(infos), segments)


# ---- Shapes, in the kernel's terms: [heads, whole blocks, ...] ----


def _padded(x: Array, axis: int, block: int) -> Array:
    widths = [(0, 0)] * x.ndim
    widths[axis] = (0, round_up(x.shape[axis], block) - x.shape[axis])
    return jnp.pad(x, widths)


def _for_each_mask(
    call: Call,
    blocks: Blocks,
    kernel: Callable[..., Sequence[Array]],
    of_queries: Sequence[Array],
    of_keys: Sequence[Array],
    seen: Sequence[Array],
) -> Sequence[Array]:
    """The kernel has no batch. Sequences that share a mask count as more heads of one."""
    masks, queries, keys = len(seen[0]), of_queries[0].shape[3], of_keys[0].shape[2]
    is_whole = not (call.is_padded or queries % blocks.queries or keys % blocks.keys)
    arrays = [
        *(_padded(x.reshape(masks, -1, *x.shape[3:]), 2, blocks.queries) for x in of_queries),
        *(_padded(x.reshape(masks, -1, *x.shape[2:]), 2, blocks.keys) for x in of_keys),
    ]
    edges = blocks.queries, blocks.queries, blocks.keys
    sights = _Sight(*(_padded(x, 1, edge) for x, edge in zip(seen, edges, strict=False)))

    def run(one: tuple[_Sight, list[Array]]) -> Sequence[Array]:
        sight, parts = one
        hides_nothing = call.options[0] == _SEES_ALL and is_whole
        return kernel(sight, _mask(sight, parts[-1].shape[1], blocks, hides_nothing), *parts)

    if masks == 1:
        return [x[None] for x in run(jax.tree.map(lambda x: x[0], (sights, arrays)))]
    results: Sequence[Array] = jax.lax.map(run, (sights, arrays))
    return results


def _like(x: Array, shape: Sequence[int], axis: int) -> Array:
    return x[:, :, : shape[axis]].reshape(shape)


# ---- The passes ----


def forward(call: Call, query: Array, key: Array, value: Array, *seen: Array) -> list[Array]:
    """The output and the logsumexp."""
    blocks = blocks_for(call.tuning.forward, query.shape[3], key.shape[2])

    def kernel(_sight: _Sight, mask: _Mask, *arrays: Array) -> list[Array]:
        run: Any = splash._splash_attention_forward
        out, (logsumexp,) = run(
            mask.by_keys,
            *arrays,
            segment_ids=mask.segments,
            sinks=None,
            mask_value=_HIDDEN,
            is_mqa=False,
            block_sizes=splash.BlockSizes(*blocks),
            residual_checkpoint_name=None,
            save_residuals=True,
            mask_function=mask.function,
        )
        # Where a query sees nothing, the kernel gives NaN or the mean of some hidden values.
        is_blind = logsumexp <= _HIDDEN
        return [jnp.where(is_blind[..., None], 0, out), jnp.where(is_blind, -jnp.inf, logsumexp)]

    out, logsumexp = _for_each_mask(call, blocks, kernel, [query], [key, value], seen)
    rows = query.shape[:4]
    return [_like(out, (*rows, value.shape[3]), 3), _like(logsumexp, rows, 3)]


def backward(call: Call, query: Array, key: Array, value: Array, *others: Array) -> list[Array]:
    """After the inputs come the output, the logsumexp, the output's gradient and what is seen."""
    blocks = blocks_for(call.tuning.backward, query.shape[3], key.shape[2])
    is_fused = key.shape[2] <= _MAX_FUSED_BLOCKS * blocks.keys
    for_queries = (None, None) if is_fused else (blocks.queries, blocks.keys)
    sizes = splash.BlockSizes(*blocks, *blocks, *for_queries, use_fused_bwd_kernel=is_fused)

    def kernel(sight: _Sight, mask: _Mask, *arrays: Array) -> list[Array]:
        query, out, logsumexp, grad, key, value = arrays
        # Measured from zero, the weight of a hidden key is zero too.
        logsumexp = jnp.where((sight.end == 0) | (logsumexp <= _HIDDEN), 0, logsumexp)
        saved = query, key, value, mask.segments, None, out, logsumexp
        grads: Any = splash._splash_attention_bwd(
            save_residuals=False,
            mask_value=_HIDDEN,
            is_mqa=False,
            block_sizes=sizes,
            residual_checkpoint_name=None,
            mask_function=mask.function,
            attn_logits_soft_cap=None,
            interpret=False,
            res=(*saved, mask.by_keys, mask.by_queries),
            do=grad,
        )
        return list(grads[3:6])

    grads = _for_each_mask(call, blocks, kernel, [query, *others[:3]], [key, value], others[3:])
    return [_like(grad, x.shape, -2) for grad, x in zip(grads, (query, key, value), strict=True)]
