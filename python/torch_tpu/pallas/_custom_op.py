"""A kernel as a named op of PyTorch's, whose schema comes from the function's annotations."""

import collections.abc
import inspect
import types
import typing
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._library.custom_ops import CustomOpDef

from torch_tpu._ops import _splices
from torch_tpu.pallas import _forms, _kernel

_PLAIN_TYPES: dict[object, str] = {int: "int", float: "float", bool: "bool", str: "str"}
_SEQUENCES = (list, tuple, collections.abc.Sequence)


def define(name: str, function: Callable[..., Any], donated: Iterable[int]) -> CustomOpDef:
    signature = inspect.signature(function, eval_str=True)
    # Keyword-only tensors could have no gradients, so the op takes everything by position too.
    parameters = [*signature.parameters.values()]
    returns = _returns(signature.return_annotation, name)
    schema = f"({', '.join(_declaration(each, name) for each in parameters)}) -> {returns}"
    kernel = _kernel.Kernel(function, name, signature.parameters, donated)

    def variant_for(values: Sequence[Any]) -> tuple[_kernel.Variant, list[Tensor], list[int]]:
        args, kwargs = [], {}
        for position, parameter in enumerate(parameters):
            # The dispatcher drops trailing arguments that have their default values.
            value = _static(values[position] if position < len(values) else parameter.default)
            if parameter.kind == parameter.KEYWORD_ONLY:
                kwargs[parameter.name] = value
            else:
                args.append(value)
        tensors, form, given, donations = kernel.prepare(args, kwargs)
        return kernel.variant(form, given), tensors, donations

    def as_declared(results: list[Tensor]) -> Any:
        if returns == "Tensor[]":
            return results
        if len(results) != returns.count("Tensor"):
            raise TypeError(
                f"The kernel '{name}' returns {len(results)} arrays, but is declared to return "
                f"{returns}. Annotate its result, as in tuple[jax.Array, jax.Array]."
            )
        return tuple(results) if len(results) > 1 else results[0]

    def run(*values: Any) -> Any:
        variant, tensors, donations = variant_for(values)
        return as_declared(_kernel.run(variant.splice, tensors, donations))

    def fake(*values: Any) -> Any:
        variant, tensors, _ = variant_for(values)
        return as_declared(_kernel.new_results(variant.splice, tensors))

    def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        variant, tensors, _ = variant_for(inputs)
        ctx.splice, ctx.needs = variant.splice, [tensor.requires_grad for tensor in tensors]
        ctx.forms = [_forms.take_apart(value, torch.is_tensor, []) for value in inputs]
        ctx.save_for_backward(*tensors)

    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        given = grads[0] if returns == "Tensor[]" else grads
        found = _kernel.gradients_from_jax(ctx.splice, ctx.saved_tensors, ctx.needs, given)
        remaining = iter(found)
        return tuple(
            _forms.put_together(form, remaining) if _forms.matching(form, None) else None
            for form in ctx.forms
        )

    op = torch.library.custom_op(name, run, mutates_args=(), schema=schema)
    op.register_fake(fake)
    op.register_autograd(backward, setup_context=setup_context)
    _splices.kernel_ops.add(op._opoverload)
    return op


def _static(value: Any) -> Any:
    """JAX wants static sequences hashable, and the dispatcher gives lists."""
    return (
        tuple(value) if isinstance(value, list) and not any(map(torch.is_tensor, value)) else value
    )


def _declaration(parameter: inspect.Parameter, name: str) -> str:
    if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
        raise TypeError(f"The kernel '{name}' cannot take {parameter}. custom_jax_kernel can.")
    annotation, default = parameter.annotation, parameter.default
    if annotation is parameter.empty and type(default) in _PLAIN_TYPES:
        annotation = type(default)
    declared = _schema_type(annotation, name)
    if default is parameter.empty:
        return f"{declared} {parameter.name}"
    if default is None and not declared.endswith("?"):
        declared += "?"
    return f"{declared} {parameter.name}={list(default) if type(default) is tuple else default!r}"


def _schema_type(annotation: Any, name: str) -> str:
    origin = typing.get_origin(annotation)
    parts = [each for each in typing.get_args(annotation) if each not in (type(None), ...)]
    if origin in (typing.Union, types.UnionType) and len(parts) == 1:
        return _schema_type(parts[0], name) + "?"
    if origin in _SEQUENCES and len(set(parts)) == 1:
        return _schema_type(parts[0], name) + "[]"
    if annotation in _PLAIN_TYPES:
        return _PLAIN_TYPES[annotation]
    if annotation is inspect.Parameter.empty or _is_array(annotation):
        return "Tensor"
    raise TypeError(
        f"The kernel '{name}' has the annotation {annotation}, which no op can have. An op takes "
        "arrays, int, float, bool and str, their sequences, and None. custom_jax_kernel takes more."
    )


def _is_array(annotation: Any) -> bool:
    import jax

    return annotation in (jax.Array, jax.typing.ArrayLike, Tensor)


def _returns(annotation: Any, name: str) -> str:
    parts = typing.get_args(annotation)
    if typing.get_origin(annotation) is tuple and parts and all(map(_is_array, parts)):
        return f"({', '.join(['Tensor'] * len(parts))})"
    declared = _schema_type(annotation, name)
    if declared not in ("Tensor", "Tensor[]"):
        raise TypeError(f"The kernel '{name}' must return arrays, not {annotation}.")
    return declared
