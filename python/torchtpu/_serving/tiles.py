"""Groups a step's queries into the tiles that the plain form of paged attention loops over."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy

CHUNK = 128  # the keys that one turn of attention reads for each request, if a page is no longer
_LONE_QUERIES = 4  # requests that decode side by side in a turn
_RUN_OF_QUERIES = 64  # a prompt's tokens in a turn
_MAX_WITHOUT_RUNS = 16  # tokens in a step


class Span(NamedTuple):
    """Queries of one request that follow each other."""

    length: int  # the keys that its last query sees
    request: int
    rows: range


class Tiles(NamedTuple):
    """Groups of tiles. A tile is some queries of one request, and a group's are attended at
    once. Each field is an array on the host, and a tensor once it is uploaded."""

    rows: Any  # [group, tile, query]: a token of the batch, or one past the last
    requests: Any  # [group, tile]
    chunks: Any  # [group]: how many its longest request has; the first 0 ends the list


def tile(spans: Sequence[Span], size: int, requests: int, chunk: int) -> tuple[Tiles, ...]:
    """The shapes depend only on `size` and `requests`, the most tokens and requests of the step."""

    def group(spans: Sequence[Span], most: int, width: int, height: int) -> Tiles:
        tiles = [
            Span(length - (rows.stop - part.stop), request, part)
            for length, request, rows in spans
            for part in (rows[at : at + height] for at in range(0, len(rows), height))
        ]
        tiles.sort(key=lambda tile: -tile.length)  # so that a group's lengths are alike
        count = -(-most // width) + 1
        rows = numpy.full((count * width, height), size, numpy.int32)
        owners, lengths = numpy.zeros((2, count * width), numpy.int32)
        for index, tile in enumerate(tiles):
            lengths[index], owners[index], rows[index, : len(tile.rows)] = tile
        chunks = -(-lengths[::width] // chunk)
        return Tiles(rows.reshape(count, width, height), owners.reshape(count, width), chunks)

    if size <= _MAX_WITHOUT_RUNS:
        return (group(spans, size, min(size, _LONE_QUERIES), 1),)
    lone, runs = ([x for x in spans if (len(x.rows) > 1) == is_run] for is_run in (False, True))
    most_runs = size // _RUN_OF_QUERIES + requests
    return group(lone, requests, _LONE_QUERIES, 1), group(runs, most_runs, 1, _RUN_OF_QUERIES)
