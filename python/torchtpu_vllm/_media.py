"""Images and the like. The model's encoder turns each into embeddings, which take the place of
some of the prompt's tokens."""

from collections.abc import Sequence
from typing import Any

import numpy
import torch
from torch import Tensor
from vllm.multimodal import MULTIMODAL_REGISTRY
from vllm.multimodal.encoder_budget import MultiModalBudget
from vllm.multimodal.utils import group_and_batch_mm_kwargs

from torch_tpu._internal.sync import synchronize as end_program
from torchtpu._serving.batches import Batch
from torchtpu_vllm._requests import Request, Requests, Turn

_AXES = ("time", "height", "width")  # of the positions in models such as Qwen2-VL


class Media:
    """For a model that takes only text, this passes the tokens through."""

    def __init__(self, config: Any, model: Any) -> None:
        self._config, self._model, described = config, model, config.model_config
        self._is_used = MULTIMODAL_REGISTRY.supports_multimodal_inputs(described)
        self._axes = _AXES if self._is_used and described.uses_mrope else ()
        self.extras = ("media_rows", *self._axes) if self._is_used else ()
        self.encoded: dict[str, Tensor] = {}  # on the host, where slicing them compiles nothing
        self.state: list[Tensor] = []
        if self._is_used:
            rows = 1 + config.scheduler_config.max_num_batched_tokens  # the first is for text
            shape = rows, described.get_inputs_embeds_size()
            self.state = [torch.zeros(shape, dtype=described.dtype).to("tpu")]
            self._check_joining(torch.ones(1, shape[1], dtype=described.dtype))

    def _check_joining(self, embedding: Tensor) -> None:
        """A step puts embeddings in place as they are, so the model must do likewise."""
        tokens, is_media = torch.zeros(1, dtype=torch.int32, device="tpu"), torch.tensor([True])
        joined = self._model.embed_input_ids(tokens, [embedding.to("tpu")], is_multimodal=is_media)
        if not torch.equal(joined.cpu(), embedding):
            raise ValueError(
                f'vLLM on the "tpu" device does not support how {type(self._model).__name__} '
                "joins media to text. With --language-model-only it serves text alone."
            )

    def follow(self, step: Any, requests: Requests) -> None:
        """Encodes and forgets what a SchedulerOutput says."""
        for identifier in step.free_encoder_mm_hashes:
            self.encoded.pop(identifier, None)
        for name, indices in step.scheduled_encoder_inputs.items():
            for item in (requests[name].given.mm_features[index] for index in indices):
                if item.data is not None:
                    self.encoded[item.identifier] = self._encode(item.modality, item.data)

    def _encode(self, modality: str, data: Any) -> Tensor:
        """One at a time, so that the encoder's programs depend only on the item's size."""
        end_program()
        ((_, _, arguments),) = group_and_batch_mm_kwargs([(modality, data)], device="tpu")
        embeddings: Tensor = self._model.embed_multimodal(**arguments)[0]
        return embeddings.cpu()

    def rehearse(self) -> None:
        """Encodes the largest item, as vLLM does."""
        if not self._is_used or self._config.model_config.multimodal_config.skip_mm_profiling:
            return
        budget = MultiModalBudget(self._config, MULTIMODAL_REGISTRY)
        if budget.mm_max_toks_per_item:
            modality = budget.get_modality_with_max_tokens()
            inputs = MULTIMODAL_REGISTRY.get_dummy_mm_inputs(
                self._config.model_config, mm_counts={modality: 1}, processor=budget.processor
            )
            self._encode(modality, inputs["mm_kwargs"][modality][0])

    def place(self, turns: Sequence[Turn]) -> list[dict[str, Any]]:
        """Uploads the embeddings that the step needs, and gives each turn's extras."""
        if not self._is_used:
            return [{} for _ in turns]
        parts: list[Tensor] = []
        extras = [{"media_rows": self._rows_of(x, parts), **self._positions_of(x)} for x in turns]
        if parts:
            (uploaded,), joined = self.state, torch.cat(parts)
            padded = torch.nn.functional.pad(joined, (0, 0, 1, len(uploaded) - len(joined) - 1))
            uploaded.copy_(padded.to(uploaded.dtype))
        return extras

    def _rows_of(self, turn: Turn, parts: list[Tensor]) -> Any:
        """For each token, its row among the `parts`, counted from 1. Adds to those."""
        rows = numpy.zeros(turn.stop - turn.start, numpy.int32)
        for item in turn.request.given.mm_features:
            span = item.mm_position
            places = span.offset + numpy.arange(span.length)
            places = places if span.is_embed is None else places[span.is_embed.numpy()]
            first, last = places.searchsorted([turn.start, turn.stop])
            if first < last:
                taken = 1 + sum(map(len, parts))
                rows[places[first:last] - turn.start] = taken + numpy.arange(last - first)
                parts.append(self.encoded[item.identifier][first:last])
        return rows

    def _positions_of(self, turn: Turn) -> dict[str, Any]:
        if not self._axes:
            return {}
        of_prompt, shift = self._rotary_positions(turn.request)
        positions = numpy.tile(numpy.arange(turn.start, turn.stop) + shift, (len(_AXES), 1))
        known = of_prompt[:, turn.start : turn.stop].numpy()
        positions[:, : known.shape[1]] = known
        return dict(zip(_AXES, positions, strict=True))

    def _rotary_positions(self, request: Request) -> Any:
        if request.rotary_positions is None:
            given = request.given
            request.rotary_positions = self._model.get_mrope_input_positions(
                given.prompt_token_ids, given.mm_features
            )
        return request.rotary_positions

    def inputs_of(self, batch: Batch) -> dict[str, Any]:
        """The model's arguments."""
        if not self._is_used:
            return {"input_ids": batch.tokens, "positions": batch.positions}
        rows, axes = batch.extras["media_rows"], [batch.extras[axis] for axis in self._axes]
        words = self._model.embed_input_ids(torch.where(rows > 0, 0, batch.tokens))
        return {
            "input_ids": batch.tokens if self._model.requires_raw_input_tokens else None,
            "positions": torch.stack(axes) if axes else batch.positions,
            "inputs_embeds": torch.where(rows[:, None] > 0, self.state[0][rows], words),
        }
