"""The steps of a model that embeds, classifies or ranks texts."""

import functools
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from vllm import PoolingParams
from vllm.model_executor.layers.pooler import seqwise, tokwise
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.pool.late_interaction_runner import LateInteractionRunner
from vllm.v1.pool.metadata import PoolingCursor, PoolingMetadata

from torch_tpu._internal.sync import synchronize as end_program
from torchtpu._serving.batches import buckets_up_to
from torchtpu._serving.replay import Replay, tensors_of
from torchtpu_vllm._requests import Turn, output_order
from torchtpu_vllm._runner import Runner


class _Mean(seqwise.MeanPool):
    """vLLM's own takes its shapes from the lengths."""

    def forward(self, states: Tensor, metadata: Any) -> Tensor:
        cursor, rows = metadata.pooling_cursor, torch.arange(len(states), device=states.device)
        firsts, lasts = cursor.first_token_indices_gpu, cursor.last_token_indices_gpu
        owners = (rows[:, None] > lasts).sum(1)  # padding gets a row of its own
        sums = states.new_zeros(len(lasts) + 1, states.size(1), dtype=torch.float32)
        counts: Tensor = (lasts - firsts + 1).clamp(min=1)
        return sums.index_add_(0, owners, states.float())[:-1] / counts[:, None]


def _is_by_token(pooler: Any) -> bool:
    return type(pooler) is tokwise.TokenPooler and type(pooler.pooling) is tokwise.AllPool


def _pool(task: Any, pooler: Any, states: Tensor, spans: Tensor) -> list[Tensor]:
    """Without the activation, and with it. Each has a row for each span, or for each token."""
    results, count = [], spans.size(1)
    for activates in (False, True):
        parameters = PoolingParams(task=task, use_activation=activates)
        if _is_by_token(pooler):
            result = pooler.head.forward_chunk(states, parameters) if pooler.head else states
        else:
            cursor = PoolingCursor(*spans, None, None, None, False, [True] * count)
            result = pooler(
                states, PoolingMetadata(None, None, None, [parameters] * count, [], cursor)
            )
        results.append(result.clone())
    return results


class Pooling:
    def __init__(self, runner: Runner) -> None:
        self._runner, self.runners, pooler = runner, [runner], runner.model.pooler
        self.tasks = tuple(pooler.get_supported_tasks())
        self._poolers = getattr(pooler, "poolers_by_task", dict.fromkeys(self.tasks, pooler))
        for task, each in self._poolers.items():
            if not (_is_by_token(each) or isinstance(each, seqwise.SequencePooler)):
                raise ValueError(
                    f'vLLM on the "tpu" device does not support the task {task} by {each}.'
                )
            for part in list(each.modules()):
                if type(getattr(part, "pooling", None)) is seqwise.MeanPool:
                    part.pooling = _Mean()
        self._programs = {
            task: Replay(functools.partial(_pool, task, each), tensors_of(runner.model))
            for task, each in self._poolers.items()
        }
        self._pairs = LateInteractionRunner()

    def create_caches(self, pages: int) -> None:
        tokens = self._runner.config.scheduler_config.max_num_batched_tokens
        self._runner.create_caches(pages, tokens)

    def _run(self, task: str, states: Tensor, bounds: list[int]) -> list[Tensor]:
        count = min(len(states), self._runner.stepper.limits.requests)
        bounds = bounds + bounds[-1:] * (count + 1 - len(bounds))
        firsts = [min(first, len(states) - 1) for first in bounds[:-1]]
        spans = torch.tensor([firsts, [stop - 1 for stop in bounds[1:]]], dtype=torch.int32)
        end_program()
        results = self._programs[task](states, spans.to("tpu"))
        end_program()
        return results

    def _rehearse(self, tokens: int) -> None:
        stepper = self._runner.stepper
        states = stepper.states_of(stepper.rehearsal(tokens))
        for task in self.tasks:
            self._run(task, states.of_tokens, [0, 1])

    def rehearse_largest(self) -> None:
        self._rehearse(self._runner.stepper.limits.tokens)

    def compile_all(self) -> None:
        for tokens in buckets_up_to(self._runner.stepper.limits.tokens):
            self._rehearse(tokens)

    def follow(self, step: Any) -> None:
        self._pairs.on_requests_finished(step.finished_req_ids)
        for new in step.scheduled_new_reqs:
            self._pairs.register_request(new.req_id, new.pooling_params)

    def run(self, turns: Sequence[Turn]) -> Any:
        states = self._runner.states_of(turns)
        bounds = [0, *accumulate(turn.stop - turn.start for turn in turns)]

        @functools.cache
        def pooled(task: str, activates: bool) -> Tensor:
            return self._run(task, states.of_tokens, bounds)[activates].cpu()

        outputs: list[Tensor | None] = []
        asked = [turn.request.given.pooling_params for turn in turns]
        for row, (turn, parameters) in enumerate(zip(turns, asked, strict=True)):
            pooler, activates = self._poolers[parameters.task], bool(parameters.use_activation)
            output = pooled(parameters.task, activates and parameters.dimensions is None)
            if _is_by_token(pooler):
                turn.request.keep(turn.start, output[bounds[row] : bounds[row + 1]])
            if not turn.is_due:
                outputs.append(None)
                continue
            output = torch.cat(turn.request.take_results()) if _is_by_token(pooler) else output[row]
            if parameters.dimensions is not None:  # an embedding is cut before it is normalised
                output = output[..., : parameters.dimensions]
                output = pooler.head.activation(output) if activates else output
            outputs.append(output.clone())
        names, rows = output_order(turns)
        are_due = [turn.is_due for turn in turns]
        outputs = self._pairs.postprocess_pooler_output(outputs, asked, names, are_due)
        return ModelRunnerOutput(names, rows, pooler_output=outputs)
