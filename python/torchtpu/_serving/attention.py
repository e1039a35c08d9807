"""Causal attention over a paged cache. A loop on the device reads one chunk of keys at a time, as
often as the batch says, so the work follows the tokens present and the program fits any lengths."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from torch_tpu import tpu
from torchtpu._serving.batches import Batch
from torchtpu._serving.replay import while_loop
from torchtpu._serving.tiles import Tiles

_LOWEST = -1e30  # finite, so that a query with no key yet makes no NaN


class Cache(NamedTuple):
    """One layer's. Each is [page, token, head * feature], which a TPU tiles with no padding."""

    keys: Tensor
    values: Tensor

    @classmethod
    def create(
        cls, pages: int, page: int, width: int, dtype: torch.dtype, device: str = "tpu"
    ) -> "Cache":
        if dtype.itemsize == 2 and tpu.get_device_properties().platform == "cpu":
            dtype = torch.int16  # XLA's CPU compiler would widen all of it to write one row
        return cls(*(torch.zeros(pages, page, width, dtype=dtype, device=device) for _ in range(2)))


class Scoring(NamedTuple):
    scale: float
    window: int | None = None  # the most keys that a query sees, its own among them
    cap: float | None = None  # scores become cap * tanh(score / cap)


def attend(
    query: Tensor, key: Tensor, value: Tensor, cache: Cache, batch: Batch, scoring: Scoring
) -> Tensor:
    """Stores the keys and values, in place. All three and the result are [token, head, feature]."""
    places = batch.pages, batch.positions % cache.keys.size(1)
    for stored, new in zip(cache, (key, value), strict=True):
        stored.index_put_(places, new.flatten(1).contiguous().view(stored.dtype))
    return _read(query.contiguous(), cache, batch.positions, batch.table, batch.tiles, scoring)


def _read(
    query: Tensor,
    cache: Cache,
    positions: Tensor,
    table: Tensor,
    passes: tuple[Tiles, ...],
    scoring: Scoring,
) -> Tensor:
    # Tiles are filled up with an extra row, which sees no key.
    query = functional.pad(query, (0, 0, 0, 0, 0, 1))
    positions = functional.pad(positions, (0, 1), value=-1)
    output = torch.zeros_like(query)
    for tiles in passes:
        output = _read_tiles(query, cache, positions, table, tiles, scoring, output)
    return output[:-1].clone()


def _multiply(left: Tensor, right: Tensor) -> Tensor:
    """Leaves the sums in float32."""
    products = torch.bmm(left.flatten(0, 1), right.flatten(0, 1), out_dtype=torch.float32)
    return products.view(*left.shape[:3], -1)


def _read_tiles(
    query: Tensor,
    cache: Cache,
    positions: Tensor,
    table: Tensor,
    tiles: Tiles,
    scoring: Scoring,
    output: Tensor,
) -> Tensor:
    (_, width, height), (_, heads, features) = tiles.rows.shape, query.shape
    key_heads, span = cache.keys.size(2) // features, table.size(2) * cache.keys.size(1)
    sharing = heads // key_heads

    def has_more(group: Tensor, *_: Tensor) -> Tensor:
        return tiles.chunks[group].squeeze(0) > 0

    def read_chunk(
        group: Tensor, chunk: Tensor, peak: Tensor, total: Tensor, mixed: Tensor, output: Tensor
    ) -> tuple[Tensor, ...]:
        rows = tiles.rows[group][0]
        pages = table[tiles.requests[group][0], chunk]
        keys, values = (
            x[pages].view(query.dtype).view(width, span, key_heads, features).transpose(1, 2)
            for x in cache
        )
        asked = query[rows].view(width, height, key_heads, sharing, features).transpose(1, 2)

        ages = positions[rows][..., None] - (
            chunk * span + torch.arange(span, dtype=torch.int32, device=query.device)
        )
        is_seen = ages >= 0 if scoring.window is None else (ages >= 0) & (ages < scoring.window)
        # Another request may have left NaN in a page, and a weight of 0 would not hide it.
        values = torch.where(is_seen.any(1)[:, None, :, None], values, 0)
        is_seen = is_seen.repeat_interleave(sharing, 1)[:, None]
        scores = _multiply(asked.flatten(2, 3), keys.mT) * scoring.scale
        if scoring.cap:
            scores = scoring.cap * torch.tanh(scores / scoring.cap)
        scores = torch.where(is_seen, scores, -torch.inf)

        peak = torch.where(chunk == 0, _LOWEST, peak)
        new_peak = torch.maximum(peak, scores.amax(-1, keepdim=True))
        weights, decay = (scores - new_peak).exp(), (peak - new_peak).exp()
        total = torch.where(chunk == 0, 0, total * decay) + weights.sum(-1, keepdim=True)
        mixed = torch.where(chunk == 0, 0, mixed * decay) + _multiply(
            weights.to(values.dtype), values
        )

        result = (mixed / total).to(output.dtype).unflatten(2, (height, sharing)).transpose(1, 2)
        output = output.index_put((rows,), result.flatten(2, 3))
        is_last = chunk + 1 == tiles.chunks[group]
        return group + is_last, torch.where(is_last, 0, chunk + 1), new_peak, total, mixed, output

    counters = (tiles.chunks.new_zeros(1) for _ in range(2))
    shape = width, key_heads, height * sharing
    sums = (query.new_zeros(*shape, last, dtype=torch.float32) for last in (1, 1, features))
    return while_loop(has_more, read_chunk, (*counters, *sums, output))[-1]
