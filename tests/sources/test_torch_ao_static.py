"""Static quantization: one row per operator, compared code for code with PyTorch's kernel."""

import json
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.ao import quantization as tq

import zoo
from support import ENGINES, Net, axes, exported, quantized, static, weight
from torch_onnx_q import ExportError, ExportWarning
from torch_onnx_q._sources.torch_ao import _kernel_faults

Q, aten = torch.ops.quantized, torch.ops.aten
OUT = (0.04171, 100)  # With no simple ratio to the inputs' scale, few results lie on a tie.
GAIN, SHIFT, INDEX = torch.linspace(0.5, 1.5, 4), torch.linspace(-1, 1, 4), torch.tensor([2, 0, 2])
NORM = (GAIN, SHIFT, SHIFT / 2, GAIN * 3, 1e-5, *OUT)


def assign(x):
    y = x.clone()
    y[0, 0], y[:, 1, 2], y[1] = 1.0, x[:, 3, 0], x[0].dequantize() / 3
    return y


def relu_through_a_view(x):
    y = x.clone()
    y[:, :2].relu_()
    return y


EXACT = {
    "moves": lambda x: (
        x.permute(0, 2, 3, 1).flatten(1, 2).unsqueeze(1).transpose(1, 2).squeeze(2).mT.contiguous().view(-1, 6)
    ),
    "split": lambda x: (*x.chunk(2, 1), *x.split([1, 3], 1), x.unbind(1)[2], x.narrow(2, 1, 3), x[..., ::2, None]),
    "index": lambda x: (x[:, INDEX], x.index_select(2, INDEX), x.select(1, -1), x.flip(1, 3), x.diagonal(0, 2, 3)),
    "grow": lambda x: (
        x.repeat(1, 2, 1, 1),
        x[:, :1].expand(-1, 3, -1, -1),
        x.repeat_interleave(2, 1),
        x.unfold(2, 2, 2),
    ),
    "shuffle": lambda x: (F.channel_shuffle(x, 2), F.pixel_shuffle(x, 2), F.pixel_unshuffle(x, 2)),
    "copies": lambda x: (
        x.detach().to("cpu"),
        F.dropout(x, 0.5, False),
        Q.dropout(x, *OUT, 0.5, False),
        x.clone().copy_(x.relu()),
    ),
    "relu": lambda x: (
        x.relu(),
        F.relu6(x),
        Q.relu6(x),
        F.hardtanh(x, -0.52, 1.0),
        x.clamp(max=0.3),
        Q.clamp(x, -1.0, 1.0),
    ),
    "in_place": lambda x: (lambda y: (F.relu(y, inplace=True), F.hardtanh(y, 0.2, 1.0, True), y)[2])(x.clone()),
    "view_in_place": relu_through_a_view,
    "assign": assign,
    "fill": lambda x: (
        x.masked_fill(x > 0.2, -1.0),
        x.clone().fill_(0.7),
        x.clone().index_put_((INDEX[1:2],), torch.tensor(1.0)),
    ),
    "max_pool": lambda x: (
        F.max_pool2d(x, 3, 2, 1, ceil_mode=True),
        F.max_pool1d(x[:, 0], 2),
        Q.max_pool2d(x, [2, 2], [1, 1], [0, 0], [2, 2], False),
    ),
    "max_pool3d": lambda x: F.max_pool3d(x.unsqueeze(1), 2),
    "extremes": lambda x: (x.max(), x.min(), x.max(1)[0], x.min(2, True).values, x.sort(-1)[0], x.topk(2, 1)[0]),
    "compare": lambda x: (x > 0.1, x <= x.flip(1), torch.eq(x, x.relu()), x != 0, x.ge(-1), torch.lt(x, 0)),
    "pad": lambda x: (F.pad(x, (1, 2), value=0.5), F.pad(x, (0, 1, -1, 0)), F.pad(x, (1, 1, 2, 0), mode="reflect")),
    "nearest": lambda x: (
        [F.interpolate(x, scale_factor=s) for s in (2, 1.5, 2.03, 1.03, 0.7)]
        + [F.interpolate(x, (7, 10), mode="nearest-exact")]
    ),
    "nearest3d": lambda x: F.interpolate(x.unsqueeze(1), size=(5, 9, 14)),
    "add_scalar": lambda x: (
        Q.add_scalar(x, 0.33),
        Q.add(0.5, x),
        Q.add_relu(x, -1.0),
        Q.add_scalar_relu(x, torch.tensor(0.2)),
    ),
    "mul_scalar": lambda x: (
        Q.mul_scalar(x, 0.3),
        Q.mul(x, -2.0),
        Q.mul(x, 0),
        Q.mul_relu(x, -0.5),
        Q.mul_scalar_relu(x, torch.tensor(3.0)),
    ),
    "codes": lambda x: (x.int_repr().int() + 1, torch._make_per_tensor_quantized_tensor(x.int_repr(), 0.1, 3).relu()),
    "questions": lambda x: (
        x.dequantize() * x.q_scale()
        + x.q_zero_point()
        + (x.is_quantized and "q" in str(x.dtype))
        + (x.qscheme() == torch.per_tensor_affine)
    ),
}
WITHIN_A_STEP = {
    "add": lambda x: (Q.add(x, x.flip(1), *OUT), Q.add_relu(x, x[:, :1], *OUT)),
    "mul": lambda x: (Q.mul(x, x[..., :1, :1].contiguous(), *OUT), Q.mul_relu(x, x.flip(2), *OUT)),
    "add_scalar_widens": lambda x: (Q.add_scalar(x, 20.0), Q.add_scalar(x, -20.0), Q.add_scalar_relu(x, 9.0)),
    "matmul": lambda x: Q.matmul(x, x.transpose(2, 3), 0.3, 100),
    "cat": lambda x: (
        Q.cat([x, x.sigmoid()], 1, *OUT),
        Q.cat_relu([x, x], 2, None, None),
        torch.cat([x, x.tanh()], 1),
        torch.stack([x.tanh(), x], 1),
    ),
    "batch_norm": lambda x: (
        Q.batch_norm(x, *NORM),
        Q.batch_norm2d_relu(x, *NORM),
        Q.batch_norm1d(x[..., 0], *NORM),
        Q.batch_norm3d(x[..., None], *NORM),
        torch.quantized_batch_norm(x, *NORM),
    ),
    "layer_norm": lambda x: (
        Q.layer_norm(x, [6, 6], None, None, 1e-5, *OUT),
        Q.layer_norm(x[..., :4], [4], GAIN, SHIFT, 1e-5, *OUT),
    ),
    "group_norm": lambda x: (Q.group_norm(x, 2, GAIN, SHIFT, 1e-5, *OUT), Q.instance_norm(x, None, None, 1e-5, *OUT)),
    "hardswish": lambda x: Q.hardswish(x, *OUT),
    "elu": lambda x: (Q.elu(x, *OUT, 0.7), Q.elu(x, *OUT, 0.7, 1.2, 0.5), Q.celu(x, *OUT, 1.5)),
    "leaky_relu": lambda x: (Q.leaky_relu(x, 0.2, False, *OUT), F.leaky_relu(x, 0.3171)),  # 0.3 makes ties.
    "leaky_relu_in_place": lambda x: (lambda y: (Q.leaky_relu(y, 0.2, True, *OUT), y))(x.clone()),
    "sigmoid": lambda x: (Q.sigmoid(x, 0.01, 3), x.sigmoid(), F.hardsigmoid(x), torch.tanh(x)),
    "softmax": lambda x: (Q.softmax(x, 1, 1 / 256, 0), Q.softmax(x, -1, 0.01, 5)),
    "gelu": lambda x: (F.gelu(x), F.gelu(x, approximate="tanh")),
    "threshold": lambda x: (F.threshold(x, 0.12, -1.0), Q.threshold(x, 0.12, 2.0)),
    "prelu": lambda x: Q.prelu(
        x, torch.quantize_per_tensor(SHIFT, 0.008, 0 if x.dtype == torch.qint8 else 128, x.dtype), *OUT
    ),
    "average": lambda x: (
        F.avg_pool2d(x, 3, 2, 1, count_include_pad=False),
        F.avg_pool2d(x, 2, divisor_override=3),
        F.avg_pool1d(x[:, 0], 2),
        F.avg_pool3d(x[:, None], 2),
    ),
    "average_ceil": lambda x: (
        F.avg_pool2d(x, 3, 2, 1, True),
        F.avg_pool2d(x, 3, 2, 0, True),
        F.avg_pool2d(x, 3, 2, 1, True, False),
    ),
    "adaptive": lambda x: (
        F.adaptive_avg_pool2d(x, 1),
        F.adaptive_avg_pool2d(x, (2, 3)),
        F.adaptive_avg_pool2d(x, 4),
        F.adaptive_avg_pool3d(x[:, None], 2),
    ),
    "mean": lambda x: (x.mean((2, 3)), x.mean(1, keepdim=True), x.mean(), x.std(-1)),
    "bilinear": lambda x: (
        F.interpolate(x, scale_factor=2, mode="bilinear"),
        F.interpolate(x, (5, 9), mode="bilinear", align_corners=True),
        F.interpolate(x, 3, mode="area"),
    ),
    "grid_sample": lambda x: F.grid_sample(x, x.dequantize()[:, :2].permute(0, 2, 3, 1) / 4, align_corners=True),
    "per_channel": lambda x: torch.quantize_per_channel(
        x.dequantize(), GAIN / 29.37, torch.tensor([5, 60, 7, 90]), 1, x.dtype
    ),
    "dynamic": lambda x: torch.quantize_per_tensor_dynamic(x.dequantize().exp() - 2, x.dtype, True).relu().int_repr(),
    "run_time_parameters": lambda x: Q.add(
        y := torch.quantize_per_tensor(x.dequantize(), x.dequantize().max() / 99.37, torch.tensor(9), x.dtype),
        y.flip(1),
        *OUT,
    ),
}
# The share of codes that may be a step off where results often lie halfway between two. Elsewhere it is 2%.
ON_TIES = {
    "average": 0.3,
    "average_ceil": 0.3,
    "adaptive": 0.3,
    "bilinear": 0.3,
    "grid_sample": 0.1,
    "mean": 0.3,
    "add_scalar_widens": 0.1,
}
UINT8_ONLY = {"grid_sample", "shuffle"}


def parameters_of(output):
    return {
        entry.key: json.loads(entry.value) for entry in output.metadata_props if entry.key in ("scale", "zero_point")
    }


@pytest.mark.parametrize("dtype, zero_point", [(torch.quint8, 110), (torch.qint8, -5)])
@pytest.mark.parametrize("name", [*EXACT, *WITHIN_A_STEP])
@pytest.mark.filterwarnings("ignore:PyTorch's add_scalar_relu skips")
@pytest.mark.filterwarnings("ignore:PyTorch's quantized PReLU")
def test_operator(name, dtype, zero_point):
    if name in UINT8_ONLY and dtype != torch.quint8:
        dtype, zero_point = torch.quint8, 0
    function = EXACT.get(name) or WITHIN_A_STEP[name]
    make = lambda batch: quantized(batch, 4, 6, 6, zero_point=zero_point, dtype=dtype)
    file = exported(Net(lambda m, x: function(x)), make(2), **axes(0))
    x = make(3)
    if name == "questions":
        assert file.db(x) > 120
    else:
        assert file.steps(x) <= (name not in EXACT)
        assert file.share_off(x) <= ON_TIES.get(name, 0.02)
    for output, expected in zip(file.proto.graph.output, torch.utils._pytree.tree_leaves(function(x))):
        if expected.is_quantized and expected.qscheme() == torch.per_tensor_affine:
            assert parameters_of(output) == {
                "scale": pytest.approx(expected.q_scale()),
                "zero_point": expected.q_zero_point(),
            }
    assert parameters_of(file.proto.graph.input[0]) == {"scale": 0.05, "zero_point": zero_point}


@pytest.mark.parametrize("name", ["moves", "split", "relu", "in_place", "max_pool", "pad"])
def test_codes_are_not_dequantized_to_be_moved_or_clipped(name):
    file = exported(Net(lambda m, x: EXACT[name](x)), quantized(2, 4, 6, 6))
    assert not file.operators.keys() & {"DequantizeLinear", "QuantizeLinear"}


def test_one_dimensional_layers_take_any_length():
    layers = (
        nn.Conv1d(4, 4, 3, padding=1, padding_mode="reflect"),
        nn.MaxPool1d(2),
        nn.AvgPool1d(2, 1, 1),
        nn.AdaptiveAvgPool1d(2),
    )
    model, x = static(nn.Sequential(*layers), torch.randn(2, 4, 9)), quantized(2, 4, 9, scale=0.03, zero_point=64)
    assert (
        exported(model.module, x, **axes(0, 2)).steps(quantized(1, 4, 14, scale=0.03, zero_point=64)) <= 2
    )  # Three roundings.


def test_attention_spelled_out_in_fx_mode():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.qkv, self.out = nn.Linear(16, 48), nn.Linear(16, 16)

        def forward(self, x):
            q, k, v = self.qkv(x).reshape(x.size(0), -1, 3, 2, 8).permute(2, 0, 3, 1, 4).unbind(0)
            weights = torch.matmul(q, k.transpose(-1, -2)).softmax(-1)
            return x + self.out(torch.matmul(weights, v).transpose(1, 2).flatten(2))

    x = torch.randn(2, 5, 16)
    assert exported(zoo.fx_static(Block().eval(), x), x, **axes(0, 1)).db(x[:1, :3]) > 30


def test_qint32():
    function = lambda m, x: Q.add(y := torch.quantize_per_tensor(x, 1e-3, 7, torch.qint32).relu(), y.t(), 2e-3, -4)
    assert exported(Net(function), torch.randn(4, 4)).steps(torch.randn(4, 4) * 100) <= 1


def test_per_channel_codes_keep_their_parameters_when_moved():
    model = Net(lambda m, x: (x[:, 1:3].dequantize(), x.select(1, 2).dequantize(), x.q_per_channel_scales().float()))
    make = lambda: torch.quantize_per_channel(
        torch.randn(2, 4, 3), GAIN / 30, torch.tensor([1, 50, 90, 9]), 1, torch.quint8
    )
    assert exported(model, make()).db(make()) > 120


def test_quantized_parameters_and_buffers():
    model = Net(
        lambda m, x: (Q.add(x, m.shift, *OUT), m.table[1:], m.table.q_scale() * x.dequantize()), shift=quantized(4)
    )
    model.register_buffer("table", quantized(3, 4))
    file = exported(model, quantized(2, 4))
    assert file.steps(quantized(2, 4)) <= 1 and file.tensors["shift"].dtype == np.uint8


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("relu, per_channel, groups", [("", False, 1), ("_relu", True, 2)])
def test_convolutions(engine, rank, relu, per_channel, groups):
    torch.backends.quantized.engine = engine
    if (engine, rank) == ("qnnpack", 3):
        x = torch.randn(1, 2, 3, 3, 3)
        with pytest.raises(ExportError, match="cannot unpack its weight"):
            exported(static(nn.Conv3d(2, 2, 1), x), x)
        return
    kernel = weight(6, 4 // groups, *[3] * rank, per_channel=per_channel)
    packed = getattr(Q, f"conv{rank}d_prepack")(kernel, torch.randn(6), [2] * rank, [1] * rank, [1] * rank, groups)
    model = Net(lambda m, x: getattr(Q, f"conv{rank}d{relu}")(x, m.packed, *OUT), packed=packed)
    file = exported(model, quantized(2, 4, *[7] * rank), **axes(0, 2))
    assert file.steps(quantized(3, 4, 9, *[7] * (rank - 1))) <= 1
    assert (file.kernels["QLinearConv"], file.float_kernels) == (1, 0)


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_transposed_convolutions(rank):
    packed = getattr(Q, f"conv_transpose{rank}d_prepack")(
        weight(4, 3, *[3] * rank), torch.randn(6), [2] * rank, [1] * rank, [1] * rank, [1] * rank, 2
    )
    file = exported(
        Net(lambda m, x: getattr(Q, f"conv_transpose{rank}d")(x, m.packed, *OUT), packed=packed),
        quantized(2, 4, *[4] * rank),
    )
    assert file.steps(quantized(2, 4, *[4] * rank)) <= 1 and file.largest_float() == 6


@pytest.mark.parametrize("batch, fault", [(2, "second sample"), (1, "second call")])
def test_a_transposed_kernel_that_is_right_only_at_first_is_refused(batch, fault, monkeypatch):
    calls = []

    def kernel(*args):
        calls.append(y := Q.conv_transpose2d(*args))
        wrong = y.dequantize()
        wrong[1 if fault == "second sample" else len(calls) % 2 :] = 0
        return torch.quantize_per_tensor(wrong, y.q_scale(), y.q_zero_point(), y.dtype)

    packed = Q.conv_transpose2d_prepack(weight(4, 3, 3, 3), None, [2, 2], [1, 1], [1, 1], [1, 1], 2)
    model, x = Net(lambda m, x: Q.conv_transpose2d(x, m.packed, *OUT), packed=packed), quantized(batch, 4, 4, 4)
    assert exported(model, x).steps(x) <= 1
    faulty = types.SimpleNamespace(conv_transpose2d=kernel, conv_transpose2d_prepack=Q.conv_transpose2d_prepack)
    monkeypatch.setattr(_kernel_faults, "quantized", faulty)
    with pytest.raises(ExportError, match="own kernel returns wrong values"):
        exported(model, x)


def test_a_transposed_weight_that_pytorch_unpacks_wrongly_is_refused(monkeypatch):
    packed = Q.conv_transpose2d_prepack(weight(4, 3, 3, 3), None, [2, 2], [1, 1], [1, 1], [1, 1], 2)
    other = Q.conv_transpose2d_prepack(weight(4, 3, 3, 3), None, [2, 2], [1, 1], [1, 1], [1, 1], 2)

    def kernel(x, real, *output):
        is_the_models = real.unpack()[0].equal(packed.unpack()[0])
        return Q.conv_transpose2d(x, other if is_the_models else real, *output)

    faulty = types.SimpleNamespace(conv_transpose2d=kernel, conv_transpose2d_prepack=Q.conv_transpose2d_prepack)
    monkeypatch.setattr(_kernel_faults, "quantized", faulty)
    with pytest.raises(ExportError, match="unpacks other values than this layer's weight"):
        exported(Net(lambda m, x: Q.conv_transpose2d(x, m.packed, *OUT), packed=packed), quantized(2, 4, 4, 4))


LINEAR_FORMS = {
    "linear": ("x86", lambda x, p: Q.linear(x, p, *OUT)),
    "relu": ("qnnpack", lambda x, p: Q.linear_relu(x, p, *OUT)),
    "tanh": ("onednn", lambda x, p: Q.linear_tanh(x, p, 1 / 128, 128)),
    "leaky_relu": ("onednn", lambda x, p: Q.linear_leaky_relu(x, p, *OUT, 0.1)),
    "float_output": (
        "fbgemm",
        lambda x, p: Q.linear_with_input_q_dq_qweight_dq_relu_output_fp32(x.dequantize(), 0.07, 60, p),
    ),
}


@pytest.mark.parametrize("name", LINEAR_FORMS)
@pytest.mark.parametrize("leading", [(), (3,)])
def test_linear(name, leading):
    torch.backends.quantized.engine, function = LINEAR_FORMS[name]
    model = Net(
        lambda m, x: function(x, m.packed), packed=Q.linear_prepack(weight(8, 16, per_channel=True), torch.randn(8))
    )
    file = exported(model, quantized(2, *leading, 16), **axes(0))
    x = quantized(5, *leading, 16)
    assert file.db(x) > 110 if name == "float_output" else file.steps(x) <= 1
    assert file.float_kernels == 0


@pytest.mark.parametrize("name", ["conv2d_add", "conv2d_add_relu"])
def test_convolution_with_addition(name):
    torch.backends.quantized.engine = "onednn"
    packed = Q.conv2d_prepack(weight(16, 16, 3, 3), torch.randn(16), [1, 1], [1, 1], [1, 1], 1)
    file = exported(
        Net(lambda m, x: getattr(Q, name)(x, x.flip(1), m.packed, 0.08, 100), packed=packed), quantized(2, 16, 5, 5)
    )
    assert file.steps(quantized(2, 16, 5, 5)) <= 1 and file.float_kernels == 0


@pytest.mark.parametrize(
    "layer, shape", [(lambda: nn.Conv2d(8, 8, 3), (2, 8, 6, 6)), (lambda: nn.Linear(8, 8), (9, 8))]
)
def test_a_dead_channels_bias_does_not_overflow(layer, shape):
    layer, x = layer(), torch.randn(shape)
    layer.weight.data[3] *= 1e-9
    layer.bias.data[3] = 20.0
    model = static(
        layer, x, tq.QConfig(tq.MinMaxObserver.with_args(reduce_range=True), tq.default_per_channel_weight_observer)
    )
    file = exported(model.module.eval(), model.quant(x))
    assert file.steps(model.quant(x)) <= 1 and file.float_kernels == 0


def test_back_to_back_quantizers_are_not_merged():
    def function(m, x):
        for scale, zero_point in ((0.3, 10), (0.02, 128), (0.07, 100)):
            x = torch.quantize_per_tensor(x, scale, zero_point, torch.quint8).dequantize().t()
        return x

    assert exported(Net(function), torch.randn(8, 8)).db(torch.randn(8, 8)) > 120


@pytest.mark.parametrize(
    "layer, shape",
    [(nn.Conv2d(4, 4, 3), (1, 4, 8, 8)), (nn.Linear(8, 8), (9, 8)), (nn.ConvTranspose2d(4, 4, 3), (1, 4, 4, 4))],
)
def test_a_float_layer_between_quantizers_stays_float(layer, shape):
    model = Net(lambda m, x: torch.quantize_per_tensor(m.layer(x.dequantize()), 0.004, 128, torch.quint8), layer=layer)
    ((expected, actual),) = exported(model, quantized(*shape)).pairs(quantized(*shape))
    assert (expected != actual).mean() < 0.02


def test_static_lstm_and_attention():
    x = torch.randn(3, 2, 8)
    lstm = static(Net(lambda m, x: m.lstm(x)[0], lstm=nn.LSTM(8, 8, bidirectional=True)), x)
    attention = static(Net(lambda m, x: m.attend(x, x, x)[0], attend=nn.MultiheadAttention(8, 2, add_bias_kv=True)), x)
    assert exported(lstm, x).db(x) > 28 and exported(lstm, x).float_kernels == 0
    assert exported(attention, x, **axes(0)).db(x[:2]) > 30


def test_a_view_that_only_channels_last_allows():
    x = torch.randn(2, 3, 5, 5)
    model = static(nn.Conv2d(3, 4, 3), x)
    assert exported(Net(lambda m, x: m.body(x).permute(0, 2, 3, 1).view(-1, 4), body=model), x).db(x) > 40


def test_static_dynamic_and_float_parts_in_fx_mode():
    mapping = (
        tq.get_default_qconfig_mapping().set_module_name("2", tq.default_dynamic_qconfig).set_module_name("3", None)
    )
    x = torch.randn(4, 16)
    file = exported(
        zoo.fx_static(
            nn.Sequential(nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 16), nn.Linear(16, 4)).eval(), x, mapping
        ),
        x,
    )
    assert (file.kernels["QGemm"], file.kernels["MatMulIntegerToFloat"], file.float_kernels) == (1, 1, 1)
    assert file.db(x) > 40


class TestQnnpack:
    @pytest.fixture(autouse=True)
    def engine(self):
        torch.backends.quantized.engine = "qnnpack"

    def test_a_scrambling_kernel_is_refused(self):
        x = torch.randn(2, 3, 6, 6)
        with pytest.raises(ExportError, match=r"(?s)module 'module\.1'.*qnnpack kernel returns wrong values"):
            exported(static(nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU6()), x), x)
        assert (
            exported(static(nn.Sequential(nn.Conv2d(3, 4, 3), Net(lambda m, y: y.contiguous()), nn.ReLU6()), x), x).db(
                x
            )
            > 40
        )

    def test_per_channel_transposed_convolution(self):
        codes = torch.quantize_per_channel(
            torch.randn(4, 3, 3, 3) / 9, torch.tensor([0.002, 0.003, 0.004]), torch.zeros(3).long(), 1, torch.qint8
        )
        packed = Q.conv_transpose2d_prepack(codes, None, [1, 1], [0, 0], [0, 0], [1, 1], 1)
        model = Net(lambda m, x: Q.conv_transpose2d(x, m.packed, *OUT), packed=packed)
        assert exported(model, quantized(1, 4, 5, 5)).steps(quantized(1, 4, 5, 5)) <= 1

    def test_ignored_settings_are_ignored_aloud(self):
        with pytest.warns(ExportWarning, match="ignores count_include_pad"):
            file = exported(Net(lambda m, x: F.avg_pool2d(x, 3, 1, 1, count_include_pad=False)), quantized(1, 2, 5, 5))
        assert file.steps(quantized(1, 2, 5, 5)) <= 1


def test_a_float_tensor_that_takes_a_quantized_ones_shape():
    def function(m, x):
        values = x.dequantize().flatten().sin()
        return values.view_as(x).relu(), values.reshape_as(x), values[:6].expand_as(x)

    assert exported(Net(function), quantized(4, 6)).db(quantized(4, 6)) > 120
