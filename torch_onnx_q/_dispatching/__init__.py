"""These modules find a translation or a fallback for each node, or say which nodes have neither."""

from torch_onnx_q._dispatching._fallbacks import fall_back, note_decompositions
from torch_onnx_q._dispatching._missing import missing_translation_of, unsupported_error
from torch_onnx_q._dispatching._registry import build_registry, decompositions, translate_opaque
