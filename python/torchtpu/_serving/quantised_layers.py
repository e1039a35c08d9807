"""The parameters of quantised layers, in the form that the loaders of vLLM and SGLang both take."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from torchtpu._serving import staging
from torchtpu._serving.experts import Projection
from torchtpu._serving.quantised import Scheme, Stored, refuse


def _codes_name(scheme: Scheme) -> str:
    return "weight_packed" if scheme.packing > 1 else "weight"


def _count_groups(scheme: Scheme, outputs: list[int], inputs: int) -> int:
    """Along the inputs. The sizes are one rank's."""
    height, width = scheme.block
    height = height if scheme.is_symmetric else scheme.packing
    steps = scheme.packing, width or 1, (scheme.inputs and scheme.inputs.group) or 1
    refuse(
        {
            f"{inputs} inputs on a rank in groups of {max(steps)}": any(inputs % x for x in steps),
            f"{outputs} outputs on a rank in groups of {height}": any(x % height for x in outputs),
        }
    )
    return inputs // width if width else 1


class LinearScheme:
    """What each engine's `CompressedTensorsLinearMethod` asks of a layer's scheme."""

    def __init__(self, scheme: Scheme, classes: ModuleType) -> None:
        """`classes` has the engine's kinds of parameter, each of which knows how it is sharded."""
        self._scheme, self._classes = scheme, classes

    def create_weights(
        self,
        layer: Any,
        input_size: int,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        params_dtype: torch.dtype,
        weight_loader: Callable[..., None],
        **_others: object,
    ) -> None:
        scheme, classes = self._scheme, self._classes
        self._parts, inputs = output_partition_sizes, input_size_per_partition
        outputs, groups = sum(self._parts), _count_groups(scheme, self._parts, inputs)

        def add(name: str, kind: Any, shape: list[int], dtype: torch.dtype, **axes: int) -> None:
            data = torch.zeros(shape, dtype=dtype)
            layer.register_parameter(name, kind(data=data, weight_loader=weight_loader, **axes))

        both, shape = {"output_dim": 0, "input_dim": 1}, [outputs, inputs // scheme.packing]
        add(_codes_name(scheme), classes.ModelWeightParameter, shape, scheme.dtype, **both)
        if scheme.packing > 1:
            add("weight_shape", classes.BasevLLMParameter, [2], torch.int64)
        if scheme.is_reordered:  # a rank's inputs may be in any group
            groups *= input_size // inputs
            add("weight_g_idx", classes.RowvLLMParameter, [inputs], torch.int32, input_dim=0)

        is_sharded = scheme.block[1] and not scheme.is_reordered
        axes, shape = (
            both if is_sharded else {"output_dim": 0},
            [outputs // scheme.block[0], groups],
        )
        if scheme.strategy == "tensor":
            add("weight_scale", classes.PerTensorScaleParameter, [len(self._parts)], torch.float32)
        elif scheme.strategy == "block":
            layer.weight_block_size = list(scheme.block)
            add("weight_scale", classes.BlockQuantScaleParameter, shape, torch.float32, **axes)
        elif is_sharded:
            add("weight_scale", classes.GroupQuantScaleParameter, shape, params_dtype, **axes)
        else:
            add("weight_scale", classes.ChannelQuantScaleParameter, shape, torch.float32, **axes)
        if not scheme.is_symmetric:
            kind = classes.PackedvLLMParameter if is_sharded else classes.PackedColumnParameter
            axes = axes | {"packed_dim": 0, "packed_factor": scheme.packing}
            add("weight_zero_point", kind, [outputs // scheme.packing, groups], torch.int32, **axes)
        if scheme.inputs and scheme.inputs.is_static:
            for name in ["input_scale"] + ["input_zero_point"] * (not scheme.inputs.is_symmetric):
                add(name, classes.PerTensorScaleParameter, [len(self._parts)], torch.float32)

    def process_weights_after_loading(self, layer: Any) -> None:
        """They stay as they were loaded."""

    def apply_weights(self, layer: Any, x: Tensor, bias: Tensor | None) -> Tensor:
        scheme, scales = self._scheme, layer.weight_scale
        if scheme.strategy == "tensor":
            scales = torch.cat([scales[i].expand(n, 1) for i, n in enumerate(self._parts)])
        optional = (getattr(layer, name, None) for name in ("weight_zero_point", "weight_g_idx"))
        stored = Stored(getattr(layer, _codes_name(scheme)), scales, *optional)
        scale, zero = (getattr(layer, name, None) for name in ("input_scale", "input_zero_point"))
        if scale is not None:  # fused projections share their input, so take the widest range
            widest = scale.argmax(0, keepdim=True)
            scale, zero = scale[widest], None if zero is None else zero[widest]
        y = scheme.multiply(x.reshape(-1, x.size(-1)), stored, scale, zero).view(*x.shape[:-1], -1)
        return y if bias is None else y + bias


def create_experts(
    scheme: Scheme,
    layer: Any,
    sizes: tuple[int, int, int],  # experts, and their outer and inner widths, on this rank
    is_gated: bool,
    dtype: torch.dtype,
    weight_loader: Callable[..., None],
) -> None:
    refuse(
        {
            "experts with static activation scales": scheme.inputs and scheme.inputs.is_static,
            "experts with reordered groups": scheme.is_reordered,
        }
    )
    count, outer, inner = sizes
    for prefix, parts, inputs in ("w13", [inner] * (1 + is_gated), outer), ("w2", [outer], inner):
        outputs, groups = sum(parts), _count_groups(scheme, parts, inputs)
        scales = [outputs // scheme.block[0], groups]
        if scheme.strategy == "tensor":
            scales = [len(parts)] if prefix == "w13" else []
        shapes = {
            _codes_name(scheme): ([outputs, inputs // scheme.packing], scheme.dtype),
            "weight_scale": (scales, dtype if scheme.strategy == "group" else torch.float32),
        }
        if scheme.packing > 1:
            shapes["weight_shape"] = [2], torch.int64
        if not scheme.is_symmetric:
            shapes["weight_zero_point"] = [outputs // scheme.packing, groups], torch.int32
        for name, (shape, kind) in shapes.items():
            parameter = torch.nn.Parameter(torch.zeros(count, *shape, dtype=kind), False)
            vars(parameter).update(weight_loader=weight_loader, quant_method=scheme.strategy)
            layer.register_parameter(f"{prefix}_{name}", parameter)
    staging.begin(layer)


def projection_of(scheme: Scheme, layer: Any, prefix: str) -> Projection:
    scales = getattr(layer, f"{prefix}_weight_scale")
    stored = Stored(
        getattr(layer, f"{prefix}_{_codes_name(scheme)}"),
        scales.view(len(scales), -1, 1) if scheme.strategy == "tensor" else scales,
        getattr(layer, f"{prefix}_weight_zero_point", None),
    )
    return functools.partial(scheme.project, stored)


def scheme_of_experts(config: Any, layer: Any, prefix: str) -> Scheme | None:
    """`config` is the engine's `CompressedTensorsConfig`. A checkpoint names the experts' matrices
    one by one, as linear layers."""
    linear = torch.nn.Linear(1, 1, device="meta")
    families = ("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2")
    names = families[getattr(layer, "ckpt_gate_proj_name", None) == "w1"]
    groups = [config.get_scheme_dict(linear, f"{prefix}.0.{name}") for name in names]
    schemes = {Scheme.of(group, config.quant_format) if group else None for group in groups}
    refuse({f"several schemes within {prefix}": len(schemes) > 1})
    return schemes.pop()
