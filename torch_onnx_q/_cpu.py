"""What this machine's CPU does to integer arithmetic."""

from __future__ import annotations

import functools

import numpy as np
import onnx.parser
import onnxruntime

_PRODUCT = """
<ir_version: 8, opset_import: ["": 13]>
product (uint8[2, 4] x, int8[4, 2] weight) => (int32[2, 2] y) { y = MatMulInteger(x, weight) }
"""


@functools.cache
def runtime_saturates() -> bool:
    """Whether ONNX Runtime adds pairs of uint8 by int8 products in 16 bits here, as it does on x86 without VNNI."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    model = onnx.parser.parse_model(_PRODUCT).SerializeToString()
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    (sums,) = session.run(None, {"x": np.full((2, 4), 255, np.uint8), "weight": np.full((4, 2), 127, np.int8)})
    return bool((sums != 4 * 255 * 127).any())
