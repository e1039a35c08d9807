"""Runs one subject in one dtype.

Compiles cost far more than anything else, so many cases are recorded before the first is read, and
become one program. They run one at a time only to find which of them raised.
"""

import collections
import contextlib
import dataclasses
import functools
import random
import time
import zlib

import torch
from torch.utils._pytree import tree_map_only

from . import compare
from .placement import Placement
from .results import Outcome
from .subject import COSTLY_FORMS, FORMS, Backward, dtype_name, tensors_in
from .tolerances import tolerance

TPU_TARGET = "v6e-1"

# Beyond this, compile time grows faster than the program.
_SAMPLES_PER_PROGRAM = 48

# Cases that run alone compile alone, so a check gives up after this many of them have failed.
_MAX_LONE_FAILURES = 2


@dataclasses.dataclass(frozen=True)
class Settings:
    database: str
    checks: tuple
    device: str = "tpu"
    samples: int | None = None  # how many to pick at random for each subject, or all
    indices: tuple = ()  # which to pick
    seed: int = 0


def run_subject(subject, dtype, settings):
    """Returns an Outcome for each check."""
    started = time.process_time()
    run = _Run(subject, dtype, settings)
    run.check_all()
    outcomes = [run.outcomes[check] for check in settings.checks]
    outcomes[0].seconds = round(time.process_time() - started, 3)
    return outcomes


def _attempt(function, *args):
    try:
        return function(*args)
    except Exception as error:
        return error.with_traceback(None)  # Its frames would keep tensors alive, to be computed.


def _gradients(passes):
    """Runs the passes as one, because the device takes each backward for the end of a step."""
    outputs = [output for each in passes for output in each.outputs]
    inputs = [tensor for each in passes for tensor in each.inputs]
    cotangents = [cotangent for each in passes for cotangent in each.cotangents]
    found = [None] * len(inputs)
    if outputs and inputs:
        found = torch.autograd.grad(outputs, inputs, cotangents, allow_unused=True)
    remaining = iter(found)
    return [{"gradient": [next(remaining) for _ in each.inputs]} for each in passes]


def _compute(case, place):
    results = case.run(place)
    return _gradients([results])[0] if isinstance(results, Backward) else results


def _to_host(results):
    if isinstance(results, Exception):
        return results
    return tree_map_only(torch.Tensor, lambda tensor: tensor.detach().cpu(), results)


@dataclasses.dataclass
class _Trial:
    """A case, with what the CPU and the device made of it: results, or an exception."""

    case: object
    expected: object
    is_random: bool
    actual: object = None

    @property
    def has_raised(self):
        return isinstance(self.actual, Exception)


class _Run:
    def __init__(self, subject, dtype, settings):
        self._subject = subject
        self._dtype = dtype
        self._settings = settings
        self._has_tpu = settings.device == "tpu"
        self._lone_failures = collections.Counter()
        self._is_whole = True
        self._tolerance = functools.cache(functools.partial(tolerance, subject, dtype))
        key = settings.database, subject.name, dtype_name(dtype)
        self._seed = zlib.crc32(repr((key, settings.seed)).encode())
        checks = {"forward", *settings.checks}
        self.outcomes = {check: Outcome(*key, check) for check in checks}

    def check_all(self):
        trials = self._prepare()
        samples = sorted({trial.case.sample for trial in trials})
        for start in range(0, len(samples), _SAMPLES_PER_PROGRAM):
            chosen = samples[start : start + _SAMPLES_PER_PROGRAM]
            self._check_batch([trial for trial in trials if trial.case.sample in chosen])
        if trials and "fallback" in self.outcomes:
            names = sorted({name for each in self.outcomes.values() for name in each.fallbacks})
            self.outcomes["fallback"].add(" ".join(names) or None)
        for outcome in self.outcomes.values():
            outcome.is_whole = self._is_whole

    def _check_batch(self, trials):
        together = [trial for trial in trials if not isinstance(trial.expected, Exception)]
        with self._compiling_for_tpu():
            self._record(together)
        for trial in together:
            if not trial.has_raised:
                self._read(trial)
        raised = [(trial.case, trial.actual) for trial in together if trial.has_raised]
        for trial in trials:
            check = trial.case.check
            if trial.actual is not None and not trial.has_raised:
                self._judge(trial)
            elif self._lone_failures[check] < _MAX_LONE_FAILURES or check == "errors":
                self._run_alone(trial)
                self._lone_failures[check] += not self._judge(trial)
        if raised and not any(trial.has_raised for trial in together):
            case, error = raised[0]
            self._note(case.check, case, f"only among other cases, {compare.describe_error(error)}")

    def _note(self, check, case, fault):
        self.outcomes[check].add(fault and f"#{case.sample} {case.describe()[:300]}: {fault}")

    def _pick(self, samples):
        numbered = list(enumerate(samples))
        picked = numbered
        if self._settings.indices:
            picked = [pair for pair in numbered if pair[0] in self._settings.indices]
        elif self._settings.samples is not None and self._settings.samples < len(numbered):
            picked = random.Random(self._seed).sample(numbered, self._settings.samples)
        self._is_whole = len(picked) == len(numbered)
        return picked

    def _prepare(self):
        """Makes the cases and runs them on the CPU."""
        checks = set(self._settings.checks)
        if "strides" in checks or checks.isdisjoint({*FORMS, *COSTLY_FORMS}):
            checks.add("forward")
        random.seed(self._seed)
        torch.manual_seed(self._seed)
        trials = []
        place = Placement("cpu")
        for case in self._subject.make_cases(self._dtype, checks, self._pick):
            before = torch.get_rng_state()
            expected = _attempt(_compute, case, place)
            is_random = not torch.equal(before, torch.get_rng_state())
            if isinstance(expected, Exception) and not case.compares_errors:
                self.outcomes[case.check].refused_by_cpu += 1
            else:
                trials.append(_Trial(case, expected, is_random))
        return trials

    @contextlib.contextmanager
    def _compiling_for_tpu(self):
        if "tpu" not in self.outcomes or not self._has_tpu:
            yield
            return
        try:
            with torch.tpu.capture() as programs:
                yield
            for program in programs:
                program.compile_for(TPU_TARGET)
                self.outcomes["tpu"].add(None)
        except Exception as error:
            self.outcomes["tpu"].add(compare.describe_error(error))

    @contextlib.contextmanager
    def _counting_fallbacks(self, check):
        if self._has_tpu:
            torch.tpu.reset_stats()
        yield
        if self._has_tpu:
            self.outcomes[check].add_fallbacks(torch.tpu.stats()["fallbacks"])

    def _record(self, trials):
        place = Placement(self._settings.device)
        for trial in trials:
            with self._counting_fallbacks(trial.case.check):
                trial.actual = _attempt(trial.case.run, place)
        waiting = [trial for trial in trials if isinstance(trial.actual, Backward)]
        if waiting:
            with self._counting_fallbacks(waiting[0].case.check):
                found = _attempt(_gradients, [trial.actual for trial in waiting])
            for index, trial in enumerate(waiting):
                trial.actual = found if isinstance(found, Exception) else found[index]
        failure = _attempt(self._synchronize)
        for trial in trials if failure else ():
            trial.actual = failure

    def _synchronize(self):
        if self._has_tpu:
            torch.tpu.synchronize()

    def _run_alone(self, trial):
        with self._counting_fallbacks(trial.case.check):
            trial.actual = _attempt(_compute, trial.case, Placement(self._settings.device))
        trial.actual = _attempt(self._synchronize) or trial.actual
        if not trial.has_raised:
            self._read(trial)

    def _read(self, trial):
        """Judges what is lost on the way to the host, and then reads."""
        has_layout = trial.case.check in ("forward", "noncontiguous")
        if has_layout and "strides" in self.outcomes and not isinstance(trial.expected, Exception):
            ours, theirs = compare.layout(trial.actual), compare.layout(trial.expected)
            fault = None if ours == theirs else f"{trial.case.check} gives {ours}, not {theirs}"
            self._note("strides", trial.case, fault)
        devices = {tensor.device.type for tensor in tensors_in(trial.actual.get("result"))}
        if devices == {"cpu"} and self._has_tpu and self._subject.name not in ("cpu", "to"):
            trial.actual = AssertionError("the result is on the CPU")
        trial.actual = _attempt(_to_host, trial.actual)

    def _judge(self, trial):
        fault = _attempt(self._fault, trial)
        if isinstance(fault, Exception):
            fault = f"comparing raised {compare.describe_error(fault)}"
        self._note(trial.case.check, trial.case, fault)
        return fault is None

    def _fault(self, trial):
        case, actual, expected = trial.case, trial.actual, _to_host(trial.expected)
        if isinstance(expected, Exception):
            return compare.error_fault(actual, expected)
        if isinstance(actual, Exception):
            return compare.describe_error(actual)
        fault = compare.metadata_fault(actual, expected)
        if fault or trial.is_random or not case.has_values:
            return fault
        canonical = case.canonical or (lambda results: results)
        actual, expected = canonical(actual), canonical(expected)
        fault = compare.value_fault(actual, expected, self._tolerance)
        if fault is None:
            return None
        exact = _attempt(lambda: canonical(_to_host(_compute(case, Placement("cpu", widen=True)))))
        if isinstance(exact, Exception):
            return fault
        fault = compare.value_fault(actual, expected, self._tolerance, exact)
        self.outcomes[case.check].judged_in_float64 += fault is None
        return fault
