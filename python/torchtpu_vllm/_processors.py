"""Users' logits processors. They run on the host, since their indexing would compile for each new
batch on the device."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from vllm.v1.sample import logits_processor as interface

from torchtpu._serving.sampling import Settings
from torchtpu_vllm import _choosing
from torchtpu_vllm._requests import Request


class Processors:
    def __init__(self, config: Any) -> None:
        kinds = interface._load_custom_logitsprocs(config.model_config.logits_processors)
        if kinds and config.speculative_config:
            raise ValueError(interface.STR_SPEC_DEC_REJECTS_LOGITSPROCS)
        self._all = [kind(config, torch.device("cpu"), False) for kind in kinds]
        self._outputs: dict[Request, list[int]] = {}  # by row; processors keep these very lists

    def __bool__(self) -> bool:
        return bool(self._all)

    def apply(
        self,
        logits: Tensor,
        requests: Sequence[Request],
        settings: Sequence[Settings],
        adjustments: _choosing.Adjustments | None,
    ) -> Tensor:
        """In vLLM's order: those that may change the likeliest token, then the penalties, and the
        others after the temperature."""
        update, used = self._update_for(requests), slice(len(requests))
        for processor in self._all:
            processor.update_state(update)
        padded = logits.cpu()
        padded[used] = self._run(padded[used], keeps_likeliest=False)
        padded = _choosing.adjust(padded, adjustments)
        temperatures = torch.tensor([[each.temperature or 1.0] for each in settings])
        padded[used] = self._run(padded[used] / temperatures, keeps_likeliest=True) * temperatures
        return padded.to(logits.device)

    def _run(self, logits: Tensor, keeps_likeliest: bool) -> Tensor:
        for processor in self._all:
            if processor.is_argmax_invariant() == keeps_likeliest:
                logits = processor.apply(logits)
        return logits

    def _update_for(self, requests: Sequence[Request]) -> Any:
        """The removals, additions and moves that lead from the last step's rows to these."""
        outputs = {request: self._outputs.get(request, []) for request in requests}
        rows = [request if request in outputs else None for request in self._outputs]
        added, moved = [], []
        for request, output in outputs.items():
            output[:] = request.tokens[request.prompt_length :]
            if request not in self._outputs:
                row = [*rows, None].index(None)
                rows[row : row + 1] = [request]
                added.append((row, request.parameters, request.given.prompt_token_ids, output))
        removed = [row for row, request in enumerate(rows) if request is None]
        ways = interface.MoveDirectionality
        for row, request in enumerate(requests):
            if rows[row] is not request:
                old = rows.index(request)
                moved.append((old, row, ways.SWAP if rows[row] else ways.UNIDIRECTIONAL))
                rows[old], rows[row] = rows[row], request
        self._outputs = outputs
        if not (removed or added or moved):
            return None
        return interface.BatchUpdate(len(requests), removed[::-1], added, moved)
