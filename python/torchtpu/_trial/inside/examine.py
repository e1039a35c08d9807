"""The task of `torchtpu check`: watches the script, and compiles a steady step for each target."""

import collections
import dataclasses
import functools
from collections.abc import Iterator

from torch_tpu import _core
from torch_tpu.tpu import programs
from torchtpu import _cuda
from torchtpu._trial import Report, words
from torchtpu._trial.inside import (
    Crash,
    Job,
    advice,
    cuda_only,
    habits,
    pricing,
    room,
    shapes_alone,
)
from torchtpu._trial.inside.rehearsal import Rehearsal
from torchtpu._trial.inside.watching import Watch

_MAX_LAYERS, _MIN_SHARE = 15, 0.002


def run(job: Job, targets: list[str], shapes_only: bool) -> Report:
    described = [*map(_core.describe_target, targets)]
    rehearsal = Rehearsal(described[0].devices)
    _cuda.redirect()
    dependencies = cuda_only.watch()
    watch = Watch(job, shapes_only)
    try:
        watch.run()
    except Crash as crash:
        needs = (
            f"\n{x['location']}: {x['message']}" for x in map(advice.for_dependency, dependencies)
        )
        raise Crash("".join([str(crash), *needs, f"\n{shapes_alone.NOTE}" * shapes_only])) from None
    job.require_device(any(step.of_kind("op") for step in watch.steps))
    required = [advice.for_dependency(each) for each in dependencies if not each.is_optional]
    shared = _habits(watch) | {
        "cuda_only": [*map(dataclasses.asdict, dependencies)],
        "is_distributed": rehearsal.is_distributed,
        "world_size": rehearsal.world_size,
    }
    reports = {}
    for target in described:
        found: Report = _on_target(watch, target, rehearsal.world_size) | shared
        reports[target.name] = found
        found["runs"] = found["fits"] is not None and not required
        found["advice"][:0] = required
        found["notes"] = [*_notes(found, target), *[shapes_alone.NOTE] * shapes_only]
    return reports


def _habits(watch: Watch) -> Report:
    ops = watch.traced_ops + watch.steady.of_kind("op")
    fallbacks: collections.Counter[str] = collections.Counter()
    for each in habits.fallbacks(watch):
        fallbacks[each.text] += each.count
    return {
        "steps": len(watch.steps),
        "trains": bool(watch.optimizers),
        "batch_size": watch.steady.batch_size,
        "host_seconds": watch.host_seconds,
        "launches_per_step": len(watch.steady.launches),
        "ops": dict(collections.Counter(op.name for op in ops).most_common()),
        "fallbacks": dict(fallbacks),
        "fallback_lines": [
            {"location": x.location, "op": x.text, "count": x.count}
            for x in habits.fallbacks(watch)
        ],
        "recompiles": [
            {"location": x.location, "change": x.text, "count": x.count}
            for x in habits.recompiles(watch)
        ],
        "host_reads": [{"location": x.location, "count": x.count} for x in habits.reads(watch)],
    }


def _layers(watch: Watch, price: pricing.Price) -> list[Report]:
    costs: dict[str, float] = collections.defaultdict(float)
    for number, seconds in price.by_op.items():
        op = watch.ops[number] if number else None
        costs[op.layer or words.place(op.location) if op else "copies between memories"] += seconds
    costliest = sorted(costs, key=costs.__getitem__, reverse=True)[:_MAX_LAYERS]
    return [
        {"name": x, "seconds": costs[x], "share": costs[x] / sum(costs.values())}
        for x in costliest
        if costs[x] >= _MIN_SHARE * sum(costs.values())
    ]


def _on_target(watch: Watch, target: _core.Target, world_size: int) -> Report:
    announce = functools.partial(watch.job.tell, "progress")
    step, held = watch.steady, max(x.held_bytes for x in (watch.setup, *watch.steps))
    is_hopeless = held > target.memory_bytes  # and a compile that large would take long to say so
    if is_hopeless:
        price = pricing.Price(max(held, step.eager_peak_bytes), fits=False, seconds=None)
    else:
        price = pricing.price_of(step.launches, target, announce)
        price.peak_bytes = max(price.peak_bytes, held)
    seconds, has_size = price.seconds or None, price.fits is not None
    found: Report = {
        "target": target.name,
        "fits": price.fits,
        "failure": price.failure or None,
        "peak_bytes": price.peak_bytes if has_size else None,
        "peak_is_compiled": not is_hopeless,
        "held_bytes": held,
        "memory_bytes": target.memory_bytes,
        "excess_bytes": max(0, price.peak_bytes - target.memory_bytes),
        "largest_batch": room.largest_batch(watch, price.peak_bytes, target) if has_size else None,
        "smallest_slice": room.smallest_slice(watch, target, world_size)
        if price.fits is False
        else None,
        "step_seconds": seconds,
        "step_is_lower_bound": bool(seconds) and price.is_lower_bound,
        "step_is_timed_plain": bool(seconds) and price.is_timed_plain,
        "matrix_unit_use": seconds and price.matrix_seconds / seconds,
        "bound_by": seconds
        and ("memory" if 2 * price.memory_bound_seconds > seconds else "compute"),
        "collectives": price.collectives,
        "compile_seconds": price.compile_seconds,
        "layers": _layers(watch, price) if seconds else [],
        "advice": advice.Adviser(watch, target, price, announce).all(),
    }
    if price.fits is False:
        found["advice"].insert(0, advice.for_memory(found, watch.call_line))
    return found


def _notes(found: Report, target: _core.Target) -> Iterator[str]:
    yield "Times and sizes are the TPU compiler's estimates for one device, not measurements."
    if not found["peak_is_compiled"]:
        yield (
            f"The tensors that outlast a step take {words.size(found['held_bytes'])} on "
            "their own, so "
            f"nothing was compiled for {target.name}, and its peak is that of unfused ops."
        )
    if found["step_is_timed_plain"]:
        yield programs.TIMED_PLAIN
    if found["step_is_lower_bound"]:
        unpriced = "the time of collectives on the links" if found["collectives"] else "some ops"
        yield f"The compiler has no figure for {unpriced}, so the step takes longer."
    if found["fits"] and found["step_seconds"] is None:
        yield "The step has a loop whose length depends on data, so its time is unknown."
    if target.devices > found["world_size"]:
        yield (
            f"The script would use {found['world_size']} of the {target.devices} devices of "
            f"{target.name}."
        )
    if found["steps"] < 3:
        yield "The script made too few steps to settle, so its last stands for a steady one."
