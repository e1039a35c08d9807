"""An independent PyTorch back end for TPUs. Importing it registers the "tpu" device."""

import importlib
import sys
from types import ModuleType

__version__ = "0.2.0"

# PyTorch's autoload imports this package from inside `import torch`. Any other import asks for the
# device, whatever hardware the machine has.
_is_autoloading = "torch" in sys.modules and getattr(
    sys.modules["torch"].__spec__, "_initializing", False
)


def _autoload() -> None:
    """The entry point that `import torch` calls."""
    if _is_autoloading:
        importlib.import_module("torch_tpu._startup._standby").autoload()


def __getattr__(name: str) -> ModuleType:
    if name in ("export", "pallas"):  # one imports Dynamo, and the other takes charge of JAX
        return importlib.import_module(f"torch_tpu.{name}")
    if module := sys.modules.get(f"torch_tpu.{name}"):  # autoload imported it: see _standby.py
        return module
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


if not _is_autoloading:
    from torch_tpu import _loader  # this imports torch, which looks for _autoload

    _loader.load()
