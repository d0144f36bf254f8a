"""One small model for each way to quantize that runtimes treat differently."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.ao import quantization as tq
from torch.ao.quantization import quantize_fx
from torchao import quantization as ao

import zoo

_SEVEN_BITS = {"quant_min": -64, "quant_max": 63}  # So that no CPU saturates.
_WEIGHTS = tq.PerChannelMinMaxObserver.with_args(dtype=torch.qint8, qscheme=torch.per_channel_symmetric, **_SEVEN_BITS)
SYMMETRIC = tq.QConfig(tq.MinMaxObserver.with_args(dtype=torch.quint8, qscheme=torch.per_tensor_symmetric), _WEIGHTS)
AFFINE = tq.QConfig(tq.MinMaxObserver, _WEIGHTS)


def _noise(*shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


IMAGES, ROWS, TOKENS = _noise(2, 3, 18, 18), _noise(4, 128), torch.tensor([[1, 7, 30, 63]])


def cnn() -> nn.Module:
    body = nn.Conv2d(3, 16, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(16, 32, 3), nn.ReLU6()
    return nn.Sequential(*body, nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(128, 32)).eval()


def mlp() -> nn.Module:
    return nn.Sequential(nn.Linear(128, 256), nn.ReLU(), nn.Linear(256, 128)).eval()


def static(model: nn.Module, x: Tensor, qconfig: Any) -> nn.Module:
    return zoo.fx_static(model, x, tq.QConfigMapping().set_global(qconfig))


@torch.no_grad()
def trained_for_quantization(model: nn.Module, x: Tensor, backend: str = "qnnpack") -> nn.Module:
    """Not converted, so still fake-quantized."""
    prepared = quantize_fx.prepare_qat_fx(model.train(), tq.get_default_qat_qconfig_mapping(backend), (x,))
    prepared(x)
    return prepared.eval().apply(tq.disable_observer)


@torch.no_grad()
def with_16_bit_activations(model: nn.Module, x: Tensor, low: int = 0, high: int = 2**16 - 1) -> nn.Module:
    """Of a Sequential. FX would leave such activations in float, so this is eager QAT."""
    fake = tq.FakeQuantize.with_args
    activations = fake(observer=tq.MinMaxObserver, quant_min=low, quant_max=high, dtype=torch.qint32)
    weights = fake(observer=_WEIGHTS, dtype=torch.qint8, qscheme=torch.per_channel_symmetric, **_SEVEN_BITS)
    wrapped = nn.Sequential()
    for layer in model.train().children():
        wrapped.extend([tq.QuantStub(), layer] if isinstance(layer, (nn.Conv2d, nn.Linear)) else [layer])
    wrapped.qconfig = tq.QConfig(activations, weights)
    prepared = tq.prepare_qat(wrapped)
    prepared(x)
    return prepared.eval().apply(tq.disable_observer)


def by_torchao(config: Any, model: nn.Module | None = None) -> nn.Module:
    model = mlp() if model is None else model
    ao.quantize_(model, config, lambda module, _: isinstance(module, (nn.Linear, nn.Embedding)))
    return model


def int4(model: nn.Module | None = None, **settings: Any) -> nn.Module:
    return by_torchao(ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32), **settings), model)


def nvfp4() -> nn.Module:
    from torchao.prototype.mx_formats import NVFP4WeightOnlyConfig

    return by_torchao(NVFP4WeightOnlyConfig())


class Float8Input(nn.Module):
    def __init__(self, scale: float | None, dtype: torch.dtype = torch.float8_e4m3fn) -> None:
        """Without a scale, each row gets its own."""
        super().__init__()
        self.scale, self.dtype = scale, dtype

    def forward(self, x: Tensor) -> Tensor:
        largest = torch.finfo(self.dtype).max
        scale = self.scale or x.abs().amax(-1, keepdim=True) / largest
        return (x / scale).clamp(-largest, largest).to(self.dtype).to(x.dtype) * scale


def with_float8_inputs(model: nn.Module, scale: float | None = 0.01) -> nn.Module:
    first, relu, second = model.children()
    return nn.Sequential(Float8Input(scale), first, relu, Float8Input(scale), second).eval()


def float8() -> nn.Module:
    return by_torchao(ao.Float8WeightOnlyConfig())


@dataclasses.dataclass(frozen=True)
class Flow:
    build: Callable[[], nn.Module]
    x: Tensor
    decibels: float  # The least that counts as agreement. Where activations are rounded, a few codes flip.
    exact: bool = True


FLOWS = {
    "Static, FX": Flow(lambda: static(cnn(), IMAGES, AFFINE), IMAGES, 30),
    "Static, FX, symmetric": Flow(lambda: static(cnn(), IMAGES, SYMMETRIC), IMAGES, 30),
    "Static, PT2E": Flow(lambda: zoo.pt2e(cnn(), IMAGES, zoo.quantizer("xnnpack")), IMAGES, 30),
    "QAT": Flow(lambda: trained_for_quantization(cnn(), IMAGES), IMAGES, 30),
    "16-bit activations": Flow(lambda: with_16_bit_activations(cnn(), IMAGES), IMAGES, 50),
    "Dynamic linear": Flow(lambda: tq.quantize_dynamic(mlp()), ROWS, 45),
    "Dynamic LSTM": Flow(lambda: tq.quantize_dynamic(zoo.Lstm(32).eval()), _noise(5, 2, 32), 40),
    "Dynamic, per token": Flow(lambda: by_torchao(ao.Int8DynamicActivationInt8WeightConfig()), ROWS, 45),
    "int8 weights": Flow(lambda: by_torchao(ao.Int8WeightOnlyConfig()), ROWS, 60),
    "int4 weights": Flow(int4, ROWS, 60),
    "int4 weights, `exact=False`": Flow(int4, ROWS, 35, exact=False),
    "int4 embedding": Flow(lambda: int4(nn.Sequential(nn.Embedding(64, 128)).eval()), TOKENS, 60),
    "FP8 weights": Flow(float8, ROWS, 60),
    "FP8 weights and activations": Flow(lambda: with_float8_inputs(float8()), ROWS, 40),
    "NVFP4 weights": Flow(nvfp4, ROWS, 60),
}
