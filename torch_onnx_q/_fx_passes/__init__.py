"""These FX passes turn what the model did into the arithmetic of the file. Each target lists those it needs."""

from collections.abc import Sequence

from torch_onnx_q._fx_passes._attention import cancel_head_split, lower_attention
from torch_onnx_q._fx_passes._batch_norms import convolve_batch_norms, drop_roundings_before_batch_norms
from torch_onnx_q._fx_passes._codes import (
    keep_codes,
    quantize_before_joining,
    use_16_bit_codes,
    use_unsigned_activations,
)
from torch_onnx_q._fx_passes._context import Context, FxPass, Lowered
from torch_onnx_q._fx_passes._decomposition import decompose, promote_types
from torch_onnx_q._fx_passes._dynamic import dynamic_linear_on_floats, lower_dynamic_linear, lower_dynamic_recurrence
from torch_onnx_q._fx_passes._expansion import Expander
from torch_onnx_q._fx_passes._experts import loop_over_experts
from torch_onnx_q._fx_passes._float16 import keep_float16
from torch_onnx_q._fx_passes._folding import fold_channel_arithmetic
from torch_onnx_q._fx_passes._gates import average_codes, gate_on_codes
from torch_onnx_q._fx_passes._layers import share_sparse_weights, use_integer_kernels
from torch_onnx_q._fx_passes._matmuls import rewrite_matmuls_as_linear
from torch_onnx_q._fx_passes._offsets import split_off_offsets
from torch_onnx_q._fx_passes._recurrent import use_native_recurrences
from torch_onnx_q._fx_passes._size_arithmetic import count_by_sizes, floor_negative_quotients, split_by_slicing
from torch_onnx_q._fx_passes._standard_form import Kernels, use_standard_form
from torch_onnx_q._fx_passes._stock import decompose_as_stock
from torch_onnx_q._fx_passes._storage import gather_before_dequantizing, pack_narrow_codes, split_into_bit_planes
from torch_onnx_q._fx_passes._tidying import (
    absorb_checkpoints,
    fold_weight_arithmetic,
    merge_repeated_calls,
    remove_no_ops,
)
from torch_onnx_q._fx_passes._upsampling import upsample_by_pointwise_convolution
from torch_onnx_q._text._log import function_of, logged_pass, name_of_pass

TIDYING: tuple[FxPass, ...] = (
    absorb_checkpoints,
    remove_no_ops,
    split_by_slicing,
    count_by_sizes,
    floor_negative_quotients,
    fold_weight_arithmetic,
    merge_repeated_calls,
)
FINDING_LAYERS: tuple[FxPass, ...] = (rewrite_matmuls_as_linear, fold_channel_arithmetic, keep_codes, use_16_bit_codes)
# In the place of FINDING_LAYERS, for a runtime that leaves in float what lies between its integer kernels.
STAYING_ON_CODES: tuple[FxPass, ...] = (
    drop_roundings_before_batch_norms,
    quantize_before_joining,
    average_codes,
    *FINDING_LAYERS,
    gate_on_codes,
    convolve_batch_norms,
    upsample_by_pointwise_convolution,
)
STORING: tuple[FxPass, ...] = (
    share_sparse_weights,
    gather_before_dequantizing,
    split_into_bit_planes,
    pack_narrow_codes,
)

# A target that has both passes must first run the first, for this reason.
ORDER: tuple[tuple[FxPass, FxPass, str], ...] = (
    (absorb_checkpoints, fold_weight_arithmetic, "markers would hide every pattern"),
    (merge_repeated_calls, lower_dynamic_linear, "Q, K and V should share one quantized input"),
    (use_unsigned_activations, keep_codes, "codes must have no other readers than their dequantizers"),
    (fold_channel_arithmetic, keep_codes, "QAT's convolution meets its quantizer only once its batch norm is folded"),
    (drop_roundings_before_batch_norms, fold_channel_arithmetic, "that folds the batch norm"),
    (quantize_before_joining, keep_codes, "that moves each new quantizer up to its layer"),
    (average_codes, keep_codes, "a quantizer that has taken in a ReLU is no copy of its input"),
    (average_codes, gate_on_codes, "a gate's result must have no other reader than its quantizer"),
    (convolve_batch_norms, use_integer_kernels, "the new convolution needs its integer bias"),
    (upsample_by_pointwise_convolution, use_integer_kernels, "the new convolution needs its integer bias"),
    (split_off_offsets, use_integer_kernels, "they take no offsets"),
    (keep_codes, use_integer_kernels, "a layer must stand next to its quantizers"),
    (use_native_recurrences, lower_dynamic_linear, "the input projection must still be one node"),
    (use_integer_kernels, pack_narrow_codes, "weights must still be plain constants"),
    (use_integer_kernels, share_sparse_weights, "the integer matmul decides how the weight is stored"),
    (split_into_bit_planes, pack_narrow_codes, "3-bit codes would be packed as 4-bit ones"),
    (gather_before_dequantizing, pack_narrow_codes, "a table's rows are unpacked after the gather"),
    (pack_narrow_codes, loop_over_experts, "a gathered weight is no constant, so no later pass would know it"),
)


def lower(context: Context, passes: Sequence[FxPass]) -> Lowered:
    _check_order([function_of(step) for step in passes])
    for step in passes:
        with logged_pass(name_of_pass(step), context.program.operators):
            step(context)
    context.program.drop_unused()
    return context.result


def _check_order(passes: Sequence[object]) -> None:
    for first, second, reason in ORDER:
        if first in passes and second in passes and passes.index(first) > passes.index(second):
            raise ValueError(f"{name_of_pass(first)} must run before {name_of_pass(second)}: {reason}.")
