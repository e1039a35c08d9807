"""How the time and memory of a step would change with its batch, and with recomputation.

Each kernel and buffer of the step that was watched is sorted by what it grows with.
"""

import collections
import dataclasses
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from torch_tpu import _core
from torchtpu._trial.inside.parallelism import Weight
from torchtpu._trial.inside.pricing import Price, op_number
from torchtpu._trial.inside.watching import Event, Watch

_BLOCK = re.compile(r".*?\.\d+(?=\.|$)")  # a member of a ModuleList or a Sequential
_NO_OP = Event("op", "", "", "", "update")


class Moment(NamedTuple):
    """The bytes that a device holds during one kernel."""

    state: int  # weights, their gradients and the optimizer's state
    working: int  # whole weights that FSDP has gathered, and other copies of weights
    examples: int


# What a buffer is. The first three are Moment's fields. Of what passes from one launch to the next,
# only the total is known.
_STATE, _WORKING, _EXAMPLES, _CARRIED = _PARTS = range(4)


class _Held(NamedTuple):
    part: int
    size: int
    first: int
    end: int


def _block_of(op: Event) -> str:
    return found[0] if (found := _BLOCK.match(op.layer)) else ""


@dataclasses.dataclass
class Scaling:
    """Of the step as it is written, or with its recomputation switched on or off."""

    recomputes: bool
    moments: set[Moment] = dataclasses.field(default_factory=set)
    fixed_seconds: float = 0
    update_seconds: float = 0  # the optimizer's, which go by the device's share of the weights
    model_link_seconds: float = 0  # of collectives within a copy of the model
    weight_collectives: list[float] = dataclasses.field(default_factory=list)  # their bytes
    # A kernel takes the longer of its work on data and its reading of weights.
    growing: collections.Counter[tuple[float, float]] = dataclasses.field(
        default_factory=collections.Counter
    )

    def computing_seconds(self, growth: float) -> float:
        """Of both passes, with a batch that is `growth` times the script's."""
        grown = (n * max(growth * data, weights) for (data, weights), n in self.growing.items())
        return self.fixed_seconds + sum(grown)

    def add_kernel(self, kernel: _core.KernelCost, op: Event, times: int) -> None:
        if kernel.kind == "links" and op.moves_weights:
            self.weight_collectives += [kernel.gathered_bytes]
        elif kernel.kind == "links":
            self.model_link_seconds += times * kernel.seconds
        elif op.phase == "update":
            self.update_seconds += kernel.seconds
        else:
            self.growing[kernel.data_seconds, kernel.weight_seconds] += times
            longer = max(kernel.data_seconds, kernel.weight_seconds)
            self.fixed_seconds += times * (kernel.seconds - longer)

    def add_buffers(self, buffers: Iterable[_Held], count: int, carried: "_Carried") -> None:
        changes = [[0] * (count + 2) for _ in _PARTS]
        for held in buffers:
            changes[held.part][held.first] += held.size
            changes[held.part][held.end] -= held.size
        moments = map(carried.divide, *map(itertools.accumulate, changes))
        self.moments = _highest({*self.moments, *moments})


class _Carried:
    """Tells how much of what outlasts a launch can be state, or whole weights. The rest is data."""

    def __init__(self, state_bytes: int, weights: list[Weight]) -> None:
        self._state_bytes = state_bytes
        trained = [weight for weight in weights if weight.is_trained]
        self._shards, self._wholes = {x.shard for x in trained}, {x.whole for x in trained}
        self._most_sharded = sum(x.shard * x.item_bytes for x in trained)
        self._most_whole = sum(x.whole * max(4, x.item_bytes) for x in trained)
        self._sharded = self._whole = self._other = 0  # gradients so far, and what no program takes
        self._gathered: collections.deque[int] = collections.deque(maxlen=2)

    def begin(self, launch: "_Launch", other_bytes: int) -> None:
        self._other = other_bytes
        outputs = [(x, launch.op_at(x.location)) for x in launch.costs.buffers if x.is_output]
        self._gathered.append(
            sum(x.bytes for x, op in outputs if not x.has_data and op.phase != "update")
        )
        for use in (x for x, op in outputs if x.has_data and op.phase == "backward"):
            if use.elements in self._shards:
                self._sharded = min(self._most_sharded, self._sharded + use.bytes)
            if use.elements in self._wholes and self._wholes != self._shards:
                self._whole = min(self._most_whole, self._whole + use.bytes)

    def divide(self, state: int, working: int, examples: int, carried: int) -> Moment:
        carried += self._other
        lasting = min(carried, self._state_bytes + self._sharded)
        whole = min(carried - lasting, self._whole + sum(self._gathered))
        return Moment(state + lasting, working + whole, examples + carried - lasting - whole)


def _highest(moments: set[Moment]) -> set[Moment]:
    """Those that can be the peak for some batch and some number of shards."""
    kept: list[Moment] = []
    for moment in sorted(moments, reverse=True):
        if not any(x.working >= moment.working and x.examples >= moment.examples for x in kept):
            kept.append(moment)
    return set(kept)


class _Launch:
    def __init__(self, watch: Watch, costs: _core.Costs) -> None:
        self._watch, self.costs = watch, costs
        self.ops = [self.op_at(kernel.location) for kernel in costs.kernels]
        # Other kernels, such as FSDP's, may run ahead of their block.
        products = (i for i, kernel in enumerate(costs.kernels) if kernel.matrix_seconds)
        places = [(_block_of(self.ops[i]), self.ops[i].phase, i) for i in products]
        self._forward_end = {block: i for block, phase, i in places if phase == "forward"}
        self._backward_start = {block: i for block, phase, i in places[::-1] if phase == "backward"}

    def op_at(self, location: str) -> Event:
        return self._watch.ops.get(op_number(location) or -1, _NO_OP)

    def _block_outputs(self) -> set[_core.BufferUse]:
        """Recomputation starts from these, so they are kept."""
        last: dict[str, _core.BufferUse] = {}
        for use in self.costs.buffers:
            if use.has_data and (op := self.op_at(use.location)).phase == "forward":
                last[_block_of(op)] = use
        return set(last.values())

    def buffers(self, switches_recomputation: bool) -> Iterator[_Held]:
        kept = self._block_outputs()
        for use in self.costs.buffers:
            maker, first = self.op_at(use.location), use.first
            reader = self.ops[use.end - 1] if use.end <= len(self.ops) else _NO_OP
            is_gradient = maker.phase == "backward" and reader.phase == "update"
            if use.is_argument or (use.is_output and maker.phase != "forward"):
                yield _Held(_CARRIED, use.bytes, first, use.end)
            elif maker.phase == "update" or is_gradient:
                yield _Held(_STATE, use.bytes, first, use.end)
            elif not use.has_data or reader.moves_weights or maker.moves_weights:
                yield _Held(_WORKING, use.bytes, first, use.end)
            else:
                if switches_recomputation and reader.phase == "backward":
                    block = _block_of(maker)
                    if maker.phase == "recomputation":
                        first = self._forward_end.get(block, first)
                    elif block and not self._watch.recomputes and use not in kept:
                        first = max(first, min(self._backward_start.get(block, 0), use.end - 1))
                yield _Held(_EXAMPLES, use.bytes, first, use.end)


def scalings(watch: Watch, price: Price, weights: list[Weight]) -> list[Scaling]:
    """The step as it is written comes first."""
    found = [Scaling(watch.recomputes), Scaling(not watch.recomputes)]
    launches = {id(costs): _Launch(watch, costs) for costs, _ in price.launches}
    # Without an optimizer, what later calls find on the device is data, such as cached keys.
    carried = _Carried((watch.steady if watch.optimizers else watch.steps[0]).state_bytes, weights)
    for costs, other_bytes in price.launches:
        launch = launches[id(costs)]
        carried.begin(launch, other_bytes)
        for kernel, op in zip(costs.kernels, launch.ops, strict=True):
            is_added = not watch.recomputes and op.phase == "forward" and bool(_block_of(op))
            found[0].add_kernel(kernel, op, 1)
            found[1].add_kernel(kernel, op, 0 if op.phase == "recomputation" else 1 + is_added)
        for is_switched, scaling in enumerate(found):
            scaling.add_buffers(launch.buffers(bool(is_switched)), len(launch.ops), carried)
    return found[: 1 + bool(watch.optimizers)]
