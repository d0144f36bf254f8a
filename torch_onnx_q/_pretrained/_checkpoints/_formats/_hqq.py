"""HQQ saves a file of its own with `save_quantized`, or safetensors through transformers. Its layers load both."""

import functools

import torch
from torch import Tensor, nn

from torch_onnx_q._pretrained._checkpoints._contents import Contents, refuse_other_bias, refuse_other_shape
from torch_onnx_q._pretrained._checkpoints._formats._format import Format, Settings
from torch_onnx_q._pretrained._checkpoints._place import Checkpoint, explained

_OWN_FILE = "qmodel.pt"


def _layer(path: str, parts: dict[str, Tensor], plain: nn.Linear) -> nn.Module:
    from hqq.core.quantize import HQQLinear

    refuse_other_bias(path, parts.get("bias"), plain)
    layer = HQQLinear(None, None, compute_dtype=plain.weight.dtype, device="cpu")
    layer.load_state_dict(dict(parts))
    refuse_other_shape(f"{path}.W_q", layer.meta["shape"], plain.weight.shape)
    return layer


def _read(checkpoint: Checkpoint, tensors: dict[str, Tensor], settings: Settings) -> Contents:
    if (file := checkpoint.file(_OWN_FILE)) is not None:
        with explained(f"The {_OWN_FILE}", checkpoint.place):
            by_module = torch.load(file, map_location="cpu", weights_only=True, mmap=True)
        tensors = {f"{path}.{name}": part for path, parts in by_module.items() for name, part in parts.items()}
    contents = Contents(dict(tensors))
    for path, parts in contents.take_layers(contents.paths_with("W_q")).items():
        contents.layers[path] = functools.partial(_layer, path, parts)
    return contents


FORMAT = Format(_read, _OWN_FILE)
