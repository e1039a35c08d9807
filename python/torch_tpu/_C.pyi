"""The bridge between PyTorch and the core. Importing it registers the device's kernels."""

from collections.abc import Callable, Sequence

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
    Autograd and autocast do not see inside it.
    """

    def __init__(self, name: str, function: Callable[..., object]) -> None: ...
    def __call__(
        self, arguments: Sequence[torch.Tensor | int | float | None], /
    ) -> list[torch.Tensor | int | None]:
        """Returns the results of `function(*arguments)`, flattened."""
