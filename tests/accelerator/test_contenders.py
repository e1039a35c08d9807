"""What only the sizes and settings for an accelerator reach, tried at sizes that run here."""

import json

import pytest
import torch

from bench import workloads
from bench.accelerator import ROOT, contender

pytestmark = [pytest.mark.slow, pytest.mark.not_strict]


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("transformer", {"layers": 1, "width": 512, "batch": 2, "length": 24}),
        ("llama", {"layers": 1, "width": 768, "vocabulary": 100, "batch": 3, "length": 8}),
        ("cnn", {"batch": 3, "side": 20}),
        ("bert", {"layers": 1, "batch": 5}),
        ("decode", {"layers": 1, "batch": 3}),
        ("chain", {"size": 32, "repeats": 3}),
        ("experts", {"layers": 1, "width": 128, "batch": 3, "length": 8}),
        ("vit", {"layers": 1, "width": 64, "batch": 3, "side": 16}),
        pytest.param("depthwise", {"batch": 6, "side": 32}, marks=pytest.mark.slow),
        pytest.param("unet", {"batch": 1, "side": 8}, marks=pytest.mark.slow),
        ("lstm", {"layers": 2, "width": 16, "batch": 3, "length": 5}),
    ],
)
def test_a_twin_follows_its_workloads_sizes(name, sizes):
    from bench import twins

    twin = twins.build(name, workloads.build(name, **sizes))
    step = workloads.start(workloads.build(name, **sizes), "cpu")
    tolerance = 3e-2 if name == "llama" else 1e-4
    for _ in range(2):
        assert twin.step() == pytest.approx(step(), rel=tolerance)


def test_a_batch_that_stays_on_the_device_gives_the_same_losses(run_script):
    script = """
        import json
        from bench.accelerator import contender

        contender.MAX_UPLOADED_BYTES, contender.ROUNDS = 0, 1
        names = ("cpu:eager", "ours:fused", "jax:jit")
        print(json.dumps([contender.measure("mlp", name, "cpu", {})["losses"] for name in names]))
    """
    eager, *others = json.loads(run_script(script, PYTHONPATH=ROOT).stdout)
    assert others == [pytest.approx(eager, rel=1e-4)] * 2


@pytest.mark.parametrize(
    ("platform", "precision"), [("cpu", "HIGHEST"), ("cuda", "HIGH"), ("tpu", "DEFAULT")]
)
def test_we_and_jax_ask_xla_for_the_same_precision(platform, precision):
    from bench import twins

    ours, theirs = contender.PRECISIONS[platform]
    text = twins.build("mlp", workloads.build("mlp")).stablehlo_for_tpu(theirs)
    assert f"precision = [{precision}, {precision}]" in text
    x = torch.ones(64, 64).to("tpu")
    with torch.tpu.precision(ours), torch.tpu.capture() as programs:
        (x @ x).cpu()
    assert f"precision {precision}>" in programs[-1].stablehlo()
