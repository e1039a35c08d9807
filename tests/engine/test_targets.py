"""Programs as text, and what the TPU compiler makes of them."""

import functools

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from bench import tpu as bench_tpu
from bench import workloads

TARGETS = ("v5e-1", "v6e-1", "tpu7x-8")


def captured(compute):
    with torch.tpu.capture() as programs:
        kept = compute()
    del kept
    return programs


def test_capture_lists_each_launch_in_order():
    x = torch.randn(4).to("tpu")
    before = x.cos()
    with torch.tpu.capture() as programs:
        x.tanh().cpu()
        after = before.exp()
    first, second = (program.stablehlo() for program in programs)
    assert "stablehlo.tanh" in first
    assert "stablehlo.exponential" in second
    assert "cosine" not in first + second
    torch.testing.assert_close(after.cpu(), x.cpu().cos().exp())


@pytest.mark.parametrize(
    ("setting", "emitted"), [("high", "HIGH"), ("medium", "DEFAULT"), ("highest", "HIGHEST")]
)
def test_matmul_precision_follows_pytorch(setting, emitted):
    x = torch.randn(8, 8).to("tpu")
    torch.set_float32_matmul_precision(setting)
    try:
        (program,) = captured(lambda: x @ x)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert f"precision {emitted}>" in program.stablehlo("v6e-1")


@pytest.mark.not_strict
@pytest.mark.libtpu
def test_an_estimate_counts_the_work():
    x = torch.empty(512, 512).to("tpu")
    (program,) = captured(lambda: x @ x)
    estimate = program.compile_for("v6e-1")
    assert estimate.flops >= 2 * 512**3
    assert estimate.peak_bytes >= 2 * x.nbytes
    assert estimate.estimated_cycles > 0
    assert estimate.estimated_seconds > 0


def test_an_unknown_target_lists_the_right_ones():
    (program,) = captured(lambda: torch.ones(2, device="tpu"))
    with pytest.raises(ValueError, match="v6e"):
        program.stablehlo("h100")


def check_compiles(name, mode, targets):
    with torch.tpu.set_eager_mode(mode):
        step = workloads.prepare(name, "tpu")
        programs = captured(lambda: [step() for _ in range(3)])
    distinct = {program.stablehlo(): program for program in programs}
    assert distinct
    for target in targets:
        for program in distinct.values():
            assert program.compile_for(target).peak_bytes > 0


@pytest.mark.not_strict
@pytest.mark.parametrize("name", ["adds", "mlp"])
@pytest.mark.libtpu
def test_small_benchmark_programs_compile_for_tpus(name):
    check_compiles(name, "fused", TARGETS)


@pytest.mark.not_strict
@pytest.mark.not_posed
@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "sizes", "cycles", "mebibytes"),
    [
        ("mlp", {}, 24_397, 1.99),
        ("chain", {"size": 1024}, 24_031, 9.24),
        ("transformer", {"layers": 1, "batch": 2}, 228_240, 26.29),
    ],
)
@pytest.mark.libtpu
def test_the_tpu_compilers_figures_do_not_regress(name, sizes, cycles, mebibytes, no_garbage):
    """They repeat exactly for the pinned libtpu. Lower them here when a change improves them."""
    check_score(bench_tpu.by_compiler, name, sizes, cycles, mebibytes)


@pytest.mark.not_strict
@pytest.mark.not_posed
@pytest.mark.needs("rewrites")
@pytest.mark.parametrize(
    ("name", "sizes", "cycles", "mebibytes"),
    [
        ("mlp", {}, 50_097, 0.12),
        ("chain", {"size": 1024}, 20_864, 8.01),
        ("transformer", {"layers": 1, "batch": 2}, 330_503, 23.71),
        ("cnn", {}, 422_664, 42.6),
    ],
)
def test_the_cost_models_figures_do_not_regress(name, sizes, cycles, mebibytes, no_garbage):
    """Lower them here when a change improves them."""
    check_score(bench_tpu.by_cost_model, name, sizes, cycles, mebibytes)


def check_score(estimate, name, sizes, cycles, mebibytes):
    with torch.tpu.precision(torch.tpu.Precision.DEFAULT):
        launches = bench_tpu.launches_of(name, "fused", **sizes)
    score = bench_tpu.score(launches, estimate(launches, "v6e-1"))
    assert (score["launches"], score["unpriced"]) == (1, 0)
    assert score["cycles"] <= 1.02 * cycles, score
    assert score["peak_bytes"] <= 1.02 * mebibytes * 2**20, score


@pytest.mark.long
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("eager_mode", ["strict", "fused"])
@pytest.mark.parametrize("name", workloads.SMALL)
@pytest.mark.libtpu
def test_every_benchmark_program_compiles_for_tpus(name, eager_mode, target):
    check_compiles(name, eager_mode, [target])


@pytest.mark.not_strict
@pytest.mark.libtpu
def test_eager_checkpointing_saves_memory_in_a_fused_step():
    def layer(x, weight):
        return ((x @ weight).tanh() @ weight.t()).tanh()

    def peak_bytes(run):
        weights = [torch.zeros(128, 4096).bfloat16().to("tpu").requires_grad_() for _ in range(4)]
        x = torch.empty(1 << 13, 128).bfloat16().to("tpu").requires_grad_()
        with torch.tpu.capture() as programs:
            for weight in weights:
                x = run(layer, x, weight)
            x.sum().backward()
            del x
        (program,) = programs
        return program.compile_for("v5e-1").peak_bytes

    plain = peak_bytes(lambda function, *arguments: function(*arguments))
    for reentrant in (False, True):
        assert peak_bytes(functools.partial(checkpoint, use_reentrant=reentrant)) < 0.7 * plain


@pytest.mark.needs("rewrites")
def test_a_cross_entropy_sums_over_its_classes_only_in_the_forward_pass():
    logits = torch.randn(6, 50).to("tpu").requires_grad_()
    targets = torch.tensor([3, -100, 0, 49, 7, 7]).to("tpu")
    with torch.tpu.capture() as programs:
        loss = torch.nn.functional.cross_entropy(logits, targets)
        loss.backward()
    # The peak, the sum of the powers, and the target's logit.
    assert programs[0].stablehlo("v6e-1").count("(tensor<6x50xf32>, tensor<f32>)") == 3
    twin = logits.detach().cpu().requires_grad_()
    expected = torch.nn.functional.cross_entropy(twin, targets.cpu())
    expected.backward()
    torch.testing.assert_close((loss.cpu(), logits.grad.cpu()), (expected, twin.grad))


@pytest.mark.not_strict
@pytest.mark.parametrize(("inputs", "outputs", "count"), [(128, 256, 1), (16, 16, 1), (3, 16, 0)])
@pytest.mark.libtpu
def test_a_kernels_gradient_is_laid_out_as_the_kernel_is_stored(inputs, outputs, count):
    layer = torch.nn.Conv1d(inputs, outputs, 3, stride=2).to("tpu", torch.bfloat16)
    with torch.tpu.capture() as programs:
        layer(torch.ones(2, inputs, 9, device="tpu", dtype=torch.bfloat16)).sum().backward()
    assert programs[-1].stablehlo("v5e-1").count("LayoutConstraint") == count
    assert programs[-1].compile_for("v5e-1").peak_bytes > 0
