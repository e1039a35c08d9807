"""A mixture of experts whose shapes do not follow the routing. The tokens are sorted by expert, and
each projection is one grouped product."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

Activation = Callable[[Tensor], Tensor]

_ACTIVATIONS: dict[str, Activation] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
    "relu2": lambda x: x.relu().square(),
}
_SCORINGS: dict[str, Activation] = {"softmax": lambda x: x.softmax(1), "sigmoid": torch.sigmoid}


def refuse(features: dict[str, object]) -> None:
    if refused := [name for name, is_asked in features.items() if is_asked]:
        raise ValueError(f'Experts on the "tpu" device do not support {", ".join(refused)}.')


def activation_named(name: str, is_gated: bool) -> Activation:
    refuse({f"the activation {name}": name not in _ACTIVATIONS})
    function = _ACTIVATIONS[name]

    def gated(x: Tensor) -> Tensor:
        gate, up = x.chunk(2, 1)
        return function(gate) * up

    return gated if is_gated else function


class Routing(NamedTuple):
    choices: int  # of experts for each token
    scoring: str
    renormalises: bool
    groups: int = 1
    kept_groups: int = 1  # a token's experts come from this many
    bias: Tensor | None = None  # changes which experts are chosen, and not their weights
    scale: float = 1

    def choose(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """The weights and the experts, each [token, choice]."""
        refuse({f"routing by {self.scoring}": self.scoring not in _SCORINGS})
        scores = _SCORINGS[self.scoring](logits.float())
        merits = scores if self.bias is None else scores + self.bias
        if self.kept_groups < self.groups:
            grouped = merits.unflatten(1, (self.groups, -1))
            best = grouped.amax(2) if self.bias is None else grouped.topk(2).values.sum(2)
            kept = best.topk(self.kept_groups).indices
            is_kept = (kept[..., None] == torch.arange(self.groups, device=kept.device)).any(1)
            merits = torch.where(is_kept[..., None], grouped, -torch.inf).flatten(1)
        chosen = merits.topk(self.choices).indices
        weights = scores.gather(1, chosen)
        if self.renormalises:
            weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
        return weights * self.scale, chosen


class Groups(NamedTuple):
    """Of rows that are sorted by expert. Those for other ranks' experts come last, in no group."""

    ends: Tensor  # [expert]
    experts: Tensor  # [row]


Projection = Callable[[Tensor, Groups], Tensor]


def project(weights: Tensor, rows: Tensor, groups: Groups) -> Tensor:
    """`weights` is [expert, output, input]."""
    return torch._grouped_mm(rows, weights.mT, groups.ends)


class Experts(NamedTuple):
    held: int  # on this rank
    up: Projection
    activation: Activation
    down: Projection
    weighs_inputs: bool = False

    def mix(self, states: Tensor, weights: Tensor, chosen: Tensor) -> Tensor:
        """A choice of -1 is another rank's, and adds nothing here."""
        is_here = chosen >= 0
        experts, order = torch.where(is_here, chosen, self.held).int().flatten().sort(stable=True)
        numbers = torch.arange(self.held, dtype=torch.int32, device=states.device)
        ends = (experts <= numbers[:, None]).sum(1, dtype=torch.int32)
        groups = Groups(ends, experts.clamp(max=self.held - 1))
        rows = states[order // chosen.size(1)]
        if self.weighs_inputs:
            rows = rows * weights.flatten()[order, None].to(rows.dtype)
        rows = self.down(self.activation(self.up(rows, groups)), groups)
        results = rows[order.argsort()].unflatten(0, chosen.shape).float()
        if not self.weighs_inputs:
            results = results * weights[..., None]
        return torch.where(is_here[..., None], results, 0).sum(1).to(states.dtype)
