"""The published measurements, and what `torchtpu check` estimates for each."""

import dataclasses
import functools
import json
from pathlib import Path
from typing import Any

from torch_tpu import _core
from torchtpu._trial import Report, check, jobs
from torchtpu._trial.inside.pricing import ROUND_TRIP_SECONDS

Row = dict[str, Any]

_HERE = Path(__file__).parent
_GROUPS = {
    "grouped_matmul": "grouped",
    "collective": "collective",
    "train": "step",
    "serve": "decoding",
    "memory": "memory",
}


@dataclasses.dataclass(frozen=True)
class Comparison:
    row: Row
    estimate: float
    fits: bool

    @property
    def measurement(self) -> float:
        return float(self.row.get("bytes") or self.row["seconds"])

    @property
    def ratio(self) -> float:
        return self.estimate / self.measurement

    @property
    def group(self) -> str:
        return (
            "step"
            if self.row.get("direction") == "train_step"
            else _GROUPS.get(self.row["kind"], "kernel")
        )


@functools.cache
def published() -> dict[int, Row]:
    return {row["id"]: row for row in json.loads((_HERE / "published.json").read_text())}


def _target_of(row: Row) -> str:
    """The smallest slice of its chip that has its devices."""
    slices = row.get("slices", 1)
    enough = (
        x for x in _core.targets() if x.chip == row["chip"] and x.devices * slices >= row["devices"]
    )
    return f"{slices}x{next(enough).name}"


def _script_of(row: Row) -> str:
    if row.get("direction") == "train_step":
        return "flux"
    return (
        "experts"
        if row.get("moe")
        else {"train": "training", "serve": "decoding"}.get(row["kind"], "kernel")
    )


@functools.cache
def _checked(number: int) -> Report:
    row = published()[number]
    script = jobs.Script(_HERE / "scripts" / f"{_script_of(row)}.py", [json.dumps(row)], 3, 600)
    return check.examine(script, [_target_of(row)], shapes_only=True, may_compile=False)


def compare(row: Row) -> Comparison:
    report = _checked(row.get("same_run_as", row["id"]))
    if row["kind"] == "memory":
        figure = report["state_bytes" if row["measure"] == "state_after_init" else "peak_bytes"]
    else:
        figure = report["step_seconds"] + ROUND_TRIP_SECONDS * (row.get("timing") == "host")
    return Comparison(row, figure, report["fits"])
