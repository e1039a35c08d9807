"""The best way to run a script on a slice: its batch, and whether to shard or recompute.

The figures are projected from the one step that was watched, so the script runs only once.
"""

import bisect
import dataclasses
import functools
import itertools
import math

from torch_tpu import _core
from torchtpu._trial.inside import parallelism, scaling
from torchtpu._trial.inside.pricing import ROUND_TRIP_SECONDS, Price
from torchtpu._trial.inside.watching import Watch

_USABLE_SHARE = 0.9  # of a device's memory, since a projection is rough
_GOOD_ENOUGH = 0.95  # of the best rate: a larger batch or a changed script must gain more than this
_MAX_GROWTH = 1 << 12
# The largest weight is gathered, cast and given a whole gradient, and a head is often as large.
_COPIES_OF_LARGEST = 5


@dataclasses.dataclass(frozen=True)
class Plan:
    batch: int  # of one copy of the model
    shards: bool
    recomputes: bool
    peak_bytes: int
    step_seconds: float
    link_seconds: float  # the part of them that is spent waiting for the links
    steps_per_second: float  # in steps of the script's batch on one copy


@dataclasses.dataclass
class Planner:
    watch: Watch
    price: Price
    written: parallelism.Parallelism

    def __post_init__(self) -> None:
        self._scalings = scaling.scalings(self.watch, self.price)
        self._batch = self.watch.steady.batch_size or 1
        weights = {id(x): x for model in self.watch.models for x in model.parameters()}.values()
        self._sizes = [parallelism.bytes_on_a_device(x, self.written) for x in weights]
        self._trained = [
            size for size, x in zip(self._sizes, weights, strict=True) if x.requires_grad
        ]

    def _peak_bytes(self, step: scaling.Scaling, batch: int, shards: int) -> int:
        share, growth = self.written.shards / shards, batch / self._batch
        begins_sharding = shards > 1 and self.written.shards == 1
        gathered = _COPIES_OF_LARGEST * max(self._sizes, default=0) * begins_sharding
        working = share if begins_sharding else 1
        return gathered + round(
            max(share * x.state + working * x.working + growth * x.examples for x in step.moments)
        )

    def _weight_collectives(self, step: scaling.Scaling, shards: bool) -> list[float]:
        """The bytes of each, as an all-gather that would take as long."""
        if self.written.copies > 1 and shards == (self.written.shards > 1):
            return step.weight_collectives
        trained = self._trained * bool(self.watch.optimizers)
        if not shards:
            return [2 * sum(trained)] * bool(trained)
        return [*self._sizes * (1 + bool(trained)), *trained] * self.watch.steady.calls

    def _link_seconds(self, target: _core.Target, collectives: list[float]) -> tuple[float, float]:
        """Of them all, and of the largest."""
        stride = self.written.ranks_of_a_copy
        gathering = functools.partial(
            _core.gathering_seconds, target.name, target.devices // stride, stride
        )
        if not collectives:
            return 0, 0
        mean = sum(collectives) / len(collectives)
        return len(collectives) * gathering(mean), gathering(2 * max(self._sizes, default=0))

    def _plans(self, target: _core.Target, step: scaling.Scaling, shards: bool) -> list[Plan]:
        copies = target.devices // self.written.ranks_of_a_copy
        parts = copies if shards else 1
        on_links, last = self._link_seconds(target, self._weight_collectives(step, shards))
        exposed = min(
            1, self.price.seconds_by_kind["links"] / (self._scalings[0].model_link_seconds or 1)
        )
        largest = self._largest_batch(step, parts, _USABLE_SHARE * target.memory_bytes)
        plans = []
        for batch in _batches_up_to(largest) if self.watch.steady.batch_size else [1][:largest]:
            growth = batch / self._batch
            computing = step.computing_seconds(growth)
            waiting = growth * exposed * step.model_link_seconds
            waiting += max(min(last, on_links), on_links - computing - waiting)
            seconds = computing + waiting + step.update_seconds * self.written.shards / parts
            rate = copies * growth / max(seconds, ROUND_TRIP_SECONDS)
            peak = self._peak_bytes(step, batch, parts)
            plans.append(Plan(batch, shards, step.recomputes, peak, seconds, waiting, rate))
        return plans

    def _largest_batch(self, step: scaling.Scaling, shards: int, limit: float) -> int:
        batches = range(1, self._batch * _MAX_GROWTH + 1)
        return bisect.bisect(batches, limit, key=lambda x: self._peak_bytes(step, x, shards))

    def largest_batch(self, target: _core.Target) -> int | None:
        """For the script as it is written."""
        step = self._scalings[0]
        if not self.watch.steady.batch_size or not any(x.examples for x in step.moments):
            return None
        return self._largest_batch(step, self.written.shards, target.memory_bytes)

    def best(self, target: _core.Target) -> Plan | None:
        """The nearest to the script, and then the smallest batch, that is about the fastest."""
        copies, spare = divmod(target.devices, self.written.ranks_of_a_copy)
        if spare or not self.price.launches:
            return None
        is_sharded = self.written.shards > 1
        ways = itertools.product([is_sharded, not is_sharded][:copies], self._scalings)
        plans = [
            x for shards, step in ways for x in self._plans(target, step, shards and copies > 1)
        ]
        fastest = max((plan.steps_per_second for plan in plans), default=0)
        return next((x for x in plans if x.steps_per_second >= _GOOD_ENOUGH * fastest), None)

    def smallest_slice(self, target: _core.Target) -> str | None:
        """With FSDP2, and the same batch on each device. Of the same chip if it can be, and of v4
        last."""
        own = target.memory_bytes, target.devices
        roomier = (x for x in _core.targets() if (x.memory_bytes, x.devices) > own)
        for each in sorted(
            roomier, key=lambda x: (x.chip != target.chip, x.chip == "v4", x.memory_bytes)
        ):
            shards = each.devices // self.written.ranks_of_a_copy
            peak = self._peak_bytes(self._scalings[0], self._batch, shards) if shards else math.inf
            if peak <= _USABLE_SHARE * each.memory_bytes:
                return each.name
        return None


def _batches_up_to(largest: int) -> list[int]:
    """Powers of two, and the sizes halfway between them."""
    rounded = {factor << power for power in range(largest.bit_length()) for factor in (1, 3)}
    return sorted(x for x in rounded | {*range(1, 9)} if x <= largest)
