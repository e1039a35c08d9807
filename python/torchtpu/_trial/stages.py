"""The stages of a pilot, in order. Each adds findings, and the first that fails ends it."""

import dataclasses
import math
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from torchtpu._trial import TRACED_STEPS, Report, check, check_views, jobs, say, words
from torchtpu._trial.criteria import Criteria

_RANKS = 2


@dataclasses.dataclass(frozen=True)
class Finding:
    name: str
    outcome: str  # "pass", "fail", "open" (it needs a TPU) or "skipped"
    detail: str


def judged(name: str, passes: bool, detail: str) -> Finding:
    return Finding(name, "pass" if passes else "fail", detail)


def _figures(run: Report) -> Report:
    """Steady steps are those after the first three that compiled nothing."""
    times, compiles = run["step_seconds"], run["compiles"]
    steady = [times[i] for i in range(TRACED_STEPS, len(times)) if compiles[i] == compiles[i - 1]]
    steady = steady or times[-1:]
    rate = run["batch_size"] and run["batch_size"] / statistics.mean(steady)
    kept = "platform", "init_seconds", "compile_seconds", "peak_bytes", "losses", "step_seconds"
    return {name: run[name] for name in kept} | {
        "steady_steps": len(steady),
        "steady_seconds": statistics.median(steady),
        "p95_seconds": words.p95(steady),
        "examples_per_second": rate,
    }


def _compare(
    name: str, losses: Sequence[float | None], reference: Sequence[float | None], tolerance: float
) -> Finding:
    scale = max((abs(x) for x in reference if x is not None), default=0)
    for index, (ours, theirs) in enumerate(zip(losses, reference, strict=False), 1):
        if (
            ours is None
            or theirs is None
            or not math.isclose(ours, theirs, rel_tol=tolerance, abs_tol=tolerance * scale / 10)
        ):
            return Finding(
                name,
                "fail",
                f"loss {index} is {words.loss(ours)}, and should be {words.loss(theirs)}",
            )
    count = min(len(losses), len(reference))
    return Finding(
        name, "pass", f"{count} losses agree" if count else "it runs; it has no losses to compare"
    )


def _divergence(found: Report) -> str:
    where = words.place(found["location"]) + (f" in {found['layer']}" if found["layer"] else "")
    if found["is_only_on_device"]:
        how = "only the device's run makes this call"
    elif found["difference"] is None:
        how = "its size, infinities or NaNs differ"
    else:
        how = f"it differs by {found['difference']:.2g} of its size"
    return (
        f"the first op that diverges is {found['op']}, at {where}, in step {found['step']}: {how}"
    )


@dataclasses.dataclass
class Stages:
    script: jobs.Script
    criteria: Criteria
    folder: Path
    checked: Report = dataclasses.field(default_factory=dict)
    runs: dict[str, Report] = dataclasses.field(default_factory=dict)
    risks: list[str] = dataclasses.field(default_factory=list)
    divergence: Report | None = None

    def _run(
        self, title: str, mode: str, steps: int | None = None, ranks: int = 1, **settings: Any
    ) -> list[Report]:
        """A cache of its own makes the first run in each mode a cold one."""
        say(f"running {title}")
        script = dataclasses.replace(
            self.script, steps=min(steps or self.script.steps, self.script.steps)
        )
        shared, port = {"TORCH_TPU_CACHE_DIR": str(self.folder / "cache")}, jobs.free_port()
        is_launched = ranks > 1 or script.needs_a_launcher()
        variables = [
            shared | (jobs.launcher_variables(i, ranks, port) if is_launched else {})
            for i in range(ranks)
        ]
        return jobs.run_ranks(script, "stage", variables, mode=mode, **settings)

    def findings(self) -> Iterator[Finding]:
        """A script that fails on its baseline is an error. One that fails later is a finding."""
        yield from self._device_check()
        traced: Report = {"trace": str(self.folder / "trace"), "tolerance": self.criteria.tolerance}
        (baseline,) = self._run("the baseline", "baseline", **traced)
        self.runs["baseline"] = _figures(baseline)
        try:
            (strict,) = self._run("Strict, op by op", "strict", TRACED_STEPS, **traced)
            self.divergence = strict["divergence"]
            agreement = (
                f"{strict['compared']} results agree with the baseline's ({baseline['platform']})"
            )
            detail = _divergence(self.divergence) if self.divergence else agreement
            yield judged("parity", not self.divergence and strict["compared"] > 0, detail)
            yield from self._modes(baseline, strict)
            yield self._distributed()
        except jobs.ScriptError as error:
            yield Finding("runs on the device", "fail", str(error))

    def _device_check(self) -> Iterator[Finding]:
        """First, and without data if it can be, since a model that is too large may not run
        here."""
        brief = dataclasses.replace(self.script, steps=min(self.script.steps, 8))
        try:
            found = check.examine(brief, [self.criteria.target], shapes_only=True)
        except jobs.ScriptError:
            try:
                found = check.examine(brief, [self.criteria.target], shapes_only=False)
            except jobs.ScriptError as error:
                self._run("the baseline", "baseline")
                yield Finding("device check", "fail", str(error))
                return
        self.checked = found
        self.risks += [f"{words.place(x['location'])}: {x['message']}" for x in found["advice"]]
        yield judged("device check", found["runs"] and found["fits"], check_views.verdict(found))
        allowed = min(
            self.criteria.max_fraction * found["memory_bytes"],
            (self.criteria.max_gib or math.inf) * 2**30,
        )
        detail = (
            f"{words.size(found['peak_bytes'])} by the {found['estimators']['memory']}, and "
            f"{words.size(allowed)} is allowed"
        )
        yield judged("memory", found["peak_bytes"] <= allowed, detail)
        if not self.criteria.allow_fallbacks:
            yield judged(
                "fallbacks", not found["fallbacks"], ", ".join(found["fallbacks"]) or "none"
            )

    def _modes(self, baseline: Report, strict: Report) -> Iterator[Finding]:
        reference, tolerance = baseline["losses"], strict["loss_tolerance"]
        if strict["draws_on_device"]:  # its numbers are alike in all modes, but not the baseline's
            reference = self._run("Strict", "strict")[0]["losses"]
        checkpoint = str(self.folder / "checkpoint")
        (fused,) = self._run(
            "Fused, to be killed after a checkpoint", "fused", checkpoint=checkpoint
        )
        self.runs["fused"] = _figures(fused)
        yield _compare("Fused", fused["losses"], reference, tolerance)
        (compiled,) = self._run("torch.compile", "compiled")
        self.runs["compiled"] = _figures(compiled)
        yield _compare("compiled", compiled["losses"], reference, tolerance)
        if self.runs["fused"]["steady_steps"] < 5:
            self.risks.append("The script made few steady steps, so its times are rough.")
        if not fused["checkpoint_step"] or fused["checkpoint_step"] == len(fused["step_seconds"]):
            yield Finding("resume", "skipped", "it has no optimizer, or too few steps")
            return
        (resumed,) = self._run("Fused, from the checkpoint", "fused", checkpoint=checkpoint)
        yield _compare("resume", resumed["losses"], fused["losses"], tolerance / 100)
        if fused["unowned_weights"]:
            self.risks.append(
                f"{fused['unowned_weights']} trained tensors are in no module that was "
                "called, so the checkpoint lacks them."
            )

    def _distributed(self) -> Finding:
        if not self.checked["is_distributed"]:
            return Finding("distributed", "skipped", "it starts no process group")
        first, *others = self._run(f"{_RANKS} ranks", "fused", 2 * TRACED_STEPS, _RANKS)
        if any(None in rank["losses"] for rank in (first, *others)):
            return Finding("distributed", "fail", "a loss is not finite")
        scale = math.hypot(*first["weights"][:-2])
        if not all(math.dist(rank["weights"], first["weights"]) <= 1e-5 * scale for rank in others):
            return Finding("distributed", "fail", "the ranks end with different weights")
        return Finding(
            "distributed", "pass", f"{_RANKS} ranks made {len(first['step_seconds'])} steps"
        )
