"""Outcomes: how they are saved, held against the known failures, and reported."""

import collections
import dataclasses
import json

from .known_failures import known_cause

_FAULTS_KEPT = 5


@dataclasses.dataclass
class Outcome:
    """What one check found for one entry in one dtype."""

    database: str
    entry: str
    dtype: str
    check: str
    cases: int = 0
    failed: int = 0
    refused_by_cpu: int = 0
    judged_in_float64: int = 0
    is_whole: bool = True  # no sample was left out
    seconds: float = 0  # of CPU, for all checks of the entry; only one of them carries it
    faults: list = dataclasses.field(default_factory=list)
    fallbacks: list = dataclasses.field(default_factory=list)

    @property
    def key(self):
        return self.database, self.entry, self.dtype, self.check

    @property
    def is_new_failure(self):
        return self.failed > 0 and known_cause(*self.key) is None

    @property
    def is_new_pass(self):
        has_passed = self.is_whole and self.cases > 0 and self.failed == 0
        return has_passed and known_cause(*self.key) is not None

    def add(self, fault):
        self.cases += 1
        self.failed += fault is not None
        if fault is not None and len(self.faults) < _FAULTS_KEPT:
            self.faults.append(fault)

    def add_fallbacks(self, names):
        self.fallbacks = sorted({*self.fallbacks, *names})


def append(path, outcomes):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        file.write("".join(json.dumps(dataclasses.asdict(each)) + "\n" for each in outcomes))


def load(paths):
    """Outcomes by key. Of two with the same key, the later one counts."""
    lines = [line for path in paths for line in path.read_text().splitlines()]
    outcomes = (Outcome(**json.loads(line)) for line in lines)
    return {outcome.key: outcome for outcome in outcomes}


def news(outcomes, verbose=False):
    """Lines about those outcomes of one entry and dtype that are not as they should be."""
    title = f"{outcomes[0].entry} {outcomes[0].dtype}"
    failures = [each for each in outcomes if each.is_new_failure or (verbose and each.failed)]
    if failures:
        counts = ", ".join(f"{each.check} {each.failed}/{each.cases}" for each in failures)
        yield f"FAIL {title}: {counts}"
    # A wrong forward result shows again in every other form.
    if not verbose and failures and failures[0].check == "forward":
        failures = [each for each in failures if each.check not in ("noncontiguous", "out")]
    for each in failures:
        shown = each.faults if verbose or each.check == "errors" else each.faults[:1]
        yield from (f"    {each.check} {fault}" for fault in shown)
    if passes := [each.check for each in outcomes if each.is_new_pass]:
        yield f"PASSES NOW {title}: take {', '.join(passes)} out of the known failures"


def _extent(outcomes):
    partial = sum(not each.is_whole for each in outcomes)
    return f"some, in {partial} entries" if partial else "all"


def summary(outcomes):
    """A Markdown table that counts entries, each of which passes only if all its cases do."""
    groups = collections.defaultdict(list)
    for outcome in outcomes:
        if outcome.cases and outcome.check != "fallback":
            groups[outcome.database, outcome.dtype, outcome.check].append(outcome)
    yield "| database | dtype | check | samples | cases | entries | pass | pass with no fallback |"
    yield "|---|---|---|---|--:|--:|--:|--:|"
    for key, group in sorted(groups.items()):
        passed = [each for each in group if not each.failed]
        unaided = sum(not each.fallbacks for each in passed)
        counts = sum(each.cases for each in group), len(group), len(passed)
        cells = *key, _extent(group), *counts, f"{unaided} ({unaided / len(group):.1%})"
        yield f"| {' | '.join(map(str, cells))} |"


def totals(outcomes):
    def total(field):
        return sum(getattr(outcome, field) for outcome in outcomes)

    return (
        f"{total('cases')} cases in {total('seconds'):.1f} s of CPU: {total('failed')} failed, "
        f"{total('judged_in_float64')} passed by float64, {total('refused_by_cpu')} more refused "
        f"by the CPU. Checks: {total('is_new_failure')} newly fail, "
        f"{total('is_new_pass')} newly pass."
    )
