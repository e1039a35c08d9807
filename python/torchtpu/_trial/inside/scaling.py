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
from torchtpu._trial.inside.pricing import Price, op_number
from torchtpu._trial.inside.watching import Event, Watch

_BLOCK = re.compile(r".*?\.\d+(?=\.|$)")  # a member of a ModuleList or a Sequential
_NO_OP = Event("op", "", "", "", "update")


class Moment(NamedTuple):
    """The bytes that a device holds during one kernel."""

    state: int  # weights, their gradients and the optimizer's state
    working: int  # whole weights that FSDP has gathered, and other copies of weights
    examples: int


class _Held(NamedTuple):
    part: int  # a position in Moment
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

    def add_buffers(self, buffers: Iterable[_Held], count: int, other_bytes: int) -> None:
        changes = [[0] * (count + 2) for _ in Moment._fields]
        changes[0][0] = other_bytes
        for held in buffers:
            changes[held.part][held.first] += held.size
            changes[held.part][held.end] -= held.size
        self.moments = _highest({*self.moments, *map(Moment, *map(itertools.accumulate, changes))})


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
        self.ops = [self._op_at(kernel.location) for kernel in costs.kernels]
        # Other kernels, such as FSDP's, may run ahead of their block.
        products = (i for i, kernel in enumerate(costs.kernels) if kernel.matrix_seconds)
        places = [(_block_of(self.ops[i]), self.ops[i].phase, i) for i in products]
        self._forward_end = {block: i for block, phase, i in places if phase == "forward"}
        self._backward_start = {block: i for block, phase, i in places[::-1] if phase == "backward"}

    def _op_at(self, location: str) -> Event:
        return self._watch.ops.get(op_number(location) or -1, _NO_OP)

    def _block_outputs(self) -> set[_core.BufferUse]:
        """Recomputation starts from these, so they are kept."""
        last: dict[str, _core.BufferUse] = {}
        for use in self.costs.buffers:
            if use.has_data and (op := self._op_at(use.location)).phase == "forward":
                last[_block_of(op)] = use
        return set(last.values())

    def buffers(self, switches_recomputation: bool) -> Iterator[_Held]:
        kept = self._block_outputs()
        for use in self.costs.buffers:
            maker, first = self._op_at(use.location), use.first
            reader = self.ops[use.end - 1] if use.end <= len(self.ops) else _NO_OP
            is_gradient = maker.phase == "backward" and reader.phase == "update"
            if use.is_argument or maker.phase == "update" or is_gradient:
                yield _Held(0, use.bytes, first, use.end)
            elif not use.has_data or reader.moves_weights or maker.moves_weights:
                yield _Held(1, use.bytes, first, use.end)
            else:
                if switches_recomputation and reader.phase == "backward":
                    block = _block_of(maker)
                    if maker.phase == "recomputation":
                        first = self._forward_end.get(block, first)
                    elif block and not self._watch.recomputes and use not in kept:
                        first = max(first, min(self._backward_start.get(block, 0), use.end - 1))
                yield _Held(2, use.bytes, first, use.end)


def scalings(watch: Watch, price: Price) -> list[Scaling]:
    """The step as it is written comes first."""
    found = [Scaling(watch.recomputes), Scaling(not watch.recomputes)]
    launches = {id(costs): _Launch(watch, costs) for costs, _ in price.launches}
    for costs, other_bytes in price.launches:
        launch = launches[id(costs)]
        for kernel, op in zip(costs.kernels, launch.ops, strict=True):
            is_added = not watch.recomputes and op.phase == "forward" and bool(_block_of(op))
            found[0].add_kernel(kernel, op, 1)
            found[1].add_kernel(kernel, op, 0 if op.phase == "recomputation" else 1 + is_added)
        for is_switched, scaling in enumerate(found):
            scaling.add_buffers(launch.buffers(bool(is_switched)), len(launch.ops), other_bytes)
    return found[: 1 + bool(watch.optimizers)]
