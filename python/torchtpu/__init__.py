"""`torch_tpu` under the distribution's name, submodules included, and the `torchtpu` command."""

import importlib
import importlib.abc
import importlib.util
import os
import pkgutil
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_OWN_MODULES = {f"torchtpu.{module.name}" for module in pkgutil.iter_modules(__path__)}


class _AliasImporter(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Makes torchtpu.x the very module torch_tpu.x, not a second copy of it."""

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if not name.startswith("torchtpu.") or ".".join(name.split(".")[:2]) in _OWN_MODULES:
            return None
        real_name = name.replace("torchtpu", "torch_tpu", 1)
        if real_name not in sys.modules and importlib.util.find_spec(real_name) is None:
            return None
        return ModuleSpec(name, self, loader_state=real_name)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        sys.modules[module.__name__] = importlib.import_module(module.__spec__.loader_state)


def __getattr__(name: str) -> Any:
    if f"torchtpu.{name}" in _OWN_MODULES:
        raise AttributeError(name)
    return getattr(importlib.import_module("torch_tpu"), name)


def _is_starting_the_command() -> bool:
    program = sys.argv[0] if sys.argv else ""
    if program == "-m":
        program = sys.orig_argv[-len(sys.argv)].removeprefix("-m")
    return os.path.basename(program) == "torchtpu"


sys.meta_path.insert(0, _AliasImporter())

# The command has to start on a broken installation, since it is what explains the fault.
if not _is_starting_the_command() and not hasattr(
    importlib.import_module("torch_tpu"), "_is_autoloading"
):
    raise ImportError(
        "Another package, such as Google's torch-tpu, has replaced torchtpu's files in the folder "
        "torch_tpu. `torchtpu info` says how to fix it."
    )
