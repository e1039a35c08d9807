"""A second opinion on one step, from the TPU compiler, where libtpu is installed."""

import dataclasses
import functools
import re
import time
from collections.abc import Callable, Iterator, Sequence

import torch

from torch_tpu import _core
from torch_tpu.tpu import programs
from torchtpu._trial import Report, words
from torchtpu._trial.inside.watching import Launch

_NEEDED = re.compile(r"(?:\(|[Uu]sed |needs )(\d+\.\d+) ?([GT])")
_NOTABLE_RATIO = 1.2


@dataclasses.dataclass
class Opinion:
    fits: bool | None = True  # None if it does not compile
    failure: str | None = None
    peak_bytes: int | None = 0
    step_seconds: float | None = 0.0  # without the links
    step_is_timed_plain: bool = False  # though it would run with tuned kernels
    compile_seconds: float = 0.0


def _refused(error: Exception, target: _core.Target, other_bytes: int) -> Opinion:
    """The compiler's message has the size. Its fast memory can run out too, and then has none."""
    needed = isinstance(error, torch.OutOfMemoryError) and _NEEDED.search(str(error))
    if not needed or "vmem" in str(error).lower():
        return Opinion(None, str(error), None, None)
    size = round(float(needed[1]) * 2 ** (30 if needed[2] == "G" else 40))
    return Opinion(False, None, max(size, target.memory_bytes + 1) + other_bytes, None)


def opinion_of(
    launches: Sequence[Launch], target: _core.Target, announce: Callable[[str], None]
) -> Opinion:
    opinion, peak, start = Opinion(), 0, time.perf_counter()
    distinct = dict.fromkeys(launch.program for launch in launches)
    for done, program in enumerate(distinct, 1):
        announce(f"compiling program {done} of {len(distinct)} for {target.name}")
        others = [launch.other_bytes for launch in launches if launch.program == program]
        try:
            figures, plain = programs.compile_with_stand_in(
                functools.partial(_core.program_text, program, target.name),
                functools.partial(programs.compile_text_for, target=target.name),
            )
        except (RuntimeError, ValueError) as error:
            return _refused(error, target, max(others))
        peak = max(peak, (figures.peak_bytes or 0) + max(others))
        opinion.step_is_timed_plain |= plain is not None
        seconds, earlier = (plain or figures).least_seconds, opinion.step_seconds
        is_known = seconds is not None and earlier is not None
        opinion.step_seconds = (earlier or 0) + len(others) * (seconds or 0) if is_known else None
    opinion.peak_bytes, opinion.fits = peak, peak <= target.memory_bytes
    opinion.compile_seconds = time.perf_counter() - start
    return opinion


def _differ(first: float | None, second: float | None) -> bool:
    return bool(first and second and max(first / second, second / first) > _NOTABLE_RATIO)


def disagreements(model: Report, opinion: Opinion, link_seconds: float) -> Iterator[str]:
    if opinion.fits is not None and (
        opinion.fits != model["fits"] or _differ(opinion.peak_bytes, model["peak_bytes"])
    ):
        yield (
            f"The compiler needs {words.size(opinion.peak_bytes)}, and the cost model expects "
            f"{words.size(model['peak_bytes'])}. The compiler decides whether it fits."
        )
    computing = (model["step_seconds"] or 0) - link_seconds
    if _differ(opinion.step_seconds, computing):
        yield (
            f"Leaving out the links, the compiler expects {words.duration(opinion.step_seconds)} "
            f"a step, and the cost model {words.duration(computing)}."
            + f" {programs.TIMED_PLAIN}"
            * opinion.step_is_timed_plain
        )
