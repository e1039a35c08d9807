"""The claims of docs/limits.md, in its order. Tests elsewhere hold the rest:

late errors and running out of memory in failures/, deterministic mode and NaN's bits in numerics/,
Bessel functions, factorisations, and nested and sparse tensors in ops/, DLPack in engine/.
"""

import functools
import math

import pytest
import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close


def on_device(values, dtype=None):
    return torch.tensor(values, dtype=dtype).to("tpu")


def test_a_process_has_one_device_and_a_tensor_31_dimensions():
    assert torch.tpu.device_count() == 1
    assert (torch.ones([1] * 31).to("tpu") + 1).item() == 2
    with pytest.raises((RuntimeError, ValueError), match="dimensions"):
        (torch.ones([1] * 32).to("tpu") + 1).item()


def test_random_numbers_do_not_depend_on_mode_or_layout():
    def draw(mode, tensor):
        with torch.tpu.set_eager_mode(mode):
            torch.manual_seed(0)
            return tensor.uniform_().cpu()

    plain = draw("fused", torch.empty(3, 4, device="tpu"))
    assert torch.equal(plain, draw("strict", torch.empty(4, 3, device="tpu").T))
    assert not torch.equal(plain, draw("fused", torch.empty(3, 4)))


def test_subnormals_become_zero_in_arithmetic():
    tiny = on_device([1e-40])
    assert tiny.item() > 0 and (tiny * 2).item() == 0


def test_a_float_that_does_not_fit_an_integer_saturates():
    values = on_device([math.nan, math.inf, -math.inf, 1e20, -1e20])
    assert values.int().tolist() == [0, *[2**31 - 1, -(2**31)] * 2]


def test_ties_give_valid_indices():
    x = on_device([1.0, 2.0, 2.0, 2.0, 0.0])
    for values, indices in (x.sort(), x.topk(2), x.kthvalue(4)):
        assert torch.equal(x[indices], values) and indices.unique().numel() == indices.numel()


def test_a_zero_stays_a_zero_of_either_sign_and_a_nan_a_nan():
    zeros = on_device([-0.0, 0.0])
    results = zeros[:1].sum(), zeros.max(), zeros.min(), *torch.maximum(zeros, zeros.flip(0))
    assert not torch.stack(results).any()
    marked = on_device([0x7FC1, 0x3F80], torch.int16).view(torch.bfloat16)  # a NaN, and one
    assert marked.clone().view(torch.int16).tolist() == [0x7FC1, 0x3F80]
    assert (marked + 1).isnan().tolist() == [True, False]
    assert marked.sort().values.isnan().tolist() == [False, True]


def test_the_last_of_duplicate_indices_wins():
    written = on_device([0.0]).scatter(0, on_device([0, 0, 0]), on_device([1.0, 2.0, 3.0]))
    assert written.item() == 3


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("length", [3, 150, 600])  # each is searched in another way
def test_searchsorted_takes_a_nan_boundary_for_the_largest(side, length):
    numbers = torch.arange(float(length))
    values = torch.tensor([-1, 1, 1.5, length - 1, length, math.inf])
    boundaries = torch.cat([numbers, torch.full([4], math.nan)])
    found = torch.searchsorted(boundaries.to("tpu"), values.to("tpu"), side=side)
    assert torch.equal(found.cpu(), torch.searchsorted(numbers, values, side=side))


def test_embedding_bag_drops_indices_past_the_last_offset():
    arguments = on_device([0, 1, 2]), on_device([[1.0], [2.0], [4.0]]), on_device([0, 2])
    assert functional.embedding_bag(*arguments, mode="sum", include_last_offset=True).item() == 3


def test_eigenvectors_and_singular_vectors_are_the_cpus_but_for_their_signs():
    matrix = torch.tensor([[4.0, 1, 0], [1, 3, 1], [0, 1, 1]])
    for vectors_of in (lambda x: torch.linalg.eigh(x)[1], lambda x: torch.linalg.svd(x)[0]):
        overlaps = vectors_of(matrix.to("tpu")).cpu().T @ vectors_of(matrix)
        assert_close(overlaps.abs(), torch.eye(3))


def test_a_matrix_that_is_singular_with_no_rounding_raises():
    with pytest.raises(torch.linalg.LinAlgError):
        torch.linalg.inv(on_device([[1.0, 2.0], [2.0, 4.0]]))


def test_embedding_gradients_are_summed_in_float32():
    weight = on_device([[0.0]], torch.bfloat16).requires_grad_()
    functional.embedding(on_device([0] * 1024), weight).sum().backward()
    assert weight.grad.item() == 1024  # a sum in bfloat16 would stop at 256


def test_extreme_arguments_give_the_right_answer():
    assert torch.fmod(on_device(3e38), 0.5).item() == 0
    assert functional.gelu(on_device(math.inf)).item() == math.inf


def test_dtypes_that_the_cpu_refuses():
    flags = on_device([False, True])
    assert flags.clamp(min=on_device(True)).tolist() == [True, True]
    assert torch.histc(on_device([0, 1, 1]), bins=2).tolist() == [1, 2]


@pytest.mark.slow
@pytest.mark.parametrize("way", ["export", "save_pretrained"])
def test_a_late_error_keeps_the_last_saved_model(way, tmp_path):
    if way == "export":
        program = torch.export.export(torch.nn.Linear(1, 1).to("tpu"), (on_device([1.0]),))
        save = functools.partial(torch.export.save, program, tmp_path / "model.pt2")
    else:
        library = pytest.importorskip("transformers")
        config = library.GPT2Config(n_layer=1, n_embd=4, n_head=1, vocab_size=4, n_positions=4)
        save = functools.partial(library.GPT2Model(config).to("tpu").save_pretrained, tmp_path)
    save()
    good = {path: path.read_bytes() for path in tmp_path.iterdir()}
    _unread = on_device([1.0])[on_device([5])]
    with pytest.raises(IndexError):
        save()
    assert good and {path: path.read_bytes() for path in tmp_path.iterdir()} == good


def test_binary_cross_entropy_runs_in_float32_under_autocast():
    half = on_device([0.5], torch.bfloat16)
    with torch.autocast("tpu"):
        loss = functional.binary_cross_entropy(half, half)
    assert_close(loss.cpu(), torch.tensor(math.log(2)))


@pytest.mark.parametrize(("dtype", "length"), [(torch.bfloat16, 4), (torch.float32, 1088)])
def test_attention_has_a_second_derivative_only_in_the_math_back_end(dtype, length):
    def second_derivative():
        x = torch.ones(1, 1, length, 2, dtype=dtype).to("tpu").requires_grad_()
        attended = functional.scaled_dot_product_attention(x, x, x)
        (first,) = torch.autograd.grad(attended.sum(), x, create_graph=True)
        return torch.autograd.grad(first.square().sum(), x)[0]

    with pytest.raises(RuntimeError, match="derivative|differentiate"):
        second_derivative()
    with sdpa_kernel(SDPBackend.MATH):
        assert second_derivative().isfinite().all()


@pytest.mark.filterwarnings("ignore::torch.tpu.FallbackWarning", "ignore:ComplexHalf")
def test_ops_that_fall_back(allow_fallback):
    torch.tpu.reset_stats()
    x = torch.tensor([1 + 2j]).to(torch.complex32)
    assert torch.equal(torch.view_as_real((x.to("tpu") * 2).cpu()), torch.view_as_real(x * 2))
    codes = torch.arange(16 * 32, dtype=torch.int32).view(16, 32) % 16
    pack = torch._convert_weight_to_int4pack_for_cpu
    assert torch.equal(pack(codes.to("tpu"), 2).cpu(), pack(codes, 2))
    assert len(torch.tpu.stats()["fallbacks"]) == 2


def test_sub_byte_dtypes_are_stored_and_moved():
    bits = torch.arange(4, dtype=torch.uint8)
    assert torch.equal(bits.view(torch.uint4).to("tpu").cpu().view(torch.uint8), bits)


def test_autograd_has_one_thread():
    on_device([1.0]).neg()
    assert not torch.autograd.is_multithreading_enabled()


@pytest.mark.slow
def test_a_child_forked_after_a_backward_pass_cannot_run_one(run_script):
    script = """
import os, torch
torch.ones(1, device="tpu", requires_grad=True).backward()
if not os.fork():
    try:
        torch.ones(1, requires_grad=True).backward()
    except RuntimeError as error:
        print(error, flush=True)
    os._exit(0)
os.wait()
"""
    assert "fork" in run_script(script).stdout


@pytest.mark.parametrize(
    ("op", "reads"),
    [
        (torch.nonzero, True),
        (lambda x: x[x > 1], True),
        (lambda x: x.masked_select(x > 1), True),
        (torch.unique, True),
        (torch.bincount, True),
        (lambda x: torch.equal(x, x + 1), True),
        (lambda x: x.repeat_interleave(x), True),
        (lambda x: torch.linalg.cholesky(x.float().diag()), True),
        (lambda x: torch.linalg.cholesky_ex(x.float().diag()), False),
        (lambda x: x.repeat_interleave(x, output_size=3), False),
        (lambda x: x.__setitem__(x > 1, 0), False),
        (lambda x: torch.where(x > 1, x, 0), False),
    ],
)
def test_the_ops_that_troubleshooting_says_read(op, reads):
    with torch.tpu.set_eager_mode("fused"):
        x = on_device([0, 1]) + 1
        torch.tpu.reset_stats()
        op(x)
        assert bool(torch.tpu.stats()["cuts"].get("read")) == reads
