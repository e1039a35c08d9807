"""For ops with many right answers: something that all right answers share.

Each function takes the results, on the CPU, and then the op's own arguments.
"""

import torch


def _precise(tensor):
    """The check must add no rounding of its own."""
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)


def _gram(vectors):
    """The identity, for orthonormal columns."""
    return (_precise(vectors).mH @ _precise(vectors)).to(vectors.dtype)


def _product(left, scales, right):
    return ((_precise(left) * scales.unsqueeze(-2)) @ _precise(right)).to(left.dtype)


def _top_k(results, source, k, dim=-1, largest=True, sorted=True):
    values, indices = results
    ordered = indices.sort(dim).values
    repeats = int((ordered.diff(dim=dim) == 0).sum()) if indices.dim() else 0
    picked = source.gather(dim, indices)
    is_consistent = torch.allclose(picked.double(), values.double(), 0, 0, equal_nan=True)
    return values if sorted else values.sort(dim).values, indices.dtype, repeats, is_consistent


def _selected(results, source, dim=-1, keepdim=False):
    """Any index will do that points at the value."""
    if isinstance(results, torch.Tensor) or source.numel() == 0:
        return results
    values, indices = results
    kept = indices if indices.dim() == source.dim() else indices.unsqueeze(dim)
    return values, source.gather(dim, kept).view(indices.shape), indices.dtype


def _sort(results, source, dim=-1, descending=False, stable=False):
    """Only a stable sort has to order its ties."""
    values, indices = results
    return results if stable else (values, source.gather(dim, indices), indices.sort(dim).values)


def _argsort(indices, source, dim=-1, descending=False, stable=False):
    return _sort((indices.new_empty(0), indices), source, dim, descending, stable)


def _kth_value(results, source, k, dim=-1, keepdim=False):
    return _selected(results, source, dim)


def _logarithm(result, *args, **kwargs):
    """A complex one is fixed only up to whole turns."""
    return (result.real, torch.exp(1j * result.imag)) if result.is_complex() else result


def _linalg_svd(results, *args, **kwargs):
    left, values, right = results
    rank = values.shape[-1]
    product = _product(left[..., :rank], values, right[..., :rank, :])
    return values, product, _gram(left), _gram(right.mH)


def _svd(results, source, some=True, compute_uv=True):
    left, values, right = results
    return _linalg_svd((left, values, right.mH)) if compute_uv else results


def _eigh(results, *args, **kwargs):
    values, vectors = results
    return values, _product(vectors, values, vectors.mH), _gram(vectors)


def _eigenvalues(values, *args):
    """They come in no order. A slanted line orders them, and keeps conjugates apart."""
    return values.gather(-1, (values.real + 0.37 * values.imag).argsort(-1))


def _eig(results, source):
    values, vectors = results
    precise = _precise(vectors)
    residual = source.to(precise.dtype) @ precise - precise * values.unsqueeze(-2)
    scale = torch.linalg.matrix_norm(source, keepdim=True).clamp(min=1)
    return _eigenvalues(values), (residual / scale).to(vectors.dtype), vectors.norm(dim=-2)


CANONICAL_FORMS = {
    "argsort": _argsort,
    "kthvalue": _kth_value,
    "linalg.eig": _eig,
    "linalg.eigh": _eigh,
    "linalg.eigvals": _eigenvalues,
    "linalg.svd": _linalg_svd,
    "logcumsumexp": _logarithm,
    "median": _selected,
    "mode": _selected,
    "nanmedian": _selected,
    "sort": _sort,
    "svd": _svd,
    "topk": _top_k,
}
