"""The default: standard operators only, in forms that ONNX Runtime runs faithfully and on integer kernels."""

from __future__ import annotations

from torch_onnx_q import _fx_passes
from torch_onnx_q._targets._onnxruntime_host import OnnxRuntimeHost
from torch_onnx_q._targets._onnxruntime_rewrites import avoid_slow_fusions, prevent_unfaithful_rewrites
from torch_onnx_q._targets._target import Target

TARGET = Target(
    fx_passes=(
        *_fx_passes.TIDYING,
        _fx_passes.use_unsigned_activations,
        *_fx_passes.FINDING_LAYERS,
        _fx_passes.use_native_recurrences,
        _fx_passes.lower_dynamic_linear,
        _fx_passes.lower_dynamic_recurrence,
        _fx_passes.split_off_offsets,
        _fx_passes.use_integer_kernels,
        _fx_passes.lower_attention,
        _fx_passes.cancel_head_split,
        _fx_passes.merge_repeated_calls,
        *_fx_passes.STORING,
    ),
    ir_passes=(prevent_unfaithful_rewrites, avoid_slow_fusions),
    host=OnnxRuntimeHost(),
)
