"""These helpers choose scales and zero points from a range and apply them, as PT2E and torchao both do."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torch_onnx_q import _ops


def choose_affine(smallest: Tensor, largest: Tensor, low: int, high: int, eps: float) -> tuple[Tensor, Tensor]:
    """Return the scale and zero point that cover a range and zero."""
    smallest = smallest.clamp(max=0)
    scale = ((largest.clamp(min=0) - smallest) / float(high - low)).clamp(min=eps)
    return scale, (low - (smallest / scale).round()).clamp(low, high)


def choose_symmetric(smallest: Tensor, largest: Tensor, low: int, high: int, eps: float) -> Tensor:
    return (torch.maximum(-smallest, largest) / ((high - low) / 2)).clamp(min=eps)


def dequantize_reshaped(
    codes: Tensor, scales: Tensor, zero_points: Tensor | None, shape: Sequence[int], dtype: torch.dtype | None
) -> Tensor:
    zero_points = None if zero_points is None else zero_points.reshape(shape)
    return _ops.dequantize_blocks(codes, scales.reshape(shape), zero_points, None).to(dtype or torch.float32)
