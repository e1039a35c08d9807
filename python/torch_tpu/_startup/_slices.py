"""A job over several slices, which libtpu's MegaScale client joins by the hosts' network.

Ranks go slice by slice, and each slice starts as if it were a job of its own.
"""

import re
from collections.abc import Sequence

from torch_tpu._startup import _settings

SKIP = "SKIP_MEGASCALE_PJRT_CLIENT"
_COORDINATOR = "MEGASCALE_COORDINATOR_ADDRESS"
_FIRST_PORT = 8080
_LAST_PORT = (1 << 16) - 1


def count() -> int:
    """Of the slices that the platform has given, which need not all be in this job."""
    given = _settings.whole_number("MEGASCALE_NUM_SLICES")
    return given or 1


def check_size(slice_size: int, source: str, world_size: int) -> None:
    if slice_size * count() != world_size:
        raise ValueError(
            f"MEGASCALE_NUM_SLICES is {count()} and by {source} a slice has {slice_size} ranks, "
            f"but the world size is {world_size}. A job takes all the slices or one, and "
            "TPU_WORKER_HOSTNAMES lists the hosts of this one."
        )


def variables(rank: int, local_rank: int, slice_size: int, taken: Sequence[str]) -> dict[str, str]:
    """`taken` has the addresses on which the ranks of this slice meet."""
    if _settings.read(SKIP).lower() not in ("", "0", "false"):
        raise ValueError(f"This job has {count()} slices, which {SKIP} would keep apart. Unset it.")
    index = rank // slice_size
    if (given := _settings.whole_number("MEGASCALE_SLICE_ID")) not in (None, index):
        raise ValueError(
            f"MEGASCALE_SLICE_ID is {given}, but rank {rank} belongs to slice {index}. Ranks go "
            "slice by slice: a host's node rank is its slice's id times the hosts in a slice, plus "
            "its place in TPU_WORKER_HOSTNAMES."
        )
    host, first = _coordinator()
    # Each process listens on two, and libtpu would give all on a host the same pair.
    ports = [first + 2 * local_rank, first + 2 * local_rank + 1]
    is_taken = {str(port) for port in ports} & {address.rpartition(":")[2] for address in taken}
    if ports[-1] > _LAST_PORT or is_taken:
        raise ValueError(
            f"Local rank {local_rank} cannot have ports {ports[0]} and {ports[1]} for the other "
            f"slices. Give {_COORDINATOR} a lower port, or one apart from the slice's own."
        )
    return {
        _COORDINATOR: f"{host}:{first}",  # without a port, each process would add its own
        "MEGASCALE_SLICE_ID": str(index),
        "MEGASCALE_PORT": str(ports[0]),
        "MEGASCALE_DEBUG_PORT": str(ports[1]),
    }


def _coordinator() -> tuple[str, int]:
    """Rank 0's host and port."""
    address = _settings.read(_COORDINATOR) or _settings.read("MASTER_ADDR")
    parts = re.fullmatch(r"([^\s:\[\],]+|\[[0-9a-fA-F:.]+\])(?::([1-9][0-9]{0,4}))?", address)
    if not parts:
        raise ValueError(
            f"A job of several slices needs rank 0's host, or host:port, in {_COORDINATOR}"
            + (f", and not {address!r}." if address else ".")
        )
    return parts[1], int(parts[2] or _settings.whole_number("MEGASCALE_PORT") or _FIRST_PORT)
