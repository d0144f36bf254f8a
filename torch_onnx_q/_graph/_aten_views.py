"""These classes are typed views of the aten nodes that passes read."""

import dataclasses

from torch import fx

from torch_onnx_q._graph._fx_nodes import aten, calls, is_float_cast, rank_of, source_of
from torch_onnx_q._ops._views import View, named_arguments

_TRANSPOSED = (aten.conv_transpose1d.default, aten.conv_transpose2d.input, aten.conv_transpose3d.input)
CONVOLUTIONS = (aten.convolution.default, aten.conv1d.default, aten.conv2d.default, aten.conv3d.default, *_TRANSPOSED)
CONVOLUTIONS_PADDED_BY_NAME = (aten.conv1d.padding, aten.conv2d.padding, aten.conv3d.padding)


@dataclasses.dataclass(frozen=True)
class Window:
    stride: list[int]
    padding: list[int]
    dilation: list[int]
    groups: int


class WeightedLayer(View):
    """A `WeightedLayer` is a linear layer or a convolution."""

    operators = (aten.linear.default, *CONVOLUTIONS)

    x: fx.Node
    weight: fx.Node
    bias: fx.Node | None

    @property
    def is_linear(self) -> bool:
        return self.node.target is aten.linear.default

    @property
    def is_transposed(self) -> bool:
        return self.node.target in _TRANSPOSED or bool(named_arguments(self.node).get("transposed"))

    @property
    def output_axis(self) -> int:
        """Return the axis of the weight that holds the output channels."""
        return 1 if self.is_transposed else 0

    @property
    def settings(self) -> list[object]:
        """Return the arguments that follow the bias."""
        return list(named_arguments(self.node).values())[len(self.names()) :]

    @property
    def window(self) -> Window:
        """Return the window of a convolution."""
        given = named_arguments(self.node)
        return Window(given["stride"], given["padding"], given["dilation"], given["groups"])


class Embedding(View):
    operators = (aten.embedding.default,)

    table: fx.Node
    indices: fx.Node


class MatMul(View):
    operators = (
        aten.mm.default,
        aten.matmul.default,
    )

    left: fx.Node
    right: fx.Node


class AddMM(View):
    operators = (aten.addmm.default,)

    bias: fx.Node
    left: fx.Node
    right: fx.Node
    beta: float
    alpha: float


class Einsum(View):
    operators = (aten.einsum.default,)

    equation: str
    tensors: list[fx.Node]


class Arithmetic(View):
    operators = (
        aten.add.Tensor,
        aten.mul.Tensor,
        aten.div.Tensor,
    )

    left: fx.Node
    right: fx.Node | float


class Clamp(View):
    operators = (
        aten.hardtanh.default,
        aten.clamp.default,
    )

    x: fx.Node
    low: fx.Node | float | None
    high: fx.Node | float | None


class FrozenBatchNorm(View):
    operators = (aten._native_batch_norm_legit_no_training.default,)

    x: fx.Node
    gain: fx.Node | None
    shift: fx.Node | None
    mean: fx.Node
    variance: fx.Node
    momentum: float
    eps: float


class BatchNorm(View):
    operators = (aten.batch_norm.default,)

    x: fx.Node
    gain: fx.Node | None
    shift: fx.Node | None
    mean: fx.Node | None
    variance: fx.Node | None
    training: bool
    momentum: float
    eps: float


class Dropout(View):
    operators = (
        aten.dropout.default,
        aten.dropout_.default,
        aten.feature_dropout.default,
        aten.alpha_dropout.default,
    )

    x: fx.Node
    probability: float
    training: bool


class Split(View):
    operators = (
        aten.split.Tensor,
        aten.unsafe_split.Tensor,
        aten.split_with_sizes.default,
    )

    x: fx.Node
    sizes: fx.Node | int | list[fx.Node | int]
    axis: int


class Join(View):
    operators = (aten.cat.default,)

    tensors: list[fx.Node]
    axis: int


class Slice(View):
    operators = (aten.slice.Tensor,)

    x: fx.Node
    axis: int
    start: fx.Node | int | None
    end: fx.Node | int | None
    step: int


class Mean(View):
    operators = (aten.mean.dim,)

    x: fx.Node
    axes: list[int] | None
    keeps_axes: bool


class Power(View):
    operators = (aten.pow.Tensor_Scalar,)

    x: fx.Node
    exponent: float


class Transpose(View):
    operators = (aten.transpose.int,)

    x: fx.Node
    first_axis: int
    second_axis: int


class Unsqueeze(View):
    operators = (aten.unsqueeze.default,)

    x: fx.Node
    axis: int


class Copy(View):
    operators = (aten.copy_.default,)

    target: fx.Node
    source: fx.Node


def axis_order(node: fx.Node) -> list[int] | None:
    """Return the source axis of each result axis, or None unless the call only permutes axes."""
    if calls(node, aten.permute.default):
        return [axis % rank_of(node) for axis in named_arguments(node)["dims"]]
    if calls(node, aten.t.default, aten.numpy_T.default):
        return list(reversed(range(rank_of(node))))
    swap = Transpose.match(node)
    if (swap is None and not calls(node, aten.mT.default)) or not rank_of(node):
        return None
    first, second = (swap.first_axis, swap.second_axis) if swap else (-2, -1)
    order = list(range(rank_of(node)))
    order[first], order[second] = order[second], order[first]
    return order


def behind_moves(node: fx.Node) -> fx.Node:
    """Return the node behind any permutations of axes and casts between floats."""
    while is_float_cast(node) or axis_order(node) is not None:
        node = source_of(node)
    return node
