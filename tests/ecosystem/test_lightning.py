import pytest

from tests.ecosystem import examples

pytestmark = pytest.mark.long


@pytest.mark.parametrize("words", ["--devices 1", "--devices 2", "--precision bf16-mixed"])
def test_training_follows_the_cpu(words, tmp_path):
    ours, expected = examples.on_both(tmp_path, "lightning_ddp.py", *words.split())
    assert (ours["device"], len(ours["losses"])) == ("tpu", 8)
    assert ours["losses"] == pytest.approx(
        expected["losses"], rel=1e-2 if "bf16" in words else 1e-4
    )


@pytest.mark.libtpu
def test_its_step_compiles_for_a_tpu(tmp_path):
    examples.check_for("v6e-1", tmp_path, "lightning_ddp.py")


def test_lightning_still_means_torch_xla_by_tpu():
    registry = pytest.importorskip("lightning.pytorch.accelerators").AcceleratorRegistry
    assert registry["tpu"]["accelerator"].__name__ == "XLAAccelerator"
