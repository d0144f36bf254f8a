"""A `FolderRequest` holds what the user asks of a folder. This module does not import transformers."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch_onnx_q._pretrained._samples import SamplesSource
    from torch_onnx_q._pretrained._tokenizers import Tokenizer

BITS = {"int4": 4, "int8": 8}


@dataclasses.dataclass(frozen=True)
class FolderRequest:
    source: object  # A model, or the name of a checkpoint. So is `reference`.
    tokenizer: Tokenizer | None = None
    all_logits: bool = False
    trust_remote_code: bool = False
    quantize: str | None = None
    keep: Sequence[str] = ()
    samples: SamplesSource | None = None
    reference: object = None

    def __post_init__(self) -> None:
        if self.quantize is not None and self.quantize not in BITS:
            raise ValueError(f"quantize must be {' or '.join(map(repr, BITS))}, not {self.quantize!r}.")
        if self.keep and not self.quantize:
            raise ValueError("keep= names layers for quantize=. Add that, or leave keep= out.")
        if self.quantize and self.reference is not None:
            raise ValueError("With quantize=, the float model is the reference. Leave reference= out.")
