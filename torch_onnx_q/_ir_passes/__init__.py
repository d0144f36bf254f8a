"""IR passes: from the translated graph to the one that is saved."""

from __future__ import annotations

import onnx_ir as ir

from torch_onnx_q._findings import Findings
from torch_onnx_q._ir_passes import (
    _cleanup,
    _control_flow,
    _onnxruntime,
    _openvino,
    _opset,
    _pooling,
    _precision,
    _qdq,
    _tensorrt,
)
from torch_onnx_q._ir_passes._metadata import describe, keep_checkpoints, remove_source
from torch_onnx_q._ir_passes._names import declare_fixed_axes, make_names_unique, name_axes, name_values
from torch_onnx_q._ir_passes._onnxruntime import avoid_crashes
from torch_onnx_q._ir_passes._opset import check_requested, set_custom_opsets
from torch_onnx_q._ir_passes._validity import check
from torch_onnx_q._options import Options

__all__ = [
    "avoid_crashes",
    "check",
    "check_requested",
    "declare_fixed_axes",
    "describe",
    "name_axes",
    "name_values",
    "refine",
    "remove_source",
    "set_custom_opsets",
    "tidy",
]


def refine(model: ir.Model, options: Options, findings: Findings, opset: int | None, optimize: bool) -> None:
    """Takes the place of upstream's optimizer, which is slow and folds small integer weights into float."""
    keep_checkpoints(model)  # First, while each node still knows its FX node.
    make_names_unique(model)
    _control_flow.nest(model, findings)  # Before anything is shared between the sides of a branch.
    _cleanup.inline_functions(model)
    _precision.widen_bfloat16(model, findings)
    _cleanup.simplify(model, thorough=optimize)
    _pooling.pad_instead_of_ceil_mode(model)
    if options.target in ("openvino", "tensorrt"):
        _qdq.pair_quantizers(model)
    if options.target == "tensorrt":
        _tensorrt.make_symmetric(model)
    elif options.target == "openvino":
        _openvino.keep_padding_out_of_averages(model)
        _openvino.spell_out_tiny_scales(model)
    else:
        _onnxruntime.prevent_unfaithful_rewrites(model)
        _onnxruntime.avoid_slow_fusions(model)
    avoid_crashes(model)  # Whatever the target, verification opens the file in ONNX Runtime.
    _opset.convert_opset(model, opset)  # After every pass that adds nodes, which are written for opset 18.
    _cleanup.simplify(model, thorough=False)
    make_names_unique(model)


def tidy(model: ir.Model) -> None:
    """Only the clean-up, for a graph that PyTorch's exporter made."""
    make_names_unique(model)
    _cleanup.inline_functions(model)
    _cleanup.simplify(model, thorough=True)
    make_names_unique(model)
