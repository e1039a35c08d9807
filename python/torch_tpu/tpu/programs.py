"""The programs that the device launches, and what they would cost on a TPU."""

import contextlib
import dataclasses
import weakref
from collections.abc import Callable, Iterator
from typing import NoReturn, TypeVar

import torch

from torch_tpu import _core
from torch_tpu._ops import _splices
from torch_tpu._reports import _accuracy
from torch_tpu._startup import _platform, _runtime, _settings

_T = TypeVar("_T")

TIMED_PLAIN = (
    "The compiler cannot see a tuned kernel's work, so the time is that of the plain attention "
    "and grouped products. The memory is that with the kernels."
)
_OF_WORK = (
    "flops",
    "bytes_accessed",
    "estimated_cycles",
    "estimated_seconds",
    "least_seconds",
    "matrix_seconds",
    "memory_bound_seconds",
)


@dataclasses.dataclass(frozen=True)
class Estimate:
    """An estimator's figures for one device: never measurements. None is unknown."""

    target: str
    peak_bytes: int | None
    argument_bytes: int | None
    output_bytes: int | None
    temporary_bytes: int | None
    memory_bytes: int | None  # what one device of the target has
    flops: float | None
    bytes_accessed: float | None
    estimated_cycles: float | None
    estimated_seconds: float | None
    collectives: int  # in the optimised program
    overlapped_collectives: int  # those of them that run beside computation
    least_seconds: float | None  # with unpriced work at its floor. The compiler prices no links
    matrix_seconds: float | None  # what its products would take at the chip's bfloat16 peak
    memory_bound_seconds: float | None  # in kernels that spend most of their time on HBM
    estimator: str = "compiler"  # or "cost model", which alone gives the rest
    seconds_by_kind: dict[str, float] | None = None  # products, attention, memory and links
    seconds_range: tuple[float, float] | None = None  # from its errors on published measurements


class Program:
    """What one launch ran. Programs come from capture()."""

    def __init__(self, handle: int) -> None:
        self._handle = handle
        weakref.finalize(self, _core.call, "tt_program_release", handle).atexit = False

    def __reduce__(self) -> NoReturn:
        raise TypeError("A Program cannot be copied or pickled. Keep its stablehlo() instead.")

    def stablehlo(self, target: str | None = None) -> str:
        """The program's text, for this platform or as lowered for a TPU such as "v6e-8"."""
        if target is None:
            return _core.program_text(self._handle, None)
        fitted = self._fitted_to(target)
        return _core.program_text(fitted.handle, target)

    def _fitted_to(self, target: str) -> _core.FittedProgram:
        """A training step that would not fit there recomputes, as it would on the chip."""
        check_target(target)
        return _core.FittedProgram(self._handle, target)

    def estimate(self, target: str) -> Estimate:
        """The cost model's figures, which need no libtpu. It fits if peak_bytes <= memory_bytes."""
        fitted = self._fitted_to(target)
        figures, by_kind, kernels, _ = _core.program_costs(fitted.handle, target)
        kind = _accuracy.kind_of_work(by_kind, kernels)
        return Estimate(
            target,
            **figures,
            estimator="cost model",
            seconds_by_kind=by_kind,
            seconds_range=_accuracy.likely_range(figures["least_seconds"], kind),
        )

    def compile_for(self, target: str) -> Estimate:
        """Compiles with libtpu, which needs no TPU. Raises OutOfMemoryError if it does not fit."""
        estimate, plain = compile_with_stand_in(
            lambda: self.stablehlo(target or ""), lambda text: compile_text_for(text, target)
        )
        if plain is None:
            return estimate
        _settings.say(TIMED_PLAIN)
        return dataclasses.replace(estimate, **{name: getattr(plain, name) for name in _OF_WORK})


def check_target(target: str) -> None:
    if not isinstance(target, str):
        raise TypeError(f'A target is a name such as "v6e-8", not {target!r}.')
    _core.check("tt_check_target", target.encode())


def _has_tuned_kernels(text: str) -> bool:
    return "callee = @tuned_" in text


def _plain_text(text_of: Callable[[], str]) -> str:
    with without("kernels"):
        return text_of()


def compile_or_go_plain(
    text_of: Callable[[], str], compile_text: Callable[[str], _T]
) -> tuple[_T, bool]:
    """Does without tuned kernels if one is refused, as a device does. Says whether it has any."""
    text = text_of()
    try:
        return compile_text(text), _has_tuned_kernels(text)
    except RuntimeError as error:
        is_too_large = (
            isinstance(error, torch.OutOfMemoryError) and "vmem" not in str(error).lower()
        )
        if is_too_large or not _has_tuned_kernels(text):
            raise
        reason = str(error).partition("\n")[0]
    compiled = compile_text(_plain_text(text_of))
    _settings.say(f"a program was compiled without its tuned kernels, as one was refused: {reason}")
    return compiled, False


def compile_with_stand_in(
    text_of: Callable[[], str], compile_text: Callable[[str], _T]
) -> tuple[_T, _T | None]:
    """The program, and if it has tuned kernels its plain form, whose work the compiler can see."""
    compiled, is_tuned = compile_or_go_plain(text_of, compile_text)
    if is_tuned:
        with contextlib.suppress(torch.OutOfMemoryError):  # it may fit only with the kernels
            return compiled, compile_text(_plain_text(text_of))
    return compiled, None


def compile_text_for(text: str, target: str) -> Estimate:
    libtpu = _platform.required_libtpu(target)
    try:
        return Estimate(target, **_core.compile_for(text, target, libtpu))
    except RuntimeError:
        _splices.blame(text, lambda alone: _core.compile_for(alone, target, libtpu))
        raise


@contextlib.contextmanager
def capture() -> Iterator[list[Program]]:
    """Gives a list that, after the block, has one Program for each launch in it, in order.

    Pending work is cut on entry and on exit. A large step is many launches until it has recurred,
    unless it runs inside full_compiles().
    """
    _runtime.open_device()
    programs: list[Program] = []
    handle = _core.begin_capture()
    try:
        yield programs
    finally:
        programs.extend(map(Program, _core.end_capture(handle)))


@contextlib.contextmanager
def full_compiles() -> Iterator[None]:
    """New work inside gets at once the program that it would otherwise earn by recurring."""
    with without(*_core.FIRST_TIERS):
        yield


@contextlib.contextmanager
def without(*optimizations: str) -> Iterator[None]:
    _runtime.configure()
    before = _core.disabled()
    _core.disable({*before, *optimizations})
    try:
        yield
    finally:
        _core.disable(before)
