"""Teaches Pallas's interpreter copies whose size is known only at run time.

A pipeline makes one wherever its blocks do not divide an array, and Helion runs every kernel as a
pipeline. Other copies are left to JAX. tests/pytorch/test_patches.py says when this can go.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax._src.pallas.mosaic import primitives
from jax._src.state import indexing

from torch_tpu._startup import _versions


class _Span(NamedTuple):
    start: Any
    size: Any  # None where an integer has taken the axis away


@functools.cache
def extend() -> None:
    rules = _versions.discharge_rules()
    for primitive, rule in ((primitives.dma_start_p, _start), (primitives.dma_wait_p, _wait)):
        rules[primitive] = functools.partial(_choose, rule, rules[primitive])


def _choose(
    ours: Callable[..., Any], theirs: Callable[..., Any], *values: Any, **options: Any
) -> Any:
    is_discharged, operands = _versions.discharge_arguments(values)
    source, target, _, _, device = primitives._dma_unflatten(options["tree"], operands)
    indexers = [*getattr(source, "transforms", ()), *getattr(target, "transforms", ())]
    indices = [index for indexer in indexers for index in getattr(indexer, "indices", ())]
    is_dynamic = any(getattr(index, "is_dynamic_size", False) for index in indices)
    if not is_dynamic or device is not None or options.get("add"):
        return theirs(*values, **options)
    return ours(is_discharged, source, target), []


def _wait(is_discharged: Sequence[bool], _source: Any, _target: Any) -> list[Any]:
    """The copy was made when it started."""
    return [None] * len(is_discharged)


def _start(is_discharged: Sequence[bool], source: Any, target: Any) -> list[Any]:
    changes: list[Any] = [None] * len(is_discharged)
    position = len(primitives._dma_tree_leaves(source))
    source, source_indexers = primitives._get_ref_and_transforms(source)
    target, target_indexers = primitives._get_ref_and_transforms(target)
    copied = _copy(
        source[...], _spans(source, source_indexers), target[...], _spans(target, target_indexers)
    )
    if is_discharged[position]:
        changes[position] = copied
    else:
        target[...] = copied
    return changes


def _spans(array: Any, indexers: Sequence[Any]) -> list[_Span]:
    spans = [_Span(0, size) for size in array.shape]
    for indexer in indexers:
        axes = [axis for axis, span in enumerate(spans) if span.size is not None]
        for axis, index in zip(axes, indexer.indices, strict=True):
            if isinstance(index, indexing.Slice) and index.stride == 1:
                spans[axis] = _Span(spans[axis].start + index.start, index.size)
            elif not isinstance(index, indexing.Slice) and not jnp.ndim(index):
                spans[axis] = _Span(spans[axis].start + index, None)
            else:
                raise NotImplementedError("a copy of run-time size is strided or gathered")
    return spans


def _copy(source: Any, read: Sequence[_Span], target: Any, written: Sequence[_Span]) -> Any:
    """Moves the largest window that fits both arrays, and keeps what lies outside the spans."""
    read_axes, written_axes = (
        [axis for axis, span in enumerate(spans) if span.size is not None]
        for spans in (read, written)
    )
    pairs = list(zip(read_axes, written_axes, strict=True))
    shape = [min(source.shape[first], target.shape[second]) for first, second in pairs]
    new, read_corner = _window(source, read, dict(zip(read_axes, shape, strict=True)))
    old, corner = _window(target, written, dict(zip(written_axes, shape, strict=True)))
    new, is_inside = new.reshape(shape), jnp.ones(shape, bool)
    for axis, (first, second) in enumerate(pairs):
        offsets = jnp.arange(shape[axis]) + corner[second] - written[second].start
        new = jnp.take(new, offsets + read[first].start - read_corner[first], axis, mode="clip")
        others = [other for other in range(len(shape)) if other != axis]
        is_inside &= jnp.expand_dims((offsets >= 0) & (offsets < written[second].size), others)
    merged = jnp.where(is_inside, new, old.reshape(shape)).reshape(old.shape)
    return jax.lax.dynamic_update_slice(target, merged, corner)


def _window(array: Any, spans: Sequence[_Span], sizes: dict[int, int]) -> tuple[Any, list[Any]]:
    shape = [sizes.get(axis, 1) for axis in range(array.ndim)]
    corner = [
        jnp.minimum(span.start, whole - size).astype(jnp.int32)
        for span, whole, size in zip(spans, array.shape, shape, strict=True)
    ]
    return jax.lax.dynamic_slice(array, corner, shape), corner
