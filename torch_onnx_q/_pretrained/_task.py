"""What a kind of pretrained model provides."""

from __future__ import annotations

import abc
import pathlib

from transformers import PreTrainedModel

from torch_onnx_q._pretrained._encoder_inputs import Processor
from torch_onnx_q._pretrained._exporter import Exporter


class Task(abc.ABC):
    files: tuple[str, ...]  # The ONNX files, within the folder.

    def __init__(self, model: PreTrainedModel) -> None:
        self.model, self.processor = model, Processor()

    @abc.abstractmethod
    def write(self, folder: pathlib.Path, exporter: Exporter) -> None:
        """Its ONNX files, and the settings that runtimes need beside them."""
