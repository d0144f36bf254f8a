"""These classes describe the state that a model keeps in attributes, and that its file takes and gives."""

import dataclasses
from collections.abc import Mapping, Sequence

from torch import Tensor

KEYWORD = "exposed_state"  # A call with this keyword argument, a list, brings its state and gets the next one back.


@dataclasses.dataclass(frozen=True)
class SizeOf:
    """A `SizeOf` is an axis of one of the model's own inputs, which is counted among the tensors."""

    position: int
    axis: int

    def among(self, inputs: Sequence[Tensor]) -> int:
        return inputs[self.position].shape[self.axis]


@dataclasses.dataclass(frozen=True, eq=False)
class StateTensor:
    name: str
    first: Tensor  # What makes a later call do what the first one does. It has size 1 on each followed axis.
    later: Tensor  # A value from the middle of a stream, to trace with.
    followed_axes: Mapping[int, SizeOf]
    free_axes: Sequence[int]  # Their sizes change in another way, as that of a growing cache does.

    @property
    def next_name(self) -> str:
        return f"{self.name}_next"

    def first_for(self, inputs: Sequence[Tensor]) -> Tensor:
        sizes = {axis: size.among(inputs) for axis, size in self.followed_axes.items()}
        return self.first.expand([sizes.get(axis, -1) for axis in range(self.first.dim())]).clone()


@dataclasses.dataclass(frozen=True)
class State:
    tensors: Sequence[StateTensor]
    # What each attribute is set to before a call, in any nesting. A `StateTensor` or a `SizeOf` stands for its value.
    attributes: Mapping[str, object]

    def first_for(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        return [tensor.first_for(inputs) for tensor in self.tensors]
