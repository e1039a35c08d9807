"""Paged attention as JAX's ragged paged attention kernel. See core/ops/rules/paged.c."""

import struct

import jax.numpy as jnp
from jax import Array
from jax.experimental.pallas.ops.tpu.ragged_paged_attention import ragged_paged_attention

from torchtpu_kernels.tuning import Call


def _float_of(bits: int) -> float:
    return float(struct.unpack("f", struct.pack("i", bits))[0])


def attend(
    call: Call, query: Array, cache: Array, table: Array, bounds: Array, lengths: Array
) -> list[Array]:
    """Narrow heads lie side by side in a row of the cache, which the kernel takes for one head. So
    a query is widened with zeros where the other heads' keys are."""
    (tokens, heads, features), (_, page, rows, width) = query.shape, cache.shape
    window, scale, cap = call.options
    side_by_side = width // features
    by_place = tokens, rows // 2, side_by_side, -1
    is_own = jnp.eye(side_by_side, dtype=bool)[:, None, :, None]
    wide = jnp.where(is_own, query.reshape(*by_place, 1, features), 0).reshape(tokens, heads, width)
    widening = None if cache.dtype == query.dtype else 1.0  # with a scale it converts what it reads
    mixed = ragged_paged_attention(
        wide,
        cache,
        lengths,
        table,
        bounds,
        (lengths > 0).sum(dtype=jnp.int32)[None],
        sm_scale=_float_of(scale),
        sliding_window=window or None,
        soft_cap=_float_of(cap) or None,
        k_scale=widening,
        v_scale=widening,
        num_kv_pages_per_block=min(max(call.tuning.paged.keys // page, 1), table.shape[1]),
        num_queries_per_block=min(call.tuning.paged.queries, tokens),
    ).reshape(*by_place, side_by_side, features)
    own = jnp.stack([mixed[:, :, place, :, place] for place in range(side_by_side)], 2)
    # The kernel leaves the rows after the last request unwritten.
    is_written = jnp.arange(tokens)[:, None, None] < bounds[-1]
    return [jnp.where(is_written, own.reshape(query.shape), 0)]
