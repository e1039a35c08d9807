"""How JAX is set up to write kernels for us. Importing this module does not import it."""

import functools
import importlib
import os
import sys
from typing import Any

from torch_tpu._startup import _platform
from torch_tpu._startup._imports import after_import
from torchtpu_kernels import CHIPS, Chip


def chip_for(target: str) -> Chip:
    """That of a target such as "v5e-8". For a platform, it is the machine's own, or else a v6e."""
    family = target.strip().lower().partition("-")[0]
    return CHIPS.get(family) or CHIPS.get(_platform.find_chips().name or "", CHIPS["v6e"])


@functools.cache
def keep_on_cpu() -> None:
    """A chip serves one client, and JAX would claim it even to make a constant."""
    after_import("jax", _choose_cpu)


def _choose_cpu(jax: Any) -> None:
    jax.config.update("jax_platforms", "cpu")


def require(kernel: str) -> None:
    """Imports JAX for the named kernel."""
    keep_on_cpu()
    if sys.modules.get("jax") is not None:
        return
    before = dict(os.environ)
    # With a path given, JAX does not import libtpu's package, which prints.
    if libtpu := _platform.find_libtpu():
        os.environ.setdefault("TPU_LIBRARY_PATH", str(libtpu))
    try:
        importlib.import_module("jax")
    except ImportError as error:
        raise ImportError(
            f"The kernel '{kernel}' needs JAX, which cannot be imported: {error}. "
            "Run: pip install 'torchtpu[pallas]'"
        ) from error
    finally:
        # On a TPU machine, JAX sets these for a libtpu that it expects to load itself.
        for name in ("TPU_LIBRARY_PATH", "LIBTPU_INIT_ARGS", "ENABLE_RUNTIME_UPTIME_TELEMETRY"):
            os.environ.pop(name, None)
            if name in before:
                os.environ[name] = before[name]
