"""How near a result must be to the CPU's."""

import dataclasses
import re

import torch
from torch.testing._comparison import default_tolerances

# Two right implementations round differently, and where terms cancel the difference is as large as
# the CPU's own error. So a result that misses the CPU's is judged again, against the same case in
# float64, and may then be off by this many times the largest error in the CPU's result.
CPU_ERROR_FACTOR = 4

# Nothing of ours loosens float32 beyond this, relative or absolute.
FLOAT32_LIMIT = 1e-3


@dataclasses.dataclass(frozen=True)
class Looser:
    entries: str  # a regular expression for whole names
    dtypes: tuple
    rtol: float
    atol: float
    reason: str


SINGLE = (torch.float32, torch.complex64)

LOOSER = ()


def tolerance(subject, sample_dtype, result_dtype):
    """The relative and absolute tolerance: PyTorch's default, unless something allows more."""
    bounds = [default_tolerances(result_dtype)]
    if result_dtype.is_floating_point or result_dtype.is_complex:
        for dtype in {sample_dtype, result_dtype}:
            bounds += _own_overrides(subject.decorators, dtype)
        bounds += [
            (row.rtol, row.atol)
            for row in LOOSER
            if result_dtype in row.dtypes and re.fullmatch(row.entries, subject.name)
        ]
    return tuple(map(max, zip(*bounds, strict=True)))


def _own_overrides(decorators, dtype):
    for decorator in decorators:
        if hasattr(decorator, "decorators"):
            applies = decorator.dtypes is None or dtype in decorator.dtypes
            if applies and decorator.device_type in (None, "cpu", "cuda"):
                yield from _own_overrides(decorator.decorators, dtype)
        elif dtype in getattr(decorator, "d", ()):
            bound = decorator.d[dtype]
            yield (bound.rtol, bound.atol) if hasattr(bound, "rtol") else (0, bound)
