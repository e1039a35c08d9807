"""An independent PyTorch back end for TPUs. Importing it registers the "tpu" device."""

import importlib
import sys
from types import ModuleType

__version__ = "0.1.0"

# PyTorch's autoload imports this package from inside `import torch`. Any other import is the
# user's own, and opts in whatever hardware the machine has.
_is_autoloading = "torch" in sys.modules and getattr(
    sys.modules["torch"].__spec__, "_initializing", False
)


def _autoload() -> None:
    """The entry point that `import torch` calls."""
    if _is_autoloading:
        _loader.autoload()


def __getattr__(name: str) -> ModuleType:
    if name in ("export", "pallas"):  # one imports Dynamo, and the other takes charge of JAX
        return importlib.import_module(f"torch_tpu.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


from torch_tpu import _loader  # noqa: E402 (this imports torch, which looks for _autoload)

if not _is_autoloading:
    _loader.load()
