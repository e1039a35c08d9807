"""Google's home for the eager mode and the CPU fallback switch."""

import sys
import types

from torch_tpu import tpu
from torch_tpu._ops import _fallback
from torch_tpu.tpu import EagerMode, set_eager_mode

__all__ = ["EagerMode", "set_eager_mode"]


class _ExecutionModeModule(types.ModuleType):
    eager_mode = tpu._DeviceModule.eager_mode

    @property
    def enable_cpu_fallback(self) -> bool:
        return _fallback.is_allowed()

    @enable_cpu_fallback.setter
    def enable_cpu_fallback(self, allowed: bool) -> None:
        _fallback.allowed = bool(allowed)


sys.modules[__name__].__class__ = _ExecutionModeModule
