"""From logits to tokens. Each stage is a program of its own, so that their variants do not
multiply."""

from typing import Any

import numpy
import torch
from numpy.typing import NDArray
from torch import Tensor
from vllm.v1.outputs import LogprobsLists

from torch_tpu._internal.sync import synchronize as end_program
from torchtpu._serving import sampling

Adjustments = tuple[NDArray[numpy.float32], NDArray[numpy.float32]]


def no_adjustments(logits: Tensor) -> Adjustments:
    return numpy.ones(logits.shape, numpy.float32), numpy.zeros(logits.shape, numpy.float32)


def choose(
    logits: Tensor,
    settings: list[sampling.Settings],
    adjustments: Adjustments | None,
    logprobs: int | None,
) -> tuple[list[int], Any]:
    adjusted = logits
    if adjustments:
        adjusted = sampling.adjust(logits, *(torch.from_numpy(x).to("tpu") for x in adjustments))
        end_program()
    chosen = sampling.choose(adjusted, settings)
    tokens = chosen.tolist()
    if logprobs is None:
        return tokens, None
    described = sampling.describe(logits, chosen, logprobs)
    return tokens, LogprobsLists(*(x.cpu().numpy()[: len(settings)] for x in described))


def rehearse(logits: Tensor, logprobs: int) -> None:
    for settings in (sampling.Settings(), sampling.Settings(1), sampling.Settings(1, top_k=1)):
        for adjustments in (None, no_adjustments(logits)):
            choose(logits, [settings], adjustments, logprobs)
