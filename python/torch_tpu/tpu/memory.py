"""Memory statistics, under torch.cuda's names.

"Allocated" counts the storages that are alive, computed yet or not. "Reserved" counts the buffers
that the device really holds, for those storages and for pending work.
"""

from typing import Any

import torch
from torch.types import Device

from torch_tpu.tpu.devices import check_device


def memory_stats(device: Device = None) -> dict[str, Any]:
    return torch.accelerator.memory_stats(check_device(device))


def memory_stats_as_nested_dict(device: Device = None) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for key, value in memory_stats(device).items():
        *parents, leaf = key.split(".")
        level = nested
        for parent in parents:
            level = level.setdefault(parent, {})
        level[leaf] = value
    return nested


def memory_allocated(device: Device = None) -> int:
    return torch.accelerator.memory_allocated(check_device(device))


def max_memory_allocated(device: Device = None) -> int:
    return torch.accelerator.max_memory_allocated(check_device(device))


def memory_reserved(device: Device = None) -> int:
    return torch.accelerator.memory_reserved(check_device(device))


def max_memory_reserved(device: Device = None) -> int:
    return torch.accelerator.max_memory_reserved(check_device(device))


def reset_peak_memory_stats(device: Device = None) -> None:
    torch.accelerator.reset_peak_memory_stats(check_device(device))


def reset_accumulated_memory_stats(device: Device = None) -> None:
    torch.accelerator.reset_accumulated_memory_stats(check_device(device))


def mem_get_info(device: Device = None) -> tuple[int, int]:
    """Free and total bytes. On the CPU plugin the total is the host's.

    Free is what the device reports, less the temporaries of the largest program since empty_cache.
    """
    return torch.accelerator.get_memory_info(check_device(device))


def empty_cache() -> None:
    torch.accelerator.empty_cache()


def memory_summary(device: Device = None, abbreviated: bool = False) -> str:
    """A table of the statistics. Abbreviated, it leaves out the running totals."""
    stats = memory_stats(device)
    columns = ("current", "peak") if abbreviated else ("current", "peak", "allocated", "freed")
    rows = {
        "Allocated bytes": "allocated_bytes",
        "Reserved bytes": "reserved_bytes",
        "Storages": "allocation",
    }
    lines = [f"{'tpu:0':16}" + "".join(f"{column:>20}" for column in columns)]
    for title, key in rows.items():
        cells = (stats.get(f"{key}.all.{column}", 0) for column in columns)
        lines.append(f"{title:16}" + "".join(f"{cell:20,}" for cell in cells))
    lines.append(f"Out-of-memory errors: {stats.get('num_ooms', 0)}")
    return "\n".join(lines) + "\n"


reset_max_memory_allocated = reset_peak_memory_stats
