"""A walk over those tiles of the score matrix in which a block mask keeps anything.

A tile is a whole number of the mask's blocks, for all batches and heads at once. The walk is one
loop on the device, whose length comes from the mask, so a new mask of the same shape compiles
nothing.
"""

import dataclasses
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from torch_tpu import _core
from torch_tpu._ops import _markers

_EDGE = 256  # that of the largest matrix unit
_EMPTY, _PARTIAL, _FULL = range(3)


def _divide_up(size: int, part: int) -> int:
    return -(-size // part)


@dataclasses.dataclass(frozen=True)
class Axis:
    """The queries or the keys. `block` is how much of a tile one entry of the mask covers."""

    length: int
    edge: int
    block: int

    @classmethod
    def choose(cls, length: int, block: int) -> "Axis":
        if block >= length:
            return cls(length, min(length, _EDGE), min(length, _EDGE))
        return cls(length, block * _divide_up(min(length, _EDGE), block), block)

    @property
    def count(self) -> int:
        return _divide_up(self.length, self.edge)

    def cut(self, x: Tensor) -> Tensor:
        """From [N, heads, length, depth] to [tiles, N, heads, edge, depth]."""
        padded = functional.pad(x, (0, 0, 0, self.count * self.edge - self.length))
        return torch.unflatten(padded, 2, (self.count, self.edge)).movedim(2, 0).contiguous()

    def join(self, x: Tensor) -> Tensor:
        return x.movedim(0, 2).flatten(2, 3)[:, :, : self.length]

    def positions(self, tile: Tensor) -> Tensor:
        return tile * self.edge + torch.arange(self.edge, device=tile.device)

    def spread(self, kinds: Tensor, dim: int) -> Tensor:
        """Splits the mask's axis into tiles, and the blocks of each."""
        each = self.edge // self.block
        if kinds.size(dim) == 1 and self.block == self.edge:
            kinds = kinds.expand(*kinds.shape[:dim], self.count, *kinds.shape[dim + 1 :])
        after = (0, 0) * (kinds.dim() - dim - 1)
        kinds = functional.pad(kinds, (*after, 0, self.count * each - kinds.size(dim)))
        return torch.unflatten(kinds, dim, (self.count, each))


@dataclasses.dataclass(frozen=True)
class Tile:
    row: Tensor
    column: Tensor
    # Positions past the end repeat the last one, so that no captured tensor is read out of range.
    queries: Tensor
    keys: Tensor
    is_partial: Tensor
    is_full: Tensor


def _marked(counts: Tensor, indices: Tensor, columns: int) -> Tensor:
    """Whether each block is among the first `counts` of its row's indices."""
    is_listed = torch.arange(indices.size(-1), device=indices.device) < counts[..., None]
    marks = indices.new_zeros((*counts.shape, columns + 1))
    places = torch.where(is_listed & (indices < columns), indices, columns)
    return marks.scatter(-1, places.long(), 1)[..., :columns] > 0


class Tiles:
    def __init__(
        self, query: Tensor, key: Tensor, blocks: Sequence[Tensor], block_size: tuple[int, int]
    ) -> None:
        self.rows = Axis.choose(query.size(2), block_size[0])
        self.columns = Axis.choose(key.size(2), block_size[1])
        columns = _divide_up(key.size(2), block_size[1])
        kinds = _marked(blocks[0], blocks[1], columns).int() * _PARTIAL
        if blocks[2:]:
            kinds = torch.where(_marked(blocks[2], blocks[3], columns), _FULL, kinds)
        kinds = kinds[(None,) * (4 - kinds.dim())]
        # For the queries and the keys, whether one entry of the mask covers them all.
        self.is_one_block = [
            count == 1 and axis.block == axis.edge
            for count, axis in zip(kinds.shape[2:], (self.rows, self.columns), strict=True)
        ]
        kinds = self.rows.spread(self.columns.spread(kinds, 3), 2)
        # For each tile, [N or 1, heads or 1, its rows of blocks, its columns of blocks].
        self._kinds = kinds.permute(2, 4, 0, 1, 3, 5).flatten(0, 1).contiguous()

    def _at(self, index: Tensor) -> Tile:
        rows, columns = self.rows, self.columns
        row, column = index // columns.count, index % columns.count
        kinds = take(self._kinds, index)[:, :, :, None, :, None]
        kinds = kinds.expand(-1, -1, -1, rows.block, -1, columns.block).flatten(4, 5).flatten(2, 3)
        queries, keys = rows.positions(row), columns.positions(column)
        exists = (queries < rows.length)[:, None] & (keys < columns.length)
        return Tile(
            row,
            column,
            queries.clamp(max=rows.length - 1),
            keys.clamp(max=columns.length - 1),
            (kinds == _PARTIAL) & exists,
            (kinds == _FULL) & exists,
        )

    def heads_agree(self) -> Tensor:
        return (self._kinds == self._kinds[:, :, :1]).all()

    def as_one(self) -> Tile:
        """All the first head's scores, for work that the compiler can fuse into a reduction."""
        rows, columns = self.rows, self.columns
        kinds = torch.unflatten(self._kinds[:, :, :1], 0, (rows.count, -1)).permute(
            2, 3, 0, 4, 1, 5
        )
        kinds = kinds.flatten(4, 5).flatten(2, 3)
        kinds = kinds.repeat_interleave(rows.block, 2).repeat_interleave(columns.block, 3)
        kinds = kinds[:, :, : rows.length, : columns.length]
        queries, keys = (torch.arange(x.length, device=kinds.device) for x in (rows, columns))
        zero = kinds.new_zeros(())
        return Tile(zero, zero, queries, keys, kinds == _PARTIAL, kinds == _FULL)

    def walk(
        self, visit: Callable[[Tile, list[Tensor]], list[Tensor]], totals: list[Tensor]
    ) -> list[Tensor]:
        if len(self._kinds) == 1:
            return visit(self._at(self._kinds.new_zeros(())), totals)
        is_empty = (self._kinds.flatten(1) == _EMPTY).all(1)
        order = is_empty.int().argsort(stable=True).int()
        count = (~is_empty).sum(dtype=torch.int32)
        if not _core.call("tt_is_tracing"):  # a mod holds an op that cannot be traced
            for index in order[: int(count)]:
                totals = visit(self._at(index), totals)
            return totals
        step, *totals = _markers.begin_for([count, *totals])
        return list(_markers.end_loop([step, *visit(self._at(take(order, step)), totals)])[1:])


def take(x: Tensor, index: Tensor) -> Tensor:
    row: Tensor = _markers.take_row(x, index)
    return row


def put(x: Tensor, index: Tensor, row: Tensor) -> Tensor:
    rows: Tensor = _markers.put_row(x, index, row)
    return rows
