"""This module turns what a trace leaves into a program that stands on its own."""

import torch
from torch import nn

from torch_onnx_q import _ops
from torch_onnx_q._errors import ExportError
from torch_onnx_q._graph._inlining import inline
from torch_onnx_q._graph._program import Program
from torch_onnx_q._ops._views import Placeholder
from torch_onnx_q._recording._trace import Trace
from torch_onnx_q._stand_in._module_tree import StandIn


def finish(exported: torch.export.ExportedProgram, trace: Trace, stand_in: StandIn) -> torch.export.ExportedProgram:
    """Turn stored tensors into named constants, and give each node the origin that the trace noted."""
    program = Program(exported)
    _inline_no_op_autocasts(program)
    kinds = {path: type(stand_in.originals[module]) for module, path in stand_in.paths.items()}
    for node in program.nodes():
        origin = node.meta.get("custom", {}).pop("torch_onnx_q", None)
        if origin is None:
            continue
        parts = origin["module"].split(".") if origin["module"] else []
        paths = [".".join(parts[:depth]) for depth in range(len(parts) + 1)]
        node.meta["nn_module_stack"] = {f"L__self__{p}": (p, _class_name(kinds.get(p, nn.Module))) for p in paths}
        node.meta["stack_trace"] = origin["source"] or node.meta.get("stack_trace") or ""
    program.drop_unused()
    for placeholder in program.views(Placeholder):
        program.replace(placeholder.node, program.constant(*trace.stored[placeholder.key]))
    return program.finish()


def _inline_no_op_autocasts(program: Program) -> None:
    """Inline each block that switches autocast off. It became a subgraph, where later passes would not look."""
    root = program.exported.graph_module
    for node in program.nodes(torch.ops.higher_order.wrap_with_autocast):
        device, _, enabled, _, body, *inputs = node.args
        if not enabled or device != "cpu":
            assert isinstance(body, torch.fx.Node)
            inline(program, node, root.get_submodule(str(body.target)), inputs)  # type: ignore[arg-type]
            program.graph.erase_node(body)
            root.delete_submodule(str(body.target))
    for module in list(root.modules())[1:]:
        if isinstance(module, torch.fx.GraphModule) and module.graph.find_nodes(op="call_function", target=_ops.stored):
            raise ExportError(
                "A quantized layer is inside autocast, torch.cond or the like. Move it out, or script that part."
            )


def _class_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"
