"""These typed views give each argument of a primitive's node under its name."""

import dataclasses
from typing import Any, ClassVar, Self, cast, dataclass_transform

import torch
from torch import fx

from torch_onnx_q import _ops, _upstream


def named_arguments(node: fx.Node) -> dict[str, Any]:
    """Return every argument of an operator call, in schema order, with defaults filled in."""
    parameters = _upstream.schema_of(cast(Any, node.target)).arguments
    given = dict(zip((parameter.name for parameter in parameters), node.args)) | dict(node.kwargs)
    return {parameter.name: given.get(parameter.name, parameter.default_value) for parameter in parameters}


@dataclass_transform(frozen_default=True)
class _Fields:
    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(frozen=True)(cls)


class View(_Fields):
    """A `View` holds the arguments that a node had when viewed. A subclass lists the first ones of the schema."""

    operators: ClassVar[tuple[object, ...]] = ()

    node: fx.Node

    @classmethod
    def names(cls) -> list[str]:
        return [field.name for field in dataclasses.fields(cls) if field.name != "node"]

    @classmethod
    def of(cls, node: fx.Node) -> Self:
        return cls(node, **dict(zip(cls.names(), named_arguments(node).values())))

    @classmethod
    def match(cls, value: object) -> Self | None:
        """Return the view, if `value` is a call of one of its operators."""
        is_call = isinstance(value, fx.Node) and value.op == "call_function" and value.target in cls.operators
        return cls.of(cast(fx.Node, value)) if is_call else None

    def update(self, **changes: fx.node.Argument) -> Self:
        """Change arguments of the node, and view it again."""
        for name, value in changes.items():
            self.node.update_arg(self.names().index(name), value)
        return self.of(self.node)


class Quantize(View):
    operators = (_ops.quantize,)

    x: fx.Node
    scale: float
    zero_point: int
    low: int
    high: int
    dtype: torch.dtype

    @property
    def settings(self) -> tuple[float, int, int, int, torch.dtype]:
        """Return all the arguments that follow `x`."""
        return self.scale, self.zero_point, self.low, self.high, self.dtype


class Dequantize(View):
    operators = (_ops.dequantize,)

    codes: fx.Node
    scale: float
    zero_point: int


class QuantizeBlocks(View):
    operators = (_ops.quantize_blocks,)

    x: fx.Node
    scale: fx.Node
    zero_point: fx.Node | None
    low: int
    high: int
    dtype: torch.dtype


class DequantizeBlocks(View):
    operators = (_ops.dequantize_blocks,)

    codes: fx.Node
    scale: fx.Node
    zero_point: fx.Node | None
    offset: fx.Node | None


class DecodeWeight(View):
    operators = (_ops.decode_weight,)

    codes: fx.Node
    element: str
    levels: fx.Node | None
    packed_width: int | None
    scale: fx.Node
    zero_point: fx.Node | None
    offset: fx.Node | None
    block: list[int]
    order: fx.Node | None
    shape: list[int]


class QuantizeDynamic(View):
    operators = (_ops.quantize_dynamic,)

    x: fx.Node
    levels: int
    scale_of_zeros: bool


class ClipCodes(View):
    operators = (_ops.clip_codes,)

    codes: fx.Node
    low: int
    high: int


class DynamicLinear(View):
    operators = (_ops.dynamic_linear,)

    x: fx.Node
    weight: fx.Node
    scale: fx.Node
    zero_point: fx.Node | None
    bias: fx.Node | None
    levels: int


class SparseLinear(View):
    operators = (_ops.sparse_linear,)

    x: fx.Node
    columns: fx.Node
    weight: fx.Node
    scale: fx.Node
    zero_point: fx.Node | None
    axis: int


class Recurrence(View):
    operators = (_ops.recurrence,)

    cell: str
    projected: fx.Node
    state: list[fx.Node]
    weight: fx.Node
    scale: fx.Node | None
    zero_point: fx.Node | None
    bias: fx.Node | None
    levels: int
    reverse: bool
    active: fx.Node | None


class Attention(View):
    operators = (_ops.attention,)

    query: fx.Node
    key: fx.Node
    value: fx.Node
    mask: fx.Node | None
    causal: bool
    scale: float


class Rotate(View):
    operators = (_ops.rotate,)

    x: fx.Node
    cos: fx.Node
    sin: fx.Node
    interleaved: bool


class Labelled(View):
    operators = (_ops.checkpoint,)

    x: fx.Node
    label: str


class Placeholder(View):
    operators = (_ops.stored,)

    key: int
    shape: list[int]
    dtype: torch.dtype


class Opaque(View):
    operators = (_ops.opaque,)

    operator: str
    key: int
    tensors: list[fx.Node]
    shape: list[int]
    dtype: torch.dtype


def quantizer_of(value: object) -> Quantize | QuantizeBlocks | None:
    return Quantize.match(value) or QuantizeBlocks.match(value)


def dequantizer_of(value: object) -> Dequantize | DequantizeBlocks | None:
    return Dequantize.match(value) or DequantizeBlocks.match(value)
