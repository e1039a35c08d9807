"""TorchTitan's trainer on mixtures of 32 experts, against one process on the CPU."""

import functools
from pathlib import Path

import pytest

from tests.ecosystem import examples

pytestmark = pytest.mark.long

SCRIPT = Path(__file__).with_name("titan_experts.py")
# TorchTitan refuses its own all-to-all on any device unless CUDA graphs are off.
OPTIONS = ["--training.mixed_precision_param", "float32", "--training.disable_cuda_graphs"]
# A promotion is a compile too, so only a run without them shows that the steps are alike.
STEADY = {"TORCH_TPU_DISABLE": "blocks,quick_compiles"}


def train(folder, family, ranks, *words, **options):
    """Gives each rank's losses and compiles, and each rank's reads."""
    spread = ["--parallelism.expert_parallel_degree", ranks]
    output = examples.output_of(
        folder, SCRIPT, family, *OPTIONS, *spread, *words, ranks=ranks, **options
    )
    results = examples.results_in(output)
    return [x for x in results if "losses" in x], [x["reads"] for x in results if "reads" in x]


@pytest.fixture(scope="module")
def losses_on_the_cpu(tmp_path_factory):
    @functools.cache
    def run(family):
        return train(tmp_path_factory.mktemp(family), family, 1, on_cpu=True)[0][0]["losses"]

    return run


@pytest.mark.parametrize(
    ("family", "ranks", "carrier"),
    [
        ("qwen3", 1, "gloo"),
        ("qwen3", 2, "stablehlo"),
        ("qwen3", 4, "gloo"),
        ("deepseek_v3", 2, "gloo"),
    ],
)
def test_it_follows_one_process_with_no_read(family, ranks, carrier, losses_on_the_cpu, tmp_path):
    expected = losses_on_the_cpu(family)
    results, reads = train(tmp_path, family, ranks, TORCH_TPU_COLLECTIVES=carrier, **STEADY)
    assert reads == [[0] * len(expected)] * ranks and expected[-1] < expected[0] - 0.5
    for result in results:
        assert result["losses"] == pytest.approx(expected, rel=1e-4)
        assert result["compiles"][-1] == result["compiles"][2]
