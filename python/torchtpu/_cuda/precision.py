"""torch.amp: what is asked of CUDA's autocast is done by the destination's, and read from both."""

import functools
from typing import Any

import torch

from torch_tpu._reports import _location
from torchtpu._cuda import places

_set_enabled, _set_dtype = torch.set_autocast_enabled, torch.set_autocast_dtype


def redirect() -> None:
    _redirect_classes()
    for name in ("custom_fwd", "custom_bwd"):
        places.translate_arguments(torch.amp.autocast_mode, name)
        setattr(torch.amp, name, getattr(torch.amp.autocast_mode, name))
    if places.destination != "cuda":
        _mirror_state()
        _redirect_setters()


def _redirect_classes() -> None:
    autocast, scaler = torch.autocast.__init__, torch.amp.GradScaler.__init__

    @functools.wraps(autocast)  # Dynamo reads the signature
    @_location.hidden_from_dynamo
    def start_autocast(
        self: Any, device_type: str, dtype: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        if device_type in ("cuda", "tpu"):
            dtype = dtype or torch.get_autocast_dtype(device_type)
        autocast(self, places.moved(device_type), dtype, *args, **kwargs)

    @functools.wraps(scaler)
    def start_scaler(self: Any, device: str = "cuda", *args: Any, **kwargs: Any) -> None:
        scaler(self, places.moved(device), *args, **kwargs)

    torch.autocast.__init__ = start_autocast  # type: ignore[method-assign]
    torch.amp.GradScaler.__init__ = start_scaler  # type: ignore[method-assign]


def _mirror_state() -> None:
    """Keeps CUDA's flags in step, so that every way to read them works, compiled or not."""
    autocast: Any = torch.autocast
    enter, leave = autocast.__enter__, autocast.__exit__

    @functools.wraps(enter)
    @_location.hidden_from_dynamo
    def enter_both(self: Any) -> Any:
        entered = enter(self)
        if self.device == places.destination:
            self.outer_cuda = torch.is_autocast_enabled("cuda"), torch.get_autocast_dtype("cuda")
            _set_enabled("cuda", torch.is_autocast_enabled(self.device))
            _set_dtype("cuda", self.fast_dtype)
        return entered

    @functools.wraps(leave)
    @_location.hidden_from_dynamo
    def leave_both(self: Any, *error: Any) -> Any:
        if self.device == places.destination:
            _set_enabled("cuda", self.outer_cuda[0])
            _set_dtype("cuda", self.outer_cuda[1])
        return leave(self, *error)

    autocast.__enter__, autocast.__exit__ = enter_both, leave_both


def _redirect_setters() -> None:
    def set_enabled(*arguments: Any) -> None:
        _set_enabled(*arguments)
        if len(arguments) == 1 or arguments[0] == "cuda":
            set_dtype("cuda", torch.get_autocast_dtype("cuda"))
            _set_enabled(places.destination, arguments[-1])

    def set_dtype(device_type: str, dtype: torch.dtype) -> None:
        for each in {device_type, places.moved(device_type)}:
            _set_dtype(each, dtype)

    for name, stand_in in (
        ("set_autocast_enabled", set_enabled),
        ("set_autocast_dtype", set_dtype),
        ("set_autocast_gpu_dtype", functools.partial(set_dtype, "cuda")),
    ):
        if hasattr(torch, name):
            setattr(torch, name, places.for_users(getattr(torch, name), stand_in))
