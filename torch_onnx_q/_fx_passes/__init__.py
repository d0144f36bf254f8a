"""FX passes: from what the model did to the arithmetic that the file will hold."""

from __future__ import annotations

from torch_onnx_q._fx_passes import (
    _attention,
    _codes,
    _dynamic,
    _folding,
    _layers,
    _recurrent,
    _size_arithmetic,
    _storage,
    _tidying,
)
from torch_onnx_q._fx_passes._context import Context
from torch_onnx_q._fx_passes._decomposition import decompose, promote_types
from torch_onnx_q._fx_passes._expansion import Expander
from torch_onnx_q._fx_passes._stock import decompose_as_stock

__all__ = ["Context", "Expander", "decompose", "decompose_as_stock", "lower", "promote_types"]

PASSES = (
    _tidying.absorb_checkpoints,  # First: markers, copies and idle casts would hide every pattern below.
    _tidying.remove_idle_calls,
    _size_arithmetic.split_by_slicing,
    _size_arithmetic.count_by_sizes,
    _size_arithmetic.floor_negative_quotients,
    _tidying.fold_weight_arithmetic,
    _tidying.merge_repeated_calls,  # Q, K and V now share one quantized input.
    _codes.use_unsigned_activations,  # Before the codes get other users than dequantize.
    _folding.rewrite_matmuls_as_linear,
    _folding.fold_channel_arithmetic,  # QAT's Conv-BN, so that the convolution meets its quantizer.
    _codes.keep_codes,
    _recurrent.use_native_kernels,  # While the input projection is still one node.
    _dynamic.lower_dynamic_linear,
    _layers.use_integer_kernels,
    _attention.lower_attention,
    _tidying.merge_repeated_calls,
    _storage.use_block_kernels,  # Before gathers are split and codes are packed the portable way.
    _storage.gather_before_dequantizing,
    _storage.pack_narrow_codes,
)


def lower(context: Context) -> None:
    for rewrite in PASSES:
        rewrite(context)
    context.program.drop_unused()
