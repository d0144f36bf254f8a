"""This module defines what the forms of an integer layer start from."""

import dataclasses
from collections.abc import Callable

from torch import fx

from torch_onnx_q._fx_passes._context import Context
from torch_onnx_q._graph._aten_views import WeightedLayer
from torch_onnx_q._ops._views import Dequantize, DequantizeBlocks, quantizer_of
from torch_onnx_q._ops._weight import Weight

LARGEST_BIAS = 2**30  # Leaves room in the int32 accumulator for the products.


@dataclasses.dataclass(frozen=True)
class LayerOnCodes:
    """A `LayerOnCodes` is a layer whose input and weight are both dequantized from integers."""

    call: WeightedLayer
    weight: Weight
    input: Dequantize | DequantizeBlocks

    @property
    def node(self) -> fx.Node:
        return self.call.node

    @property
    def highest_code(self) -> int:
        """Return the highest code that its input can have."""
        quantizer = quantizer_of(self.input.codes)
        return 255 if quantizer is None else quantizer.high


LayerForm = Callable[[Context, LayerOnCodes], bool]  # It rewrites the layer and gives True, or declines.
