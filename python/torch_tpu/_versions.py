"""What differs between the supported releases of PyTorch and of JAX. No other module asks.

bridge/versions.h does the same for C++. Importing this module does not import JAX.
"""

import re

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


def all_gather_single(whole: torch.Tensor, part: torch.Tensor, group: dist.ProcessGroup) -> None:
    gather = dist.all_gather_single if TORCH >= (2, 13) else dist.all_gather_into_tensor
    gather(whole, part, group)
