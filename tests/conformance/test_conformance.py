"""A seeded slice of PyTorch's three databases. `make conformance` runs them whole."""

import pathlib
import subprocess
import sys

import pytest

SLICES = [
    "--samples 3 --part 1/2",
    "--samples 3 --part 2/2",
    "--samples 2 --part 1/4 --dtypes bfloat16",
    "--samples 2 --part 2/4 --dtypes int64,bool",
    "--samples 1 --part 3/24 --dtypes float64,float16,complex64,uint8",
    pytest.param(
        "--samples 1 --part 4/24 --dtypes float32,bfloat16,int64 --checks forward,grad,tpu",
        marks=pytest.mark.libtpu,
    ),
    "--samples 2 --part 5/24 --optimize",
    "--samples 1 --databases modules",
    "--samples 3 --databases optimizers",
]


@pytest.mark.slow
@pytest.mark.parametrize("arguments", SLICES)
@pytest.mark.usefixtures("allow_fallback")  # The sweep has a check of its own for that.
def test_slice(arguments):
    sweep = subprocess.run(
        [sys.executable, "-m", "tests.conformance", *arguments.split()],
        cwd=pathlib.Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert sweep.returncode == 0, sweep.stdout + sweep.stderr
