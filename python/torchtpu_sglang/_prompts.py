"""The log-probabilities of prompts."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from torchtpu._serving.steps import States, Stepper
from torchtpu_sglang import _choosing


class _Scores(NamedTuple):
    """Each has a row for each token."""

    following: Tensor
    likeliest: Tensor
    of_likeliest: Tensor
    of_named: Tensor


def _on_the_host(
    stepper: Stepper, states: Tensor, following: Tensor, count: int, named: list[int]
) -> Iterator[_Scores]:
    size = stepper.limits.rows
    for rows, tokens in zip(states.split(size), following.split(size), strict=True):
        padded = functional.pad(rows, (0, 0, 0, size - len(rows))).to("tpu")
        logprobs = stepper.head_of(padded, size).cpu()[: len(rows)].log_softmax(1)
        values, likeliest = logprobs.topk(count)
        yield _Scores(
            logprobs.gather(1, tokens[:, None])[:, 0], likeliest, values, logprobs[:, named]
        )


def _score(
    stepper: Stepper, states: States, row: int, following: Tensor, count: int, named: Any
) -> _Scores:
    if not len(following):
        return _Scores(*torch.zeros(4, 0))
    if _choosing.needs_all_logits(count, named):
        rows = states.of_tokens.cpu()[row : row + len(following)]
        parts = _on_the_host(stepper, rows, following, count, named or [])
        return _Scores(*map(torch.cat, zip(*parts, strict=True)))
    scored = stepper.score(states, row, following.tolist(), _choosing.LIKELIEST)
    tokens, values, _ = map(torch.from_numpy, scored)
    return _Scores(values[:, 0], tokens[:, 1 : 1 + count], values[:, 1 : 1 + count], torch.zeros(0))


def add_scores(output: Any, stepper: Stepper, states: States, batch: Any) -> None:
    """Takes a LogitsProcessorOutput and a ForwardBatch of prompts."""
    lengths = torch.tensor(batch.extend_seq_lens_cpu)
    counts = lengths - torch.tensor(batch.extend_logprob_start_lens_cpu)
    if not counts.any():
        return
    requests = zip(
        (lengths.cumsum(0) - counts).tolist(),
        batch.extend_input_logprob_token_ids_gpu.split(counts.tolist()),
        batch.top_logprobs_nums,
        batch.token_ids_logprobs,
        strict=True,
    )
    scores = [_score(stepper, states, *request) for request in requests]
    output.input_token_logprobs = torch.cat([each.following for each in scores])
    output.input_top_logprobs_idx = [each.likeliest.tolist() for each in scores]
    output.input_top_logprobs_val = [each.of_likeliest.tolist() for each in scores]
    output.input_token_ids_logprobs_val = [each.of_named.tolist() for each in scores]
    output.input_token_ids_logprobs_idx = [
        [named] * len(each.of_named)
        for named, each in zip(batch.token_ids_logprobs, scores, strict=True)
    ]
