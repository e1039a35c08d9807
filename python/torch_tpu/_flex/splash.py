"""Offers a TPU the splash kernel for attention that only masks. See core/ops/lib/splash.h."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from torch_tpu import _core
from torch_tpu._flex.passes import Mods, Upstream
from torch_tpu._flex.tiles import Tiles
from torch_tpu._ops import _markers

_INPUTS = "Tensor query, Tensor key, Tensor value, Tensor bias, float scale"
_library = torch.library.Library("torchtpu", "FRAGMENT")
_library.define(f"splash_suits({_INPUTS}) -> bool")
_library.define(f"splash_admits({_INPUTS}, Tensor? grad) -> Tensor")
_library.define(f"splash({_INPUTS}) -> (Tensor, Tensor)")
_library.define(
    f"splash_backward({_INPUTS}, Tensor out, Tensor logsumexp, Tensor grad)"
    " -> (Tensor, Tensor, Tensor)"
)
_ops: Any = torch.ops.torchtpu

Form = Callable[[], Sequence[Tensor]]


class Offer(NamedTuple):
    inputs: tuple[Tensor, Tensor, Tensor, Tensor, float]
    heads_agree: Tensor

    def forward(self, plain: Form) -> Sequence[Tensor]:
        """As passes.forward, but the peaks mean nothing."""
        admits = self.heads_agree & _ops.splash_admits(*self.inputs, None)
        out, logsumexp = _choose(admits, lambda: _ops.splash(*self.inputs), plain)
        return out, logsumexp, logsumexp

    def backward(self, upstream: Upstream, plain: Form) -> Sequence[Tensor]:
        saved = upstream.out, upstream.logsumexp, upstream.grad_out.to(self.inputs[0].dtype)
        admits = self.heads_agree & _ops.splash_admits(*self.inputs, saved[2])
        admits = admits & (upstream.grad_logsumexp == 0).all()
        return _choose(admits, lambda: _ops.splash_backward(*self.inputs, *saved), plain)


def _choose(admits: Tensor, tuned: Form, plain: Form) -> Sequence[Tensor]:
    """The plain form may give more results, and wider ones."""
    _markers.begin_if([admits])
    first = tuned()
    _markers.begin_else([admits, *first])
    second = (x.to(like.dtype) for x, like in zip(plain(), first, strict=False))
    return list(_markers.end_if([admits, *second])[1:])


def offer(tiles: Tiles, mods: Mods, query: Tensor, key: Tensor, value: Tensor) -> Offer | None:
    are_alike = all(x.dtype == query.dtype and len(x) == len(query) for x in (key, value))
    if not (are_alike and _core.call("tt_is_tracing") and _changes_nothing(mods.score)):
        return None
    batch, head, *positions = _placeholders(mods.mask)[:4]
    if head.users or _indexes_by_both(mods.mask, positions):
        return None
    if not _ops.splash_suits(query, key, value, query.new_zeros(1, 1, 1, 1), mods.scale):
        return None
    batches = torch.arange(len(query) if batch.users else 1, device=query.device)
    is_kept = mods.keeps(tiles.as_one(), batches, batches[:1])
    # With no mask, or one that treats all queries alike, nothing needs to look at every score.
    for dim, position, is_one_block in zip((2, 3), positions, tiles.is_one_block, strict=True):
        if is_one_block and not position.users:
            is_kept = is_kept.narrow(dim, 0, 1)
    bias = torch.where(is_kept, query.new_zeros(()), -math.inf)
    return Offer((query, key, value, bias, mods.scale), tiles.heads_agree())


def _placeholders(function: GraphModule) -> list[Node]:
    return list(function.graph.find_nodes(op="placeholder"))


def _changes_nothing(score: GraphModule) -> bool:
    inputs = _placeholders(score)
    result = score.graph.output_node().args[0]
    return len(inputs) == 5 and (result[0] if isinstance(result, Sequence) else result) is inputs[0]


def _indexes_by_both(mask: GraphModule, positions: Sequence[Node]) -> bool:
    """As table[query - key] does, which may be out of range in blocks that are never visited."""
    follows: dict[Node, set[Node]] = {}
    for node in mask.graph.nodes:
        given = [follows[x] for x in node.all_input_nodes]
        follows[node] = set().union({node} & set(positions), *given)
        is_lookup = any(word in str(node.target) for word in ("index", "getitem", "gather"))
        if is_lookup and any(len(each) > 1 for each in given):
            return True
    return False
