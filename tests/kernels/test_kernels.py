"""JAX functions and Pallas kernels as ops, compared with PyTorch's CPU."""

import collections
import functools
import re

import pytest
import torch
from torch.testing import assert_close

from torch_tpu import pallas  # before JAX does anything, so that it stays on its CPU platform
from torch_tpu.pallas import KernelError, custom_jax_kernel, jax_op

jax = pytest.importorskip("jax")
jnp = jax.numpy
pl = pytest.importorskip("jax.experimental.pallas")
pltpu = pytest.importorskip("jax.experimental.pallas.tpu")


def real(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def counts():
    stats = torch.tpu.stats()
    assert not stats["fallbacks"]
    return stats["launches"], stats["compiles"]


@custom_jax_kernel
def relu(x):
    return jax.nn.relu(x)


def tiled_matmul(a, b, **options):
    def body(a_ref, b_ref, out_ref, total_ref):
        @pl.when(pl.program_id(2) == 0)
        def _():
            total_ref[...] = jnp.zeros_like(total_ref)

        total_ref[...] += jnp.dot(a_ref[...], b_ref[...], preferred_element_type=jnp.float32)
        out_ref[...] = total_ref[...].astype(out_ref.dtype)

    tile = (128, 128)
    return pl.pallas_call(
        body,
        jax.ShapeDtypeStruct((a.shape[0], b.shape[1]), a.dtype),
        grid=(a.shape[0] // 128, b.shape[1] // 128, a.shape[1] // 128),
        in_specs=[
            pl.BlockSpec(tile, lambda i, j, k: (i, k)),
            pl.BlockSpec(tile, lambda i, j, k: (k, j)),
        ],
        out_specs=pl.BlockSpec(tile, lambda i, j, k: (i, j)),
        scratch_shapes=[pltpu.VMEM(tile, jnp.float32)],
        **options,
    )(a, b)


def elementwise(function, *arrays):
    def body(*refs):
        refs[-1][...] = function(*(ref[...] for ref in refs[:-1]))

    return pl.pallas_call(body, jax.ShapeDtypeStruct(arrays[0].shape, arrays[0].dtype))(*arrays)


@jax.custom_vjp
def cube(x):
    return elementwise(lambda x: x * x * x, x)


cube.defvjp(lambda x: (cube(x), x), lambda x, g: (elementwise(lambda x, g: 3 * x * x * g, x, g),))
matmul_kernel, cube_kernel = custom_jax_kernel(tiled_matmul), custom_jax_kernel(cube)


def train(device, loss_of, steps=3):
    """Gives the weight, and the programs of the last step."""
    x, mix = real(128, 256).to(device), real(256, 128).to(device) / 16
    weight = (real(128, 128) / 16).to(device).requires_grad_()
    optimizer = torch.optim.SGD([weight], lr=0.1)
    for _ in range(steps):
        with torch.tpu.capture() as programs:
            torch.tpu.reset_stats()
            optimizer.zero_grad()
            loss = loss_of(x, mix, weight)
            loss.backward()
            optimizer.step()
    return weight.detach().cpu(), programs


def kernel_loss(x, mix, weight):
    return cube_kernel(relu(matmul_kernel(x, mix) * weight)).sum() / 128


def plain_loss(x, mix, weight):
    return ((x @ mix * weight).relu() ** 3).sum() / 128


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.not_posed  # only a TPU runs Mosaic kernels
def test_training_step(mode, is_compiled, fresh_dynamo):
    loss = torch.compile(kernel_loss, fullgraph=True) if is_compiled else kernel_loss
    weight, programs = train("tpu", loss)
    assert counts()[1] == 0
    assert mode != "fused" or len(programs) == 1
    assert_close(weight, train("cpu", plain_loss)[0])


@pytest.mark.slow
@pytest.mark.parametrize("target", ["v5e-1", "v6e-1"])
@pytest.mark.libtpu
def test_pallas_kernels_compile_as_mosaic_calls(target):
    (program,) = train("tpu", kernel_loss)[1]
    assert "tpu_custom_call" not in program.stablehlo()
    sections = program.stablehlo(target).split("// kernel ")[1:]
    in_mosaic = {text.partition("\n")[0][:-17] for text in sections if "tpu_custom_call" in text}
    assert in_mosaic == {"kernel_tiled_matmul", "kernel_cube", "kernel_cube_backward"}
    assert program.compile_for(target).peak_bytes > 0


@pytest.mark.parametrize("interpret", [True, pltpu.InterpretParams()])
@pytest.mark.not_posed  # only a TPU runs Mosaic kernels
def test_the_platform_overrules_a_kernels_interpret(interpret):
    kernel = custom_jax_kernel(functools.partial(tiled_matmul, interpret=interpret))
    x = real(128, 128)
    with torch.tpu.capture() as programs:
        assert_close(kernel(x.tpu(), x.tpu()).cpu(), x @ x, atol=1e-4, rtol=1e-5)
    assert "tpu_custom_call" in programs[0].stablehlo("v6e-1")


@pytest.mark.not_posed  # only a TPU runs Mosaic kernels
def test_each_target_traces_for_its_own_chip():
    kernel = custom_jax_kernel(lambda x: x + pltpu.get_tpu_info().generation * 1000)
    with torch.tpu.capture() as programs:
        kernel(torch.zeros(2, dtype=torch.int32, device="tpu")).cpu()
    assert "dense<5000>" in programs[0].stablehlo("v5e-1")
    assert "dense<7000>" in programs[0].stablehlo("tpu7x-8")


def test_tracing_follows_types_and_static_arguments():
    traces = []

    @custom_jax_kernel(static_argnums=1)
    def scaled(x, repeats, scale, *, kind="tile"):
        traces.append(repeats)
        return getattr(jnp, kind)(x, repeats) * scale

    x = torch.arange(8.0).bfloat16()
    on_device = x.tpu()
    for step in range(8):
        if step == 4:
            torch.tpu.reset_stats()
        found = scaled(on_device[step % 5 :][:3], 2, step / 2)
        assert_close(found.cpu(), x[step % 5 :][:3].tile(2) * (step / 2))
    assert counts() == (4, 0)
    assert traces == [2]
    found = scaled(on_device[:3], repeats=3, scale=2, kind="repeat")
    assert_close(found.cpu(), x[:3].repeat_interleave(3) * 2)
    assert traces == [2, 3]


Pair = collections.namedtuple("Pair", "low high")


@pytest.mark.parametrize("is_compiled", [False, True])
def test_nested_arguments_and_results(is_compiled, fresh_dynamo):
    @custom_jax_kernel(static_argnames="axis")
    def summary(parts, unused, axis):
        x = parts["x"] + sum(parts["more"])
        return {"range": Pair(x.min(axis), x.max(axis)), "where": [x.argmax(axis), None]}

    def call(x, axis):
        return summary({"x": x.t(), "more": [x.t(), 1.5]}, x, axis=axis)

    for rows, axis in [(3, 0), (5, 1), (6, 0)]:
        x = real(rows, 4).requires_grad_()
        on_device = x.detach().tpu().requires_grad_()
        found = (torch.compile(call, fullgraph=True) if is_compiled else call)(on_device, axis)
        total = 2 * x.t() + 1.5
        where = [total.argmax(axis).int(), None]
        expected = {"range": Pair(total.amin(axis), total.amax(axis)), "where": where}
        assert_close(found, expected, check_device=False)
        found["range"].high.sum().backward()
        expected["range"].high.sum().backward()
        assert_close(on_device.grad.cpu(), x.grad)


def test_wide_and_complex_dtypes_keep_their_values():
    big = torch.tensor([2**40 + 1, -3])
    assert_close(custom_jax_kernel(lambda x: x * 2)(big.tpu()).cpu(), big * 2)
    fine = torch.tensor([1 + 1e-12], dtype=torch.float64)
    assert torch.equal(custom_jax_kernel(lambda x: x - 1)(fine.tpu()).cpu(), fine - 1)

    kernel = custom_jax_kernel(lambda z: z * z)
    z = torch.view_as_complex(real(3, 2)).tpu().requires_grad_()
    grad = torch.view_as_complex(real(3, 2).flip(0)).tpu()
    assert_close(torch.autograd.grad(kernel(z), z, grad), torch.autograd.grad(z * z, z, grad))


@pytest.mark.parametrize("shape", [(101,), (3, 5, 11)])
def test_a_large_boolean_constant(shape):
    x = real(*shape)
    is_kept = (x.flip(0) > 0).numpy()
    with torch.tpu.capture() as programs:
        ours = custom_jax_kernel(lambda x: jnp.where(is_kept, x, 0))(x.tpu())
    assert torch.equal(ours.cpu(), x * torch.from_numpy(is_kept))
    assert '"0x' not in programs[0].stablehlo("v6e-8")


def test_second_derivatives_no_inputs_and_linear_algebra():
    x = real(5).tpu().requires_grad_()
    (slope,) = torch.autograd.grad(custom_jax_kernel(jnp.sin)(x).sum(), x, create_graph=True)
    assert_close(torch.autograd.grad(slope.sum(), x)[0], -x.detach().sin())
    assert custom_jax_kernel(lambda: jnp.arange(3))().tolist() == [0, 1, 2]
    matrix = torch.eye(3) + 1
    found = custom_jax_kernel(lambda x: jnp.linalg.cholesky(x))(matrix.tpu())
    assert_close(found.cpu(), torch.linalg.cholesky(matrix))


@pytest.mark.parametrize("is_compiled", [False, True])
def test_registered_gradient(is_compiled, fresh_dynamo):
    square = custom_jax_kernel(lambda x, label: elementwise(lambda x: x * x, x), name="square")
    x = real(8, 128).tpu().requires_grad_()
    with pytest.raises(KernelError, match=r"differentiate the kernel 'square'.*register_autograd"):
        square(x, "a").sum().backward()

    def backward(ctx, grad):
        assert ctx.needs_input_grad == (True, False)
        return 2 * ctx.saved_tensors[0] * grad, None

    square.register_autograd(
        backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(inputs[0])
    )
    (torch.compile(square, fullgraph=True) if is_compiled else square)(x, "a").sum().backward()
    assert_close(x.grad, 2 * x.detach())


@jax_op("test_kernels::split")
def split(
    x: jax.Array, bias: jax.Array | None, sizes: tuple[int, ...], *, scale: float = 2.0
) -> tuple[jax.Array, jax.Array]:
    x = x * scale if bias is None else x * scale + bias
    return x[: sizes[0]], x[sizes[0] :] ** 2


@pytest.mark.parametrize("is_compiled", [False, True])
def test_jax_op(mode, is_compiled, fresh_dynamo):
    def loss(x, bias):
        head, tail = torch.ops.test_kernels.split(x.cos(), bias, [2])
        return head.sum() + tail.sum() + split(x, None, (1,), scale=3.0)[1].sum()

    def expected(x, bias):
        y = x.cos() * 2 + bias
        return y[:2].sum() + (y[2:] ** 2).sum() + ((3 * x[1:]) ** 2).sum()

    inputs = [real(5).tpu().requires_grad_(), real(1).tpu().requires_grad_()]
    torch.tpu.synchronize()
    torch.tpu.reset_stats()
    found = (torch.compile(loss, fullgraph=True) if is_compiled else loss)(*inputs)
    assert not is_compiled or counts()[0] <= 1
    assert_close(found, expected(*inputs))
    assert_close(torch.autograd.grad(found, inputs), torch.autograd.grad(expected(*inputs), inputs))


@pytest.mark.needs("donation")
def test_donation_reuses_the_buffer_of_a_tensor_that_is_still_held(mode):
    def write(cache, row):
        return cache.at[1].set(row)

    row = torch.ones(4).tpu()
    for kernel in (
        custom_jax_kernel(write, donate_argnums=0),
        jax_op(f"test_kernels::write_{mode}", write, donate_argnums=[0]),
    ):
        cache = torch.zeros(3, 4).tpu()
        with torch.tpu.capture() as programs:
            result = kernel(cache, row)
        (program,) = programs
        assert "tf.aliasing_output" in program.stablehlo()
        assert re.search(r"@main\(.*\) -> \(tensor<3x4xf32>\) ", program.stablehlo())
        cache.fill_(7)
        assert result.sum(1).tolist() == [0, 4, 0]


def test_an_alias_writes_to_its_argument():
    kernel = custom_jax_kernel(lambda x, y: (x + y, x - y), input_output_aliases={1: 0})
    x, y = torch.ones(2).tpu(), torch.ones(3, 2).tpu()
    assert kernel(x, y[1])[1].tolist() == [0, 0]
    assert y[:, 0].tolist() == [1, 2, 1]


def test_sizes_around_a_kernel_are_still_bounded():
    for length in range(9, 16):
        if length == 12:
            torch.tpu.reset_stats()
        x = real(length, 4)
        assert_close(relu(x.tpu().sum(0)).cpu(), x.sum(0).relu())
    assert counts() == (4, 0)


@pytest.mark.not_posed  # only a TPU runs Mosaic kernels
def test_export(tmp_path):
    import torch_tpu.export

    class Model(torch.nn.Module):
        def forward(self, x):
            return cube_kernel(x) + 1

    x = real(8, 128)
    path = tmp_path / "model.ttm"
    torch_tpu.export.export(torch.export.export(Model(), (x,))).save(path)
    assert b"tpu_custom_call" in path.read_bytes()
    assert_close(torch_tpu.export.load(path)(x), x**3 + 1, check_device=False)


@pytest.mark.not_posed  # only a TPU runs Mosaic kernels
def test_googles_lower_layer():
    from torch_tpu._internal.pallas import pallas as lower
    from torch_tpu._internal.pallas import tpu_torch_pallas as table

    x = real(4).tpu()
    exported = jax.export.export(jax.jit(jnp.tanh))(lower.jax_placeholder(x))
    assert not table.lookup_custom_kernel("tanh", "a")
    table.register_custom_kernel(
        "tanh", "a", serialized_mlir_module=exported.mlir_module_serialized
    )
    like = [lower.torch_placeholder(exported.out_avals[0])]
    assert_close(table.call_custom_kernel("tanh", "a", inputs=[x], output_shapes=like), [x.tanh()])

    mesh, spec = pallas.get_pallas_mesh(["x"]), jax.sharding.PartitionSpec("x")
    mapped = jax.shard_map(lambda x: jax.lax.psum(x, "x"), mesh=mesh, in_specs=spec, out_specs=spec)
    assert_close(custom_jax_kernel(mapped, mesh=mesh)(x), x)
    with pytest.raises(NotImplementedError, match="span 4 devices"):
        pallas.get_pallas_mesh(["x", "y"], (2, 2))


# ---- Errors ----


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize(
    ("function", "argument", "cause"),
    [
        (lambda x: x, torch.empty(2, dtype=torch.complex32), "torch.complex32 is not supported"),
        (lambda x: x.astype(jnp.int4), torch.ones(2), "dtype int4 is not supported"),
        (lambda x: x @ jnp.ones(3), torch.ones(2), "contracting dimensions"),
        (lambda x: x if x.sum() else -x, torch.ones(2), "TracerBoolConversionError"),
        (lambda x: (jax.debug.print("{}", x), x)[1], torch.ones(2), "calls back into Python"),
        (lambda x: None, torch.ones(2), "returns no array"),
    ],
)
def test_a_kernel_that_cannot_be_lowered(function, argument, cause):
    with pytest.raises(KernelError, match=f"(?s)kernel 'faulty'.*{cause}"):
        custom_jax_kernel(function, name="faulty")(argument.tpu())
    assert relu(-torch.ones(1).tpu()).item() == 0


def test_bad_arguments():
    with pytest.raises(
        RuntimeError, match="kernel 'relu' takes tensors on tpu, but got one on cpu"
    ):
        relu(torch.ones(2))
    with pytest.raises(TypeError, match=r"kernel 'relu' takes .*unhashable"):
        relu({1})
    with pytest.raises(ValueError, match="kernel 'tanh' has no argument 'axis'"):
        custom_jax_kernel(lambda x: x, name="tanh", static_argnames="axis")
    with pytest.raises(ValueError, match="my_library::my_op"):
        jax_op("plain", jnp.tanh)
    with pytest.raises(TypeError, match="'test_kernels::two' returns 2 arrays"):
        jax_op("test_kernels::two", lambda x: (x, -x))(torch.ones(2).tpu())


@pytest.mark.slow
@pytest.mark.libtpu
def test_a_kernel_that_the_tpu_cannot_take():
    @custom_jax_kernel
    def sorting(x):
        return elementwise(jnp.sort, x)

    @custom_jax_kernel
    def unaligned(x):
        def body(x_ref, out_ref):
            column = pl.ds(pl.program_id(0), 1)
            out_ref[:, column] = x_ref[:, column]

        return pl.pallas_call(body, jax.ShapeDtypeStruct(x.shape, x.dtype), grid=x.shape[1:])(x)

    x = real(8, 128)
    with torch.tpu.capture() as programs:
        assert_close(sorting(x.tpu()).cpu(), x.sort().values)
        assert_close(unaligned(relu(x.tpu())).cpu(), x.relu())
    with pytest.raises(KernelError, match=r"(?s)kernel 'sorting' .* on v5e-1.*sort"):
        programs[0].compile_for("v5e-1")
    with pytest.raises(RuntimeError, match=r"(?s)rejects the kernel 'unaligned'.*multiple of 128"):
        programs[1].compile_for("v5e-1")


@pytest.mark.slow
def test_a_missing_jax(run_script):
    result = run_script("""
        import sys
        sys.modules["jax"] = None
        import torch, torch_tpu
        x = torch.ones(1, 1, 2, 2, device="tpu")
        assert torch.nn.functional.scaled_dot_product_attention(x, x, x).sum() == 4
        try:
            @torch_tpu.pallas.custom_jax_kernel
            def fused(x): ...
        except ImportError as error:
            print(error)
    """)
    assert re.search(r"kernel 'fused' needs JAX.*torchtpu\[pallas\]", result.stdout)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("imports", "decorator"),
    [
        ("import jax; import torchtpu.pallas as tp", "tp.custom_jax_kernel"),
        ("import torch_tpu", "torch_tpu.pallas.custom_jax_kernel"),
    ],
)
def test_jax_never_opens_the_device(run_script, imports, decorator):
    source = f"""
        {imports}

        @{decorator}
        def relu(x):
            return jax.nn.relu(x)

        import jax, torch
        assert jax.config.jax_platforms == "cpu"
        assert relu(torch.tensor([-1.0, 2.0], device="tpu")).tolist() == [0, 2]
        assert [device.platform for device in jax.devices()] == ["cpu"]
        assert "libtpu.so" not in open("/proc/self/maps").read()
    """
    run_script(source, JAX_PLATFORMS=None, TPU_SKIP_MDS_QUERY="1")


@pytest.mark.not_posed  # only a TPU runs Mosaic kernels
def test_a_copy_whose_size_is_known_only_at_run_time():
    def body(size_ref, x_ref, out_ref, semaphore):
        out_ref[...] = jnp.zeros_like(out_ref)
        source, target = (
            ref.at[pl.ds(start, size_ref[0])] for ref, start in ((x_ref, 1), (out_ref, 2))
        )
        pltpu.async_copy(source, target, semaphore).wait()

    @custom_jax_kernel
    def shift(size, x):
        like = jax.ShapeDtypeStruct(x.shape, x.dtype)
        return pl.pallas_call(body, like, scratch_shapes=[pltpu.SemaphoreType.DMA])(size, x)

    x = torch.randn(8, 128)
    for size in (3, 6):
        expected = torch.zeros_like(x)
        expected[2 : 2 + size] = x[1 : 1 + size]
        found = shift(torch.tensor([size], dtype=torch.int32).to("tpu"), x.to("tpu"))
        assert torch.equal(found.cpu(), expected)
