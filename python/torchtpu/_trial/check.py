"""`torchtpu check`: the workers that it needs, and the report that their findings make."""

import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from torch_tpu import _core
from torchtpu._trial import FORMAT, Report, TrialError, jobs, say
from torchtpu._trial.check_views import page, summary

__all__ = ["examine", "exit_status", "page", "run", "summary"]

# A chip's sizes are projected from one run. Every chip has a slice of each of these many devices,
# and a script that needs more ranks than the first gets the next.
_WATCHED_SIZES = (8, 16, 32, 64, 128, 256)
_SAME_COST = 1.05
_PRICE = re.compile(r"(?:(\w+)\s*[=:]\s*)?[$€£]?\s*(\d+\.?\d*|\.\d+)")


def run(
    script: Path,
    arguments: list[str],
    targets: list[str],
    prices: list[str] | None,
    shapes_only: bool,
    may_compile: bool,
    steps: int | None,
    timeout: float,
) -> Report:
    watched = jobs.Script(script, arguments, steps or 8, timeout, may_stop_early=not steps)
    return examine(watched, targets, shapes_only, may_compile, _prices(prices or []))


def _chips() -> list[str]:
    return list(dict.fromkeys(target.chip for target in _core.targets()))


def _chip_named(name: str) -> str | None:
    name = {"v5litepod": "v5e"}.get(name.lower(), name.lower())
    return name if name in _chips() else None


def _prices(texts: Sequence[str]) -> dict[str, float]:
    """For one chip and one hour. A price that names no chip is for all the others."""
    prices: dict[str, float] = {}
    for item in (part.strip() for text in texts for part in re.split(r"[,;](?!\d)", text)):
        found = _PRICE.fullmatch(item)
        if item and not (found and float(found[2]) > 0 and _chip_named(found[1] or "v4")):
            raise TrialError(
                f"--price takes what one chip costs for an hour, as in 2.70 or v6e=2.70, and not "
                f"{item!r}. The chips are {', '.join(_chips())}."
            )
        if found:
            prices[_chip_named(found[1] or "") or ""] = float(found[2])
    return {chip: price for chip in _chips() if (price := prices.get(chip, prices.get("")))}


def _watch(
    script: jobs.Script,
    devices: int,
    targets: Sequence[str],
    chips: Sequence[str],
    **settings: bool,
) -> Report:
    say(f"running {script.path} for {', '.join([*targets, *chips])}")
    ranked = [x.name for x in _core.targets() if x.chip in chips and x.devices == devices]
    variables = {"TORCH_TPU_PLATFORM": "cpu"}
    if devices > 1 or script.needs_a_launcher():
        variables |= jobs.launcher_variables(0, devices)
    (result,) = jobs.run_ranks(
        script, "examine", [variables], targets=targets, ranked=ranked, **settings
    )
    return result


def _all_sizes(script: jobs.Script, chips: Sequence[str], shapes_only: bool) -> list[Report]:
    failures = []
    for devices in _WATCHED_SIZES if script.needs_a_launcher() else _WATCHED_SIZES[:1]:
        try:
            found = _watch(script, devices, [], chips, shapes_only=shapes_only, may_compile=False)
            return list(found["ranked"])
        except jobs.ScriptError as error:
            say(f"it failed with {devices} ranks")
            failures.append(error)
    raise failures[0]


def _add_cost(found: Report, prices: Mapping[str, float]) -> None:
    hourly = found["cost_per_hour"] = prices.get(found["chip"], 0) * found["chips"] or None
    for figures in filter(None, (found, found["plan"])):
        for unit in ("examples", "tokens"):
            rate = figures[f"{unit}_per_second"]
            figures[f"cost_per_million_{unit}"] = hourly and rate and hourly / 3600 / rate * 1e6


def _ranked(reports: list[Report]) -> list[Report]:
    """By what the work costs, in money if all have a price and otherwise in chips. Of those that
    cost about the same, the smallest comes first."""
    unit = "cost_per_hour" if all(each["cost_per_hour"] for each in reports) else "chips"
    costs = {
        x["target"]: x[unit] / (x["examples_per_second"] or x["chips"] / (x["step_seconds"] or 1))
        for x in reports
        if x["fits"]
    }
    tiers: dict[str, float] = {}
    cheapest = 0.0
    for name in sorted(costs, key=costs.__getitem__):
        cheapest = tiers[name] = cheapest if costs[name] <= _SAME_COST * cheapest else costs[name]
    return sorted(reports, key=lambda each: (tiers.get(each["target"], math.inf), each["chips"]))


def examine(
    script: jobs.Script,
    names: Sequence[str],
    shapes_only: bool,
    may_compile: bool = True,
    prices: Mapping[str, float] | None = None,
) -> Report:
    """The first target's findings, with every target's under "targets". Those that were named come
    first, and then the sizes of the chips that were named, from the best down."""
    listed = [name for text in names for name in re.split(r"[,;\s]+", text) if name] or [""]
    chips = list(dict.fromkeys(filter(None, map(_chip_named, listed))))
    targets = list(dict.fromkeys(_core.describe_target(x) for x in listed if not _chip_named(x)))
    by_name: dict[str, Report] = {}
    for devices in dict.fromkeys(target.devices for target in targets):
        alike = [target.name for target in targets if target.devices == devices]
        found = _watch(script, devices, alike, [], shapes_only=shapes_only, may_compile=may_compile)
        by_name |= {each["target"]: each for each in found["targets"]}
    named = [by_name[target.name] for target in targets]
    sizes = _all_sizes(script, chips, shapes_only) if chips else []
    for each in named + sizes:
        _add_cost(each, prices or {})
    reports = named + _ranked(sizes)
    heading = {"format": FORMAT, "script": str(script.path), "shapes_only": shapes_only}
    return heading | reports[0] | {"targets": reports}


def exit_status(report: Report) -> int:
    """Each target that was named must do, and some size of each chip that was named."""
    does: dict[str, bool] = {}
    for each in report["targets"]:
        name = each["chip" if each.get("is_projected") else "target"]
        does[name] = does.get(name, False) or bool(each["runs"] and each["fits"])
    return 0 if all(does.values()) else 1
