"""A JSON file of figures, by workload and then by contender."""

import json
from pathlib import Path
from typing import Any

VERSION = 1

Results = dict[str, dict[str, Any]]


def load(path: Path) -> dict[str, Results]:
    document = json.loads(path.read_text())
    if document.get("version") != VERSION:
        raise SystemExit(f"{path} is not a file of figures of version {VERSION}.")
    workloads: dict[str, Results] = document["workloads"]
    return workloads


def add(path: Path, workload: str, results: Results) -> None:
    """Replaces that workload's figures, and keeps the others."""
    workloads = (load(path) if path.exists() else {}) | {workload: results}
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"version": VERSION, "workloads": workloads}, indent=1) + "\n")
