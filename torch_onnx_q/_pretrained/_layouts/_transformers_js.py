"""This is the layout that transformers.js reads in a browser, for each task."""

import pathlib
from collections.abc import Sequence

import onnx_ir as ir
from transformers import PreTrainedModel

from torch_onnx_q._arguments._graph_spec import PAST, PRESENT, Convolution, GraphSpec, Recurrent, Stage
from torch_onnx_q._findings import Findings
from torch_onnx_q._pretrained._configs import for_transformers_js
from torch_onnx_q._pretrained._layouts._layout import Layout, OnnxFile, Written
from torch_onnx_q._pretrained._layouts._optimum import Optimum, WithTowers
from torch_onnx_q._pretrained._processor import Processor

LARGEST_CHUNK = 2**30  # Bytes. A browser reads each file into one buffer, and makes none of 2 GB.
_WITH_PICTURES = {
    Stage.VISION: "onnx/vision_encoder.onnx",
    Stage.EMBEDDING: "onnx/embed_tokens.onnx",
    Stage.DECODER: "onnx/decoder_model_merged.onnx",
}
_MAMBAS = ("granitemoehybrid", "falcon_h1", "nemotron_h")  # That library calls their recurrent state "ssm".
_SEEING = (
    *("gemma3", "idefics3", "smolvlm", "llava", "mistral3"),
    *("qwen2_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"),
)
_UNKNOWN = (
    "transformers.js does not feed pictures to the model type '{}' as its files take them, so call those yourself."
)


class TransformersJs(Layout):
    def applies(self) -> bool:
        return self.capabilities.runs_in_a_browser

    def files(self) -> list[OnnxFile]:
        stages = [graph.stage for graph in self.graphs]
        if Stage.DECODER not in stages:
            layouts = (kind(self.graphs, self.capabilities, self.model_type) for kind in (WithTowers, Optimum))
            return next(layout for layout in layouts if layout.applies()).files()
        names = _WITH_PICTURES if Stage.VISION in stages else {Stage.DECODER: "onnx/model.onnx"}
        return [
            OnnxFile(names[graph.stage], [graph], "", True, graph.stage is Stage.VISION, self._own_names(graph))
            for graph in self.graphs
        ]

    def _own_names(self, graph: GraphSpec) -> dict[str, str]:
        words = {Convolution: "conv", Recurrent: "ssm" if self.model_type in _MAMBAS else "recurrent"}
        names = {
            each.names(prefix)[0]: f"{own}_{words[type(each)]}.{each.scope}"
            for each in graph.state
            if type(each) in words
            for prefix, own in ((PAST, "past"), (PRESENT, PRESENT))
        }
        return names | ({"image_grid_thw": "grid_thw"} if self.model_type == "qwen2_vl" else {})

    def write_configs(
        self,
        folder: pathlib.Path,
        model: PreTrainedModel,
        processor: Processor,
        written: Sequence[Written],
        findings: Findings,
    ) -> None:
        paths = [folder / each.file.name for each in written]
        for_transformers_js(folder, use_external_data_format={path.name: _split_weights(path) for path in paths})
        if self.graphs[0].stage is Stage.VISION and self.model_type not in _SEEING:
            findings.warn(_UNKNOWN.format(self.model_type))


def _split_weights(path: pathlib.Path) -> int:
    """Move a file's external weights into the chunks that the library looks for, and return how many there are."""
    model, chunks = ir.load(path), list[list[ir.Value]]()
    stored = {
        value: value.const_value
        for graph in model.graphs()
        for value in graph.initializers.values()
        if isinstance(value.const_value, ir.ExternalTensor)
    }
    size = LARGEST_CHUNK
    for value, tensor in stored.items():
        if (size := size + tensor.nbytes) > LARGEST_CHUNK:
            chunks, size = [*chunks, []], tensor.nbytes
        chunks[-1].append(value)
    for number, values in enumerate(chunks):
        name = f"{path.name}_data{f'_{number}' * bool(number)}"
        moved = ir.external_data.convert_tensors_to_external([stored[each] for each in values], path.parent, name)
        for value, tensor in zip(values, moved):
            value.const_value = tensor
    ir.save(model, path)
    for tensor in stored.values():
        tensor.release()
    path.with_name(f"{path.name}.data").unlink(missing_ok=True)
    return len(chunks)
