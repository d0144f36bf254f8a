"""These are the formats whose layers transformers would expand to floats, or cannot load. Each has one file."""

from torch_onnx_q._pretrained._checkpoints._formats import _fp8, _hqq, _mxfp4, _quanto

FORMATS = {"fp8": _fp8.FORMAT, "hqq": _hqq.FORMAT, "mxfp4": _mxfp4.FORMAT, "quanto": _quanto.FORMAT}  # By quant_method.
