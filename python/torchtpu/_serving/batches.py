"""Lays out one step's requests as tensors whose shapes depend only on a bucket of token counts."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from torchtpu._serving.tiles import CHUNK, Span, Tiles, tile


class Piece(NamedTuple):
    """The part of a request that one step computes."""

    tokens: Sequence[int]
    start: int  # the tokens before it, which are in the cache
    pages: Sequence[int]  # for all of them; never page 0, where padding is written
    adapter: int = 0  # the slot of its LoRA adapter, counted from 1, or 0 for none


class Batch(NamedTuple):
    """Each field is an int32 array on the host, and a tensor once it is uploaded."""

    tokens: Any
    positions: Any
    pages: Any  # of each token
    adapters: Any  # of each token
    table: Any  # [request, chunk, page]
    bounds: Any  # [request + 1]: the first row of each, and from then on the number of tokens
    lengths: Any  # [request]: its tokens, with those in the cache; 0 for padding
    last_rows: Any  # of each request
    tiles: tuple[Tiles, ...]


def buckets_up_to(most: int) -> list[int]:
    """They grow fourfold while a step is bound by reading the weights, and then twofold."""
    sizes = [1]
    while sizes[-1] < most:
        sizes.append(min(most, sizes[-1] * (4 if sizes[-1] < 64 else 2)))
    return sizes


def bucket_of(count: int, most: int) -> int:
    if count > most:
        raise ValueError(f"A step has {count} tokens or requests, and the limit is {most}.")
    return next(size for size in buckets_up_to(most) if size >= count)


@functools.cache
def per_bucket(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Compiles it for each shape that it meets. Only so do its loops run on the device."""
    compile: Callable[..., Callable[..., Tensor]] = torch.compile  # its stub lacks the limit
    return compile(function, backend="tpu", fullgraph=True, dynamic=False, recompile_limit=256)


@dataclasses.dataclass(frozen=True)
class Limits:
    tokens: int  # in a step
    requests: int  # in a step
    length: int  # of a request
    page: int  # tokens

    @property
    def chunk(self) -> int:
        return max(CHUNK // self.page, 1) * self.page

    def arrange(self, pieces: Sequence[Piece]) -> Batch:
        """On the host."""
        size = bucket_of(sum(len(piece.tokens) for piece in pieces), self.tokens)
        requests, chunks = min(size, self.requests), -(-self.length // self.chunk)
        tokens, positions, pages, adapters = numpy.zeros((4, size), numpy.int32)
        table = numpy.zeros((requests, chunks * self.chunk // self.page), numpy.int32)
        bounds = numpy.zeros(requests + 1, numpy.int32)
        lengths = numpy.zeros(requests, numpy.int32)
        last_rows = numpy.zeros(self.requests, numpy.int32)
        spans, row = [], 0
        for index, piece in enumerate(pieces):
            rows, end = slice(row, row + len(piece.tokens)), piece.start + len(piece.tokens)
            used = -(-end // self.page)
            table[index, :used] = piece.pages[:used]
            tokens[rows], positions[rows] = piece.tokens, range(piece.start, end)
            pages[rows], adapters[rows] = table[index, positions[rows] // self.page], piece.adapter
            spans.append(Span(end, index, range(row, rows.stop)))
            row = bounds[index + 1 :] = rows.stop
            lengths[index], last_rows[index] = end, row - 1
        by_chunk, tiles = (
            table.reshape(requests, chunks, -1),
            tile(spans, size, requests, self.chunk),
        )
        return Batch(
            tokens, positions, pages, adapters, by_chunk, bounds, lengths, last_rows, tiles
        )

    def lay_out(self, pieces: Sequence[Piece], device: str = "tpu") -> Batch:
        batch: Batch = tree_map(lambda x: torch.from_numpy(x).to(device), self.arrange(pieces))
        return batch
