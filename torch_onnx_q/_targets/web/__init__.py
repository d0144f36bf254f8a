"""This target writes forms that ONNX Runtime's web build keeps on WebGPU. They run on WebAssembly too."""

import dataclasses
import functools

import onnx_ir as ir
import torch

from torch_onnx_q import _fx_passes
from torch_onnx_q._fx_passes import Context
from torch_onnx_q._fx_passes._recurrent import dequantized_at_load
from torch_onnx_q._graph._fx_nodes import module_path
from torch_onnx_q._graph._onnx_graph import operands
from torch_onnx_q._ir_passes import pair_quantizers
from torch_onnx_q._ops._views import DynamicLinear, Quantize, Recurrence
from torch_onnx_q._targets._target import Capabilities, Rules, Target, violations_of
from torch_onnx_q._targets.onnxruntime._blocks import use_block_kernels
from torch_onnx_q._targets.onnxruntime._cache import fuse_cached_attention
from torch_onnx_q._targets.onnxruntime._host import OnnxRuntimeHost
from torch_onnx_q._targets.onnxruntime._joining import join_layers
from torch_onnx_q._targets.onnxruntime._norms import fuse_rms_norms
from torch_onnx_q._targets.onnxruntime._planes import use_four_bit_planes
from torch_onnx_q._targets.onnxruntime._providers import driver_for
from torch_onnx_q._targets.onnxruntime._rewrites import prevent_unfaithful_rewrites
from torch_onnx_q._targets.onnxruntime._rotary import fuse_rotations
from torch_onnx_q._targets.onnxruntime._saturation import choose_weights_at_load
from torch_onnx_q._targets.web._indices import compute_indices_in_floats
from torch_onnx_q._targets.web._rounding import quantize_in_floats
from torch_onnx_q._targets.web._translations import TRANSLATIONS

_DYNAMIC = "WebGPU has no kernel for dynamic quantization, so {} on the CPU. With exact=False they run on the GPU."
_WIDE = "WebGPU has no kernel for 16-bit codes, so {} on the CPU. With 8-bit activations they run on the GPU."
_MOST_NAMES = 3


def drop_dynamic_quantizers_if_inexact(context: Context) -> None:
    """Make a dynamic layer weight-only, which has a kernel: dynamic_linear(x, w)  ->  linear(x, dequantize(w))"""
    if not context.options.exact:
        _fx_passes.dynamic_linear_on_floats(context)


def note_layers_on_the_cpu(context: Context) -> None:
    """Name the layers whose exact form has no kernel."""
    dynamic = [*context.views(DynamicLinear), *context.views(Recurrence)] if context.options.exact else []
    wide = [each for each in context.views(Quantize) if each.dtype in (torch.int16, torch.uint16)]
    for message, layers in ((_DYNAMIC, dynamic), (_WIDE, wide)):
        modules = list(dict.fromkeys(module_path(layer.node) for layer in layers))
        names = ", ".join(f"'{name}'" for name in modules[:_MOST_NAMES]) + " and others" * (len(modules) > _MOST_NAMES)
        for module in modules:
            context.findings.note(message.format(f"the layers {names} run"), module)


def _missing_type(node: ir.Node) -> tuple[str, str] | None:
    types = [value.dtype for value in (*operands(node), *node.outputs) if value.dtype is not None]
    types += [ir.DataType(node.attributes["to"].as_int())] if node.op_type == "Cast" else []
    if ir.DataType.DOUBLE in types:
        return "float64", ""
    return ("float8", "") if any(dtype.name.startswith("FLOAT8") for dtype in types) else None


TARGET = Target(
    fx_passes=(
        *_fx_passes.TIDYING,
        _fx_passes.use_unsigned_activations,
        *_fx_passes.FINDING_LAYERS,
        note_layers_on_the_cpu,
        functools.partial(_fx_passes.use_native_recurrences, inexact_forms=(dequantized_at_load,)),
        drop_dynamic_quantizers_if_inexact,
        _fx_passes.lower_dynamic_linear,
        _fx_passes.lower_dynamic_recurrence,
        _fx_passes.split_off_offsets,
        _fx_passes.keep_float16,
        use_four_bit_planes,
        functools.partial(use_block_kernels, expands_8_bits=False),  # A browser has little memory.
        fuse_rms_norms,
        fuse_rotations,
        _fx_passes.merge_repeated_calls,
        join_layers,
        # Evicting takes a later release of ONNX Runtime than transformers.js has.
        functools.partial(fuse_cached_attention, may_evict=False, takes_soft_caps=False),
        _fx_passes.lower_attention,  # MultiHeadAttention has no way around the flash attention that can be wrong.
        _fx_passes.cancel_head_split,
        _fx_passes.merge_repeated_calls,
        *_fx_passes.STORING,
        _fx_passes.loop_over_experts,  # WebGPU's QMoE takes no shares from outside.
    ),
    ir_passes=(
        pair_quantizers,
        quantize_in_floats,
        compute_indices_in_floats,
        prevent_unfaithful_rewrites,
        choose_weights_at_load,
    ),
    host=OnnxRuntimeHost(is_the_target=False),
    capabilities=Capabilities(
        stops_on_checks=True,
        chooses_weights_at_load=True,
        loads_merged_graphs=True,
        gives_last_logits=True,
        runs_in_a_browser=True,
        has_float64=False,
    ),
    translations=TRANSLATIONS,
    rules=Rules(
        functools.partial(violations_of, check=_missing_type),
        "The build of ONNX Runtime that has WebGPU lacks these types.",
        "Quantize to integers and compute in float32, or use the default target with the build for WebAssembly alone.",
    ),
    driver=dataclasses.replace(driver_for("WebGpuExecutionProvider"), is_required=False),
)
