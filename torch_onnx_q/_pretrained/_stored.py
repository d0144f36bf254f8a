"""Verifies the files of a folder that an earlier export wrote, in the place of writing them."""

from __future__ import annotations

import dataclasses
import pathlib
from collections.abc import Sequence

import onnx_ir as ir
import torch

from torch_onnx_q._errors import UnusableCheckpoint, summarize
from torch_onnx_q._options import Options
from torch_onnx_q._pretrained._exporter import Exporter
from torch_onnx_q._pretrained._merging import sides_of
from torch_onnx_q._pretrained._part import Part
from torch_onnx_q._process._isolation import isolated
from torch_onnx_q._verification import Verifier
from torch_onnx_q._verification._file import recorded_options
from torch_onnx_q._verification._verifier import OnnxSource

_FIRST_FILES = ("model.onnx", "onnx/model.onnx", "onnx/encoder_model.onnx")


def stored_model(file: pathlib.Path) -> ir.Model:
    try:
        return ir.load(file)
    except Exception as error:
        raise UnusableCheckpoint(f"'{file}' cannot be read. Export the folder again. {summarize(error)}") from error


def settings_of(folder: pathlib.Path) -> tuple[Options, bool]:
    """Return the options that a folder was exported with, and whether it has the logits of all positions."""
    file = next((folder / name for name in _FIRST_FILES if (folder / name).is_file()), None)
    if file is None:
        raise UnusableCheckpoint(f"'{folder}' has no model.onnx. Give the folder that the export wrote.")
    model = stored_model(file)
    shape = model.graph.outputs[0].shape if model.graph.outputs else None
    return recorded_options(model), shape is None or list(shape)[1:2] != [1]


@dataclasses.dataclass
class Checker(Exporter):
    def export(self, part: Part, file: pathlib.Path | None, external_data: bool = False) -> ir.Model:
        assert file is not None
        model = stored_model(file)
        self._verify(part, file)
        return model

    def export_merged(self, switch: str, parts: Sequence[Part], file: pathlib.Path) -> None:
        for part, side in zip(parts, sides_of(lambda: stored_model(file), parts)):
            self._verify(part, torch.onnx.ONNXProgram(side, None))

    def write_json(self, file: pathlib.Path, contents: object) -> None:
        """Users may edit these settings, so they are not compared."""

    def _verify(self, part: Part, source: OnnxSource) -> None:
        request = part.request(None)
        with isolated(), Verifier(part.module, source, part.calls(), True, request=request) as verifier:
            all(step() for _, step in verifier.steps())
        self.add(verifier.result, verifier.rounds_activations)
