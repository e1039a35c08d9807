"""Grouped products, for each way to store their operands and to fill their groups."""

import itertools

import pytest
import torch

LENGTH, HEIGHT, WIDTH = 520, 8, 24


def whole(*shape, dtype):
    """Sums of these are exact in float32."""
    return torch.randint(-3, 4, shape).to(dtype)


def by_groups(left, right, ends):
    """Zeros stand for what lies past the last group, which PyTorch leaves open."""
    parts = [slice(start, end) for start, end in itertools.pairwise([0, *ends])]
    if left.dim() == right.dim():
        return torch.stack([left[:, part] @ right[part] for part in parts])
    if left.dim() == 3:
        return by_groups(right.mT, left.mT, ends).mT
    products = [left[part] @ matrix for part, matrix in zip(parts, right, strict=True)]
    return torch.cat([*products, left.new_zeros(len(left) - ends[-1], right.size(2))])


def all_ends(length, groups):
    yield [0] * groups
    yield [length] * groups
    yield [0] * (groups - 1) + [length]
    for reach in (length, length, length // 3):
        yield torch.randint(reach + 1, (groups,)).sort().values.tolist()


@pytest.mark.parametrize(
    ("length", "groups", "dtype", "transposed"),
    [
        (LENGTH, 5, torch.bfloat16, (False, True)),
        (3, 32, torch.float32, (True, False)),
        *(
            pytest.param(*sizes, dtype, transposed, marks=pytest.mark.long)
            for sizes in ((LENGTH, 2), (LENGTH, 32), (1, 4), (40, 1))
            for dtype in (torch.float32, torch.bfloat16, torch.float16)
            for transposed in ((False, False), (True, True))
        ),
    ],
)
@pytest.mark.parametrize("cut", ["rows", "columns", "sums"])
def test_any_filling_of_the_groups(cut, length, groups, dtype, transposed):
    torch.manual_seed(0)
    shapes = {
        "rows": ((length, HEIGHT), (groups, HEIGHT, WIDTH)),
        "columns": ((groups, HEIGHT, WIDTH), (WIDTH, length)),
        "sums": ((HEIGHT, length), (length, WIDTH)),
    }[cut]
    left, right = (whole(*shape, dtype=dtype) for shape in shapes)
    stored = [
        x.mT.contiguous().to("tpu").mT if is_transposed else x.to("tpu")
        for x, is_transposed in zip((left, right), transposed, strict=True)
    ]
    for ends in all_ends(length, groups):
        found = torch._grouped_mm(*stored, torch.tensor(ends, dtype=torch.int32).to("tpu"))
        assert torch.equal(found.cpu(), by_groups(left.float(), right.float(), ends).to(dtype))


def test_one_groups_nan_stays_in_it():
    rows, matrices = torch.ones(6, 4), torch.ones(4, 4, 4)
    rows[2] = rows[5] = matrices[1] = torch.nan
    ends = [2, 2, 3, 5]
    for left, right in ((rows, matrices), (rows.T, rows)):
        on_device = left.to("tpu"), right.to("tpu"), torch.tensor(ends, dtype=torch.int32).to("tpu")
        found = torch._grouped_mm(*on_device).cpu()
        torch.testing.assert_close(found, by_groups(left, right, ends), equal_nan=True)


def test_the_work_follows_the_tokens_and_not_the_idle_experts():
    def estimate(groups):
        rows, matrices = torch.ones(2, 256).to("tpu"), torch.ones(groups, 128, 256).to("tpu")
        ends = torch.full((groups,), 2, dtype=torch.int32).to("tpu")
        with torch.tpu.capture() as programs:
            torch._grouped_mm(rows, matrices.mT, ends).cpu()
        assert "stablehlo.transpose" not in programs[-1].stablehlo()
        return programs[-1].estimate("v6e-1")

    assert estimate(32).flops == estimate(2).flops > 0


def test_padded_rows_are_indexed_where_they_lie(set_bounds):
    """Their number is a product of two sizes that vary, and so does the tiles' size."""
    set_bounds("auto")
    torch.manual_seed(0)
    matrices = whole(2, HEIGHT, WIDTH, dtype=torch.float32)

    def both_passes(multiply, device, x, upstream, ends):
        x, stack = (each.to(device).requires_grad_() for each in (x.clone(), matrices.clone()))
        y = multiply(x.neg().flatten(0, 1), stack, ends).view(upstream.shape)
        return y.neg().detach(), *torch.autograd.grad(y, (x, stack), upstream.to(device))

    for sizes in ((3, 150), (5, 170), (6, 190), (7, 131), (5, 201)):
        inputs = [whole(*sizes, width, dtype=torch.float32) for width in (HEIGHT, WIDTH)]
        ends = [sizes[1] + 7, sizes[0] * sizes[1]]
        offsets = torch.tensor(ends, dtype=torch.int32).to("tpu")
        with torch.tpu.capture() as programs:
            found = [x.cpu() for x in both_passes(torch._grouped_mm, "tpu", *inputs, offsets)]
        torch.testing.assert_close(
            found, both_passes(by_groups, "cpu", *inputs, ends), rtol=0, atol=0
        )
    assert any("stablehlo.scatter" in program.stablehlo() for program in programs)
