"""MXFP4, as gpt-oss has it: blocks of 32 e2m1 codes with the first in the low bits, and a power of two for each."""

import dataclasses

import torch
from torch import Tensor

from torch_onnx_q._errors import UnusableCheckpoint
from torch_onnx_q._ops._elements import E2M1
from torch_onnx_q._ops._weight import Weight
from torch_onnx_q._pretrained._checkpoints._contents import Contents
from torch_onnx_q._pretrained._checkpoints._formats._format import Format, Settings
from torch_onnx_q._pretrained._checkpoints._place import Checkpoint
from torch_onnx_q._sources._small_floats import nested_scale
from torch_onnx_q._sources._stored_weight import StoredWeight

_BLOCK = 32


@dataclasses.dataclass(frozen=True, eq=False)
class _Mxfp4(StoredWeight):
    blocks: Tensor
    exponents: Tensor

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.blocks), self.blocks.shape[1] * _BLOCK

    def read(self) -> Weight:
        scale = nested_scale(self.name, self.exponents)
        return Weight(self.name, self.blocks.flatten(1), E2M1, (1, _BLOCK), scale, packed_width=self.shape[1])

    def decode(self) -> Tensor:
        from transformers.integrations.mxfp4 import convert_moe_packed_tensors

        return convert_moe_packed_tensors(self.blocks[None], self.exponents[None], dtype=torch.float32)[0].T


def _read(checkpoint: Checkpoint, tensors: dict[str, Tensor], settings: Settings) -> Contents:
    contents = Contents(dict(tensors))
    for path in contents.paths_with("weight_blocks"):
        blocks, exponents = contents.take(path, "weight_blocks"), contents.take(path, "scales")
        are_bytes = blocks.dtype == exponents.dtype == torch.uint8
        if not are_bytes or exponents.dim() != 2 or blocks.shape != (*exponents.shape, _BLOCK // 2):
            raise UnusableCheckpoint(
                f"The blocks of '{path}' have the shape {list(blocks.shape)}, and its scales {list(exponents.shape)}. "
                f"MXFP4 has {_BLOCK // 2} bytes for each scale's byte. Download the checkpoint again."
            )
        contents.add(path, _Mxfp4(f"{path}.weight", blocks, exponents))
    return contents


FORMAT = Format(_read)
