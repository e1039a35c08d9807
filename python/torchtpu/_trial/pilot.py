"""`torchtpu pilot`: from the stages' findings to go, no-go or wait."""

import dataclasses
import tempfile
from collections.abc import Iterator
from pathlib import Path

from torch_tpu._startup import _platform, _settings
from torchtpu._trial import FORMAT, Report, TrialError, jobs, load, pages, say, words
from torchtpu._trial import criteria as criteria_files
from torchtpu._trial.criteria import Criteria
from torchtpu._trial.stages import Finding, Stages, judged

_EXIT_STATUS = {"go": 0, "no-go": 1, "wait": 3}
_STYLES = {"go": "good", "no-go": "bad", "wait": "open"}
_ESTIMATE = "estimate"


def run(
    script: Path | None,
    arguments: list[str],
    criteria_file: Path | None,
    target: str | None,
    server: str | None,
    url: str | None,
    request: Path | None,
    steps: int,
    timeout: float,
) -> Report:
    if not script and not server:
        raise TrialError("pilot needs a SCRIPT, or a --server")
    beside = (script.parent if script else Path()) / "pilot.toml"
    criteria_file = criteria_file or (beside if beside.exists() else None)
    criteria = criteria_files.read(criteria_file) if criteria_file else Criteria()
    criteria = dataclasses.replace(criteria, target=target or criteria.target)
    served = load.Server.described(server, url, request, timeout) if server else None
    has_tpu = bool(_platform.find_chips().number) and _settings.platform() in ("auto", "tpu")
    report: Report = {"runs": {}, "risks": [], "check": None, "divergence": None}
    findings = (
        _try_script(jobs.Script(script, arguments, steps, timeout), criteria, report)
        if script
        else []
    )
    if served and not _has(findings, "fail"):
        say(f"sending {load.REQUESTS} requests from {load.CLIENTS} clients to the server")
        failed = report["runs"].setdefault("server", load.measure(served))["failed_requests"]
        findings.append(
            judged("server", not failed, f"{failed} of {load.REQUESTS} requests failed")
        )
    if not _has(findings, "fail"):
        if not has_tpu and report["check"]:
            report["runs"][_ESTIMATE] = _estimate(report["check"])
        _add_costs(report["runs"], criteria, has_tpu)
        findings += _speed(report["runs"], criteria, has_tpu)
    if not script:
        report["risks"].append("Without a script, parity and memory were not checked.")
    if not has_tpu:
        report["risks"].append(
            "Nothing ran on a TPU: the device was XLA's CPU plugin. The estimate is the "
            "longer of the cost model's time and this host's."
        )
    return {
        "format": FORMAT,
        "script": str(script or server),
        "verdict": "no-go"
        if _has(findings, "fail")
        else "wait"
        if _has(findings, "open")
        else "go",
        "speed_is_estimated": not has_tpu,
        "criteria": dataclasses.asdict(criteria),
        "findings": [*map(dataclasses.asdict, findings)],
    } | report


def _has(findings: list[Finding], outcome: str) -> bool:
    return any(finding.outcome == outcome for finding in findings)


def _try_script(script: jobs.Script, criteria: Criteria, report: Report) -> list[Finding]:
    findings = []
    with tempfile.TemporaryDirectory(prefix="torchtpu-") as folder:
        stages = Stages(script, criteria, Path(folder), runs=report["runs"], risks=report["risks"])
        for finding in stages.findings():
            findings.append(finding)
            if finding.outcome == "fail":
                break
    report |= {"check": stages.checked or None, "divergence": stages.divergence}
    return findings


def _estimate(checked: Report) -> Report:
    seconds = checked["step_seconds"] and max(checked["step_seconds"], checked["host_seconds"])
    rate = checked["examples_per_second"]
    return dict.fromkeys(("init_seconds", "p95_seconds")) | {
        "compile_seconds": checked["compile_seconds"],
        "steady_seconds": seconds,
        "examples_per_second": rate and rate * checked["step_seconds"] / seconds,
        "peak_bytes": checked["peak_bytes"],
    }


def _add_costs(runs: dict[str, Report], criteria: Criteria, has_tpu: bool) -> None:
    for name, run in runs.items():
        on_tpu = criteria.tpu_per_hour if has_tpu or name == _ESTIMATE else None
        price, rate = (
            criteria.baseline_per_hour if name == "baseline" else on_tpu,
            run["examples_per_second"],
        )
        run["cost_per_million_examples"] = price / 3600 / rate * 1e6 if price and rate else None


def _speed(runs: dict[str, Report], criteria: Criteria, has_tpu: bool) -> Iterator[Finding]:
    """On a TPU the server counts if there is one, and otherwise the faster mode."""
    modes = [runs[name] for name in ("fused", "compiled") if name in runs]
    best = runs.get("server") or min(modes, key=lambda run: run["steady_seconds"])
    run = best if has_tpu else runs.get(_ESTIMATE, {})
    rate, baseline_rate = (
        run.get("examples_per_second"),
        runs.get("baseline", {}).get("examples_per_second"),
    )
    figures = {
        "min_examples_per_second": rate,
        "min_speedup": rate and baseline_rate and rate / baseline_rate,
        "max_p95_seconds": run.get("p95_seconds") or run.get("steady_seconds"),
        "max_compile_seconds": run.get("compile_seconds"),
        "max_per_million_examples": run.get("cost_per_million_examples"),
    }
    for name, figure in figures.items():
        if (limit := getattr(criteria, name)) is None:
            continue
        meets = figure is not None and (
            figure >= limit if name.startswith("min") else figure <= limit
        )
        detail = f"{words.number(figure)}, against {words.number(limit)}"
        if has_tpu and figure is not None:
            yield judged(name, meets, detail)
        else:
            outlook = "" if figure is None else f", which would {'pass' if meets else 'fail'}"
            yield Finding(
                name, "open", f"it needs a TPU's measurement; estimated {detail}{outlook}"
            )


def exit_status(report: Report) -> int:
    return _EXIT_STATUS[report["verdict"]]


def _verdict(report: Report) -> str:
    deciding = {"no-go": "fail", "wait": "open"}.get(report["verdict"])
    reasons = [
        f"{x['name']}: {x['detail']}" for x in report["findings"] if x["outcome"] == deciding
    ]
    return f"{report['verdict'].upper()}. {'; '.join(reasons) or 'Every criterion is met.'}"


def _findings(report: Report) -> list[list[str]]:
    return [[x["name"], x["outcome"], x["detail"].partition("\n")[0]] for x in report["findings"]]


def _title(name: str, run: Report, report: Report) -> str:
    if name == _ESTIMATE:
        return f"{report['check']['target']}, estimated"
    return f"{name} ({run['platform']})" if "platform" in run else name


def _runs(report: Report) -> list[list[str]]:
    unit = "step" if report["check"] and report["check"]["trains"] else "latency"
    columns = {
        "start": ("init_seconds", words.duration),
        "compile": ("compile_seconds", words.duration),
        unit: ("steady_seconds", words.duration),
        "p95": ("p95_seconds", words.duration),
        "examples/s": ("examples_per_second", words.number),
        "memory": ("peak_bytes", words.size),
        "cost/million": ("cost_per_million_examples", words.number),
    }
    rows = [
        [
            _title(name, run, report),
            *(show(run[key]) if run.get(key) else "-" for key, show in columns.values()),
        ]
        for name, run in report["runs"].items()
    ]
    return [["run", *columns], *rows] if rows else []


def summary(report: Report) -> Iterator[str]:
    for rows in filter(None, (_findings(report), _runs(report))):
        yield from words.aligned(rows)
        yield ""
    if report["risks"]:
        yield "\n- ".join(["Remaining risks:", *report["risks"]]) + "\n"
    yield _verdict(report)


def page(report: Report) -> str:
    runs = {_title(name, run, report): run for name, run in report["runs"].items()}

    def plot(key: str, scale: float = 1) -> str:
        return pages.curves(
            {name: [x and scale * x for x in run[key]] for name, run in runs.items() if key in run}
        )

    parts = [
        pages.tag("p", _verdict(report), f"verdict {_STYLES[report['verdict']]}"),
        pages.table([["criterion", "outcome", "finding"], *_findings(report)]),
        pages.section("Runs", pages.table(_runs(report))),
        pages.section("Loss", plot("losses")),
        pages.section("Milliseconds a step, compiles included", plot("step_seconds", 1e3)),
        pages.section("Remaining risks", pages.items(report["risks"])),
    ]
    return pages.document(f"Pilot of {report['script']}", parts)
