"""A float model takes PyTorch's own decomposition, with repairs only where its file would be wrong."""

from __future__ import annotations

import torch

from torch_onnx_q import _upstream
from torch_onnx_q._errors import ExportError
from torch_onnx_q._fx_passes._decomposition import promote_types
from torch_onnx_q._fx_passes._expansion import Expander
from torch_onnx_q._graph._program import Program
from torch_onnx_q._text._log import log_fallback


def decompose_as_stock(exported: torch.export.ExportedProgram, expander: Expander) -> Program:
    if any(map(expander.repair_for, exported.graph.nodes)):
        program = Program(exported.run_decompositions({}))  # A copy, since it may be the user's.
        _repair(program, expander)
        exported = program.finish()
    program = Program(_upstream.prepare_program(exported, registry=expander.registry))
    if _repair(program, expander):
        promote_types(program)
        program.finish()
    return program


def _repair(program: Program, expander: Expander) -> bool:
    """PyTorch's exporter would write this file, so where no repair works it is written with a warning."""
    try:
        return expander.repair_all(program)
    except ExportError as error:
        log_fallback("a float model's call has no repair")
        expander.findings.warn(f"The file is wrong in {error.operator}. {error.reason}", error.module or "")
        return True
