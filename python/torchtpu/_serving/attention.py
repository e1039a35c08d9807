"""Causal attention over a paged cache. The op is in core/ops/rules/paged.c."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from torch_tpu import tpu
from torchtpu._serving.batches import Batch

_LANES, _SUBLANES, _WORD_BYTES = 128, 8, 4
_LEAST_PAGE_FOR_KERNEL = 16  # it starts a copy for each page
_BITS = {1: torch.uint8, 2: torch.int16}

_library = torch.library.Library("torchtpu", "FRAGMENT")
_library.define(
    "paged_attention(Tensor query, Tensor cache, Tensor table, Tensor bounds, Tensor lengths, "
    "ScalarType dtype, float scale, int? window, float? cap) -> Tensor"
)


def page_for_kernel(length: int) -> int:
    """The tokens in a page, for requests of up to that length. JAX advises 16 pages to a request,
    since the kernel keeps the whole table in a small memory. Longer pages would waste the cache."""
    return min(max((1 << (length - 1).bit_length()) // 16, _LEAST_PAGE_FOR_KERNEL), 256)


def _shape_of_token(page: int, heads: int, features: int, dtype: torch.dtype) -> list[int]:
    """Rows of whole lanes in whole tiles, which the tuned kernel can read. Failing that one axis,
    which a TPU also stores with no padding."""
    width = max(features, _LANES)
    pairs, rest = divmod(heads * features, width)
    words, spare = divmod(2 * pairs * dtype.itemsize, _WORD_BYTES)
    has_whole_rows = not (rest or spare or width % features or width % _LANES)
    if has_whole_rows and page >= _LEAST_PAGE_FOR_KERNEL:
        if _SUBLANES % words == 0 or words % _SUBLANES == 0:
            return [2 * pairs, width]
    return [2 * heads * features]


@dataclasses.dataclass(frozen=True)
class Cache:
    """One layer's. A token has a row of keys and then a row of values, and so on in turn. A row is
    one head, or if it has an axis of its own, as many heads as fill it."""

    pages: Tensor  # [page, token, ...]
    dtype: torch.dtype  # the pages may hold its bits as integers

    @classmethod
    def create(
        cls, pages: int, page: int, heads: int, features: int, dtype: torch.dtype
    ) -> "Cache":
        token = _shape_of_token(page, heads, features, dtype)
        # XLA's CPU compiler would widen all of a narrow cache to write one row.
        held = _BITS.get(dtype.itemsize, dtype) if tpu.platform() == "cpu" else dtype
        return cls(torch.zeros(pages, page, *token, dtype=held, device="tpu"), dtype)

    def __iter__(self) -> Iterator[Tensor]:
        """The tensors that a step writes."""
        yield self.pages


class Scoring(NamedTuple):
    scale: float
    window: int | None = None  # the most keys that a query sees, its own among them
    cap: float | None = None  # scores become cap * tanh(score / cap)


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cache: Cache,
    batch: Batch,
    scoring: Scoring,
    scales: tuple[Tensor, Tensor] | None = None,
) -> Tensor:
    """Stores the keys and values, in place. All three and the result are [token, head, feature].
    Keys and values are stored divided by their `scales`: one number, or one for each head."""
    if scales:
        key, value = (x.float() / y.view(-1, 1) for x, y in zip((key, value), scales, strict=True))
        query = _scaled(query, scales[0])
    width = cache.pages.size(3) if cache.pages.dim() == 4 else key.size(2)
    new = torch.stack([x.reshape(len(x), -1, width) for x in (key, value)], 2)
    if cache.dtype.itemsize == 1:  # or a large number would become NaN
        largest = torch.finfo(cache.dtype).max
        new = new.clamp(-largest, largest)
    new = new.to(cache.dtype).view(cache.pages.dtype).view(len(new), *cache.pages.shape[2:])
    cache.pages.index_put_((batch.pages, batch.positions % cache.pages.size(1)), new)
    output: Tensor = torch.ops.torchtpu.paged_attention(
        query, cache.pages, batch.table, batch.bounds, batch.lengths, cache.dtype, *scoring
    )
    return _scaled(output, scales[1]) if scales else output


def _scaled(heads: Tensor, scales: Tensor) -> Tensor:
    """Scales stay data, outside the op, so that all layers share one kernel."""
    groups = heads.unflatten(1, (scales.numel(), -1)).float()
    return (groups * scales.view(-1, 1, 1)).flatten(1, 2).to(heads.dtype)
