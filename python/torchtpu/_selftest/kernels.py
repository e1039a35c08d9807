"""Each tuned kernel against the plain form of its op, both on the chip, in both passes."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from torch_tpu import _core, tpu
from torch_tpu.tpu import programs
from torchtpu._selftest import Checks, Finding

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


def _outcomes(case: Case) -> list[Tensor]:
    _core.call("tt_clear_programs")  # or those of the other form would be used again
    generator = torch.Generator().manual_seed(0)

    def draw(shape: tuple[int, ...]) -> Tensor:
        return torch.randn(shape, generator=generator).bfloat16().to("tpu")

    function, shapes = case
    inputs = [draw(shape).requires_grad_() for shape in shapes]
    result = function(*inputs)
    grads = torch.autograd.grad(result, inputs, draw(result.shape))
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
    }


def checks() -> Checks:
    if tpu.platform() != "tpu":
        return {}
    return {name: functools.partial(compare, case) for name, case in cases(8192, 2048).items()}
