"""The ops that write control flow and exports into a trace. See core/ops/rules/control.c."""

import torch

_library = torch.library.Library("torchtpu", "FRAGMENT")


def _define(name: str, signature: str = "(Tensor[] tensors) -> Tensor[]") -> torch._ops.OpOverload:
    _library.define(name + signature)
    op: torch._ops.OpOverload = getattr(torch.ops.torchtpu, name).default
    return op


begin_if = _define("begin_if")
begin_else = _define("begin_else")
end_if = _define("end_if")
begin_while = _define("begin_while")
begin_for = _define("begin_for")
end_loop = _define("end_loop")
export_inputs = _define("export_inputs")
export_outputs = _define("export_outputs")
take_row = _define("take_row", "(Tensor rows, Tensor step) -> Tensor")
put_row = _define("put_row", "(Tensor rows, Tensor step, Tensor row) -> Tensor")
