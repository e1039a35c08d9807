"""Finds the device's tests in PyTorch's files, and runs one."""

import contextlib
import dataclasses
import importlib.util
import io
import os
import sys
import unittest
import warnings
from pathlib import Path

import torch

import torch_tpu  # noqa: F401 (PyTorch makes tests for the devices that it knows at import)
from tests.quick_compiles import use_quick_compiles

# The first class that PyTorch makes is named before it has learnt the device's name.
_CLASS_ENDINGS = ("TPU", "PRIVATEUSE1")


@dataclasses.dataclass(frozen=True)
class Test:
    file: str
    name: str
    case: type[unittest.TestCase]
    cpu_case: type[unittest.TestCase] | None


@dataclasses.dataclass(frozen=True)
class Outcome:
    """`kind` is "passed", "fell back", "failed", "crashed", "skipped" or "fails on the CPU"."""

    kind: str
    detail: str = ""


def find_tests(folder: Path, file: str) -> list[Test]:
    path = folder / file
    spec = importlib.util.spec_from_file_location(path.stem, path)
    if spec is None or spec.loader is None:
        raise ImportError(f"{path} is not a Python file")
    module = sys.modules[path.stem] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    tests = []
    for class_name, case in vars(module).items():
        for ending in _CLASS_ENDINGS:
            if class_name.endswith(ending) and isinstance(case, type):
                cpu_case = getattr(module, class_name.removesuffix(ending) + "CPU", None)
                names = unittest.defaultTestLoader.getTestCaseNames(case)
                tests += [Test(file, name, case, cpu_case) for name in names]
    return tests


def _run_case(case: type[unittest.TestCase], name: str) -> Outcome:
    result = unittest.TestResult()
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        unittest.TestSuite([case(name)]).run(result)
    if faults := result.errors + result.failures:
        return Outcome("failed", faults[0][1].partition("\nTo execute this test")[0].strip())
    if result.unexpectedSuccesses:
        return Outcome("failed", "PyTorch expects it to fail, and it passed")
    if result.skipped:
        return Outcome("skipped", result.skipped[0][1])
    return Outcome("passed")


def _run_on_device(test: Test) -> Outcome:
    torch.tpu.reset_stats()
    outcome = _run_case(test.case, test.name)
    try:
        torch.tpu.synchronize()  # or a late error would be blamed on the next test
    except Exception as error:
        if outcome.kind == "passed":
            return Outcome("failed", f"after its end, {type(error).__name__}: {error}")
    if outcome.kind == "passed" and (ops := torch.tpu.stats()["fallbacks"]):
        return Outcome("fell back", " ".join(ops))
    return outcome


def run_test(test: Test) -> Outcome:
    use_quick_compiles()
    os.environ["TORCH_TPU_FALLBACK"] = "warn"
    warnings.simplefilter("ignore", torch.tpu.FallbackWarning)
    outcome = _run_on_device(test)
    if outcome.kind != "failed" or test.cpu_case is None:
        return outcome
    # A file from another release of PyTorch has tests that no device passes.
    cpu_name = test.name.replace("_tpu", "_cpu")
    if hasattr(test.cpu_case, cpu_name) and _run_case(test.cpu_case, cpu_name).kind == "failed":
        return Outcome("fails on the CPU", outcome.detail)
    return outcome
