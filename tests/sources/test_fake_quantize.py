"""QAT models that were never converted, and reference models."""

import copy

import pytest
import torch
from torch import nn
from torch.ao import quantization as tq
from torch.ao.quantization import quantize_fx
from torch.ao.quantization._learnable_fake_quantize import _LearnableFakeQuantize

import torch_onnx_q
from support import axes, exported, mlp
from torch_onnx_q import ExportError, ExportWarning

ACTIVATION = {"observer": tq.MovingAverageMinMaxObserver, "quant_min": 0, "quant_max": 255}
WEIGHT = {
    "observer": tq.MovingAveragePerChannelMinMaxObserver,
    "dtype": torch.qint8,
    "qscheme": torch.per_channel_symmetric,
}
QCONFIGS = {
    "fused": tq.get_default_qat_qconfig("x86"),
    "plain": tq.get_default_qat_qconfig("x86", version=0),
    "per_tensor": tq.get_default_qat_qconfig("qnnpack"),
    "four_bits": tq.QConfig(
        tq.FakeQuantize.with_args(quant_min=0, quant_max=15),
        tq.FakeQuantize.with_args(quant_min=-8, quant_max=7, **WEIGHT),
    ),
    "learnable": tq.QConfig(
        _LearnableFakeQuantize.with_args(**ACTIVATION),
        _LearnableFakeQuantize.with_args(quant_min=-128, quant_max=127, channel_len=8, **WEIGHT),
    ),
}


def prepared(qconfig, x):
    body = nn.Sequential(
        nn.Conv2d(4, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(72, 8)
    )
    nn.init.normal_(body[1].weight)  # Negative gains too.
    model = nn.Sequential(tq.QuantStub(), tq.fuse_modules_qat(body.train(), [["0", "1", "2"]]), tq.DeQuantStub())
    model.qconfig = qconfig
    tq.prepare_qat(model.train(), inplace=True)
    with torch.no_grad():
        model(x)
    return model.eval()


def frozen(model):
    for module in model.modules():
        if isinstance(module, _LearnableFakeQuantize):
            module.enable_param_learning()
    return model.apply(tq.disable_observer)


@pytest.mark.parametrize("name", QCONFIGS)
def test_weights_are_stored_as_integers_and_run_on_integer_kernels(name):
    x = torch.randn(8, 4, 8, 8)
    file = exported(frozen(prepared(QCONFIGS[name], x)), x, **axes(0))
    assert (file.float_kernels, file.largest_float()) == (0, 8)
    assert file.tensors["1.0.weight"].itemsize == 1
    assert file.median_db(lambda n: (2 * torch.randn(1 + n, 4, 8, 8),)) > 38


def test_disabled_fake_quantization_is_float():
    x = torch.randn(8, 4, 8, 8)
    for name in ("fused", "plain"):
        file = exported(frozen(prepared(QCONFIGS[name], x)).apply(tq.disable_fake_quant), x)
        assert not file.operators["QuantizeLinear"] and file.db(x) > 110


@pytest.mark.parametrize("name", ["fused", "plain", "learnable"])
def test_running_observers_are_refused_or_frozen_on_request(name):
    x = torch.randn(8, 4, 8, 8)
    model = prepared(QCONFIGS[name], x)
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ExportError, match=r"Observers are still on.*disable_observer"):
        exported(model, 5 * x)
    with torch_onnx_q.options(expose_state=False):
        file = exported(model, 5 * x, verify=True)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    frozen(model)
    assert file.db(x) > 38


@pytest.mark.parametrize("low, high", [(0, 15), (-128, 127), (-3, 3), (0, 1023), (-(2**15), 2**15 - 1)])
def test_ranges(low, high):
    class Fake(nn.Module):
        def forward(self, x):
            scales, zeros = torch.tensor([0.1, 0.03]), torch.tensor([1, 2], dtype=torch.int32)
            return torch.fake_quantize_per_tensor_affine(x, 0.1, 1, low, high), torch.fake_quantize_per_channel_affine(
                x, scales, zeros, 1, low, high
            )

    assert exported(Fake().eval(), torch.randn(50, 2)).db(torch.randn(50, 2) * 30) > 120


def test_fixed_parameters():
    x = torch.randn(4, 8)
    model = quantize_fx.prepare_qat_fx(
        nn.Sequential(nn.Linear(8, 8), nn.Sigmoid()), tq.get_default_qat_qconfig_mapping(), (x,)
    )
    model(x)
    file = exported(frozen(model.eval()), x)
    assert file.db(x) > 45 and file.kernels["QLinearSigmoid"] == 1


@pytest.mark.parametrize(
    "convert", [quantize_fx.convert_to_reference_fx, quantize_fx._convert_to_reference_decomposed_fx]
)
@pytest.mark.parametrize("qconfig", [tq.get_default_qconfig(), tq.default_dynamic_qconfig])
def test_reference_models(convert, qconfig):
    x = torch.randn(4, 32)
    model = quantize_fx.prepare_fx(mlp(), tq.QConfigMapping().set_global(qconfig), (x,))
    model(x)
    file = exported(convert(model).eval(), x, **axes(0))
    assert file.median_db(lambda n: (torch.randn(1 + n, 32),)) > 40
    assert file.float_kernels == 0 and file.largest_float() <= 64


def test_a_model_that_was_prepared_and_never_converted_says_so():
    x = torch.randn(4, 32)
    model = quantize_fx.prepare_fx(mlp(), tq.get_default_qconfig_mapping(), (x,))
    with pytest.warns(ExportWarning, match="never converted"):
        torch_onnx_q.export(model, x, verbose=False)
    assert model.activation_post_process_0.min_val == float("inf")
