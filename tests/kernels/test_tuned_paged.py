"""Paged attention by JAX's kernel: in a TPU's programs, and in Pallas's interpreter."""

import pytest
import torch

from tests.kernels.test_tuned_attention import counts
from tests.kernels.test_tuned_choice import calls_in
from tests.serving.test_attention import KEY_HEADS, check_ragged_steps, program_of_a_step
from torchtpu._selftest import kernels as selftest
from torchtpu._serving.attention import Cache, Scoring

pytestmark = [pytest.mark.long, pytest.mark.needs("kernels")]

# The kernel stores through a view with a mask. The interpreter's own rule for that fails.
MASKED_STORES = """
import os
os.environ["JAX_PLATFORMS"] = "cpu"
import jax.numpy as jnp
from jax._src.pallas import primitives
from jax._src.state import discharge

@discharge.register_discharge_rule(primitives.swap_p)
def store(given, _results, *flat, args_tree, **_options):
    whole, views, new, mask = args_tree.unflatten(flat)
    old = discharge.transform_array(whole, views)
    _, whole = discharge.transform_swap_array(whole, views, jnp.where(mask, new, old))
    return (whole, *[None] * (len(given) - 1)), old
"""


@pytest.mark.parametrize(("features", "stored"), [(128, torch.bfloat16), (64, torch.float8_e4m3fn)])
def test_each_chips_program_holds_the_kernel(features, stored):
    from tests.tpu_programs.verify import verify_program

    program = program_of_a_step(Cache.create(8, 16, KEY_HEADS, features, stored), features)
    for target in ("v5e-1", "v5p-8", "v6e-1", "tpu7x-8"):
        text = program.stablehlo(target)
        assert calls_in(text) == ["paged_attention"]
        assert "tpu_custom_call" in text
        assert "stablehlo.while" not in text
        verify_program(text)
    assert not calls_in(program.stablehlo("v4-8"))


@pytest.mark.parametrize(
    "case",
    [
        (torch.bfloat16, 128, Scoring(0.1, window=20, cap=2.0)),
        (torch.float8_e5m2, 64, Scoring(0.1), (2.0, 0.5)),
    ],
)
def test_the_kernel_gives_dense_attention(interpret, set_bounds, case):
    set_bounds("off")
    interpret("v6e", MASKED_STORES)
    check_ragged_steps(torch.bfloat16, *case, rooms=[128])
    tuned, refused = counts()
    assert tuned > 0 and refused == 0


def test_the_self_test_compares_the_two_forms(interpret):
    interpret("v5e", MASKED_STORES)
    finding = selftest.compare(selftest.cases(512, 256)["the same with narrow heads in float8"])
    assert (finding["tuned_kernels"], finding["refused_kernels"]) == (1, 0)


def test_a_refused_kernel_is_counted_and_said_once(interpret, set_bounds, capfd):
    set_bounds("off")
    interpret("v6e", "sys.modules['jax'] = None")
    check_ragged_steps(torch.bfloat16, torch.bfloat16, 128, Scoring(0.1))
    tuned, refused = counts()
    assert tuned == 0 and refused > 1
    assert capfd.readouterr().err.count("'paged_attention' cannot be used") == 1
