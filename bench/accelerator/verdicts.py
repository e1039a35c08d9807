"""What a report's figures show: whose losses agree, what failed, and who is faster."""

import math
import statistics
from collections.abc import Iterable, Iterator, Sequence

from bench.accelerator import sizes
from bench.accelerator.report import Report

OURS = "ours:fused"

# Each is the largest difference between two losses that passes, as a share of the reference.
DEMO_TOLERANCE = 1e-3
_TOLERANCES = {"cpu": 1e-3, "cuda": 1e-2, "tpu": 3e-2}  # float32, TF32 and bfloat16 products
_BFLOAT16_WORKLOADS = {"llama": 3e-2}


def difference(losses: Sequence[float], reference: Sequence[float]) -> float:
    """The largest, as a share of the reference. It is infinite if a loss is no number."""
    if len(losses) != len(reference) or not all(map(math.isfinite, [*losses, *reference])):
        return math.inf
    return max(abs(a - b) / max(abs(b), 1e-6) for a, b in zip(losses, reference, strict=True))


def demo_difference(report: Report) -> float | None:
    """None unless both devices trained, and from the same weights."""
    ours, stock = (report.demo.get(device, {}) for device in ("tpu", report.stock_device))
    if "losses" not in ours or "losses" not in stock or ours["weights"] != stock["weights"]:
        return None
    return difference(ours["losses"] + ours["held_out"], stock["losses"] + stock["held_out"])


def reference_of(report: Report, workload: str) -> str | None:
    """Eager PyTorch, or else the first peer that ran."""
    results = report.workloads[workload]
    return next((peer for peer in report.peers if "losses" in results.get(peer, {})), None)


def loss_difference(report: Report, workload: str, contender: str) -> float | None:
    results, reference = report.workloads[workload], reference_of(report, workload)
    if not reference or "losses" not in results.get(contender, {}):
        return None
    return difference(results[contender]["losses"], results[reference]["losses"])


def is_right(report: Report, workload: str, contender: str) -> bool:
    tolerance = _BFLOAT16_WORKLOADS.get(workload, _TOLERANCES[report.machine["platform"]])
    found = loss_difference(report, workload, contender)
    return found is not None and found <= tolerance


def ratio(report: Report, workload: str, contender: str) -> float | None:
    """Its time over Fused's, if both have the right losses."""
    if not all(is_right(report, workload, each) for each in (contender, OURS)):
        return None
    results = report.workloads[workload]
    return float(results[contender]["seconds"] / results[OURS]["seconds"])


def mean_ratio(
    report: Report, workloads: Iterable[str], contender: str
) -> tuple[float, int] | None:
    """The geometric mean, and how many workloads are in it."""
    ratios = [found for name in workloads if (found := ratio(report, name, contender))]
    return (statistics.geometric_mean(ratios), len(ratios)) if ratios else None


def problems(report: Report, stage: str) -> list[str]:
    """A stage has passed if it ran and there are none."""
    found = [failure] if (failure := report.stages[stage].get("failure")) else []
    if stage == "demo":
        found += _demo_problems(report)
    elif stage == "selftest":
        found += _selftest_problems(report)
    for workload in sizes.PARTS.get(stage, ()):
        found += _workload_problems(report, workload)
    return found


def _demo_problems(report: Report) -> Iterator[str]:
    for device, figures in report.demo.items():
        if "failure" in figures:
            yield f"on {device}: {figures['failure']}"
    found = demo_difference(report)
    if found is None:
        yield "the losses were not compared: that needs both runs, from the same weights"
    elif found > DEMO_TOLERANCE:
        yield f"the losses differ by {found:.1e}, which is over {DEMO_TOLERANCE:.0e}"


def _selftest_problems(report: Report) -> Iterator[str]:
    if "failure" in report.selftest and not report.selftest.get("findings"):
        yield report.selftest["failure"]
    for finding in report.selftest.get("findings", []):
        if "failure" in finding:
            yield f"{finding['name']}: {finding['failure']}"


def _workload_problems(report: Report, workload: str) -> Iterator[str]:
    for contender, figures in report.workloads.get(workload, {}).items():
        reference = reference_of(report, workload)
        if "failure" in figures:
            yield f"{workload} on {contender}: {figures['failure']}"
        elif not reference:
            yield f"{workload} on {contender}: no peer ran, so its losses were not checked"
        elif not is_right(report, workload, contender):
            found = loss_difference(report, workload, contender)
            yield f"{workload} on {contender}: the losses differ from {reference}'s by {found:.1e}"
