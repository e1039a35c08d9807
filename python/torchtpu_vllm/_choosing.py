"""From logits to tokens. Each stage is a program of its own, so that their variants do not
multiply."""

import threading
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy
import torch
from numpy.typing import NDArray
from torch import Tensor
from vllm.v1.outputs import AsyncModelRunnerOutput, LogprobsLists, ModelRunnerOutput

from torch_tpu._internal.sync import synchronize as end_program
from torchtpu._serving import sampling
from torchtpu_vllm._requests import Turn, output_order

Adjustments = tuple[NDArray[numpy.float32], NDArray[numpy.float32]]


def first_rows(turns: Sequence[Turn]) -> list[int]:
    """A turn has a row of logits, and one more for each guess. The last number is their count."""
    return [0, *accumulate(1 + len(turn.guesses) for turn in turns)]


def settings_of(turns: Sequence[Turn]) -> list[sampling.Settings]:
    return [
        turn.request.draw(ahead) if turn.is_due else sampling.Settings()
        for turn in turns
        for ahead in range(1 + len(turn.guesses))
    ]


def no_adjustments(logits: Tensor) -> Adjustments:
    return numpy.ones(logits.shape, numpy.float32), numpy.zeros(logits.shape, numpy.float32)


def adjustments_of(turns: Sequence[Turn], logits: Tensor, grammars: Any) -> Adjustments | None:
    if grammars is None and not any(turn.request.needs_adjusting() for turn in turns):
        return None
    factors, offsets = no_adjustments(logits)
    rows = {}
    for turn, first in zip(turns, first_rows(turns), strict=False):
        rows[turn.name] = range(first, first + 1 + len(turn.guesses))
        for row in rows[turn.name] if turn.request.needs_adjusting() else ():
            turn.request.adjust(turn.guesses[: row - first], factors[row], offsets[row])
    if grammars is not None:
        masked = [row for name in grammars.structured_output_request_ids for row in rows[name]]
        for row, words in zip(masked, grammars.grammar_bitmask, strict=True):
            count = offsets.shape[1]
            bits = numpy.unpackbits(words.view(numpy.uint8), count=count, bitorder="little")
            offsets[row, bits == 0] = -numpy.inf
    return factors, offsets


def adjust(logits: Tensor, adjustments: Adjustments | None) -> Tensor:
    if adjustments:
        given = (torch.from_numpy(each).to(logits.device) for each in adjustments)
        logits = sampling.adjust(logits, *given)
        end_program()
    return logits


class Chosen(NamedTuple):
    tokens: Tensor  # padded to the most rows, so that any step can take them
    described: tuple[Tensor, ...]  # as by `sampling.describe`, or empty


def choose(
    logits: Tensor,
    adjusted: Tensor,
    settings: list[sampling.Settings],
    most_rows: int,
    logprobs: int | None = None,
) -> Chosen:
    """Launches the work, and does not wait for it."""
    padding = 0, most_rows - len(logits)
    tokens = torch.nn.functional.pad(sampling.choose(adjusted, settings).int(), padding)
    end_program()
    if logprobs is None:
        return Chosen(tokens, ())
    described = sampling.describe(logits, tokens[: len(logits)], logprobs)
    end_program()
    return Chosen(tokens, described)


def rehearse(logits: Tensor, most_rows: int, logprobs: int) -> None:
    adjusted = adjust(logits, no_adjustments(logits))
    for settings in (sampling.Settings(), sampling.Settings(1), sampling.Settings(1, top_k=1)):
        for each in (logits, adjusted):  # gathered from several ranks, they are stored differently
            choose(logits, each, [settings], most_rows, logprobs)


class Answer(AsyncModelRunnerOutput):
    """A step's tokens, which stay on the device until vLLM or the next step asks for them."""

    def __init__(self, turns: Sequence[Turn], chosen: Chosen, prompt_logprobs: Any) -> None:
        self.turns, self.chosen, self._prompt_logprobs = turns, chosen, prompt_logprobs
        self._first_rows, self._output = first_rows(turns), None
        self._lock = threading.Lock()  # vLLM may ask on another thread
        for turn, row in zip(turns, self._first_rows, strict=False):
            turn.request.tokens += [-1 - row] * turn.is_due

    def get_output(self) -> Any:
        with self._lock:
            self._output = self._output or self._read()
            return self._output

    def _read(self) -> Any:
        tokens, kept = self.chosen.tokens.tolist(), []
        for turn, first in zip(self.turns, self._first_rows, strict=False):
            # Each token is drawn as if there were no guess, which so changes no distribution.
            right = 0
            while right < len(turn.guesses) and tokens[first + right] == turn.guesses[right]:
                right += 1
            kept.append(tokens[first : first + right + 1] if turn.is_due else [])
        self._kept = [list(each) for each in kept]  # the scheduler shortens its own
        described = [each.cpu().numpy() for each in self.chosen.described]
        logprobs = LogprobsLists(*described, self._first_rows) if described else None
        return ModelRunnerOutput(*output_order(self.turns), kept, logprobs, self._prompt_logprobs)

    def settle(self) -> None:
        """Gives the requests their tokens."""
        self.get_output()
        for turn, kept in zip(self.turns, self._kept, strict=True):
            if turn.request.tokens[-1] < 0:
                turn.request.tokens[-1:] = kept
