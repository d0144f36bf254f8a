"""These passes recognise quantization by its arithmetic, whoever wrote it, and reduce it to primitives.

They match no patterns, so the spelling does not matter. A weight's computation runs under a dispatch mode that tracks
each tensor as `(codes - zero_point) * scale + offset`. An activation's quantizer runs on samples beyond its range.
"""

import torch

from torch_onnx_q._custom_quantizers import _labels
from torch_onnx_q._custom_quantizers._dynamic import recognise_dynamic_activations
from torch_onnx_q._custom_quantizers._precision import compute_in_float32, move_float8_as_float32, multiply_in_float32
from torch_onnx_q._custom_quantizers._static import recognise_static_activations
from torch_onnx_q._custom_quantizers._weights import fold_rounded_biases, looks_quantized, recognise_weights
from torch_onnx_q._graph._aten_views import WeightedLayer
from torch_onnx_q._graph._fx_nodes import ancestry, behind_casts, calls, holds_codes, writes_in_place
from torch_onnx_q._graph._layer_calls import constant_nodes, layer_calls
from torch_onnx_q._graph._mutation import is_no_op, made_functional
from torch_onnx_q._graph._program import Program
from torch_onnx_q._graph._roundings import rounding_behind, rounds
from torch_onnx_q._graph._weights import DEQUANTIZERS
from torch_onnx_q._text._log import logged_pass


def may_hold_quantized_weights(exported: torch.export.ExportedProgram) -> bool:
    """Tell whether a program may hold quantized weights, without changing its graph."""
    program = Program(exported)
    if any(looks_quantized(program, call) for call in layer_calls(program)):
        return True
    # Codes that are written into a tensor are no ancestors of it until the graph is functional.
    constant = constant_nodes(program)
    writes = (node for node in program.nodes() if node in constant and writes_in_place(node) and not is_no_op(node))
    sources = {source for node in writes for source in ancestry(node)}
    return any(_is_narrow(program.value(source)) or rounds(program, source) for source in sources)


def _is_narrow(tensor: torch.Tensor | None) -> bool:
    return tensor is not None and holds_codes(tensor) and tensor.dtype not in (torch.bool, torch.int64)


def recognise(
    exported: torch.export.ExportedProgram, has_read_modules: bool
) -> tuple[torch.export.ExportedProgram, int]:
    """Return the program in primitives and with labels, and the number of layers whose weight the rule has found."""
    is_wanted = has_read_modules or may_hold_quantized_weights(exported)
    program, found = Program(exported), 0
    if is_wanted or _rounds_before_a_quantized_layer(program):
        program = made_functional(program)
        program.drop_unused()
        with logged_pass("recognise_weights", program.operators):
            found = recognise_weights(program)
        is_wanted = has_read_modules or found > 0 or _rounds_before_a_quantized_layer(program)
    for step in _ON_ACTIVATIONS if is_wanted else ():
        with logged_pass(step.__name__, program.operators):
            step(program)
    _labels.label_layers(program, after_static_inputs=is_wanted)
    _labels.forget_noted_calls(program)
    return program.finish(), found


def _rounds_before_a_quantized_layer(program: Program) -> bool:
    """Tell whether a model rounds activations by hand before a layer whose weight a source has read."""
    layers = (layer for layer in program.views(WeightedLayer) if calls(behind_casts(layer.weight), *DEQUANTIZERS))
    return any(rounding_behind(program, layer.x) for layer in layers)


_ON_ACTIVATIONS = (
    fold_rounded_biases,
    recognise_static_activations,
    recognise_dynamic_activations,
    _labels.label_roundings,
    _labels.move_labels_onto_codes,
    compute_in_float32,
    multiply_in_float32,
    move_float8_as_float32,
)
