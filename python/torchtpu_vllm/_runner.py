"""One step of the model, and the choice of its tokens.

A step is a few programs in a row, each with few variants: the layers, by the bucket of tokens; and
then the head and each stage of sampling, by the bucket of requests.
"""

from typing import Any

import numpy
import torch
from numpy.typing import NDArray
from torch import Tensor
from vllm.forward_context import set_forward_context
from vllm.v1.outputs import LogprobsLists

from torch_tpu._internal.sync import synchronize as end_program
from torchtpu._serving import sampling
from torchtpu._serving.batches import Limits, Piece, bucket_of, buckets_up_to

Adjustments = tuple[NDArray[numpy.float32], NDArray[numpy.float32]]


class Runner:
    def __init__(self, model: Any, config: Any) -> None:
        scheduler, self._model, self._config = config.scheduler_config, model, config
        self.limits = Limits(
            scheduler.max_num_batched_tokens,
            scheduler.max_num_seqs,
            config.model_config.max_model_len,
            config.cache_config.block_size,
        )
        self.vocabulary: int = config.model_config.get_vocab_size()
        most = config.model_config.max_logprobs
        self._most_logprobs = self.vocabulary if most < 0 else min(most, self.vocabulary)

    def last_states(self, pieces: list[Piece]) -> Tensor:
        batch = self.limits.lay_out(pieces)
        with set_forward_context(batch, self._config):
            states: Tensor = self._model(input_ids=batch.tokens, positions=batch.positions)[
                batch.last_rows
            ]
        del batch
        end_program()
        return states

    def logits_of(self, states: Tensor, count: int) -> Tensor:
        logits: Tensor = (
            self._model.compute_logits(states[: bucket_of(count, len(states))]).float().contiguous()
        )
        end_program()
        return logits

    def no_adjustments(self, logits: Tensor) -> Adjustments:
        return numpy.ones(logits.shape, numpy.float32), numpy.zeros(logits.shape, numpy.float32)

    def choose(
        self,
        logits: Tensor,
        settings: list[sampling.Settings],
        adjustments: Adjustments | None,
        describes: bool,
    ) -> tuple[list[int], Any]:
        adjusted = logits
        if adjustments:
            adjusted = sampling.adjust(
                logits, *(torch.from_numpy(x).to("tpu") for x in adjustments)
            )
            end_program()
        chosen = sampling.choose(adjusted, settings)
        tokens = chosen.tolist()
        if not describes:
            return tokens, None
        described = sampling.describe(logits, chosen, self._most_logprobs)
        return tokens, LogprobsLists(*(x.cpu().numpy()[: len(settings)] for x in described))

    def rehearse_layers(self, tokens: int) -> Tensor:
        """Fills a step with requests that lie in page 0."""
        counts = [
            min(self.limits.length, tokens - at) for at in range(0, tokens, self.limits.length)
        ]
        return self.last_states(
            [Piece([0] * n, 0, [0] * n) for n in counts[: self.limits.requests]]
        )

    def rehearse_choice(self, states: Tensor, requests: int) -> None:
        logits = self.logits_of(states, requests)
        for settings in (sampling.Settings(), sampling.Settings(1), sampling.Settings(1, top_k=1)):
            self.choose(logits, [settings], self.no_adjustments(logits), describes=True)

    def compile_all(self) -> None:
        for tokens in buckets_up_to(self.limits.tokens):
            states = self.rehearse_layers(tokens)
        for requests in buckets_up_to(self.limits.requests):
            self.rehearse_choice(states, requests)
