"""A few random programs. `python -m tests.random_programs` runs as many as you like."""

import pytest
import torch

from tests.random_programs import rounding, sized
from tests.random_programs.check import find_faults
from tests.random_programs.generate import generate

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def test_a_seed_gives_one_program():
    assert generate(7) == generate(7) != generate(8)


def test_programs_in_every_mode():
    reports = list(find_faults(range(50), ["fused", "strict", "debug"]))
    assert not reports, reports[0]


@pytest.mark.not_posed  # the CPU's compiler needs a rewrite for this that a TPU's text lacks
def test_bfloat16_keeps_its_bits_on_the_way_to_another_dtype():
    reports = list(find_faults([8763, 9209, 9246], ["fused"]))
    assert not reports, reports[0]


@pytest.mark.slow
def test_more_programs_fused():
    reports = list(find_faults(range(50, 350), ["fused"]))
    assert not reports, reports[0]


@pytest.mark.parametrize(("mode_name", "count"), [("fused", 5), ("strict", 2)])
def test_programs_whose_sizes_vary(mode_name, count, set_bounds):
    set_bounds("eager")
    reports = list(sized.find_faults(range(count), [mode_name]))
    assert not reports, reports[0]


def test_programs_that_one_rounding_decides():
    reports = list(rounding.find_faults(range(9)))
    assert not reports, reports[0]


def test_such_a_program_is_one_launch_in_fused():
    """Run op by op, it would agree with Strict and show nothing."""
    with torch.tpu.capture() as programs:
        rounding.run(rounding.generate(5), "fused")
    assert len(programs) == 1
