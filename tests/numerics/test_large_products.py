"""Large products take other forms on XLA's CPU plugin than the small ones of other tests."""

import re

import pytest
import torch


def square(x):
    return torch.cond(x[0, 0] > -99, lambda x: x @ x, lambda x: -x, (x,))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("function", "is_compiled"),
    [(torch.mm, False), (lambda x, weight: x @ weight.T, False), (lambda _, w: square(w), True)],
)
def test_a_product_sees_a_weight_that_was_updated_in_place(
    function, is_compiled, dtype, fresh_dynamo
):
    """On some processors the plugin would hand it to a library that keeps operands."""
    torch.manual_seed(0)
    x, weight = torch.randint(-2, 3, (2, 1024, 1024)).to(dtype)
    ours = x.to("tpu"), weight.to("tpu")
    run = torch.compile(function, fullgraph=True) if is_compiled else function
    for _ in range(3):
        left, right = x.float(), weight.float()
        expected = right @ right if is_compiled else function(left, right)
        assert torch.equal(run(*ours).cpu(), expected.to(dtype))
        for each in (weight, ours[1]):
            each.add_(1)
        torch.tpu.synchronize()


def whole_numbers(*shape):
    return torch.randint(-3, 4, shape, generator=torch.Generator().manual_seed(shape[0])).float()


def assert_same_with_gradients(function, *inputs):
    def results(device):
        leaves = [x.detach().to(device).requires_grad_() for x in inputs]
        y = function(*leaves)
        y.backward(whole_numbers(*y.shape).to(y))
        return [x.detach().cpu() for x in (y, *(leaf.grad for leaf in leaves))]

    torch.testing.assert_close(results("tpu"), results("cpu"), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("rows", "inputs", "outputs"),
    [
        (3, 300, 400),
        (400, 1024, 1024),
        (390, 170, 400),
        (200, 512, 1024),
        (8200, 24, 20),
        (4099, 8, 16),
    ],
)
def test_linear_layers(rows, inputs, outputs):
    shapes = (rows, inputs), (outputs, inputs), (outputs,)
    assert_same_with_gradients(torch.nn.functional.linear, *(whole_numbers(*s) for s in shapes))


@pytest.mark.parametrize("right_is_transposed", [False, True])
@pytest.mark.parametrize(
    ("left_shape", "columns"),
    [
        ((1, 577), 300),
        ((3, 333), 777),
        ((255, 333), 65),
        ((700, 129), 1),
        ((70_000, 1), 3),
        ((5, 67, 201), 33),
    ],
)
def test_bfloat16_products_round_once_and_keep_an_infinity_in_its_place(
    left_shape, columns, right_is_transposed
):
    """A processor's instructions take terms in pairs, so an odd row could borrow from the next."""
    left = 9 * whole_numbers(*left_shape)
    right = whole_numbers(*left_shape[:-2], columns, left_shape[-1])
    for factor in (left, right):
        factor[..., 1:2, 0] = torch.inf
    right = right.mT if right_is_transposed else right.mT.contiguous()
    product = left.to("tpu", torch.bfloat16) @ right.to("tpu", torch.bfloat16)
    expected = (left.double() @ right.double()).bfloat16()
    torch.testing.assert_close(product.cpu(), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(("size", "stride", "dilation"), [(2, 1, 1), (4, 2, 1), (3, 1, 2)])
def test_convolutions_of_small_images(size, stride, dilation):
    assert_same_with_gradients(
        lambda x, weight: torch.conv2d(x, weight, None, stride, dilation, dilation),
        whole_numbers(2, 40, size, size + 1),
        whole_numbers(48, 40, 3, 3),
    )


@pytest.mark.parametrize(
    ("kernel", "stride", "padding", "extra", "groups"),
    [
        ((3, 3), (2, 2), (1, 1), (1, 0), 1),
        ((4, 7), (2, 3), (0, 5), (1, 2), 1),
        ((8, 8), (8, 8), (0, 0), (0, 0), 1),
        ((1, 2), (2, 5), (0, 3), (1, 4), 1),
        ((5, 3), (3, 1), (2, 1), (0, 0), 2),
        ((16,), (8,), (4,), (0,), 1),
        ((2, 3, 3), (2, 1, 2), (0, 1, 1), (0, 0, 1), 1),
    ],
)
def test_transposed_convolutions(kernel, stride, padding, extra, groups):
    def convolve(x, weight):
        ones = [1] * len(kernel)
        return torch.convolution(x, weight, None, stride, padding, ones, True, extra, groups)

    sizes = {1: (300,), 2: (21, 18), 3: (6, 7, 8)}[len(kernel)]
    x, weight = whole_numbers(4, 24, *sizes), whole_numbers(24, 16, *kernel)
    assert_same_with_gradients(convolve, x, weight)
    x[1, 2, 3] = torch.inf  # it must reach only the outputs whose windows hold it
    ours = convolve(x.to("tpu"), weight.to("tpu")).cpu()
    assert torch.equal(ours.isfinite(), convolve(x.double(), weight.double()).isfinite())


@pytest.mark.parametrize(
    ("image", "kernel", "stride", "padding", "dilation"),
    [
        ((2, 3), (3, 3), 1, 1, 1),
        ((1, 1), (3, 3), 1, 1, 1),
        ((7, 6), (3, 2), 2, 0, 1),
        ((4, 5), (3, 3), 2, 1, 1),
        ((3, 2), (2, 3), 3, 4, 3),
        ((1, 2), (1, 7), 1, 3, 1),
        ((9,), (5,), 2, 2, 1),
        ((2, 3, 2), (2, 2, 2), 2, 1, 1),
    ],
)
def test_input_gradients_of_images_smaller_than_their_kernels(
    image, kernel, stride, padding, dilation
):
    function = getattr(torch, f"conv{len(image)}d")
    assert_same_with_gradients(
        lambda x, weight: function(x, weight, None, stride, padding, dilation),
        whole_numbers(2, 40, *image),
        whole_numbers(160, 40, *kernel),
    )


@pytest.mark.not_posed
@pytest.mark.needs("rewrites")
def test_a_small_images_gradient_takes_the_kernel_as_it_is_stored():
    x, weight = whole_numbers(2, 40, 2, 2).to("tpu"), whole_numbers(160, 40, 3, 3).to("tpu")
    with torch.tpu.capture() as programs:
        torch.conv2d(x.requires_grad_(), weight, padding=1).square().sum().backward()
    assert not re.search("stablehlo.reverse|40x160x3x3", programs[0].stablehlo())


def test_pooling_keeps_its_indices_narrow_where_only_backward_reads_them():
    x = whole_numbers(2, 3, 9, 9).to("tpu").requires_grad_()
    with torch.tpu.capture() as programs:
        torch.max_pool2d(x, 3, 2, 1).square().sum().backward()
    assert not re.search("5x5xi64|stablehlo.scatter", programs[0].stablehlo())


@pytest.mark.not_posed  # a TPU's compiler skips the zeros by itself
@pytest.mark.needs("rewrites")
def test_a_strided_convolutions_gradient_multiplies_no_inserted_zeros():
    x, weight = whole_numbers(2, 3, 64, 64).to("tpu"), whole_numbers(32, 3, 8, 8).to("tpu")
    with torch.tpu.capture() as programs:
        torch.conv2d(x.requires_grad_(), weight, stride=4).sum().backward()
    dilations = re.findall(r"lhs_dilation = array<i64: ([\d, ]+)>", programs[0].stablehlo())
    assert set(dilations) == {"1, 1"}


CONVOLUTIONS = {  # the input's shape, the weight's, and the stride, padding and dilation
    "dense": ((4, 12, 21, 20), (10, 12, 3, 2), 1, 1, 1),
    "pointwise": ((4, 20, 17, 16), (24, 20, 1, 1), 1, 0, 1),
    "pointwise, strided and padded": ((4, 20, 17, 16), (24, 20, 1, 1), 2, 1, 1),
    "pointwise in groups": ((4, 60, 17, 16), (24, 5, 1, 1), 1, 0, 1),
    "depthwise": ((3, 6, 40, 36), (6, 1, 5, 5), 1, 2, 1),
    "depthwise, strided and dilated": ((3, 9, 29, 33), (9, 1, 3, 4), 2, 3, 2),
    "depthwise over a prime length": ((3, 40, 151), (40, 1, 15), 1, 7, 1),
    "depthwise with a multiplier": ((3, 10, 24, 24), (20, 1, 3, 3), 1, 1, 1),
    "depthwise over three axes": ((2, 4, 9, 16, 16), (4, 1, 3, 3, 3), 1, 1, 1),
    "narrow groups": ((3, 36, 15, 14), (24, 3, 3, 3), 2, 1, 1),
    "few groups": ((4, 48, 20, 20), (36, 16, 3, 3), 1, 1, 1),
    "many groups": ((2, 100, 12, 12), (20, 10, 3, 3), 1, 2, 2),
    "three axes": ((2, 8, 9, 14, 12), (10, 8, 3, 3, 3), 1, 1, 1),
    "three axes, strided and dilated": ((3, 12, 17, 20, 20), (16, 12, 2, 3, 3), 2, 1, 2),
    "three axes in groups": ((2, 40, 8, 12, 12), (20, 4, 3, 3, 3), 1, 1, 1),
}


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_each_form_of_a_convolution(name):
    shape, kernel, *settings = CONVOLUTIONS[name]

    def convolve(x, weight):
        function = getattr(torch, f"conv{x.dim() - 2}d")
        return function(x, weight, None, *settings, shape[1] // kernel[1])

    def finite_parts(x, weight):
        y = convolve(x, weight.requires_grad_())
        return [each.isfinite().cpu() for each in (y, *torch.autograd.grad(y.sum(), weight))]

    x, weight = whole_numbers(*shape), whole_numbers(*kernel)
    assert_same_with_gradients(convolve, x, weight)
    x[1, 2].view(-1)[-1] = torch.inf  # it must reach only the sums that hold it
    ours = finite_parts(x.to("tpu"), weight.to("tpu"))
    torch.testing.assert_close(ours, finite_parts(x.double(), weight.double()))


@pytest.mark.parametrize(
    ("shape", "axes"),
    [((3, 5, 56, 84), (0, 2, 3)), ((100, 768), (1,)), ((40, 53, 37), (0, 2)), ((1, 70_000), (1,))],
)
def test_long_sums(shape, axes):
    assert_same_with_gradients(lambda x: (x * x).sum(axes), whole_numbers(*shape))


@pytest.mark.slow
@pytest.mark.not_strict
@pytest.mark.not_posed
@pytest.mark.needs("rewrites", "donation")
@pytest.mark.parametrize(("dtype", "name"), [("float32", "f32"), ("bfloat16", "bf16")])
def test_a_step_updates_its_weights_with_no_copy(dtype, name, run_script, tmp_path):
    script = f"""
        import torch

        def train(device):
            torch.manual_seed(0)
            model = torch.nn.Sequential(*(torch.nn.Linear(300, 300, False) for _ in range(3)))
            optimizer = torch.optim.SGD(model.to(device, torch.{dtype}).parameters(), 0.125)
            model(torch.ones(8, 300).to(device, torch.{dtype})).square().mean().backward()
            optimizer.step()
            return [weight.cpu() for weight in model.parameters()]

        with torch.tpu.full_compiles():
            torch.testing.assert_close(train("tpu"), train("cpu"))
    """
    run_script(script, XLA_FLAGS=f"--xla_dump_to={tmp_path}", TORCH_TPU_CACHE_DIR="off")
    (text,) = (x.read_text() for x in tmp_path.glob("*cpu_after_optimizations.txt"))
    assert "input_output_alias" in text and not re.search(rf"{name}\[300,300\]\S* copy\(%Arg", text)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    "function",
    [
        lambda x, weight: x[:1] @ weight,
        lambda x, weight: x[0] @ weight,
        lambda x, weight: x[:1] @ weight.T.contiguous().T,
        lambda x, weight: weight.T @ x[0],
        lambda x, weight: weight.T.contiguous() @ x[:1].T,
        lambda x, weight: x[None, :1] @ weight[None],
        lambda x, weight: x.T.contiguous().T @ weight,
        lambda x, weight: x.view(3, 333, 85).mT @ weight.expand(3, -1, -1),
    ],
)
def test_narrow_products_with_a_vector_or_a_transposed_left_operand(function, dtype):
    x, weight = whole_numbers(255, 333), whole_numbers(333, 301)
    weight[1, 2] = torch.inf  # a row of zeros makes NaN of it, which must not show
    ours = function(2 * x.to("tpu", dtype), weight.to("tpu", dtype))
    expected = function(2 * x.double(), weight.double()).to(dtype)
    torch.testing.assert_close(ours.cpu(), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex128])
@pytest.mark.parametrize("rows", [64, 65])
def test_a_batch_of_one_matrix_times_a_vector(rows, dtype):
    def products(x, short, long):
        return x @ short, short.mT @ x.mT, long.mT @ x, x.mT @ long

    inputs = [whole_numbers(1, *shape).to(dtype) for shape in ((rows, 50), (50, 1), (rows, 1))]
    ours = products(*(x.to("tpu") for x in inputs))
    torch.testing.assert_close(ours, products(*inputs), rtol=0, atol=0, check_device=False)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_few_rows_of_queries_times_the_keys_that_they_share(dtype):
    def products(queries, keys):
        return queries @ keys.permute(0, 2, 3, 1), queries[0] @ keys[0].transpose(0, 1).clone().mT

    inputs = [whole_numbers(*shape).sign().to(dtype) for shape in ((2, 5, 3, 48), (2, 70, 5, 48))]
    ours = products(*(x.to("tpu") for x in inputs))
    torch.testing.assert_close(ours, products(*inputs), rtol=0, atol=0, check_device=False)


def test_a_few_rows_times_a_vocabulary():
    x, weight = whole_numbers(9, 40), whole_numbers(128 * 230, 40)
    assert torch.equal((x.to("tpu") @ weight.to("tpu").T).cpu(), x @ weight.T)


def test_a_large_float32_matrix_times_a_vector():
    def products(x, weight):
        return x @ weight.T, weight @ x[0], weight @ x.T

    inputs = whole_numbers(1, 300), whole_numbers(900, 300)
    inputs[1][1, 2] = torch.inf
    ours, expected = products(*(x.to("tpu") for x in inputs)), products(*inputs)
    torch.testing.assert_close(ours, expected, rtol=0, atol=0, check_device=False, equal_nan=True)


def test_a_large_bfloat16_linear_layer():
    shapes = (301, 259), (263, 259), (263,)
    tensors = [whole_numbers(*shape).sign().bfloat16() for shape in shapes]
    assert_same_with_gradients(torch.nn.functional.linear, *tensors)


@pytest.mark.slow
@pytest.mark.not_strict
@pytest.mark.not_posed
@pytest.mark.needs("rewrites")
def test_a_vector_is_not_made_again_for_each_row_of_a_bfloat16_matrix(run_script, tmp_path):
    script = """
        import torch

        x, weight = (torch.ones(rows, 256).bfloat16().to("tpu") for rows in (1, 512))
        with torch.tpu.full_compiles():
            (x.tanh() @ weight.T).cpu()
    """
    run_script(script, XLA_FLAGS=f"--xla_dump_to={tmp_path}", TORCH_TPU_CACHE_DIR="off")
    (text,) = (x.read_text() for x in tmp_path.glob("*cpu_after_optimizations.txt"))
    loops = [part for part in text.split("\n\n") if " dot(" in part and "ENTRY" not in part]
    assert " tanh(" in text and not any(" tanh(" in loop for loop in loops)


@pytest.mark.slow
@pytest.mark.not_strict
@pytest.mark.not_posed
@pytest.mark.needs("rewrites")
def test_a_float32_matrix_is_negated_only_inside_its_products_loop(run_script, tmp_path):
    script = """
        import torch

        x, weight = (torch.ones(rows, 4095).to("tpu") for rows in (1, 512))
        with torch.tpu.full_compiles():
            (x @ weight.T + x.tanh() @ weight.T).cpu()
    """
    run_script(script, XLA_FLAGS=f"--xla_dump_to={tmp_path}", TORCH_TPU_CACHE_DIR="off")
    (text,) = (x.read_text() for x in tmp_path.glob("*cpu_after_optimizations.txt"))
    loops = [x for x in text.split("\n\n") if re.search(r"f32\[(512,4095|4095,512)\]\S* negate", x)]
    assert loops and all(" dot(" in loop and "ENTRY" not in loop for loop in loops)
