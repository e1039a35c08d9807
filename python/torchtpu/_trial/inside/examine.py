"""The task of `torchtpu check`: watches the script, and prices a steady step for each target."""

import collections
import dataclasses
import functools
from collections.abc import Iterator

from torch_tpu import _core
from torch_tpu._reports import _accuracy
from torch_tpu._startup import _platform
from torchtpu import _cuda
from torchtpu._trial import Report, words
from torchtpu._trial.inside import (
    Crash,
    Job,
    advice,
    compiler,
    cuda_only,
    habits,
    parallelism,
    pricing,
    shapes_alone,
)
from torchtpu._trial.inside.plans import Plan, Planner
from torchtpu._trial.inside.rehearsal import Rehearsal
from torchtpu._trial.inside.watching import Watch

_MAX_LAYERS, _MIN_SHARE = 15, 0.002
MODEL, COMPILER = "cost model", "compiler"


def run(
    job: Job, targets: list[str], ranked: list[str], shapes_only: bool, may_compile: bool
) -> Report:
    """Gives a report for each target, and under "ranked" those for all sizes of their chips."""
    described = [*map(_core.describe_target, dict.fromkeys(targets + ranked))]
    rehearsal = Rehearsal(described[0].devices)
    _cuda.redirect()
    dependencies = cuda_only.watch()
    watch = Watch(job, described[0], shapes_only)
    try:
        watch.run()
    except Crash as crash:
        needs = (
            f"\n{x['location']}: {x['message']}" for x in map(advice.for_dependency, dependencies)
        )
        raise Crash("".join([str(crash), *needs, f"\n{shapes_alone.NOTE}" * shapes_only])) from None
    job.require_device(any(step.of_kind("op") for step in watch.steps))
    if rehearsal.world_size > described[0].devices:
        raise Crash(
            f"{job.script} starts {rehearsal.world_size} ranks, and {described[0].name} has "
            f"only {described[0].devices} devices."
        )
    required = [advice.for_dependency(each) for each in dependencies if not each.is_optional]
    written = parallelism.find(watch.models, rehearsal.world_size)
    shared = _habits(watch) | {
        "cuda_only": [*map(dataclasses.asdict, dependencies)],
        "is_distributed": rehearsal.is_distributed,
        "world_size": rehearsal.world_size,
    }
    reports: Report = {"targets": [], "ranked": []}
    for target in described:
        planner = Planner(watch, target, written)
        found = shared | _as_written(planner, target, may_compile and target.name in targets)
        if target.name in targets:
            reports["targets"].append(found)
        if target.name in ranked:
            sizes = (each for each in _core.targets() if each.chip == target.chip)
            reports["ranked"] += [found | _projected(planner, each, found) for each in sizes]
    for found in reports["targets"] + reports["ranked"]:
        found["runs"] = found["fits"] is not None and not required
        found["advice"] = required + found["advice"]
        found["notes"] = [*_notes(watch, found), *[shapes_alone.NOTE] * shapes_only]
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
        "state_bytes": watch.steady.state_bytes,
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
        costs[op.layer or words.place(op.location) if op else "other work"] += seconds
    total = sum(costs.values())
    costliest = sorted(costs, key=costs.__getitem__, reverse=True)[:_MAX_LAYERS]
    return [
        {"name": x, "seconds": costs[x], "share": costs[x] / total}
        for x in costliest
        if costs[x] >= _MIN_SHARE * total > 0
    ]


def _seconds_by_kind(watch: Watch, price: pricing.Price, target: _core.Target) -> dict[str, float]:
    """The core knows attention only as a tuned kernel, while the ops' names show its plain form."""
    seconds = price.seconds_by_kind
    for kernel in price.kernels:
        op = watch.ops.get(pricing.op_number(kernel.location) or -1)
        if op and kernel.kind == "products" and op.name.startswith("_scaled_dot_product"):
            seconds["products"] -= kernel.matrix_seconds
            seconds["attention"] += kernel.matrix_seconds
    host = pricing.waiting_for_host(watch.steady, target, watch.host_seconds, price.seconds)
    return {kind: max(0, each) for kind, each in seconds.items()} | {"host": host}


def _rates(watch: Watch, steps_per_second: float | None) -> Report:
    """A step here is one of the script's own, on one copy of the model."""
    counts = {"examples": watch.steady.examples, "tokens": watch.steady.tokens}
    return {
        f"{unit}_per_second": count * steps_per_second if count and steps_per_second else None
        for unit, count in counts.items()
    }


def _sized(target: _core.Target, peak_bytes: int | None) -> Report:
    return {
        "target": target.name,
        "chip": target.chip,
        "chips": target.chips,
        "memory_bytes": target.memory_bytes,
        "peak_bytes": peak_bytes,
        "excess_bytes": max(0, (peak_bytes or 0) - target.memory_bytes),
    }


def _described(watch: Watch, plan: Plan | None) -> Report | None:
    if plan is None:
        return None
    return {
        "batch": plan.batch if watch.steady.batch_size else None,
        "shards": plan.shards,
        "recomputes": plan.recomputes,
        "peak_bytes": plan.peak_bytes,
        "step_seconds": plan.step_seconds,
        "step_seconds_range": _accuracy.likely_range(plan.step_seconds, "step"),
        **_rates(watch, plan.steps_per_second),
    }


def _as_written(planner: Planner, target: _core.Target, may_compile: bool) -> Report:
    watch = planner.watch
    fit, *early = fits = [pricing.Fit(x, target) for x in (watch.steady, watch.larger_start) if x]
    price = pricing.price_of(fit.launches, target) if fit.recomputed_share else planner.price
    held = max(x.held_bytes for x in (watch.setup, *watch.steps))
    early_peaks = (pricing.price_of(each.launches, target).peak_bytes for each in early)
    peak, seconds = max(price.peak_bytes, held, *early_peaks), price.seconds or None
    by_kind = _seconds_by_kind(watch, price, target)
    on_device = {kind: by_kind[kind] for kind in ("memory", "links")}
    on_device["compute"] = by_kind["products"] + by_kind["attention"]
    model = {"fits": peak <= target.memory_bytes, "peak_bytes": peak, "step_seconds": seconds}
    found: Report = {
        **_sized(target, peak),
        **model,
        "failure": None,
        "is_projected": False,
        "peak_is_compiled": False,
        "peak_bytes_range": [*map(round, _accuracy.likely_range(peak, "memory"))],
        "held_bytes": held,
        "recomputed_share": fit.recomputed_share,
        "offloads": fit.offloads,
        "step_seconds_range": seconds and price.seconds_range,
        "step_is_lower_bound": price.is_lower_bound,
        "step_is_timed_plain": False,
        "seconds_by_kind": by_kind,
        **_rates(watch, seconds and planner.written.copies / seconds),
        "matrix_unit_use": seconds and price.total("matrix_seconds") / seconds,
        "bound_by": seconds and max(on_device, key=on_device.__getitem__),
        "collectives": price.total("collectives"),
        "compile_seconds": None,
        "layers": _layers(watch, price),
        "largest_batch": planner.largest_batch(target),
        "plan": _described(watch, planner.best(target)),
        "opinions": {MODEL: model},
        "estimators": {"memory": MODEL, "time": MODEL},
        "disagreements": [],
    }
    # A compile of what is plainly too large would take long to say so.
    if may_compile and held <= target.memory_bytes and _platform.find_libtpu():
        found |= _with_second_opinion(watch, fits, target, found)
    found["smallest_slice"] = planner.smallest_slice(target) if found["fits"] is False else None
    found["advice"] = advice.Adviser(watch, target, fit, price, found["compile_seconds"]).all()
    if found["fits"] is False:
        found["advice"].insert(0, advice.for_memory(found, watch.call_line))
    return found


def _with_second_opinion(
    watch: Watch, fits: list[pricing.Fit], target: _core.Target, found: Report
) -> Report:
    """The compiler's memory is what a chip would allocate. Its time lacks links and kernels."""
    announce = functools.partial(watch.job.tell, "progress")
    opinion = compiler.opinion_of(fits[0].launches, target, announce)
    link_seconds = found["seconds_by_kind"]["links"]
    if opinion.fits and fits[1:]:
        early = compiler.opinion_of(fits[1].launches, target, announce)
        opinion.fits, opinion.failure = early.fits, early.failure
        opinion.peak_bytes = early.peak_bytes and max(early.peak_bytes, opinion.peak_bytes or 0)
    return _sized(target, opinion.peak_bytes and max(opinion.peak_bytes, found["held_bytes"])) | {
        "fits": opinion.fits,
        "failure": opinion.failure,
        "peak_is_compiled": True,
        "peak_bytes_range": None,
        "compile_seconds": opinion.compile_seconds or None,
        "opinions": found["opinions"] | {COMPILER: dataclasses.asdict(opinion)},
        "estimators": {"memory": COMPILER, "time": MODEL},
        "disagreements": [*compiler.disagreements(found, opinion, link_seconds)],
    }


def _projected(planner: Planner, target: _core.Target, watched: Report) -> Report:
    """The figures of the best plan take the place of those of the step that was watched."""
    plan = _described(planner.watch, planner.best(target))
    figures = "step_seconds", "step_seconds_range", "examples_per_second", "tokens_per_second"
    unknown = "peak_bytes_range", "seconds_by_kind", "matrix_unit_use", "bound_by", "largest_batch"
    return {
        **_sized(target, plan["peak_bytes"] if plan else None),
        **{name: plan and plan[name] for name in figures},
        **dict.fromkeys((*unknown, "failure", "smallest_slice", "compile_seconds")),
        "fits": plan is not None,
        "plan": plan,
        "is_projected": True,
        "recomputed_share": 0.0,
        "offloads": False,
        "projected_from": watched["target"],
        "peak_is_compiled": False,
        "opinions": {},
        "estimators": {"memory": MODEL, "time": MODEL},
        "disagreements": [],
        "advice": [each for each in watched["advice"] if each["kind"] != "memory"],
    }


def _notes(watch: Watch, found: Report) -> Iterator[str]:
    is_compiled = found["peak_is_compiled"]
    yield (
        "These are the cost model's estimates for one device, not measurements"
        f"{', but the memory is that of the TPU compiler' * is_compiled}. A range is as wide as "
        "the model's errors on published measurements."
    )
    yield from (f"On {found['target']}: {each}" for each in found["disagreements"])
    if found["step_is_lower_bound"]:
        yield (
            "The step has a loop whose length depends on data, or a kernel of your own. Their "
            "work is counted at its least, so the step may take longer."
        )
    if found["recomputed_share"]:
        yield (
            f"To save memory on {found['target']}, the step computes "
            f"{found['recomputed_share']:.0%} of its forward pass a second time"
            + ", and keeps some inputs of its layers in the host's memory" * found["offloads"]
            + ". The figures include that."
        )
    devices = _core.describe_target(found["target"]).devices
    if found["is_projected"]:
        yield (
            "Each size is projected from the one step that was watched. Change the script as its "
            "plan says, and check that target."
        )
    elif devices > found["world_size"]:
        used = found["world_size"]
        yield f"The script would use {used} of the {devices} devices of {found['target']}."
    if watch.larger_start:
        yield "Its first call is the largest. The memory covers it, and the time is a later one's."
    if not watch.models and not watch.optimizers:
        yield "With no optimizer and no module that has weights, the whole run counts as one step."
    elif found["steps"] < 3:
        yield "The script made too few steps to settle, so its last stands for a steady one."
