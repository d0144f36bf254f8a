"""Graphs that ONNX Runtime's default optimizations would change, or that its kernels would refuse."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.ao import quantization as tq
from torchao import quantization as ao

import torch_onnx_q
from support import Net, dynamic, exported

IMAGE = torch.randn(2, 8, 10, 10, generator=torch.Generator().manual_seed(0))
REMOVABLE = {
    "nothing": lambda x: x,
    "pad": lambda x: F.pad(x, (1, 1, 1, 1)),
    "times_one": lambda x: x * 1.0,
    "one_times": lambda x: torch.tensor(1.0) * x,
    "plus_zero": lambda x: x + 0.0,
    "over_one": lambda x: x / 1.0,
}


def on_grid(x, scale=0.03, zero_point=128):
    return torch.quantize_per_tensor(x, scale, zero_point, torch.quint8).dequantize()


@pytest.mark.parametrize("between", REMOVABLE)
def test_a_float_layer_between_quantizers_stays_float(between):
    model = Net(lambda m, x: on_grid(m.conv(REMOVABLE[between](on_grid(x))), 0.01), conv=nn.Conv2d(8, 8, 3))
    model.conv.weight.data[0] *= 30
    file = exported(model, IMAGE)
    assert file.db(IMAGE) > 60 and not file.kernels["QLinearConv"]


@pytest.mark.parametrize("between", REMOVABLE)
def test_two_grids_in_a_row_stay_two(between):
    file = exported(Net(lambda m, x: on_grid(REMOVABLE[between](on_grid(x, 0.2)), 0.01, 100)), IMAGE)
    assert file.db(IMAGE) == 200 and file.kernels["QuantizeLinear"] + file.kernels["QLinearLeakyRelu"] == 2


def test_what_is_added_to_a_quantized_product_is_not_rounded():
    x, shift = torch.randn(6, 4), nn.Parameter(torch.randn(6))
    file = exported(Net(lambda m, x: on_grid(on_grid(x, 0.5) @ on_grid(x.t(), 0.5) + m.shift, 0.1), shift=shift), x)
    assert file.db(x) == 200 and not file.kernels["QGemm"]


@pytest.mark.parametrize("outputs, shape", [(1, [5]), (8, [1, 1, 8]), (8, [8])])
def test_what_is_added_to_a_layer_without_bias_broadcasts(outputs, shape):
    layers = {"fc": nn.Linear(32, outputs, bias=False), "shift": nn.Parameter(torch.randn(shape))}
    file = exported(dynamic(Net(lambda m, x: m.fc(x) + m.shift, **layers)), x := torch.randn(4, 32))
    assert file.db(x) > 100 and file.kernels["MatMulIntegerToFloat"] == 1 and file.kernels["Sum"] == (shape != [8])


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.max_pool2d(F.pad(on_grid(x), (1, 1, 1, 1)), 2),
        lambda x: F.max_pool2d(F.pad(torch.quantize_per_tensor(x, 0.03, 0, torch.quint8), (2, 2, 2, 2)), 2),
        lambda x: on_grid(F.interpolate(on_grid(x), scale_factor=2, mode="bicubic")),
    ],
    ids=["padded_pool", "padded_pool_of_codes", "bicubic"],
)
def test_padding_and_resizing_keep_their_values_when_they_are_fused(function):
    file = exported(Net(lambda m, x: function(x)), IMAGE)
    assert file.db(IMAGE) > 60 and file.kernels["Pad"] + file.kernels["Resize"] == 1


@pytest.mark.parametrize("width, group", [(96, 32), (128, 128), (48, 16)])
def test_a_table_with_an_odd_number_of_zero_points_per_row(width, group):
    model, indices = nn.Sequential(nn.Embedding(11, width)).eval(), torch.arange(11)
    config = ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(group), ao.MappingType.ASYMMETRIC)
    ao.quantize_(model, config, lambda module, _: isinstance(module, nn.Embedding))
    with torch_onnx_q.options(target="onnxruntime"):
        file = exported(model, indices, standard=False)
    assert file.db(indices) > 120 and file.kernels["GatherBlockQuantized"] == 1


@pytest.mark.parametrize("index", [-21, 20, 2**33])
def test_a_packed_table_stops_on_an_index_out_of_range(index):
    model = nn.Sequential(nn.Embedding(20, 64)).eval()
    ao.quantize_(model, ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32)), lambda module, _: module is model[0])
    with torch_onnx_q.options(target="onnxruntime"):
        file = exported(model, torch.tensor([1, 2]), standard=False)
    assert file.kernels["GatherBlockQuantized"] == 1 and file.db(torch.tensor([0, 19])) > 100
    with pytest.raises(Exception, match="out of"):
        file(torch.tensor([0, index]))


@pytest.mark.parametrize("scheme, kernel", [(torch.per_tensor_affine, "LSTM"), (None, "DynamicQuantizeLSTM")])
def test_only_symmetric_lstm_weights_reach_the_integer_kernel(scheme, kernel):
    lstm, x = nn.LSTM(16, 16), torch.randn(5, 2, 16)
    lstm.weight_ih_l0.data += 0.1
    observer = tq.MinMaxObserver.with_args(dtype=torch.qint8, qscheme=scheme or torch.per_tensor_symmetric)
    model = dynamic(Net(lambda m, x: m.lstm(x)[0], lstm=lstm), tq.default_dynamic_qconfig._replace(weight=observer))
    with torch_onnx_q.options(target="onnxruntime", exact=False):
        file = exported(model, x, standard=False)
    assert file.db(x) > 28 and file.kernels[kernel] == 1


@pytest.mark.parametrize("length, scale, is_fused", [(10, 0.12 / 255, 0), (1, 1 / 256, 0), (10, 1 / 256, 1)])
def test_a_softmax_is_fused_only_where_it_cannot_overflow(length, scale, is_fused):
    x = torch.randn(6, length) / 20
    file = exported(Net(lambda m, x: torch.quantize_per_tensor(on_grid(x).softmax(-1), scale, 0, torch.quint8)), x)
    assert file.steps(x) <= 1 and file.kernels["QLinearSoftmax"] == is_fused


def test_a_product_before_a_residual_and_a_norm_stays_on_integers():
    x = torch.randn(8, 8)
    file = exported(Net(lambda m, x: F.layer_norm(F.linear(on_grid(x), on_grid(x * 2)) + x, [8])), x)
    assert file.db(x) > 100 and file.float_kernels == 0


def test_the_indices_of_a_pool_in_ceil_mode():
    model = Net(lambda m, x: F.max_pool1d(on_grid(x), 2, 2, 1, ceil_mode=True, return_indices=True))
    assert exported(model, x := torch.randn(2, 3, 5)).db(x) == 200
