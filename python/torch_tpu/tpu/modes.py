"""How ops run: the eager modes, NaN checks and matmul precision."""

import enum
from typing import NamedTuple

import torch

from torch_tpu import _core
from torch_tpu._startup import _runtime, _settings
from torch_tpu.tpu._scoped import Scoped


class EagerMode(enum.StrEnum):
    """Where pending work is cut into programs. The long names are Google's."""

    DEFER_NEVER_AND_LAUNCH_BLOCKING = "debug"
    DEFER_NEVER = "strict"
    DEFER_AND_FUSE = "fused"

    DEBUG = "debug"  # one op at a time, waiting for each
    STRICT = "strict"  # one op at a time
    FUSED = "fused"  # whole steps


class Precision(enum.StrEnum):
    """Google's names for the values of torch.set_float32_matmul_precision."""

    DEFAULT = "medium"
    HIGH = "high"
    HIGHEST = "highest"


class _NanChecks(NamedTuple):
    on_device: bool
    anomaly_mode: bool
    anomaly_mode_checks: bool


def get_eager_mode() -> EagerMode:
    _runtime.configure()
    return EagerMode(_core.mode())


def _apply_eager_mode(mode: EagerMode) -> None:
    _core.set_mode(mode)


def set_eager_mode(mode: EagerMode | str) -> Scoped[EagerMode]:
    """Changes the mode for all threads at once. In a `with`, the old mode returns at the end."""
    if not isinstance(mode, str):
        raise TypeError(f"The eager mode must be an EagerMode or a str, not {type(mode).__name__}.")
    chosen = EagerMode(_settings.parse_mode(mode, "The eager mode"))
    return Scoped(get_eager_mode, _apply_eager_mode, chosen)


def _get_nan_checks() -> _NanChecks:
    _runtime.configure()
    return _NanChecks(
        _core.call("tt_check_nans"),
        torch.is_anomaly_enabled(),
        torch.is_anomaly_check_nan_enabled(),
    )


def _apply_nan_checks(checks: _NanChecks) -> None:
    torch.set_anomaly_enabled(checks.anomaly_mode, checks.anomaly_mode_checks)
    _core.check("tt_set_check_nans", checks.on_device)
    if checks.on_device:
        _runtime.keep_forward_tracebacks()


def check_nans(enabled: bool = True) -> Scoped[_NanChecks]:
    """Raises at the first op that makes a NaN, forward or backward. Ops run one at a time."""
    return Scoped(_get_nan_checks, _apply_nan_checks, _get_nan_checks()._replace(on_device=enabled))


def precision(level: Precision | str) -> Scoped[str]:
    """torch.set_float32_matmul_precision, for use in a `with`."""
    return Scoped(
        torch.get_float32_matmul_precision,
        torch.set_float32_matmul_precision,
        Precision(level).value,
    )
