"""Random ops: the generator's bits, each distribution's law, and what must not recompile."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import distributions as D

COUNT = 100_000
MASK = 2**32 - 1


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(2024)


def blank(dtype=torch.float32):
    return torch.empty(COUNT, dtype=dtype, device="tpu")


def full(value, dtype=torch.float32):
    return torch.full((COUNT,), value, dtype=dtype, device="tpu")


def wide(value):
    return torch.tensor(value, dtype=torch.float64)


def assert_uniform(shares):
    """Kolmogorov and Smirnov's test, which a right sample fails once in 10,000."""
    shares = shares.flatten().sort().values
    count = len(shares)
    distance = (shares - (torch.arange(count, dtype=torch.float64) + 0.5) / count).abs().max()
    assert distance * math.sqrt(count) < 2.23


def assert_frequencies(outcomes, chances):
    """Pearson's test at the same level, with the rare outcomes pooled."""
    outcomes = outcomes.cpu().flatten().long()
    observed = outcomes.bincount(minlength=len(chances)).double()
    expected = chances.double() * len(outcomes)
    assert len(observed) == len(expected)
    assert not observed[expected < 1e-9].any()
    is_common = expected >= 10
    observed = torch.cat([observed[is_common], observed[~is_common].sum(0, keepdim=True)])
    expected = torch.cat([expected[is_common], expected[~is_common].sum(0, keepdim=True)])
    statistic = ((observed - expected).square() / expected.clamp(min=1)).sum()
    assert torch.special.gammaincc(wide(int(is_common.sum()) / 2), statistic / 2) > 1e-4


def threefry(key, counter, rounds):
    schedule = (*key, key[0] ^ key[1] ^ 0x1BD11BDA)
    x, y = ((word + part) & MASK for word, part in zip(counter, key, strict=True))
    for index in range(rounds):
        distance = (13, 15, 26, 6, 17, 29, 16, 24)[index % 8]
        x = (x + y) & MASK
        y = ((y << distance | y >> (32 - distance)) & MASK) ^ x
        if index % 4 == 3:
            injection = index // 4 + 1
            x = (x + schedule[injection % 3]) & MASK
            y = (y + schedule[(injection + 1) % 3] + injection) & MASK
    return x, y


def test_bits_are_threefry_of_position_and_offset(mode):
    assert threefry((0, 0), (0, 0), 20) == (0x6B200159, 0x99BA4EFE)  # The published test vector.
    generator = torch.Generator("tpu").manual_seed(7 << 32 | 5)
    for offset in (0, 4):
        drawn = torch.rand(2, 1, 3, generator=generator, device="tpu").flatten().tolist()
        assert drawn == [(threefry((5, 7), (i, offset), 13)[1] >> 8) / 2**24 for i in range(6)]


def test_numbers_follow_logical_positions():
    plain = torch.rand(3, 5, device="tpu")
    torch.manual_seed(2024)
    assert torch.equal(torch.empty(5, 3, device="tpu").t().uniform_(), plain)


def test_draws_seeds_and_neighbours_are_independent():
    first, second = blank().uniform_().cpu(), blank().uniform_().cpu()
    torch.manual_seed(2025)
    next_seed = blank().uniform_().cpu()
    for x, y in ((first, second), (first, next_seed), (first[::2], first[1::2])):
        assert_frequencies((x * 16).long() * 16 + (y * 16).long(), torch.full((256,), 1 / 256))


CONTINUOUS = {
    "uniform": (lambda t: blank(t).uniform_(-3, 5), D.Uniform(wide(-3), 5)),
    "normal": (lambda t: blank(t).normal_(2, 3), D.Normal(wide(2), 3)),
    "normal of tensors": (lambda t: torch.normal(full(2, t), full(3, t)), D.Normal(wide(2), 3)),
    "normal of std": (lambda t: torch.normal(2, full(3, t)), D.Normal(wide(2), 3)),
    "log_normal": (lambda t: blank(t).log_normal_(1, 0.5), D.LogNormal(wide(1), 0.5)),
    "exponential": (lambda t: blank(t).exponential_(4), D.Exponential(wide(4))),
    "cauchy": (lambda t: blank(t).cauchy_(1, 2), D.Cauchy(wide(1), 2)),
    "dirichlet": (
        lambda t: D.Beta(full(0.3, t), full(1, t)).sample() ** 0.3,
        D.Uniform(wide(0), 1),
    ),
} | {
    f"gamma {shape}": (
        lambda t, shape=shape: torch._standard_gamma(full(shape, t)),
        D.Gamma(wide(shape), 1),
    )
    for shape in (0.2, 1, 7.5, 1e6)
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", CONTINUOUS)
def test_continuous_law(name, dtype):
    draw, law = CONTINUOUS[name]
    sample = draw(dtype).cpu()
    assert sample.dtype == dtype
    assert_uniform(law.cdf(sample.double()))


def test_normal_moments_and_complex_parts():
    parts = torch.view_as_real(torch.randn(COUNT, dtype=torch.complex64, device="tpu").cpu())
    x, y = parts.double().t() * math.sqrt(2)
    for moment, expected, variance in ((x, 0, 1), (y**2, 1, 2), (x**4, 3, 96), (x * y, 0, 1)):
        assert abs(moment.mean() - expected) < 4 * math.sqrt(variance / COUNT)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_types_stay_inside_their_range(dtype):
    unit = blank(dtype).uniform_().cpu()
    assert 0 <= unit.min() < 0.001 and 0.99 < unit.max() < 1
    assert blank(dtype).random_(4000, 4095).cpu().max().item() < 4095


def masses(law, end):
    return law.log_prob(torch.arange(end, dtype=torch.float64)).exp()


@pytest.mark.parametrize("rate", [0, 0.01, 3, 9.9, 10, 45, 1e6])
def test_poisson_law(rate):
    assert_frequencies(torch.poisson(full(rate)), masses(D.Poisson(wide(rate)), 2 * rate + 100))


@pytest.mark.parametrize(
    ("n", "p"), [(0, 0.5), (1, 0.3), (19, 0.5), (20, 0.5), (9, 1), (500, 0.99), (10**6, 0.2)]
)
def test_binomial_law(n, p):
    assert_frequencies(torch.binomial(full(n), full(p)), masses(D.Binomial(n, wide(p)), n + 1))


WEIGHTS = torch.tensor([0, 3, 1, 0, 0, 4, 2, 0.0])
DISCRETE = {
    "bernoulli": (lambda: blank(torch.bool).bernoulli_(0.3), wide([0.7, 0.3])),
    "bernoulli of zero": (lambda: blank().bernoulli_(0), wide([1, 0])),
    "bernoulli of one": (lambda: blank().bernoulli_(1), wide([0, 1])),
    "bernoulli of tensor": (lambda: full(0.75, torch.bfloat16).bernoulli(), wide([0.25, 0.75])),
    "geometric": (lambda: blank(torch.int32).geometric_(0.2) - 1, 0.2 * 0.8 ** torch.arange(200)),
    "randint": (lambda: torch.randint(-5, 8, (COUNT,), device="tpu") + 5, torch.ones(13) / 13),
    "huge range": (lambda: blank(torch.int64).random_(3 << 40) >> 40, torch.ones(3) / 3),
    "all of int64": (
        lambda: (blank(torch.int64).random_(-(2**63), None) >> 60) + 8,
        torch.ones(16) / 16,
    ),
    "all of uint8": (lambda: blank(torch.uint8).random_(), torch.ones(256) / 256),
    "one category": (lambda: WEIGHTS.to("tpu").expand(COUNT, -1).multinomial(1), WEIGHTS / 10),
    "with replacement": (lambda: WEIGHTS.to("tpu").multinomial(COUNT, True), WEIGHTS / 10),
}


@pytest.mark.parametrize("name", DISCRETE)
def test_discrete_law(name):
    draw, chances = DISCRETE[name]
    assert_frequencies(draw(), chances)


def test_multinomial_without_replacement():
    first, second = WEIGHTS.to("tpu").expand(COUNT, -1).multinomial(2).cpu().t()
    chances = (WEIGHTS[:, None] / 10 * WEIGHTS / (10 - WEIGHTS[:, None])).fill_diagonal_(0)
    assert_frequencies(first * len(WEIGHTS) + second, chances.flatten())


def test_randperm_is_an_even_shuffle():
    order = torch.randperm(COUNT, device="tpu").cpu()
    assert torch.equal(order.sort().values, torch.arange(COUNT))
    blocks = order * 10 // COUNT * 10 + torch.arange(COUNT) * 10 // COUNT
    assert_frequencies(blocks, torch.ones(100) / 100)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_dropout_scales_and_reuses_its_mask(dtype):
    ones = full(1, dtype).requires_grad_()
    output = F.dropout(ones, 0.1)
    output.sum().backward()
    assert torch.equal(ones.grad, output)
    assert output.detach().cpu().unique().tolist() == torch.tensor([0, 1 / 0.9]).to(dtype).tolist()
    assert_frequencies(output != 0, wide([0.1, 0.9]))


def test_rrelu_slopes_reach_the_gradient():
    x = torch.stack([full(-1), full(2)]).requires_grad_()
    output = F.rrelu(x, 0.25, 0.75, training=True)
    output.sum().backward()
    assert torch.equal(x.grad * x, output)
    assert output[1].eq(2).all()
    assert_uniform((x.grad[0].cpu().double() - 0.25) * 2)


def test_changing_parameters_compile_nothing():
    def draw(p):
        x = torch.empty(8, device="tpu")
        parts = [
            x.clone().uniform_(-p, p),
            x.clone().uniform_(2 + p, 4 + p),
            x.clone().normal_(p, p),
            x.clone().bernoulli_(p),
            x.clone().exponential_(p),
            F.dropout(x.fill_(1), p),
        ]
        return torch.stack(parts).cpu()

    draw(0.1)
    compiles = torch.tpu.stats()["compiles"]
    for p in (0.2, 0.3, 0.4):
        assert draw(p)[0].abs().max() <= p
    assert torch.tpu.stats()["compiles"] == compiles


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda x: (x * 2).bernoulli(), "p_in"),
        (lambda x: torch.normal(0, -x), "std >= 0"),
        (lambda x: torch.poisson(-x), "non-negative"),
        (lambda x: (x * 0).multinomial(1), "sum of probabilities"),
        (lambda x: (x / 0).multinomial(2, True), "inf"),
    ],
)
def test_bad_parameters_on_the_device_raise(draw, message):
    with pytest.raises(RuntimeError, match=message):
        draw(torch.ones(3, device="tpu")).cpu()
