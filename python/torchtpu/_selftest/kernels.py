"""Each tuned kernel against the plain form of its op, both on the chip, in each pass."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from torch_tpu import _core, tpu
from torch_tpu.tpu import programs
from torchtpu._selftest import Checks, Finding
from torchtpu._serving import attention
from torchtpu._serving.batches import Limits, Piece

_TOLERANCE = 2**-6  # as a share of the largest answer

Case = tuple[Callable[..., Tensor], list[tuple[int, ...]]]  # a function, and its inputs' shapes


def _attention(length: int, is_masked: bool) -> Case:
    positions = torch.arange(length)
    mask = ((positions[:, None] >= positions) & (positions >= length // 3)).to("tpu")
    function = functools.partial(
        functional.scaled_dot_product_attention,
        attn_mask=mask if is_masked else None,
        is_causal=not is_masked,
        enable_gqa=True,
    )
    return function, [(1, heads, length, 128) for heads in (4, 2, 2)]


def _grouped(rows: int, width: int) -> Case:
    offsets = torch.tensor([rows // 3, rows // 3, rows - 700, rows - 9], dtype=torch.int32).to(
        "tpu"
    )
    return lambda x, y: torch._grouped_mm(x, y.mT, offsets), [(rows, width), (4, width, width)]


def _paged(length: int, features: int, stored: torch.dtype) -> Case:
    """A prompt, and then a step with the rest of it, a new prompt and a single token."""
    limits, used = Limits(length, 4, 2 * length, 16), length // 8
    pages = [range(1 + first, 1 + 3 * used, 3) for first in range(3)]
    steps = (
        [Piece([0] * (length - 9), 0, pages[0]), Piece([0] * 9, 0, pages[1])],
        [
            Piece([0] * (length // 2), length - 9, pages[0]),
            Piece([0], 9, pages[1]),
            Piece([0] * (length // 3), 0, pages[2]),
        ],
    )

    @torch.no_grad()
    def function(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        cache = attention.Cache.create(1 + 3 * used, limits.page, key.size(1), features, stored)
        scoring = attention.Scoring(features**-0.5)
        batches = map(limits.lay_out, steps)
        return torch.cat([attention.attend(query, key, value, cache, x, scoring) for x in batches])

    return function, [(length, heads, features) for heads in (8, 4, 4)]


def _outcomes(case: Case) -> list[Tensor]:
    _core.call("tt_clear_programs")  # or those of the other form would be used again
    generator = torch.Generator().manual_seed(0)

    def draw(shape: tuple[int, ...]) -> Tensor:
        return torch.randn(shape, generator=generator).bfloat16().to("tpu")

    function, shapes = case
    inputs = [draw(shape).requires_grad_() for shape in shapes]
    result = function(*inputs)
    grads = torch.autograd.grad(result, inputs, draw(result.shape)) if result.grad_fn else ()
    return [x.detach().cpu().float() for x in (result, *grads)]


def compare(make_case: Callable[[], Case]) -> Finding:
    case = make_case()
    with programs.without("kernels"):
        expected = _outcomes(case)
    tpu.reset_stats()
    actual = _outcomes(case)
    counts = {name: tpu.stats()[name] for name in ("tuned_kernels", "refused_kernels")}
    errors = []
    for ours, plain in zip(actual, expected, strict=True):
        scale = float(plain.abs().max())
        torch.testing.assert_close(ours, plain, rtol=0, atol=_TOLERANCE * scale)
        errors.append(float((ours - plain).abs().max()) / scale)
    summary = "{tuned_kernels} kernels ran, and {refused_kernels} were refused".format(**counts)
    return {"error": max(errors), "summary": summary, **counts}


def cases(length: int, width: int) -> dict[str, Callable[[], Case]]:
    return {
        "the kernels of causal attention": lambda: _attention(length, is_masked=False),
        "the kernels of padded attention": lambda: _attention(length + 100, is_masked=True),
        "the kernels of a grouped matmul": lambda: _grouped(4200, width),
        "the kernel of paged attention": lambda: _paged(length // 8, 128, torch.bfloat16),
        "the same with narrow heads in float8": lambda: _paged(
            length // 8, 64, torch.float8_e4m3fn
        ),
    }


def checks() -> Checks:
    if tpu.platform() != "tpu":
        return {}
    return {name: functools.partial(compare, case) for name, case in cases(8192, 2048).items()}
