"""These modules translate each primitive, and the few aten operators that torchlib lacks, into ONNX operators."""

from torch_onnx_q._torchlib import (
    _affine,
    _aten,
    _decoding,
    _experts,
    _layers,
    _linear_attention,
    _markers,
    _recurrent,
    _searching,
)
from torch_onnx_q._torchlib._registry import TRANSLATIONS
