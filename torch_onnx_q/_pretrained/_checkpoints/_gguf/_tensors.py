"""This module gives GGUF's tensors the names and the layout that they have in transformers."""

import concurrent.futures
import dataclasses
import re
from collections.abc import Iterator, Mapping

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Kind
from torch import Tensor
from transformers import PreTrainedModel

from torch_onnx_q._errors import UnusableCheckpoint
from torch_onnx_q._ops._weight import Weight
from torch_onnx_q._pretrained._checkpoints._contents import Contents
from torch_onnx_q._pretrained._checkpoints._gguf._blocks import READERS
from torch_onnx_q._sources._stored_weight import StoredWeight

_EXPERTS = re.compile(r"blk\.(\d+)\.ffn_(gate|up|down)_exps\.weight")
_ROWS_AT_ONCE = 256
_INTERLEAVES_ROTARY_PAIRS = ("llama",)
_ADDS_1_TO_NORMS = ("gemma2", "gemma3")


@dataclasses.dataclass(frozen=True, eq=False)
class _Blocks(StoredWeight):
    kind: Kind
    rows: Tensor  # Of bytes.

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(gguf.quant_shape_from_byte_shape(self.rows.shape, self.kind))

    def read(self) -> Weight:
        _, size = gguf.GGML_QUANT_SIZES[self.kind]
        return READERS[self.kind.name](self.name, self.rows.unflatten(1, (-1, size))).compact()

    def decode(self) -> Tensor:
        values = np.empty(self.shape, np.float32)

        def fill(start: int) -> None:
            values[start : start + _ROWS_AT_ONCE] = gguf.dequantize(rows[start : start + _ROWS_AT_ONCE], self.kind)

        rows = self.rows.numpy()
        with concurrent.futures.ThreadPoolExecutor(torch.get_num_threads()) as pool:  # The package uses one core.
            list(pool.map(fill, range(0, len(rows), _ROWS_AT_ONCE)))
        return torch.from_numpy(values)


def split_by_type(tensors: list[gguf.ReaderTensor]) -> tuple[dict[str, Tensor], dict[str, tuple[Kind, Tensor]]]:
    """Return the tensors that are loaded as floats, and the bytes of those that stay as they are stored."""
    floats, narrow = {}, {}
    for tensor in tensors:
        kind = tensor.tensor_type
        if kind != Kind.F32 and kind.name not in READERS:
            raise UnusableCheckpoint(
                f"The tensor '{tensor.name}' has the GGUF type {kind.name}, which is not supported. "
                f"Choose a file with these types only: {', '.join(READERS)}."
            )
        stored = torch.from_numpy(tensor.data).view(torch.uint8)
        is_a_router = "ffn_gate_inp" in tensor.name  # It is no linear layer in transformers.
        if kind == Kind.F32 or stored.dim() == 1 or (is_a_router and not is_quantized(kind)):
            floats[tensor.name] = torch.from_numpy(gguf.dequantize(stored.numpy(), kind))
        else:
            narrow[tensor.name] = kind, stored
    return floats, narrow


def is_quantized(kind: Kind) -> bool:
    return gguf.GGML_QUANT_SIZES[kind][0] > 1


def contents_for(
    model: PreTrainedModel, architecture: str, floats: Mapping[str, Tensor], narrow: Mapping[str, tuple[Kind, Tensor]]
) -> Contents:
    """Return the contents for a model of this class and config. A tensor without a place keeps its name."""
    number = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(number, model.config.num_hidden_layers)
    own_names = {names.get_name(name, (".weight", ".bias")): name for name in model.state_dict()}

    def placed(name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
        if match := _EXPERTS.fullmatch(name):
            for expert, matrix in enumerate(tensor):
                yield f"model.layers.{match[1]}.mlp.experts.{expert}.{match[2]}_proj.weight", matrix
            return
        if architecture in _INTERLEAVES_ROTARY_PAIRS and re.search(r"\.attn_[qk]\.", name):
            tensor = _with_rotary_halves(name, tensor, model.config.head_dim)
        if architecture in _ADDS_1_TO_NORMS and name.endswith("norm.weight"):
            tensor = tensor - 1
        yield own_names.get(name, name), tensor

    contents = Contents({own: part for name, tensor in floats.items() for own, part in placed(name, tensor)})
    for name, (kind, stored) in narrow.items():
        for own, rows in placed(name, stored):
            contents.add(own.removesuffix(".weight"), _Blocks(own, kind, rows))
    return contents


def _with_rotary_halves(name: str, rows: Tensor, head_size: int) -> Tensor:
    """Move the rows that rotate together from side by side to half a head apart."""
    if len(rows) % head_size:
        raise UnusableCheckpoint(
            f"The tensor '{name}' has {len(rows)} rows, which are no whole heads of {head_size}. Convert it again."
        )
    return rows.unflatten(0, (-1, head_size // 2, 2)).transpose(1, 2).flatten(0, 2)
