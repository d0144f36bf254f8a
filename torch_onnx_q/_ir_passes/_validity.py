"""This check ensures that an export that succeeds is valid ONNX."""

import re

import onnx_ir as ir
from onnx_ir.passes import common

from torch_onnx_q._errors import ExportError
from torch_onnx_q._graph._onnx_graph import MODULE, all_nodes


def check(model: ir.Model) -> None:
    """Run ONNX's checker, with its type and shape inference. The weights are not handed over to it."""
    try:
        common.CheckerPass(full_check=True)(model)
    except Exception as error:
        cause = " ".join(str(error.__cause__ or error).split())
        # The checker is C++, and its text alone says where. That only goes into our message.
        named = re.search(r"(?:node name|Name): (\w+)", cause)
        node = next((node for node in all_nodes(model) if named and node.name == named[1]), None)
        reason = f"Its translation is not valid ONNX. Replace it through custom_translation_table. {cause[:500]}"
        if node is None:
            raise ExportError(reason) from error
        source = node.meta.get("node")
        operator = node.op_type if source is None else str(source.target)
        raise ExportError(reason, operator=operator, module=node.metadata_props.get(MODULE)) from error
