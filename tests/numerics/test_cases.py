"""Programs on which device back ends are known to go wrong, and their neighbours."""

import functools
import gc

import pytest
import torch
from torch.utils._pytree import tree_flatten

from tests.numerics import cases, neighbours

CASES = {
    name.removeprefix("case_"): case
    for module in (cases, neighbours)
    for name, case in vars(module).items()
    if name.startswith("case_")
}


@functools.cache
def result_on_cpu(name):
    return CASES[name]("cpu")


# The CPU's compiler needs a rewrite for this one that a TPU's text lacks.
MARKS = {"storage_written_from_itself": pytest.mark.not_posed}


@pytest.mark.parametrize("name", [pytest.param(name, marks=MARKS.get(name, ())) for name in CASES])
def test_gives_the_cpus_result(name, mode):
    expected, expected_structure = tree_flatten(result_on_cpu(name))
    actual, structure = tree_flatten(CASES[name]("tpu"))
    assert structure == expected_structure
    for ours, theirs in zip(actual, expected, strict=True):
        if isinstance(theirs, torch.Tensor):
            torch.testing.assert_close(ours.cpu(), theirs, equal_nan=True)
        else:
            assert ours == theirs


@pytest.mark.parametrize(
    ("name", "most_programs"),
    [
        ("random_loop", 1),
        ("lr_schedule", 4),
        ("accumulation_without_reads", 8),
        ("changing_scalars", 2),
        ("moving_window", 2),
        ("average_without_reads", 4),
    ],
)
def test_loop_settles_on_a_few_programs(name, most_programs):
    with torch.tpu.set_eager_mode("fused"), torch.tpu.capture() as programs:
        CASES[name]("tpu")
    assert len({program.stablehlo() for program in programs}) <= most_programs


@pytest.mark.parametrize(
    "name", ["random_loop", "lr_schedule", "greedy_decoding", "accumulation_without_reads"]
)
def test_loop_run_again_compiles_nothing_and_keeps_nothing(name, mode):
    def run():
        CASES[name]("tpu")
        torch.tpu.synchronize()
        gc.collect()
        return torch.tpu.stats()["compiles"], torch.tpu.memory_allocated()

    run()
    assert run() == run()
