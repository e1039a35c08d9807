import random

import pytest
import torch

from torchtpu._serving import attention
from torchtpu._serving.attention import Cache, Scoring
from torchtpu._serving.batches import Limits, Piece, buckets_up_to

LIMITS = Limits(tokens=128, requests=6, length=300, page=16)
HEADS, KEY_HEADS = 8, 4


def densely(query, key, value, scoring):
    key, value = (x.double().repeat_interleave(HEADS // KEY_HEADS, 1) for x in (key, value))
    scores = torch.einsum("qhf,khf->hqk", query.double(), key) * scoring.scale
    if scoring.cap:
        scores = scoring.cap * torch.tanh(scores / scoring.cap)
    ages = torch.arange(len(key))[:, None] - torch.arange(len(key))
    scores = scores.masked_fill((ages < 0) | (ages >= (scoring.window or len(key))), -torch.inf)
    return torch.einsum("hqk,khf->qhf", scores.softmax(-1), value)


def as_stored(x, dtype, scale):
    largest = torch.finfo(dtype).max
    return (x.float() / scale).clamp(-largest, largest).to(dtype).double() * scale


def step(cache, pieces, parts, scoring, scales):
    batch = LIMITS.lay_out(pieces)
    joined = [torch.cat(each) for each in zip(*parts, strict=True)]
    padding = (0, 0, 0, 0, 0, len(batch.tokens) - len(joined[0]))
    given = (torch.nn.functional.pad(x, padding, value=torch.nan).to("tpu") for x in joined)
    output = attention.attend(*given, cache, batch, scoring, scales).cpu()
    assert not output[len(joined[0]) :].any()
    return output[: len(joined[0])]


def check_ragged_steps(dtype, stored, features, scoring, scales=None, rooms=(16, 128)):
    """In pages that are full of NaN at first."""
    torch.manual_seed(0)
    draw, lengths = random.Random(0), [300, 129, 128, 17, 1]
    cache = Cache.create(100, LIMITS.page, KEY_HEADS, features, stored)
    cache.pages.view(torch.int8).fill_(-1)
    free = draw.sample(range(1, 100), 99)
    pages = [free[19 * index :][:19] for index in range(len(lengths))]
    inputs = [
        [torch.randn(n, heads, features).to(dtype) for heads in (HEADS, KEY_HEADS, KEY_HEADS)]
        for n in lengths
    ]
    factors = [torch.tensor(x).view(-1, 1) for x in scales or (1.0, 1.0)]
    expected = [
        densely(query, *map(as_stored, others, (stored, stored), factors), scoring)
        for query, *others in inputs
    ]
    scales = scales and tuple(torch.tensor(x).to("tpu") for x in scales)
    done, tolerance = [0] * len(lengths), 1e-5 if dtype == torch.float32 else 2e-2
    while done != lengths:
        spans, room = {}, draw.choice(rooms)
        for index in draw.sample(range(len(lengths)), len(lengths)):
            if count := min(draw.choice([1, 1, 3, 70]), room, lengths[index] - done[index]):
                spans[index] = slice(done[index], done[index] + count)
                done[index], room = done[index] + count, room - count
        pieces = [Piece([0] * (x.stop - x.start), x.start, pages[i]) for i, x in spans.items()]
        parts = [[t[x] for t in inputs[i]] for i, x in spans.items()]
        output = step(cache, pieces, parts, scoring, scales)
        wanted = torch.cat([expected[i][x] for i, x in spans.items()])
        torch.testing.assert_close(output.double(), wanted, atol=tolerance, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    [
        (torch.float32, torch.float32, 12, Scoring(0.4)),
        (torch.bfloat16, torch.bfloat16, 64, Scoring(0.1, window=20, cap=2.0)),
        # The last scale is too small, so values are clipped.
        (torch.float32, torch.float8_e4m3fn, 12, Scoring(0.4), (0.3, [1.0, 3.0, 0.1, 0.002])),
        pytest.param(
            (torch.float16, torch.float8_e5m2, 128, Scoring(0.1), (2.0, 0.7)),
            marks=pytest.mark.long,
        ),
    ],
)
def test_ragged_steps_give_dense_attention_whatever_the_pages_held(case, set_bounds):
    set_bounds("off")
    check_ragged_steps(*case)


def test_a_cache_that_does_not_suit_the_queries_is_refused():
    cache, batch = Cache.create(2, 16, 3, 8, torch.float32), LIMITS.lay_out([Piece([0], 0, [1])])
    query, key = (torch.zeros(1, heads, 8, device="tpu") for heads in (4, 3))
    with pytest.raises(RuntimeError, match="does not suit queries"):
        attention.attend(query, key, key, cache, batch, Scoring(1))


def test_buckets_are_few_and_a_step_past_them_is_refused():
    assert buckets_up_to(600) == [1, 4, 16, 32, 64, 128, 256, 512, 600]
    with pytest.raises(ValueError, match="129 tokens"):
        LIMITS.lay_out([Piece([0] * 129, 0, range(1, 20))])


def test_pages_grow_with_the_longest_request():
    assert list(map(attention.page_for_kernel, (1, 256, 257, 2048, 131072))) == [
        16,
        16,
        32,
        128,
        256,
    ]


def program_of_a_step(cache, features=128):
    given = [torch.ones(1, KEY_HEADS, features, dtype=torch.bfloat16).to("tpu") for _ in range(3)]
    torch.tpu.synchronize()
    with torch.tpu.capture() as programs:
        attention.attend(*given, cache, LIMITS.lay_out([Piece([0], 0, [1])]), Scoring(1)).cpu()
    (program,) = programs
    return program


@pytest.mark.parametrize("features", [128, 96], ids=["tuned", "plain"])
def test_a_step_is_estimated_not_to_copy_the_cache(features):
    cache = Cache.create(512, 16, KEY_HEADS, features, torch.bfloat16)
    peak = program_of_a_step(cache, features).estimate("v6e-1").peak_bytes
    assert cache.pages.nbytes <= peak < 1.1 * cache.pages.nbytes


@pytest.mark.slow
@pytest.mark.libtpu
def test_a_step_on_a_tpu_does_not_copy_the_cache():
    cache = Cache.create(2048, 16, KEY_HEADS, 128, torch.bfloat16)
    peak = program_of_a_step(cache).compile_for("v6e-1").peak_bytes
    assert cache.pages.nbytes <= peak < 1.1 * cache.pages.nbytes
