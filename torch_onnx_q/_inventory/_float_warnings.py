"""This module warns where a model looks quantized and its file is not."""

from collections.abc import Sequence

import onnx_ir as ir
from torch import Tensor, nn

from torch_onnx_q._arguments._request import Request
from torch_onnx_q._detection import detect, own_tensors
from torch_onnx_q._findings import Findings
from torch_onnx_q._graph._fx_nodes import holds_codes, module_path
from torch_onnx_q._inventory._layers import ADVICE
from torch_onnx_q._text import _markdown

_LARGER, _SMALL_CONSTANTS = 1.25, 4096  # A file may repeat scales, and adds shapes and numbers.


def warn_of_configuration(model: object, float_layers: Sequence[str], findings: Findings) -> None:
    """Warn if a model in which no layer was found to be quantized has a quantization_config."""
    for layer in float_layers if detect(Request(model)).has_configuration else ():
        findings.warn(
            "The model has a quantization_config, but its layers compute with float weights, and so does the file. "
            f"Its library may have dequantized them as it loaded or ran. {ADVICE}",
            layer,
        )


def warn_if_larger(model: object, captured_bytes: int, file: ir.Model, findings: Findings) -> None:
    """Warn if the file holds far more bytes of floats than the model has tensors.

    `captured_bytes` stands in for what cannot be weighed from outside: packed weights, archives and programs.
    """
    modules = model.modules() if isinstance(model, nn.Module) else ()
    own = {id(value): value for module in modules for value in own_tensors(module)}.values()
    tensors = [value for value in own if isinstance(value, Tensor)]
    size = sum(tensor.numel() * tensor.element_size() for tensor in tensors)
    is_opaque = len(tensors) < len(own) or not isinstance(model, nn.Module)
    size = max(size, captured_bytes) if is_opaque else size
    floats = {value: _float_bytes(value) for value in file.graph.initializers.values() if _float_bytes(value)}
    float_size = sum(floats.values())
    if float_size <= _LARGER * size + _SMALL_CONSTANTS or not any(t.dim() > 1 and holds_codes(t) for t in tensors):
        return
    message = (
        f"The file holds {_markdown.byte_size(float_size)} of floats, and the model only {_markdown.byte_size(size)} "
        f"of tensors: quantized weights were expanded. {ADVICE}"
    )
    for value in sorted(floats, key=lambda value: -floats[value]):
        sources = (node.meta.get("node") for node in value.consumers())
        if value.shape is not None and len(value.shape) > 1:
            findings.warn(message, next((module_path(source) for source in sources if source), str(value.name)))


def _float_bytes(value: ir.Value) -> int:
    tensor = value.const_value
    return tensor.nbytes if tensor is not None and tensor.dtype.is_floating_point() and tensor.dtype.bitwidth > 8 else 0
