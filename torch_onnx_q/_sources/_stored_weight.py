"""A `StoredWeight` stays as it lies in a checkpoint, for formats whose library has no layer that runs on a CPU."""

import abc
import dataclasses

import torch
from torch import Tensor, nn

from torch_onnx_q._ops._weight import Weight

ATTRIBUTE = "stored_weight"


@dataclasses.dataclass(frozen=True, eq=False)
class StoredWeight(abc.ABC):
    name: str

    @property
    @abc.abstractmethod
    def shape(self) -> tuple[int, ...]: ...

    @abc.abstractmethod
    def read(self) -> Weight:
        """Return our reading of it, which goes to the file."""

    @abc.abstractmethod
    def decode(self) -> Tensor:
        """Return its values as the format's own library computes them, which verification compares with."""

    def give_to(self, layer: nn.Linear | nn.Embedding) -> None:
        """Make it the weight of a layer. Models ask a weight for its type, so an empty one stays."""
        dtype = layer.weight.dtype
        delattr(layer, "weight")
        vars(layer).update({ATTRIBUTE: self, "weight": torch.empty(0, dtype=dtype)})
