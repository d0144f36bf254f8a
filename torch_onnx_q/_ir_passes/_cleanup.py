"""One sweep folds shape arithmetic, drops no-op nodes, and shares what is computed or stored twice.

Each step says why upstream's pass does not do. `tools/cleanup_trials.py` measures that.
"""

import hashlib
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

from torch_onnx_q._graph._onnx_graph import all_nodes, forward, free_name, operands, subgraphs
from torch_onnx_q._ir_passes._shape_arithmetic import LITERAL, SMALL, folded, is_literal

_RANDOM = {
    "Dropout",
    "Bernoulli",
    "Multinomial",
    "RandomNormal",
    "RandomNormalLike",
    "RandomUniform",
    "RandomUniformLike",
}
_KEEP_THEIR_TYPE = {
    *("Reshape", "Squeeze", "Unsqueeze", "Expand", "Transpose", "Gather", "Slice", "Concat"),
    *("Add", "Sub", "Mul", "Div", "Softplus", "InstanceNormalization"),
}


def inline_functions(model: ir.Model) -> None:
    if model.functions:
        common.InlinePass()(model)
        common.RemoveUnusedFunctionsPass()(model)


def simplify(model: ir.Model, *, thorough: bool) -> None:
    _share_tied_weights(model.graph)
    _Sweep(model.graph, thorough).visit(model.graph)
    common.RemoveUnusedNodesPass()(model)
    common.OutputFixPass()(model)
    _import_used_domains(model)


def _import_used_domains(model: ir.Model) -> None:
    """Import the domains in use, and always the standard one, which RemoveUnusedOpsetsPass may drop."""
    domains = {node.domain for node in all_nodes(model)} | {""}  # A file may be one GatherBlockQuantized.
    for domain in sorted(domains | set(model.opset_imports)):
        if domain in domains:
            model.opset_imports.setdefault(domain, 1)
        else:
            del model.opset_imports[domain]


def _share_tied_weights(graph: ir.Graph) -> None:
    """Store equal weights once. DeduplicateHashedInitializersPass would also merge equal small tensors.

    Those must keep their own modules' names, by which verification finds them in the model.
    """
    groups: dict[tuple[object, ...], list[tuple[ir.Value, ir.TensorProtocol]]] = {}
    for value in graph.initializers.values():
        tensor = value.const_value
        if tensor is None or is_literal(value) or value.is_graph_output():
            continue
        if tensor.size > SMALL and len(tensor.shape) > 1:
            sample = tensor.numpy()[0].tobytes()[:256]
            groups.setdefault((tensor.dtype, tuple(tensor.shape), sample), []).append((value, tensor))
    for group in (group for group in groups.values() if len(group) > 1):
        firsts: dict[bytes, ir.Value] = {}
        for value, tensor in group:
            first = firsts.setdefault(hashlib.sha256(tensor.tobytes()).digest(), value)
            if first is not value:
                forward(value, first)


class _Sweep:
    def __init__(self, main: ir.Graph, thorough: bool) -> None:
        self._main, self._thorough = main, thorough
        self._literals = {
            self._key(value.const_value): value
            for value in main.initializers.values()
            if value.const_value is not None and is_literal(value)
        }

    @staticmethod
    def _key(tensor: ir.TensorProtocol) -> tuple[object, ...]:
        return tensor.dtype, tuple(tensor.shape), tensor.tobytes()

    def _literal(self, tensor: ir.TensorProtocol) -> ir.Value:
        """Return a constant's one initializer. LiftConstantsToInitializersPass's copies would hide equal nodes."""
        key = self._key(tensor)
        if key not in self._literals:
            name = free_name("const", self._main.initializers, len(self._literals))
            value = ir.Value(
                name=name,
                type=ir.TensorType(tensor.dtype),
                shape=ir.Shape(tensor.numpy().shape),
                const_value=ir.tensor(tensor.numpy(), name=name),
            )
            value.meta[LITERAL] = True
            self._main.register_initializer(value)
            self._literals[key] = value
        return self._literals[key]

    def visit(self, graph: ir.Graph) -> None:
        seen: dict[tuple[object, ...], ir.Node] = {}
        for node in list(graph):
            for inner in subgraphs(node):
                self.visit(inner)
            if node.domain or any(value.is_graph_output() for value in node.outputs):
                continue
            if node.op_type == "CastLike" and (dtype := operands(node)[1].dtype) is not None:
                node.op_type, node.attributes["to"] = "Cast", ir.AttrInt64("to", dtype)
                node.resize_inputs(1)
            replacements = self._replacements(node, seen)
            if replacements is not None:
                for old, new in zip(node.outputs, replacements):
                    forward(old, new)
                graph.remove(node, safe=True)

    def _replacements(self, node: ir.Node, seen: dict[tuple[object, ...], ir.Node]) -> Any:
        if node.op_type == "Constant":
            return [self._literal(cast(ir.TensorProtocol, ir.convenience.get_const_tensor(node.outputs[0])))]
        if not self._thorough:
            return None
        _infer_type(node)
        if _is_no_op(node):
            return node.inputs[:1]
        if (array := folded(node)) is not None:
            return [self._literal(ir.tensor(np.asarray(array)))]
        return _earlier_twin(node, seen)


def _earlier_twin(node: ir.Node, seen: dict[tuple[object, ...], ir.Node]) -> Sequence[ir.Value] | None:
    """Return the outputs of an equal earlier node. CommonSubexpressionEliminationPass would drop this one's labels."""
    kinds = {attribute.type for attribute in node.attributes.values()}
    if node.op_type in _RANDOM or kinds & {ir.AttributeType.GRAPH, ir.AttributeType.TENSOR}:
        return None
    settings = tuple(sorted((name, str(attribute.value)) for name, attribute in node.attributes.items()))
    first = seen.setdefault((node.op_type, tuple(node.inputs), settings, len(node.outputs)), node)
    return None if first is node else first.outputs


def _infer_type(node: ir.Node) -> None:
    output, source = node.outputs[0], node.inputs[0] if node.inputs else None
    if output.type is not None or source is None:
        return
    if node.op_type == "Cast":
        output.dtype, output.shape = ir.DataType(node.attributes["to"].as_int()), source.shape
    elif node.op_type == "Shape":
        output.dtype = ir.DataType.INT64
    elif node.op_type in _KEEP_THEIR_TYPE:
        output.type = source.type


def _is_no_op(node: ir.Node) -> bool:
    """Tell whether a node returns its input. Upstream's rules would miss Reshapes and Concats, and take longer."""
    source, output = node.inputs[0] if node.inputs else None, node.outputs[0]
    if source is None:
        return False
    if node.op_type == "Cast":
        return source.dtype == node.attributes["to"].as_int()
    if node.op_type in ("Reshape", "Expand"):
        shapes = (source.shape, output.shape)
        return all(shape is not None and not shape.has_unknown_dim() for shape in shapes) and shapes[0] == shapes[1]
    if node.op_type == "Transpose" and "perm" in node.attributes:
        return list(node.attributes["perm"].as_ints()) == sorted(node.attributes["perm"].as_ints())
    return node.op_type == "Identity" or (node.op_type == "Concat" and len(node.inputs) == 1)
