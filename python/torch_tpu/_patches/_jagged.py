"""Attention over jagged nested tensors."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def attend_with_padding(module: Any) -> None:
    """PyTorch has kernels for CUDA, and elsewhere loops over the sequences with a read for each.

    Here they are padded to the longest, so that no shape depends on the other lengths.
    """
    from torch.nested._internal import sdpa

    attend_elsewhere = module.jagged_scaled_dot_product_attention

    @functools.wraps(attend_elsewhere)
    def attend(
        query: Any, key: Any, value: Any, attn_mask: Any = None, *others: Any, **keywords: Any
    ) -> Any:
        is_ours = query.device.type == "tpu" and query.dim() in (3, 4)
        if not is_ours or getattr(query, "_ragged_idx", None) != query.dim() - 2:
            return attend_elsewhere(query, key, value, attn_mask, *others, **keywords)
        query, key, value, attn_mask = sdpa._autocast(query, key, value, attn_mask)
        sdpa._validate_sdpa_input(query, key, value, attn_mask)
        return _attend(query, key, value, *others, **keywords)

    module.jagged_scaled_dot_product_attention = attend


def _attend(
    query: Any,
    key: Any,
    value: Any,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if not query.size(0) == key.size(0) == value.size(0):
        raise RuntimeError(
            "Expected query, key and value to have the same number of sequences, but got "
            f"{query.size(0)}, {key.size(0)} and {value.size(0)}"
        )
    if key.size(-2) != value.size(-2):
        is_alike = (_lengths(key) == _lengths(value)).all()
        torch._assert_async(is_alike, "the sequences of key and value differ in length")
    queries, _ = _pad(query, _longest(query))
    keys, is_key = _pad(key, _longest(key))
    values, _ = _pad(value, keys.size(-2))

    mask = None
    # A causal query never sees the padding of its own sequence, which comes after it.
    if not (is_causal and query.size(-2) == key.size(-2)):
        # A sequence with no keys attends to one zero of its padding.
        places = torch.arange(keys.size(-2), device=keys.device)
        mask = (is_key | (places == 0)).unsqueeze(1)
        if is_causal:
            mask = mask & (places <= torch.arange(queries.size(-2), device=keys.device)[:, None])
        if query.dim() == 4:
            mask = mask.unsqueeze(1)
    padded = F.scaled_dot_product_attention(
        queries,
        keys,
        values,
        mask,
        dropout_p,
        is_causal and mask is None,
        scale=scale,
        enable_gqa=enable_gqa,
    )
    return _unpad(padded, query)


def _lengths(jagged: Any) -> Tensor:
    lengths: Tensor = jagged.offsets().diff() if jagged.lengths() is None else jagged.lengths()
    return lengths


def _longest(jagged: Any) -> int:
    """It costs a read unless the tensor knows it. A compiled graph cannot read, and takes all."""
    from torch._subclasses.fake_tensor import is_fake

    is_unknown = jagged._maybe_max_seqlen is None and is_fake(jagged)
    longest: int = torch.sym_max(
        jagged._values.size(-2) if is_unknown else jagged._get_max_seqlen(), 1
    )
    return longest


def _pad(jagged: Any, longest: int) -> tuple[Tensor, Tensor]:
    """The sequences with zeros after them, and the mask of what is not padding."""
    rows = jagged.values().movedim(-2, 0)
    places = torch.arange(longest, device=rows.device)
    is_inside = places < _lengths(jagged)[:, None]
    positions = torch.where(is_inside, jagged.offsets()[:-1, None] + places, rows.size(0))
    return _take_or_zero(rows, positions).movedim(1, -2), is_inside


def _unpad(padded: Tensor, like: Any) -> Tensor:
    from torch.nested._internal.nested_tensor import nested_view_from_values_offsets_lengths

    offsets, batch, longest = like.offsets(), padded.size(0), padded.size(-2)
    places = torch.arange(like._values.size(-2), device=padded.device, dtype=offsets.dtype)
    sequences = torch.searchsorted(offsets[1:-1], places, right=True)
    columns = places - offsets[sequences]
    is_inside = (columns >= 0) & (columns < _lengths(like)[sequences])
    positions = torch.where(is_inside, sequences * longest + columns, batch * longest)
    jagged: Tensor = nested_view_from_values_offsets_lengths(
        _take_or_zero(padded.movedim(-2, 1).flatten(0, 1), positions),
        offsets,
        like.lengths(),
        min_seqlen=like._maybe_min_seqlen,
        max_seqlen=like._maybe_max_seqlen,
    )
    return jagged.transpose(1, 2) if like.dim() == 4 else jagged


def _take_or_zero(rows: Tensor, positions: Tensor) -> Tensor:
    """The position after the last row gives zeros."""
    return torch.cat([rows, rows.new_zeros(1, *rows.shape[1:])])[positions]
