"""This is the layout that optimum and transformers.js read, for encoders and encoder-decoders."""

from torch_onnx_q._arguments._graph_spec import Stage
from torch_onnx_q._pretrained._layouts._layout import Layout, OnnxFile

_NAMES = {
    Stage.ENCODER: "onnx/encoder_model.onnx",
    Stage.FIRST_STEP: "onnx/decoder_model.onnx",
    Stage.LATER_STEP: "onnx/decoder_with_past_model.onnx",
}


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
