"""Lays out one step's requests as tensors whose shapes depend only on a bucket of token counts."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy
import torch
from torch import Tensor

CHUNK = 128  # the keys that one turn of attention reads for each request, if a page is no longer
_LONE_QUERIES = 4  # requests that decode side by side in a turn
_RUN_OF_QUERIES = 64  # a prompt's tokens in a turn
_MAX_WITHOUT_RUNS = 16  # tokens in a step


class Piece(NamedTuple):
    """The part of a request that one step computes."""

    tokens: Sequence[int]
    start: int  # the tokens before it, which are in the cache
    pages: Sequence[int]  # for all of them; never page 0, where padding is written


class Tiles(NamedTuple):
    """Groups of tiles. A tile is some queries of one request, and a group's are attended at
    once."""

    rows: Tensor  # [group, tile, query]: a token of the batch, or one past the last
    requests: Tensor  # [group, tile]
    chunks: Tensor  # [group]: how many its longest request has; the first 0 ends the list


class Batch(NamedTuple):
    tokens: Tensor
    positions: Tensor
    pages: Tensor  # of each token
    table: Tensor  # [request, chunk, page]
    last_rows: Tensor  # of each request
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


class _Tile(NamedTuple):
    length: int  # the keys that its last query sees
    request: int
    rows: range


@dataclasses.dataclass(frozen=True)
class Limits:
    tokens: int  # in a step
    requests: int  # in a step
    length: int  # of a request
    page: int  # tokens

    @property
    def chunk(self) -> int:
        return max(CHUNK // self.page, 1) * self.page

    def lay_out(self, pieces: Sequence[Piece], device: str = "tpu") -> Batch:
        size = bucket_of(sum(len(piece.tokens) for piece in pieces), self.tokens)
        requests, chunks = min(size, self.requests), -(-self.length // self.chunk)
        tokens, positions, pages = numpy.zeros((3, size), numpy.int32)
        table = numpy.zeros((requests, chunks * self.chunk // self.page), numpy.int32)
        last_rows = numpy.zeros(self.requests, numpy.int32)
        spans, row = [], 0
        for index, piece in enumerate(pieces):
            rows, end = slice(row, row + len(piece.tokens)), piece.start + len(piece.tokens)
            used = -(-end // self.page)
            table[index, :used] = piece.pages[:used]
            tokens[rows], positions[rows] = piece.tokens, range(piece.start, end)
            pages[rows] = table[index, positions[rows] // self.page]
            spans.append(_Tile(end, index, range(row, rows.stop)))
            last_rows[index], row = rows.stop - 1, rows.stop
        arrays = tokens, positions, pages, table.reshape(requests, chunks, -1), last_rows
        a, b, c, d, e = (torch.from_numpy(array).to(device) for array in arrays)
        return Batch(a, b, c, d, e, self._tile(spans, size, device))

    def _tile(self, spans: list[_Tile], size: int, device: str) -> tuple[Tiles, ...]:
        def group(spans: list[_Tile], most: int, width: int, height: int) -> Tiles:
            tiles = [
                _Tile(length - (rows.stop - part.stop), request, part)
                for length, request, rows in spans
                for part in (rows[at : at + height] for at in range(0, len(rows), height))
            ]
            tiles.sort(key=lambda tile: -tile.length)  # so that a group's lengths are alike
            count = -(-most // width) + 1
            rows = numpy.full((count * width, height), size, numpy.int32)
            requests, lengths = numpy.zeros((2, count * width), numpy.int32)
            for index, tile in enumerate(tiles):
                lengths[index], requests[index], rows[index, : len(tile.rows)] = tile
            chunks = -(-lengths[::width] // self.chunk)
            arrays = rows.reshape(count, width, height), requests.reshape(count, width), chunks
            return Tiles(*(torch.from_numpy(array).to(device) for array in arrays))

        if size <= _MAX_WITHOUT_RUNS:
            return (group(spans, size, min(size, _LONE_QUERIES), 1),)
        requests = min(size, self.requests)
        lone, runs = ([x for x in spans if (len(x.rows) > 1) == is_run] for is_run in (False, True))
        most_runs = size // _RUN_OF_QUERIES + requests
        return group(lone, requests, _LONE_QUERIES, 1), group(runs, most_runs, 1, _RUN_OF_QUERIES)
