"""These repairs cover resizing and padding."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from torch_onnx_q import _upstream
from torch_onnx_q._repairs._table import Call, Size, is_static, per_axis, repairs, size_as_tensor

_TRUNCATES_BYTES = "It rounds uint8 another way, or does not take it"


def _axes(call: Call) -> list[tuple[Size, Size, float | None]]:
    """Return for each resized axis the size before, the size after, and the factor if one was given."""
    before = call.x.shape[2:]
    if hasattr(call, "scale_factors"):
        factors = call.scale_factors or [None] * len(before)
        after = call.output_size or [torch.sym_int(size * factor) for size, factor in zip(before, factors)]
    else:
        factors = [value for name, value in vars(call).items() if name.startswith("scales")]
        after = call.output_size
    return list(zip(before, after, factors))


def _is_plain(factor: float | None) -> bool:
    """Tell whether float32 holds the factor with room to spare, so that ONNX and PyTorch round alike."""
    return isinstance(factor, (int, float)) and factor * 64 % 1 == 0


def _is_multiple(before: Size, after: Size) -> bool:
    return any(str(before * times) == str(after) or str(after * times) == str(before) for times in (1, 2, 3, 4, 8))


def _keeps_no_size(factor: float) -> bool:
    """Tell whether the factor can neither keep nor double a short axis. PyTorch treats those two cases apart."""
    return _is_plain(factor) and not (1 < factor < 1.5 or 2 < factor < 2.5)


def _picks_other_pixels(call: Call) -> bool:
    """Tell whether ONNX may pick other pixels. It divides by a float32 factor, and PyTorch multiplies by 1/factor."""
    for before, after, factor in _axes(call):
        if not is_static(before, after):
            if not (_is_multiple(before, after) if factor is None else _keeps_no_size(factor)):
                return True
            continue
        ratio = np.float32(factor) if factor else np.float32(after) / np.float32(before)
        goes_by_sizes = factor is None or (call.x.dim() == 4 and after in (before, 2 * before))
        step = np.float32(before) / np.float32(after) if goes_by_sizes else np.float32(1 / (factor or 1))
        index = np.arange(after, dtype=np.float32)
        in_onnx, in_pytorch = (np.floor(source).clip(max=before - 1) for source in (index / ratio, index * step))
        if (factor and math.floor(float(ratio) * before) != after) or (in_onnx != in_pytorch).any():
            return True
    return False


def _step(before: Size, after: Size, factor: float | None) -> Tensor:
    """Return how far apart two output pixels lie in the input."""
    return size_as_tensor(before) / size_as_tensor(after) if factor is None else size_as_tensor(1 / factor)


def _has_a_remainder(call: Call) -> bool:
    return not all(
        _is_multiple(before, after) and (factor is None or _is_plain(factor)) for before, after, factor in _axes(call)
    )


@repairs(
    "upsample_nearest1d upsample_nearest2d upsample_nearest3d",
    "It rounds a size or a position another way",
    _picks_other_pixels,
)
@repairs(
    "_upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d",
    "It drops the factor, or rounds a position another way",
    _has_a_remainder,
)
def _nearest(call: Call) -> Tensor:
    y, is_centred = call.x, "exact" in call.operator.name()
    for axis, (before, after, factor) in enumerate(_axes(call), 2):
        step = _step(before, after, factor)
        if factor and call.x.dim() == 4 and not is_centred:  # This kernel goes by the sizes where they are alike.
            for times in (1, 2):
                step = torch.where(size_as_tensor(after) == size_as_tensor(before) * times, 1 / times, step)
        source = ((torch.arange(after).float() + 0.5 * is_centred) * step).floor().long()
        y = y.index_select(axis, torch.minimum(source, size_as_tensor(before - 1, torch.int64)))
    return y


def _loses_a_factor(call: Call) -> bool:
    """Tell whether Resize, which gets either sizes or float32 factors, may differ from PyTorch, which uses both."""
    takes_factors = hasattr(call, "scale_factors") and call.x.dim() > 3 and not _is_antialiased(call)
    for before, after, factor in _axes(call):
        if factor is None:
            continue
        if not is_static(before, after):
            is_lost = not (
                _keeps_no_size(factor) if takes_factors else call.align_corners or _is_multiple(before, after)
            )
        elif takes_factors:
            is_lost = math.floor(float(np.float32(factor)) * before) != after or (before == after and factor != 1)
        else:
            is_lost = not call.align_corners and before * factor != after
        if is_lost:
            return True
    return False


def _is_antialiased(call: Call) -> bool:
    return _upstream.schema_of(call.operator).name in ("aten::_upsample_bilinear2d_aa", "aten::_upsample_bicubic2d_aa")


def _cubic(distance: Tensor, a: float) -> Tensor:
    near, far = ((a + 2) * distance - (a + 3)) * distance**2 + 1, (((distance - 5) * distance + 8) * distance - 4) * a
    return torch.where(distance < 1, near, torch.where(distance < 2, far, 0))


def _of_bytes(call: Call) -> bool:
    return call.x.dtype == torch.uint8


def _after_an_axis(y: Tensor, call: Call) -> Tensor:
    """Round and clamp a resized uint8 image, as PyTorch does after each axis, from the last to the first."""
    return (y + 0.5).floor().clamp(0, 255) if _of_bytes(call) else y


def _corner_step(before: Size, after: Size) -> Tensor:
    intervals = size_as_tensor(after - 1)
    return torch.where(intervals > 0, size_as_tensor(before - 1) / intervals, 0)


@repairs(
    "upsample_linear1d upsample_bilinear2d upsample_trilinear3d upsample_bicubic2d",
    "It drops the factor, or rounds it to another size",
    _loses_a_factor,
)
@repairs("upsample_bilinear2d upsample_bicubic2d", _TRUNCATES_BYTES, _of_bytes)
def _interpolate(call: Call) -> Tensor:
    y, is_cubic = call.x.float() if _of_bytes(call) else call.x, "cubic" in call.operator.name()
    for axis, (before, after, factor) in reversed(list(enumerate(_axes(call), 2))):
        index, shape = torch.arange(after).float(), [after, *[1] * (y.dim() - axis - 1)]
        if call.align_corners:
            source = index * _corner_step(before, after)
        else:
            source = (index + 0.5) * _step(before, after, factor) - 0.5
        if not is_cubic:  # These kernels copy an axis that keeps its size.
            source = torch.where(size_as_tensor(before) == size_as_tensor(after), index, source.clamp(min=0))
        terms = []
        for tap in (-1, 0, 1, 2) if is_cubic else (0, 1):
            pixel = source.floor() + tap
            weight = _cubic((source - pixel).abs(), -0.75) if is_cubic else 1 - (source - pixel).abs()
            inside = torch.minimum(pixel.clamp(min=0), size_as_tensor(before - 1)).long()
            terms.append(y.index_select(axis, inside) * weight.reshape(shape).to(y.dtype))
        y = _after_an_axis(sum(terms[1:], terms[0]), call)
    return y.to(call.x.dtype)


@repairs(
    "_upsample_bilinear2d_aa _upsample_bicubic2d_aa",
    "It drops the factor, and reads `align_corners` another way",
    lambda call: call.align_corners or _loses_a_factor(call),
)
@repairs("_upsample_bilinear2d_aa _upsample_bicubic2d_aa", _TRUNCATES_BYTES, _of_bytes)
def _antialias(call: Call) -> Tensor:
    y = call.x.float() if _of_bytes(call) else call.x
    for axis, (before, after, factor) in reversed(list(enumerate(_axes(call), 2))):
        step = _corner_step(before, after) if call.align_corners else _step(before, after, factor)
        step = torch.where(size_as_tensor(before) == size_as_tensor(after), 1, step)
        centres = (torch.arange(after).float() + 0.5) * step
        distance = ((torch.arange(before).float() + 0.5).unsqueeze(1) - centres).abs() / step.clamp(min=1)
        weights = _cubic(distance, -0.5) if "cubic" in call.operator.name() else (1 - distance).clamp(min=0)
        y = _after_an_axis((y.transpose(axis, 3) @ (weights / weights.sum(0)).to(y.dtype)).transpose(axis, 3), call)
    return y.to(call.x.dtype)


def interpolate(
    input: Tensor,
    size: Size | Sequence[Size] | None = None,
    scale_factor: Size | Sequence[Size] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> object:
    """Resize a picture by factors that are read from a tensor, or with antialiasing to such sizes. PyTorch cannot."""
    sizes, factors = (None if each is None else per_axis(each, 2) for each in (size, scale_factor))
    numbers = factors or (sizes if antialias else None) or ()
    is_read = any(isinstance(each, (torch.SymInt, torch.SymFloat)) and each.node.hint is None for each in numbers)
    if not is_read or mode not in ("bilinear", "bicubic") or recompute_scale_factor:
        return NotImplemented
    operator = getattr(torch.ops.aten, f"upsample_{mode}2d").vec
    return (_antialias if antialias else _interpolate)(Call(operator, (input, sizes, align_corners, factors), {}))


def _pads(call: Call) -> list[Size]:
    return call.pad if hasattr(call, "pad") else call.padding


def _crops_and_pads(call: Call) -> bool:
    pads = _pads(call)
    return getattr(call, "mode", "") != "constant" and is_static(*pads) and min(pads, default=0) < 0


@repairs(
    " ".join(["pad", *(f"{mode}_pad{rank}d" for mode in ("replication", "reflection") for rank in (1, 2, 3))]),
    "It crops before it pads, where PyTorch pads from the whole input",
    lambda call: _crops_and_pads(call) and getattr(call, "mode", "") != "circular",
)
def _pad_then_crop(call: Call) -> Tensor:
    growth = {"pad" if hasattr(call, "pad") else "padding": [max(pad, 0) for pad in _pads(call)]}
    return torch.constant_pad_nd(call.again(**growth), [min(pad, 0) for pad in _pads(call)])
