"""What the device has done: ops, launches, compiles, cuts and fallbacks."""

from typing import Any, NamedTuple

from torch_tpu import _core
from torch_tpu._ops import _fallback


class CacheStats(NamedTuple):
    """The counters under Google's names."""

    num_cache_reqs: int
    num_cache_hits: int
    num_compilations: int


def stats() -> dict[str, Any]:
    """Counts since the start or reset_stats(). Launches nothing, so pending work is not in them."""
    return _core.stats() | {"fallbacks": dict(_fallback.counts)}


def reset_stats() -> None:
    _core.call("tt_reset_stats")
    _fallback.counts.clear()


def _get_cache_stats() -> CacheStats:
    counts = _core.stats()
    hits = counts["memory_hits"] + counts["disk_hits"]
    return CacheStats(hits + counts["compiles"], hits, counts["compiles"])


def _get_cache_requests() -> int:
    return _get_cache_stats().num_cache_reqs


def _get_cache_hits() -> int:
    return _get_cache_stats().num_cache_hits


def _get_cache_misses() -> int:
    return _get_cache_stats().num_compilations


def _clear_cache() -> None:
    """Forgets the compiled programs that are in memory."""
    _core.call("tt_clear_programs")
