"""Lays out one step's requests as tensors whose shapes depend only on a bucket of token counts."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy
import torch
from torch.utils._pytree import tree_map


class Piece(NamedTuple):
    """The part of a request that one step computes."""

    tokens: Sequence[int]
    start: int  # the tokens before it, which are in the cache
    pages: Sequence[int]  # for all of them; never page 0, where padding is written
    adapter: int = 0  # the slot of its LoRA adapter, counted from 1, or 0 for none
    wanted: int = 1  # how many of its last tokens need logits
    extras: Mapping[str, Any] = {}  # further numbers for each token; those left out are 0


class Batch(NamedTuple):
    """Each field is an int32 array on the host, and a tensor once it is uploaded."""

    tokens: Any
    positions: Any
    pages: Any  # of each token
    adapters: Any  # of each token
    table: Any  # [request, page]
    bounds: Any  # [request + 1]: the first row of each, and from then on the number of tokens
    lengths: Any  # [request]: its tokens, with those in the cache; 0 for padding
    wanted_rows: Any  # the tokens that need logits
    extras: dict[str, Any]


def buckets_up_to(most: int) -> list[int]:
    """They grow fourfold while any device is bound by reading the weights, and then twofold."""
    sizes = [1]
    while sizes[-1] < most:
        sizes.append(min(most, sizes[-1] * (4 if sizes[-1] < 16 else 2)))
    return sizes


def bucket_of(count: int, most: int) -> int:
    if count > most:
        raise ValueError(f"A step has {count} tokens or requests, and the limit is {most}.")
    return next(size for size in buckets_up_to(most) if size >= count)


@dataclasses.dataclass(frozen=True)
class Limits:
    tokens: int  # in a step
    requests: int  # in a step
    length: int  # of a request
    page: int  # tokens
    drafts: int = 0  # the most guessed tokens that a request brings to a step
    extras: tuple[str, ...] = ()  # the names of a piece's

    @property
    def rows(self) -> int:
        """The most tokens of a step that need logits."""
        return self.requests * (1 + self.drafts)

    def arrange(self, pieces: Sequence[Piece]) -> Batch:
        """On the host."""
        size = bucket_of(sum(len(piece.tokens) for piece in pieces), self.tokens)
        requests = min(size, self.requests)
        tokens, positions, pages, adapters = numpy.zeros((4, size), numpy.int32)
        table = numpy.zeros((requests, -(-self.length // self.page)), numpy.int32)
        bounds = numpy.zeros(requests + 1, numpy.int32)
        lengths = numpy.zeros(requests, numpy.int32)
        extras = {name: numpy.zeros(size, numpy.int32) for name in self.extras}
        wanted, row = list[int](), 0
        for index, piece in enumerate(pieces):
            rows, end = slice(row, row + len(piece.tokens)), piece.start + len(piece.tokens)
            used = -(-end // self.page)
            table[index, :used] = piece.pages[:used]
            tokens[rows], positions[rows] = piece.tokens, range(piece.start, end)
            pages[rows], adapters[rows] = table[index, positions[rows] // self.page], piece.adapter
            row = bounds[index + 1 :] = rows.stop
            lengths[index] = end
            wanted += range(row - piece.wanted, row)
            for name, numbers in piece.extras.items():
                extras[name][rows] = numbers
        return Batch(
            tokens,
            positions,
            pages,
            adapters,
            table,
            bounds,
            lengths,
            numpy.array(wanted + [0] * (self.rows - len(wanted)), numpy.int32),
            extras,
        )

    def lay_out(self, pieces: Sequence[Piece], device: str = "tpu") -> Batch:
        batch: Batch = tree_map(lambda x: torch.from_numpy(x).to(device), self.arrange(pieces))
        return batch
