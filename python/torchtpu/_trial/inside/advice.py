"""Changes that would pay, each with its line and its gain."""

import collections
import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Sequence

from torch_tpu import _core
from torchtpu._trial import Report, words
from torchtpu._trial.inside import cuda_only, habits, pricing
from torchtpu._trial.inside.watching import Event, Watch

_LANES = 128
_WORTHWHILE_SHARE = 0.02  # of a step
_BFLOAT16_SHARE = 0.2  # it changes results, so it has to gain more
_MAX_PADDING = 1.2
_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm", "convolution")


def entry(
    kind: str, location: str, message: str, gain: str, seconds: float | None = None
) -> Report:
    file, _, line = location.rpartition(":")
    place = {"location": location, "file": file, "line": int(line) if line else None}
    return {"kind": kind, **place, "message": message, "gain": gain, "gain_seconds": seconds}


def _heads(ops: Sequence[Event]) -> Iterator[tuple[str, int, int]]:
    """The line, count and size of the heads of each fused attention, and of each softmax between
    two batched products."""
    forward = [op for op in ops if not op.is_backward and _is_of_attention(op)]
    for op in forward:
        if op.name.startswith("_scaled_dot_product") and "backward" not in op.name:
            *heads, _, depth = op.types[0][1]
            yield op.location, math.prod(heads), depth
    for first, middle, last in zip(forward, forward[1:], forward[2:], strict=False):
        if "bmm" in first.name and "softmax" in middle.name and "bmm" in last.name:
            count, _, depth = first.types[-2][1]
            yield first.location, count, depth


def _is_of_attention(op: Event) -> bool:
    return op.name.startswith(
        ("_scaled_dot_product", "bmm", "baddbmm", "_softmax", "_safe_softmax")
    )


@dataclasses.dataclass
class Adviser:
    watch: Watch
    target: _core.Target
    fit: pricing.Fit
    price: pricing.Price
    compile_seconds: float | None

    def __post_init__(self) -> None:
        self._by_op = self.price.by_op

    def _of_step(self, seconds: float, method: str) -> str:
        part = f" of {words.duration(self.price.seconds)}" if self.price.seconds else ""
        return f"{words.duration(seconds)}{part} a step on {self.target.name}, {method}"

    def _cost_by_line(self, is_chosen: Callable[[Event], bool]) -> dict[str, float]:
        costs: dict[str, float] = collections.defaultdict(float)
        for number, seconds in self._by_op.items():
            if number and is_chosen(op := self.watch.ops[number]):
                costs[op.location] += seconds
        return costs

    def head_sizes(self) -> Iterator[Report]:
        """Scores, and passes of the matrix unit, go by the number of heads until they fill it."""
        found = [*_heads(self.watch.steady.of_kind("op"))] or [*_heads(self.watch.traced_ops)]
        lines = collections.Counter(
            (line, size) for line, count, size in found if size < _LANES <= count * size
        )
        total = sum(self._cost_by_line(_is_of_attention).values())
        for (location, size), calls in lines.items():
            message = (
                f"Attention's head size of {size} does not fill the matrix unit. If the model is "
                "yours to design, use fewer heads of 128 or 256."
            )
            part = 1 - size / _LANES
            seconds = part * total * calls / len(found)
            gain = (
                self._of_step(seconds, "computed")
                if seconds
                else f"{part:.0%} of its time, computed"
            )
            yield entry("head_size", location, message, f"with 128, up to {gain}", seconds or None)

    def padding(self) -> Iterator[Report]:
        def awkward(op: Event) -> Iterator[int]:
            sizes = (
                size for _, shape in op.types for size in shape[-2:] if op.name in _PRODUCTS[:2]
            )
            return (x for x in sizes if x > _LANES and _round_up(x) > _MAX_PADDING * x)

        ops = self.watch.steady.of_kind("op")
        for size in sorted({size for op in ops for size in awkward(op)}):
            costs = self._cost_by_line(lambda op: size in awkward(op))  # noqa: B023 (used at once)
            gain = sum(costs.values()) * _LANES / _round_up(size)
            if self.price.seconds and gain >= _WORTHWHILE_SHARE * self.price.seconds:
                message = (
                    f"A dimension of {size} is padded to {_round_up(size)}. "
                    f"Use {_round_up(size) - _LANES}, or {_round_up(size)} at the same cost."
                )
                yield entry(
                    "padding",
                    max(costs, key=costs.__getitem__),
                    message,
                    self._of_step(gain, "computed"),
                    gain,
                )

    def precision(self) -> Iterator[Report]:
        lower = pricing.price_of(self.fit.launches, self.target, in_bfloat16=True)
        gain = self.price.seconds - lower.seconds
        if gain > _BFLOAT16_SHARE * self.price.seconds:
            costs = self._cost_by_line(
                lambda op: op.name in _PRODUCTS and op.types[0][0] == "Float"
            )
            message = (
                "Products in float32 take several passes of the matrix unit. Where "
                "bfloat16 would do, "
                'use torch.autocast or torch.set_float32_matmul_precision("medium").'
            )
            location = max(costs, key=costs.__getitem__, default=self.watch.call_line)
            yield entry("precision", location, message, self._of_step(gain, "estimated"), gain)

    def _overlap_gain(self) -> tuple[str, float]:
        """While the host waits it records nothing, and while it records the device has no work."""
        host = self.watch.host_seconds
        seconds = min(host, self.price.seconds or host)
        return (
            f"up to {words.duration(seconds)} a step, computed: the host's {words.duration(host)} "
            "here could overlap the device's work"
        ), seconds

    def reads(self) -> Iterator[Report]:
        for read in habits.constant_reads(self.watch):
            message = (
                f"This call makes a host read at {words.place(read.text)}, so every step "
                "waits for the device. "
                "See if an argument or a setting of that library avoids it."
                if read.text != read.location
                else "A host read, such as .item(), makes every step wait for the device. Keep the "
                "value as a tensor, and read it once in many steps."
            )
            yield entry("read", read.location, message, *self._overlap_gain())

    def fallbacks(self) -> Iterator[Report]:
        in_loop = {event.location for event in self.watch.steady.of_kind("fallback")}
        for each in habits.fallbacks(self.watch):
            if each.location in in_loop:
                message = (
                    f"{each.text} is a fallback to the CPU, which splits the step and copies its "
                    "tensors both ways. Write it with other ops, or as a Pallas kernel."
                )
                gain, seconds = self._overlap_gain()
                yield entry("fallback", each.location, message, f"the copies, and {gain}", seconds)

    def shapes(self) -> Iterator[Report]:
        late = habits.recompiles(self.watch)
        count = sum(each.count for each in late)
        gain = f"{count} late compile{'s' * (count != 1)} in {len(self.watch.steps)} steps"
        if self.compile_seconds:
            gain += f", at about {words.duration(self.compile_seconds)} for a step's programs"
        if change := habits.changing_shape(self.watch):
            message = (
                f"A shape keeps changing: {change.text}. Sizes share padded programs, but each new "
                "bound is a recompile. Pad to a few fixed sizes, or give the bound with "
                "mark_dynamic."
            )
            yield entry("shape", change.location, message, f"{gain}, and the padding's work")
        elif 2 * count > len(self.watch.later_steps) > 1:
            message = (
                f"The step keeps recompiling: {late[0].text}. Keep that fixed, or pass a tensor."
            )
            yield entry("recompile", late[0].location, message, gain)

    def all(self) -> list[Report]:
        """The largest gains first."""
        kinds = (
            self.fallbacks,
            self.reads,
            self.shapes,
            self.head_sizes,
            self.padding,
            self.precision,
        )
        found = itertools.chain.from_iterable(kind() for kind in kinds)
        return sorted(found, key=lambda each: -(each["gain_seconds"] or math.inf))


def _round_up(size: int) -> int:
    return -(-size // _LANES) * _LANES


def for_dependency(dependency: cuda_only.Dependency) -> Report:
    message = f"{dependency.module} is CUDA-only. Use {cuda_only.ALTERNATIVES[dependency.module]}."
    return entry("cuda_only", dependency.location, message, "the script can run")


def for_memory(found: Report, location: str) -> Report:
    batch, larger = found["largest_batch"], found["smallest_slice"]
    condition = " without recomputing" * bool(found["recomputed_share"])
    largest = f"The largest batch that fits{condition} is about {batch}."
    ways = [largest if batch else f"No batch fits{condition}."] * (batch is not None)
    if (plan := found["plan"]) and (plan["shards"] or plan["recomputes"]):
        ways.append(f"It should fit with {words.plan(plan)}.")
    if larger:
        ways.append(f"Sharded with FSDP2 it should fit {larger}: check that target.")
    else:
        ways.append("Choose a chip with more memory, or divide the model's layers among devices.")
    return entry(
        "memory", location, " ".join(ways), f"{words.size(found['excess_bytes'])}, computed"
    )
