"""Subjects from op_db."""

import functools
import math

import torch
from torch.autograd import forward_ad
from torch.testing._internal import common_methods_invocations
from torch.utils._pytree import tree_map_only

from .canonical import CANONICAL_FORMS
from .placement import Placement
from .subject import Backward, Case, Subject, direction_like, summarize_call, tensors_in

_SPARSE = {"sparse.mm", "sparse.sampled_addmm", "to_sparse"}

_UNINITIALIZED = {
    "empty",
    "empty_like",
    "empty_permuted",
    "empty_strided",
    "new_empty",
    "new_empty_strided",
}

# These address the storage, so spreading their input out asks a different question.
_STORAGE_READERS = {"as_strided", "as_strided_copy", "as_strided_scatter", "resize_", "resize_as_"}

# With out=, PyTorch's CPU leaves part of the result unwritten.
_BROKEN_OUT = {"fft.ihfftn"}

# Positions of the tensors that PyTorch wants on the CPU whatever the device.
_HOST_ARGUMENTS = {"tensor_split": 1}

# torch.compile takes far longer over a sample than all other checks together.
_MAX_COMPILED_SAMPLES = 3


def subjects():
    # The wrapper hides that an op drew random numbers, which is how random cases are recognised.
    common_methods_invocations.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)
    return [
        Subject(
            entry.full_name,
            frozenset(entry.supported_dtypes("cpu")),
            functools.partial(_make_cases, entry),
            entry.decorators,
        )
        for entry in common_methods_invocations.op_db
        if entry.name not in _SPARSE and not entry.name.startswith("jiterator")  # CUDA source code
    ]


def _make_cases(entry, dtype, checks, pick):
    has_grad = (
        entry.supports_autograd
        and (dtype.is_floating_point or dtype.is_complex)
        and dtype in entry.supported_backward_dtypes("cpu")
    )
    forms = {
        "forward": _Call.forward,
        "noncontiguous": entry.name not in _STORAGE_READERS and _Call.noncontiguous,
        "out": entry.supports_out and entry.name not in _BROKEN_OUT and _Call.out,
        "inplace": entry.inplace_variant and _Call.inplace,
        "grad": has_grad and _Call.grad,
        "gradgrad": has_grad and entry.supports_gradgrad and _Call.second_grad,
        "jvp": has_grad and entry.supports_forward_ad and _Call.jvp,
    }
    samples = entry.sample_inputs_func(entry, "cpu", dtype, has_grad)
    calls = [_Call(entry, index, sample) for index, sample in pick(samples)]
    cases = [
        call.case(check, form)
        for check, form in forms.items()
        if form and check in checks
        for call in calls
    ]
    if "compile" in checks:
        chosen = calls[:: math.ceil(len(calls) / _MAX_COMPILED_SAMPLES) or 1]
        cases += [call.case("compile", _Call.compiled) for call in chosen]
        if has_grad:
            cases += [call.case("compile", _Call.compiled_grad) for call in chosen[-1:]]
    # Error inputs choose their own dtypes, so they run once.
    if "errors" in checks and entry.error_inputs_func and dtype == _main_dtype(entry):
        for index, error in enumerate(entry.error_inputs_func(entry, "cpu")):
            cases.append(_Call(entry, index, error.sample_input).case("errors", _Call.forward))
    return cases


def _main_dtype(entry):
    dtypes = entry.supported_dtypes("cpu")
    preferred = [dtype for dtype in (torch.float32, torch.int64) if dtype in dtypes]
    return preferred[0] if preferred else min(dtypes, key=str)


class _Call:
    """The forms of one sample."""

    def __init__(self, entry, index, sample):
        self._entry = entry
        self._index = index
        self._sample = sample
        self._args = [sample.input, *sample.args]

    def case(self, check, form):
        is_grad = form in (_Call.grad, _Call.second_grad, _Call.jvp, _Call.compiled_grad)
        canonical = None if is_grad else CANONICAL_FORMS.get(self._entry.name)
        return Case(
            check,
            self._index,
            lambda: summarize_call(self._args, self._sample.kwargs),
            functools.partial(form, self),
            canonical and functools.partial(self._canonical, canonical),
            has_values=self._entry.name not in _UNINITIALIZED,
        )

    def _canonical(self, canonical, results):
        args, kwargs = self._place(Placement("cpu"))
        return {**results, "result": canonical(results["result"], *args, **kwargs)}

    def _place(self, place, **options):
        args, kwargs = place((self._args, self._sample.kwargs), **options)
        position = _HOST_ARGUMENTS.get(self._entry.name)
        if position is not None:
            args[position] = self._args[position]
        if self._entry.is_factory_function:
            kwargs.setdefault("device", place.device)
        return args, kwargs

    def forward(self, place, function=None):
        args, kwargs = self._place(place)
        result = (function or self._entry)(*args, **kwargs)
        # An op may write to its arguments, as batch norm does, and no other op may.
        return {"result": result, "argument": tensors_in((args, kwargs))}

    def noncontiguous(self, place):
        args, kwargs = self._place(place, spread=True)
        return {"result": self._entry(*args, **kwargs)}

    @functools.cached_property
    def _result_on_cpu(self):
        return self.forward(Placement("cpu"))["result"]

    def out(self, place):
        def allocate(like):
            shape = like.shape if self._index % 2 == 0 else (0,)  # every other one must be resized
            return torch.empty(shape, dtype=place.dtype(like.dtype), device=place.device)

        result = self._result_on_cpu
        out = tree_map_only(torch.Tensor, allocate, result)
        out = tuple(out) if isinstance(out, tuple) else out
        args, kwargs = self._place(place)
        self._entry(*args, **kwargs, out=out)
        return {"result": out}

    def inplace(self, place):
        args, kwargs = self._place(place)
        result = self._entry.inplace_variant(*args, **kwargs)
        return {"result": args[0], "returns self": result is args[0]}

    def grad(self, place, function=None):
        args, kwargs = self._place(place, grad=True)
        inputs = tensors_in((args, kwargs))
        result = self._sample.output_process_fn_grad((function or self._entry)(*args, **kwargs))
        return Backward.of(result, inputs)

    def second_grad(self, place):
        first = self.grad(place)
        cotangents = [each.requires_grad_() for each in first.cotangents]
        gradients = torch.autograd.grad(
            first.outputs, first.inputs, cotangents, create_graph=True, allow_unused=True
        )
        return Backward.of(gradients, (first.inputs, cotangents))

    def jvp(self, place):
        generator = torch.Generator().manual_seed(0)

        def make_dual(tensor):
            if not tensor.requires_grad:
                return tensor
            return forward_ad.make_dual(tensor.detach(), direction_like(tensor, generator))

        with forward_ad.dual_level():
            args, kwargs = tree_map_only(torch.Tensor, make_dual, self._place(place, grad=True))
            result = self._sample.output_process_fn_grad(self._entry(*args, **kwargs))
            return {
                "tangent": [forward_ad.unpack_dual(each).tangent for each in tensors_in(result)]
            }

    def compiled(self, place):
        return self.forward(place, self._compile_for(place))

    def compiled_grad(self, place):
        return self.grad(place, self._compile_for(place))

    def _compile_for(self, place):
        """The reference stays eager. Graph breaks are allowed, as they are for users."""
        op = self._entry.op
        if place.device.type == "cpu":
            return op
        torch.compiler.reset()
        return torch.compile(lambda *args, **kwargs: op(*args, **kwargs), backend="tpu")
