"""Chooses tokens on the device. Each request brings one uniform number from a generator of its own,
so what else is in the batch does not change its draw."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchtpu._serving.replay import Replay, while_loop

_TOP_BIT = 1 << 29  # of a float32 below 2


class Settings(NamedTuple):
    temperature: float = 0  # 0 takes the likeliest
    top_k: float = 0  # 0 keeps all
    top_p: float = 1
    min_p: float = 0
    uniform: float = 0  # in [0, 1)
    filters_apart: float = False  # top_p is a share of all chances, not of those that others keep


def _highest_threshold(chances: Tensor, weights: Tensor, wanted: Tensor) -> Tensor:
    """That the chances at or above it still weigh `wanted`. Bisection beats a sort on any
    platform."""
    bits = chances.view(torch.int32)

    def try_bit(bit: Tensor, found: Tensor) -> tuple[Tensor, Tensor]:
        weight = torch.where(bits >= found | bit, weights, 0).sum(1, keepdim=True)
        return bit >> 1, torch.where(weight >= wanted, found | bit, found)

    start = bits.new_full((), _TOP_BIT), bits.new_zeros(wanted.shape)
    return while_loop(lambda bit, _: bit > 0, try_bit, start)[1].view(torch.float32)


def _filter(chances: Tensor, top_k: Tensor, top_p: Tensor, min_p: Tensor, apart: Tensor) -> Tensor:
    least = _highest_threshold(chances, torch.ones_like(chances), top_k) * (top_k > 0)
    least = torch.maximum(least, min_p * chances.amax(1, keepdim=True))
    chances = torch.where(chances >= least, chances, 0)
    whole = torch.where(apart > 0, 1, chances.sum(1, keepdim=True))
    least = _highest_threshold(chances, chances.clone(), top_p * whole)
    return torch.where(chances >= least * (top_p < 1), chances, 0)


def _draw(logits: Tensor, settings: Tensor, filters: bool) -> Tensor:
    temperature, top_k, top_p, min_p, uniform, apart = settings.split(1, 1)
    chances = (logits / torch.where(temperature > 0, temperature, 1)).softmax(1)
    if filters:
        chances = _filter(chances, top_k, top_p, min_p, apart)
    sums = chances.cumsum(1)
    # Sums made in parallel can step by a rounding where the chance is 0.
    sums = torch.where(chances > 0, sums, 0)
    drawn = ((sums >= uniform * sums.amax(1, keepdim=True)) & (chances > 0)).byte().argmax(1)
    return torch.where(temperature[:, 0] > 0, drawn, logits.argmax(1))


_draw_plainly = Replay(lambda logits, settings: _draw(logits, settings, filters=False))
_draw_filtered = Replay(lambda logits, settings: _draw(logits, settings, filters=True))


def choose(logits: Tensor, settings: list[Settings]) -> Tensor:
    """`logits` is [request, token], in float32. Rows past the settings are padding."""
    if not any(each.temperature for each in settings):
        return logits.argmax(1)
    padded = settings + [Settings()] * (len(logits) - len(settings))
    table = torch.tensor(padded, dtype=torch.float32).to(logits.device)
    if any(each.top_k > 0 or each.top_p < 1 or each.min_p > 0 for each in settings):
        return _draw_filtered(logits, table)
    return _draw_plainly(logits, table)


def adjust(logits: Tensor, factors: Tensor, offsets: Tensor) -> Tensor:
    """A factor above 1 lowers a logit, whatever its sign."""
    return torch.where(logits > 0, logits / factors, logits * factors) + offsets


def describe(logits: Tensor, chosen: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """The chosen token and the `count` likeliest, their log-probabilities, and the chosen one's
    rank."""
    logprobs = logits.log_softmax(1)
    tokens = torch.cat([chosen[:, None].long(), logprobs.topk(count).indices], 1)
    values = logprobs.gather(1, tokens)
    return tokens, values, (logprobs >= values[:, :1]).sum(1)
