"""Every quantization flow is reduced to these primitives, which are `torch.ops.torch_onnx_q.*`."""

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
from torch_onnx_q._ops._experts import add_expert, chosen_experts, expert_input, gated_experts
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
from torch_onnx_q._ops._linear_attention import linear_attention
from torch_onnx_q._ops._markers import branch, checkpoint, loop_enter, loop_exit, opaque, stop_if, stored
from torch_onnx_q._ops._native import dequantize_native
from torch_onnx_q._ops._recurrent import fused_recurrence, recurrence, step
from torch_onnx_q._ops._transformer import (
    add_and_rms_norm,
    align_mask,
    cached_attention,
    general_cached_attention,
    move_padding_last,
    rms_norm,
    rotate,
    split_columns,
)
