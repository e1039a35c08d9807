"""Runs a torch.export program on stand-ins, through the rules that eager mode uses."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import GraphModule, Node

from torch_tpu import _core
from torch_tpu._compile import backend, control_flow, running
from torch_tpu._ops import _markers
from torch_tpu._startup import _runtime
from torch_tpu.export._model import ExportedModel, TensorType

_WEIGHTS = (InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR)


def export(exported_program: ExportedProgram) -> ExportedModel:
    """Lowers a program that torch.export made, on the CPU or on the device. Computes nothing.

    What cannot be one pure function of fixed shapes raises NotImplementedError, with the cause.
    """
    if not isinstance(exported_program, ExportedProgram):
        raise TypeError(
            "export() takes what torch.export.export(model, example_inputs) returns, "
            f"not a {type(exported_program).__name__}."
        )
    _runtime.open_device()
    program = exported_program.run_decompositions({})  # a copy, with no in-place ops
    _check_outputs(program)
    inputs, weights, constants = _sort_inputs(program)
    _move_to_device(program.graph_module)
    backend.relax_views(program.graph_module)
    control_flow.lower_control_flow(program.graph_module, for_export=True)

    parameters = inputs | {node: TensorType.of(*weight) for node, weight in weights.items()}
    runner = _Runner(program.graph_module)
    with torch.no_grad(), torch.autocast("tpu", enabled=False), _export_trace(runner) as texts:
        likes = [torch.empty(shape, dtype=t, device="tpu") for _, t, shape in parameters.values()]
        stand_ins = dict(zip(parameters, _mark(_markers.export_inputs, likes), strict=True))
        results = runner.run(initial_env=constants | _with_traced_strides(stand_ins))
        tensors = [result.to("tpu") for result in results if isinstance(result, torch.Tensor)]
        outputs = tuple(TensorType.of(f"output_{i}", tensor) for i, tensor in enumerate(tensors))
        _mark(_markers.export_outputs, tensors)
    return ExportedModel(tuple(inputs.values()), outputs, dict(weights.values()), texts[0])


def _check_outputs(program: ExportedProgram) -> None:
    for spec in program.graph_signature.output_specs:
        if spec.kind == OutputKind.TOKEN:
            raise NotImplementedError("Cannot export a program with side effects, such as a print.")
        if spec.kind.name.endswith("MUTATION"):
            raise NotImplementedError(
                f"Cannot export a program that changes {spec.target} in place. Call model.eval(), "
                "or pass such state in and return its new value."
            )


def _sort_inputs(
    program: ExportedProgram,
) -> tuple[dict[Node, TensorType], dict[Node, tuple[str, torch.Tensor]], dict[Node, Any]]:
    """Gives the user's tensors, the weights that are used, and the values of all other inputs."""
    state = program.state_dict | program.constants
    inputs, weights, constants = {}, {}, {}
    placeholders = program.graph.find_nodes(op="placeholder")
    for node, spec in zip(placeholders, program.graph_signature.input_specs, strict=True):
        value = node.meta.get("val")
        sizes = value.shape if isinstance(value, torch.Tensor) else [value]
        if any(isinstance(size, torch.SymInt) and size.node.expr.free_symbols for size in sizes):
            raise NotImplementedError(
                f"Cannot export a program whose input {node.name} has a dynamic size. Call "
                "torch.export.export without dynamic_shapes, once for each shape."
            )
        if spec.kind in _WEIGHTS and spec.target and node.users:
            weights[node] = (spec.target, _with_data(spec.target, state[spec.target]))
        elif spec.kind == InputKind.USER_INPUT and isinstance(value, torch.Tensor):
            inputs[node] = TensorType.of(node.name, value)
        elif spec.kind == InputKind.CUSTOM_OBJ:
            raise NotImplementedError(f"Cannot export {spec.target}, which is not a tensor.")
        else:
            constants[node] = value
    return inputs, weights, constants


def _with_data(name: str, weight: Any) -> torch.Tensor:
    if weight.is_meta or isinstance(weight, torch._subclasses.FakeTensor):
        raise ValueError(f"Cannot export the weight {name}, which has no data.")
    detached: torch.Tensor = weight.detach()
    return detached


def _move_to_device(graph_module: GraphModule) -> None:
    def move(value: Any) -> Any:
        return torch.device("tpu") if isinstance(value, torch.device) else value

    for module in graph_module.modules():
        if not isinstance(module, GraphModule):
            continue
        for node in list(module.graph.nodes):
            node.args, node.kwargs = torch.fx.node.map_aggregate((node.args, node.kwargs), move)
            if node.target is torch.ops.aten._assert_tensor_metadata.default:
                module.graph.erase_node(node)


def _with_traced_strides(stand_ins: dict[Node, torch.Tensor]) -> dict[Node, torch.Tensor]:
    """Lays each stand-in out as its example was, since as_strided in the graph counts on that."""

    def lay_out(tensor: torch.Tensor, example: torch.Tensor) -> torch.Tensor:
        if example.is_contiguous():
            return tensor
        order = sorted(range(tensor.dim()), key=lambda axis: -example.stride()[axis])
        empty = torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype, device="tpu")
        return empty.copy_(tensor)

    return {node: lay_out(tensor, node.meta["val"]) for node, tensor in stand_ins.items()}


def _mark(marker: torch._ops.OpOverload, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    return list(marker(tensors)) if tensors else []


class _Runner(torch.fx.Interpreter):
    """Remembers the node that failed, be it inside a branch or a loop."""

    def __init__(self, module: GraphModule, root: "_Runner | None" = None) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self.root = root or self
        self.failed: Node | None = None

    def run_node(self, n: Node) -> Any:
        try:
            value = super().run_node(n)
        except Exception:
            self.root.failed = self.root.failed or n
            raise
        if isinstance(value, GraphModule):
            return _Runner(value, self.root).run
        return value


@contextlib.contextmanager
def _export_trace(runner: _Runner) -> Iterator[list[_core.ExportTexts]]:
    """Gives a list that holds the texts after the block."""
    texts: list[_core.ExportTexts] = []
    trace = _core.begin_export()
    try:
        yield texts
    except BaseException as error:
        cause = _refusal(trace) or error
        if runner.failed is None:
            raise
        origin = running.origin_of(runner.failed)
        raise NotImplementedError(f"Cannot export the program: {cause} {origin}") from error
    try:
        texts.append(_core.end_export(trace))
    except NotImplementedError as refusal:
        raise NotImplementedError(f"Cannot export the program: {refusal}") from None


def _refusal(trace: int) -> Exception | None:
    """Ends a trace that has failed, and gives the core's reason if it has one."""
    try:
        _core.end_export(trace)
    except NotImplementedError as refusal:
        return refusal
    except RuntimeError:  # the failure left a block open
        pass
    return None
