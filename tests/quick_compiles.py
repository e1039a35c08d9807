"""For sweeps, whose programs run once on a few numbers, so that compiling is all their cost."""

import os

# Together they compile small programs about five times as fast. XLA's passes over the graph are
# unchanged; only the machine code is made more simply.
_FLAGS = (
    "--xla_backend_optimization_level=0",
    "--xla_cpu_use_fusion_emitters=false",
    "--xla_cpu_parallel_codegen_split_count=1",
)


def use_quick_compiles():
    """Call this before the device is opened."""
    os.environ["XLA_FLAGS"] = " ".join([*_FLAGS, os.environ.get("XLA_FLAGS", "")])
