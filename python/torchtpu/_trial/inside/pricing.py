"""What the cost model makes of one step."""

import collections
import dataclasses
from collections.abc import Sequence

from torch_tpu import _core
from torch_tpu._reports import _accuracy
from torchtpu._trial.inside.watching import Launch, Step

# A launch and the wait for it, from the difference of published host and device times.
ROUND_TRIP_SECONDS = 120e-6


@dataclasses.dataclass
class Price:
    launches: list[tuple[_core.Costs, int]]  # each with the bytes that the device holds besides

    def total(self, figure: str) -> float:
        return sum(costs.figures[figure] for costs, _ in self.launches)

    @property
    def seconds(self) -> float:
        return self.total("least_seconds")

    @property
    def is_lower_bound(self) -> bool:
        return any(costs.figures["estimated_seconds"] is None for costs, _ in self.launches)

    @property
    def peak_bytes(self) -> int:
        return max((x.figures["peak_bytes"] + other for x, other in self.launches), default=0)

    @property
    def kernels(self) -> list[_core.KernelCost]:
        return [kernel for costs, _ in self.launches for kernel in costs.kernels]

    @property
    def seconds_by_kind(self) -> dict[str, float]:
        return {
            kind: sum(costs.seconds_by_kind[kind] for costs, _ in self.launches)
            for kind in _core.WORK_KINDS
        }

    @property
    def seconds_range(self) -> tuple[float, float]:
        kind = _accuracy.kind_of_work(self.seconds_by_kind, self.kernels)
        return _accuracy.likely_range(self.seconds, kind)

    @property
    def by_op(self) -> dict[int, float]:
        """Without collectives, which mostly run beside other ops."""
        seconds: dict[int, float] = collections.defaultdict(float)
        for kernel in self.kernels:
            if kernel.kind != "links":
                seconds[op_number(kernel.location)] += kernel.seconds
        return seconds


def op_number(location: str) -> int:
    return int(location or 0)


def price_of(launches: Sequence[Launch], target: _core.Target, in_bfloat16: bool = False) -> Price:
    programs = {launch.program for launch in launches}
    costs = {each: _core.program_costs(each, target.name, in_bfloat16) for each in programs}
    return Price([(costs[launch.program], launch.other_bytes) for launch in launches])


class Fit:
    """A step as a device would run it: it recomputes, and then offloads, until it fits."""

    def __init__(self, step: Step, target: _core.Target) -> None:
        most_held: dict[int, int] = {}
        for program, other_bytes in step.launches:
            most_held[program] = max(other_bytes, most_held.get(program, 0))
        self._programs = {x: _core.FittedProgram(x, target.name, most_held[x]) for x in most_held}
        self.launches = [
            x._replace(program=self._programs[x.program].handle) for x in step.launches
        ]
        savings = [each.savings for each in self._programs.values() if each.savings.recomputed]
        self.recomputed_share = max((x.recomputed / x.segments for x in savings), default=0.0)
        self.offloads = any(each.offloaded for each in savings)


def waiting_for_host(step: Step, target: _core.Target, on_host: float, on_device: float) -> float:
    """The host records a step while the device runs the last, unless it waits to read a value."""
    reads = len(step.of_kind("read"))
    if reads:
        uploading = step.uploaded_bytes / target.host_bytes_per_second
        return on_host + uploading + reads * ROUND_TRIP_SECONDS
    return max(
        0, on_host - on_device, step.uploaded_bytes / target.host_bytes_per_second - on_device
    )
