"""These helpers learn the fixed quantization parameters of a function that fake-quantizes, by running it."""

import dataclasses
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from torch_onnx_q._custom_quantizers._rule import follow
from torch_onnx_q._graph._fx_nodes import is_float8
from torch_onnx_q._ops._elements import code_type
from torch_onnx_q._text._log import tolerated

Quantizer = Callable[[Tensor], Tensor]

ANY_SHAPE = (3, 67)  # For a function that treats every element alike. No layer is likely to have these sizes.
_WIDEST = 2**16
_FAR = 2**19  # Steps. Beyond any range, and still exact in float32.


@dataclasses.dataclass(frozen=True)
class QParams:
    """`QParams` define `(clamp(round(x / scale) + zero_point, low, high) - zero_point) * scale`."""

    scale: Tensor  # This and the next broadcast to `x`.
    zero_point: Tensor
    low: int
    high: int
    dtype: torch.dtype  # For a float type, a cast takes the place of `round`.

    @property
    def is_per_tensor_integer(self) -> bool:
        return self.scale.numel() == self.zero_point.numel() == 1 and not self.dtype.is_floating_point

    def round_trip(self, x: Tensor) -> Tensor:
        if self.dtype.is_floating_point:
            return (x / self.scale).clamp(self.low, self.high).to(self.dtype).float() * self.scale
        return (((x / self.scale).round() + self.zero_point).clamp(self.low, self.high) - self.zero_point) * self.scale


def find_qparams(quantize: Quantizer, shape: Sequence[int] = ANY_SHAPE) -> QParams | None:
    """Return a function's fixed qparams. Give None if it has none, chooses them by input, or fails on this shape."""
    with tolerated("a function cannot be tried as a quantizer", Exception), torch.no_grad():
        return _find_qparams(lambda x: quantize(x.clone()).float(), shape)
    return None


def _find_qparams(quantize: Quantizer, shape: Sequence[int]) -> QParams | None:
    generator = torch.Generator().manual_seed(0)
    sample = torch.randn(tuple(shape), generator=generator)
    if not torch.allclose(once := quantize(sample), quantize(once), rtol=1e-3, atol=0):
        return None
    found = follow(lambda: quantize(sample))
    if found is None or not found.is_affine or found.offset is not None or not (found.scales > 0).all():
        return None
    scale = found.scales.float()
    if not all(count in (1, size) for count, size in zip(scale.shape, shape)):
        return None
    ends = [(quantize((side * _FAR * scale).expand(tuple(shape))) / scale).round() for side in (-1, 1)]
    corner = tuple(slice(count) for count in scale.shape)
    qparams = _between(scale, ends[0][corner], ends[1][corner], found.code_type)
    return qparams if qparams is not None and _agrees(qparams, quantize, shape, generator) else None


def _between(scale: Tensor, lowest: Tensor, highest: Tensor, dtype: torch.dtype) -> QParams | None:
    """Return the qparams that span `lowest` to `highest`, which are in steps from zero."""
    low, high, span = int(lowest.max()), int(highest.max()), int((highest - lowest).max())
    if is_float8(dtype):
        return QParams(scale, torch.zeros(()), low, high, dtype)
    if not 0 < span < _WIDEST or low > 0 or high < 0:
        return None
    if (lowest == low).all() and (low == 0 or abs(low + high) <= 1):
        return QParams(scale, torch.zeros(()), low, high, code_type(low, high))
    return QParams(scale, -lowest, 0, span, code_type(0, span))


def _agrees(qparams: QParams, quantize: Quantizer, shape: Sequence[int], generator: torch.Generator) -> bool:
    def between(low: float, high: float) -> Tensor:
        return low + (high - low) * torch.rand(tuple(shape), generator=generator)

    count = qparams.high - qparams.low + 7  # Each level, and a few beyond the ends.
    if tuple(shape) == ANY_SHAPE and qparams.scale.numel() == 1:
        shape = (math.ceil(count / shape[1]) + 2, shape[1])
    order = torch.randperm(max(count, math.prod(shape)), generator=generator)[: math.prod(shape)]
    whole = (order % count + qparams.low - 3).reshape(tuple(shape)) - qparams.zero_point
    if qparams.dtype.is_floating_point:  # Each level, and a little off it.
        levels = (whole * between(-8, 0).exp2()).clamp(qparams.low, qparams.high).to(qparams.dtype).float()
        trials = [levels * between(0.98, 1.02)]
    else:
        trials = [whole - 0.45, whole + 0.45]
        if (qparams.scale.log2() % 1 == 0).all():  # Such a scale divides exactly, so ties are common and must agree.
            trials.append(whole + 0.5)
    samples = (steps * qparams.scale for steps in trials)
    limit = 0.02 * float(qparams.scale.min()) if not qparams.dtype.is_floating_point else 0
    return all(torch.allclose(quantize(x), qparams.round_trip(x), rtol=1e-5, atol=limit) for x in samples)
