"""The one report that all stages write into. It holds figures; verdicts.py judges them."""

import dataclasses
import json
from pathlib import Path
from typing import Any

FORMAT_VERSION = 1
FIGURES, PAGE, LOG = "report.json", "report.md", "log.txt"
_SET_ASIDE = "previous.json"

Figures = dict[str, Any]  # what one process measured, and its "failure" if it had one


@dataclasses.dataclass
class Report:
    machine: dict[str, Any] = dataclasses.field(default_factory=dict)
    stages: dict[str, Figures] = dataclasses.field(default_factory=dict)
    demo: dict[str, Figures] = dataclasses.field(default_factory=dict)  # by device
    selftest: Figures = dataclasses.field(default_factory=dict)
    sizes: dict[str, dict[str, int]] = dataclasses.field(default_factory=dict)  # by workload
    workloads: dict[str, dict[str, Figures]] = dataclasses.field(default_factory=dict)

    @property
    def stock_device(self) -> str:
        """That of the machine's own PyTorch, which has no back end for a TPU."""
        return "cuda" if self.machine.get("platform") == "cuda" else "cpu"

    @property
    def peers(self) -> tuple[str, str, str]:
        return f"{self.stock_device}:eager", f"{self.stock_device}:inductor", "jax:jit"

    def is_from_another(self, machine: dict[str, Any]) -> bool:
        facts = ("platform", "name", "versions")
        return bool(self.machine) and any(self.machine[fact] != machine[fact] for fact in facts)


def load(folder: Path) -> Report:
    path = folder / FIGURES
    if not path.exists():
        return Report()
    try:
        document = json.loads(path.read_text())
        if document.pop("format") == FORMAT_VERSION:
            return Report(**document)
    except (ValueError, KeyError, TypeError, AttributeError):
        pass
    raise SystemExit(f"{path} is not a report of format {FORMAT_VERSION}. Name another --output.")


def save(report: Report, folder: Path) -> None:
    """A run that is killed leaves the last whole report."""
    document = {"format": FORMAT_VERSION, **dataclasses.asdict(report)}
    partial = folder / f"{FIGURES}.partial"
    partial.write_text(json.dumps(document, indent=1) + "\n")
    partial.replace(folder / FIGURES)


def set_aside(folder: Path) -> None:
    if (folder / FIGURES).exists():
        (folder / FIGURES).replace(folder / _SET_ASIDE)
        print(f"Starting a new report. The last is now {folder / _SET_ASIDE}")
