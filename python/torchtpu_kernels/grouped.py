"""torch._grouped_mm as JAX's megablox kernels. `offsets` has the end of each group."""

import importlib
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from torchtpu_kernels.tuning import Call, round_up, tiles_for

# The package hides this module behind a function of the same name.
_megablox: Any = importlib.import_module("jax.experimental.pallas.ops.tpu.megablox.gmm")


def _group_sizes(offsets: Array, length: int) -> Array:
    """Offsets are data. One that falls, or lies outside, must not send the kernel out of bounds."""
    return jnp.diff(jax.lax.cummax(jnp.clip(offsets, 0, length)), prepend=0)


def _in_whole_tiles(x: Array, tile: int) -> Array:
    return jnp.pad(x, ((0, round_up(len(x), tile) - len(x)), (0, 0)))


def rows(call: Call, left: Array, stack: Array, offsets: Array) -> list[Array]:
    """Each group of rows times its own matrix, which is transposed if the option is set."""
    is_transposed = bool(call.options[0])
    tiles = tiles_for(call.tuning.rows, left.shape[1], stack.shape[1 if is_transposed else 2])
    sizes = _group_sizes(offsets, len(left))
    padded = _in_whole_tiles(left, tiles.rows)
    product = _megablox.gmm(
        padded, stack, sizes, left.dtype, tuple(tiles), transpose_rhs=is_transposed
    )
    # The kernel leaves the rows after the last group unwritten.
    is_written = jnp.arange(len(left))[:, None] < sizes.sum()
    return [jnp.where(is_written, product[: len(left)], 0)]


def sums(call: Call, left: Array, right: Array, offsets: Array) -> list[Array]:
    """For each group, its columns of the left operand times its rows of the right."""
    tiles = tiles_for(call.tuning.sums, len(left), right.shape[1])
    sizes = _group_sizes(offsets, len(right))
    left, right = _in_whole_tiles(left.T, tiles.rows).T, _in_whole_tiles(right, tiles.rows)
    return [_megablox.tgmm(left, right, sizes, left.dtype, tuple(tiles))]
