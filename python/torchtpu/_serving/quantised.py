"""Products with the weights of a compressed-tensors checkpoint. They stay as the checkpoint has
them, and the step's program widens each where it is used."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from torchtpu._serving.experts import Groups

_PACKED = "pack-quantized"
_FORMATS = (_PACKED, "int-quantized", "float-quantized", "naive-quantized")
_WORD_BITS = 32


def refuse(features: Mapping[str, object]) -> None:
    if refused := [name for name, is_asked in features.items() if is_asked]:
        raise ValueError(
            f'Quantised weights on the "tpu" device do not support {", ".join(refused)}.'
        )


def check_checkpoint(config: Mapping[str, Any]) -> None:
    """Takes its `quantization_config`."""
    sparsity = (config.get("sparsity_config") or {}).get("format", "dense")
    groups = (config.get("config_groups") or {}).values()
    refuse(
        {
            f"the sparse format {sparsity}": sparsity != "dense",
            "transforms": config.get("transform_config"),
            "a kv_cache_scheme": config.get("kv_cache_scheme"),
            "a linear_fp8_config": config.get("linear_fp8_config"),
            "output activations": any(x.get("output_activations") for x in groups),
            "a group with no weights": any(not x.get("weights") for x in groups),
        }
    )
    for group in groups:
        Scheme.of(group, config["format"])


class Stored(NamedTuple):
    """One matrix, or a stack of them."""

    codes: Tensor  # [output, input], with several inputs to an int32 if they are packed
    scales: Tensor  # [output or block of them, group of inputs]
    zeros: Tensor | None = None  # as the scales, but packed along the outputs
    input_groups: Tensor | None = None  # [input], where a group's inputs are not adjacent


def _unpack(words: Tensor, bits: int) -> Tensor:
    shifts = torch.arange(0, _WORD_BITS, bits, dtype=torch.int32, device=words.device)
    return ((words[..., None] >> shifts) & ((1 << bits) - 1)).flatten(-2) - (1 << (bits - 1))


@dataclasses.dataclass(frozen=True)
class Inputs:
    """How a product's other operand is rounded to 8 bits."""

    dtype: torch.dtype
    is_static: bool
    is_symmetric: bool
    group: int | None  # how many features share a scale, if not all of a token's

    def encode(self, x: Tensor, scale: Tensor | None, zero: Tensor | None) -> tuple[Tensor, ...]:
        """Gives codes in float32, scales and zero points, each [token, group, feature]."""
        limits = (torch.finfo if self.dtype.is_floating_point else torch.iinfo)(self.dtype)
        x = x.float().unflatten(1, (-1, self.group or x.size(1)))
        if scale is None:
            low, high = x.amin(2, keepdim=True).clamp(max=0), x.amax(2, keepdim=True).clamp(min=0)
            span = 2 * torch.maximum(high, -low) if self.is_symmetric else high - low
            scale = torch.where(span == 0, 1, span / (limits.max - limits.min))
            zero = None if self.is_symmetric else (limits.min - low / scale).round()
        codes = (x / scale if zero is None else x / scale + zero).clamp(limits.min, limits.max)
        codes = codes.to(self.dtype).float() if self.dtype.is_floating_point else codes.round()
        return codes, scale, torch.zeros_like(scale) if zero is None else zero

    def rounded(self, x: Tensor, scale: Tensor | None = None, zero: Tensor | None = None) -> Tensor:
        codes, scale, zero = self.encode(x, scale, zero)
        return ((codes - zero) * scale).flatten(1).to(x.dtype)


def _field(arguments: Any, name: str, default: Any = None) -> Any:
    """They are a dictionary in a checkpoint, and an object with enumerations in an engine."""
    value = dict(arguments).get(name, default)
    return getattr(value, "value", value)


def _dtype_of(arguments: Any) -> torch.dtype:
    return torch.float8_e4m3fn if _field(arguments, "type") == "float" else torch.int8


def _inputs_of(arguments: Any) -> Inputs:
    bits, strategy = _field(arguments, "num_bits"), _field(arguments, "strategy")
    is_static = not _field(arguments, "dynamic")
    refuse(
        {
            f"{bits}-bit activations": bits != 8,
            f"{'static' if is_static else 'dynamic'} activation scales by {strategy}": strategy
            not in (("tensor",) if is_static else ("token", "group")),
        }
    )
    group = _field(arguments, "group_size") if strategy == "group" else None
    return Inputs(_dtype_of(arguments), is_static, _field(arguments, "symmetric", True), group)


@dataclasses.dataclass(frozen=True)
class Scheme:
    bits: int
    dtype: torch.dtype  # of the stored codes
    strategy: str  # what has a scale: the "tensor", or each "channel", "group" or "block"
    block: tuple[int, int | None]  # the outputs and inputs that share a scale; None is all
    is_symmetric: bool
    is_reordered: bool
    inputs: Inputs | None

    @classmethod
    def of(cls, group: Mapping[str, Any], default_format: str) -> "Scheme":
        """Takes one of the checkpoint's `config_groups`."""
        weights, inputs = group["weights"], group.get("input_activations")
        bits, kind, strategy = (_field(weights, x) for x in ("num_bits", "type", "strategy"))
        stored_as = group.get("format") or default_format
        is_packed, is_symmetric = stored_as == _PACKED, _field(weights, "symmetric", True)
        blocks = {
            "tensor": (1, None),
            "channel": (1, None),
            "group": (1, _field(weights, "group_size")),
            "block": tuple(_field(weights, "block_structure") or ()),
        }
        refuse(
            {
                f"the format {stored_as}": stored_as not in _FORMATS,
                f"{bits}-bit {kind} weights": bits not in ((4, 8) if kind == "int" else (8,)),
                f"weight scales by {strategy}": strategy not in blocks,
                "zero points, but for packed channels or groups": not is_symmetric
                and not (is_packed and strategy in ("channel", "group")),
            }
        )
        return cls(
            bits,
            torch.int32 if is_packed else _dtype_of(weights),
            strategy,
            blocks[strategy],
            is_symmetric,
            _field(weights, "actorder") in ("group", "dynamic", True),
            _inputs_of(inputs) if inputs else None,
        )

    @property
    def packing(self) -> int:
        """The codes in each stored element."""
        return _WORD_BITS // self.bits if self.dtype == torch.int32 else 1

    def _codes(self, stored: Stored) -> Tensor:
        return _unpack(stored.codes, self.bits) if self.packing > 1 else stored.codes

    def widen(self, stored: Stored, dtype: torch.dtype) -> Tensor:
        codes = self._codes(stored).float()

        def spread(each: Tensor) -> Tensor:
            each = each.repeat_interleave(codes.size(-2) // each.size(-2), -2)
            if stored.input_groups is not None:
                return each[..., stored.input_groups]
            return each.repeat_interleave(codes.size(-1) // each.size(-1), -1)

        if stored.zeros is not None:
            codes = codes - spread(_unpack(stored.zeros.mT, self.bits).mT)
        return (codes * spread(stored.scales)).to(dtype)

    def multiply(
        self, x: Tensor, stored: Stored, scale: Tensor | None = None, zero: Tensor | None = None
    ) -> Tensor:
        """`scale` and `zero` are the input's, if they are static. Where each output has a single
        scale, that is applied to the sums, so 8-bit operands reach the product as they are."""
        inputs = self.inputs
        if stored.scales.shape != (len(stored.codes), 1) or not self.is_symmetric:
            x = inputs.rounded(x, scale, zero) if inputs else x
            return functional.linear(x, self.widen(stored, x.dtype))
        weights, scales = self._codes(stored).T, stored.scales.T.float()
        if not inputs or inputs.group or inputs.dtype != self.dtype:
            x = inputs.rounded(x, scale, zero) if inputs else x
            return (torch.mm(x, weights.to(x.dtype), out_dtype=torch.float32) * scales).to(x.dtype)
        codes, scale, zero = inputs.encode(x, scale, zero)
        codes, scale, zero = codes[:, 0].to(self.dtype), scale.view(-1, 1), zero.view(-1, 1)
        if self.dtype.is_floating_point:
            return torch._scaled_mm(codes, weights, scale, scales, out_dtype=x.dtype)
        sums = torch._int_mm(codes, weights)
        if not inputs.is_symmetric:
            sums = sums - zero.int() * weights.sum(0, dtype=torch.int32)
        return (sums * scale * scales).to(x.dtype)

    def project(self, stored: Stored, rows: Tensor, groups: Groups) -> Tensor:
        """For a stack of experts. A step with fewer rows than experts widens only the rows' own."""
        rows = self.inputs.rounded(rows) if self.inputs else rows
        if len(rows) >= len(stored.codes):
            return torch._grouped_mm(rows, self.widen(stored, rows.dtype).mT, groups.ends)
        used = Stored._make(x if x is None else x[groups.experts] for x in stored)
        return torch.bmm(rows[:, None], self.widen(used, rows.dtype).mT)[:, 0]
