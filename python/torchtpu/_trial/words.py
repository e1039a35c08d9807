"""Figures as people read them."""

import os
import statistics
from collections.abc import Mapping, Sequence


def size(count: float | None) -> str:
    if count is None:
        return "unknown"
    if count < 2**20:
        return f"{count / 2**10:,.0f} KiB"
    return f"{count / 2**30:,.2f} GiB" if count >= 2**28 else f"{count / 2**20:,.1f} MiB"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "unknown"
    unit, scale = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("us", 1e6)
    return f"{number(seconds * scale)} {unit}"


def span(seconds: Sequence[float] | None) -> str:
    return " to ".join(map(duration, seconds)) if seconds else "unknown"


def plan(chosen: Mapping[str, object] | None) -> str:
    if not chosen:
        return "nothing fits"
    parts = [
        *[f"a batch of {chosen['batch']}"] * bool(chosen["batch"]),
        "FSDP2" if chosen["shards"] else "no sharding",
        "recomputation" if chosen["recomputes"] else "no recomputation",
    ]
    return f"{', '.join(parts[:-1])} and {parts[-1]}"


def number(value: float | None) -> str:
    if value is None:
        return "unknown"
    return f"{value:,.0f}" if value >= 999.5 else f"{value:.3g}"


def loss(value: float | None) -> str:
    return "not finite" if value is None else f"{value:.6g}"


def share(fraction: float | None) -> str:
    return "unknown" if fraction is None else f"{fraction:.0%}"


def place(file_and_line: str) -> str:
    return file_and_line.rpartition("-packages/")[2].removeprefix(os.getcwd() + os.sep)


def p95(values: Sequence[float]) -> float:
    return statistics.quantiles(values, n=20, method="inclusive")[-1] if values[1:] else values[0]


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
