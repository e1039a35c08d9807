"""Block sizes for each chip. None was measured by us.

"tokamax" is the fastest entry for a typical shape in openxla/tokamax, tokamax/data/autotuning, at
commit 783ea957. Its kernels descend from JAX's. "MaxText" is AI-Hypercomputer/maxtext: its default
settings, or a recipe in benchmarks/maxtext_CHIP_model_configs.py.
"""

from typing import NamedTuple

LANES = 128


class Blocks(NamedTuple):
    queries: int
    keys: int
    keys_at_once: int


class Tiles(NamedTuple):
    """Of a grouped product: along the axis that is cut, then the widths of the two operands."""

    rows: int
    left: int
    right: int


class PagedBlocks(NamedTuple):
    queries: int
    keys: int


class Tuning(NamedTuple):
    forward: dict[int, Blocks]  # by the least length that they are for
    backward: dict[int, Blocks]
    rows: Tiles
    sums: Tiles
    vmem_bytes: int | None  # for one kernel
    paged: PagedBlocks = PagedBlocks(32, 2048)  # the most common in JAX's tables for a v5 and a v6


class Call(NamedTuple):
    tuning: Tuning
    options: list[int]
    is_padded: bool  # zeros may follow the real elements of any axis


_SMALL = Blocks(512, 512, 512)  # MaxText's default
_LARGE = Blocks(2048, 2048, 2048)  # MaxText's recipes for Llamas at 8,192 on a v5e, v5p and v6e
_RECIPE = {0: _SMALL, 8192: _LARGE}
_NEWER_FORWARD = {0: Blocks(1024, 1024, 512), 8192: Blocks(2048, 2048, 512)}  # tokamax
_DEFAULT_TILES = Tiles(512, 1024, 1024)  # MaxText's default
_V5_TILES = Tiles(256, 2048, 768), Tiles(256, 1024, 1536)  # tokamax, for the v5e and the v5p alike

# MaxText gives a dense model's ops 96 MiB of the 128. The other two chips have only 64.
BY_CHIP = {
    "v5e": Tuning(_RECIPE, _RECIPE, *_V5_TILES, 96 << 20),
    "v5p": Tuning(
        {0: Blocks(1024, 1024, 256), 8192: Blocks(2048, 1024, 256)},  # tokamax
        _RECIPE,
        *_V5_TILES,
        60 << 20,
    ),
    "v6e": Tuning(_NEWER_FORWARD, _RECIPE, _DEFAULT_TILES, _DEFAULT_TILES, 96 << 20),
    "tpu7x": Tuning(  # all from tokamax
        _NEWER_FORWARD,
        {0: Blocks(1024, 1024, 512), 4096: Blocks(2048, 2048, 512)},
        Tiles(512, 2048, 1024),
        Tiles(256, 2048, 1536),
        60 << 20,
    ),
}

# For when the compiler refuses those: MaxText's defaults, within the compiler's own limit.
CAUTIOUS = Tuning(
    {0: _SMALL}, {0: _SMALL}, _DEFAULT_TILES, _DEFAULT_TILES, None, PagedBlocks(32, 512)
)

_KINDS = {
    "TPU v5 lite": "v5e",
    "TPU v5e": "v5e",
    "TPU v5": "v5p",
    "TPU v5p": "v5p",
    "TPU v6 lite": "v6e",
    "TPU v6e": "v6e",
    "TPU7x": "tpu7x",
}


def chip_named(name: str) -> str | None:
    """The key of BY_CHIP for that, or for a device's kind."""
    name = _KINDS.get(name, name)
    return name if name in BY_CHIP else None


def round_up(size: int, part: int) -> int:
    return -(-size // part) * part


def blocks_for(table: dict[int, Blocks], queries: int, keys: int) -> Blocks:
    """A block is halved while it would pad its axis by more than an eighth."""

    def fitted(block: int, length: int) -> int:
        while block > _SMALL.keys and 8 * round_up(length, block) > 9 * length:
            block //= 2
        return block

    tuned = table[max(least for least in table if least <= min(queries, keys))]
    block_keys = fitted(tuned.keys, keys)
    return Blocks(fitted(tuned.queries, queries), block_keys, min(tuned.keys_at_once, block_keys))


def tiles_for(tuned: Tiles, left: int, right: int) -> Tiles:
    """Each width is cut into equal parts of whole lanes, none above the tuned size."""

    def fitted(most: int, width: int) -> int:
        parts = -(-width // most)
        return round_up(-(-width // parts), LANES)

    return Tiles(tuned.rows, fitted(tuned.left, left), fitted(tuned.right, right))
