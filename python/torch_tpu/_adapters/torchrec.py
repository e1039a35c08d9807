"""TorchRec. FBGEMM has kernels only for the CPU and CUDA, and TorchRec's own for "tpu" need
SparseCores or copy to the host. These are the ops of its sharded embeddings, in plain PyTorch."""

import itertools
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

_libraries: list[torch.library.Library] = []


def asynchronous_inclusive_cumsum(counts: Tensor) -> Tensor:
    return counts.cumsum(-1, dtype=counts.dtype)


def asynchronous_exclusive_cumsum(counts: Tensor) -> Tensor:
    return asynchronous_inclusive_cumsum(counts) - counts


def asynchronous_complete_cumsum(counts: Tensor) -> Tensor:
    return functional.pad(asynchronous_inclusive_cumsum(counts), (1, 0))


def _owners(lengths: Tensor, total: int) -> Tensor:
    """The segment that each of `total` values lies in."""
    return torch.repeat_interleave(lengths.flatten().long(), output_size=total)


def offsets_range(offsets: Tensor, range_size: int) -> Tensor:
    positions = torch.arange(range_size, dtype=offsets.dtype, device=offsets.device)
    return positions - offsets[torch.searchsorted(offsets, positions, right=True) - 1]


def invert_permute(permute: Tensor) -> Tensor:
    return permute.argsort().to(permute.dtype)


def permute_2D_sparse_data(
    permute: Tensor,
    lengths: Tensor,
    values: Tensor,
    weights: Tensor | None = None,
    permuted_lengths_sum: int | None = None,
    *_outputs: object,
) -> tuple[Tensor, Tensor, Tensor | None]:
    sizes, order = lengths.sum(1), permute.long()
    taken = sizes[order]
    total = int(taken.sum()) if permuted_lengths_sum is None else permuted_lengths_sum
    shifts = asynchronous_exclusive_cumsum(sizes)[order] - asynchronous_exclusive_cumsum(taken)
    sources = shifts[_owners(taken, total)] + torch.arange(total, device=values.device)
    return lengths[order], values[sources], None if weights is None else weights[sources]


def permute_1D_sparse_data(
    permute: Tensor, lengths: Tensor, *others: Any
) -> tuple[Tensor, Tensor, Tensor | None]:
    permuted, values, weights = permute_2D_sparse_data(permute, lengths.view(-1, 1), *others)
    return permuted.view(-1), values, weights


def block_bucketize_sparse_features(
    lengths: Tensor,
    indices: Tensor,
    bucketize_pos: bool,
    sequence: bool,
    block_sizes: Tensor,
    my_size: int,
    weights: Tensor | None = None,
    batch_size_per_feature: Tensor | None = None,
    max_B: int = -1,
    block_bucketize_pos: object = None,
    keep_orig_idx: bool = False,
    *uneven: object,
) -> tuple[Tensor | None, ...]:
    """Sends each id to the rank that holds its row. Ids past the table are dealt out in turn."""
    if any(each is not None for each in (batch_size_per_feature, block_bucketize_pos, *uneven)):
        raise NotImplementedError(
            'Row-wise sharding on "tpu" needs equal shards and one batch size.'
        )
    bags = _owners(lengths, len(indices))
    block = block_sizes[bags // (lengths.numel() // len(block_sizes))]
    is_within = indices < block * my_size
    ranks = torch.where(is_within, indices // block, indices % my_size)
    local = (
        indices if keep_orig_idx else torch.where(is_within, indices % block, indices // my_size)
    )
    places = ranks * lengths.numel() + bags
    order = places.argsort(stable=True)
    counts = lengths.new_zeros(my_size * lengths.numel()).index_add_(
        0, places, lengths.new_ones(len(places))
    )
    positions = (
        torch.arange(len(indices), device=indices.device)
        - asynchronous_exclusive_cumsum(lengths.flatten())[bags]
    )
    return (
        counts,
        local[order].to(indices.dtype),
        None if weights is None else weights[order],
        positions[order].to(indices.dtype) if bucketize_pos else None,
        order.argsort().to(indices.dtype) if sequence else None,
    )


def permute_pooled_embs(
    pooled: Tensor, offsets: Tensor, permute: Tensor, *_inverses: Tensor
) -> Tensor:
    spans = list(itertools.pairwise(offsets.tolist()))
    return torch.cat([pooled[:, slice(*spans[index])] for index in permute.tolist()], 1)


_JAGGED_OPS = (
    asynchronous_inclusive_cumsum,
    asynchronous_exclusive_cumsum,
    asynchronous_complete_cumsum,
    offsets_range,
    invert_permute,
    permute_1D_sparse_data,
    permute_2D_sparse_data,
    block_bucketize_sparse_features,
    permute_pooled_embs,
)


def register_jagged_ops(_module: object) -> None:
    library = torch.library.Library("fbgemm", "IMPL")
    for function in _JAGGED_OPS:
        library.impl(function.__name__, function, "PrivateUse1", allow_override=True)
    for key in ("PrivateUse1", "AutogradPrivateUse1"):
        library.impl("permute_pooled_embs_auto_grad", permute_pooled_embs, key, allow_override=True)
    _libraries.append(library)


def look_up_without_kernels(module: Any) -> None:
    def pool(self: Any, input: Tensor, offsets: Tensor) -> Tensor:
        ids, starts = input.long(), offsets[:-1].long()
        return functional.embedding_bag(ids, self.weight, starts, mode=self.mode)

    def look_up(self: Any, input: Tensor) -> Tensor:
        return functional.embedding(input, self.weight)

    module.TPUEmbeddingBagUnfused.forward, module.TPUEmbeddingUnfused.forward = pool, look_up


def expose_the_tables(module: Any) -> None:
    """Its kernels for "tpu" hide their tables from `parameters()`, so no optimizer would train
    them."""

    def named_parameters_by_table(self: Any) -> Any:
        tables = [
            (name.removesuffix(".weight"), weight) for name, weight in self.named_parameters()
        ]
        if len(dict(tables)) != len(self.config.embedding_tables):
            raise NotImplementedError(
                'On "tpu", a rank holds at most one shard of a table, unbatched.'
            )
        return tables

    for kernel in (module.BatchedTPUEmbeddingBag, module.BatchedTPUEmbedding):
        kernel.named_parameters_by_table = named_parameters_by_table
