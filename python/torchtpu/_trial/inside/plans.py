"""The best way to run a script on a slice: its batch, and whether to shard or recompute.

The figures are projected from the one step that was watched, so the script runs only once.
"""

import bisect
import dataclasses
import itertools
import math

from torch_tpu import _core
from torchtpu._trial.inside import parallelism, scaling
from torchtpu._trial.inside.pricing import ROUND_TRIP_SECONDS, price_of
from torchtpu._trial.inside.watching import Watch

_USABLE_SHARE = 0.9  # of a device's memory, since a projection is rough
_GOOD_ENOUGH = 0.95  # of the best rate: a larger batch or a changed script must gain more than this
_USUAL_SHARE = 0.2  # of their time that hidden collectives cost, mostly as memory traffic
_MAX_GROWTH = 1 << 12
# The largest weight is gathered and given a whole gradient, and a head is often as large.
_COPIES_OF_LARGEST = 3


@dataclasses.dataclass(frozen=True)
class Plan:
    batch: int  # of one copy of the model
    shards: bool
    recomputes: bool
    peak_bytes: int
    step_seconds: float
    steps_per_second: float  # in steps of the script's batch on one copy


@dataclasses.dataclass
class Planner:
    watch: Watch
    watched: _core.Target
    written: parallelism.Parallelism

    def __post_init__(self) -> None:
        watch, weights = self.watch, parallelism.weights_of(self.watch.models, self.written)
        self.price = price_of(watch.steady.launches, self.watched)
        self._scalings = scaling.scalings(watch, self.price, weights)
        if start := watch.larger_start:
            first = price_of(start.launches, self.watched)
            for step, early in zip(
                self._scalings, scaling.scalings(watch, first, weights), strict=True
            ):
                step.moments |= early.moments
        self._batch = watch.steady.batch_size or 1
        self._sizes = [x.whole * x.item_bytes for x in weights]
        self._trained = [x.whole * x.item_bytes for x in weights if x.is_trained]
        self._calibrate()

    def _calibrate(self) -> None:
        """Finds how much of each kind of collective the watched step waited for, although there was
        work to hide it. So the plan that changes nothing has the time of that step."""
        step, waited = self._scalings[0], self.price.seconds_by_kind["links"]
        self._model_share = min(1, waited / (step.model_link_seconds or 1))
        on_links = self._link_seconds(self.watched, self.written.copies, step.weight_collectives)
        of_model = self._model_share * step.model_link_seconds
        unhidden = max(0, on_links - step.computing_seconds(1) - of_model)
        self._weight_share = (
            max(0, waited - of_model - unhidden) / on_links if on_links else _USUAL_SHARE
        )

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

    def _link_seconds(self, target: _core.Target, copies: int, collectives: list[float]) -> float:
        if not collectives:
            return 0
        mean, stride = sum(collectives) / len(collectives), self.written.ranks_of_a_copy
        return len(collectives) * _core.gathering_seconds(target.name, copies, stride, mean)

    def _shards_of(self, copies: int) -> int:
        """A script that shards over only some of its ranks, as HSDP does, keeps to that number."""
        is_partial = 1 < self.written.shards < self.written.copies
        return min(copies, self.written.shards) if is_partial else copies

    def _plans(self, target: _core.Target, step: scaling.Scaling, shards: bool) -> list[Plan]:
        copies = target.devices // self.written.ranks_of_a_copy
        parts = self._shards_of(copies) if shards else 1
        on_links = self._link_seconds(target, copies, self._weight_collectives(step, shards))
        largest = self._largest_batch(step, parts, _USABLE_SHARE * target.memory_bytes)
        plans = []
        for batch in _batches_up_to(largest) if self.watch.steady.batch_size else [1][:largest]:
            growth = batch / self._batch
            computing = step.computing_seconds(growth)
            waiting = growth * self._model_share * step.model_link_seconds
            waiting += self._weight_share * on_links + max(0, on_links - computing - waiting)
            seconds = computing + waiting + step.update_seconds * self.written.shards / parts
            rate = copies * growth / max(seconds, ROUND_TRIP_SECONDS)
            peak = self._peak_bytes(step, batch, parts)
            plans.append(Plan(batch, shards, step.recomputes, peak, seconds, rate))
        return plans

    def _largest_batch(self, step: scaling.Scaling, shards: int, limit: float) -> int:
        batches = range(1, self._batch * _MAX_GROWTH + 1)
        return bisect.bisect(batches, limit, key=lambda x: self._peak_bytes(step, x, shards))

    def largest_batch(self, target: _core.Target) -> int | None:
        """For the script as it is written, before the engine recomputes anything by itself."""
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
            shards = self._shards_of(each.devices // self.written.ranks_of_a_copy)
            peak = self._peak_bytes(self._scalings[0], self._batch, shards) if shards else math.inf
            if peak <= _USABLE_SHARE * each.memory_bytes:
                return each.name
        return None


def _batches_up_to(largest: int) -> list[int]:
    """Powers of two, and the sizes halfway between them."""
    rounded = {factor << power for power in range(largest.bit_length()) for factor in (1, 3)}
    return sorted(x for x in rounded | {*range(1, 9)} if x <= largest)
