"""A `Format` finds the quantized layers among a checkpoint's tensors."""

import dataclasses
from collections.abc import Callable, Mapping

from torch import Tensor

from torch_onnx_q._pretrained._checkpoints._contents import Contents
from torch_onnx_q._pretrained._checkpoints._place import Checkpoint

Settings = Mapping[str, object]  # The quantization_config.


@dataclasses.dataclass(frozen=True)
class Format:
    read: Callable[[Checkpoint, dict[str, Tensor], Settings], Contents]
    own_file: str = ""  # It shows the format where the library writes no quantization_config.
