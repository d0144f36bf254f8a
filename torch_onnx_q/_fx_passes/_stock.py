"""A float model takes PyTorch's own decomposition, with repairs only where its file would be wrong."""

import torch

from torch_onnx_q import _upstream
from torch_onnx_q._fx_passes._decomposition import promote_types
from torch_onnx_q._fx_passes._expansion import Expander
from torch_onnx_q._graph._program import Program


def decompose_as_stock(exported: torch.export.ExportedProgram, expander: Expander) -> Program:
    if any(map(expander.repair_for, exported.graph.nodes)):
        program = Program(exported.run_decompositions({}))  # A copy, since it may be the user's.
        expander.repair_all(program)
        exported = program.finish()
    program = Program(_upstream.prepare_program(exported, registry=expander.registry))
    if expander.repair_all(program):
        promote_types(program)
        program.finish()
    return program
