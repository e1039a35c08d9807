"""From logits to tokens, on the device. A step with a request that needs all of its logits, such as
one with a processor of its own, reads them and leaves them to SGLang's sampler."""

import random
from collections.abc import Callable, Sequence
from typing import Any

import torch
from sglang.srt.layers.sampler import SGLANG_RETURN_ORIGINAL_LOGPROB
from torch import Tensor
from torch.nn import functional

from torch_tpu._internal.sync import synchronize as end_program
from torchtpu._serving import sampling

LIKELIEST = 20  # the most tokens for which the device gives log-probabilities


def _per_row(logits: Tensor, values: Tensor, padding: float) -> Tensor:
    rows = len(logits) - len(values)
    return functional.pad(values.float(), (0, 0, 0, rows), value=padding).to("tpu")


def _adjust(logits: Tensor, penalties: Tensor, factors: Tensor, offsets: Tensor) -> Tensor:
    before, by, after = (
        _per_row(logits, x, padding) for x, padding in ((penalties, 0), (factors, 1), (offsets, 0))
    )
    adjusted = sampling.adjust(logits + before, by, after)
    end_program()
    return adjusted


def _adjusted(logits: Tensor, given: Any) -> Tensor:
    """SGLang works out its penalties and grammars on the host."""
    penalisers = given.penalizer_orchestrator
    is_penalised = penalisers and penalisers.is_required
    given.update_regex_vocab_mask()
    if not is_penalised and given.grammar_mask is None and given.logit_bias is None:
        return logits
    penalties, offsets = torch.zeros(2, len(given), logits.size(1))
    factors = None
    if is_penalised:
        penalisers.accumulate_additive_penalties(penalties)
        factors = penalisers.accumulate_scaling_penalties()
    if given.grammar_mask is not None:
        given.grammar_mask.apply(offsets)
        given.grammar_mask = None
    if given.logit_bias is not None:
        offsets += given.logit_bias
    return _adjust(
        logits, penalties, torch.ones_like(offsets) if factors is None else factors, offsets
    )


def _settings_of(batch: Any, words: int) -> list[sampling.Settings]:
    given = batch.sampling_info
    if given.sampling_seed is None:
        uniforms = torch.rand(len(given)).tolist()  # all ranks have the same seed
    else:
        places = zip(given.sampling_seed.tolist(), batch.seq_lens.tolist(), strict=True)
        uniforms = [random.Random(str(place)).random() for place in places]
    columns = given.temperatures[:, 0], given.top_ks, given.top_ps, given.min_ps
    return [
        sampling.Settings(heat, top_k * (top_k < words), top_p, min_p, uniform, filters_apart=True)
        if top_k > 1
        else sampling.Settings()
        for heat, top_k, top_p, min_p, uniform in zip(
            *(x.tolist() for x in columns), uniforms, strict=True
        )
    ]


def _describe(logits: Tensor, chosen: Tensor, temperatures: Tensor) -> list[Tensor]:
    scaled = logits / _per_row(logits, temperatures, 1)
    tokens, values, _ = sampling.describe(scaled, chosen, min(LIKELIEST, logits.size(1)))
    values = values.clamp(min=torch.finfo(torch.float32).min)  # JSON has no infinity
    return [x.cpu()[: len(temperatures)] for x in (tokens, values)]


def rehearse(logits: Tensor) -> None:
    ones = torch.ones(logits.shape)
    adjusted = _adjust(logits, ones, ones, ones)
    for settings in (sampling.Settings(), sampling.Settings(1), sampling.Settings(1, top_k=2)):
        for each in (logits, adjusted):  # gathered from several ranks, they are stored differently
            chosen = sampling.choose(each, [settings])
            chosen.cpu()
            _describe(each, chosen, ones[:, :1])


def needs_all_logits(likeliest: int, tokens: Sequence[int] | None) -> bool:
    return likeliest > LIKELIEST or tokens is not None


def _read(output: Any, batch: Any) -> None:
    if output.next_token_logits.device.type == "tpu":
        output.next_token_logits = output.next_token_logits.cpu()[: batch.batch_size]


def on_the_host(original: Callable[..., Any], runner: Any, output: Any, batch: Any) -> Any:
    _read(output, batch)
    result = original(runner, output, batch)
    # SGLang gives a list to a request that names no tokens, and its scheduler fails on that.
    if rows := output.next_token_token_ids_logprobs_val:
        output.next_token_token_ids_logprobs_val = list(map(torch.as_tensor, rows))
    return result


def sample(original: Callable[..., Tensor], runner: Any, output: Any, batch: Any) -> Any:
    given = batch.sampling_info
    asked = zip(batch.top_logprobs_nums or (), batch.token_ids_logprobs or (), strict=True)
    if (
        output.next_token_logits.device.type != "tpu"
        or given.has_custom_logit_processor
        or given.sampling_mask_batch_indices is not None
        or runner.sampling_observer is not None
        or any(needs_all_logits(*each) for each in asked)
    ):
        return on_the_host(original, runner, output, batch)
    logits = _adjusted(output.next_token_logits, given)
    output.next_token_logits = None  # the scheduler keeps the rest
    chosen = sampling.choose(logits, _settings_of(batch, logits.size(1)))
    result = chosen.cpu()[: len(given)].long()
    if batch.return_logprob:
        heats = given.temperatures
        tokens, values = _describe(
            logits, chosen, torch.ones_like(heats) if SGLANG_RETURN_ORIGINAL_LOGPROB else heats
        )
        output.next_token_logprobs = values[:, 0]
        if any(counts := batch.top_logprobs_nums):
            output.next_token_top_logprobs_idx, output.next_token_top_logprobs_val = (
                [row[1 : 1 + n] for row, n in zip(x, counts, strict=True)] for x in (tokens, values)
            )
    return result


def read_for_beams(original: Callable[..., None], scheduled: Any, batch: Any, output: Any) -> None:
    if scheduled and any(request.beam_group is not None for request in scheduled.reqs):
        _read(output, batch)
    original(scheduled, batch, output)
