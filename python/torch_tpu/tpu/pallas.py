"""torch_tpu.pallas under Google's name, imported on first use."""

import importlib
from typing import Any

__all__ = ["custom_jax_kernel", "get_pallas_mesh", "jax_op"]  # noqa: F822 (see __getattr__)


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'torch.tpu.pallas' has no attribute {name!r}")
    return getattr(importlib.import_module("torch_tpu.pallas"), name)
