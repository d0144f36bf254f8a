"""The primitives that every quantization flow is reduced to, as `torch.ops.torch_onnx_q.*`."""

from torch_onnx_q._ops._affine import (
    clip_codes,
    dequantize,
    dequantize_blocks,
    dequantize_channels,
    quantize,
    quantize_blocks,
    quantize_dynamic,
    unpack,
)
from torch_onnx_q._ops._decoding import decode_weight
from torch_onnx_q._ops._layers import (
    attention,
    block_gather,
    block_gather_half,
    block_matmul,
    dynamic_linear,
    fused_attention,
    integer_matmul,
    requantizing_conv,
    segment_sum,
    sparse_linear,
    table_matmul,
)
from torch_onnx_q._ops._markers import branch, checkpoint, loop_enter, loop_exit, opaque, stop_if, stored
from torch_onnx_q._ops._native import dequantize_native
from torch_onnx_q._ops._recurrent import fused_recurrence, recurrence, step
from torch_onnx_q._ops._transformer import (
    add_and_rms_norm,
    align_mask,
    cached_attention,
    move_padding_last,
    rms_norm,
    rotate,
    split_columns,
)

__all__ = [
    "add_and_rms_norm",
    "align_mask",
    "attention",
    "block_gather",
    "block_gather_half",
    "block_matmul",
    "branch",
    "cached_attention",
    "checkpoint",
    "clip_codes",
    "decode_weight",
    "dequantize",
    "dequantize_blocks",
    "dequantize_channels",
    "dequantize_native",
    "dynamic_linear",
    "fused_attention",
    "fused_recurrence",
    "integer_matmul",
    "loop_enter",
    "loop_exit",
    "move_padding_last",
    "opaque",
    "quantize",
    "quantize_blocks",
    "quantize_dynamic",
    "recurrence",
    "requantizing_conv",
    "rms_norm",
    "rotate",
    "segment_sum",
    "sparse_linear",
    "split_columns",
    "step",
    "stop_if",
    "stored",
    "table_matmul",
    "unpack",
]
