"""A report as Markdown."""

import textwrap
from collections.abc import Iterable, Iterator, Sequence

from bench.accelerator import sizes, verdicts
from bench.accelerator.report import Report
from bench.accelerator.verdicts import OURS

STAGES = ("build", "demo", "selftest", *sizes.PARTS)

_MIN_SPEED_OVER_EAGER, _MAX_TIME_OVER_THE_TWIN = 1.3, 1.15
_PRODUCTS = {"cpu": "in full", "cuda": "in TF32", "tpu": "in bfloat16"}


def headline(report: Report) -> str:
    machine = report.machine
    if not machine:
        return "No device was opened."
    if machine["platform"] == "cpu":
        return (
            "No TPU or GPU is in use: the stages run small on XLA's CPU plugin, and no time here "
            "is an accelerator's."
        )
    kind = "a TPU" if machine["platform"] == "tpu" else "a GPU, not a TPU"
    return f"The device is {kind}: {machine['name']}, with {machine['bytes'] / 2**30:.0f} GiB."


def outcome(report: Report, stage: str) -> str:
    if stage not in report.stages:
        return "not run"
    return "FAILED" if verdicts.problems(report, stage) else "passed"


def render(report: Report) -> str:
    sections = (_summary, _demo, _selftest, _benchmark, _details, _problems)
    return "\n\n".join(block for section in sections for block in section(report)) + "\n"


def _table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    first, *others = (f"| {' | '.join(map(str, row))} |" for row in (header, *rows))
    return "\n".join([first, f"|---|{'--:|' * (len(header) - 1)}", *others])


def _summary(report: Report) -> Iterator[str]:
    yield "# torchtpu on this machine"
    yield f"**{headline(report)}**"
    if report.machine:
        versions = ", ".join(" ".join(pair) for pair in report.machine["versions"].items())
        yield f"The host has {report.machine['cores']} cores. Versions: {versions}."
    rows = []
    for stage in STAGES:
        run = report.stages.get(stage, {})
        rows.append((stage, outcome(report, stage), run.get("seconds", ""), run.get("began", "")))
    yield _table(("stage", "result", "seconds", "began"), rows)


def _demo(report: Report) -> Iterator[str]:
    if not report.demo:
        return
    yield "## The demo's job"
    found, stock = verdicts.demo_difference(report), report.stock_device
    if found is None:
        yield f"**The losses were not compared with those of PyTorch's `{stock}` back end.**"
    else:
        verb = "match" if found <= verdicts.DEMO_TOLERANCE else "DIFFER from"
        yield (
            f"**The losses {verb} those of PyTorch's `{stock}` back end.** The largest relative "
            f"difference is {found:.1e}, and {verdicts.DEMO_TOLERANCE:.0e} is allowed. The job is "
            f"distilgpt2 with {report.demo['tpu']['weights']} weights, in full float32 and with "
            "no dropout."
        )
    runs = {device: run for device, run in report.demo.items() if "losses" in run}
    if runs:
        columns = [
            [run["held_out"][0], *run["losses"], run["held_out"][1]] for run in runs.values()
        ]
        labels = ["held out, before", *range(1, len(columns[0]) - 1), "held out, after"]
        cells = ([f"{loss:.5f}" for loss in column] for column in columns)
        names = ("torchtpu" if device == "tpu" else f"PyTorch's {device}" for device in runs)
        yield _table(("step", *names), zip(labels, *cells, strict=True))


def _selftest(report: Report) -> Iterator[str]:
    if findings := report.selftest.get("findings"):
        failures = sum("failure" in finding for finding in findings)
        yield "## The self-test"
        yield f"**{len(findings) - failures} passed and {failures} failed.**"
        summaries = [(each["name"], each["summary"]) for each in findings if "summary" in each]
        yield _table(("check", "finding"), summaries)


def _benchmark(report: Report) -> Iterator[str]:
    names = [name for name in sizes.WORKLOADS if name in report.workloads]
    if not names:
        return
    machine, (eager, inductor, twin) = report.machine, report.peers
    labels = {eager: f"{report.stock_device.upper()} eager", inductor: "Inductor", twin: "JAX twin"}
    if any("ours:compiled" in results for results in report.workloads.values()):
        labels["ours:compiled"] = "our compiled"
    place = "XLA's CPU plugin, at small sizes" if machine["platform"] == "cpu" else machine["name"]
    yield "## A steady step"
    yield (
        f"Measured on {place}, with PyTorch {machine['versions']['torch']} and JAX "
        f"{machine['versions'].get('jax', 'not installed')}. Every contender multiplies float32 "
        f"{_PRODUCTS[machine['platform']]}. Each figure is a time over that of Fused, so above 1 "
        "Fused leads. There is none where a side failed or had other losses."
    )
    rows = []
    for name in names:
        seconds = report.workloads[name].get(OURS, {}).get("seconds")
        ratios = (verdicts.ratio(report, name, contender) for contender in labels)
        cells = (f"{ratio:.2f}" if ratio else "none" for ratio in ratios)
        rows.append([name, f"{1e3 * seconds:.4g}" if seconds else "none", *cells])
    scaled = [name for name in sizes.WORKLOADS if name not in sizes.UNSCALED]
    groups = {"geometric mean": sizes.WORKLOADS, f"without {' and '.join(sizes.UNSCALED)}": scaled}
    for label, group in groups.items():
        rows.append([label, "", *(_mean(report, group, contender) for contender in labels)])
    yield _table(("workload", "Fused, ms", *labels.values()), rows)
    if machine["platform"] != "cpu":
        yield from _aims(report)


def _mean(report: Report, group: Sequence[str], contender: str) -> str:
    mean = verdicts.mean_ratio(report, report.workloads.keys() & group, contender)
    if not mean:
        return "none"
    return f"{mean[0]:.2f}" + f" ({mean[1]} of {len(group)})" * (mean[1] < len(group))


def _aims(report: Report) -> Iterator[str]:
    eager, twin = (
        verdicts.mean_ratio(report, report.workloads, peer) for peer in ("cuda:eager", "jax:jit")
    )
    if eager:
        yield (
            f"Over {eager[1]} of {len(sizes.WORKLOADS)} workloads, Fused has {eager[0]:.2f} times "
            f"the speed of CUDA eager. The aim of {_MIN_SPEED_OVER_EAGER} is "
            f"{'met' if eager[0] >= _MIN_SPEED_OVER_EAGER else 'missed'}."
        )
    if twin:
        yield (
            f"Over {twin[1]} of {len(sizes.WORKLOADS)} workloads, Fused takes {1 / twin[0]:.2f} "
            f"times as long as the JAX twins. The aim of {_MAX_TIME_OVER_THE_TWIN} is "
            f"{'met' if 1 / twin[0] <= _MAX_TIME_OVER_THE_TWIN else 'missed'}."
        )


def _details(report: Report) -> Iterator[str]:
    if not report.workloads:
        return
    yield "## Each run"
    yield "\n".join(
        f"- `{name}`: {', '.join(f'{size} {value}' for size, value in chosen.items())}"
        for name, chosen in report.sizes.items()
        if chosen
    )
    rows = []
    for name, results in report.workloads.items():
        for contender, figures in results.items():
            cells = ["failed", "", "", "", ""]
            if "seconds" in figures:
                found = verdicts.loss_difference(report, name, contender)
                is_reference = contender == verdicts.reference_of(report, name)
                cells = [
                    f"{1e3 * figures['seconds']:.4g}",
                    f"{max(figures['rounds']) / min(figures['rounds']):.2f}",
                    f"{figures['first_seconds']:.1f}",
                    f"{peak / 2**30:.1f}" if (peak := figures.get("device_bytes")) else "",
                    "reference" if is_reference else "" if found is None else f"{found:.1e}",
                ]
            rows.append([f"{name} on {contender}", *cells])
    header = ("run", "ms", "slowest round over fastest", "first step, s", "GiB", "loss difference")
    yield _table(header, rows)


def _problems(report: Report) -> Iterator[str]:
    found = [(stage, text) for stage in report.stages for text in verdicts.problems(report, stage)]
    if found:
        yield "## Problems"
    for stage, text in found:
        first, _, output = text.partition("\n")
        yield f"**{stage}**: {first}"
        if output:
            yield textwrap.indent(output, "    ")
