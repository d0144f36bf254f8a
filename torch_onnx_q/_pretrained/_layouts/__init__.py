"""Each layout arranges a model's graphs as the folder that one consumer reads."""

from collections.abc import Sequence

from torch_onnx_q._arguments._graph_spec import GraphSpec
from torch_onnx_q._pretrained._layouts._genai import Genai
from torch_onnx_q._pretrained._layouts._genai_pictures import GenaiWithPictures
from torch_onnx_q._pretrained._layouts._genai_whisper import GenaiWhisper
from torch_onnx_q._pretrained._layouts._layout import Layout
from torch_onnx_q._pretrained._layouts._optimum import Optimum, WithTowers
from torch_onnx_q._pretrained._layouts._transformers_js import TransformersJs
from torch_onnx_q._targets import Capabilities

LAYOUTS: tuple[type[Layout], ...] = (TransformersJs, Genai, GenaiWithPictures, GenaiWhisper, WithTowers, Optimum)


def layout_for(graphs: Sequence[GraphSpec], capabilities: Capabilities, model_type: str) -> Layout:
    """Return the first layout that applies."""
    return next(layout for kind in LAYOUTS if (layout := kind(graphs, capabilities, model_type)).applies())
