"""This is the layout that optimum and transformers.js read, for encoders and encoder-decoders."""

import pathlib
from collections.abc import Sequence

from transformers import PreTrainedModel

from torch_onnx_q._arguments._graph_spec import Stage
from torch_onnx_q._findings import Findings
from torch_onnx_q._pretrained._configs import for_transformers_js
from torch_onnx_q._pretrained._layouts._layout import Layout, OnnxFile, Written
from torch_onnx_q._pretrained._processor import Processor
from torch_onnx_q._pretrained._sharing import read_weights_from, with_weights_beside

_NAMES = {
    Stage.ENCODER: "onnx/encoder_model.onnx",
    Stage.FIRST_STEP: "onnx/decoder_model.onnx",
    Stage.LATER_STEP: "onnx/decoder_with_past_model.onnx",
}
_TOWERS = {Stage.ENCODER: "onnx/model.onnx", Stage.TEXT: "onnx/text_model.onnx", Stage.IMAGE: "onnx/vision_model.onnx"}


class Optimum(Layout):
    def applies(self) -> bool:
        return all(graph.stage in _NAMES for graph in self.graphs)

    def files(self) -> list[OnnxFile]:
        if len(self.graphs) == 1:
            return [OnnxFile("onnx/model.onnx", self.graphs)]
        apart = [OnnxFile(_NAMES[graph.stage], [graph]) for graph in self.graphs]
        if not self.capabilities.loads_merged_graphs:
            return apart
        _, first, later = self.graphs
        return [apart[0], OnnxFile("onnx/decoder_model_merged.onnx", [later, first], "use_cache_branch")]


class WithTowers(Layout):
    """This adds a file for each half of an encoder of text and images. The whole one reads its weights from those."""

    def applies(self) -> bool:
        return [graph.stage for graph in self.graphs] == list(_TOWERS)

    def files(self) -> list[OnnxFile]:
        return [OnnxFile(_TOWERS[graph.stage], [graph], external_data=True) for graph in self.graphs]

    def write_configs(
        self,
        folder: pathlib.Path,
        model: PreTrainedModel,
        processor: Processor,
        written: Sequence[Written],
        findings: Findings,
    ) -> None:
        whole, *towers = (folder / each.file.name for each in written)
        read_weights_from(list(map(with_weights_beside, towers)), whole)
        for_transformers_js(folder, use_external_data_format={tower.name: True for tower in towers})
