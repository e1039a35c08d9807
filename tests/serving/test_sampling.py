import pytest
import torch
from transformers import generation

from torchtpu._serving import sampling
from torchtpu._serving.sampling import Settings

DRAWS = 1000


@pytest.mark.parametrize(
    "settings",
    [
        Settings(1),
        Settings(0.5, top_k=3),
        Settings(2, top_p=0.6),
        Settings(1, min_p=0.2),
        Settings(1.5, 9, 0.8, 0.05),
        Settings(1, top_k=99),
    ],
)
def test_evenly_spread_draws_give_transformers_distribution(settings):
    logits = torch.randn(1, 40, generator=torch.Generator().manual_seed(0)) * 2
    logits[0, [0, 39]] = -torch.inf
    filtered = generation.MinPLogitsWarper(settings.min_p)(None, logits / settings.temperature)
    filtered = generation.TopKLogitsWarper(settings.top_k or 40)(None, filtered)
    expected = generation.TopPLogitsWarper(settings.top_p)(None, filtered).softmax(1)[0]
    rows = [settings._replace(uniform=n / (DRAWS - 1) * (1 - 1e-9)) for n in range(DRAWS)]
    shares = (
        sampling.choose(logits.to("tpu").expand(DRAWS, -1), rows).cpu().bincount(minlength=40)
        / DRAWS
    )
    torch.testing.assert_close(shares, expected, atol=2 / DRAWS, rtol=0)
    assert not shares[expected == 0].any()


def test_greedy_rows_stay_greedy_beside_others_and_are_described():
    logits = torch.tensor([[0.0, 1, 2], [0, 1, 2], [9, 9, 9]], device="tpu")
    chosen = sampling.choose(logits, [Settings(), Settings(1, uniform=0.01)])
    tokens, values, ranks = sampling.describe(logits, chosen, 2)
    assert (tokens[:2].tolist(), ranks[:2].tolist()) == ([[2, 2, 1], [0, 2, 1]], [1, 3])
    torch.testing.assert_close(values[1].cpu(), torch.arange(3.0).log_softmax(0)[[0, 2, 1]])
