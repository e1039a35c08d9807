"""Each public name in torch.cuda and below works on the device, or raises and says what to use."""

import contextlib
import dataclasses
import functools
import importlib
import inspect
import re
import sys
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch

from torch_tpu import tpu
from torchtpu._cuda import places, tensor_types

_MODULES = (
    "random memory streams nvtx profiler graphs green_contexts jiterator nccl tunable gds sparse"
)
# Libraries take their own way to the device once these tell them that there is no CUDA.
_QUESTIONS = ("is_available", "is_initialized", "device_count", "is_bf16_supported")
_OLDER_NAMES = {
    "memory_cached": "memory_reserved",
    "max_memory_cached": "max_memory_reserved",
    "reset_max_memory_cached": "reset_peak_memory_stats",
    "device_memory_used": "memory_reserved",
}
# Scripts ask for this to learn whether bfloat16 is fast, which it is from CUDA's 8.0 on.
_CAPABILITY = 8, 0
# By a pattern in the full name. The first that matches counts.
_ADVICE = {
    "[Gg]raph": "Leave it out, since a step is already one launch, or use torch.compile",
    "Storage": 'Use torch.UntypedStorage(size, device="tpu")',
    "sparse": 'Use torch.sparse_coo_tensor(..., device="tpu")',
    "nccl|peer": "Use torch.distributed, with a process for each device",
    "jiterator": "Use plain PyTorch, which XLA fuses, or a Pallas kernel",
    "gds": "Use torch.save and torch.load",
    "profiler|utilization|temperature|power|clock|processes": "Use torch.profiler",
    "sync_debug": "Set TORCH_TPU_LOG=cuts to see where the host waits",
    "[Ss]tream": "Use torch.tpu.Stream",
    "[Mm]em|[Aa]lloc": "XLA manages the memory. Use torch.tpu.memory_stats to see it",
    "": "Leave it out, or use torch.tpu.get_device_properties to learn about the device",
}


def _on_tpu(place: Any) -> Any:
    """For the functions of torch.tpu, wherever the tensors go."""
    is_device = isinstance(place, torch.device | str) and str(place).startswith(("cuda", "cpu"))
    return "tpu" if is_device else place


def _get_device_properties(device: Any = None) -> types.SimpleNamespace:
    major, minor = _CAPABILITY
    own = dataclasses.asdict(tpu.get_device_properties(device))
    return types.SimpleNamespace(**own, major=major, minor=minor)


def _get_device_capability(device: Any = None) -> tuple[int, int]:
    tpu.devices.check_device(device)
    return _CAPABILITY


class _Ranges(threading.local):
    """NVTX's ranges, as torch.profiler's. Under torch.compile they are left out."""

    def __init__(self) -> None:
        self.open: list[Any] = []


_ranges = _Ranges()


def _range_start(msg: str) -> Any:
    if torch.compiler.is_compiling():
        return None
    return torch.profiler.record_function(msg).__enter__()


def _range_end(range_id: Any) -> None:
    if range_id is not None:
        range_id.__exit__(None, None, None)


def _range_push(msg: str) -> int:
    if torch.compiler.is_compiling():
        return 0
    _ranges.open.append(_range_start(msg))
    return len(_ranges.open) - 1


def _range_pop() -> int:
    if torch.compiler.is_compiling() or not _ranges.open:
        return -1
    _range_end(_ranges.open.pop())
    return len(_ranges.open)


@contextlib.contextmanager
def _range(msg: str, *args: Any, **kwargs: Any) -> Iterator[None]:
    with torch.profiler.record_function(msg.format(*args, **kwargs)):
        yield


_OWN: dict[str, Any] = {
    "get_device_properties": _get_device_properties,
    "get_device_capability": _get_device_capability,
    "ipc_collect": lambda: None,  # no memory is shared between processes, so none is left to free
    "range_start": _range_start,
    "range_end": _range_end,
    "range_push": _range_push,
    "range_pop": _range_pop,
    "range": _range,
    "mark": lambda msg: _range_end(_range_start(msg)),
}


def _refuse(name: str, *_args: Any, **_kwargs: Any) -> NoReturn:
    advice = next(text for pattern, text in _ADVICE.items() if re.search(pattern, name))
    raise NotImplementedError(f'{name} needs CUDA, and this script runs on "tpu". {advice}.')


def _counterpart(module: types.ModuleType, name: str) -> Any:
    """None if the device has none."""
    if module.__name__.rpartition(".")[2] not in ("cuda", "random", "memory", "streams", "nvtx"):
        return tpu.is_current_stream_capturing if name == "is_current_stream_capturing" else None
    name = _OLDER_NAMES.get(name, name)
    return _OWN.get(name) or (getattr(tpu, name) if name in tpu.__all__ else None)


def _function_for(module: types.ModuleType, name: str, original: Callable[..., Any]) -> Any:
    counterpart = _counterpart(module, name)
    if counterpart is None:
        return places.for_users(original, functools.partial(_refuse, f"{module.__name__}.{name}"))
    counterpart = places.translated(counterpart, _on_tpu)
    if name in _QUESTIONS:
        answer = places.for_users(original, counterpart)
        answer._dynamo_marked_constant = True  # assume_constant_result would import Dynamo
        return answer
    return functools.wraps(original)(counterpart)


class _StandInType(type):
    """A class whose call gives an object of another."""

    make: Callable[..., Any]
    kind: Any

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        return cls.make(*args, **kwargs)

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(cls.kind, type) and isinstance(instance, cls.kind)


def _class_for(module: types.ModuleType, name: str) -> type:
    if module is torch.cuda and name in tensor_types.TYPES:
        return tensor_types.TYPES[name]
    if kind := _counterpart(module, name):
        make = places.translated(kind, _on_tpu)
    else:
        make = functools.partial(_refuse, f"{module.__name__}.{name}")
    return _StandInType(name, (), {"make": staticmethod(make), "kind": kind})


# By module and name. PyTorch inherits from the real classes and compares with them, so they stay.
_shown_to_users: dict[tuple[int, str], Any] = {}


class _CudaModule(types.ModuleType):
    def __getattribute__(self, name: str) -> Any:
        if (id(self), name) in _shown_to_users and places.is_users(sys._getframe(1)):
            return _shown_to_users[id(self), name]
        return super().__getattribute__(name)


def _modules() -> Iterator[types.ModuleType]:
    for name in _MODULES.split():
        with contextlib.suppress(ModuleNotFoundError):  # not in this release
            yield importlib.import_module(f"torch.cuda.{name}")
    yield torch.cuda


def redirect() -> None:
    functions: dict[Any, Any] = {}  # one stand-in for a function that several modules export
    for module in _modules():
        for name, original in list(vars(module).items()):
            is_exported = name in getattr(module, "__all__", ()) or (
                not name.startswith("_")
                and str(getattr(original, "__module__", "")).startswith("torch.cuda")
            )
            if not is_exported or not callable(original):
                continue
            if not inspect.isclass(original):
                stand_in = functions.setdefault(original, _function_for(module, name, original))
                setattr(module, name, stand_in)
            elif not issubclass(original, BaseException):
                _shown_to_users[id(module), name] = _class_for(module, name)
        module.__class__ = _CudaModule
    _shown_to_users[id(torch.cuda), "default_generators"] = tpu.default_generators
    # Dynamo turns torch.cuda.synchronize into this.
    places.translate_arguments(torch.accelerator, "synchronize", _on_tpu)
    for amp in (torch.cuda.amp, torch.cuda.amp.common):
        lacks_amp = places.for_users(amp.amp_definitely_not_available, lambda: False)
        vars(amp).update(amp_definitely_not_available=lacks_amp)
