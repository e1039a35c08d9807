"""Speculative decoding: cheap guesses at a request's next tokens, which one step then checks."""

from collections.abc import Sequence
from typing import Any

import numpy
from torch import Tensor
from vllm.config import replace

from torchtpu._serving.batches import Piece
from torchtpu_vllm import _choosing
from torchtpu_vllm._requests import Turn
from torchtpu_vllm._runner import Runner


class FromText:
    """Guesses that the text goes on as it did the last time its final words appeared."""

    def __init__(self, config: Any) -> None:
        from vllm.v1.spec_decode.ngram_proposer import NgramProposer  # slow to import

        self._proposer = NgramProposer(config)

    def guess(self, turns: Sequence[Turn]) -> Any:
        lengths = numpy.array([len(turn.request.tokens) for turn in turns], numpy.int32)
        texts = numpy.zeros((len(turns), lengths.max()), numpy.int32)
        for text, turn in zip(texts, turns, strict=True):
            text[: len(turn.request.tokens)] = turn.request.tokens
        chosen = [turn.request.tokens[-1:] * turn.is_due for turn in turns]
        return self._proposer.propose(self._proposer.k, chosen, lengths, texts)


class FromModel:
    """Guesses a smaller model's likeliest tokens. Its cache has the same pages as the main one."""

    def __init__(self, config: Any) -> None:
        asked = config.speculative_config
        asked.verify_equal_vocab_size_if_draft_model()
        self._count = asked.num_speculative_tokens
        smaller = replace(
            config,
            model_config=asked.draft_model_config,
            quant_config=None,
            lora_config=None,
            speculative_config=None,
        )
        self.runner = Runner(smaller, prefix="draft_model")

    def create_caches(self, pages: int) -> None:
        """Its steps also hold the token that the main model has just chosen for each request."""
        scheduler = self.runner.config.scheduler_config
        self.runner.create_caches(pages, scheduler.max_num_batched_tokens + scheduler.max_num_seqs)

    def likeliest(self, logits: Tensor) -> Tensor:
        return _choosing.choose(logits, logits, [], self.runner.stepper.limits.rows).tokens

    def guess(self, turns: Sequence[Turn]) -> list[list[int]]:
        """Each of its steps takes the last one's tokens on the device."""
        stepper, chosen = self.runner.stepper, list[Tensor]()
        ends, counts, pieces = [], [], []
        for turn in turns:
            request, limits = turn.request, stepper.limits
            room = min(len(request.pages) * limits.page, limits.length)
            ends.append(end := min(len(request.tokens) if turn.is_due else turn.stop, room))
            has_last = end == len(request.tokens) and turn.is_due
            counts.append(min(self._count, room - end + 1) if has_last else 0)
            if end <= turn.start:  # past what the smaller model can read
                pieces.append(Piece([0], 0, [0]))
            else:
                pieces.append(Piece(request.tokens[turn.start : end], turn.start, request.pages))
        for ahead in range(max(1, *counts)):
            states = stepper.states_of(pieces, chosen[-1] if chosen else None)
            chosen.append(self.likeliest(stepper.head_of(states.wanted, len(pieces))))
            pieces = [
                Piece([-1 - row], ends[row] + ahead, turn.request.pages)
                if ahead + 1 < counts[row]
                else Piece([0], 0, [0])  # keeps its row
                for row, turn in enumerate(turns)
            ]
        guesses = zip(*(each.tolist() for each in chosen), strict=True)
        return [list(each[:count]) for each, count in zip(guesses, counts, strict=False)]
