"""Accounts for the ops that run on PyTorch's CPU because the device cannot run them."""

import warnings
from collections import Counter
from collections.abc import Callable

from torch_tpu._reports import _location
from torch_tpu._startup import _runtime, _settings


class FallbackWarning(UserWarning):
    """An op ran on the CPU, which costs a wait for the device and two transfers."""


counts: Counter[str] = Counter()

# Set by the program; None leaves the choice to TORCH_TPU_FALLBACK.
allowed: bool | None = None

watchers: list[Callable[[str], None]] = []  # each is told the name of every such op

_warned: set[str] = set()


def is_allowed() -> bool:
    return _settings.allows_fallback() if allowed is None else allowed


@_location.hidden_from_dynamo
def on_fallback(name: str, reason: str) -> None:
    """Called before an op such as "aten::foo.out" runs on the CPU. Raises if it may not."""
    fault = f'{name} cannot run on the "tpu" device' + (f" ({reason})" if reason else "")
    if not is_allowed():
        raise NotImplementedError(
            f"{fault}, and the CPU fallback is off. TORCH_TPU_FALLBACK=warn allows it."
        )
    counts[name] += 1
    for watcher in watchers:
        watcher(name)
    if "fallbacks" in _settings.log_topics():
        _runtime.log(f"fallback: {fault}")
    if name not in _warned:
        _warned.add(name)
        message = f"{fault}, so it runs on the CPU, which is slow [{_location.user_location()}]"
        warnings.warn(message, FallbackWarning, stacklevel=2)
