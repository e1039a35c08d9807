"""Everything that the bridge calls in Python."""

from collections.abc import Callable
from typing import Any

from torch_tpu._ops._fallback import on_fallback
from torch_tpu._ops._sharding import sharding_of
from torch_tpu._reports._location import user_location
from torch_tpu._startup._runtime import on_log_event
from torch_tpu._startup._runtime import open_device as lazy_init

__all__ = [
    "decomposition",
    "lazy_init",
    "on_fallback",
    "on_log_event",
    "sharding_of",
    "user_location",
]


def decomposition(name: str, overload: str) -> Callable[..., Any] | None:
    """PyTorch's own way to compute an op from other ops, if it has one."""
    from torch_tpu._ops import _decompositions  # slow to import, and most programs never need it

    return _decompositions.find(name, overload)
