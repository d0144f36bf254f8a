"""Finds a translation for each node, or a fallback, or says which nodes have neither."""

from torch_onnx_q._dispatching._fallbacks import fall_back, note_decompositions
from torch_onnx_q._dispatching._gaps import gap_of, unsupported_error
from torch_onnx_q._dispatching._registry import build_registry, decompositions, translate_opaque

__all__ = [
    "build_registry",
    "decompositions",
    "fall_back",
    "gap_of",
    "note_decompositions",
    "translate_opaque",
    "unsupported_error",
]
