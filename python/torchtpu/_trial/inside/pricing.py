"""What the TPU compiler makes of one step."""

import collections
import dataclasses
import functools
import re
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_tpu import _core
from torch_tpu._ops import _splices
from torch_tpu._startup import _platform
from torch_tpu.tpu import programs
from torchtpu._trial.inside.watching import Launch

_NEEDED = re.compile(r"(?:\(|[Uu]sed |needs )(\d+\.\d+) ?([GT])")


@dataclasses.dataclass
class Price:
    peak_bytes: int = 0
    fits: bool | None = True  # None if it does not compile
    failure: str = ""
    seconds: float | None = 0.0
    matrix_seconds: float = 0.0
    memory_bound_seconds: float = 0.0
    is_lower_bound: bool = False
    is_timed_plain: bool = False  # though it would run with tuned kernels
    collectives: int = 0
    compile_seconds: float = 0.0
    by_op: dict[int, float] = dataclasses.field(
        default_factory=lambda: collections.defaultdict(float)
    )


@functools.cache
def compile_text(text: str, target: str) -> tuple[dict[str, Any], list[tuple[float, str]], float]:
    start, libtpu = time.perf_counter(), _platform.required_libtpu(target)
    try:
        return *_core.itemize_for(text, target, libtpu), time.perf_counter() - start
    except RuntimeError:
        _splices.blame(text, lambda alone: _core.compile_for(alone, target, libtpu))
        raise


def _add(
    price: Price, text_of: Callable[[], str], target: str, count: int, other_bytes: int
) -> None:
    (figures, costs, compile_seconds), plain = programs.compile_with_stand_in(
        text_of, lambda text: compile_text(text, target)
    )
    price.peak_bytes = max(price.peak_bytes, figures["peak_bytes"] + other_bytes)
    price.compile_seconds += compile_seconds
    price.collectives += count * figures["collectives"]
    if plain:
        figures, costs, _ = plain
        price.is_timed_plain = True
    price.is_lower_bound |= figures["estimated_seconds"] is None
    if price.seconds is None or figures["least_seconds"] is None:
        price.seconds = None
        return
    price.seconds += count * figures["least_seconds"]
    price.matrix_seconds += count * figures["matrix_seconds"]
    price.memory_bound_seconds += count * figures["memory_bound_seconds"]
    for seconds, location in costs:
        number = re.match(r"\d+", location)
        price.by_op[int(number[0]) if number else 0] += count * seconds


def _refused(error: torch.OutOfMemoryError, target: _core.Target, other_bytes: int) -> Price:
    """The compiler's message has the size. Its fast memory can run out too, and then has none."""
    needed = _NEEDED.search(str(error))
    if not needed or "vmem" in str(error).lower():
        return Price(fits=None, failure=str(error), seconds=None)
    size = round(float(needed[1]) * 2 ** (30 if needed[2] == "G" else 40))
    return Price(max(size, target.memory_bytes + 1) + other_bytes, fits=False, seconds=None)


def price_of(
    launches: Sequence[Launch],
    target: _core.Target,
    announce: Callable[[str], None],
    text_of: Callable[[int, str], str] = _core.program_text,
) -> Price:
    price, counts = Price(), collections.Counter(launch.program for launch in launches)
    for done, (program, count) in enumerate(counts.items(), 1):
        announce(f"compiling program {done} of {len(counts)} for {target.name}")
        other_bytes = max(x.other_bytes for x in launches if x.program == program)
        try:
            text = functools.partial(text_of, program, target.name)
            _add(price, text, target.name, count, other_bytes)
        except torch.OutOfMemoryError as error:
            return _refused(error, target, other_bytes)
        except (RuntimeError, ValueError) as error:
            return Price(fits=None, failure=str(error), seconds=None)
    price.fits = price.peak_bytes <= target.memory_bytes
    return price
