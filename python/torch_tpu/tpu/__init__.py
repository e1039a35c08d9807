"""This package is `torch.tpu`: what torch.cuda has, and the controls of this back end."""

import importlib
import sys
import types
import warnings

from torch_tpu import _core
from torch_tpu._ops import _fallback
from torch_tpu._startup import _runtime
from torch_tpu.tpu import amp, devices, distributed, memory, ops, pallas, profiler, random, streams
from torch_tpu.tpu.amp import get_amp_supported_dtype
from torch_tpu.tpu.bounds import mark_dynamic
from torch_tpu.tpu.counters import (
    _clear_cache,
    _get_cache_hits,
    _get_cache_misses,
    _get_cache_requests,
    _get_cache_stats,
    reset_stats,
    stats,
)
from torch_tpu.tpu.devices import (
    DeviceProperties,
    _get_device_index,
    current_device,
    device,
    device_count,
    device_of,
    get_device_capability,
    get_device_name,
    get_device_properties,
    init,
    is_available,
    is_bf16_supported,
    is_initialized,
    is_tf32_supported,
    platform,
    set_device,
    synchronize,
)
from torch_tpu.tpu.distributed import topology_aware_mesh
from torch_tpu.tpu.memory import (
    empty_cache,
    max_memory_allocated,
    max_memory_reserved,
    mem_get_info,
    memory_allocated,
    memory_reserved,
    memory_stats,
    memory_stats_as_nested_dict,
    memory_summary,
    reset_accumulated_memory_stats,
    reset_max_memory_allocated,
    reset_peak_memory_stats,
)
from torch_tpu.tpu.modes import (
    EagerMode,
    Precision,
    check_nans,
    get_eager_mode,
    precision,
    set_eager_mode,
)
from torch_tpu.tpu.programs import Estimate, Program, capture, full_compiles
from torch_tpu.tpu.random import (
    default_generators,
    get_rng_state,
    get_rng_state_all,
    initial_seed,
    manual_seed,
    manual_seed_all,
    seed,
    seed_all,
    set_rng_state,
    set_rng_state_all,
)
from torch_tpu.tpu.streams import (
    Event,
    Stream,
    StreamContext,
    current_stream,
    default_stream,
    is_current_stream_capturing,
    set_stream,
    stream,
)

__all__ = [
    "DeviceProperties",
    "EagerMode",
    "Estimate",
    "Event",
    "FallbackWarning",
    "Precision",
    "Program",
    "Stream",
    "StreamContext",
    "_clear_cache",
    "_get_cache_hits",
    "_get_cache_misses",
    "_get_cache_requests",
    "_get_cache_stats",
    "_get_device_index",
    "amp",
    "capture",
    "check_nans",
    "current_device",
    "current_stream",
    "default_generators",
    "default_stream",
    "device",
    "device_count",
    "device_of",
    "distributed",
    "empty_cache",
    "full_compiles",
    "get_amp_supported_dtype",
    "get_device_capability",
    "get_device_name",
    "get_device_properties",
    "get_eager_mode",
    "get_rng_state",
    "get_rng_state_all",
    "init",
    "initial_seed",
    "is_available",
    "is_bf16_supported",
    "is_current_stream_capturing",
    "is_initialized",
    "is_tf32_supported",
    "manual_seed",
    "manual_seed_all",
    "mark_dynamic",
    "max_memory_allocated",
    "max_memory_reserved",
    "mem_get_info",
    "memory",
    "memory_allocated",
    "memory_reserved",
    "memory_stats",
    "memory_stats_as_nested_dict",
    "memory_summary",
    "ops",
    "pallas",
    "platform",
    "precision",
    "profiler",
    "random",
    "reset_accumulated_memory_stats",
    "reset_max_memory_allocated",
    "reset_peak_memory_stats",
    "reset_stats",
    "seed",
    "seed_all",
    "set_device",
    "set_eager_mode",
    "set_rng_state",
    "set_rng_state_all",
    "set_stream",
    "stats",
    "stream",
    "streams",
    "synchronize",
    "topology_aware_mesh",
]

FallbackWarning = _fallback.FallbackWarning

# The private names that PyTorch and Google's clients look up.
_lazy_init = devices.lazy_init
_is_in_bad_fork = _core.is_forked
_utils = devices
_hbm_usage_summary = memory_summary


class _DeviceModule(types.ModuleType):
    """Gives this module the attributes that are not plain values."""

    def __reduce__(self) -> tuple[object, tuple[str]]:
        """cloudpickle, as in Ray, takes along the modules that a function names."""
        return importlib.import_module, (self.__name__,)

    @property
    def eager_mode(self) -> EagerMode:
        return get_eager_mode()

    @eager_mode.setter
    def eager_mode(self, mode: EagerMode | str) -> None:
        set_eager_mode(mode)

    @property
    def allow_excess_precision(self) -> bool:
        """Google's switch for skipping roundings, which this back end never does."""
        return False

    @allow_excess_precision.setter
    def allow_excess_precision(self, allowed: bool) -> None:
        if allowed:
            warnings.warn("Excess precision stays off: ops round as PyTorch's do.", stacklevel=2)

    @property
    def _initialized(self) -> bool:
        """Activation checkpointing saves the generator's state only when this is true."""
        return _runtime.is_open()


sys.modules[__name__].__class__ = _DeviceModule
