"""The steps of a model that writes text."""

from collections.abc import Sequence
from typing import Any

import numpy
import torch
from torch import Tensor
from vllm.v1.outputs import DraftTokenIds, LogprobsTensors

from torchtpu._serving.steps import States
from torchtpu_vllm import _choosing, _guessing
from torchtpu_vllm._processors import Processors
from torchtpu_vllm._requests import Turn
from torchtpu_vllm._runner import Runner


class Generation:
    tasks = ("generate",)

    def __init__(self, runner: Runner) -> None:
        self._runner, config = runner, runner.config
        most, words = config.model_config.max_logprobs, config.model_config.get_vocab_size()
        self._logprobs = words if most < 0 else min(most, words)
        self._processors = Processors(config)
        self._guesser: _guessing.FromText | _guessing.FromModel | None = None
        self._smaller: list[_guessing.FromModel] = []
        if config.speculative_config and config.speculative_config.method == "ngram":
            self._guesser = _guessing.FromText(config)
        elif config.speculative_config:
            self._guesser = _guessing.FromModel(config)
            self._smaller.append(self._guesser)
        self.runners = [runner, *(each.runner for each in self._smaller)]
        self._answer: _choosing.Answer | None = None  # until its requests have their tokens
        self._guesses: Any = None

    def create_caches(self, pages: int) -> None:
        config = self._runner.config
        tokens = config.scheduler_config.max_num_batched_tokens
        self._runner.create_caches(pages, tokens, config.num_speculative_tokens)
        for each in self._smaller:
            each.create_caches(pages)

    def _rehearse_choosing(self, logits: Tensor) -> None:
        _choosing.rehearse(logits, self._runner.stepper.limits.rows, self._logprobs)

    def rehearse_largest(self) -> None:
        stepper = self._runner.stepper
        self._rehearse_choosing(stepper.rehearse(stepper.limits.tokens, stepper.limits.rows))
        stepper.score(stepper.states_of(stepper.rehearsal(1)), 0, [0], self._logprobs)

    def compile_all(self) -> None:
        self._runner.stepper.compile_all(self._rehearse_choosing, self._logprobs)
        for each in self._smaller:
            each.runner.stepper.compile_all(each.likeliest)

    def start(self, turns: Sequence[Turn]) -> None:
        """Records the step while the device still works on the one before, whose tokens it takes
        from there. A read waits for all launched work, so those are read before the launch."""
        self._turns = turns
        states = self._runner.states_of(turns, self._answer and self._answer.chosen.tokens)
        self.settle()
        self._logits = self._runner.stepper.head_of(states.wanted, _choosing.first_rows(turns)[-1])
        self._prompt_logprobs, row = {}, 0
        for turn in turns:
            if (scores := self._score_prompt(turn, states, row)) is not None:
                self._prompt_logprobs[turn.name] = scores
            row += turn.stop - turn.start

    def settle(self) -> None:
        if self._answer:
            self._answer.settle()
        self._answer = None

    def _score_prompt(self, turn: Turn, states: States, first_row: int) -> Any:
        """Gives the log-probabilities once the prompt is whole."""
        request, count = turn.request, turn.request.parameters.prompt_logprobs
        if count is None or len(request.tokens) > request.prompt_length:
            return None
        columns = slice(1 + (self._logprobs if count < 0 else count))
        if following := request.tokens[turn.start + 1 : turn.stop + 1]:
            stepper = self._runner.stepper
            tokens, values, ranks = stepper.score(states, first_row, following, self._logprobs)
            request.keep(turn.start, (tokens[:, columns], values[:, columns], ranks))
        if not turn.is_due:
            return None
        if not (parts := request.take_results()):
            return LogprobsTensors.empty_cpu(0, columns.stop)
        joined = map(numpy.concatenate, zip(*parts, strict=True))
        return LogprobsTensors(*map(torch.from_numpy, joined))

    def finish(self, grammars: Any) -> Any:
        turns, logits = self._turns, self._logits
        requests, settings = [turn.request for turn in turns], _choosing.settings_of(turns)
        adjustments = _choosing.adjustments_of(turns, logits, grammars)
        if self._processors:
            adjusted = self._processors.apply(logits, requests, settings, adjustments)
        else:
            adjusted = _choosing.adjust(logits, adjustments)
        describes = any(request.parameters.logprobs is not None for request in requests)
        rows, logprobs = self._runner.stepper.limits.rows, self._logprobs if describes else None
        chosen = _choosing.choose(logits, adjusted, settings, rows, logprobs)
        self._answer = answer = _choosing.Answer(turns, chosen, self._prompt_logprobs)
        del self._logits
        if self._runner.config.scheduler_config.async_scheduling:
            return answer
        self.settle()
        if self._guesser:
            self._guesses = DraftTokenIds([x.name for x in turns], self._guesser.guess(turns))
        return answer.get_output()

    def take_guesses(self) -> Any:
        guesses, self._guesses = self._guesses, None
        return guesses
