"""These passes remove batch norms between two quantizers, which would run in float between two changes of layout."""

import math

import torch
from torch import Tensor, fx

from torch_onnx_q import _ops
from torch_onnx_q._fx_passes._context import Context
from torch_onnx_q._fx_passes._folding import ChannelStep, foldable_weight, norm_step
from torch_onnx_q._fx_passes._layer_on_codes import LARGEST_BIAS
from torch_onnx_q._fx_passes._tolerance import is_large, update_checkpoints
from torch_onnx_q._graph._aten_views import FrozenBatchNorm, WeightedLayer
from torch_onnx_q._graph._fx_nodes import aten, calls, dtype_of, module_path, only_user, rank_of
from torch_onnx_q._graph._weights import store_weight
from torch_onnx_q._ops._affine import along
from torch_onnx_q._ops._views import Dequantize, Quantize
from torch_onnx_q._ops._weight import Weight
from torch_onnx_q._text._paths import GAIN, qualified

_CODES = torch.arange(33, 65)  # For a gain. Larger ones could saturate without VNNI.
_NEGLIGIBLE, _TOLERATED = 1 / 256, 1 / 8  # Of an output step. The second is what any grouped convolution may move by.
_MOST_STEPS = 16  # Beyond this, PyTorch's rounding has shaped the channel, and verification could tell little.
_DROPPED = (
    "exact=False: a batch norm is folded into the convolution before it, so the rounding and clipping between the two "
    "are dropped."
)


def convolve_batch_norms(context: Context) -> None:
    """Replace a batch norm between a dequantizer and a quantizer by a depthwise convolution."""
    program = context.program
    for norm in context.views(FrozenBatchNorm):
        source, step, rank = Dequantize.match(norm.x), norm_step(program, norm), rank_of(norm.x)
        quantizer = step and Quantize.match(only_user(step.result))
        if source is None or step is None or quantizer is None or rank not in (3, 4) or not is_large(norm.x):
            continue
        if not dtype_of(source.codes) == quantizer.dtype == torch.uint8:
            continue
        if (fitted := _gains(step, source, quantizer)) is None:
            continue
        codes, scales, shifts = (vector.reshape(along(0, rank)) for vector in fitted)
        weight = Weight.affine(qualified(module_path(norm.node), GAIN), codes, scales, None)
        bias = program.constant(shifts.flatten(), weight.bias_name)
        ones, zeros = [1] * (rank - 2), [0] * (rank - 2)
        arguments = (norm.x, store_weight(program, norm.node, weight), bias, ones, zeros, ones, False, zeros)
        program.replace(step.result, program.call(norm.node, aten.convolution.default, *arguments, len(codes)))


def _gains(step: ChannelStep, source: Dequantize, quantizer: Quantize) -> tuple[Tensor, Tensor, Tensor] | None:
    """Return each factor as the code and scale that change the output least, and the bias rounded to match."""
    factor, shift = (torch.as_tensor(part).double()[:, None] for part in (step.factor, step.shift))
    least_scale = (shift.abs() + quantizer.scale) / source.scale / LARGEST_BIAS * 2
    is_dead = factor.abs() / _CODES[-1] < least_scale
    scales = torch.where(is_dead, least_scale, factor.abs() / _CODES).float().double()
    codes, units = (factor / scales).round(), scales * source.scale
    biases = (shift / units).round() * units
    errors = ((biases - shift).abs() + (codes * scales - factor).abs() * source.scale * 255) / quantizer.scale
    # Under a large factor, few inputs land inside the output's range. If none of them moves, nothing does.
    rough = errors.amin(1) > _NEGLIGIBLE
    x = (torch.arange(256.0).double() - source.zero_point) * source.scale
    wanted, given = (
        _ops.quantize(gain[rough, :, None] * x + bias[rough, :, None], *quantizer.settings)
        for gain, bias in ((factor, shift), (codes * scales, biases))
    )
    errors[rough] *= (wanted != given).any(-1)
    error, best = errors.min(1, keepdim=True)
    if not error.max() <= _TOLERATED:
        return None
    return codes.gather(1, best).to(torch.int8), scales.gather(1, best).float(), biases.gather(1, best).float()


def drop_roundings_before_batch_norms(context: Context) -> None:
    """Let a batch norm fold, under `exact=False`. norm(dequantize(quantize(conv(x))))  ->  norm(conv(x))"""
    program = context.program
    for norm in context.views(FrozenBatchNorm) if context.may_change_roundings else ():
        source, step = Dequantize.match(norm.x), norm_step(program, norm)
        between = Quantize.match(source and source.codes)
        layer = WeightedLayer.match(between and between.x)
        if source is None or step is None or between is None or layer is None or layer.is_linear:
            continue
        after = _quantizer_after(step.result)
        if after is None or not all(map(only_user, (layer.node, between.node, source.node))):
            continue
        factor = torch.as_tensor(step.factor)
        if foldable_weight(program, layer) is None or not (factor.isfinite() & (factor > 0)).all():
            continue
        steps = math.ceil(float(factor.max()) * source.scale / 2 / after.scale) + 1
        if steps <= _MOST_STEPS and _only_rounds(between, source):
            norm.update(x=layer.node)
            program.prune(source.node)
            update_checkpoints(after.node, leeway=steps)
            context.note_inexact(norm.node, _DROPPED)


def _quantizer_after(result: fx.Node) -> Quantize | None:
    user = only_user(result)
    return Quantize.match(only_user(user) if calls(user, aten.relu.default) else user)


def _only_rounds(quantizer: Quantize, inverse: Dequantize) -> bool:
    """Tell whether the pair only rounds. A range from zero may stand for a ReLU, and a narrow one has been learnt."""
    is_inverse = (quantizer.scale, quantizer.zero_point) == (inverse.scale, inverse.zero_point)
    return is_inverse and quantizer.low < quantizer.zero_point < quantizer.high and quantizer.high - quantizer.low > 126
