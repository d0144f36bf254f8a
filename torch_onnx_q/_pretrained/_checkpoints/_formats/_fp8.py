"""Fine-grained FP8 has e4m3 codes, and a scale for each block that multiplies them despite its name."""

import dataclasses
import math
from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor
from torch.nn import functional

from torch_onnx_q._errors import UnusableCheckpoint
from torch_onnx_q._ops._weight import Weight
from torch_onnx_q._pretrained._checkpoints._contents import Contents
from torch_onnx_q._pretrained._checkpoints._formats._format import Format, Settings
from torch_onnx_q._pretrained._checkpoints._place import Checkpoint
from torch_onnx_q._sources._stored_weight import StoredWeight

_CODE_TYPE = torch.float8_e4m3fn


@dataclasses.dataclass(frozen=True, eq=False)
class _Fp8(StoredWeight):
    codes: Tensor
    scales: Tensor
    block: tuple[int, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.codes.shape)

    def read(self) -> Weight:
        is_exponent = self.scales.dtype == torch.uint8
        scales = (self.scales.float() - 127).exp2() if is_exponent else self.scales.float()
        return dataclasses.replace(Weight.of(self.name, self.codes.contiguous(), scales.contiguous()), block=self.block)

    def decode(self) -> Tensor:
        from transformers.integrations.finegrained_fp8 import Fp8Dequantize

        (rows, width), (height, length) = self.shape, self.block
        # transformers takes only whole blocks, and DeepSeek has a short last one.
        whole = functional.pad(self.codes.view(torch.uint8), (0, -width % length, 0, -rows % height))
        parts = {"weight": whole.view(_CODE_TYPE), "weight_scale_inv": self.scales}
        if self.scales.dtype != torch.uint8:  # The values get the scales' type.
            parts["weight_scale_inv"] = self.scales.float()
        return Fp8Dequantize(None).convert(parts)["weight"][:rows, :width]


def _read(checkpoint: Checkpoint, tensors: dict[str, Tensor], settings: Settings) -> Contents:
    contents = Contents(dict(tensors))
    with_codes = [path for path in contents.paths_with("weight") if tensors[f"{path}.weight"].element_size() == 1]
    for path in with_codes:
        name, codes, scales = f"{path}.weight", contents.take(path, "weight"), contents.take(path, "weight_scale_inv")
        contents.tensors.pop(f"{path}.activation_scale", None)  # Activations stay float, as on any CPU.
        if codes.dtype != _CODE_TYPE or codes.dim() != 2:
            raise UnusableCheckpoint(f"'{name}' is not a matrix of {_CODE_TYPE}. Choose another format.")
        block = tuple(cast(Sequence[int], settings.get("weight_block_size", (128, 128)) or codes.shape))
        if not codes.is_contiguous():  # A transposed view, of a stack whose inputs run along the rows.
            block = block[::-1] if settings.get("weight_block_size") else block
        counts = [math.ceil(size / step) for size, step in zip(codes.shape, block)]
        scales = scales.reshape(1, 1) if scales.numel() == 1 else scales
        if list(scales.shape) != counts:
            raise UnusableCheckpoint(
                f"'{name}_scale_inv' has the shape {list(scales.shape)}, and blocks of {list(block)} need {counts}. "
                "Correct weight_block_size in the config, or download the checkpoint again."
            )
        contents.add(path, _Fp8(name, codes, scales, block))
    return contents


FORMAT = Format(_read)
