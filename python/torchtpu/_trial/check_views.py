"""The report of `torchtpu check`, as text and as a page.

A report of an earlier release lacks the newer fields, so those are read with `get`.
"""

from collections.abc import Iterator, Sequence

from torchtpu._trial import Report, pages, words

_SHOWN_LAYERS = 5
_KINDS = {
    "products": "matrix products",
    "attention": "attention",
    "memory": "memory traffic and other ops",
    "links": "waiting for the links",
    "host": "waiting for this host",
}


def _named(report: Report) -> list[Report]:
    return [each for each in report["targets"] if not each.get("is_projected")]


def _sizes(report: Report) -> list[Report]:
    return [each for each in report["targets"] if each.get("is_projected")]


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


def _verdicts(report: Report) -> Iterator[tuple[str, bool]]:
    yield from ((verdict(x), bool(x["runs"] and x["fits"])) for x in _named(report))
    for chip in dict.fromkeys(each["chip"] for each in _sizes(report)):
        best = next(each for each in _sizes(report) if each["chip"] == chip)
        but = "" if best["runs"] else " But it imports a library that needs CUDA."
        if best["fits"]:
            how = f"{best['target']}, with {words.plan(best['plan'])}"
            yield f"On {chip} the best value is {how}.{but}", best["runs"]
        else:
            yield f"It fits no size of {chip}, even with sharding and recomputation.", False


def _unit(report: Report) -> str:
    return "tokens" if any(x.get("tokens_per_second") for x in report["targets"]) else "examples"


def _without_empty(rows: list[list[str]]) -> list[list[str]]:
    return [row for row in rows if any(row[1:])]


def _figures(report: Report) -> list[list[str]]:
    unit = _unit(report)

    def column(found: Report) -> dict[str, str]:
        at_least = "at least " * bool(found["step_is_lower_bound"])
        by_kind, compiled = found.get("seconds_by_kind"), found.get("opinions", {}).get("compiler")
        estimators = found.get("estimators", {"memory": "compiler", "time": "compiler"})
        modelled = compiled and found["opinions"]["cost model"]

        def shown(name: str) -> str:
            return words.number(found[name]) if found.get(name) else ""

        return {
            "estimated for": found["target"],
            "fits": {True: "yes", False: "no", None: "unknown"}[found["fits"]],
            f"peak memory, by the {estimators['memory']}": words.size(found["peak_bytes"]),
            "peak memory, by the cost model ": words.size(modelled["peak_bytes"])
            if compiled
            else "",
            f"step time, by the {estimators['time']}": at_least
            + words.duration(found["step_seconds"]),
            "  likely range": words.span(found["step_seconds_range"]) if by_kind else "",
            **{
                f"  {title}": words.duration(by_kind[kind]) if by_kind else ""
                for kind, title in _KINDS.items()
                if kind != "host"
            },
            "step time without links, by the compiler": words.duration(compiled["step_seconds"])
            if compiled
            else "",
            "host time, here": words.duration(found["host_seconds"]),
            "  of which the device waits": words.duration(by_kind["host"]) if by_kind else "",
            f"{unit} a second": shown(f"{unit}_per_second"),
            f"cost of a million {unit}": shown(f"cost_per_million_{unit}"),
            "matrix-unit use": words.share(found["matrix_unit_use"]),
            "bound by": found["bound_by"] or "unknown",
            "largest batch": words.number(found["largest_batch"]),
            "programs a step": str(found["launches_per_step"]),
            "ranks": str(found["world_size"]),
        }

    columns = [*map(column, _named(report))]
    names = dict.fromkeys(name for each in columns for name in each)
    return _without_empty([[name, *(each.get(name, "") for each in columns)] for name in names])


def _plans(report: Report) -> list[list[str]]:
    unit = _unit(report)
    titles = ["slice", "batch", "shard", "recompute", "memory", "step", "likely range"]
    rows = [[*titles, f"{unit}/s", "cost/hour", f"cost/million {unit}"]]
    for found in report["targets"]:
        if plan := found.get("plan"):
            costs = found["cost_per_hour"], plan[f"cost_per_million_{unit}"]
            rows += [
                [
                    found["target"],
                    str(plan["batch"] or "as it is"),
                    *("yes" if plan[name] else "no" for name in ("shards", "recomputes")),
                    words.size(plan["peak_bytes"]),
                    words.duration(plan["step_seconds"]),
                    words.span(plan["step_seconds_range"]),
                    words.number(plan[f"{unit}_per_second"]),
                    *(words.number(cost) if cost else "" for cost in costs),
                ]
            ]
        elif "plan" in found:
            rows += [[found["target"], "none fits", *[""] * (len(rows[0]) - 2)]]
    columns = _without_empty([*map(list, zip(*rows, strict=True))])
    return [*map(list, zip(*columns, strict=True))]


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


def _watched(report: Report) -> str:
    return str(report.get("projected_from", report["target"]))


def _listed(entries: Sequence[Report]) -> str:
    return ", ".join(words.place(entry["location"]) for entry in entries) or "none"


def summary(report: Report) -> Iterator[str]:
    yield from (text for text, _ in _verdicts(report))
    yield ""
    if figures := _figures(report):
        yield from words.aligned(figures)
        yield ""
    if plans := _plans(report):
        yield "The best way to run it on each slice, with the batch of one copy of the model:"
        yield from words.aligned(plans)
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
        yield f"\nCostliest layers on {_watched(report)}:"
        yield from words.aligned([["", words.share(x["share"]), x["name"]] for x in layers])
    for place, message, gain in _advice(report):
        yield f"\n{place}: {message}\n  Gain: {gain}"
    yield ""
    yield from _notes(report)


def _by_line(entries: Sequence[Report], *columns: str) -> str:
    rows = [[words.place(x["location"]), *(str(x[name]) for name in columns)] for x in entries]
    return pages.table([["line", *columns], *rows])


def _plot(report: Report, figure: str, title: str) -> str:
    series: dict[str, list[pages.Point]] = {}
    for found in sorted(_sizes(report), key=lambda each: each["chips"]):
        if value := found.get(figure):
            seconds, (least, most) = found["step_seconds"], found["step_seconds_range"]
            ends = [
                value * (x / seconds if figure.startswith("cost") else seconds / x)
                for x in (least, most)
            ]
            label = f"{found['target']}: {words.number(value)}"
            series.setdefault(found["chip"], []).append(
                pages.Point(found["chips"], value, min(ends), max(ends), label)
            )
    return pages.section(title, pages.logarithmic_plot(series, "chips", title))


def _time_by_kind(found: Report) -> str:
    by_kind = found.get("seconds_by_kind") or {}
    total = sum(by_kind.values())
    rows = [(_KINDS[kind], x / total, words.duration(x)) for kind, x in by_kind.items() if x]
    return pages.section(f"Where the time goes on {found['target']}", pages.bars(rows))


def page(report: Report) -> str:
    targets, unit = _named(report), _unit(report)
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
            pages.tag("p", x, f"verdict {'good' if does else 'bad'}")
            for x, does in _verdicts(report)
        ),
        pages.table(_figures(report)),
        _plot(report, f"{unit}_per_second", f"{unit.capitalize()} a second"),
        _plot(report, f"cost_per_million_{unit}", f"Cost of a million {unit}"),
        pages.section(
            "The best way to run it on each slice", pages.table(_plans(report), "figures")
        ),
        pages.section("Advice", pages.table([("line", "advice", "gain"), *_advice(report)])),
        pages.section("Peak memory", pages.bars(memory)),
        pages.section("Estimated step time", pages.bars(times if times[1:] else [])),
        pages.section(f"Costliest layers on {_watched(report)}", pages.bars(layers)),
        *map(_time_by_kind, targets),
        pages.section("Fallbacks to the CPU", _by_line(report["fallback_lines"], "op", "count")),
        pages.section("Libraries that need CUDA", _by_line(report["cuda_only"], "module")),
        pages.section("Recompiles", _by_line(report["recompiles"], "change", "count")),
        pages.section("Host reads", _by_line(report["host_reads"], "count")),
        pages.section("Ops in a step", pages.tag("p", ops)),
        pages.section("Notes", pages.items(_notes(report))),
    ]
    return pages.document(f"Check of {report['script']}", parts)
