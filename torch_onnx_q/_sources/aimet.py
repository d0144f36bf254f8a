"""AIMET. A call of its quantizers makes a model a quantized one. They take the usual fallbacks."""

from __future__ import annotations

from torch_onnx_q._sources._source import Source

SOURCE = Source()
