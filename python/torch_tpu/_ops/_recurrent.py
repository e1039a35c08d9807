"""RNN, LSTM and GRU as loops on the device, and packed sequences as gathers.

PyTorch's own forms issue ops for each step in time, so each new length would be a long compile.
They still serve what the loop does not cover. See core/ops/rules/recurrence.c.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn import functional
from torch.utils._pytree import tree_leaves

_aten = torch.ops.aten
_overrides = torch.library.Library("aten", "IMPL")
_library = torch.library.Library("torchtpu", "FRAGMENT")
_LAYER = "Tensor states, Tensor weight, Tensor? is_active, str mode, bool reverse"


def register() -> None:
    _library.define(
        f"recurrence(Tensor inputs, Tensor? bias, {_LAYER}) -> (Tensor, Tensor, Tensor)"
    )
    _library.define(
        "recurrence_backward(Tensor grad_outputs, Tensor grad_states, Tensor outputs,"
        f" Tensor workspace, {_LAYER}) -> (Tensor, Tensor, Tensor, Tensor)"
    )
    _overrides.impl("_pack_padded_sequence", _pack, "PrivateUse1")
    kernels: dict[Any, Callable[..., Any]] = {
        _aten._pack_padded_sequence_backward.default: _pack_backward,
        _aten._pad_packed_sequence.default: _pad,
    }
    for mode in ("LSTM", "GRU", "RNN_TANH", "RNN_RELU"):
        op = getattr(_aten, mode.lower())
        kernels[op.input] = functools.partial(_on_padded, mode)
        kernels[op.data] = functools.partial(_on_packed, mode)
    for op, kernel in kernels.items():
        for key in ("AutogradPrivateUse1", "PrivateUse1"):  # the second is for inference mode
            _overrides.impl(op, functools.partial(_choose, op, kernel), key)


def _choose(op: Any, kernel: Callable[..., Any], *arguments: Any) -> Any:
    """A kernel gives None for what it does not cover."""
    if torch._C._dispatch_tls_is_dispatch_key_included(torch._C.DispatchKey.PythonDispatcher):
        return op.decompose(*arguments)  # a tracer's sizes may be symbols
    tensors = [x for x in tree_leaves(arguments) if isinstance(x, Tensor)]
    is_plain = (
        all(type(x) in (Tensor, torch.nn.Parameter) for x in tensors)
        and tensors[0].numel()
        and not tensors[0].is_complex()
        and not torch._C._are_functorch_transforms_active()
        and not torch._C._len_torch_dispatch_stack()
        and forward_ad._current_level < 0
    )
    results = kernel(*arguments) if is_plain else None
    if results is None:
        return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *arguments)
    return results


# ---- Packed sequences. PyTorch packs positions on the host, and checks the lengths as it does.


def _pack(padded: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
    shape = padded.shape[:2]
    positions = torch.arange(shape.numel() if padded.numel() else 0, device="cpu")
    positions = positions.view(shape if padded.numel() else (0, 0))
    rows, batch_sizes = _aten._pack_padded_sequence(positions, _on_host(lengths), batch_first)
    return padded.flatten(0, 1).index_select(0, rows.to(padded.device)), batch_sizes


def _pack_backward(
    grad: Tensor, shape: Sequence[int], batch_sizes: Tensor, batch_first: bool
) -> Tensor:
    return _pad(grad, batch_sizes, batch_first, 0, shape[int(batch_first)])[0]


def _pad(
    data: Tensor, batch_sizes: Tensor, batch_first: bool, padding: float, total_length: int
) -> tuple[Tensor, Tensor]:
    rows, lengths = _rows_at_each_step(data, batch_sizes, total_length)
    padded = _spread(data, rows, padding)
    return padded.transpose(0, 1) if batch_first else padded, lengths


def _on_host(lengths: Tensor) -> Tensor:
    if not lengths.is_cpu:
        raise RuntimeError(
            f"'lengths' argument should be a 1D CPU int64 tensor, but it is on {lengths.device}"
        )
    return lengths


def _rows_at_each_step(data: Tensor, batch_sizes: Tensor, length: int) -> tuple[Tensor, Tensor]:
    """As [time, batch], one past the last row where a sequence has ended; and the lengths."""
    positions = torch.arange(len(data), device="cpu")
    rows, lengths = _aten._pad_packed_sequence(
        positions, _on_host(batch_sizes), False, len(data), length
    )
    return rows, lengths


def _spread(data: Tensor, rows: Tensor, padding: float) -> Tensor:
    extended = torch.cat([data, data.new_full((1, *data.shape[1:]), padding)])
    return extended[rows.to(data.device)]


# ---- Layers


class _Network(NamedTuple):
    states: Tensor | Sequence[Tensor]
    parameters: Sequence[Tensor]
    has_biases: bool
    layers: int
    dropout: float
    is_training: bool
    is_bidirectional: bool

    @property
    def is_covered(self) -> bool:
        """Projections add parameters."""
        each = (2 + 2 * self.has_biases) * (1 + self.is_bidirectional)
        return len(self.parameters) == self.layers * each


def _on_padded(mode: str, sequence: Tensor, *arguments: Any) -> tuple[Tensor, ...] | None:
    network, batch_first = _Network(*arguments[:-1]), arguments[-1]
    if not network.is_covered or sequence.dim() != 3 or sequence.size(int(batch_first)) == 1:
        return None
    outputs, *states = _run(mode, network, sequence.transpose(0, int(batch_first)), None)
    return outputs.transpose(0, 1) if batch_first else outputs, *states


def _on_packed(
    mode: str, data: Tensor, batch_sizes: Tensor, *arguments: Any
) -> tuple[Tensor, ...] | None:
    network = _Network(*arguments)
    if not network.is_covered or data.dim() != 2:
        return None
    rows, _ = _rows_at_each_step(data, batch_sizes, len(batch_sizes))
    is_active = rows < len(data)
    padded = _spread(data, rows, 0)
    outputs, *states = _run(mode, network, padded, is_active[..., None].to(data.device))
    places = is_active.flatten().nonzero()[:, 0].to(data.device)
    return outputs.flatten(0, 1).index_select(0, places), *states


def _run(mode: str, network: _Network, x: Tensor, is_active: Tensor | None) -> tuple[Tensor, ...]:
    given = [network.states] if isinstance(network.states, Tensor) else list(network.states)
    starts = torch.stack(given, 1).unbind()
    ends: list[Tensor] = []
    parameters = iter(network.parameters)
    for layer in range(network.layers):
        if layer and network.dropout:
            x = functional.dropout(x, network.dropout, network.is_training)
        directions = []
        for reverse in (False, True)[: 1 + network.is_bidirectional]:
            input_weight, weight = next(parameters), next(parameters)
            input_bias, bias = (next(parameters) if network.has_biases else None for _ in "ih")
            inputs = functional.linear(x, input_weight, input_bias)
            start = starts[len(ends)]
            if torch.is_autocast_enabled("tpu"):
                start, weight = start.to(inputs.dtype), weight.to(inputs.dtype)
            outputs, end = _recur(inputs, bias, start, weight, is_active, mode, reverse)
            directions.append(outputs)
            ends.append(end)
        x = torch.cat(directions, 2)  # a copy, which the user may write to
    return x, *(torch.stack(each) for each in zip(*(end.unbind() for end in ends), strict=True))


class _Recurrence(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, *arguments: Any) -> tuple[Tensor, Tensor]:
        outputs, states, workspace = torch.ops.torchtpu.recurrence.default(*arguments)
        context.save_for_backward(outputs, workspace, *arguments[:-2])
        context.options = arguments[-2:]
        return outputs, states

    @staticmethod
    def backward(context: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        outputs, workspace, inputs, bias, *layer = context.saved_tensors
        if torch.is_grad_enabled():  # the gradient is to be differentiated in turn
            # Aliases, or a state's earlier history would count towards the weight's gradient.
            operands: Any = [x if x is None else x.view_as(x) for x in (inputs, bias, *layer)]
            needed = [
                x for x, needs in zip(operands, context.needs_input_grad, strict=False) if needs
            ]
            results = _step_by_step(*operands, *context.options)
            found = iter(torch.autograd.grad(results, needed, grads, create_graph=True))
            return tuple(next(found) if needs else None for needs in context.needs_input_grad)
        of_inputs, of_states, of_weight, of_bias = torch.ops.torchtpu.recurrence_backward.default(
            *grads, outputs, workspace, *layer, *context.options
        )
        return of_inputs, None if bias is None else of_bias, of_states, of_weight, None, None, None


_recur: Callable[..., tuple[Tensor, Tensor]] = _Recurrence.apply


def _step_by_step(*arguments: Any) -> tuple[Tensor, Tensor]:
    """What the loop computes, in ops that can be differentiated again and again."""
    inputs, bias, states, weight, is_active, mode, reverse = arguments
    outputs = list(inputs.unbind())
    for time in reversed(range(len(inputs))) if reverse else range(len(inputs)):
        products = outputs[time], functional.linear(states[0], weight, bias).to(inputs.dtype)
        if mode == "LSTM":
            following = _aten._thnn_fused_lstm_cell(*products, states[1])[:2]
        elif mode == "GRU":
            following = _aten._thnn_fused_gru_cell(*products, states[0])[:1]
        else:
            following = [(torch.tanh if mode == "RNN_TANH" else torch.relu)(torch.add(*products))]
        stacked = torch.stack(following)
        states = stacked if is_active is None else stacked.where(is_active[time], states)
        outputs[time] = states[0]
    return torch.stack(outputs), states
