"""Programs that differ only in sizes become one, and its padding never shows.

Uploads are padded with NaN, so a leak changes the answer.
"""

import itertools

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional

# Each is a (batch, length) whose numbers have nothing in common, within the bounds of the first.
SIZES = [(7, 29), (5, 18), (6, 23), (3, 26), (7, 17)]


def compiles():
    return torch.tpu.stats()["compiles"]


def written(x, index, value):
    x = x.clone()
    x[index] = value
    return x


def gradient(function, x):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(function(x).square().sum(), x)[0]


def images(x):
    return x.transpose(1, 2).unflatten(1, (2, 2))


# Functions of x[batch, length, 4] and of ids[batch, length], which are below the length.
PROGRAMS = {
    "reductions": lambda x, ids: [
        *(x.sum(), x.mean(1), x.amax((0, 1)), x.var(0), (1 + x / 99).prod(1), x.logsumexp(1)),
        *(x.argmax(1), x.argmin(), (x > -9).all(), (x > 9).any(1), ids.sum(0), ids.min()),
    ],
    "softmax and norms": lambda x, ids: [
        *(x.softmax(1), x.log_softmax(0), functional.layer_norm(x, x.shape[1:])),
        functional.batch_norm(x.flatten(0, 1), None, None, training=True),
    ],
    "products": lambda x, ids: [
        *(x @ x.mT, x.mT @ x, x.flatten(0, 1).t() @ x.flatten(0, 1)),
        functional.scaled_dot_product_attention(x, x, x, is_causal=True),
    ],
    "tables": lambda x, ids: [
        functional.interpolate(x.mT, scale_factor=2, mode="linear"),
        functional.interpolate(x.mT.double(), 11, mode="linear", align_corners=True),
        functional.interpolate(x[None].mT, (9, x.shape[1] + 3), mode="bicubic"),
        gradient(lambda x: functional.interpolate(x.mT, scale_factor=1.7, mode="linear"), x),
        gradient(lambda x: functional.adaptive_avg_pool1d(x.mT, 11), x),
        *functional.adaptive_max_pool1d(x.mT, 11, return_indices=True),
    ],
    "windows and counts that follow the length": lambda x, ids: [
        *functional.max_pool1d(x.mT, x.shape[1], return_indices=True),
        gradient(lambda x: functional.max_pool1d(x.mT, x.shape[1]), x),
        gradient(lambda x: functional.avg_pool2d(x, x.shape[1:]), x),
        *(*x.topk(x.shape[1] - 9, 1), *x[0, :15, 0].topk(x.shape[1] - 15, largest=False)),
    ],
    "diagonals": lambda x, ids: [
        (x @ x.mT).diagonal(0, 1, 2).neg(),
        (x[0] @ x[0].T).diagonal(1).neg(),
        gradient(lambda x: (x[0] @ x[0].T).diagonal(), x),
    ],
    "reshapes": lambda x, ids: [
        *(x.flatten().neg(), x.transpose(0, 1).flatten(0, 1).neg(), x.flatten(0, 1)[3:].neg()),
        x.reshape(x.shape[1], 4, x.shape[0]).sum(0),
        x.flatten(0, 1).flip(0),
        x.flatten().cumsum(0) / 99,
    ],
    "slices": lambda x, ids: [
        *(x[:, -1].neg(), x[1:, :-2].neg(), x[:, ::2, 1].sum(1), x[-2:, 3:].neg()),
        *(written(x, (slice(None), -1), 5.0), written(x, (slice(1, None), slice(2, -3)), 7.0)),
    ],
    "joins": lambda x, ids: [
        *(torch.cat([x, x[:, :1]], 1), torch.cat([x[:1], x, -x]), torch.stack([x, -x], 1)),
        *(functional.pad(x, (1, 0, 2, 3), value=4), x.roll(3, 1), x.flip(0, 1), x[..., 0].tril()),
        functional.pad(x, (0, 0, x.shape[0], -2), value=4),
    ],
    "orders": lambda x, ids: [
        *(*x.sort(1), *ids.sort(dim=1, descending=True, stable=True), *x.topk(3, 1)),
        *(x.cumsum(1), ids.cumsum(0), *x.cummax(1), x.flatten(0, 1).argsort(0)),
    ],
    "indexing": lambda x, ids: [
        *(x[0][ids], x[..., 0].gather(1, ids), x.flatten(0, 1)[3 * ids], x[ids % 3, ids]),
        x[..., 0].scatter_add(1, ids, x[..., 1]),
        x.flatten(0, 1).index_add(0, 2 * ids.flatten(), x.flatten(0, 1)),
        x[:, -1 - ids[0]],
    ],
    "factories": lambda x, ids: [
        torch.arange(x.numel(), device=x.device).view(x.shape) + x,
        torch.full_like(x, 3).sum(),
        torch.linspace(0, 1, x.shape[1], device=x.device),
    ],
    "windows": lambda x, ids: [
        functional.conv1d(x.mT, x[:3, :4, :3], padding=2, stride=2),
        gradient(lambda w: functional.conv1d(x.mT, w, padding=1), x[:3, :4, :3]) / 999,
        gradient(lambda y: functional.conv1d(y.mT, x[:3, :4, :3], padding=1), x) / 99,
        functional.max_pool2d(images(x), (2, 3), 1),
        functional.avg_pool2d(images(x), (1, 3), 1),
    ],
    "gradients": lambda x, ids: [
        gradient(lambda y: (y @ y.mT).softmax(-1) @ y[:, :, :2], x),
        gradient(lambda table: functional.embedding(ids, table), x[0]),
        gradient(lambda y: functional.cross_entropy(y.flatten(0, 1), ids.flatten() % 4), x),
    ],
}


def check_sizes(program, sizes):
    """Compares with the CPU at each size, and returns how many compiles each one cost."""
    counts = []
    for batch, length in sizes:
        torch.manual_seed(length)
        x, ids = torch.randn(batch, length, 4), torch.randint(length, (batch, length))
        torch.tpu.synchronize()
        before = compiles()
        ours = [result.cpu() for result in program(x.to("tpu"), ids.to("tpu"))]
        counts.append(compiles() - before)
        torch.testing.assert_close(ours, program(x, ids), rtol=1e-4, atol=1e-4)
    return counts


@pytest.mark.parametrize("name", PROGRAMS)
def test_one_program_serves_all_sizes_and_hides_its_padding(name):
    counts = check_sizes(PROGRAMS[name], [(8 - i % 5, 29 - i) for i in (1, 2)] + SIZES + SIZES)
    assert sum(counts) < len(SIZES)
    assert not any(counts[-len(SIZES) :])


@pytest.mark.parametrize("name", ["reductions", "reshapes", "slices", "indexing"])
def test_padded_values_pass_from_op_to_op_in_strict_mode(name, set_bounds):
    set_bounds("eager")
    with torch.tpu.set_eager_mode("strict"):
        check_sizes(PROGRAMS[name], SIZES[:3])


def test_ctc_loss_takes_new_lengths_without_compiling():
    def program(x, ids):
        batch, length, _ = x.shape
        lengths = [length - i for i in range(batch)], [3 + (length + i) % 3 for i in range(batch)]

        def loss(x):
            return functional.ctc_loss(x.transpose(0, 1).log_softmax(2), 1 + ids % 3, *lengths)

        return [loss(x), gradient(loss, x)]

    assert not any(check_sizes(program, [(7, 30), (6, 31), *SIZES])[2:])


@pytest.mark.parametrize("groups", [1, 2])
def test_an_infinity_reaches_only_its_own_part_of_a_kernels_gradient(groups):
    def kernel_gradient(x, grad):
        kernel = torch.ones(2, 2 // groups, 3).to(x).requires_grad_()
        y = functional.conv1d(x, kernel, groups=groups)
        return torch.autograd.grad(y, kernel, grad)[0]

    counts = []
    for length, odd in [(29, 1), (18, 1), (23, torch.inf), (26, -torch.inf), (21, torch.nan)]:
        x, grad = torch.randn(3, 2, length), torch.randn(3, 2, length - 2)
        x[0, 0, -1] = x[1, 1, -2] = x[2, 1, -1] = odd
        before = compiles()
        ours = kernel_gradient(x.to("tpu"), grad.to("tpu")).cpu()
        counts.append(compiles() - before)
        right = kernel_gradient(x, grad)
        torch.testing.assert_close(ours, right, equal_nan=True)
    assert not any(counts[2:])


def test_random_numbers_do_not_depend_on_padding():
    def draw(shape):
        torch.manual_seed(1)
        return torch.rand(shape, device="tpu").cpu().flatten()

    longest = draw(29 * 7)
    for shape in SIZES:
        assert torch.equal(draw(shape), longest[: shape[0] * shape[1]])


def test_dropout_has_one_form_whatever_numbers_its_cipher_holds():
    before = compiles()
    for length in range(32, 7, -1):
        kept = functional.dropout(torch.ones(3, length, 50).to("tpu")).cpu()
        assert kept.unique().tolist() == [0, 2]
    assert compiles() - before <= 2


def test_sizes_that_vary_independently_do_not_need_each_combination_of_bounds():
    def count(*shape):
        x, before = torch.randn(shape), compiles()
        torch.testing.assert_close(x.to("tpu").sinh().sum(2).cpu(), x.sinh().sum(2))
        return compiles() - before

    for shape in (2, 7, 13), (3, 6, 14), (24, 5, 15), (4, 25, 13), (3, 9, 26):
        count(*shape)
    assert count(22, 30, 5) + count(31, 6, 21) + count(20, 25, 30) == 0


def test_pasting_into_a_batch_has_one_form_whether_or_not_an_axis_is_filled():
    def count(index, height, width):
        batch, image = torch.randn(3, 2, 30, 31), torch.randn(2, height, width)
        ours, before = batch.to("tpu"), compiles()
        ours[index, :, :height, :width] = image.to("tpu")
        batch[index, :, :height, :width] = image
        assert torch.equal(ours.cpu(), batch)
        return compiles() - before

    for case in (1, 20, 25), (2, 20, 25), (1, 23, 18), (2, 19, 27):
        count(*case)
    assert count(1, 30, 22) + count(2, 21, 31) + count(1, 30, 31) == 0


def test_resizing_a_square_image_needs_no_program_of_its_own():
    def count(height, width, size):
        x, before = torch.randn(1, 2, height, width), compiles()
        ours = functional.interpolate(x.to("tpu"), size, mode="bilinear").cpu()
        torch.testing.assert_close(ours, functional.interpolate(x, size, mode="bilinear"))
        return compiles() - before

    count(29, 21, (50, 41))
    count(19, 26, (37, 59))
    assert count(23, 23, (45, 45)) == 0


def test_only_real_indices_are_checked_and_the_message_has_the_real_size():
    for length in (20, 13, 11):
        table = torch.ones(length, 2).to("tpu")
        assert table.index_select(0, torch.arange(length - 3).to("tpu")).sum() == 2 * (length - 3)
    with pytest.raises(IndexError):
        table[:10].clone().index_select(0, torch.arange(4, 11).to("tpu")).sum().item()


def test_what_cannot_be_padded_is_compiled_for_each_size():
    assert all(check_sizes(lambda x, ids: [torch.fft.rfft(x, dim=1)], SIZES[:3]))


def test_a_size_of_one_that_stops_broadcasting_is_not_mistaken_for_padding():
    for rows, other_rows in [(5, 1), (6, 1), (7, 7), (4, 1), (3, 3)]:
        x, y = torch.randn(rows, 3), torch.randn(other_rows, 3)
        torch.testing.assert_close((x.to("tpu") * y.to("tpu")).sum(0).cpu(), (x * y).sum(0))


@pytest.mark.not_posed  # on a chip the padding costs too little
def test_a_size_that_stays_earns_an_exact_program():
    def square(size):
        x = torch.ones(size, size).to("tpu")
        with torch.tpu.capture() as programs:
            product = (x @ x).tanh()
        assert product[0, 0].item() == 1
        return programs[0].stablehlo()

    square(700)
    assert "1024x1024" in square(600)
    assert "600x600" in [square(600) for _ in range(8)][-1]


TINY = {"vocab_size": 96, "hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4}


def test_generation_with_a_growing_cache_stops_compiling():
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**TINY, num_hidden_layers=2, num_key_value_heads=2)
    model = transformers.LlamaForCausalLM(config).eval()
    prompts = [torch.randint(3, 96, (1, length)) for length in (11, 14, 9)]

    def generate(prompt):
        options = {"max_new_tokens": 40, "min_new_tokens": 40, "do_sample": False}
        return model.generate(prompt, attention_mask=torch.ones_like(prompt), **options).tolist()

    expected = [generate(prompt) for prompt in prompts]
    model.to("tpu")
    counts = [compiles()]
    for prompt, tokens in zip(prompts, expected, strict=True):
        assert generate(prompt.to("tpu")) == tokens
        counts.append(compiles())
    assert counts[2] - counts[0] <= 40
    assert counts[3] == counts[2]


def test_training_on_batches_of_many_lengths_stops_compiling():
    config = transformers.BertConfig(
        **TINY, num_hidden_layers=1, hidden_dropout_prob=0, attention_probs_dropout_prob=0
    )

    def train(device):
        torch.manual_seed(0)
        model = transformers.BertForSequenceClassification(config).to(device)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
        lengths = (9 + torch.randperm(50)).tolist()
        losses = []
        for batch, length in zip([*itertools.repeat(4, 49), 3], lengths, strict=True):
            ids, labels = torch.randint(96, (batch, length)), torch.randint(2, (batch,))
            loss = model(ids.to(device), labels=labels.to(device)).loss
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
        return losses

    before = compiles()
    assert train("tpu") == pytest.approx(train("cpu"), rel=1e-4)
    assert compiles() - before <= 8
