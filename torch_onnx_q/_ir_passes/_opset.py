"""Gives the file the opset that was asked for, or says which operator stands in the way."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes import common
from onnxscript import version_converter

from torch_onnx_q import _upstream
from torch_onnx_q._errors import ExportError
from torch_onnx_q._onnx_graph import MODULE, Builder, all_nodes, constant_array, rewrite

OLDEST = 13
_REDUCTIONS = ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "SumSquare")


def newest() -> int:
    return int(_upstream.newest_opset)


def check_requested(opset: int | None) -> None:
    if opset is not None and not (isinstance(opset, int) and OLDEST <= opset <= newest()):
        raise ExportError(f"opset_version must be from {OLDEST} to {newest()} for this model, not {opset!r}.")


def convert_opset(model: ir.Model, requested: int | None) -> None:
    """Without a request: PyTorch's default, or more if the model needs it."""
    target, written = requested or _upstream.DEFAULT_OPSET, model.opset_imports[""]
    if target < written:
        if any(node.op_type == "CastLike" for node in all_nodes(model)):
            common.ShapeInferencePass()(model)
        for node in list(all_nodes(model)):
            since, rule = _OLDER_FORMS.get(node.op_type, (0, None))
            if target < since and not node.domain and rule:
                rewrite(node, lambda op, node=node, rule=rule: rule(op, node))  # type: ignore[misc]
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
            known = onnx.defs.get_schema(node.op_type, target).attributes
            for name in [name for name in node.attributes if name not in known]:
                del node.attributes[name]
        if node.op_type not in _CHANGED_AFTER_18:
            node.version = target
    if target > written and any(node.op_type in _CHANGED_AFTER_18 for node in needs):
        version_converter.convert_version(model, target)
    model.opset_imports[""] = target
    model.ir_version = max(
        model.ir_version, onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", target)])
    )


_CHANGED_AFTER_18 = ("DFT", "GridSample", "GroupNormalization")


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
    if opset < 18:
        latest = onnx.defs.get_schema(node.op_type, max(node.version or 18, 18)).attributes
        for name, attribute in node.attributes.items():
            default = latest[name].default_value if name in latest else None
            is_default = (
                default is not None
                and default.name
                and attribute.value == _plain(onnx.helper.get_attribute_value(default))
            )
            if name not in schema.attributes and not is_default and not _is_harmless(node, name, attribute.value):
                return False
        if opset < 18 and node.attributes.get_string("reduction") in ("max", "min"):
            return False
    allowed = {constraint.type_param_str: constraint.allowed_type_strs for constraint in schema.type_constraints}
    for value, formal in zip(node.inputs, schema.inputs):
        known = value is not None and isinstance(value.type, ir.TensorType) and formal.type_str in allowed
        if known and f"tensor({value.dtype.name.lower()})" not in allowed[formal.type_str]:  # type: ignore[union-attr]
            return False
    return True


def _plain(value: Any) -> Any:
    return value.decode() if isinstance(value, bytes) else value


def _is_harmless(node: ir.Node, name: str, value: Any) -> bool:
    """torchlib sets `allowzero` on every Reshape. It matters only to a size of 0, and so only to empty tensors."""
    if name == "allowzero":
        shape = constant_array(node.inputs[1])
        return shape is None or bool(shape.all())
    return name == "dilations" and set(value) == {1}


def _settings(node: ir.Node, *without: str) -> dict[str, Any]:
    return {name: attribute.value for name, attribute in node.attributes.items() if name not in without}


def _reduction(op: Builder, node: ir.Node) -> Any:
    given = node.inputs[1] if len(node.inputs) > 1 else None
    axes = constant_array(given)
    if given is not None and axes is None:
        return None
    if (axes is None or not axes.size) and node.attributes.get_int("noop_with_empty_axes"):
        return op.Identity(node.inputs[0])
    listed = axes.flatten().tolist() if axes is not None and axes.size else None
    return getattr(op, node.op_type)(
        node.inputs[0],
        axes=listed or node.attributes.get_ints("axes"),
        **_settings(node, "noop_with_empty_axes", "axes"),
    )


def _split(op: Builder, node: Any) -> Any:
    count, axis = node.attributes.get_int("num_outputs"), node.attributes.get_int("axis", 0)
    if count is None:
        return None
    total = op.Gather(op.Shape(node.inputs[0]), [axis])
    size = op.Div(op.Add(total, [count - 1]), [count])
    sizes = op.Concat(*[size] * (count - 1), op.Sub(total, op.Mul(size, [count - 1])), axis=0)
    return op.Split(node.inputs[0], sizes, axis=axis, outputs=count)


def _shape(op: Builder, node: ir.Node) -> Any:
    start, end = node.attributes.get_int("start", 0), node.attributes.get_int("end", 2**62)
    return op.Slice(op.Shape(node.inputs[0]), [start], [end])


def _layer_norm(op: Builder, node: Any) -> Any:
    x, gain, *shift = node.inputs
    axis = node.attributes.get_int("axis", -1)
    if any(value.uses() for value in node.outputs[1:]) or x.dtype is None or (axis >= 0 and x.shape is None):
        return None
    axes = list(range(axis if axis < 0 else axis - len(x.shape), 0))
    number = x.dtype.numpy().type
    centred = op.Sub(x, op.ReduceMean(x, axes=axes))
    variance = op.ReduceMean(op.Pow(centred, number(2)), axes=axes)
    y = op.Mul(op.Div(centred, op.Sqrt(op.Add(variance, number(node.attributes.get_float("epsilon", 1e-5))))), gain)
    return op.Add(y, shift[0]) if shift and shift[0] is not None else y


def _triangle(op: Builder, node: Any) -> Any:
    x, diagonal = node.inputs[0], node.inputs[1] if len(node.inputs) > 1 else None
    if x.dtype is None:
        return None
    rows, columns = (op.Range(0, op.Gather(op.Shape(x), axis), 1) for axis in (-2, -1))
    distance = op.Sub(columns, op.Unsqueeze(rows, [1]))
    compare = op.GreaterOrEqual if node.attributes.get_int("upper", 1) else op.LessOrEqual
    kept = compare(distance, 0 if diagonal is None else diagonal)
    return op.And(kept, x) if x.dtype == ir.DataType.BOOL else op.Where(kept, x, np.zeros((), x.dtype.numpy()))


def _cast_like(op: Builder, node: Any) -> Any:
    return None if node.inputs[1].dtype is None else op.Cast(node.inputs[0], to=int(node.inputs[1].dtype))


# By operator: the opset that brought its present form, and how to say it before that. None if there is no way.
_OLDER_FORMS: dict[str, tuple[int, Callable[[Builder, Any], Any] | None]] = {
    **{f"Reduce{name}": (18, _reduction) for name in _REDUCTIONS},
    "Split": (18, _split),
    "Mish": (18, lambda op, node: op.Mul(node.inputs[0], op.Tanh(op.Softplus(node.inputs[0])))),
    "LayerNormalization": (17, _layer_norm),
    "Shape": (15, _shape),
    "CastLike": (15, _cast_like),
    "HardSwish": (14, lambda op, node: op.Mul(node.inputs[0], op.HardSigmoid(node.inputs[0], alpha=1 / 6, beta=0.5))),
    "Trilu": (14, _triangle),
}
