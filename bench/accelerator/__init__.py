"""`make accelerator`: see docs/accelerator.md.

The command imports neither PyTorch nor JAX. Whatever touches a device is a child process.
"""

from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent.parent


class StageError(Exception):
    """A stage cannot go on. The message goes into the report."""
