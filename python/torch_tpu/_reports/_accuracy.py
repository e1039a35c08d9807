"""How far the cost model is from published measurements. `make bench-estimates` checks it."""

from collections.abc import Mapping, Sequence

from torch_tpu._core import KernelCost

# For each kind of row, the lowest and the highest estimate as a multiple of its measurement,
# rounded outwards.
RATIOS = {
    "kernel": (0.6, 1.4),
    "grouped": (0.85, 1.75),
    "collective": (0.75, 1.1),
    "step": (0.75, 1.1),
    "decoding": (0.9, 2.1),
    "memory": (0.65, 1.1),
}
_MOST_KERNELS_OF_ONE_OP = 12


def likely_range(estimate: float, kind: str) -> tuple[float, float]:
    lowest, highest = RATIOS[kind]
    return estimate / max(1, highest), estimate / min(1, lowest)


def kind_of_work(seconds_by_kind: Mapping[str, float], kernels: Sequence[KernelCost]) -> str:
    if 2 * seconds_by_kind["links"] > sum(seconds_by_kind.values()):
        return "collective"
    if len(kernels) <= _MOST_KERNELS_OF_ONE_OP:
        return "grouped" if any(x.is_tuned and x.kind == "products" for x in kernels) else "kernel"
    # The only published steps that mostly wait for memory are those of decoding.
    return "decoding" if 2 * seconds_by_kind["memory"] > sum(seconds_by_kind.values()) else "step"
