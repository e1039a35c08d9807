"""Has JAX write kernels for a TPU. Nothing here imports PyTorch, and this file does not import JAX.

The tuned kernels are written in a process of their own, which the core starts: see server.py.
"""

from typing import NamedTuple

# Stands for a kernel's symbol until that is known.
SYMBOL = "torchtpu_unnamed_kernel"


class Chip(NamedTuple):
    """As JAX knows it."""

    kind: str
    cores: int


CHIPS = {
    "v4": Chip("TPU v4", 2),
    "v5e": Chip("TPU v5 lite", 1),
    "v5litepod": Chip("TPU v5 lite", 1),
    "v5p": Chip("TPU v5p", 2),
    "v6e": Chip("TPU v6 lite", 1),
    "tpu7x": Chip("TPU7x", 1),
}
