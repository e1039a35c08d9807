import random

import pytest
import torch

from torchtpu._serving import attention
from torchtpu._serving.batches import Limits, Piece, buckets_up_to

LIMITS = Limits(tokens=128, requests=6, length=300, page=16)
HEADS, KEY_HEADS, FEATURES = 4, 2, 8


def densely(query, key, value, scoring):
    key, value = (x.double().repeat_interleave(HEADS // KEY_HEADS, 1) for x in (key, value))
    scores = torch.einsum("qhf,khf->hqk", query.double(), key) * scoring.scale
    if scoring.cap:
        scores = scoring.cap * torch.tanh(scores / scoring.cap)
    ages = torch.arange(len(key))[:, None] - torch.arange(len(key))
    scores = scores.masked_fill((ages < 0) | (ages >= (scoring.window or len(key))), -torch.inf)
    return torch.einsum("hqk,khf->qhf", scores.softmax(-1), value)


def step(cache, pieces, parts, scoring):
    batch = LIMITS.lay_out(pieces)
    joined = [torch.cat(each) for each in zip(*parts, strict=True)]
    padding = (0, 0, 0, 0, 0, len(batch.tokens) - len(joined[0]))
    given = (torch.nn.functional.pad(x, padding, value=torch.nan).to("tpu") for x in joined)
    return attention.attend(*given, cache, batch, scoring).cpu()[: len(joined[0])]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "scoring", "tolerance"),
    [
        (torch.float32, attention.Scoring(0.4), 1e-5),
        (torch.bfloat16, attention.Scoring(0.4, window=20, cap=2.0), 2e-2),
    ],
)
def test_ragged_steps_give_dense_attention_whatever_the_pages_held(
    dtype, scoring, tolerance, set_bounds
):
    set_bounds("off")
    torch.manual_seed(0)
    draw, lengths = random.Random(0), [300, 129, 128, 17, 1]
    cache = attention.Cache.create(100, LIMITS.page, KEY_HEADS * FEATURES, dtype)
    for each in cache:
        each.fill_(torch.nan if each.is_floating_point() else -1)  # the bits of a NaN
    free = draw.sample(range(1, 100), 99)
    pages = [free[19 * index :][:19] for index in range(len(lengths))]
    inputs = [
        [torch.randn(n, heads, FEATURES).to(dtype) for heads in (HEADS, KEY_HEADS, KEY_HEADS)]
        for n in lengths
    ]
    expected, done = [densely(*each, scoring) for each in inputs], [0] * len(lengths)
    while done != lengths:
        spans, room = {}, draw.choice([16, 128])
        for index in draw.sample(range(len(lengths)), len(lengths)):
            if count := min(draw.choice([1, 1, 3, 70]), room, lengths[index] - done[index]):
                spans[index] = slice(done[index], done[index] + count)
                done[index], room = done[index] + count, room - count
        pieces = [Piece([0] * (x.stop - x.start), x.start, pages[i]) for i, x in spans.items()]
        output = step(cache, pieces, [[t[x] for t in inputs[i]] for i, x in spans.items()], scoring)
        wanted = torch.cat([expected[i][x] for i, x in spans.items()])
        torch.testing.assert_close(output.double(), wanted, atol=tolerance, rtol=0)


def test_the_turns_follow_the_tokens_present():
    def turns(*starts):
        pieces = [Piece([0], start, range(1, 20)) for start in starts]
        return sum(int(tiles.chunks.sum()) for tiles in LIMITS.lay_out(pieces, "cpu").tiles)

    assert [turns(0), turns(127), turns(128), turns(5, 299, 5, 5, 5)] == [1, 1, 2, 3 + 1]


def test_buckets_are_few_and_a_step_past_them_is_refused():
    assert buckets_up_to(600) == [1, 4, 16, 64, 128, 256, 512, 600]
    with pytest.raises(ValueError, match="129 tokens"):
        LIMITS.lay_out([Piece([0] * 129, 0, range(1, 20))])


@pytest.mark.slow
@pytest.mark.libtpu
def test_a_step_on_a_tpu_does_not_copy_the_cache():
    cache = attention.Cache.create(2048, 16, 256, torch.bfloat16)
    given = [torch.ones(1, 2, 128, dtype=torch.bfloat16).to("tpu") for _ in range(3)]
    torch.tpu.synchronize()
    with torch.tpu.capture() as programs:
        attention.attend(
            *given, cache, LIMITS.lay_out([Piece([0], 0, [1])]), attention.Scoring(1)
        ).cpu()
    (program,) = programs
    assert (
        2 * cache.keys.nbytes <= program.compile_for("v6e-1").peak_bytes < 2.2 * cache.keys.nbytes
    )
