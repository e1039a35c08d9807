from pathlib import Path

import pytest

from tests.ecosystem import examples

pytestmark = pytest.mark.long

TWINS = Path(__file__).with_name("titan_twins.py")
STRATEGIES = {"FSDP2": "data_parallel_shard_degree", "TP": "tensor_parallel_degree"}


def model_words(name):
    return ["--module", name, "--config", f"{name}_debugmodel"]


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("name", ["llama3", "qwen3"])
def test_its_trainer_follows_the_cpu(name, strategy, tmp_path):
    words = [
        *model_words(name),
        f"--parallelism.{STRATEGIES[strategy]}",
        2,
        "--training.mixed_precision_param",
        "float32",
    ]
    outputs = (
        examples.output_of(tmp_path, TWINS, *words, on_cpu=x, ranks=2) for x in (False, True)
    )
    ours, expected = (examples.results_in(output)[0] for output in outputs)
    assert len(ours["losses"]) == 5 and ours["losses"] == pytest.approx(
        expected["losses"], rel=1e-4
    )
    # A promotion is a compile too, so only a run without them shows that the steps are alike.
    output = examples.output_of(
        tmp_path, TWINS, *words, ranks=2, TORCH_TPU_DISABLE="blocks,quick_compiles"
    )
    steady = examples.results_in(output)[0]
    assert steady["losses"] == pytest.approx(expected["losses"], rel=1e-4)
    assert steady["compiles"][-1] == steady["compiles"][2] > expected["compiles"][-1] == 0


@pytest.mark.libtpu
def test_its_step_compiles_for_a_tpu(tmp_path):
    examples.check_for("v6e-4", tmp_path, "torchtitan_debug.py", *model_words("llama3"))
