"""Helion kernels on "tpu" tensors, through its Pallas back end."""

import pytest
import torch
from torch.testing import assert_close

pytest.importorskip("jax")
helion = pytest.importorskip("helion")
hl = pytest.importorskip("helion.language")

pytestmark = pytest.mark.slow


def kernel(*block_sizes):
    return helion.kernel(backend="pallas", config=helion.Config(block_sizes=list(block_sizes)))


@kernel(128, 128)
def add(x, y):
    out = torch.empty_like(x)
    for tile in hl.tile(out.size()):
        out[tile] = x[tile] + y[tile]
    return out


@kernel(64)
def softmax(x):
    out = torch.empty_like(x)
    for rows in hl.tile(x.size(0)):
        out[rows, :] = torch.nn.functional.softmax(x[rows, :], dim=1)
    return out


@kernel(128, 128, 128)
def matmul(x, y):
    out = torch.empty([x.size(0), y.size(1)], dtype=x.dtype, device=x.device)
    for rows, columns in hl.tile(out.size()):
        total = hl.zeros([rows, columns], dtype=torch.float32)
        for inner in hl.tile(x.size(1)):
            total = torch.addmm(total, x[rows, inner], y[inner, columns])
        out[rows, columns] = total
    return out


@kernel(128)
def double_in_place(x):
    for tile in hl.tile(x.size(0)):
        x[tile] = x[tile] * 2


def train(device, add, softmax, matmul):
    generator = torch.Generator().manual_seed(0)
    x, y, weight = torch.randn(3, 256, 256, generator=generator)
    x, y, weight = x.to(device), y.to(device) / 16, weight.to(device).requires_grad_()
    optimizer = torch.optim.SGD([weight], lr=0.1)
    for _ in range(3):
        with torch.tpu.capture() as programs:
            torch.tpu.reset_stats()
            optimizer.zero_grad()
            (softmax(add(matmul(x, y), x)) * weight).square().sum().backward()
            optimizer.step()
    return weight.detach().cpu(), programs


@pytest.mark.libtpu
def test_a_training_step_is_one_program_with_mosaic_calls():
    weight, (program,) = train("tpu", add, softmax, matmul)
    assert torch.tpu.stats()["compiles"] == 0
    assert_close(weight, train("cpu", torch.add, lambda x: x.softmax(1), torch.matmul)[0])
    for target in ("v5e-1", "v6e-1"):
        assert program.stablehlo(target).count('"tpu_custom_call"') == 3
        assert program.compile_for(target).peak_bytes > 0


def test_a_kernel_that_writes_to_its_argument(mode):
    x = torch.arange(300.0).tpu()
    for _ in range(3):
        double_in_place(x)
    assert_close(x.cpu(), torch.arange(300.0) * 8)


def test_tiles_that_do_not_divide_their_tensors():
    x, y = torch.randn(200, 300), torch.randn(300, 130)
    assert_close(add(x.tpu(), x.tpu()).cpu(), 2 * x)
    assert_close(softmax(x.tpu()).cpu(), x.softmax(1))
    assert_close(matmul(x.tpu(), y.tpu()).cpu(), x @ y, atol=1e-4, rtol=1e-4)


def test_under_compile(fresh_dynamo):
    x = torch.randn(256, 256)
    compiled = torch.compile(lambda x: add(x.sin(), x) * 2, fullgraph=True)
    assert_close(compiled(x.tpu()).cpu(), (x.sin() + x) * 2)


def test_helion_alone_keeps_jax_off_the_tpu(run_script):
    source = """
        import torch, helion, helion.language as hl

        @helion.kernel(backend="pallas", autotune_effort="none")
        def negate(x):
            out = torch.empty_like(x)
            for tile in hl.tile(x.size(0)):
                out[tile] = -x[tile]
            return out

        assert negate(torch.ones(256, device="tpu")).sum() == -256
        assert "libtpu.so" not in open("/proc/self/maps").read()
    """
    run_script(source, JAX_PLATFORMS=None, TPU_SKIP_MDS_QUERY="1")
