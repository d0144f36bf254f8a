"""These helpers handle floats of 8 bits and fewer, in the block formats MX and NVFP4."""

import dataclasses
import itertools

import torch
from torch import Tensor

from torch_onnx_q._graph._roundings import ROUNDS_TO
from torch_onnx_q._ops._elements import E8M0, Float, magnitudes_of
from torch_onnx_q._ops._weight import Weight
from torch_onnx_q._recording._trace import current, untraced

_SMALLEST_RANGE = 2.0**-100  # Keeps a block of zeros from dividing by zero.


def nested_scale(name: str, codes: Tensor, overall: Tensor | float = 1.0) -> Weight:
    """Return a `Weight` of scales that are 8-bit floats, or bytes that hold the exponent of a power of two."""
    scale = Weight.of(f"{name}_scale", codes.contiguous(), overall)
    return dataclasses.replace(scale, element=E8M0) if codes.dtype == torch.uint8 else scale


def largest(element: Float | torch.dtype) -> float:
    with untraced():
        return torch.finfo(element).max if isinstance(element, torch.dtype) else float(magnitudes_of(element)[-1])


def rounded(x: Tensor, element: Float | torch.dtype) -> Tensor:
    """Round traced values to their nearest level, with ties to even."""
    x = x.clamp(-largest(element), largest(element))
    if isinstance(element, torch.dtype):
        return x.to(element).float()
    with untraced():
        magnitudes = magnitudes_of(element).tolist()
    starts = {high - low: low for low, high in reversed(list(itertools.pairwise(magnitudes)))}  # Of each step size.
    finest, *coarser = sorted(starts)
    size, step = x.abs(), torch.full((), finest)
    for wider in coarser:
        step = torch.where(size >= starts[wider], wider, step)
    steps = (x / step).round()
    current().annotate(steps, ROUNDS_TO, element.name)
    return steps * step


def rounded_to_16_bits(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Round positive values. A cast to bfloat16 would be lost, since a file computes that type in float32."""
    if dtype == torch.float16:
        return x.half().float()
    step = 2.0 ** floor_log2(x) * torch.finfo(dtype).eps
    return (x / step).round() * step


def floor_log2(x: Tensor) -> Tensor:
    """Return floor(log2(x)), exactly even at powers of two, where a runtime's logarithm may fall on either side."""
    x = x.clamp(min=_SMALLEST_RANGE)
    nearest = x.log2().round()
    return nearest - (2.0**nearest > x).float()


def in_blocks(x: Tensor, length: int) -> tuple[Tensor, Tensor]:
    """Return `x` with each block on a last axis, and each block's largest magnitude."""
    blocks = x.float().unflatten(-1, (x.shape[-1] // length, length))
    return blocks, blocks.abs().amax(-1, keepdim=True)
