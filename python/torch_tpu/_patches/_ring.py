"""Context parallelism's attention, in a form that is the same program on every rank.

PyTorch's ring branches on the rank, so no two ranks could share a program, and each of its
collectives would be launched alone. Its backward also drops other weights than its forward did.
Here keys and values are gathered once for each pass, and a rank's place in the sequence is only
data: the numbers of the parts that it attends to.
"""

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake

_SEQUENCE = 2
# How far one attention op moves the generator's offset: see random_key in core/ops/values.c.
_OFFSET_STEP = 4


class _Block(NamedTuple):
    """One part of this rank's queries against one part of another rank's keys, with no mask."""

    queries: Tensor
    keys: Tensor
    is_seen: Tensor


class _Ring:
    """With load balancing a rank has two parts: one from each end of the sequence."""

    def __init__(self, mesh: Any, query: Tensor, parts: int) -> None:
        self._group = mesh.get_group().group_name
        self._rank, self._size = mesh.get_local_rank(), mesh.size()
        self._parts, self._device = parts, query.device
        self._is_traced = is_fake(query)
        if query.size(_SEQUENCE) % parts:
            raise ValueError("Load balancing needs an even number of positions on each rank.")

    def split(self, x: Tensor) -> Tensor:
        return torch.unflatten(x, _SEQUENCE, (self._parts, -1)).movedim(_SEQUENCE, 0)

    def gather(self, x: Tensor) -> Tensor:
        ops = torch.ops._c10d_functional
        parts = self.split(x).contiguous()
        whole: Tensor = ops.wait_tensor(ops.all_gather_into_tensor(parts, self._size, self._group))
        return whole

    def scatter_sums(self, parts: Tensor) -> Tensor:
        return _join(self._scatter(parts, "sum"))

    def blocks(self) -> Iterator[_Block]:
        """All that a causal mask leaves of the other ranks' keys."""
        rank = self._rank_as_data()
        first, always = torch.zeros_like(rank), torch.ones_like(rank, dtype=torch.bool)
        for distance in range(1, self._size):
            other = (rank - distance) % self._size
            is_later = other > rank
            if self._parts == 1:
                yield _Block(first, other, ~is_later)
            else:  # a later rank's second part comes before ours
                yield _Block(first + 1, 2 * other, always)
                yield _Block(first + is_later, 2 * other + is_later, always)

    def _rank_as_data(self) -> Tensor:
        """A number is an input of its program, but would be a constant of a compiled graph."""
        if not self._is_traced:
            return torch.full((1,), self._rank, dtype=torch.int32, device=self._device)
        return self._scatter(
            torch.arange(self._size, dtype=torch.int32, device=self._device), "max"
        )

    def _scatter(self, parts: Tensor, reduction: str) -> Tensor:
        ops = torch.ops._c10d_functional
        own = ops.reduce_scatter_tensor(parts.contiguous(), reduction, self._size, self._group)
        return ops.wait_tensor(own)  # type: ignore[no-any-return]


def _join(parts: Tensor) -> Tensor:
    return parts.movedim(0, _SEQUENCE).flatten(_SEQUENCE, _SEQUENCE + 1)


def _take(parts: Tensor, number: Tensor) -> Tensor:
    return parts.index_select(0, number)[0]


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _attend(
    ring: _Ring, query: Tensor, key: Tensor, value: Tensor, is_causal: bool, **options: Any
) -> tuple[Any, ...]:
    attend = functools.partial(
        torch.ops.aten._scaled_dot_product_cudnn_attention,
        attn_bias=None,
        compute_log_sumexp=True,
        **options,
    )
    keys, values = ring.gather(key), ring.gather(value)
    if not is_causal:
        return tuple(attend(query, _join(keys), _join(values)))
    own, own_logsumexp, *others = attend(query, key, value, is_causal=True)
    queries, outputs, totals = ring.split(query), ring.split(_wide(own)), ring.split(own_logsumexp)
    numbers = torch.arange(len(queries), device=query.device)
    for block in ring.blocks():
        output, total, *_ = attend(
            _take(queries, block.queries), _take(keys, block.keys), _take(values, block.keys)
        )
        counts = ((numbers == block.queries) & block.is_seen).view(-1, 1, 1, 1, 1)
        joint = torch.logaddexp(totals, total)
        mixed = outputs * (totals - joint).exp() + output * (total - joint).exp()
        outputs, totals = mixed.where(counts, outputs), joint.where(counts, totals)
    return torch.empty_like(own).copy_(_join(outputs)), _join(totals).contiguous(), *others


def _differentiate(
    ring: _Ring, rows: dict[str, Tensor], key: Tensor, value: Tensor, **options: Any
) -> tuple[Tensor, ...]:
    """`rows` has the arguments with a row for each query."""
    differentiate = functools.partial(
        torch.ops.aten._scaled_dot_product_cudnn_attention_backward.default, **options
    )
    gathered = ring.gather(key), ring.gather(value)
    if not options["is_causal"]:
        by_query, *wholes = differentiate(**rows, key=_join(gathered[0]), value=_join(gathered[1]))
        count = len(gathered[0])
        parts = (_wide(x).unflatten(_SEQUENCE, (count, -1)).movedim(_SEQUENCE, 0) for x in wholes)
        return by_query, *map(ring.scatter_sums, parts)
    own = differentiate(**rows, key=key, value=value)
    sums = [torch.zeros_like(x, dtype=_wide(own[0]).dtype) for x in (ring.split(own[0]), *gathered)]
    for step, block in enumerate(ring.blocks(), 1):
        found = differentiate(
            **{name: _take(ring.split(x), block.queries) for name, x in rows.items()},
            key=_take(gathered[0], block.keys),
            value=_take(gathered[1], block.keys),
            is_causal=False,
            philox_offset=options["philox_offset"] + step * _OFFSET_STEP,
        )
        places = block.queries, block.keys, block.keys
        for total, place, gradient in zip(sums, places, found, strict=True):
            total.index_add_(0, place, _wide(gradient).where(block.is_seen, 0)[None])
    rest = _join(sums[0]), *map(ring.scatter_sums, sums[1:])
    return tuple(first + second for first, second in zip(own, rest, strict=True))


def replace_the_ring(module: Any) -> None:
    """Takes the module of context_parallel. The bridge sends a DTensor's attention to this op."""

    def ring_for(mesh: Any, query: Tensor, key: Tensor, is_causal: bool) -> _Ring:
        if is_causal and query.size(_SEQUENCE) != key.size(_SEQUENCE):
            raise NotImplementedError("A causal ring needs as many queries as keys.")
        return _Ring(mesh, query, 1 + (is_causal and module._cp_options.enable_load_balance))

    def forward(mesh: Any, query: Tensor, key: Tensor, value: Tensor, **given: Any) -> Any:
        del given["attn_bias"], given["compute_log_sumexp"]  # DTensor has refused any bias
        return _attend(ring_for(mesh, query, key, given["is_causal"]), query, key, value, **given)

    def backward(mesh: Any, key: Tensor, value: Tensor, **given: Any) -> Any:
        rows = {name: given.pop(name) for name in ("grad_out", "query", "out", "logsumexp")}
        ring = ring_for(mesh, rows["query"], key, given["is_causal"])
        found = _differentiate(ring, rows, key, value, **given)
        inputs = rows["query"], key, value
        return tuple(torch.empty_like(x).copy_(y) for x, y in zip(inputs, found, strict=True))

    name = "_scaled_dot_product_ring_cudnn_attention"
    for attribute, ours in ((name, forward), (f"{name}_backward", backward)):
        setattr(module, attribute, _on_the_device(ours, getattr(module, attribute)))


def _on_the_device(ours: Callable[..., Any], theirs: Callable[..., Any]) -> Callable[..., Any]:
    signature = inspect.signature(theirs)

    @functools.wraps(theirs)
    def choose(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs)
        given.apply_defaults()
        return (ours if given.arguments["query"].is_tpu else theirs)(**given.arguments)

    return choose
