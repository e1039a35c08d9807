"""The bridge between PyTorch and the core. Importing it registers the device's kernels."""

from collections.abc import Callable, Sequence
from datetime import timedelta

import torch

torch_version: str
"""The release of PyTorch that the bridge was built against, such as "2.13.0"."""

def default_generator() -> torch.Generator: ...
def adam_steps_so_far(
    parameters: list[torch.Tensor], gradients: list[torch.Tensor], counts: list[torch.Tensor], /
) -> float | None:
    """The one value of the counts, if all the rest are plain float32 tensors on the device."""

def adam_count_step(parameters: list[torch.Tensor], counts: list[torch.Tensor], /) -> None:
    """Adds one to each count, and to each parameter's version."""

def set_log_topics(topics: int) -> None:
    """Has the core's events of these topics passed to _hooks.on_log_event."""

class Traced:
    """A function that runs once for each signature, and from then on is a single op.

    Numbers and zero-dim CPU tensors are part of the signature. Random ops draw from the default
    generator. A function that cannot be traced, as when it reads a value, is called every time.
    Autograd and autocast do not see inside it. While it is traced it gets stand-ins for its
    tensors, but for the first `lent_count`, which it may therefore also reach in other ways.
    """

    def __init__(self, name: str, function: Callable[..., object], lent_count: int = 0) -> None: ...
    def __call__(
        self, arguments: Sequence[torch.Tensor | int | float | None], /
    ) -> list[torch.Tensor | int | None]:
        """Returns the results of `function(*arguments)`, flattened."""

device_index: int
"""LOCAL_RANK as it was when the bridge was loaded, or 0."""

device_count: int
"""The workers on this host, or 1. Each of their indices names this process's device."""

def is_device_index(index: int) -> bool: ...
def set_late_conversions(are_late: bool, /) -> bool:
    """Lets this thread's `.to("cpu", non_blocking=True)` return early. Gives the old value."""

class World:
    """The core's world, which lasts as long as this object or any process group made with it."""

def current_world() -> World | None: ...
def join_world(
    gloo: object, rank: int, size: int, carrier: int, device_ids: Sequence[int], store: object, /
) -> World: ...
def create_process_group(
    world: World, gloo: object, ranks: Sequence[int], own: int, timeout: timedelta, /
) -> object: ...
def drain_transfers() -> None: ...
