"""Moving data keeps its bits, so that codes which are packed into a float type survive."""

import pytest
import torch
import torch.nn.functional as F


def _order(x):
    return (torch.arange(len(x)) * 7 % len(x)).to(x.device)


def _written(x):
    y = x.clone()
    y[1:3] = x[-2:]
    return y


MOVES = {
    "cat": lambda x: torch.cat([x[2:], x[:2]]),
    "stack": lambda x: torch.stack([x, x.flip(0)], -1),
    "transpose": lambda x: x.t().contiguous(),
    "slice": lambda x: x[1:, ::2].contiguous(),
    "moving slice": lambda x: torch.stack([x[start : start + 2].clone() for start in range(3)]),
    "flip": lambda x: x.flip(1),
    "roll": lambda x: x.roll(3, 1),
    "index": lambda x: x[_order(x)],
    "expand": lambda x: x[-1, -1].expand(2, 5).contiguous(),
    "repeat": lambda x: x.repeat(2, 1),
    "pad": lambda x: F.pad(x, (1, 1)),
    "where": lambda x: torch.where(_order(x)[:, None] > 2, x, x.flip(1)),
    "index_put": lambda x: x.flip(1).index_put_((_order(x)[:3],), x[:3]),
    "masked_fill": lambda x: x.masked_fill(_order(x)[:, None] > 2, 0),
    "write": _written,
}


@pytest.mark.parametrize("shape", [(5, 7), (257, 259)], ids=["small", "large"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float8_e5m2], ids=str)
@pytest.mark.filterwarnings("ignore:a loop keeps compiling")
@pytest.mark.not_posed  # the CPU's compiler needs a rewrite for this that a TPU's text lacks
def test_nans_and_subnormals_keep_their_bits(dtype, shape):
    integers = torch.int16 if dtype.itemsize == 2 else torch.int8
    top = torch.iinfo(integers).max
    codes = torch.tensor([1, 2, top, top - 1, top - 2, top - 126, -1, -2, -3, -127, -top])
    count = shape[0] * shape[1]
    x = codes[torch.arange(count) % len(codes)].to(integers).view(dtype).view(shape)
    damaged = [
        name
        for name, move in MOVES.items()
        if not torch.equal(move(x.to("tpu")).cpu().view(integers), move(x.view(integers)))
    ]
    assert not damaged
