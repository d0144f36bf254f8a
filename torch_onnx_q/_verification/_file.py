"""A `File` holds what verification reads from a file without running it."""

import functools
import pathlib

import onnx_ir as ir
from onnx_ir.passes import common

from torch_onnx_q import _targets
from torch_onnx_q._graph import _onnx_graph
from torch_onnx_q._graph._onnx_layers import INTEGER_KERNELS, Weights
from torch_onnx_q._graph._provenance import is_recorded, recorded_options
from torch_onnx_q._recording._table import Trait
from torch_onnx_q._verification import _inputs, _sets, _tolerances
from torch_onnx_q._verification._segments import Segment, find_segments
from torch_onnx_q._verification._tolerances import Tolerance

_AVERAGES = ("AveragePool", "GlobalAveragePool", "ReduceMean", "Resize")
_ROUNDS = ("QuantizeLinear", "DynamicQuantizeLinear", "Round")


_QUANTIZERS = ("QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear", "GatherBlockQuantized")


def _keep_the_weights_for_this_cpu(model: ir.Model, host: _targets.Host) -> None:
    """Replace each choice between signed and unsigned weights by the side that ONNX Runtime takes here."""
    choices = [node for node in _onnx_graph.all_nodes(model) if _onnx_graph.CHOOSES_WEIGHTS in node.metadata_props]
    for choice in choices:
        side = choice.attributes["else_branch" if host.saturates() else "then_branch"].as_graph()
        _onnx_graph.rewrite(choice, functools.partial(_moved_out, side))
    if choices:
        common.RemoveUnusedNodesPass()(model)


def _moved_out(graph: ir.Graph, op: _onnx_graph.Builder) -> list[ir.Value]:
    results = list(graph.outputs)
    graph.outputs.clear()
    op.nodes += list(graph)
    graph.remove(op.nodes)
    return results


class File:
    def __init__(self, path: pathlib.Path) -> None:
        self.path, self.model = path, ir.load(path)
        self.is_ours, self.options = is_recorded(self.model), recorded_options(self.model)
        target = _targets.load(self.options.target)
        self.host, self.driver = target.host, target.driver
        _keep_the_weights_for_this_cpu(self.model, self.host)
        self.inputs, self.outputs = _inputs.user_inputs(self.model), list(self.model.graph.outputs)
        stored = (value.const_value for value in self.model.graph.initializers.values())
        self.stored_bytes = sum(tensor.nbytes for tensor in stored if tensor is not None)
        self.segments = find_segments(self.model)
        self.has_labels = any(segment.checkpoints or segment.hides_checkpoints() for segment in self.segments)
        self.detections = _sets.find_groups(self.model.graph, [_sets.SUPPRESSION])
        self.selections = _sets.find_groups(self.model.graph, [_sets.SUPPRESSION, *_sets.SELECTIONS])
        self._weights = Weights(self.model)
        self.quantized_layers = sum(map(self._weights.is_quantized_layer, _onnx_graph.all_nodes(self.model)))
        self.layers_on_codes = sum(map(self._weights.is_on_codes, _onnx_graph.all_nodes(self.model)))

    def is_all_float(self) -> bool:
        narrow = any(value.dtype and value.dtype.bitwidth <= 16 for value in self.model.graph.initializers.values())
        operators = {node.op_type for node in _onnx_graph.all_nodes(self.model)}
        return not narrow and operators.isdisjoint({*_QUANTIZERS, *INTEGER_KERNELS})

    def is_quantized(self, segment: Segment) -> bool:
        return self.rounds_activations(segment) or any(map(self._weights.is_quantized_layer, segment.all_nodes()))

    def channel_axis(self, segment: Segment) -> int | None:
        """Return the channel axis of a piece with a quantized layer and no average, whose results lie on ties."""
        if not any(map(self._weights.is_quantized_layer, segment.nodes)) or segment.has(*_AVERAGES):
            return None
        return 1 if segment.has("Conv", "ConvTranspose") else -1

    def rounds_activations(self, segment: Segment) -> bool:
        rounded = (node.outputs[0] for node in segment.all_nodes() if node.op_type in _ROUNDS)
        return not all(map(self._weights.is_constant, rounded))

    def is_inexact(self, segment: Segment, traits: Trait) -> bool:
        if self.options.exact:
            return False
        if Trait.DYNAMIC in traits:  # They take float16 weights too, and then quantize nothing.
            return self.is_quantized(segment)
        # ONNX Runtime turns these into MatMulNBits, unless it stands in for another runtime.
        is_packed = self.host.is_the_target and any(map(_onnx_graph.is_packed_matmul, segment.all_nodes()))
        return is_packed or segment.has("MatMulNBits", "QMoE", "DynamicQuantizeLinear") or segment.hides_checkpoints()

    def rounding_of(self, segment: Segment) -> Tolerance:
        """Return the tolerance for PyTorch's own rounding to 16 bits. The file does not round at each step."""
        if _onnx_graph.WIDENED in self.model.metadata_props:
            return _tolerances.BFLOAT16
        values = (value for node in segment.all_nodes() for value in (*node.inputs, *node.outputs) if value is not None)
        if any(value.dtype == ir.DataType.FLOAT16 and not self._weights.is_constant(value) for value in values):
            return _tolerances.FLOAT16
        return _tolerances.QUANTIZED_LAYER

    def noise(self) -> float:
        """Return the relative error that the file's layers have when they are right."""
        if not self.options.exact:
            return 0.02
        roundings = {self.rounding_of(segment) for segment in self.segments}
        if _tolerances.BFLOAT16 in roundings:
            return 2**-8
        return 2**-11 if _tolerances.FLOAT16 in roundings else 1e-6  # A few units in the last place.
