"""What differs between the supported releases of PyTorch and of JAX. No other module asks.

bridge/versions.h does the same for C++. Importing this module does not import JAX.
"""

import re
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

OLDEST_TORCH, NEWEST_TORCH = (2, 11), (2, 16)


def _series(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


TORCH = _series(torch.__version__)


def check_torch() -> None:
    if not OLDEST_TORCH <= _series(torch.__version__) <= NEWEST_TORCH:
        oldest, newest = (".".join(map(str, each)) for each in (OLDEST_TORCH, NEWEST_TORCH))
        raise ImportError(
            f"torchtpu supports PyTorch {oldest} to {newest}, not {torch.__version__}. "
            f"Run: pip install 'torch=={newest}.*'"
        )


# ---- PyTorch ----

HAS_CHUNKED_LOSSES = TORCH >= (2, 13)
HAS_LANCZOS = TORCH >= (2, 12)
TRACES_NEGATED_FLOATS = TORCH >= (2, 13)  # or else Dynamo compiles SGD for each learning rate
FLEX_ATTENTION_KNOWS_THE_DEVICE = TORCH >= (2, 16)  # it accepts our tensors, and autocasts them


def name_the_device_for_the_profiler() -> None:
    """From 2.13 on, renaming the back end does this."""
    if TORCH < (2, 13):
        kinds: tuple[Any, ...] = torch.profiler.ProfilerActivity, torch._C._autograd.DeviceType
        for kind in kinds:
            kind.TPU = kind.PrivateUse1


def all_gather_single(whole: torch.Tensor, part: torch.Tensor, group: dist.ProcessGroup) -> None:
    gather = dist.all_gather_single if TORCH >= (2, 13) else dist.all_gather_into_tensor
    gather(whole, part, group)


# ---- JAX ----


def _jax() -> tuple[int, ...]:
    import jax

    return _series(jax.__version__)


def discharge_rules() -> Any:
    """The table of how Pallas's interpreter turns a write to a reference into a new value."""
    from jax._src.state import discharge

    return discharge._discharge_rules if _jax() >= (0, 11) else discharge._partial_discharge_rules


def discharge_arguments(values: Sequence[Any]) -> tuple[Sequence[bool], Sequence[Any]]:
    """From what such a rule is called with: whether to discharge each operand, and the operands."""
    if _jax() >= (0, 11):
        return values[0].should_discharge, values[1:]
    return values[0], values[3:]
