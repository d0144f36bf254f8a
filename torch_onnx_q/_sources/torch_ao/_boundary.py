"""These rows record conversions into and out of quantized tensors and packed weights, and questions about them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_onnx_q import _ops
from torch_onnx_q._calls._operators import Function, operator_name
from torch_onnx_q._errors import Unsupported
from torch_onnx_q._recording._table import Check, Trait
from torch_onnx_q._recording._trace import untraced
from torch_onnx_q._recording._values import (
    Params,
    Scalar,
    dequantize,
    number,
    params,
    per_channel,
    quantize,
    real_value,
    tag,
)
from torch_onnx_q._sources.torch_ao._table import operator, refuse, unchecked
from torch_onnx_q._sources.torch_ao._table import unchecked_on_quantized as question
from torch_onnx_q._tensor_tools._nesting import map_leaves

_TYPES_OF_CODES = {torch.uint8: torch.quint8, torch.int8: torch.qint8, torch.int32: torch.qint32}
_AT_EXPORT = "Answered at export"


def _activation_type(dtype: torch.dtype) -> torch.dtype:
    if dtype not in _TYPES_OF_CODES.values():
        raise Unsupported(f"{dtype} is supported for weights only.")
    return dtype


@operator("quantize_per_tensor", "QuantizeLinear", folds=True, traits=Trait.QUANTIZES)
def _quantize_per_tensor(x: Tensor | Sequence[Tensor], scale: Scalar, zero_point: Scalar, dtype: torch.dtype) -> object:
    if not isinstance(x, Tensor):
        assert isinstance(scale, Tensor) and isinstance(zero_point, Tensor)
        return [_quantize_per_tensor(item, scale[n], zero_point[n], dtype) for n, item in enumerate(x)]
    return quantize(x, Params(number(scale), number(zero_point), _activation_type(dtype)))


@operator("quantize_per_channel", "Mul, Round, Add, Clip", folds=True)
def _quantize_per_channel(x: Tensor, scales: Tensor, zero_points: Tensor, axis: int, dtype: torch.dtype) -> Tensor:
    parameters = per_channel(scales, zero_points, axis, x.dim(), _activation_type(dtype))
    if not zero_points.is_floating_point():
        return quantize(x, parameters)
    codes = (x * (1 / parameters.scale) + parameters.zero_point).round().clamp(*parameters.limits)
    return tag(codes.to(parameters.code_type), parameters)


def _levels(reduce_range: bool) -> int:
    return 127 if reduce_range and torch.backends.quantized.engine != "qnnpack" else 255


@operator("quantize_per_tensor_dynamic", "Range of the input, QuantizeLinear", check=Check.INPUTS_AND_OUTPUTS)
def _quantize_dynamic(x: Tensor, dtype: torch.dtype, reduce_range: bool) -> Tensor:
    if dtype == torch.float16:
        return x.half()
    levels = _levels(reduce_range)
    codes, scale, zero_point = _ops.quantize_dynamic(x, levels, True)
    if dtype == torch.qint8:
        codes, zero_point = (
            (part.int() - (levels + 1) // 2).clamp(max=127).to(torch.int8) for part in (codes, zero_point)
        )
    return tag(codes, Params(scale, zero_point, dtype))


@unchecked("_choose_qparams_per_tensor", "Range of the input")
def _choose_qparams(x: Tensor, reduce_range: bool) -> tuple[Tensor, Tensor]:
    _, scale, zero_point = _ops.quantize_dynamic(x, _levels(reduce_range), True)
    return scale, zero_point.long()


@unchecked("dequantize", "DequantizeLinear")
def _dequantize(x: Tensor | Sequence[Tensor]) -> Any:
    """Dequantize each tensor. A float one is cast to float32, which float16 reference models rely on."""
    return map_leaves(lambda leaf: dequantize(leaf).float() if isinstance(leaf, Tensor) else leaf, x)


@unchecked("_make_per_tensor_quantized_tensor", "Nothing: the codes get parameters")
def _from_codes(codes: Tensor, scale: Scalar, zero_point: Scalar) -> Tensor:
    return tag(codes.clone(), Params(number(scale), number(zero_point), _TYPES_OF_CODES[codes.dtype]))


@unchecked("_make_per_channel_quantized_tensor", "Nothing: the codes get parameters")
def _from_channel_codes(codes: Tensor, scales: Tensor, zero_points: Tensor, axis: int) -> Tensor:
    return tag(codes.clone(), per_channel(scales, zero_points, axis, codes.dim(), _TYPES_OF_CODES[codes.dtype]))


@unchecked("_empty_affine_quantized", "Zeros")
def _empty(
    size: Sequence[int],
    dtype: torch.dtype,
    layout: object,
    device: object,
    pinned: object,
    scale: Scalar,
    zero_point: Scalar,
    order: object,
) -> Tensor:
    parameters = Params(number(scale), number(zero_point), dtype)
    return tag(torch.zeros(size, dtype=parameters.code_type), parameters)


@question("empty_quantized", "Zeros")
def _empty_like(func: Function, size: Sequence[int], like: Tensor, **options: object) -> Tensor:
    return tag(like.new_zeros(size), params(like).derived())


@question("int_repr", "The codes")
def _codes(func: Function, x: Tensor) -> Tensor:
    return x.clone()


@question("item __float__ __bool__ tolist", "The dequantized number")
def _number(func: Function, x: Tensor) -> Any:
    real = real_value(x)
    if real is None:
        return func(dequantize(x))
    with untraced():
        return func(real)


@question("size dim ndimension numel nelement stride is_contiguous storage_offset element_size __len__", _AT_EXPORT)
@question("shape ndim device layout requires_grad grad_fn is_leaf itemsize is_floating_point is_complex", _AT_EXPORT)
@question("is_cpu is_cuda is_meta is_sparse is_nested is_mkldnn sym_size sym_numel __hash__", _AT_EXPORT)
def _same_as_codes(func: Function, *args: object, **kwargs: object) -> Any:
    return func(*args, **kwargs)


def _channel_vector(x: Tensor, parameter: Scalar, dtype: torch.dtype) -> Tensor:
    if not isinstance(parameter, Tensor):
        return torch.full((x.shape[params(x).axis or 0],), parameter, dtype=dtype)
    return parameter.flatten().expand(x.shape[params(x).axis or 0]).to(dtype)


_ANSWERS = {
    "is_quantized": lambda x, p: True,
    "dtype": lambda x, p: p.dtype,
    "q_scale": lambda x, p: p.scale,
    "q_zero_point": lambda x, p: p.zero_point,
    "qscheme": lambda x, p: torch.per_tensor_affine if p.axis is None else torch.per_channel_affine,
    "q_per_channel_axis": lambda x, p: p.axis,
    "q_per_channel_scales": lambda x, p: _channel_vector(x, p.scale, torch.float64),
    "q_per_channel_zero_points": lambda x, p: _channel_vector(x, p.zero_point, torch.int64),
}


@question(" ".join(_ANSWERS), f"{_AT_EXPORT}. Parameters computed at run time are tensors", folds=True)
def _parameter(func: Function, x: Tensor) -> Any:
    answer = _ANSWERS[operator_name(func).removeprefix("aten::")](x, params(x))
    return answer.long() if isinstance(answer, Tensor) and answer.dtype in (torch.uint8, torch.int8) else answer


def _packing_operators() -> str:
    convolutions = ("conv2d", "conv3d", "conv_transpose2d", "conv_transpose3d")
    settings = ("dilation", "groups", "output_padding", "padding", "stride", "transpose")
    layers = (*convolutions, "conv", "conv1d", "conv_transpose1d", "linear", "embedding_bag")
    tables = [f"embedding_bag_{width}" for width in ("byte", "4bit", "2bit")]
    names = [f"{layer}_{setting}" for layer in convolutions for setting in settings]
    names += [f"{layer}_{action}" for layer in (*layers, *tables) for action in ("prepack", "unpack")]
    names += [f"{table}_prepack_with_rowwise_min_max" for table in tables]
    names += ["linear_prepack_fp16", "linear_unpack_fp16", "conv2d_unpack_sizes"]
    names += [f"make_quantized_cell_params{kind}" for kind in ("", "_dynamic", "_fp16")]
    private = [f"{layer}_prepack" for layer in (*convolutions, "conv_transpose1d", "linear")]
    return f"quantized::{' '.join(names)} _quantized::linear_prepack_fp16 {' '.join(private)}"


@unchecked(_packing_operators(), "Run at export, on constants", folds=True)
def pack_at_run_time(*arguments: object) -> None:
    raise Unsupported("It packs a weight that depends on the model's inputs. Use quantized::matmul instead.")


refuse(
    "as_strided _reshape_alias set_ resize_ empty_strided",
    "It depends on the memory layout that PyTorch's kernels choose. Use reshape, permute or slicing.",
)
refuse(
    "empty _empty_per_channel_affine_quantized",
    "It makes a quantized tensor without values. Use quantize_per_tensor or quantize_per_channel on zeros.",
)
