"""These helpers write and read ONNX graphs."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from onnxscript import evaluator, values

from torch_onnx_q import _upstream

# Keys of the metadata that files carry. Stored files depend on them.
CHECKPOINTS = "pkg.torch_onnx_q.checkpoints"
MODULE = "pkg.torch_onnx_q.module"
STATE = "pkg.torch_onnx_q.state"
WIDENED = "pkg.torch_onnx_q.widened"
CHOOSES_WEIGHTS = "pkg.torch_onnx_q.chooses_weights"  # On an If between signed and unsigned weights.
OUTPUT_KEY = "pkg.torch_onnx_q.key"  # On an output that the model returns in a dict.

WINDOW = "pkg.torch_onnx_q.window"  # On a cache among the outputs that keeps only so many tokens.
MAY_SATURATE = "torch_onnx_q.may_saturate"  # On a layer's nodes, from an FX pass to an IR pass.

_INPUT_KIND = "pkg.torch.export.graph_signature.InputSpec.kind"

CANNOT_SERVE = "The file cannot serve this input: "  # The start of the name of a node that stops a run.
MARKER_DOMAIN = "pkg.torch_onnx_q"  # Control-flow markers, which never reach a file.
INTEGER_OPERATORS = ("MatMulInteger", "ConvInteger", "QLinearConv", "DynamicQuantizeLinear")
_OPSET = values.Opset("", 18)


class Builder:
    """`op.Add(x, np.float32(1))` adds a node, after a Constant for each argument that is not a value yet."""

    def __init__(self, nodes: list[ir.Node] | None = None) -> None:
        self.nodes = [] if nodes is None else nodes

    @classmethod
    def for_translation(cls) -> Builder:
        """Return a builder that adds to the nodes that PyTorch's exporter is collecting for the current call."""
        recorder: Any = evaluator.default()
        return cls(recorder.nodes)

    def __getattr__(self, op_type: str) -> Callable[..., Any]:
        def add(*inputs: object, outputs: int = 1, domain: str = "", **attributes: Any) -> Any:
            node = ir.Node(
                domain,
                op_type,
                [self.value(item) for item in inputs],
                ir.convenience.convert_attributes({k: v for k, v in attributes.items() if v is not None}),
                outputs=[new_value() for _ in range(outputs)],
            )
            self.nodes.append(node)
            return node.outputs[0] if outputs == 1 else node.outputs

        return add

    def value(self, item: object) -> Any:
        if item is None or isinstance(item, ir.Value):
            return item
        tensor = ir.tensor(np.asarray(item, dtype=np.int64 if isinstance(item, (int, list)) else None))
        constant = self.Constant(value=tensor)
        constant.dtype, constant.shape = tensor.dtype, tensor.shape
        return constant

    def cast(self, x: ir.Value, dtype: ir.DataType) -> ir.Value:
        if x.dtype == dtype:
            return x
        result = self.Cast(x, to=int(dtype))
        result.dtype, result.shape = dtype, x.shape
        return result


def new_value(dtype: ir.DataType | None = None, shape: ir.Shape | None = None) -> ir.Value:
    """Return a new value of the subclass that has Python's operators, which torchlib's functions use."""
    return _upstream.SymbolicTensor(_OPSET, type=None if dtype is None else ir.TensorType(dtype), shape=shape)


def operands(node: ir.Node) -> list[ir.Value]:
    """Return the inputs of a node that leaves none of them out in the middle."""
    return [value for value in node.inputs if value is not None]


def sizes_of(value: ir.Value) -> list[Any]:
    """Return the sizes of a value whose shape is known, as that of each FX node is."""
    assert value.shape is not None
    return list(value.shape)


def type_of(value: ir.Value) -> ir.DataType:
    assert value.dtype is not None
    return value.dtype


def described(
    value: ir.Value, dtype: ir.DataType | None, sizes: Sequence[int | ir.SymbolicDim] | None = None
) -> ir.Value:
    """Give a value that a builder has just made its type and shape, and return it."""
    if dtype is not None:
        value.dtype = dtype
    if sizes is not None:
        value.shape = ir.Shape(sizes)
    return value


def insert_before(node: ir.Node, builder: Builder) -> None:
    assert node.graph is not None
    node.graph.insert_before(node, builder.nodes)


def insert_after(node: ir.Node, builder: Builder) -> None:
    assert node.graph is not None
    node.graph.insert_after(node, builder.nodes)


def window_of(output: ir.Value) -> int:
    """Return the tokens that a cache keeps, or 0 for all."""
    return int(output.metadata_props.get(WINDOW, 0))


def is_from_the_model(initializer: ir.Value) -> bool:
    """Tell whether the program held an initializer, as PyTorch's exporter marks it, or a translation wrote it."""
    return _INPUT_KIND in initializer.metadata_props


def all_nodes(model: ir.Model) -> Iterator[ir.Node]:
    return iter(ir.traversal.RecursiveGraphIterator(model.graph))


def constant_array(value: ir.Value | None) -> Any:
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy()


def value_of_code(code: int | np.ndarray, scale: np.ndarray, zero_point: np.ndarray) -> np.ndarray:
    """Return the value that DequantizeLinear gives for a code."""
    return np.asarray((np.float32(code) - zero_point) * scale, scale.dtype)


def producer(value: ir.Value | None, *op_types: str) -> Any:
    node = None if value is None else value.producer()
    return node if node is not None and node.op_type in op_types else None


def settings_of(node: ir.Node, *without: str) -> dict[str, Any]:
    return {name: attribute.value for name, attribute in node.attributes.items() if name not in without}


def free_name(stem: str, taken: Container[str | None], start: int = 0) -> str:
    return next(name for number in itertools.count(start) if (name := f"{stem}_{number}") not in taken)


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    return [attribute.as_graph() for attribute in node.attributes.values() if attribute.type == ir.AttributeType.GRAPH]


def with_inner_nodes(nodes: Iterable[ir.Node]) -> list[ir.Node]:
    found = []
    for node in nodes:
        found += [node, *(inner for graph in subgraphs(node) for inner in with_inner_nodes(graph))]
    return found


def values_read(node: ir.Node) -> Iterator[ir.Value]:
    """Yield the node's inputs, and those of the nodes in its subgraphs."""
    for inner in with_inner_nodes([node]):
        yield from operands(inner)


def forward(old: ir.Value, new: ir.Value) -> None:
    """Use `new`, which has the same contents, wherever `old` was used."""
    if labels := old.metadata_props.get(CHECKPOINTS):
        new.metadata_props[CHECKPOINTS] = "\n".join(filter(None, [new.metadata_props.get(CHECKPOINTS), labels]))
    new.type = new.type or old.type
    new.shape = old.shape if new.shape is None else new.shape
    old.replace_all_uses_with(new, replace_graph_outputs=True)


def rewrite(node: ir.Node, build: Callable[[Builder], ir.Value | Sequence[ir.Value] | None]) -> None:
    """Replace a node with the nodes that `build` adds. It returns the new outputs, or None to decline."""
    builder, graph = Builder(), node.graph
    assert graph is not None
    results = build(builder)
    if results is None:
        return
    for added in builder.nodes:
        added.metadata_props.update(node.metadata_props)
    graph.insert_before(node, builder.nodes)
    for old, new in zip(node.outputs, [results] if isinstance(results, ir.Value) else results):
        if new.producer() in builder.nodes:
            name, old.name = old.name, f"{old.name}_replaced"
            new.name = name
            new.metadata_props.update({k: v for k, v in old.metadata_props.items() if k != CHECKPOINTS})
        forward(old, new)
    graph.remove(node, safe=True)


def is_packed_matmul(node: ir.Node | None) -> bool:
    """Tell whether a node is a MatMul of floats by a stored weight under DequantizeLinear."""
    if node is None or node.op_type != "MatMul" or producer(node.inputs[0], "DequantizeLinear"):
        return False
    weight = producer(node.inputs[1], "DequantizeLinear")
    return weight is not None and codes_of(weight).is_initializer()


def codes_of(dequantizer: ir.Node) -> ir.Value:
    """Return a dequantizer's codes, from behind the Transposes by which a matmul gets its own copy of a weight."""
    node = dequantizer
    while (move := producer(node.inputs[0], "Transpose")) is not None:
        node = move
    return operands(node)[0]
