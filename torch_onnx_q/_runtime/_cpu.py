"""What this machine's CPU does to integer arithmetic."""

from __future__ import annotations

import functools

import numpy as np
import onnx.parser

from torch_onnx_q._runtime import Runtime

_PRODUCT = """
<ir_version: 8, opset_import: ["": 13]>
product (uint8[2, 4] x, int8[4, 2] weight) => (int32[2, 2] y) { y = MatMulInteger(x, weight) }
"""


@functools.cache
def runtime_saturates() -> bool:
    """Whether ONNX Runtime adds pairs of uint8 by int8 products in 16 bits here, as it does on x86 without VNNI."""
    with Runtime() as runtime:
        session = runtime.open(onnx.parser.parse_model(_PRODUCT).SerializeToString())
        sums = session.run({"x": np.full((2, 4), 255, np.uint8), "weight": np.full((4, 2), 127, np.int8)})["y"]
    return bool((sums != 4 * 255 * 127).any())
