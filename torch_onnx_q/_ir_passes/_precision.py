"""This pass widens bfloat16, for which ONNX Runtime's CPU provider has almost no kernels."""

import onnx_ir as ir

from torch_onnx_q._findings import Findings
from torch_onnx_q._graph._onnx_graph import WIDENED, Builder, all_nodes, insert_after, insert_before

BFLOAT16, FLOAT = ir.DataType.BFLOAT16, ir.DataType.FLOAT


def widen_bfloat16(model: ir.Model, findings: Findings) -> None:
    """Widen arithmetic, inputs and outputs to float32. Stored tensors stay 16-bit, each behind a Cast."""
    graph = model.graph
    values = [
        *(value for each in model.graphs() for value in each.inputs),
        *(value for node in all_nodes(model) for value in node.outputs),
    ]
    stored = [value for value in graph.initializers.values() if value.dtype == BFLOAT16]
    narrow = [value for value in values if value.dtype == BFLOAT16]
    if not narrow and not stored:
        return
    boundary = [str(value.name) for value in (*graph.inputs, *graph.outputs) if value.dtype == BFLOAT16]
    for value in narrow:
        value.dtype = FLOAT
    for node in all_nodes(model):
        for name, attribute in list(node.attributes.items()):
            if name in ("to", "dtype") and attribute.value == BFLOAT16:
                node.attributes[name] = ir.AttrInt64(name, FLOAT)
            elif attribute.type == ir.AttributeType.TENSOR and attribute.value.dtype == BFLOAT16:
                node.attributes[name] = ir.AttrTensor(name, ir.tensor(attribute.value.numpy().astype("float32")))
                node.outputs[0].const_value = None
    for value in stored:
        for user, position in list(value.uses()):
            op = Builder()
            if user.op_type == "Gather" and position == 0:  # Only the gathered rows need widening.
                rows = user.outputs[0]
                wide = op.Cast(rows, to=int(FLOAT))
                insert_after(user, op)
                wide.dtype, wide.shape, rows.dtype = FLOAT, rows.shape, BFLOAT16
                rows.replace_all_uses_with(wide, replace_graph_outputs=True)
                op.nodes[0].replace_input_with(0, rows)
            else:
                user.replace_input_with(position, op.cast(value, FLOAT))
                insert_before(user, op)
    if narrow:
        model.metadata_props[WIDENED] = "bfloat16"
        also = f" These inputs and outputs are float32 too: {', '.join(boundary)}." if boundary else ""
        findings.note(f"bfloat16 arithmetic was widened to float32. The stored tensors stay 16-bit.{also}")
