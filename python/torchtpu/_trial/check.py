"""`torchtpu check`: the workers that it needs, and how their findings are shown."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from torch_tpu import _core
from torch_tpu._startup import _platform
from torchtpu._trial import Report, jobs, pages, say, words

FORMAT = 1
_SHOWN_LAYERS = 5


def run(
    script: Path,
    arguments: list[str],
    targets: list[str],
    shapes_only: bool,
    steps: int,
    timeout: float,
) -> Report:
    return examine(jobs.Script(script, arguments, steps, timeout), targets, shapes_only)


def examine(script: jobs.Script, names: Sequence[str], shapes_only: bool) -> Report:
    """The first target's findings, with every target's under "targets"."""
    listed = [name for text in names for name in re.split(r"[,;\s]+", text) if name]
    targets = list(dict.fromkeys(map(_core.describe_target, listed or [""])))
    _platform.required_libtpu(targets[0].name)
    found: dict[str, Report] = {}
    for devices in dict.fromkeys(target.devices for target in targets):
        alike = [target.name for target in targets if target.devices == devices]
        say(f"running {script.path} for {', '.join(alike)}")
        variables = {"TORCH_TPU_PLATFORM": "cpu"}
        if devices > 1 or script.needs_a_launcher():
            variables |= jobs.launcher_variables(0, devices)
        (result,) = jobs.run_ranks(
            script, "examine", [variables], targets=alike, shapes_only=shapes_only
        )
        found |= result
    reports = [found[target.name] for target in targets]
    heading = {"format": FORMAT, "script": str(script.path), "shapes_only": shapes_only}
    return heading | reports[0] | {"targets": reports}


def exit_status(report: Report) -> int:
    return 0 if all(each["runs"] and each["fits"] for each in report["targets"]) else 1


def verdict(found: Report) -> str:
    target, peak, limit = found["target"], found["peak_bytes"], found["memory_bytes"]
    if found["fits"] is None:
        return f"It does not compile for {target}: {found['failure']}"
    if not found["fits"]:
        return (
            f"It does not fit {target}: it needs {words.size(peak)} of a device's "
            f"{words.size(limit)}, which is {words.size(found['excess_bytes'])} too much."
        )
    but = "" if found["runs"] else ", but it imports a library that needs CUDA"
    return f"It fits {target}, in {words.size(peak)} of a device's {words.size(limit)}{but}."


def _figures(report: Report) -> list[list[str]]:
    def column(found: Report) -> dict[str, str]:
        at_least = "at least " * bool(found["step_is_lower_bound"])
        return {
            "estimated for": found["target"],
            "fits": {True: "yes", False: "no", None: "unknown"}[found["fits"]],
            "peak memory": words.size(found["peak_bytes"]),
            "step time": at_least + words.duration(found["step_seconds"]),
            "host time, here": words.duration(found["host_seconds"]),
            "matrix-unit use": words.share(found["matrix_unit_use"]),
            "bound by": found["bound_by"] or "unknown",
            "largest batch": words.number(found["largest_batch"]),
            "programs a step": str(found["launches_per_step"]),
            "ranks": str(found["world_size"]),
        }

    columns = [*map(column, report["targets"])]
    return [[name, *(each[name] for each in columns)] for name in columns[0]]


def _advice(report: Report) -> Iterator[tuple[str, str, str]]:
    """What several targets share is given once."""
    seen = set()
    for found in report["targets"]:
        for each in found["advice"]:
            key = each["kind"], each["location"], each["kind"] == "memory" and found["target"]
            if key not in seen:
                seen.add(key)
                yield words.place(each["location"]), each["message"], each["gain"]


def _notes(report: Report) -> list[str]:
    return list(dict.fromkeys(note for found in report["targets"] for note in found["notes"]))


def _listed(entries: Sequence[Report]) -> str:
    return ", ".join(words.place(entry["location"]) for entry in entries) or "none"


def summary(report: Report) -> Iterator[str]:
    yield from map(verdict, report["targets"])
    yield ""
    yield from words.aligned(_figures(report))
    yield ""
    needs = ", ".join(dict.fromkeys(each["module"] for each in report["cuda_only"]))
    yield from words.aligned(
        [
            ["ops", f"{len(report['ops'])} kinds"],
            ["fallbacks", ", ".join(report["fallbacks"]) or "none"],
            ["CUDA only", needs or "none"],
            ["recompiles", _listed(report["recompiles"])],
            ["host reads", _listed(report["host_reads"])],
        ]
    )
    if layers := report["layers"][:_SHOWN_LAYERS]:
        yield f"\nCostliest layers on {report['target']}:"
        yield from words.aligned([["", words.share(x["share"]), x["name"]] for x in layers])
    for place, message, gain in _advice(report):
        yield f"\n{place}: {message}\n  Gain: {gain}"
    yield ""
    yield from _notes(report)


def _by_line(entries: Sequence[Report], *columns: str) -> str:
    rows = [[words.place(x["location"]), *(str(x[name]) for name in columns)] for x in entries]
    return pages.table([["line", *columns], *rows])


def page(report: Report) -> str:
    targets = report["targets"]
    memory = [
        (
            x["target"],
            x["peak_bytes"] / x["memory_bytes"],
            f"{words.size(x['peak_bytes'])} of {words.size(x['memory_bytes'])}",
        )
        for x in targets
        if x["peak_bytes"]
    ]
    timed = [x for x in targets if x["step_seconds"]]
    longest = max((x["step_seconds"] for x in timed), default=1)
    times = [
        (x["target"], x["step_seconds"] / longest, words.duration(x["step_seconds"])) for x in timed
    ]
    layers = [
        (
            x["name"],
            x["share"] / report["layers"][0]["share"],
            f"{words.share(x['share'])}, {words.duration(x['seconds'])}",
        )
        for x in report["layers"]
    ]
    ops = ", ".join(f"{name} ({count})" for name, count in report["ops"].items())
    parts = [
        *(
            pages.tag("p", verdict(x), f"verdict {'good' if x['runs'] and x['fits'] else 'bad'}")
            for x in targets
        ),
        pages.table(_figures(report)),
        pages.section("Advice", pages.table([("line", "advice", "gain"), *_advice(report)])),
        pages.section("Peak memory", pages.bars(memory)),
        pages.section("Estimated step time", pages.bars(times if times[1:] else [])),
        pages.section(f"Costliest layers on {report['target']}", pages.bars(layers)),
        pages.section("Fallbacks to the CPU", _by_line(report["fallback_lines"], "op", "count")),
        pages.section("Libraries that need CUDA", _by_line(report["cuda_only"], "module")),
        pages.section("Recompiles", _by_line(report["recompiles"], "change", "count")),
        pages.section("Host reads", _by_line(report["host_reads"], "count")),
        pages.section("Ops in a step", pages.tag("p", ops)),
        pages.section("Notes", pages.items(_notes(report))),
    ]
    return pages.document(f"Check of {report['script']}", parts)
