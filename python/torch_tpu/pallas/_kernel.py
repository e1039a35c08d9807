"""A user's function: one splice for each kind of call, behind an op that PyTorch can see."""

import collections
import functools
import inspect
import itertools
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_tpu.pallas import _forms
from torch_tpu.pallas._forms import ArrayType, Form
from torch_tpu.pallas._splice import Splice, by_key

_MAX_VARIANTS = 256  # of one kernel

_library = torch.library.Library("torchtpu", "FRAGMENT")
_library.define("kernel(Tensor[] inputs, str key, int[] donated) -> Tensor[]")


class Variant(NamedTuple):
    splice: Splice
    results: Form


class _Gradient(NamedTuple):
    backward: Callable[..., Any]
    setup_context: Callable[..., None] | None


# For each splice that a user calls: its kernel, and the forms of (args, kwargs) and of the results.
_origins: weakref.WeakKeyDictionary[Splice, tuple["weakref.ref[Kernel]", Form, Form]] = (
    weakref.WeakKeyDictionary()
)
_in_graphs: set[Splice] = set()  # a compiled graph holds only their keys

# Dynamo can hand _look_up a string in every release of PyTorch, and an object only in later ones.
_kernels: weakref.WeakValueDictionary[str, "Kernel"] = weakref.WeakValueDictionary()
_serial_numbers = itertools.count()


class Kernel:
    """A JAX function that takes and returns "tpu" tensors. custom_jax_kernel makes one."""

    def __init__(
        self,
        function: Callable[..., Any],
        name: str,
        static: Iterable[int | str] = (),
        donated: Iterable[int] = (),
        aliases: Mapping[int, int] | None = None,
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self.name = name
        self._function = function
        self._static = _by_position_and_name(function, name, static)
        self._aliases = dict(aliases or {})
        self._donated = _by_position_and_name(function, name, donated)
        self._gradient: _Gradient | None = None
        self._variants: collections.OrderedDict[object, Variant] = collections.OrderedDict()
        self._lock = threading.RLock()
        self._handle = str(next(_serial_numbers))
        _kernels[self._handle] = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        tensors, form, types, donated = self.prepare(args, kwargs)
        key, results_form = _look_up(self._handle, form, types)
        results = torch.ops.torchtpu.kernel(tensors, key, donated)
        for source, result in self._aliases.items():
            args[source].copy_(results[result])
        return _forms.put_together(results_form, iter(results))

    def register_autograd(
        self, backward: Callable[..., Any], /, *, setup_context: Callable[..., None] | None = None
    ) -> None:
        """Replaces JAX's gradient. The functions are those of torch.library.register_autograd."""
        self._gradient = _Gradient(backward, setup_context)

    def prepare(
        self, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[list[Tensor], Form, tuple[Any, ...], list[int]]:
        """The call's tensors, the form and types that name its variant, and the donated tensors."""
        arrays: list[Any] = []
        donated: list[int] = []
        forms = []
        for place, value in [*enumerate(args), *kwargs.items()]:
            first = len(arrays)
            is_array = _is_tensor if place in self._static else _is_tensor_or_number
            forms.append(_forms.take_apart(value, is_array, arrays))
            if place in self._donated:
                donated += range(first, len(arrays))
        positional = ("sequence", tuple, tuple(forms[: len(args)]))
        named = ("dict", tuple(kwargs), ("sequence", tuple, tuple(forms[len(args) :])))
        is_wide = any(_is_tensor(each) and _forms.is_wide(each.dtype) for each in arrays)
        tensors = [_as_tensor(each, is_wide) for each in arrays]
        types = [
            (tuple([_forms.fixed(size) for size in tensor.shape]), tensor.dtype, not _is_tensor(x))
            for tensor, x in zip(tensors, arrays, strict=True)
        ]
        return tensors, ("sequence", tuple, (positional, named)), tuple(types), donated

    def variant(self, form: Form, types: tuple[Any, ...]) -> Variant:
        try:
            hash(form)
        except TypeError as error:
            raise TypeError(
                f"The kernel '{self.name}' takes tensors, numbers and hashable values: {error}"
            ) from None
        with self._lock:
            if (form, types) not in self._variants:
                self._variants[form, types] = self._trace(form, [ArrayType(*t) for t in types])
                if len(self._variants) > _MAX_VARIANTS:
                    self._variants.popitem(last=False)
            self._variants.move_to_end((form, types))
            return self._variants[form, types]

    def _trace(self, form: Form, types: Sequence[ArrayType]) -> Variant:
        function, seen = self._function, []

        def of_arrays(*arrays: Any) -> list[Any]:
            args, kwargs = _forms.put_together(form, iter(arrays))
            results: list[Any] = []
            seen.append(_forms.take_apart(function(*args, **kwargs), _is_result, results))
            return results

        splice = Splice(self.name, of_arrays, types)
        results_form = _forms.with_classes_by_name(seen[0])
        _origins[splice] = (weakref.ref(self), form, results_form)
        return Variant(splice, results_form)


def _look_up(handle: str, form: Form, types: tuple[Any, ...]) -> tuple[str, Form]:
    variant = _kernels[handle].variant(form, types)
    return key_of(variant.splice), variant.results


# What torch.compiler.assume_constant_result does, which would import Dynamo.
_look_up._dynamo_marked_constant = True  # type: ignore[attr-defined]


def key_of(splice: Splice) -> str:
    if torch.compiler.is_compiling():
        _in_graphs.add(splice)
    return splice.key


def _by_position_and_name(
    function: Callable[..., Any], name: str, places: Iterable[int | str]
) -> tuple[int | str, ...]:
    """An argument may be passed either way."""
    found = list(places)
    if not found:
        return ()
    parameters = inspect.signature(function).parameters.values()
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    kinds = {parameter.kind for parameter in parameters}
    for place in tuple(found):
        if isinstance(place, str) and place in names:
            found.append(names.index(place))
        elif isinstance(place, int) and -len(names) <= place < len(names):
            found += [names[place], place % len(names)]
        elif place not in {p.name for p in parameters} and (
            inspect.Parameter.VAR_KEYWORD not in kinds
            if isinstance(place, str)
            else inspect.Parameter.VAR_POSITIONAL not in kinds
        ):
            raise ValueError(f"The kernel '{name}' has no argument {place!r}.")
    return tuple(found)


def _is_tensor(value: object) -> bool:
    return isinstance(value, Tensor)


def _is_tensor_or_number(value: object) -> bool:
    return isinstance(value, (Tensor, int, float)) and not isinstance(value, bool)


def _is_result(value: object) -> bool:
    return value is not None and not isinstance(value, (dict, list, tuple))


def _as_tensor(value: Tensor | float, is_wide: bool) -> Tensor:
    if isinstance(value, Tensor):
        return value
    dtypes = (
        (torch.int32, torch.int64) if isinstance(value, int) else (torch.float32, torch.float64)
    )
    return torch.full((), value, dtype=dtypes[int(is_wide)], device="tpu")


# ---- The op ----


def run(splice: Splice, inputs: Sequence[Tensor], donated: Sequence[int]) -> list[Tensor]:
    for tensor in inputs:
        if tensor.device.type != "tpu":
            raise RuntimeError(
                f"The kernel '{splice.name}' takes tensors on tpu, but got one on {tensor.device}."
            )
    return splice.run(inputs, donated)


def new_results(splice: Splice, inputs: Sequence[Tensor]) -> list[Tensor]:
    """A model may be exported from the CPU."""
    device = inputs[0].device if inputs else "tpu"
    return [torch.empty(each.shape, dtype=each.dtype, device=device) for each in splice.results]


def gradients_from_jax(
    splice: Splice, inputs: Sequence[Tensor], needs: Sequence[bool], grads: Sequence[Tensor | None]
) -> list[Tensor | None]:
    wanted = tuple(position for position, is_needed in enumerate(needs) if is_needed)
    given = {
        position: grad
        for position, (grad, result) in enumerate(zip(grads, splice.results, strict=True))
        if grad is not None and (result.dtype.is_floating_point or result.dtype.is_complex)
    }
    key = key_of(splice.pullback(wanted, tuple(given)))
    found = iter(torch.ops.torchtpu.kernel([*inputs, *given.values()], key, []))
    return [next(found) if is_needed else None for is_needed in needs]


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    tensors, key, _ = inputs
    splice = by_key[key]
    kernel = _origins[splice][0]() if splice in _origins else None
    gradient = kernel._gradient if kernel else None
    ctx._kernel = splice, gradient, [tensor.requires_grad for tensor in tensors]
    if gradient is None:
        ctx.save_for_backward(*tensors)
    elif gradient.setup_context:
        _, arguments, results = _origins[splice]
        args, kwargs = _forms.put_together(arguments, iter(tensors))
        gradient.setup_context(
            ctx, (*args, *kwargs.values()), _forms.put_together(results, iter(output))
        )


def _backward(ctx: Any, grads: list[Tensor | None]) -> tuple[Any, ...]:
    splice, gradient, needs = ctx._kernel
    _, _, donated = ctx.needs_input_grad
    nothing = [None] * len(donated) if isinstance(donated, list) else None
    if gradient is None:
        return gradients_from_jax(splice, ctx.saved_tensors, needs, grads), None, nothing
    _, (_, _, (positional, named)), results = _origins[splice]
    forms = positional[2] + named[2][2]
    ctx.needs_input_grad = tuple(_needs_by_argument(forms, needs))
    given = _forms.put_together(results, iter(grads))
    found = gradient.backward(ctx, *(given if isinstance(given, tuple) else (given,)))
    found = found if isinstance(found, tuple) else (found,)
    if len(found) != len(forms):
        raise RuntimeError(
            f"The backward of the kernel '{splice.name}' should return {len(forms)} gradients, one "
            f"for each argument, but returned {len(found)}."
        )
    return _forms.matching(("sequence", tuple, forms), found), None, nothing


def _needs_by_argument(forms: Sequence[Form], needs: Sequence[bool]) -> Iterable[bool]:
    remaining = iter(needs)
    for form in forms:
        own = [next(remaining) for _ in _forms.matching(form, None)]
        yield any(own)


_library.impl(
    "kernel",
    lambda inputs, key, donated: run(by_key[key], inputs, donated),
    "CompositeExplicitAutograd",
)
torch.library.register_fake(
    "torchtpu::kernel", lambda inputs, key, donated: new_results(by_key[key], inputs), lib=_library
)
torch.library.register_autograd(
    "torchtpu::kernel", _backward, setup_context=_setup_context, lib=_library
)
