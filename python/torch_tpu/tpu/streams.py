"""Streams and events. All streams feed one queue, which runs in order."""

import contextlib
from typing import Self

import torch
from torch.types import Device

from torch_tpu.tpu.devices import check_device


class Stream(torch.Stream):
    def __new__(cls, device: Device = None, priority: int = 0, **identity: int) -> Self:
        """A new stream; or, given stream_id, device_index and device_type, an existing one."""
        if identity:
            return super().__new__(cls, **identity)
        return super().__new__(cls, torch.device("tpu", check_device(device)), priority=priority)


class _EventType(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, torch.Event) and instance.device.type == "tpu"


class Event(metaclass=_EventType):
    """Makes a plain torch.Event, since PyTorch's methods refuse instances of a subclass."""

    def __new__(  # type: ignore[misc]
        cls, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False
    ) -> torch.Event:
        if interprocess:
            raise NotImplementedError('Events of the "tpu" device cannot cross processes.')
        return torch.Event("tpu", enable_timing=enable_timing, blocking=blocking)


def _sibling(stream: torch.Stream, stream_id: int) -> Stream:
    return Stream(
        stream_id=stream_id, device_index=stream.device_index, device_type=stream.device_type
    )


def current_stream(device: Device = None) -> Stream:
    current = torch.accelerator.current_stream(check_device(device))
    return _sibling(current, current.stream_id)


def default_stream(device: Device = None) -> Stream:
    return _sibling(current_stream(device), 0)


def set_stream(stream: torch.Stream | None) -> None:
    if stream is not None:
        torch.accelerator.set_stream(stream)


def stream(stream: torch.Stream | None) -> contextlib.AbstractContextManager[object]:
    """Selects a stream inside a `with`. None changes nothing."""
    return contextlib.nullcontext() if stream is None else stream


def is_current_stream_capturing() -> bool:
    """Always false: this asks about CUDA-style graph capture, which the device has no need of."""
    return False


StreamContext = stream
