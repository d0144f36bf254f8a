"""These rows record torchao's operators, and PyTorch's weight-only kernels that it calls."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torch_onnx_q import _ops
from torch_onnx_q._errors import Unsupported
from torch_onnx_q._graph._fx_nodes import is_always_one
from torch_onnx_q._ops._elements import code_type
from torch_onnx_q._recording._ranges import dequantize_reshaped
from torch_onnx_q._recording._table import Check, Table
from torch_onnx_q._recording._trace import untraced
from torch_onnx_q._recording._values import constant_of, dequantize_weight, name_of, to_codes
from torch_onnx_q._sources._int4_kernel import unpack_int4
from torch_onnx_q._sources._subclasses import WEIGHT_ONLY
from torch_onnx_q._sources.torchao._activations import block_counts, choose, code_limits

TABLE = Table()


@TABLE.operator(
    "torchao::choose_qparams_affine", "ReduceMin, ReduceMax and arithmetic", folds=True, check=Check.NOTHING
)
def _choose(
    x: Tensor,
    mapping: str,
    block: Sequence[int],
    dtype: torch.dtype,
    low: int | None,
    high: int | None,
    eps: float | None,
    scale_type: torch.dtype | None,
    zero_point_type: torch.dtype | None,
    keepdim: bool,
) -> tuple[Tensor, Tensor]:
    scale, zero_point = choose(x, mapping, block, *code_limits(dtype, low, high), eps)
    shape = [count for count in scale.shape if keepdim or not is_always_one(count)]
    scales = scale.reshape(shape).to(scale_type or x.dtype)
    return scales, zero_point.expand_as(scale).reshape(shape).to(zero_point_type or torch.int32)


@TABLE.operator("torchao::quantize_affine", "Mul, Round, Add, Clip", folds=True)
def _quantize(
    x: Tensor,
    block: Sequence[int],
    scale: Tensor,
    zero_point: Tensor | None,
    dtype: torch.dtype,
    low: int | None,
    high: int | None,
) -> Tensor:
    shape, (low, high) = block_counts(x, block), code_limits(dtype, low, high)
    stored_type = dtype if dtype in (torch.int8, torch.uint8, torch.int16, torch.int32) else code_type(low, high)
    return to_codes(
        x, scale.reshape(shape), 0 if zero_point is None else zero_point.reshape(shape), low, high, stored_type
    )


@TABLE.operator("torchao::dequantize_affine", "Cast, Sub, Mul, or an integer kernel", check=Check.NOTHING)
def _dequantize(
    codes: Tensor,
    block: Sequence[int],
    scale: Tensor,
    zero_point: Tensor | None,
    dtype: torch.dtype,
    low: int | None,
    high: int | None,
    result_type: torch.dtype,
) -> Tensor:
    return dequantize_reshaped(codes, scale, zero_point, block_counts(codes, block), result_type)


@TABLE.operator(
    "_weight_int4pack_mm_for_cpu quantized::int4mm_packed_weight_cpu", WEIGHT_ONLY, check=Check.INPUTS_AND_OUTPUTS
)
def _int4_matmul(x: Tensor, packed: Tensor, group: int | Tensor, scales_and_offsets: Tensor) -> Tensor:
    name = name_of(packed)
    codes, group_size, parameters = map(constant_of, (packed, group, scales_and_offsets))
    if codes is None or group_size is None or parameters is None:
        raise Unsupported("Its weight depends on the model's inputs.")
    with untraced():
        weight = unpack_int4(name, codes, int(group_size), parameters)
    return torch.nn.functional.linear(x.float(), dequantize_weight(weight)).to(x.dtype)


@TABLE.operator("_weight_int8pack_mm", WEIGHT_ONLY, check=Check.INPUTS_AND_OUTPUTS)
def _int8_matmul(x: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
    return torch.nn.functional.linear(x.float(), _ops.dequantize_blocks(codes, scales[:, None], None, None)).to(x.dtype)
