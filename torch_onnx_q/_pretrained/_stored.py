"""These functions read and verify the files of a folder that an earlier export wrote."""

import pathlib
from collections.abc import Iterable, Sequence

import onnx_ir as ir
import torch

from torch_onnx_q._arguments._graph_spec import Stage
from torch_onnx_q._arguments._request import request_for_spec
from torch_onnx_q._errors import UnusableCheckpoint, summarize
from torch_onnx_q._graph._provenance import recorded_options
from torch_onnx_q._options import Options
from torch_onnx_q._pretrained._exporter import Exporter, calls_of
from torch_onnx_q._pretrained._layouts._layout import OnnxFile
from torch_onnx_q._pretrained._looping import for_one_picture
from torch_onnx_q._pretrained._merging import sides_of
from torch_onnx_q._verification import Verifier
from torch_onnx_q._verification._verifier import OnnxSource

_FIRST_FILES = ("model.onnx", "onnx/model.onnx", "onnx/encoder_model.onnx", "onnx/decoder_model_merged.onnx")


def stored_model(file: pathlib.Path) -> ir.Model:
    try:
        return ir.load(file)
    except Exception as error:
        raise UnusableCheckpoint(f"'{file}' cannot be read. Export the folder again. {summarize(error)}") from error


def settings_of(folder: pathlib.Path) -> tuple[Options, bool, list[str | None]]:
    """Return the options that a folder was exported with, whether it has all positions' logits, and its outputs."""
    file = next((folder / name for name in _FIRST_FILES if (folder / name).is_file()), None)
    if file is None:
        raise UnusableCheckpoint(f"'{folder}' has no model.onnx. Give the folder that the export wrote.")
    model = stored_model(file)
    shape = model.graph.outputs[0].shape if model.graph.outputs else None
    return (
        recorded_options(model),
        shape is None or list(shape)[1:2] != [1],
        [value.name for value in model.graph.outputs],
    )


def of_that_release(folder: pathlib.Path, files: Sequence[OnnxFile]) -> list[OnnxFile]:
    """Leave out the towers of an encoder of text and images if the folder has neither, as up to release 0.3.0."""
    whole = [file for file in files if file.graphs[0].stage not in (Stage.TEXT, Stage.IMAGE)]
    return list(files) if sum((folder / file.name).exists() for file in files) > len(whole) else whole


def _graphs_in(path: pathlib.Path, file: OnnxFile) -> Iterable[OnnxSource]:
    def with_weights() -> ir.Model:
        return ir.external_data.load_to_model(stored_model(path))

    stored_model(path)
    if file.switch:
        return (torch.onnx.ONNXProgram(side, None) for side in sides_of(with_weights, file.graphs))
    return [torch.onnx.ONNXProgram(for_one_picture(with_weights(), file.graphs[0]), None) if file.loops else path]


def verify_file(folder: pathlib.Path, file: OnnxFile, exporter: Exporter, provider: str | None) -> None:
    """Add the verification of each of a file's graphs to that of the folder."""
    path = folder / file.name
    for graph, source in zip(file.graphs, _graphs_in(path, file)):
        request = request_for_spec(graph, None)
        with Verifier(graph.module, source, calls_of(graph), True, request=request, provider=provider) as verifier:
            all(step() for _, step in verifier.steps())
        assert exporter.verification is not None
        exporter.verification.add(verifier.result)
        exporter.rounds_activations |= verifier.rounds_activations
        exporter.noise = max(exporter.noise, verifier.noise)
