"""This pass keeps a float16 model in float16, as a GPU needs. Sources give each layer in float32."""

import torch

from torch_onnx_q._fx_passes._context import Context
from torch_onnx_q._graph._aten_views import WeightedLayer
from torch_onnx_q._graph._fx_nodes import aten, behind_casts, dtype_of, is_float_cast
from torch_onnx_q._graph._weights import find_any_weight


def keep_float16(context: Context) -> None:
    """Run linear layers in float16. cast(linear(cast(x), dequantize(w)))  ->  linear(x, cast(dequantize(w)))"""
    program = context.program
    for layer in context.views(WeightedLayer):
        node, x, casts = layer.node, behind_casts(layer.x), list(layer.node.users)
        if not layer.is_linear or dtype_of(node) != torch.float32 or not all(map(is_float_cast, casts)):
            continue
        bias = layer.bias and behind_casts(layer.bias)
        is_narrow = {dtype_of(each) for each in (x, bias, *casts) if each is not None} == {torch.float16}
        if is_narrow and find_any_weight(program, layer.weight, node) is not None:
            narrow = program.call(node, aten.linear.default, x, program.cast(node, layer.weight, torch.float16), bias)
            program.replace(node, narrow)
            for cast in casts:
                program.replace(cast, narrow)
