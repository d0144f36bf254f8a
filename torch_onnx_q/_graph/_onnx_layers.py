"""These tools find the matmuls and convolutions of an ONNX graph, and tell which are quantized."""

from collections.abc import Iterable

import onnx_ir as ir

from torch_onnx_q._graph._onnx_graph import all_nodes, operands, producer, subgraphs, with_inner_nodes

INTEGER_KERNELS = {
    *("MatMulInteger", "MatMulIntegerToFloat", "DynamicQuantizeMatMul", "QGemm", "QLinearMatMul"),
    *("QLinearConv", "ConvInteger", "QLinearConvTranspose", "DynamicQuantizeLSTM"),
}
_HEAVY_KERNELS = INTEGER_KERNELS | {
    *("Conv", "FusedConv", "ConvTranspose", "Gemm", "FusedGemm", "MatMul", "FusedMatMul", "MatMulNBits", "GRU", "LSTM"),
    *("MatMulBnb4", "QMoE", "RNN", "DeformConv", "Einsum", "Attention", "MultiHeadAttention"),
}
_ACCURACY_OF_INT8 = 4
_INTEGERS = (ir.DataType.INT8, ir.DataType.UINT8, ir.DataType.INT16, ir.DataType.UINT16)
# Where the second factor stands, if not second.
_WEIGHT_POSITIONS = {"QGemm": 3, "QLinearMatMul": 3, "QLinearConv": 3, "QMoE": 2}


def is_heavy(node: ir.Node) -> bool:
    return node.op_type in _HEAVY_KERNELS and len(node.inputs) > 1  # An Einsum with one input only transposes.


def is_integer_kernel(node: ir.Node) -> bool:
    rounds_its_input = node.op_type == "MatMulNBits" and node.attributes.get_int("accuracy_level") == _ACCURACY_OF_INT8
    return node.op_type in INTEGER_KERNELS or rounds_its_input


class Weights:
    """`Weights` knows which values of a graph are constant, and which of those are made from stored codes."""

    def __init__(self, model: ir.Model) -> None:
        self._from_codes = {
            value: _holds_codes(value) for graph in model.graphs() for value in graph.initializers.values()
        }
        for node in all_nodes(model):
            sources = operands(node)
            if not subgraphs(node) and all(value in self._from_codes for value in sources):
                is_from_codes = any(self._from_codes[value] for value in sources)
                self._from_codes.update(dict.fromkeys(node.outputs, is_from_codes))

    def _factors(self, node: ir.Node) -> list[ir.Value]:
        """Return the constant factor of a matmul or convolution, if exactly one is."""
        if not is_heavy(node):
            return []
        factors = (node.inputs[0], node.inputs[_WEIGHT_POSITIONS.get(node.op_type, 1)])
        constant = [value for value in factors if value is not None and value in self._from_codes]
        return constant if len(constant) == 1 else []

    def is_layer(self, node: ir.Node) -> bool:
        return bool(self._factors(node))

    def is_quantized_layer(self, node: ir.Node) -> bool:
        is_flat = node.op_type == "MatMulBnb4"  # Its codes are a vector.
        return any(is_flat or self._from_codes[value] for value in self._factors(node))

    def is_on_codes(self, node: ir.Node) -> bool:
        """Tell whether a node is a layer in a form that compilers run on integers."""
        takes_codes = node.op_type in INTEGER_KERNELS or all(map(_is_dequantized_whole, node.inputs[:2]))
        return self.is_quantized_layer(node) and takes_codes

    def is_constant(self, value: ir.Value) -> bool:
        return value in self._from_codes


def dequantizer_of(factor: ir.Value | None) -> ir.Node | None:
    """Return the DequantizeLinear that gives a layer this factor, directly or through a Transpose."""
    transpose = producer(factor, "Transpose")
    return producer(factor if transpose is None else transpose.inputs[0], "DequantizeLinear")


def _is_dequantized_whole(value: ir.Value | None) -> bool:
    """Tell whether a value is dequantized from integers, and not in blocks."""
    node = dequantizer_of(value)
    return node is not None and operands(node)[0].dtype in _INTEGERS and "block_size" not in node.attributes


def _holds_codes(value: ir.Value) -> bool:
    is_narrow = value.dtype is not None and (value.dtype.bitwidth <= 8 or value.dtype == ir.DataType.INT32)
    is_matrix = value.shape is not None and len(value.shape) > 1
    return is_narrow and is_matrix and not str(value.name).endswith("_zero_point")  # They can have their own matmul.


class Kernels:
    """`Kernels` holds a file as a runtime has optimized it. Most fusions keep their outputs' names."""

    def __init__(self, optimized: ir.Model) -> None:
        self._weights = Weights(optimized)
        self._by_value = {str(value.name): node for node in optimized.graph for value in node.outputs}
        layers = filter(self._weights.is_layer, all_nodes(optimized))
        self.integer_layers = sum(map(is_integer_kernel, layers))

    def of(self, nodes: Iterable[ir.Node]) -> list[ir.Node]:
        """Return the kernels that stand for these nodes. Beside a layer, a matmul of activations is left out."""
        names = (str(value.name) for node in nodes for value in node.outputs)
        producers = dict.fromkeys(self._by_value[name] for name in names if name in self._by_value)
        heavy = list(filter(is_heavy, with_inner_nodes(producers)))
        return list(filter(self._weights.is_layer, heavy)) or heavy
