"""Program.estimate: what the cost model makes of programs whose work is known."""

import pytest
import torch
import torch.distributed as dist
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from torch_tpu import _core

pytestmark = [pytest.mark.not_strict, pytest.mark.usefixtures("no_garbage")]

MIB = 1 << 20


@pytest.fixture(autouse=True)
def exact_sizes(set_bounds):
    set_bounds("off")


def zeros(*shape, dtype=torch.bfloat16):
    return torch.zeros(shape, dtype=dtype).to("tpu")


def program_of(work):
    with torch.tpu.full_compiles(), torch.tpu.capture() as programs:
        _held = work()
    (program,) = programs
    return program


def kernel_count(program):
    return len(_core.program_costs(program._handle, "v6e-1").kernels)


@pytest.mark.parametrize(
    ("target", "peak"),
    [
        ("v4-8", 275e12),
        ("v5e-1", 197e12),
        ("v5p-8", 459e12),
        ("v6e-1", 918e12),
        ("tpu7x-2", 2307e12 / 2),
    ],
)
def test_a_product_has_the_compilers_fields(target, peak):
    x, y = zeros(512, 1024), zeros(1024, 256)
    estimate = program_of(lambda: x @ y).estimate(target)
    assert (estimate.estimator, estimate.flops) == ("cost model", 2 * 512 * 1024 * 256)
    assert (estimate.argument_bytes, estimate.output_bytes) == (x.nbytes + y.nbytes, 512 * 256 * 2)
    assert (
        estimate.peak_bytes
        == estimate.bytes_accessed
        == estimate.argument_bytes + estimate.output_bytes
    )
    assert estimate.matrix_seconds == pytest.approx(estimate.flops / peak)
    assert (
        estimate.matrix_seconds < estimate.seconds_by_kind["products"] < estimate.estimated_seconds
    )
    assert sum(estimate.seconds_by_kind.values()) == pytest.approx(estimate.estimated_seconds)
    assert estimate.seconds_range[0] < estimate.estimated_seconds < estimate.seconds_range[1]


def product_seconds(x, target="v6e-1", product=torch.mm):
    return program_of(lambda: product(x, x.T)).estimate(target).seconds_by_kind["products"]


def test_products_pay_for_padding_and_for_precision():
    one = product_seconds(zeros(512, 256))
    assert product_seconds(zeros(512, 257)) == pytest.approx(2 * one)
    assert product_seconds(zeros(512, 128)) == pytest.approx(one)
    for precision, passes in ("DEFAULT", 1), ("HIGH", 3), ("HIGHEST", 6):
        with torch.tpu.precision(torch.tpu.Precision[precision]):
            assert product_seconds(zeros(512, 256, dtype=torch.float32)) == pytest.approx(
                passes * one
            )
    assert product_seconds(
        zeros(512, 256, dtype=torch.int8), product=torch._int_mm
    ) == pytest.approx(one / 2)


@pytest.mark.needs("rewrites")
def test_float8_operands_reach_a_tpus_dot_and_double_a_tpu7x():
    one = zeros(dtype=torch.float32) + 1
    x, y = (torch.randn(512, 256).to(dtype) for dtype in (torch.float8_e4m3fn, torch.float8_e5m2))
    left, right = x.to("tpu"), y.to("tpu")

    def multiply():
        return torch._scaled_mm(left, right.T, one, one, out_dtype=torch.float32)

    program = program_of(multiply)
    (dot,) = (line for line in program.stablehlo("tpu7x-2").splitlines() if "dot_general" in line)
    assert "xf8E4M3FN>" in dot and "xf8E5M2>" in dot
    seconds = program.estimate("tpu7x-2").seconds_by_kind["products"]
    assert seconds == pytest.approx(product_seconds(zeros(512, 256), "tpu7x-2") / 2)
    torch.testing.assert_close(multiply().cpu(), x.float() @ y.float().T)


def test_elementwise_ops_fuse_with_each_other_and_with_a_product():
    x, weight = zeros(1024, 1024), zeros(1024, 1024)
    chain = program_of(lambda: (x.sin() * x).tanh() + x)
    assert (kernel_count(chain), chain.estimate("v6e-1").bytes_accessed) == (1, 2 * x.nbytes)
    layer = program_of(lambda: functional.gelu(x @ weight) + x)
    assert (kernel_count(layer), layer.estimate("v6e-1").bytes_accessed) == (1, 3 * x.nbytes)


def test_memory_counts_tiles_and_donation():
    x = zeros(130, 130, dtype=torch.float32)
    assert program_of(x.neg).estimate("v6e-1").peak_bytes == 2 * 136 * 256 * 4
    narrow = zeros(4096, 2, dtype=torch.float32)  # stored transposed
    assert program_of(narrow.neg).estimate("v6e-1").output_bytes == narrow.nbytes


@pytest.mark.needs("donation")
def test_an_update_in_place_needs_no_second_buffer():
    x = zeros(1024, 1024)
    assert program_of(x.neg_).estimate("v6e-1").peak_bytes == x.nbytes


def test_what_is_cheap_to_compute_again_is_not_kept_for_backward():
    x, weights = zeros(2048, 128), [zeros(128, 1024).requires_grad_() for _ in range(8)]

    def step():
        products = [functional.silu(x @ each) @ each.T for each in weights]
        torch.stack(products).square().sum().backward()

    wide = 2048 * 1024 * 2
    assert 8 * wide < program_of(step).estimate("v6e-1").temporary_bytes < 12 * wide


def test_checkpointing_saves_memory_and_costs_time():
    def layer(x, weight):
        return ((x @ weight).tanh() @ weight.t()).tanh()

    def estimate(run):
        weights = [zeros(16, 1024).requires_grad_() for _ in range(8)]
        start = zeros(1024, 16)

        def step():
            x = start
            for weight in weights:
                x = run(layer, x, weight)
            x.sum().backward()

        return program_of(step).estimate("v5e-1")

    plain = estimate(lambda function, *arguments: function(*arguments))
    lean = estimate(lambda *arguments: checkpoint(*arguments, use_reentrant=False))
    assert lean.peak_bytes < 0.5 * plain.peak_bytes and plain.peak_bytes > 8 * 2 * MIB
    assert lean.flops == pytest.approx(4 / 3 * plain.flops, rel=0.05)


@pytest.mark.needs("kernels")
def test_attention_is_priced_as_the_form_that_the_chip_gets():
    x = zeros(1, 1, 2048, 128)
    full, causal = (
        program_of(lambda c=c: functional.scaled_dot_product_attention(x, x, x, is_causal=c))
        for c in (False, True)
    )
    assert full.estimate("v6e-1").flops == 4 * 2048**2 * 128
    assert causal.estimate("v6e-1").flops == 0.75 * full.estimate("v6e-1").flops
    assert full.estimate("v6e-1").seconds_by_kind["products"] == 0
    plain = full.estimate("v4-8")  # a loop over tiles, which counts by its trips
    assert (plain.flops, plain.seconds_by_kind["attention"]) == (4 * 2048**2 * 128, 0)
    assert plain.estimated_seconds is not None


def test_a_loop_whose_length_is_data_has_only_a_lower_bound():
    x, weights = zeros(64, 32), zeros(4, 32, 32)
    ends = torch.tensor([10, 20, 40, 64], dtype=torch.int32).to("tpu")
    estimate = program_of(lambda: torch._grouped_mm(x, weights, ends)).estimate("v6e-1")
    assert estimate.estimated_seconds is None and estimate.least_seconds > 0


def test_a_target_is_checked():
    program = program_of(zeros(8).neg)
    assert program.estimate(" 2 X V6E-8").memory_bytes == program.estimate("v6e-1").memory_bytes
    for wrong in ("v6e", "0xv6e-8", "2x"):
        with pytest.raises(ValueError, match="unknown TPU target"):
            program.estimate(wrong)


@pytest.mark.not_posed
def test_a_collective_is_hidden_only_by_work_that_does_not_need_it():
    x, other = zeros(2048, 2048), zeros(1024, 1024)

    def step(needs_it):
        dist.all_reduce(x)
        y = x[:1024, :1024] if needs_it else other
        return y @ other @ other @ other

    with torch.tpu.distributed.rehearse(world_size=8):
        alone, waiting, hidden = (
            program_of(work)
            for work in (lambda: dist.all_reduce(x), lambda: step(True), lambda: step(False))
        )
    links = alone.estimate("v5e-8").estimated_seconds
    assert links == pytest.approx(2 * _core.gathering_seconds("v5e-8", 8, 1, x.nbytes))
    assert waiting.estimate("v5e-8").estimated_seconds > links + 3 * 2 * 1024**3 / 197e12
    assert hidden.estimate("v5e-8").estimated_seconds == pytest.approx(links)
    assert alone.estimate("v5e-8").collectives == 1
    with pytest.raises(ValueError, match="runs on 8 devices, and v5e-4 has 4"):
        alone.estimate("v5e-4")
