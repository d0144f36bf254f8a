"""These rows record layers on the tensor subclasses of any library. The library's source takes them apart."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from torch_onnx_q._calls._operators import Function, Keywords, operator_name
from torch_onnx_q._errors import Unsupported
from torch_onnx_q._recording._table import Check, Table, When
from torch_onnx_q._recording._trace import current, once_per_trace, untraced
from torch_onnx_q._recording._values import dequantize_weight, name_of
from torch_onnx_q._sources._registry import of_defining_package
from torch_onnx_q._sources._source import Parts
from torch_onnx_q._sources._unknown_subclasses import by_own_decomposition
from torch_onnx_q._tensor_tools._kinds import is_tensor_subclass
from torch_onnx_q._tensor_tools._nesting import leaves, map_leaves

TABLE = Table()
WEIGHT_ONLY = "MatMul on stored codes, or MatMulNBits"


@once_per_trace
def take_apart(tensor: Tensor) -> Parts | None:
    """Return the parts of a tensor subclass, or None for a class or a variant that no source knows."""
    kind, name = type(tensor), name_of(tensor)
    for source in of_defining_package(kind):
        if kind.__name__ in source.subclasses:
            with untraced():
                return source.subclasses[kind.__name__](name, tensor)
    return None


@TABLE.operator(
    "linear conv2d",
    f"{WEIGHT_ONLY}. With int8 activations: MatMulInteger",
    when=When.SUBCLASS,
    check=Check.INPUTS_AND_OUTPUTS,
)
def _layer(
    func: Function, input: Tensor, weight: Tensor, bias: Tensor | None = None, *settings: object, **named: object
) -> Tensor:
    parts = take_apart(weight)
    if parts is None:
        return by_own_decomposition(func, input, weight, bias, *settings, **named)
    if parts.fault_in_linear and operator_name(func) == "aten::linear":
        raise Unsupported(parts.fault_in_linear)
    x = input.float()
    if parts.input_scale is not None:
        x = x * current().store(parts.input_scale, parts.weight.part("input_scale")).float()
    if parts.quantize_input is not None:
        x = parts.quantize_input(x)
    values = dequantize_weight(parts.weight)
    return func(x, values, None if bias is None else bias.float(), *settings, **named).to(input.dtype)


@TABLE.operator("embedding", "Gather of packed rows, or GatherBlockQuantized", when=When.SUBCLASS)
def _embedding(func: Function, *args: object, **kwargs: object) -> Tensor:
    return with_float_weights(func, args, kwargs, activations_matter=False)


def on_weights_alone(func: Function, args: Sequence[object], kwargs: Keywords) -> object:
    """Let the subclass answer a question about a weight, or make a view of it."""
    weight = next(filter(is_tensor_subclass, leaves((args, kwargs))))
    if operator_name(func) == "aten::dequantize":
        return with_float_weights(lambda values, *_: values, args[:1], {}, activations_matter=False)
    with untraced():
        result = func(*args, **kwargs)
    for value in leaves([result]):
        if not isinstance(value, Tensor):
            continue
        current().names.setdefault(value, name_of(weight))
        if not is_tensor_subclass(value) and value.shape.numel() == weight.shape.numel() and value.is_floating_point():
            return with_float_weights(func, args, kwargs, activations_matter=False)  # It dequantized the weight.
    return result


def with_float_weights(
    func: Function, args: Sequence[object], kwargs: Keywords, activations_matter: bool = True
) -> Any:
    def values(leaf: Tensor) -> Tensor:
        if not is_tensor_subclass(leaf):
            return leaf
        parts = take_apart(leaf)
        if parts is None or (activations_matter and (parts.quantize_input or parts.input_scale is not None)):
            raise Unsupported(f"The tensor subclass {type(leaf).__name__} is supported in linear layers only.")
        return dequantize_weight(parts.weight).to(leaf.dtype)

    args, kwargs = map_leaves(values, (args, kwargs))
    return func(*args, **kwargs)
