"""The conformance harness finds the faults that it is there to find."""

import os
import time

import pytest
import torch

from tests.conformance import known_failures, manual, results
from tests.conformance.execute import Settings, run_subject
from tests.conformance.pool import WorkerLost, run_tasks
from tests.conformance.subject import Backward, Case, Subject

VALUES = torch.arange(1.0, 7.0).view(2, 3).requires_grad_()


def run_planted(on_device, on_cpu=lambda x: x * 2, check="forward", judge=None):
    """The outcome of a sound case and of one that is another function on the device."""

    def run(function, place):
        x = place(VALUES, grad=check == "grad")
        result = function(x) if x.device.type == "tpu" else on_cpu(x)
        return Backward.of(result, x) if check == "grad" else {"result": result}

    sound = Case(check, 0, lambda: "sound", lambda place: run(on_cpu, place))
    planted = Case(check, 1, lambda: "planted", lambda place: run(on_device, place))
    subject = Subject("planted", {torch.float32}, lambda *_: [sound, planted])
    return run_subject(subject, torch.float32, Settings("ops", (judge or check,)))[0]


@pytest.mark.parametrize(
    ("on_device", "options", "message"),
    [
        (lambda x: x * 2.0001, {}, "differs in 6 of 6"),
        (lambda x: x * torch.nan, {}, "it is nan"),
        (lambda x: x.double() * 2, {}, "is float64[2, 3], not float32[2, 3]"),
        (lambda x: x[None] * 2, {}, "is float32[1, 2, 3]"),
        (lambda x: x.cpu() * 2, {}, "on the CPU"),
        (lambda x: x.view(5), {}, "RuntimeError"),
        (lambda x: x[torch.tensor([0, 2], device="tpu")], {}, "IndexError"),
        (lambda x: x.t().contiguous().t() * 2, {"judge": "strides"}, "[1, 2]"),
        (lambda x: x + x.detach(), {"check": "grad"}, "[gradient][0] differs"),
        (lambda x: x, {"on_cpu": lambda x: x[2], "check": "errors"}, "no error"),
        (lambda x: x.view(5), {"on_cpu": lambda x: x[2], "check": "errors"}, "raises IndexError"),
    ],
)
def test_blames_the_faulty_case(on_device, options, message):
    outcome = run_planted(on_device, **options)
    assert (outcome.cases, outcome.failed) == (2, 1)
    assert outcome.faults[0].startswith("#1 planted: ")
    assert message in outcome.faults[0]


def test_the_cpus_own_error_is_allowed_up_to_a_limit():
    def cancelling(large):
        return lambda x: (x / 7 + large) - large

    slight, gross = (run_planted(lambda x: x / 7, cancelling(large)) for large in (4e3, 4e6))
    assert (slight.failed, slight.judged_in_float64) == (0, 1)
    assert gross.failed == 1


@pytest.mark.usefixtures("allow_fallback")
@pytest.mark.filterwarnings("ignore:.*planted::twice")
def test_a_fallback_is_found():
    with torch.library._scoped_library("planted", "DEF") as library:
        library.define("twice(Tensor x) -> Tensor")
        library.impl("twice", lambda x: x * 2, "CPU")
        outcome = run_planted(torch.ops.planted.twice, judge="fallback")
    assert outcome.faults == ["planted::twice"]


def test_a_known_failure_must_fail(monkeypatch):
    known = known_failures.Known("planted", "*", "forward", "It is planted.")
    monkeypatch.setattr(known_failures, "KNOWN_FAILURES", [known])
    assert not run_planted(lambda x: x * 3).is_new_failure
    assert run_planted(lambda x: x * 2).is_new_pass


def test_a_later_outcome_replaces_a_saved_one(tmp_path):
    failing, passing = run_planted(lambda x: x * 3), run_planted(lambda x: x * 2)
    results.append(tmp_path / "first", [failing])
    results.append(tmp_path / "second", [passing])
    assert results.load([tmp_path / "first"]) == {failing.key: failing}
    assert results.load([tmp_path / "first", tmp_path / "second"]) == {passing.key: passing}


def test_workers_may_crash_or_hang():
    tasks = [lambda: os._exit(9), lambda: 1, lambda: time.sleep(600), lambda: 2]
    found = [result for _, result in run_tasks(lambda task: task(), tasks, 1, timeout=3)]
    assert found[1::2] == [1, 2]
    assert all(isinstance(result, WorkerLost) for result in found[::2])
    assert "status 9" in str(found[0])
    assert "out of time" in str(found[2])


def test_a_sweep_without_libtpu_keeps_the_tpu_rows_and_says_so(tmp_path):
    def write(**cases):
        outcomes = [results.Outcome("ops", "add", "bool", *each) for each in cases.items()]
        manual.write_op_table(page := tmp_path / "ops.md", outcomes)
        text = page.read_text()
        rows = (line.split(" | ") for line in text.splitlines() if line.startswith("| ops |"))
        return [(row[2], int(row[4])) for row in rows], "an earlier sweep" in text

    assert write(forward=1) == ([("forward", 1)], False)
    assert write(forward=2, tpu=3) == ([("forward", 2), ("tpu", 3)], False)
    assert write(forward=4) == ([("forward", 4), ("tpu", 3)], True)
    assert write(forward=5, tpu=6) == ([("forward", 5), ("tpu", 6)], False)
