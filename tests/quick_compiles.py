"""For sweeps, whose programs run once on a few numbers, so that compiling is all their cost."""

import functools
import os
from unittest import mock

import torch

# Together they compile small programs about five times as fast. XLA's passes over the graph are
# unchanged; only the machine code is made more simply.
QUICK_FLAGS = (
    "--xla_backend_optimization_level=0",
    "--xla_cpu_use_fusion_emitters=false",
    "--xla_cpu_parallel_codegen_split_count=1",
)


@functools.cache
def use_quick_compiles():
    """Opens the device, which must not be open yet."""
    flags = " ".join([*QUICK_FLAGS, os.environ.get("XLA_FLAGS", "")])
    # The plugin reads them once. libtpu must never see them: it exits at a flag it does not know.
    with mock.patch.dict(os.environ, XLA_FLAGS=flags):
        torch.ones((), device="tpu").neg().item()
