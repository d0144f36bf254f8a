"""These passes put linear layers and convolutions between quantized values on integer kernels."""

from collections.abc import Sequence

import torch

from torch_onnx_q._fx_passes._context import Context
from torch_onnx_q._fx_passes._integer_forms import as_integer_matmul, as_patch_matmul, as_requantizing_conv
from torch_onnx_q._fx_passes._layer_on_codes import LayerForm, LayerOnCodes
from torch_onnx_q._fx_passes._qdq_form import as_qdq
from torch_onnx_q._fx_passes._saturation import storable
from torch_onnx_q._graph._aten_views import WeightedLayer
from torch_onnx_q._graph._fx_nodes import dtype_of
from torch_onnx_q._graph._weights import find_weight
from torch_onnx_q._ops._views import SparseLinear, dequantizer_of
from torch_onnx_q._ops._weight import Weight

_FASTEST_EXACT_FORMS = (as_qdq, as_integer_matmul, as_requantizing_conv, as_patch_matmul)


def use_integer_kernels(
    context: Context,
    forms: Sequence[LayerForm] = _FASTEST_EXACT_FORMS,
    input_types: Sequence[torch.dtype] = (torch.uint8, torch.int8),
) -> None:
    """Rewrite layer(dequantize(q), dequantize(w), b) in the first of `forms` that takes it. By default:

    QDQ with an int32 bias     if a quantizer follows, as runtimes fuse that into one kernel
    requantizing_conv          for PyTorch's dynamic convolution
    integer_matmul             for any other linear layer or wide convolution; its bias stays float
    the layer as it is         for any other convolution: float kernels beat ConvInteger
    """
    for call in context.views(WeightedLayer):
        weight, source = find_weight(context.program, call.weight, call.node), dequantizer_of(call.x)
        if weight is None or source is None or not weight.fits_integer_kernels(call.output_axis):
            continue
        if dtype_of(source.codes) in input_types:
            layer = LayerOnCodes(call, weight, source)
            for form in forms:
                if form(context, layer):
                    break


def share_sparse_weights(context: Context) -> None:
    """Transpose the weight of a sparse_linear, where that is how the integer matmul beside it stores the weight."""
    program = context.program
    for layer in context.views(SparseLinear):
        if layer.axis == 1 and all(map(SparseLinear.match, layer.weight.users)):
            weight = Weight.of(
                program.name(layer.weight), program.tensor(layer.weight).T, program.tensor(layer.scale)[None]
            )
            codes, scale, zero_point = storable(context, weight, layer.node, 255)
            layer.update(weight=codes, scale=scale, zero_point=zero_point, axis=0)
