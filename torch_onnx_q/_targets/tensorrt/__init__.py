"""This target writes TensorRT's explicit quantization: symmetric int8 and float8 activations, and native weights."""

import pathlib

from torch_onnx_q import _fx_passes
from torch_onnx_q._ir_passes import pair_quantizers, spell_out_16_bit_codes
from torch_onnx_q._targets._target import Driver, Target
from torch_onnx_q._targets.onnxruntime._host import ReferenceHost
from torch_onnx_q._targets.tensorrt._activations import (
    centre_narrow_ranges,
    keep_kinds_apart,
    make_symmetric,
    quantize_in_place_of_casts,
    use_float8_quantizers,
    use_signed_codes,
)
from torch_onnx_q._targets.tensorrt._rules import RULES
from torch_onnx_q._targets.tensorrt._weights import (
    dequantize_other_codes,
    dequantize_shared_weights_outside_branches,
    dequantize_weights_by_channel,
    use_native_weights,
)

TARGET = Target(
    fx_passes=(
        *_fx_passes.TIDYING,
        centre_narrow_ranges,
        *_fx_passes.FINDING_LAYERS,
        _fx_passes.use_native_recurrences,
        _fx_passes.lower_dynamic_linear,
        _fx_passes.lower_dynamic_recurrence,
        use_float8_quantizers,
        dequantize_weights_by_channel,
        _fx_passes.keep_float16,
        use_native_weights,
        _fx_passes.lower_attention,
        _fx_passes.cancel_head_split,
        _fx_passes.merge_repeated_calls,
        _fx_passes.gather_before_dequantizing,
        dequantize_other_codes,
    ),
    ir_passes=(
        pair_quantizers,
        spell_out_16_bit_codes,
        make_symmetric,
        use_signed_codes,
        quantize_in_place_of_casts,
        keep_kinds_apart,
        dequantize_shared_weights_outside_branches,
    ),
    host=ReferenceHost(),
    rules=RULES,
    driver=Driver("TensorRT {}", pathlib.Path(__file__).with_name("_driver.py"), "tensorrt-rtx"),
)
