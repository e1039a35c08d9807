"""The worker's copy of what the scheduler knows of each request."""

import dataclasses
import random
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy
from numpy.typing import NDArray

from torchtpu._serving.batches import Piece
from torchtpu._serving.sampling import Settings


@dataclasses.dataclass(eq=False)
class Request:
    given: Any  # a NewRequestData
    tokens: list[int]  # the prompt's, then those chosen; the last is negative until it is read
    computed: int
    pages: list[int]
    generator: random.Random
    draws: list[float] = dataclasses.field(default_factory=list)  # one for each chosen token
    partial_results: dict[int, Any] = dataclasses.field(default_factory=dict)  # by first token
    rotary_positions: Any = None  # of a prompt with images, in models that count in three axes

    @property
    def prompt_length(self) -> int:
        return len(self.given.prompt_token_ids)

    @property
    def parameters(self) -> Any:
        return self.given.sampling_params

    def draw(self, ahead: int = 0) -> Settings:
        """A place in the text keeps its draw, so guesses and preemption change no seeded text."""
        given, place = self.parameters, len(self.tokens) - self.prompt_length + ahead
        self.draws += [self.generator.random() for _ in range(len(self.draws), place + 1)]
        top_k = max(given.top_k, 0)
        return Settings(given.temperature, top_k, given.top_p, given.min_p, self.draws[place])

    def keep(self, start: int, result: Any) -> None:
        """For the part of the prompt from `start` on. A preempted prompt starts again."""
        earlier = {at: each for at, each in self.partial_results.items() if at < start}
        self.partial_results = earlier | {start: result}

    def take_results(self) -> list[Any]:
        results, self.partial_results = list(self.partial_results.values()), {}
        return results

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

    def adjust(
        self,
        guesses: Sequence[int],
        factors: NDArray[numpy.float32],
        offsets: NDArray[numpy.float32],
    ) -> None:
        """Fills a row of each, for the token that follows the guesses."""
        given, tokens = self.parameters, [*self.tokens, *(max(x, 0) for x in guesses)]
        output = tokens[self.prompt_length :]
        factors[[x for x in tokens if x < len(factors)]] = given.repetition_penalty  # no images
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


class Turn(NamedTuple):
    """What one step computes of a request."""

    name: str
    request: Request
    start: int
    stop: int
    guesses: Sequence[int]  # the last of those tokens; -1 is padding
    is_due: bool  # it reaches the request's last token, so there is something to choose

    def piece(self) -> Piece:
        tokens = self.request.tokens[self.start : self.stop] + [max(x, 0) for x in self.guesses]
        pages = self.request.pages or [0] * self.stop  # an encoder has no cache
        return Piece(tokens, self.start, pages, wanted=1 + len(self.guesses))


class Requests(dict[str, Request]):
    def __init__(self, seed: int) -> None:
        self._generator = random.Random(seed)  # seeded, because all ranks must draw alike

    def follow(self, step: Any) -> list[Turn]:
        """Takes a SchedulerOutput."""
        for name in step.finished_req_ids:
            self.pop(name, None)
        for new in step.scheduled_new_reqs:  # or preempted ones, with their tokens so far
            seed = new.sampling_params and new.sampling_params.seed
            self[new.req_id] = Request(
                new,
                list(new.prefill_token_ids or new.prompt_token_ids),
                new.num_computed_tokens,
                list(new.block_ids[0] if new.block_ids else ()),
                self._generator if seed is None else random.Random(str(seed)),
            )
        old = step.scheduled_cached_reqs
        for name, pages, computed, chosen in zip(
            old.req_ids,
            old.new_block_ids,
            old.num_computed_tokens,
            old.num_output_tokens,
            strict=True,
        ):
            request = self[name]
            request.computed = computed
            del request.tokens[request.prompt_length + chosen :]  # the scheduler dropped those
            if name in old.resumed_req_ids:
                request.pages.clear()
            request.pages += pages[0] if pages else []
        return [self._turn(name, step) for name in step.num_scheduled_tokens]

    def _turn(self, name: str, step: Any) -> Turn:
        request, guesses = self[name], step.scheduled_spec_decode_tokens.get(name, ())
        stop = request.computed + step.num_scheduled_tokens[name]
        return Turn(name, request, request.computed, stop, guesses, stop >= len(request.tokens))


def output_order(turns: Sequence[Turn]) -> tuple[list[str], dict[str, int]]:
    """The first two fields of a ModelRunnerOutput."""
    return [turn.name for turn in turns], {turn.name: row for row, turn in enumerate(turns)}
