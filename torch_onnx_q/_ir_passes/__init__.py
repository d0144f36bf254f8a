"""These passes turn the translated graph into the one that is saved. A target's own run between them."""

import functools
from collections.abc import Callable, Iterable

import onnx_ir as ir

from torch_onnx_q._findings import Findings
from torch_onnx_q._graph._onnx_graph import all_nodes
from torch_onnx_q._ir_passes._checks import can_check_by_reshaping, checked_values, write_checks
from torch_onnx_q._ir_passes._cleanup import inline_functions, simplify
from torch_onnx_q._ir_passes._control_flow import nest_control_flow
from torch_onnx_q._ir_passes._metadata import describe_codes, keep_checkpoints, remove_source
from torch_onnx_q._ir_passes._names import declare_fixed_axes, make_names_unique, match_keys, name_axes, name_values
from torch_onnx_q._ir_passes._narrow_types import (
    spell_out_16_bit_codes,
    store_four_bit_tensors,
)
from torch_onnx_q._ir_passes._opset import check_requested, convert_opset, lower_ir_version, set_custom_opsets
from torch_onnx_q._ir_passes._pairing import pair_quantizers
from torch_onnx_q._ir_passes._pooling import pad_instead_of_ceil_mode
from torch_onnx_q._ir_passes._precision import widen_bfloat16
from torch_onnx_q._ir_passes._state import describe_state
from torch_onnx_q._ir_passes._validity import check
from torch_onnx_q._text._log import logged_pass, name_of_pass

IrPass = Callable[[ir.Model], object]  # It works in place. A pass of `onnx_ir.passes` is one.

# Only the clean-up, for a graph that PyTorch's exporter made.
TIDYING: tuple[IrPass, ...] = (
    make_names_unique,
    inline_functions,
    functools.partial(simplify, thorough=True),
    make_names_unique,
)


def before_target(findings: Findings, optimize: bool) -> list[IrPass]:
    """Return the passes that replace PyTorch's optimizer, which is slow and folds small integer weights into float."""
    return [
        keep_checkpoints,  # First, while each node still knows its FX node.
        store_four_bit_tensors,
        make_names_unique,
        functools.partial(nest_control_flow, findings=findings),  # Before the sides of a branch share anything.
        inline_functions,
        functools.partial(widen_bfloat16, findings=findings),
        functools.partial(simplify, thorough=optimize),
        pad_instead_of_ceil_mode,
    ]


def after_target(opset: int | None) -> list[IrPass]:
    return [
        functools.partial(convert_opset, requested=opset),  # After every pass that adds nodes, which are opset 18's.
        functools.partial(simplify, thorough=False),
        lower_ir_version,
        make_names_unique,
    ]


def run(model: ir.Model, passes: Iterable[IrPass]) -> None:
    for step in passes:
        with logged_pass(name_of_pass(step), lambda: (node.op_type for node in all_nodes(model))):
            step(model)
