"""Where a script's devices lead, and who is to be told that CUDA is there."""

import functools
import os
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from torch_tpu._reports import _location

destination = "tpu"

_DYNAMO_VARIABLES = os.path.join(os.path.dirname(torch.__file__), "_dynamo", "variables", "")


def moved(place: Any) -> Any:
    """Anything but a name for CUDA or for the device stays as it is."""
    if isinstance(place, torch.device) and place.type in ("cuda", "tpu"):
        return torch.device(moved(str(place)))
    if isinstance(place, str) and place.partition(":")[0] in ("cuda", "tpu"):
        return "cpu" if destination == "cpu" else "".join((destination, *place.partition(":")[1:]))
    return place


def device_for(place: Any) -> Any:
    """For an argument that may also be an index, or None for the current device."""
    return moved(f"tpu:{place}" if isinstance(place, int) else place or "tpu")


def translated(function: Callable[..., Any], translate: Callable[[Any], Any] = moved) -> Any:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*map(translate, args), **{key: translate(x) for key, x in kwargs.items()})

    return call


def translate_arguments(owner: Any, name: str, translate: Callable[[Any], Any] = moved) -> None:
    setattr(owner, name, translated(getattr(owner, name), translate))


def is_users(frame: FrameType) -> bool:
    """Dynamo calls a constant function on behalf of the code that it is tracing."""
    code = frame.f_code
    if code.co_filename.startswith(_DYNAMO_VARIABLES):
        code = getattr(frame.f_locals.get("tx"), "f_code", code)
    return _location.is_own(code.co_filename)


def for_users(original: Callable[..., Any], stand_in: Callable[..., Any]) -> Any:
    """A function that is the stand-in for the user's own code, and the original for libraries."""

    @functools.wraps(original)
    @_location.hidden_from_dynamo
    def choose(*args: Any, **kwargs: Any) -> Any:
        return (stand_in if is_users(sys._getframe(1)) else original)(*args, **kwargs)

    return choose
