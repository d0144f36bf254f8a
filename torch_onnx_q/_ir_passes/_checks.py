"""These checks make a file stop on an input that it cannot serve.

ONNX has no assertion, so a check reads row 1 of a tensor with one row. The node's name is the message, which the
runtime puts in its error.
"""

import functools
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import onnx_ir as ir
import sympy

from torch_onnx_q._graph._guards import Guard, place_of
from torch_onnx_q._graph._onnx_graph import (
    CANNOT_SERVE,
    CHECKPOINTS,
    MARKER_DOMAIN,
    Builder,
    all_nodes,
    constant_array,
    operands,
    rewrite,
)
from torch_onnx_q._graph._sizes import FixedSize


def _folded(operator: str) -> Callable[..., ir.Value]:
    return lambda op, *terms: functools.reduce(getattr(op, operator), terms)


def _direct(operator: str) -> Callable[..., ir.Value]:
    return lambda op, *operands: getattr(op, operator)(*operands)


def _floor_divide(op: Builder, a: ir.Value, b: ir.Value) -> ir.Value:
    return op.Floor(op.Div(a, b))


def _modulo(op: Builder, a: ir.Value, b: ir.Value) -> ir.Value:
    return op.Sub(a, op.Mul(_floor_divide(op, a, b), b))


def _truncate(op: Builder, x: ir.Value) -> ir.Value:
    return op.Cast(op.Cast(x, to=int(ir.DataType.INT64)), to=int(ir.DataType.DOUBLE))


# By the name of a class of sympy or PyTorch. All numbers are float64, as Python's are, which holds any size exactly.
_FORMS: dict[str, Callable[..., ir.Value]] = {
    **{name: _folded(name) for name in ("Add", "Mul", "Min", "Max", "And", "Or")},
    **{name: _direct(name) for name in ("Not", "Abs")},
    **dict.fromkeys(("Pow", "PowByNatural", "FloatPow"), _direct("Pow")),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), _direct("Div")),
    **dict.fromkeys(("FloorDiv", "CleanDiv"), _floor_divide),
    **dict.fromkeys(("Mod", "PythonMod"), _modulo),
    **dict.fromkeys(("FloorToInt", "floor"), _direct("Floor")),
    **dict.fromkeys(("CeilToInt", "ceiling"), _direct("Ceil")),
    "TruncToInt": _truncate,
    "TruncToFloat": _truncate,
    **dict.fromkeys(("ToFloat", "Identity"), _direct("Identity")),
    "RoundToInt": _direct("Round"),
    "OpaqueUnaryFn_sqrt": _direct("Sqrt"),
    "Equality": _direct("Equal"),
    "Unequality": lambda op, a, b: op.Not(op.Equal(a, b)),
    "StrictLessThan": _direct("Less"),
    "StrictGreaterThan": _direct("Greater"),
    "LessThan": _direct("LessOrEqual"),
    "GreaterThan": _direct("GreaterOrEqual"),
}


def checked_values(model: ir.Model) -> list[str]:
    """Return the message of each `stop_if`. Ask before `write_checks`."""
    return [node.attributes["message"].as_string() for node in all_nodes(model) if _is_check(node)]


def can_check_by_reshaping(model: ir.Model) -> bool:
    """Tell whether each check is on an input with dynamic axes. Runtimes drop such a Reshape of any other value."""

    def is_on_an_input(check: ir.Node) -> bool:
        x = operands(check)[0]
        if (earlier := x.producer()) is not None:
            return _is_check(earlier) and is_on_an_input(earlier)
        return x.is_graph_input() and x.shape is not None and x.shape.is_dynamic()

    return all(map(is_on_an_input, filter(_is_check, all_nodes(model))))


def write_checks(
    model: ir.Model,
    guards: Mapping[Guard, str],
    inputs: Mapping[int, ir.Value],
    by_reshaping: bool,
    has_float64: bool = True,
) -> None:
    """Replace each `stop_if`, and pass the outputs through a check of each guard, which has a message.

    `by_reshaping` also asks for a shape that does not fit, for a runtime that overlooks the index.
    """
    for node in list(filter(_is_check, all_nodes(model))):
        rewrite(node, functools.partial(_spelled_out, node, by_reshaping))
    model.opset_imports.pop(MARKER_DOMAIN, None)
    if not guards:
        return
    op, graph = Builder(), model.graph
    zeros = [_zero_unless(op, op.Not(_computed(op, guard.condition, inputs)), text) for guard, text in guards.items()]
    for node in () if has_float64 else op.nodes:
        _narrow(node)
    for position, output in enumerate(list(graph.outputs)):
        if isinstance(output.type, ir.TensorType):
            checked = _passed_through(op, output, zeros)
            checked.type, checked.shape, checked.name = output.type, output.shape, output.name
            checked.metadata_props.update({k: v for k, v in output.metadata_props.items() if k != CHECKPOINTS})
            graph.outputs[position], output.name = checked, f"{output.name}_unchecked"
    graph.extend(op.nodes)


def _narrow(node: ir.Node) -> None:
    """Make a check's node compute in float32, which holds sizes up to 2**24 exactly."""
    if node.attributes.get_int("to") == ir.DataType.DOUBLE:
        node.attributes["to"] = ir.AttrInt64("to", ir.DataType.FLOAT)
    elif node.op_type == "Constant" and node.outputs[0].dtype == ir.DataType.DOUBLE:
        node.attributes["value"] = ir.AttrTensor("value", ir.tensor(constant_array(node.outputs[0]).astype(np.float32)))
        node.outputs[0].dtype = ir.DataType.FLOAT


def _is_check(node: ir.Node) -> bool:
    return (node.domain, node.op_type) == (MARKER_DOMAIN, "StopIf")


def _spelled_out(check: ir.Node, by_reshaping: bool, op: Builder) -> ir.Value:
    x, is_violated = operands(check)
    message = check.attributes["message"].as_string()
    if not by_reshaping:
        return _passed_through(op, x, [_zero_unless(op, is_violated, message)])
    count = op.Add([1], op.Add(op.Cast(is_violated, to=int(ir.DataType.INT64)), _zero_unless(op, is_violated, message)))
    reshaped = op.Reshape(x, op.Concat(count, op.Shape(x), axis=0))
    reshaped.producer().name = f"{CANNOT_SERVE}{message}."
    return op.Squeeze(reshaped, [0])


def _zero_unless(op: Builder, is_violated: ir.Value, message: str) -> ir.Value:
    zero = op.Gather([0], op.Cast(is_violated, to=int(ir.DataType.INT64)))
    zero.producer().name = f"{CANNOT_SERVE}{message}"
    return zero


def _passed_through(op: Builder, x: ir.Value, zeros: Sequence[ir.Value]) -> ir.Value:
    """Make `x` depend on the checks, because runtimes drop a node that no output needs."""
    return op.Gather(op.Unsqueeze(x, [0]), functools.reduce(op.Add, zeros))


def _computed(op: Builder, expression: sympy.Basic, inputs: Mapping[int, ir.Value]) -> ir.Value:
    if expression.is_Symbol:
        position, axis = place_of(expression)
        return op.Cast(op.Gather(op.Shape(inputs[position]), axis), to=int(ir.DataType.DOUBLE))
    if expression.is_number:
        return op.value(np.float64(expression))
    if (name := type(expression).__name__) not in _FORMS:
        raise FixedSize(
            f"The model decides by {name} of the size of a dynamic axis, which the file cannot check. "
            "Make that axis static, or use tensor operators."
        )
    return _FORMS[name](op, *(_computed(op, part, inputs) for part in expression.args))
