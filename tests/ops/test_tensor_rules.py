"""Factories, reductions, sorting and indexing, where PyTorch's own samples do not reach."""

import pytest
import torch
import torch.nn.functional as F

INF = float("inf")
NAN = float("nan")


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(len(shape)))


def whole(high, *shape):
    return torch.randint(high, shape, generator=torch.Generator().manual_seed(high))


def as_list(results):
    return [results] if isinstance(results, torch.Tensor) else list(results)


def compare(compute, *inputs, **tolerances):
    expected = as_list(compute(*(x.clone() for x in inputs)))
    actual = as_list(compute(*(x.to("tpu") for x in inputs)))
    torch.testing.assert_close([x.cpu() for x in actual], expected, equal_nan=True, **tolerances)
    return actual, expected


def gradient(compute, x):
    x = x.detach().requires_grad_()
    output = compute(x)
    return output.detach(), *torch.autograd.grad(output, x, noise(*output.shape).to(x.device))


ODD = torch.tensor(
    [
        [4.0, NAN, -7.0, -NAN, 2.0],
        [0.0, -0.0, INF, -INF, INF],
        [-INF, -INF, -INF, -INF, -INF],
        [NAN, NAN, NAN, NAN, NAN],
        [3.0, 1.0, 3.0, 1.0, 2.0],
    ]
)
LONG_ODD = torch.cat([noise(5, 300), ODD, noise(5, 300)], 1)
EDGE_VALUES = {
    "extremes": lambda x: (x.amax(1), x.amin(1), x.amax(0), x.max(), *x.max(1), *x.min(1)),
    "positions": lambda x: (x.argmax(1), x.argmin(1), x.argmax(), x[1:3].argmin()),
    "running extremes": lambda x: (*x.cummax(1), *x.cummin(1)),
    "exponentials": lambda x: (x.logsumexp(1), x.logcumsumexp(1)),
    "sorts": lambda x: (*x.sort(stable=True), *x.sort(stable=True, descending=True)),
    "top": lambda x: (x.topk(3).values, x.topk(3, largest=False).values, x.kthvalue(4).values),
    "medians": lambda x: (*x.median(1), x.nanmedian(1).values, x.median(), x.nanmedian()),
    "norms": lambda x: [torch.linalg.vector_norm(x, p, 1) for p in (0, 1, 2, INF, -INF, -1)],
    "truth": lambda x: (x.all(1), x.any(1), x.count_nonzero(1), x.nansum(1)),
    "triangles": lambda x: (x.tril(1), x.triu(-1), x[:, :5].trace(), x[:, :5].diag_embed(1)),
    "searches": lambda x: (torch.bucketize(x, x[4].sort().values), torch.isin(x, x[1])),
}


@pytest.mark.parametrize("source", [ODD, LONG_ODD], ids=["short", "long"])
@pytest.mark.parametrize("name", EDGE_VALUES)
def test_nans_infinities_and_ties(name, source):
    compare(EDGE_VALUES[name], source)


def test_means_and_spreads_of_equal_numbers_are_exact():
    ones, tenths = torch.ones(47, device="tpu"), torch.full((1001,), 0.1, device="tpu")
    results = torch.stack([ones[:41].mean(), ones.mean(), tenths.var(), tenths.std(correction=0)])
    assert results.tolist() == [1, 1, 0, 0]


def test_half_sums_round_once():
    ones = torch.ones(5000, dtype=torch.bfloat16)
    compare(lambda x: (x.sum(), x.cumsum(0), x.mean(), x.norm()), ones, rtol=0, atol=0)


def test_long_scans():
    compare(lambda x: (x.cumsum(0), (x > 2**39).cumsum(0), *x.cummax(0)), whole(2**40, 300_000))


def test_hashes_of_special_floats():
    values = torch.tensor([[0.0, -0.0, 1.5, -INF, 1e-30, 3e38]])
    compare(lambda x: torch.hash_tensor(x, 0).view(torch.int64), values)


def test_one_half_precision_element_may_overflow():
    compare(lambda x: torch.where(x > 0, x, -1e9), noise(6).half())
    with pytest.raises(RuntimeError, match="overflow"):
        torch.full((2,), -1e9, dtype=torch.half, device="tpu")


def test_ranges():
    def compute(x):
        options = {"device": x.device}
        return (
            torch.arange(2**40, 2**40 + 9, 2, **options),
            torch.arange(5, -(2**33), -(2**31), **options),
            torch.arange(-1, 1, 0.01, **options),
            torch.arange(250, 270, dtype=torch.bfloat16, **options),
            torch.linspace(0, 49, 50, dtype=torch.int64, **options),
            torch.logspace(0, 9, 10, dtype=torch.int64, **options),
        )

    compare(compute, torch.zeros(1))


MASK = whole(2, 4, 5).bool()
ROWS = torch.tensor([3, -1, 0, 3])
SUBSCRIPTS = {
    "apart": lambda mask, rows: (rows[:, None], slice(None), rows),
    "together": lambda mask, rows: (slice(None), rows[:, None], rows.int()),
    "mask": lambda mask, rows: (mask,),
    "late mask": lambda mask, rows: (slice(None), mask[0]),
    "mask and index": lambda mask, rows: (mask, rows[:1]),
    "host index": lambda mask, rows: (rows.cpu(), torch.tensor(2)),
}


@pytest.mark.parametrize("name", SUBSCRIPTS)
def test_subscripts(name):
    def compute(x, mask, rows):
        key = SUBSCRIPTS[name](mask, rows)
        filled, doubled = x.clone(), x.clone()
        filled[key] = 7.5
        doubled[key] = 2 * x[key]
        return *gradient(lambda x: x[key], x), filled, doubled

    compare(compute, noise(4, 5, 6), MASK, ROWS)


def test_expanded_and_short_indices():
    def compute(x, rows):
        results = []
        for index in (rows[:, :, None].expand(-1, -1, 6), rows[:1, :, None].expand(3, -1, 4)):
            results += gradient(lambda x, index=index: x.gather(1, index), x)
            results.append(x.scatter_reduce(1, index, -x, "mean", include_self=False))
        return results

    compare(compute, noise(4, 5, 6), whole(5, 4, 3))


def test_the_last_write_to_a_place_wins():
    def compute(x, index):
        source = torch.arange(40.0, device=x.device)
        return x.scatter(0, index, source), x.index_put((index,), source), x.put(index, source)

    compare(compute, torch.zeros(6), whole(5, 40))


@pytest.mark.parametrize("bag_mode", ["sum", "mean", "max"])
def test_bags_with_padding_and_empty_bags(bag_mode):
    def compute(table, ids, offsets):
        options = {"mode": bag_mode, "padding_idx": 2, "include_last_offset": True}
        return gradient(lambda table: F.embedding_bag(ids, table, offsets, **options), table)

    ids, offsets = torch.tensor([1, 2, 1, 2, 2, 0, 4, 4]), torch.tensor([0, 0, 3, 5, 8, 8])
    compare(compute, noise(5, 3), ids, offsets)


def test_unique_rows_and_repeats():
    def compute(x):
        return (
            *x.unique(dim=0, return_inverse=True, return_counts=True),
            *x.unique_consecutive(return_inverse=True, return_counts=True),
            x.repeat_interleave(x[:, 0], dim=0),
            x.flatten().bincount(minlength=7),
        )

    compare(compute, whole(3, 40, 2))


def test_integer_histogram():
    ids = whole(8, 100)
    counts = torch.histc(ids.int().to("tpu"), bins=8, min=0, max=7)
    torch.testing.assert_close(counts.cpu(), ids.bincount().int())


def test_strides_follow_the_input():
    def compute(x, rows):
        return (
            torch.cat([x, x], 1),
            torch.cat([x, x.contiguous()], 1),
            torch.stack([x, x]),
            x.flip(2),
            x.roll(1, 1),
            x[rows],
            x[:, :, rows],
            x[:, rows, :, rows],
            x.sort(2).values,
            F.pad(x, (1, 2)),
            F.pad(x, (-1, 0)),
            F.pixel_shuffle(x, 2),
            F.channel_shuffle(x, 2),
            x.index_fill(0, rows, 2.0),
        )

    images = noise(4, 8, 5, 6).contiguous(memory_format=torch.channels_last)
    actual, expected = compare(compute, images, ROWS)
    assert [x.stride() for x in actual] == [x.stride() for x in expected]


BAD_VALUES = {
    "index": lambda x, bad: x[bad],
    "negative index": lambda x, bad: x[-1 - bad],
    "index that wraps in 32 bits": lambda x, bad: x[bad * 2**32],
    "index_put": lambda x, bad: x.index_put((bad,), x[0]),
    "index_select": lambda x, bad: x.index_select(0, bad),
    "column index_select": lambda x, bad: x.index_select(1, bad),
    "index_add": lambda x, bad: x.index_add(0, bad, x[:2]),
    "index_copy": lambda x, bad: x.index_copy(0, bad, x[:2]),
    "index_fill": lambda x, bad: x.index_fill(0, bad, 1.0),
    "gather": lambda x, bad: x.gather(0, bad[None]),
    "negative gather": lambda x, bad: x.gather(0, -bad[None].sign()),
    "scatter": lambda x, bad: x.scatter(0, bad[None], 1.0),
    "take": lambda x, bad: x.take(3 * bad),
    "embedding": lambda x, bad: F.embedding(bad, x),
    "bag": lambda x, bad: F.embedding_bag(bad[None], x),
    "too few values": lambda x, bad: x.index_put((x > -INF,), x[0]),
    "short source": lambda x, bad: x.masked_scatter(x > -INF, x[0]),
    "negative repeats": lambda x, bad: torch.repeat_interleave(bad - 1),
    "negative bin": lambda x, bad: (bad - 1).bincount(),
    "assertion": lambda x, bad: torch._assert_async(bad[0]) or x + 1,
}


@pytest.mark.parametrize("name", BAD_VALUES)
def test_bad_values_raise_by_the_next_read(name):
    x, bad = noise(4, 3), torch.tensor([0, 4])
    with pytest.raises((IndexError, RuntimeError)) as on_cpu:
        BAD_VALUES[name](x, bad)
    with pytest.raises(on_cpu.type):
        BAD_VALUES[name](x.to("tpu"), bad.to("tpu")).cpu()
    compare(torch.sum, x)


def test_writes_under_a_mask_read_nothing():
    x, mask = noise(4, 5, 6).to("tpu"), MASK.to("tpu")
    rows = noise(int(MASK.sum()), 6).to("tpu")
    torch.tpu.synchronize()
    before = torch.tpu.stats()["launches"]
    x[mask] = 1.0
    x[mask] = rows[0]
    x[mask] = rows
    x.masked_scatter_(mask[:, :, None], rows)
    x.cpu()
    assert torch.tpu.stats()["launches"] == before + 1


def test_new_scalars_compile_nothing():
    def compute(x, step):
        return torch.cat(
            [
                torch.arange(step, step + 2, device=x.device),
                torch.full((2,), step / 4, device=x.device),
                torch.linspace(step, 2 * step, 3, device=x.device),
                x.clone().fill_(step),
                F.pad(x, (1, 0), value=step),
                x.scatter(0, x.argmax(0, keepdim=True), step),
            ]
        )

    compiles = []
    for step in range(2, 8):
        compare(lambda x, step=step: compute(x, step), noise(3))
        compiles.append(torch.tpu.stats()["compiles"])
    assert compiles[-1] == compiles[0]


def test_comparisons_that_the_compiler_folds_keep_their_sign():
    def compute(x):
        zero = torch.arange(1, device=x.device)
        return zero >= -torch.ones_like(zero), x[zero]

    compare(compute, noise(3))


@pytest.mark.filterwarnings("ignore:Use of index_put_ on expanded tensors")
@pytest.mark.parametrize("accumulate", [False, True])
def test_index_put_writes_through_an_expanded_tensor(accumulate):
    def bases(device):
        rows, columns = torch.tensor([2, 1]).to(device), torch.tensor([3, 0]).to(device)
        mask = (torch.arange(12).view(3, 4) % 5 == 1).to(device)
        cases = [
            ((1, 4), (rows, columns), noise(2)),
            ((1, 4), (mask,), noise(3)),
            ((3, 1), (rows,), noise(2, 1)),
        ]
        for shape, indices, values in cases:
            base = noise(*shape).to(device)
            base.expand(3, 4).index_put_(indices, values.to(device), accumulate)
            yield base

    torch.testing.assert_close([base.cpu() for base in list(bases("tpu"))], list(bases("cpu")))


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda x: x[(x > 0).byte()], "torch.uint8 is now deprecated"),
        (lambda x: x[:1].std(), r"std\(\): degrees of freedom is <= 0"),
        (lambda x: x[:1].expand(3).masked_fill_(x > 0, 2), "masked_fill_ on expanded tensors"),
        (lambda x: x[:1].expand(3).index_fill_(0, x.long(), 2), "index_fill_ on expanded tensors"),
        (lambda x: x[:1].expand(3).index_put_([x.long()], x[1]), "index_put_ on expanded tensors"),
    ],
)
def test_each_call_warns_where_the_cpu_does(call, words):
    for device in ("cpu", "tpu", "tpu"):
        with pytest.warns(UserWarning, match=words) as caught:
            call(torch.ones(3).to(device))
        assert [warning.filename for warning in caught] == [__file__]


def test_a_number_keeps_the_format_of_images_of_one_pixel():
    images = torch.ones(2, 3, 1, 1).to(memory_format=torch.channels_last)
    for call in (
        lambda x: x * 5,
        lambda x: x > 5,
        lambda x: x.clamp(0),
        lambda x: x.add(x, alpha=2),
    ):
        assert call(images.to("tpu")).stride() == call(images).stride()


@pytest.mark.parametrize("device", ["cpu", "tpu"])
def test_a_fill_may_not_overwrite_what_says_where_to_fill(device):
    index, mask = torch.tensor([2, 1, 0]).to(device), torch.tensor([True, False, True]).to(device)
    with pytest.raises(RuntimeError, match="unsupported operation"):
        index.index_fill_(0, index, 0)
    with pytest.raises(RuntimeError, match="unsupported operation"):
        mask[1:].masked_fill_(mask[:-1], False)
    assert not mask.masked_fill_(mask, False).any()
