"""This source supports the fake quantizers and observers of a torch.ao or PT2E model that is not yet converted."""

import functools

import torch
from torch import Tensor, nn

from torch_onnx_q import _ops, _upstream
from torch_onnx_q._errors import Unsupported
from torch_onnx_q._ops._affine import along
from torch_onnx_q._ops._elements import code_type
from torch_onnx_q._ops._weight import Weight
from torch_onnx_q._recording._table import Check, Table
from torch_onnx_q._recording._trace import current, untraced
from torch_onnx_q._recording._values import (
    Scalar,
    constant_of,
    dequantize_weight,
    from_codes,
    name_of,
    number,
    to_codes,
)
from torch_onnx_q._sources._source import Source
from torch_onnx_q._stand_in._adapter import ModuleCopy, Run
from torch_onnx_q._tensor_tools._kinds import derives_from

_HOMES = ("torch.ao.quantization", "torchao.quantization.pt2e")

TABLE = Table()
fake = functools.partial(TABLE.operator, exported_as="QDQ. A weight is stored as its codes", check=Check.CODES)


def fake_quantize(x: Tensor, scale: Scalar, zero_point: Scalar, low: int, high: int) -> Tensor:
    """Record fake quantization. The scale and zero point are numbers, or tensors of the rank of `x`."""
    trace, dtype = current(), code_type(low, high)
    real = list(map(constant_of, (x, scale, zero_point)))
    if x.dim() > 1 and all(value is not None for value in real):
        name = name_of(x)
        with untraced():
            values, scales, zero_points = (torch.as_tensor(value) for value in real)
            codes = _ops.quantize_blocks(values.float(), scales.float(), zero_points, low, high, dtype)
            weight = Weight.of(name, codes, scales.float(), zero_points)
        return dequantize_weight(weight).to(x.dtype)
    codes = to_codes(x, scale, zero_point, low, high, dtype)
    if not isinstance(scale, Tensor) and not isinstance(zero_point, Tensor) and real[0] is None:
        qparams = (scale, int(zero_point), dtype != torch.uint8)
        codes = _ops.checkpoint(codes, trace.position.checkpoint("out0", qparams).label())
    return from_codes(codes, scale, zero_point).to(x.dtype)


@fake("fake_quantize_per_tensor_affine")
def _per_tensor(x: Tensor, scale: Scalar, zero_point: Scalar, low: int, high: int) -> Tensor:
    return fake_quantize(x, number(scale), number(zero_point), low, high)


@fake("fake_quantize_per_channel_affine quantized_decomposed::fake_quant_per_channel")
def _per_channel(x: Tensor, scale: Tensor, zero_point: Tensor, axis: int, low: int, high: int) -> Tensor:
    scale, zero_point = scale.reshape(along(axis, x.dim())), zero_point.reshape(along(axis, x.dim()))
    if not zero_point.is_floating_point():
        return fake_quantize(x, scale, zero_point, low, high)
    return _fractional_zero_points(x, scale, zero_point, low, high)


def _fractional_zero_points(x: Tensor, scale: Tensor, zero_point: Tensor, low: int, high: int) -> Tensor:
    """Fake-quantize with float zero points, as embedding tables have. They are added before rounding."""
    trace = current()
    codes = (x * (1 / scale) + zero_point).round().clamp(low, high).to(code_type(low, high))
    real = trace.constant(codes)
    return _ops.dequantize_blocks(codes if real is None else trace.store(real, name_of(x)), scale, zero_point, None)


@fake("_fake_quantize_learnable_per_tensor_affine")
def _learnable(x: Tensor, scale: Tensor, zero_point: Tensor, low: int, high: int, gradient_factor: float) -> Tensor:
    return _per_tensor(x, scale, zero_point.round().clamp(low, high), low, high)


@fake("_fake_quantize_learnable_per_channel_affine")
def _learnable_channels(
    x: Tensor, scale: Tensor, zero_point: Tensor, axis: int, low: int, high: int, _: float
) -> Tensor:
    return _per_channel(x, scale, zero_point.round().clamp(low, high).int(), axis, low, high)


@fake("fused_moving_avg_obs_fake_quant")
def _fused(
    x: Tensor,
    observing: Tensor,
    enabled: Tensor,
    running_min: Tensor,
    running_max: Tensor,
    scale: Tensor,
    zero_point: Tensor,
    averaging: float,
    low: int,
    high: int,
    axis: int,
    is_per_channel: bool,
    is_symmetric: bool,
) -> Tensor:
    observing, enabled = number(observing), number(enabled)
    if isinstance(observing, Tensor) or isinstance(enabled, Tensor):
        raise Unsupported("It is switched on and off by a value computed at run time.")
    if observing:
        current().observing.append(current().position.module)
    if not enabled:
        return x
    if is_per_channel:
        return _per_channel(x, scale, zero_point, axis, low, high)
    return _per_tensor(x, scale, zero_point, low, high)


def _is_fake_quantizer(module: nn.Module | None) -> bool:
    return module is not None and "fake_quant_enabled" in _upstream.own_buffers(module)


def _waits_for_convert(module: nn.Module) -> bool:
    """Tell whether this is an observer that gathers statistics. Those that only mark a value as float do not."""

    def is_one_of(*names: str) -> bool:
        return any(derives_from(type(module), home, *names) for home in _HOMES)

    return is_one_of("ObserverBase") and not is_one_of("NoopObserver", "ReuseInputObserver")


def _switch_observer_off(copy: ModuleCopy, run: Run) -> None:
    buffers = _upstream.own_buffers(copy.twin)
    # A learnable quantizer has both switches, and reads only the second.
    deciding = "static_enabled" if "static_enabled" in buffers else "observer_enabled"
    for name in ("observer_enabled", "static_enabled"):
        switch = buffers.get(name)
        if switch is None or switch.is_meta:
            continue
        if name == deciding and switch.any():
            run.observing.append(copy.path)
        buffers[name] = torch.zeros_like(switch)


class FakeQuantize(Source):
    table = TABLE

    def is_quantized(self, module: nn.Module) -> bool:
        return _is_fake_quantizer(module) or _waits_for_convert(module)

    def holds_settings(self, module: nn.Module) -> bool:
        return _is_fake_quantizer(module)

    def adapt(self, copy: ModuleCopy, run: Run) -> None:
        if _is_fake_quantizer(copy.twin):
            _switch_observer_off(copy, run)
        if _waits_for_convert(copy.twin) and not _is_fake_quantizer(copy.parent):
            run.findings.warn(
                "An observer was never converted, so its layer is float. Call convert() first.", copy.path
            )
            vars(copy.twin)["forward"] = lambda x: x


SOURCE = FakeQuantize()
