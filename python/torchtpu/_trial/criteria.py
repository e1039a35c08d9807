"""What a pilot must show, from a TOML file that is written beforehand. See docs/check.md."""

import dataclasses
import difflib
import math
import tomllib
from pathlib import Path
from typing import Any

from torch_tpu import _core
from torchtpu._trial import TrialError

_SECTIONS = {
    "": ("target",),
    "parity": ("tolerance", "allow_fallbacks"),
    "memory": ("max_fraction", "max_gib"),
    "speed": ("min_examples_per_second", "min_speedup", "max_p95_seconds", "max_compile_seconds"),
    "cost": ("tpu_per_hour", "baseline_per_hour", "max_per_million_examples"),
}
_PATHS = {
    f"{section}.{key}".lstrip("."): key for section, keys in _SECTIONS.items() for key in keys
}


@dataclasses.dataclass(frozen=True)
class Criteria:
    target: str = "v6e-1"
    tolerance: float | None = None  # by default it follows the narrowest dtype
    allow_fallbacks: bool = True
    max_fraction: float = 1.0
    max_gib: float | None = None
    min_examples_per_second: float | None = None
    min_speedup: float | None = None
    max_p95_seconds: float | None = None
    max_compile_seconds: float | None = None
    tpu_per_hour: float | None = None
    baseline_per_hour: float | None = None
    max_per_million_examples: float | None = None


def read(path: Path) -> Criteria:
    try:
        data = path.read_bytes()
        is_utf16 = data.startswith((b"\xff\xfe", b"\xfe\xff"))  # as PowerShell writes
        table = tomllib.loads(data.decode("utf-16" if is_utf16 else "utf-8-sig"))
        criteria = Criteria(**dict(_checked(*pair) for pair in _flat(table).items()))
        if criteria.max_per_million_examples and not criteria.tpu_per_hour:
            raise ValueError("cost.max_per_million_examples needs cost.tpu_per_hour")
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise TrialError(f"the criteria file {path} is faulty: {cause}") from None
    return criteria


def _flat(table: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in table.items():
        path = prefix + key.strip().lower().replace("-", "_")
        flat |= _flat(value, f"{path}.") if isinstance(value, dict) else {path: value}
    return flat


def _checked(path: str, value: Any) -> tuple[str, Any]:
    if path not in _PATHS:
        close = difflib.get_close_matches(path, _PATHS, n=1)
        hint = f"Did you mean {close[0]}?" if close else f"The criteria are {', '.join(_PATHS)}."
        raise ValueError(f"{path} is not a criterion. {hint}")
    key = _PATHS[path]
    if key == "target":
        return key, _core.describe_target(str(value)).name
    if key == "allow_fallbacks":
        is_valid, wanted = isinstance(value, bool), "true or false"
    else:
        most = 1 if key == "max_fraction" else math.inf
        is_valid = type(value) in (int, float) and 0 < value <= most and math.isfinite(value)
        wanted = "a number above 0" + (" and at most 1" if key == "max_fraction" else "")
    if not is_valid:
        raise ValueError(f"{path} should be {wanted}, not {value!r}")
    return key, value
