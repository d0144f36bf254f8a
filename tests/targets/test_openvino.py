"""OpenVINO's CPU plugin."""

import functools
import re

import onnx
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torchao import quantization as ao

import flows
import measuring
import runtimes
import torch_onnx_q
import zoo
from compiled import agreement, written
from flows import ROWS, TOKENS, int4
from support import Net, axes, cnn, dynamic, mlp, static

pytestmark = pytest.mark.runtimes
IMAGE = torch.randn(4, 3, 16, 16, generator=torch.Generator().manual_seed(0))


def run(model, x, path, **options):
    with torch_onnx_q.options(target="openvino", **options):
        torch_onnx_q.export(model, x, path, verbose=False, **axes(0))
    compiled = measuring.compile_for_openvino(path, 1)
    precisions = [
        node.get_input_element_type(0).get_type_name()
        for node in compiled.get_runtime_model().get_ordered_ops()
        if node.get_rt_info()["layerType"].astype(str) in ("Convolution", "FullyConnected")
    ]
    return measuring.sqnr(model(x).detach().numpy(), compiled([x.numpy()])[0]), precisions


def test_a_static_cnn_runs_on_int8_kernels(path):
    agreement, precisions = run(static(cnn(), IMAGE), IMAGE, path)
    assert agreement > 35 and len(precisions) == 3 and set(precisions) <= {"u8", "i8"}


@pytest.mark.parametrize("uint8_weights", [None, True])
def test_full_range_codes_do_not_saturate(uint8_weights, path):
    model = zoo.pt2e(cnn(), IMAGE, zoo.quantizer("xnnpack"))
    assert run(model, IMAGE, path, uint8_weights=uint8_weights)[0] > 35


@pytest.mark.parametrize("build, x", [(cnn, IMAGE), (mlp, torch.randn(4, 32)), (mlp, torch.randn(4, 5, 32))])
def test_full_range_codes_run_on_integer_kernels_that_its_defaults_leave_alone(build, x, path, monkeypatch):
    import openvino

    model = zoo.pt2e(build(), x, zoo.quantizer("xnnpack"))
    assert set(run(model, x, path)[1]) == {"u8"}
    by_default = openvino.Core().compile_model(path, "CPU")([x.numpy()])[0]
    assert measuring.sqnr(model(x).numpy(), by_default) > 50
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "AVX2")  # Its child process then runs the kernels that can saturate.
    assert torch_onnx_q.verify(model, path, [(x,)]).ok


def test_a_layer_after_one_that_is_always_zero(path):
    dead = nn.Conv2d(3, 16, 1)
    nn.init.constant_(dead.bias, -10)
    fused = torch.ao.quantization.fuse_modules(nn.Sequential(dead, nn.ReLU()).eval(), ["0", "1"])
    model = static(nn.Sequential(fused, nn.Conv2d(16, 16, 3), nn.Sigmoid()), IMAGE)
    assert model.module[0][0].scale < 2e-7 and run(model, IMAGE, path)[0] > 35


def test_padding_that_an_average_counts(path):
    model = static(nn.AvgPool2d(3, 2, 1), IMAGE)
    with torch_onnx_q.options(target="openvino"):
        torch_onnx_q.export(model, IMAGE, path, verbose=False)
    (actual,) = measuring.compile_for_openvino(path, 1)([IMAGE.numpy()]).values()
    assert abs(model(IMAGE).numpy() - actual).max() < 1.01 * float(model.quant.scale)


def test_a_dynamic_transformer(path):
    model, x = dynamic(nn.TransformerEncoderLayer(32, 2, 64)), torch.randn(4, 2, 32)
    assert run(model, x, path)[0] > 100 and run(model, x, path, exact=False)[0] > 35


@pytest.mark.parametrize("dtype", [torch.int4, torch.int2])
def test_packed_weights(dtype, path):
    ao.quantize_(model := mlp(), ao.IntxWeightOnlyConfig(dtype, ao.PerGroup(32)))
    assert run(model, torch.randn(4, 32), path)[0] > 100


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
@pytest.mark.parametrize("dtype, least", [(torch.qint8, 30), (torch.float16, 100)])
def test_two_directions_on_one_input(kind, dtype, least, path):
    model = dynamic(Net(lambda m, x: m.rnn(x)[0], rnn=kind(16, 16, bidirectional=True)), dtype=dtype)
    assert run(model, torch.randn(5, 2, 16), path, exact=False)[0] > least


def test_the_speech_model(path):
    x = torch.randn(1, 3840)
    assert run(zoo.fx_dynamic(zoo.SpeechModel().eval(), (x,)), x, path)[0] > 37


def kernel_weights(path):
    """The types in which its matrix kernels hold their weights."""
    nodes = measuring.compile_for_openvino(path, 1).get_runtime_model().get_ordered_ops()
    kernels = [node for node in nodes if node.get_rt_info()["layerType"].astype(str) == "FullyConnected"]
    return [node.get_input_element_type(1).get_type_name() for node in kernels]


NARROW = {
    "int4": (int4, "i4"),
    "int4 with zero points": (lambda: int4(mapping_type=ao.MappingType.ASYMMETRIC), "u4"),
    "int8": (lambda: flows.by_torchao(ao.Int8WeightOnlyConfig()), "i8"),
    "int8 with zero points": (
        lambda: flows.by_torchao(ao.IntxWeightOnlyConfig(torch.int8, ao.PerAxis(0), ao.MappingType.ASYMMETRIC)),
        "i8",
    ),
    "float4": (flows.nvfp4, "f4e2m1"),
}


def with_static_inputs(dtype, scheme):
    tq = torch.ao.quantization
    observer = tq.PerChannelMinMaxObserver if scheme == torch.per_channel_affine else tq.MinMaxObserver
    limits = {"quant_min": torch.iinfo(dtype).min, "quant_max": torch.iinfo(dtype).max}
    weight = tq.FakeQuantize.with_args(observer=observer, dtype=dtype, qscheme=scheme, **limits)
    model = nn.Sequential(tq.QuantStub(), flows.mlp()).train()
    model.qconfig = tq.QConfig(activation=tq.default_fake_quant, weight=weight)
    tq.prepare_qat(model, inplace=True)(ROWS)
    return model.apply(tq.disable_observer).eval()


STAYING_IN_FLOAT = {
    **{name: build for name, (build, _) in NARROW.items()},
    "int8 in groups": lambda: flows.by_torchao(ao.IntxWeightOnlyConfig(torch.int8, ao.PerGroup(32))),
    "one scale": lambda: dynamic(flows.mlp()),
    "static, int8 with zero points": lambda: with_static_inputs(torch.qint8, torch.per_channel_affine),
    "static, uint8 with zero points": lambda: with_static_inputs(torch.quint8, torch.per_tensor_affine),
    "static, made uint8": lambda: zoo.pt2e(flows.mlp(), ROWS, zoo.quantizer("xnnpack")),
    "int8 in groups with zero points": lambda: flows.by_torchao(
        ao.IntxWeightOnlyConfig(torch.int8, ao.PerGroup(32), ao.MappingType.ASYMMETRIC)
    ),
    "int4 beside quantized activations": lambda: flows.by_torchao(
        ao.Int8DynamicActivationIntxWeightConfig(torch.int4, ao.PerGroup(32), ao.MappingType.ASYMMETRIC)
    ),
    "16-bit activations": lambda: flows.with_16_bit_activations(flows.mlp(), ROWS),
}


@pytest.mark.parametrize(
    ("name", "opset"),
    [*((name, None) for name in STAYING_IN_FLOAT), *((name, 18) for name in STAYING_IN_FLOAT if "static" in name)],
)
def test_its_default_settings_round_no_input_to_int8(name, opset, path, monkeypatch):
    """They would on a CPU with VNNI."""
    import openvino

    model = STAYING_IN_FLOAT[name]()
    with torch_onnx_q.options(target="openvino", uint8_weights=True if name == "static, made uint8" else None):
        torch_onnx_q.export(model, (ROWS,), path, opset_version=opset, verbose=False)
    by_default = openvino.Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})([ROWS.numpy()])[0]
    assert measuring.sqnr(model(ROWS).detach().numpy(), by_default) > 70 and "f32" not in kernel_weights(path)
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "AVX2")  # No layer may land on a kernel that saturates.
    result = torch_onnx_q.verify(model, path, [(ROWS,)])
    assert result.ok and "0 of 2 run on integer kernels" in result.verdict()


@pytest.mark.parametrize("mapping", [ao.MappingType.SYMMETRIC, ao.MappingType.ASYMMETRIC])
def test_nor_do_they_in_a_float16_model(mapping, path):
    import openvino

    model, x = int4(flows.mlp().half(), mapping_type=mapping), ROWS.half()
    written(model, x, path, "openvino")
    by_default = openvino.Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})([x.numpy()])[0]
    assert measuring.sqnr(model(x).detach().numpy(), by_default) > 55 and set(kernel_weights(path)) <= {"i4", "u4"}


@pytest.mark.parametrize("name", NARROW)
def test_weights_stay_compressed(name, path):
    build, element = NARROW[name]
    model = build()
    result = written(model, ROWS, path, "openvino", **axes(0))
    assert result.runtimes[-1].startswith("OpenVINO") and "0 of 2 run on integer kernels" in result.verdict()
    assert kernel_weights(path) == [element] * 2 and agreement(runtimes.in_openvino, model, ROWS, path) > 100


@pytest.mark.parametrize("zero_point, element, stored", [(8, "i4", 0), (7, "u4", 1)])
def test_unsigned_codes_around_their_middle_lose_their_zero_points(zero_point, element, stored, path):
    def forward(m, x):
        weight = torch.fake_quantize_per_channel_affine(m.fc.weight, scales, zero_points, 0, 0, 15)
        return nn.functional.linear(x, weight)

    scales, zero_points = torch.linspace(0.01, 0.02, 32), torch.full([32], zero_point, dtype=torch.int32)
    model = Net(forward, fc=nn.Linear(ROWS.shape[-1], 32)).eval()
    written(model, ROWS, path, "openvino")
    assert sum(tensor.name.endswith("zero_point") for tensor in onnx.load(path).graph.initializer) == stored
    assert kernel_weights(path) == [element] and agreement(runtimes.in_openvino, model, ROWS, path) > 100


@pytest.mark.parametrize("low, high", [(-8, 7), (-128, 127), (0, 255)])
def test_a_scale_for_each_input(low, high, path):
    def forward(m, x):
        return F.linear(x, torch.fake_quantize_per_channel_affine(m.fc.weight, scales, zero_points, 1, low, high))

    width = ROWS.shape[-1]
    scales, zero_points = torch.linspace(0.001, 0.02, width), torch.zeros(width, dtype=torch.int32)
    model = Net(forward, fc=nn.Linear(width, width)).eval()
    written(model, ROWS, path, "openvino")
    assert kernel_weights(path) == ["f32"] and agreement(runtimes.in_openvino, model, ROWS, path) > 100


def test_equal_codes_in_groups_of_two_sizes(path):
    model = nn.Sequential(nn.Linear(128, 128), nn.Linear(128, 128)).eval()
    codes = torch.randint(-7, 8, (128, 128)).index_fill(1, torch.arange(0, 128, 16), 7)
    for layer, groups in zip(model, (ao.PerGroup(32), ao.PerAxis(0))):
        layer.weight.data = codes / 70
        ao.quantize_(layer, ao.IntxWeightOnlyConfig(torch.int4, groups))
    assert model[0].weight.qdata.equal(model[1].weight.qdata)
    written(model, ROWS, path, "openvino")
    assert kernel_weights(path) == ["i4"] * 2 and agreement(runtimes.in_openvino, model, ROWS, path) > 100


def test_signed_codes_that_all_lie_far_below_their_zero_point(path):
    """Moved up, they fit 4 bits, and the zero point does not."""

    def forward(m, x):
        return nn.functional.linear(x, torch.fake_quantize_per_tensor_affine(m.fc.weight, 0.01, 100, -128, 127))

    model = Net(forward, fc=nn.Linear(ROWS.shape[-1], 32)).eval()
    nn.init.uniform_(model.fc.weight, -2.28, -2.14)
    written(model, ROWS, path, "openvino")
    assert kernel_weights(path)[0] == "i4" and agreement(runtimes.in_openvino, model, ROWS, path) > 100


@pytest.mark.parametrize("name", flows.FLOWS)
def test_its_default_settings_round_only_where_the_summary_says_so(name, path, capsys):
    """They round on a CPU with VNNI."""
    import openvino

    flow = flows.FLOWS[name]
    with torch_onnx_q.options(target="openvino", exact=flow.exact):
        torch_onnx_q.export(flow.build(), (flow.x,), path)
    advice = re.findall(r'([A-Z_]{20,})="?(\w+)', capsys.readouterr().out)
    settings = {"INFERENCE_PRECISION_HINT": "f32", **dict(advice)}
    as_advised = openvino.Core().compile_model(path, "CPU", settings)([flow.x.numpy()])[0]
    assert measuring.sqnr(measuring.compile_for_openvino(path, 1)([flow.x.numpy()])[0], as_advised) > 80


def test_verify_counts_its_integer_kernels(path):
    result = written(static(cnn(), IMAGE), IMAGE, path, "openvino")
    assert "3 of 3 run on integer kernels" in result.verdict() and "and in OpenVINO" in result.verdict()


@pytest.mark.parametrize("mapping", [ao.MappingType.SYMMETRIC, ao.MappingType.ASYMMETRIC])
def test_it_takes_the_operators_of_onnxruntime(mapping, path):
    """It rejects a MatMulNBits whose weight is no constant."""
    model = Net(lambda m, x: m.head(m.table(x)), table=nn.Embedding(64, 128), head=nn.Linear(128, 64))
    model.head.weight = model.table.weight
    written(int4(model, mapping_type=mapping), TOKENS, path, "onnxruntime")
    assert "MatMulNBits" in {node.op_type for node in onnx.load(path).graph.node}
    assert agreement(runtimes.in_openvino, model, TOKENS, path) > 100


def test_16_bit_activations(path):
    model = flows.with_16_bit_activations(flows.cnn(), flows.IMAGES)
    written(model, flows.IMAGES, path, "openvino")
    assert agreement(runtimes.in_openvino, model, flows.IMAGES, path) > 70


def test_16_bit_activations_saturate(path):
    model = Net(lambda m, x: torch.fake_quantize_per_tensor_affine(x, 2e-5, 9000, 0, 2**16 - 1))
    written(model, ROWS, path, "openvino")
    assert agreement(runtimes.in_openvino, model, ROWS, path) > 80


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8])
def test_a_mask_in_a_static_model(dtype, path):
    def attend(m, x):
        return (m.body(x) @ x.t() + ((x[:, :4] > 0).to(dtype).float() - 1) * 3e38).softmax(-1)

    model = Net(attend, body=flows.static(flows.mlp(), ROWS, flows.AFFINE))
    written(model, ROWS, path, "openvino")
    assert agreement(runtimes.in_openvino, model, ROWS, path) > 35


BETWEEN = {
    "zeros": lambda x: F.pad(x, (2, 0, 2, 0)),
    **{mode: functools.partial(F.pad, pad=(1, 1, 1, 1), mode=mode) for mode in ("reflect", "replicate", "circular")},
    "join": lambda x: torch.cat([x, x.flip(2)], 2),
    "resize": lambda x: F.interpolate(x, scale_factor=2),
    "average": lambda x: F.avg_pool2d(x, 2),
    "scaling": lambda x: x * 0.5,
}


@pytest.mark.parametrize("zero_point", [0, 30])
@pytest.mark.parametrize("layer", [F.conv2d, F.linear])
@pytest.mark.parametrize("name", BETWEEN)
def test_a_layer_apart_from_its_quantizer_does_not_saturate(name, layer, zero_point, path):
    def forward(m, x):
        x = BETWEEN[name](torch.fake_quantize_per_tensor_affine(x, 1 / 64, zero_point, 0, 255))
        y = layer(x, torch.fake_quantize_per_tensor_affine(m.weight, 1 / 1024, 0, -127, 127))
        return torch.fake_quantize_per_tensor_affine(y, 1 / 16, 128, 0, 255)

    x = torch.rand(2, 16, 16, 16) * 4
    shape = (16, 16, 3, 3) if layer is F.conv2d else (32, BETWEEN[name](x).shape[-1])
    model = Net(forward, weight=nn.Parameter(torch.rand(shape) / 4 - 1 / 8))
    with torch_onnx_q.options(uint8_weights=True):
        written(model, x, path, "openvino")
    assert agreement(runtimes.in_openvino, model, x, path) > 45
    is_padding = name in ("zeros", "reflect", "replicate", "circular")  # That moves onto the codes.
    assert ("Max" in {node.op_type for node in onnx.load(path).graph.node}) != is_padding


ON_CODES = {
    "clamp": lambda x: x.clamp(-0.53, 1.03),
    "lower bound": lambda x: x.clamp(min=0.53),
    "upper bound": lambda x: x.clamp(max=0.53),
    "clamp after a pool": lambda x: F.max_pool2d(x, 2).clamp(-0.53, 1.03),
    "clamp after a scaling": lambda x: (x * -0.3).clamp(-0.53, 0.2),
    "sum": lambda x: x.sum(3),
    "sum after a pool": lambda x: F.max_pool2d(x, 2).sum((2, 3)),
}


@pytest.mark.parametrize("is_quantized_again", [False, True])
@pytest.mark.parametrize("name", ON_CODES)
def test_clamps_and_sums_after_a_quantizer(name, is_quantized_again, path):
    def forward(m, x):
        y = ON_CODES[name](torch.fake_quantize_per_tensor_affine(x, 1 / 16, 100, 0, 255))
        return torch.fake_quantize_per_tensor_affine(y, 0.0213, 100, 0, 255) if is_quantized_again else y

    written(model := Net(forward), IMAGE, path, "openvino")
    assert "Max" in {node.op_type for node in onnx.load(path).graph.node}
    assert agreement(runtimes.in_openvino, model, IMAGE, path) > 100


@pytest.mark.parametrize("qconfig", [flows.AFFINE, flows.SYMMETRIC], ids=["affine", "symmetric"])
@pytest.mark.parametrize("seed", range(4))
def test_a_clamp_after_a_layer_keeps_its_bounds(seed, qconfig, path):
    """A bound that lies on the grid can be a hair below its code in floats."""
    torch.manual_seed(seed)
    model = flows.static(nn.Sequential(nn.Conv2d(3, 16, 3), nn.Hardtanh(-0.23, 0.31)).eval(), IMAGE, qconfig)
    assert written(model, IMAGE, path, "openvino").integer_kernels == 1
    assert [node.op_type for node in onnx.load(path).graph.node if node.op_type in ("Clip", "Max")] == ["Clip"]
    expected, actual = model(IMAGE).numpy(), runtimes.in_openvino(path, [IMAGE.numpy()])
    assert [actual.min(), actual.max()] == pytest.approx([expected.min(), expected.max()], abs=1e-5)


def test_reflected_padding_on_a_symmetric_grid(path):
    layers = nn.Conv2d(3, 16, 1), nn.ReLU(), nn.Conv2d(16, 16, 3, padding=1, padding_mode="reflect")
    model = flows.static(nn.Sequential(*layers).eval(), IMAGE, flows.SYMMETRIC)
    assert written(model, IMAGE, path, "openvino").integer_kernels == 2
    assert agreement(runtimes.in_openvino, model, IMAGE, path) > 35
