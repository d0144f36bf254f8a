"""optimum-quanto saves each layer's tensors, and a map of their types. Its own `requantize` makes the layers."""

import functools

import torch
from torch import Tensor, nn

from torch_onnx_q import _upstream
from torch_onnx_q._errors import UnusableCheckpoint
from torch_onnx_q._pretrained._checkpoints._contents import Contents, refuse_other_shape
from torch_onnx_q._pretrained._checkpoints._formats._format import Format, Settings
from torch_onnx_q._pretrained._checkpoints._place import Checkpoint

_MAP = "quanto_qmap.json"


def _layer(path: str, types: dict[str, str], parts: dict[str, Tensor], plain: nn.Module) -> nn.Module:
    from optimum.quanto import requantize

    for name in ("weight", "bias"):
        if name in vars(plain):
            _upstream.own_parameters(plain)[name] = vars(plain).pop(name)
    holder, expected = nn.ModuleDict({"layer": plain}), plain.get_parameter("weight")
    requantize(holder, {f"layer.{name}": part for name, part in parts.items()}, {"layer": types}, torch.device("cpu"))
    layer = holder["layer"]
    if differing := sorted(layer.state_dict().keys() ^ parts.keys()):  # That function leaves what is missing unset.
        raise UnusableCheckpoint(f"'{path}.{differing[0]}' does not fit {_MAP}. Save the checkpoint again.")
    refuse_other_shape(f"{path}.weight", layer.get_parameter("weight").shape, expected.shape)
    return layer


def _read(checkpoint: Checkpoint, tensors: dict[str, Tensor], settings: Settings) -> Contents:
    if (types := checkpoint.json(_MAP)) is None:
        raise UnusableCheckpoint(
            f"'{checkpoint.place}' has no {_MAP}. Save it with quanto's QuantizedModelForCausalLM, or write "
            "quantization_map(model) to that file."
        )
    contents = Contents(dict(tensors))
    for path, parts in contents.take_layers(types).items():
        contents.layers[path] = functools.partial(_layer, path, types[path], parts)
    return contents


FORMAT = Format(_read, _MAP)
