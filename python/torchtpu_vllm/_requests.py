"""The worker's copy of what the scheduler knows of each request."""

import dataclasses
import random
from typing import Any

import numpy
from numpy.typing import NDArray

from torchtpu._serving.batches import Piece
from torchtpu._serving.sampling import Settings


@dataclasses.dataclass
class Request:
    tokens: list[int]  # the prompt's, and then those chosen
    prompt_length: int
    computed: int
    pages: list[int]
    parameters: Any  # a SamplingParams
    generator: random.Random

    def piece(self, count: int) -> Piece:
        return Piece(self.tokens[self.computed : self.computed + count], self.computed, self.pages)

    def draw(self) -> Settings:
        given = self.parameters
        return Settings(
            given.temperature,
            max(given.top_k, 0),
            given.top_p,
            given.min_p,
            self.generator.random(),
        )

    def needs_adjusting(self) -> bool:
        given = self.parameters
        has_penalty = (
            given.presence_penalty or given.frequency_penalty or given.repetition_penalty != 1
        )
        is_too_short = len(self.tokens) - self.prompt_length < given.min_tokens
        return bool(
            has_penalty
            or is_too_short
            or given.logit_bias
            or given.allowed_token_ids
            or given.bad_words_token_ids
        )

    def adjust(self, factors: NDArray[numpy.float32], offsets: NDArray[numpy.float32]) -> None:
        """Fills its row of each."""
        given, output = self.parameters, self.tokens[self.prompt_length :]
        factors[self.tokens] = given.repetition_penalty
        counts = numpy.bincount(output, minlength=len(offsets))
        offsets -= given.frequency_penalty * counts + given.presence_penalty * (counts > 0)
        for token, bias in (given.logit_bias or {}).items():
            offsets[token] += bias
        if len(output) < given.min_tokens:
            offsets[list(given.all_stop_token_ids)] = -numpy.inf
        if given.allowed_token_ids:
            offsets[~numpy.isin(numpy.arange(len(offsets)), given.allowed_token_ids)] = -numpy.inf
        for *opening, last in given.bad_words_token_ids or ():
            if not opening or output[-len(opening) :] == opening:
                offsets[last] = -numpy.inf


class Requests(dict[str, Request]):
    def __init__(self, seed: int) -> None:
        self._generator = random.Random(seed)  # seeded, because all ranks must draw alike

    def follow(self, step: Any) -> None:
        """Takes a SchedulerOutput."""
        for name in step.finished_req_ids:
            self.pop(name, None)
        for new in step.scheduled_new_reqs:
            tokens, seed = list(new.prompt_token_ids), new.sampling_params.seed
            generator = self._generator if seed is None else random.Random(str(seed))
            if self.get(new.req_id) and new.prefill_token_ids:  # preempted, and sent anew
                self[new.req_id].computed, self[new.req_id].pages = (
                    new.num_computed_tokens,
                    list(new.block_ids[0]),
                )
            else:
                self[new.req_id] = Request(
                    tokens,
                    len(tokens),
                    new.num_computed_tokens,
                    list(new.block_ids[0]),
                    new.sampling_params,
                    generator,
                )
        old = step.scheduled_cached_reqs
        for name, pages, computed in zip(
            old.req_ids, old.new_block_ids, old.num_computed_tokens, strict=True
        ):
            request = self[name]
            request.computed = computed
            if name in old.resumed_req_ids:
                request.pages.clear()
            request.pages += pages[0] if pages else []
