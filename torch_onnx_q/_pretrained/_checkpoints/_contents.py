"""`Contents` holds a checkpoint's tensors, with those of each quantized layer set apart."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping

from torch import Tensor, nn

from torch_onnx_q._errors import UnusableCheckpoint
from torch_onnx_q._sources._stored_weight import StoredWeight
from torch_onnx_q._text._paths import qualified

# It gets the architecture's own layer, whose tensors are on the meta device, and returns the quantized one.
LayerMaker = Callable[[nn.Module], nn.Module]


@dataclasses.dataclass
class Contents:
    tensors: dict[str, Tensor]  # transformers loads these.
    layers: dict[str, LayerMaker] = dataclasses.field(default_factory=dict)  # By their path in the checkpoint.

    def paths_with(self, part: str) -> list[str]:
        return [name.removesuffix(f".{part}") for name in self.tensors if name.endswith(f".{part}")]

    def take(self, path: str, part: str) -> Tensor:
        if (name := qualified(path, part)) not in self.tensors:
            raise UnusableCheckpoint(f"The checkpoint lacks the tensor '{name}'. Download or save it again.")
        return self.tensors.pop(name)

    def take_layers(self, paths: Iterable[str]) -> Mapping[str, dict[str, Tensor]]:
        """Take all tensors of these layers, and return them by layer, under their names within it."""
        parts: dict[str, dict[str, Tensor]] = {path: {} for path in paths}
        for name in list(self.tensors):
            prefixes = (name[:end] for end, letter in enumerate(name) if letter == ".")
            if path := next((prefix for prefix in prefixes if prefix in parts), None):
                parts[path][name.removeprefix(f"{path}.")] = self.tensors.pop(name)
        return parts

    def add(self, path: str, weight: StoredWeight) -> None:
        """Add a layer that keeps its class and its bias, and has a stored weight."""
        bias = self.tensors.pop(qualified(path, "bias"), None)

        def make(layer: nn.Module) -> nn.Module:
            if not isinstance(layer, (nn.Linear, nn.Embedding)):
                raise UnusableCheckpoint(
                    f"'{weight.name}' is quantized, and belongs to a {type(layer).__name__}, which is neither a linear "
                    "layer nor an embedding. Choose a checkpoint that leaves it in float."
                )
            refuse_other_shape(weight.name, weight.shape, layer.weight.shape)
            refuse_other_bias(path, bias, layer)
            if bias is not None:
                layer.bias = nn.Parameter(bias.to(layer.weight.dtype), requires_grad=False)
            weight.give_to(layer)
            return layer

        self.layers[path] = make


def refuse_other_shape(name: str, shape: Iterable[int], expected: Iterable[int]) -> None:
    if list(shape) != list(expected):
        raise UnusableCheckpoint(
            f"The tensor '{name}' stands for the shape {list(shape)}, and the config asks for "
            f"{list(expected)}. Correct the config, or download the checkpoint again."
        )


def refuse_other_bias(path: str, stored: Tensor | None, layer: nn.Module) -> None:
    name, expected = qualified(path, "bias"), getattr(layer, "bias", None)
    if stored is not None and expected is not None:
        refuse_other_shape(name, stored.shape, expected.shape)
    elif stored is not None or expected is not None:
        has = "lacks" if stored is None else "has"
        raise UnusableCheckpoint(f"The checkpoint {has} '{name}', unlike its config. Correct the config.")
