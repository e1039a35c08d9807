"""Expert parallelism with fixed shapes, for the libraries' adapters.

The libraries read from the device how many tokens go to each rank, in every layer. Here the
exchange has room for any routing instead, so nothing is read and no token is dropped. Each token
goes once to each rank, however many of its experts are there, and one sum of theirs comes back.
"""

from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor
from torch.distributed import ProcessGroup, all_to_all_single

from torch_tpu import _core

# Rows that no token fills are not multiplied, but take memory and elementwise work. Beyond this
# many rows for each that even routing would fill, a library keeps its own exchange.
MAX_ROOM = 8

_collectives: Any = torch.ops._c10d_functional


def suits(tokens: Tensor, room: float) -> bool:
    """Gives the same answer on all ranks."""
    is_on = "static_experts" not in _core.disabled()
    return tokens.device.type == "tpu" and is_on and room <= MAX_ROOM


def _apply(function: Any, *arguments: object) -> Tensor:
    return cast(Tensor, function.apply(*arguments))


def _from_all(rows: Tensor, group: ProcessGroup) -> Tensor:
    coming = _collectives.all_gather_into_tensor(rows.contiguous(), group.size(), group.group_name)
    return cast(Tensor, _collectives.wait_tensor(coming))


def _to_owners(rows: Tensor, group: ProcessGroup) -> Tensor:
    """A reduce-scatter would round each partial sum to the rows' dtype."""
    parts = rows.new_empty(rows.shape)
    # The functional form always names the parts' sizes, which the hosts would stop to compare.
    all_to_all_single(parts, rows.contiguous(), group=group)
    return parts.view(group.size(), -1, *rows.shape[1:]).sum(0)


class _Share(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, group: ProcessGroup) -> Tensor:
        ctx.group = group
        return _from_all(rows, group)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return bring_back(gradient, ctx.group), None


class _BringBack(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, group: ProcessGroup) -> Tensor:
        ctx.group = group
        return _to_owners(rows, group).to(rows.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return share(gradient, ctx.group), None


def share(rows: Tensor, group: ProcessGroup) -> Tensor:
    """Gives the rows of all ranks, each of which must have as many."""
    return _apply(_Share, rows, group)


def bring_back(rows: Tensor, group: ProcessGroup) -> Tensor:
    """Takes a result for each row that `share` gave. Gives all ranks' sum for this rank's rows."""
    return _apply(_BringBack, rows, group)


def held_here(choices: Tensor, held: int, group: ProcessGroup) -> Tensor:
    """Numbers the chosen experts among the `held` of this rank. All others get `held` itself."""
    own = choices - group.rank() * held
    return torch.where((own >= 0) & (own < held), own, held)


def _rows_at(rows: Tensor, places: Tensor) -> Tensor:
    """A negative place gives zeros, whatever the rows hold."""
    taken = torch.embedding(rows, places.clamp(min=0))
    return torch.where(places.unsqueeze(-1) >= 0, taken, 0)


class _Take(torch.autograd.Function):
    """`uses` lists the results that each row becomes, so the gradient needs no scatter."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, places: Tensor, uses: Tensor) -> Tensor:
        ctx.save_for_backward(uses)
        return _rows_at(rows, places)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _rows_at(gradient.flatten(0, -2), *ctx.saved_tensors).sum(1), None, None


@dataclass(frozen=True)
class Seating:
    """The rows of a grouped product: each held expert's tokens in turn, and then empty ones."""

    counts: Tensor  # of each held expert's rows
    choice_in_row: Tensor  # an index into the flattened choices, or -1
    row_of_choice: Tensor  # [tokens, chosen], with -1 for another rank's expert

    def rows_of(self, tokens: Tensor) -> Tensor:
        token_in_row = self.choice_in_row // self.row_of_choice.size(1)
        return _apply(_Take, tokens, token_in_row, self.row_of_choice)

    def weighted_sums(self, rows: Tensor, weights: Tensor) -> Tensor:
        """Takes the experts' results, and gives one for each token."""
        results = _apply(_Take, rows, self.row_of_choice, self.choice_in_row.unsqueeze(1))
        return (results.float() * weights.unsqueeze(-1)).sum(1).to(rows.dtype)


def seat(choices: Tensor, held: int) -> Seating:
    """Takes what `held_here` gave. No token may choose an expert twice."""
    tokens, chosen = choices.shape
    experts, order = choices.flatten().sort(stable=True)
    rows = torch.empty_like(order).scatter(0, order, torch.arange(len(order), device=order.device))
    return Seating(
        (experts == torch.arange(held, device=order.device).unsqueeze(1)).sum(1),
        torch.where(experts < held, order, -1)[: tokens * min(chosen, held)],
        torch.where(choices < held, rows.view_as(choices), -1),
    )
