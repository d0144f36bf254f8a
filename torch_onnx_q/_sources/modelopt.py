"""This source supports NVIDIA Model Optimizer."""

import torch
from torch import Tensor, nn

from torch_onnx_q._recording._table import Check, Table
from torch_onnx_q._sources._quantizers import QuantizerSource
from torch_onnx_q._sources._small_floats import rounded
from torch_onnx_q._tensor_tools._kinds import derives_from

TABLE = Table()
_SMALLEST_RANGE = 2.0**-24


@TABLE.operator("tensorrt::quantize_op", "Mul, Round or Cast, Clip, Div, or an integer kernel", check=Check.NOTHING)
def _quantize(
    x: Tensor, largest: Tensor | None, bits: int, exponent_bits: int, unsigned: bool, narrow: bool, *settings: object
) -> Tensor:
    """Record a quantizer with no fixed scale. The operator's own body branches on values."""
    if exponent_bits and largest is None:
        return x.to(torch.float8_e4m3fn).to(x.dtype)
    assert largest is not None
    high = torch.finfo(torch.float8_e4m3fn).max if exponent_bits else 2.0 ** (bits - 1 + unsigned) - 1
    is_dead = largest <= _SMALLEST_RANGE
    factor = high / torch.where(is_dead, 1.0, largest.float())
    if exponent_bits:
        return (rounded(x.float() * factor, torch.float8_e4m3fn) * (1 / factor)).to(x.dtype)
    low = 0 if unsigned else -high - (not narrow)
    return ((x.float() * torch.where(is_dead, 0.0, factor)).round().clamp(low, high) / factor).to(x.dtype)


class ModelOpt(QuantizerSource):
    library = "Model Optimizer"
    table = TABLE

    def is_quantizer(self, module: nn.Module) -> bool:
        return derives_from(type(module), "modelopt", "TensorQuantizer")


SOURCE = ModelOpt()
