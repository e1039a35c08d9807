"""Subjects from module_db."""

import functools

import torch
from torch.testing._internal.common_modules import ModuleErrorEnum, module_db

from .placement import Placement
from .subject import Backward, Case, Subject, summarize_call


def subjects():
    return [
        Subject(
            entry.name,
            frozenset(entry.dtypes),
            functools.partial(_make_cases, entry),
            entry.decorators,
        )
        for entry in module_db
        # The quantized and fake-quantized modules have back ends of their own.
        if not entry.module_cls.__module__.startswith("torch.ao.")
    ]


def _make_cases(entry, dtype, checks, pick):
    options = {"device": "cpu", "dtype": dtype, "requires_grad": True}
    samples = [
        (sample, training)
        for training in ((True, False) if entry.train_and_eval_differ else (True,))
        for sample in entry.module_inputs_func(entry, training=training, **options)
        if sample.forward_input is not None
    ]
    calls = [_Call(entry, dtype, index, *sample) for index, sample in pick(samples)]
    forms = {"forward": _Call.forward, "noncontiguous": _Call.noncontiguous, "grad": _Call.grad}
    cases = [
        call.case(check, form) for check, form in forms.items() if check in checks for call in calls
    ]
    if "errors" in checks and entry.module_error_inputs_func:
        errors = entry.module_error_inputs_func(entry, training=True, **options)
        cases += [
            _Call(entry, dtype, index, error.module_error_input, True).case("errors", _Call.forward)
            for index, error in enumerate(errors)
            if error.error_on == ModuleErrorEnum.FORWARD_ERROR
        ]
    return cases


class _Call:
    """The forms of one sample."""

    def __init__(self, entry, dtype, index, sample, training):
        self._index = index
        self._built_with = sample.constructor_input.args, sample.constructor_input.kwargs
        self._inputs = sample.forward_input.args, sample.forward_input.kwargs
        args, kwargs = self._built_with
        self._module = entry.module_cls(*args, **kwargs).to(dtype).train(training)
        if entry.is_lazy:  # Both devices must start from the same random weights.
            args, kwargs = Placement("cpu")(self._inputs)
            self._module(*args, **kwargs)

    def case(self, check, form):
        return Case(check, self._index, self._describe, functools.partial(form, self))

    def _describe(self):
        mode = "" if self._module.training else ".eval()"
        call = summarize_call(*self._inputs)
        return f"{summarize_call(*self._built_with)}{mode}{call}"

    def forward(self, place, spread=False):
        module = place(self._module)
        args, kwargs = place(self._inputs, spread=spread)
        if isinstance(module, torch.nn.CTCLoss):  # The CPU ignores the stride of flat targets.
            args = (args[0], args[1].contiguous(), *args[2:])
        with torch.no_grad():
            return {"result": module(*args, **kwargs), "buffer": dict(module.named_buffers())}

    def noncontiguous(self, place):
        return self.forward(place, spread=True)

    def grad(self, place):
        module, (args, kwargs) = place((self._module, self._inputs), grad=True)
        # A module with inplace=True may not write to a leaf.
        first = args[0].clone() if getattr(module, "inplace", False) else None
        result = module(*args, **kwargs) if first is None else module(first, *args[1:], **kwargs)
        return Backward.of(result, (args, kwargs, list(module.parameters())))
