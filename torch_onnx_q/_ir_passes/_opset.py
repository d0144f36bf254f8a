"""These passes give the file the opset that was asked for, or say which operator stands in the way."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, cast

import onnx
import onnx_ir as ir
from onnx_ir.passes import common
from onnxscript import version_converter

from torch_onnx_q import _upstream
from torch_onnx_q._errors import ExportError
from torch_onnx_q._graph._onnx_graph import MODULE, all_nodes, constant_array, rewrite, settings_of
from torch_onnx_q._ir_passes._narrow_types import spell_out_16_bit_codes
from torch_onnx_q._ir_passes._older_forms import OLDER_FORMS

OLDEST = 13
_CHANGED_AFTER_18 = ("DFT", "GridSample", "GroupNormalization")
# By operator and attribute value: the opset that brought the value. Schemas say so in prose only.
_NEWER_SETTINGS = {
    ("RoiAlign", "half_pixel"): 16,
    **{(scatter, reduction): 18 for scatter in ("ScatterElements", "ScatterND") for reduction in ("max", "min")},
    ("Pad", "wrap"): 19,
}
_NEWER_ATTRIBUTES = {("DequantizeLinear", "block_size"): 21}
# The IR version that brought each type.
_NEWER_TYPES = {
    **{dtype: 9 for dtype in ir.DataType if dtype.name.startswith(("FLOAT8E4", "FLOAT8E5"))},
    **dict.fromkeys((ir.DataType.INT4, ir.DataType.UINT4), 10),
    ir.DataType.FLOAT4E2M1: 11,
    ir.DataType.FLOAT8E8M0: 12,
}
_16_BIT_CODES = 21  # The opset that brought them.


def newest() -> int:
    return int(_upstream.newest_opset)


def check_requested(opset: int | None) -> None:
    if opset is not None and not (isinstance(opset, int) and OLDEST <= opset <= newest()):
        raise ExportError(f"opset_version must be from {OLDEST} to {newest()} for this model, not {opset!r}.")


def convert_opset(model: ir.Model, requested: int | None) -> None:
    """Convert to the requested opset. Without a request, use PyTorch's default, or more if the model needs it."""
    target, written = requested or _upstream.DEFAULT_OPSET, model.opset_imports[""]
    if requested is not None and requested < _16_BIT_CODES:
        spell_out_16_bit_codes(model)
    if target < OLDER_FORMS["CastLike"][0] and any(node.op_type == "CastLike" for node in all_nodes(model)):
        common.ShapeInferencePass()(model)
    for node in list(all_nodes(model)):
        if not node.domain and node.op_type in OLDER_FORMS and target < OLDER_FORMS[node.op_type][0]:
            rewrite(node, functools.partial(OLDER_FORMS[node.op_type][1], node=node))
    needs = {node: _lowest_opset(node, target) for node in all_nodes(model) if not node.domain}
    worst = max(needs, key=needs.__getitem__, default=None)
    if worst is not None and needs[worst] > target:
        if requested is not None:
            raise ExportError(
                f"It does not exist in this form at opset {target}. The lowest that works is {needs[worst]}.",
                operator=worst.op_type,
                module=worst.metadata_props.get(MODULE),
            )
        target = needs[worst]
    for node in needs:
        if target < written:
            in_schema = onnx.defs.get_schema(node.op_type, target).attributes
            for name in [name for name in node.attributes if name not in in_schema]:
                del node.attributes[name]
        if node.op_type not in _CHANGED_AFTER_18:
            node.version = target
    if target > written and any(node.op_type in _CHANGED_AFTER_18 for node in needs):
        version_converter.convert_version(model, target)
    model.opset_imports[""] = target


def lower_ir_version(model: ir.Model) -> None:
    """Set the lowest IR version that the opset and the types allow. A runtime rejects any newer than itself."""
    stored = (value for graph in model.graphs() for value in (*graph.inputs, *graph.initializers.values()))
    types = {value.dtype for value in (*stored, *(value for node in all_nodes(model) for value in node.outputs))}
    for_opset = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", model.opset_imports[""])])
    model.ir_version = max([for_opset, *(version for dtype, version in _NEWER_TYPES.items() if dtype in types)])


def set_custom_opsets(model: ir.Model, versions: Mapping[str, int]) -> None:
    model.opset_imports.update(
        {domain: n for domain, n in versions.items() if domain and domain in model.opset_imports}
    )


def _lowest_opset(node: ir.Node, start: int) -> int:
    lowest = next((opset for opset in range(start, newest() + 1) if _fits(node, opset)), None)
    if lowest is None:
        types = ", ".join(value.dtype.name.lower() for value in node.inputs if value is not None and value.dtype)
        raise ExportError(
            f"No opset has it for the types {types}. Cast its input, or quantize this layer another way.",
            operator=node.op_type,
            module=node.metadata_props.get(MODULE),
        )
    return lowest


def _fits(node: ir.Node, opset: int) -> bool:
    if not onnx.defs.has(node.op_type, opset):
        return False
    schema = onnx.defs.get_schema(node.op_type, opset)
    if len(node.inputs) > schema.max_input:
        return False
    latest = onnx.defs.get_schema(node.op_type, max(node.version or 18, 18, opset)).attributes
    defaults = {name: _default(attribute) for name, attribute in latest.items()}
    for name, value in (defaults | settings_of(node)).items():
        if isinstance(value, str) and opset < _NEWER_SETTINGS.get((node.op_type, value), 0):
            return False
        if name in node.attributes and opset < _NEWER_ATTRIBUTES.get((node.op_type, name), 0):
            return False
        is_lost = opset < 18 and name not in schema.attributes and value != defaults.get(name)
        if is_lost and not _is_harmless(node, name, value):
            return False
    allowed = {constraint.type_param_str: constraint.allowed_type_strs for constraint in schema.type_constraints}
    for value, formal in zip(node.inputs, schema.inputs):
        is_typed = value is not None and isinstance(value.type, ir.TensorType) and formal.type_str in allowed
        if is_typed and f"tensor({value.dtype.name.lower()})" not in allowed[formal.type_str]:  # type: ignore[union-attr]
            return False
    return True


def _default(attribute: onnx.defs.OpSchema.Attribute) -> Any:
    value = onnx.helper.get_attribute_value(attribute.default_value) if attribute.default_value.name else None
    return value.decode() if isinstance(value, bytes) else value


def _is_harmless(node: ir.Node, name: str, value: object) -> bool:
    """Tell whether a setting can be dropped. torchlib always sets `allowzero`, which matters only to a size of 0."""
    if name == "allowzero":
        shape = constant_array(node.inputs[1])
        return shape is None or bool(shape.all())
    if name == "dilations":
        return set(cast(Sequence[int], value)) == {1}
    return value == "output_half_pixel"  # What RoiAlign did before.
