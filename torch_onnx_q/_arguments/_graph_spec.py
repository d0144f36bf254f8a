"""A `GraphSpec` describes one graph of a pretrained model: what its inputs mean, and which state it carries."""

import dataclasses
import enum
from collections.abc import Mapping, Sequence
from typing import ClassVar

from torch import Tensor, nn

BATCH, LENGTH = "batch_size", "sequence_length"
PAST_LENGTH, ENCODED_LENGTH = "past_sequence_length", "encoder_sequence_length"
PAST, PRESENT = "past_key_values", "present"  # The names of state start with these, as an input and as an output.
Feeds = dict[str, Tensor]  # By their names in the file, and in its order.


class Role(enum.Enum):
    """A role says what an input means, where a pass or a layout needs to know."""

    TOKENS = enum.auto()  # The new ones, or their embeddings.
    POSITIONS = enum.auto()  # Of the new tokens, as `[axis, batch, length]`.
    MASK = enum.auto()  # It covers the past and the new tokens.
    PICTURE_SIZES = enum.auto()  # The height and the width of each picture, without its padding.
    DATA = enum.auto()


class Stage(enum.Enum):
    """A stage says when a graph runs."""

    ENCODER = enum.auto()
    TEXT = enum.auto()  # This and the next are the halves of an encoder of both.
    IMAGE = enum.auto()
    VISION = enum.auto()  # For each picture. Where the target allows it, the file loops over them.
    EMBEDDING = enum.auto()  # Before each call of the decoder.
    DECODER = enum.auto()  # For the prompt, and for each token after it.
    FIRST_STEP = enum.auto()
    LATER_STEP = enum.auto()


@dataclasses.dataclass(frozen=True)
class Packing:
    """A `Packing` says how an input holds all pictures in turn along one axis, and which input has their lengths."""

    axis: int
    counted_by: str  # It has a row for each picture, with the sides of one or more grids.
    sides: int  # Of each grid.
    factor: int  # The length that a cell of a grid takes.

    def lengths(self, grids: Tensor) -> list[int]:
        return (grids.reshape(len(grids), -1, self.sides).prod(2).sum(1) * self.factor).tolist()


@dataclasses.dataclass(frozen=True)
class Input:
    example: Tensor
    axes: Mapping[int, str]  # The dynamic ones.
    role: Role = Role.DATA
    packing: Packing | None = None  # Without one, an input of a vision tower has a row for each picture.


def examples_of(inputs: Mapping[str, Input]) -> Feeds:
    return {name: each.example for name, each in inputs.items()}


@dataclasses.dataclass(frozen=True)
class LayerState:
    """One layer keeps this between calls. Each kind of state is a subclass."""

    PARTS: ClassVar[Sequence[str]]
    AXES: ClassVar[Mapping[int, str]]

    scope: str  # The layer's number, and more if the layer has several states.
    examples: Sequence[Tensor]  # One for each part.

    def names(self, prefix: str) -> list[str]:
        return [f"{prefix}.{self.scope}.{part}" for part in self.PARTS]

    def axes(self) -> dict[int, str]:
        return {axis: name.format(scope=self.scope.replace(".", "_")) for axis, name in self.AXES.items()}


class KeyValue(LayerState):
    """Self-attention adds each new token to these."""

    PARTS, AXES = ("key", "value"), {0: BATCH, 2: PAST_LENGTH}


class Convolution(LayerState):
    """A causal convolution keeps its last inputs here. They are zeros before a prompt."""

    PARTS, AXES = ("conv",), {0: BATCH}


class Recurrent(LayerState):
    """Linear attention and Mamba's scan sum all earlier tokens into this. It is zeros before a prompt."""

    PARTS, AXES = ("recurrent",), {0: BATCH}


class Compressed(LayerState):
    """Sparse attention keeps a row here for each token, or for each group of them."""

    PARTS, AXES = ("compressed",), {0: BATCH, 1: "groups_of_{scope}"}


class OpenGroup(LayerState):
    """These tokens wait until their group is whole. They are zeros before a prompt."""

    PARTS, AXES = ("tail",), {0: BATCH}


class Growing(LayerState):
    """This state is a tensor of a cache of the model's own, which gains a column with each token."""

    PARTS, AXES = ("cache",), {0: BATCH, 2: PAST_LENGTH}


class Tokens(LayerState):
    """This state holds the text so far, for a model that has no cache."""

    PARTS, AXES = ("tokens",), {0: BATCH, 1: PAST_LENGTH}


class CrossAttention(LayerState):
    """The first step computes these from the encoding, and later steps only read them."""

    PARTS, AXES = ("key", "value"), {0: BATCH, 2: ENCODED_LENGTH}


def names_of(state: Sequence[LayerState], prefix: str) -> list[str]:
    return [name for each in state for name in each.names(prefix)]


@dataclasses.dataclass(frozen=True)
class GraphSpec:
    stage: Stage
    module: nn.Module  # It takes the inputs and then the state, by position.
    inputs: Mapping[str, Input]
    outputs: Sequence[str]
    state: Sequence[LayerState] = ()
    # One of each kind of call, where sizes depend on each other. Without any, `verify` varies the example.
    samples: Sequence[Feeds] = ()
    # The most tokens that it will see, if it is only ever given state that its own file has made.
    context_length: int | None = None
    picture_mark: int | None = None  # The column of the embeddings that is not 0 where a token may attend ahead.
    keeps_whole_cache: bool = False  # Also where a window slides, as onnxruntime-genai's beam search expects.
    may_move_padding: bool = True  # To the end of a call, where it must leave the state as it is.

    def all_inputs(self) -> dict[str, Input]:
        """Return the inputs and the state, in the file's order."""
        pairs = ((each, zip(each.names(PAST), each.examples)) for each in self.state)
        return {**self.inputs, **{name: Input(x, each.axes()) for each, named in pairs for name, x in named}}

    def example(self) -> Feeds:
        return examples_of(self.all_inputs())

    def name_of(self, role: Role) -> str:
        """Return the name of the input that has this role, or "" if there is none."""
        return next((name for name, each in self.inputs.items() if each.role is role), "")
