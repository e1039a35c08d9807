"""How much more, or less, would fit. These figures are computed from the tensors' sizes."""

import math

from torch_tpu import _core
from torchtpu._trial.inside.watching import Watch

# The largest weight is gathered, cast and given a whole gradient, and a head is often as large.
_COPIES_OF_LARGEST = 5
_USABLE_SHARE = 0.9


def largest_batch(watch: Watch, peak_bytes: int, target: _core.Target) -> int | None:
    step = watch.steady
    if not step.batch_size or step.activation_bytes <= 0:
        return None
    more = (target.memory_bytes - peak_bytes) * step.batch_size / step.activation_bytes
    return max(0, step.batch_size + math.floor(more))


def smallest_slice(watch: Watch, target: _core.Target, world_size: int) -> str | None:
    """With FSDP2, and the same batch on each device. Of the same chip if it can be, and of v4
    last."""
    step = watch.steady
    weights = [weight for model in watch.models for weight in model.parameters()]
    is_sharded = any(hasattr(x, "to_local") or hasattr(x, "_is_flat_param") for x in weights)
    whole_state = (step.eager_peak_bytes - step.activation_bytes) * (
        world_size if is_sharded else 1
    )
    largest = max((x.numel() * x.element_size() for x in weights), default=0)
    fixed = step.activation_bytes + _COPIES_OF_LARGEST * largest
    roomier = (
        x
        for x in _core.targets()
        if (x.memory_bytes, x.devices) > (target.memory_bytes, target.devices)
    )
    for each in sorted(
        roomier, key=lambda x: (x.chip != target.chip, x.chip == "v4", x.memory_bytes)
    ):
        if whole_state / each.devices + fixed <= _USABLE_SHARE * each.memory_bytes:
            return each.name
    return None
