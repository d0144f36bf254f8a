"""Models that run once on text, images or sound, under the names that optimum and transformers.js expect."""

from __future__ import annotations

import pathlib
from collections.abc import Sequence

from torch import Tensor, nn
from transformers import PreTrainedModel

from torch_onnx_q._pretrained._encoder_inputs import usual_inputs
from torch_onnx_q._pretrained._exporter import Exporter
from torch_onnx_q._pretrained._part import Inputs, Part, outputs_of, takes
from torch_onnx_q._pretrained._task import Task


class _ByPosition(nn.Module):
    def __init__(self, model: PreTrainedModel, names: Sequence[str]) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs: Tensor) -> dict[str, Tensor]:
        settings = {"use_cache": False} if takes(self.model, "use_cache") else {}
        outputs = self.model(**dict(zip(self.names, inputs)), return_dict=True, **settings)
        return {name: value for name, value in outputs.items() if isinstance(value, Tensor)}


class Encoder(Task):
    files = ("onnx/model.onnx", "onnx/model.onnx.data")

    def write(self, folder: pathlib.Path, exporter: Exporter) -> None:
        inputs, axes = usual_inputs(self.model, self.model, self._run, self.processor)
        module = _ByPosition(self.model, list(inputs))
        exporter.export(Part(module, inputs, axes, list(outputs_of(module, inputs)), [inputs]), folder / self.files[0])

    def _run(self, inputs: Inputs) -> object:
        return outputs_of(_ByPosition(self.model, list(inputs)), inputs)
