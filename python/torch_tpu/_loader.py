"""Registers the device with PyTorch. Nothing here opens it."""

import importlib
import sys
import warnings
from pathlib import Path

import torch
from torch.utils import backend_registration

from torch_tpu import _adapters, _core
from torch_tpu._ops import _nested, _recurrent
from torch_tpu._startup import _bridge, _settings, _standby, _versions

_UNCLAIMED = "privateuseone"
_SUBMODULES = ("amp", "distributed", "memory", "ops", "pallas", "profiler", "random", "streams")


def load(allow_xla_backend: bool | None = None) -> None:
    """Registers the device, or raises ImportError. Safe to repeat.

    The argument is Google's switch for running without a TPU, which is always allowed here.
    """
    if "torch.tpu" in sys.modules:
        return
    owner = torch._C._get_privateuse1_backend_name()
    if owner not in (_UNCLAIMED, "tpu"):
        raise ImportError(
            f'PyTorch has room for one external device, and "{owner}" has taken it. To use "tpu", '
            "set TORCH_DEVICE_BACKEND_AUTOLOAD=0 and import torch_tpu."
        )
    if any(Path(__file__).parent.parent.glob("torch_tpu-*.dist-info")):
        warnings.warn(
            "Google's torch-tpu is installed in the same folder as torchtpu, and their files are "
            "mixed. `torchtpu info` says how to fix it.",
            stacklevel=2,
        )

    # The rename cannot be undone, so whatever may fail comes before it.
    _core.library()
    bridge_path = _bridge.prepare()
    backend_registration.rename_privateuse1_backend("tpu")
    _bridge.initialize(bridge_path)

    from torch_tpu import _patches, tpu  # they need the bridge

    torch._register_device_module("tpu", tpu)
    for name in _SUBMODULES:
        sys.modules[f"torch.tpu.{name}"] = getattr(tpu, name)
    _standby.stop_waiting()
    backend_registration.generate_methods_for_privateuse1_backend(for_storage=True)
    torch.get_device_module.cache_clear()
    _nested.register()
    _recurrent.register()
    tpu.distributed._backend.register()
    _versions.name_the_device_for_the_profiler()
    _patches.apply()
    _adapters.register()
    if destination := _settings.read(_settings.REDIRECTION):
        importlib.import_module("torchtpu._cuda").redirect(destination)
