"""Qualcomm's HTP back end, with the fallback to the CPU turned off."""

import onnx
import pytest
import torch
from torch import nn
from torch.ao.quantization import quantize_fx

import flows
import runtimes
import torch_onnx_q
import vision
import zoo
from compiled import agreement, written
from flows import AFFINE, IMAGES, ROWS
from support import File, Net

pytestmark = pytest.mark.runtimes
MODELS = {"resnet18": vision.resnet18, "mobilenet_v2": vision.mobilenet_v2, "vit": vision.VisionTransformer}
WAYS = {
    "fx": zoo.fx_static,
    "qat": lambda model, x: quantize_fx.convert_fx(flows.trained_for_quantization(model, x, "x86")),
    "pt2e": lambda model, x: zoo.pt2e(model, x, zoo.quantizer("xnnpack")),
}


def types_of_codes(path):
    """Of activations, and of what is stored."""
    file = File(path)
    nodes = file.proto.graph.node
    made = {file.tensors[node.input[2]].dtype.name for node in nodes if node.op_type == "QuantizeLinear"}
    read = (file.tensors.get(node.input[0]) for node in nodes if node.op_type == "DequantizeLinear")
    return made, {tensor.dtype.name for tensor in read if tensor is not None}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", MODELS)
def test_vision_models_run_whole(name, way, path):
    batch = torch.randn(8, 3, 64, 64)
    model, x = WAYS[way](vision.settled(MODELS[name](), batch), batch), batch[:2]
    result = written(model, x, path, "qnn")
    assert result.runtimes[-1].startswith("QNN") and result.integer_kernels == result.quantized_kernels > 8
    # Deep networks amplify a flipped code. PyTorch's own figure is its distance from itself, after last-bit noise.
    assert agreement(runtimes.on_the_npu, model, x, path) > min(result.outputs[0].noise_floor - 6, 20)
    made, stored = types_of_codes(path)
    assert made == {"uint8"} and "int32" in stored and stored <= {"int8", "uint8", "int32"}
    file = File(path)
    assert not file.operators["Cast"] and all(tensor.dtype != "float64" for tensor in file.tensors.values())


@pytest.mark.parametrize("low, high", [(0, 2**16 - 1), (-(2**15), 2**15 - 1)])
def test_16_bit_activations(low, high, path):
    model = flows.with_16_bit_activations(flows.cnn(), IMAGES, low, high)
    written(model, IMAGES, path, "qnn")
    assert types_of_codes(path)[0] == {"uint16"} and agreement(runtimes.on_the_npu, model, IMAGES, path) > 50


def test_a_rounding_between_float_operators_is_kept(path):
    model = Net(lambda m, x: torch.fake_quantize_per_tensor_affine(x.sin(), 0.25, 4, 0, 255).cos())
    written(model, ROWS, path, "qnn")
    assert agreement(runtimes.on_the_npu, model, ROWS, path) > 40


def test_an_operator_that_it_lacks_fails_verification(path):
    model = Net(
        lambda m, x: torch.linalg.det(m.body(x)[..., :2, :2]),
        body=flows.static(nn.Sequential(nn.Conv2d(3, 8, 3)).eval(), IMAGES, AFFINE),
    )
    with torch_onnx_q.options(target="qnn"):
        torch_onnx_q.export(model, (IMAGES,), path, verbose=False)
    result = torch_onnx_q.verify(model, path, [(IMAGES,)])
    assert not result.ok and "QNN" in result.problems[0] and "Det" in result.problems[0]


def test_a_layer_that_it_miscomputes_fails_verification(path):
    """Without the guard of this target, its compiler drops the rounding."""
    model = Net(lambda m, x: torch.fake_quantize_per_tensor_affine(x.sin(), 0.5, 4, 0, 255).cos())
    written(model, ROWS, path, "qnn")
    unguarded = onnx.load(path)
    with torch_onnx_q.options(target="openvino"):
        torch_onnx_q.export(model, (ROWS,), path, verbose=False)
    unguarded.graph.CopyFrom(onnx.load(path).graph)
    result = torch_onnx_q.verify(model, unguarded, [(ROWS,)])
    assert not result.ok and "QNN" in result.problems[0]


@pytest.mark.parametrize("counts_padding", [False, True])
def test_a_padded_average_under_ceil_mode(counts_padding, path):
    x, pool = torch.randn(1, 3, 18, 18), nn.AvgPool2d(3, 2, 1, ceil_mode=True, count_include_pad=counts_padding)
    model = flows.static(nn.Sequential(nn.Conv2d(3, 16, 1), pool).eval(), x, AFFINE)
    written(model, x, path, "qnn")
    assert File(path).operators["AveragePool"] == 2 and agreement(runtimes.on_the_npu, model, x, path) > 30


@pytest.mark.parametrize("mode", ["reflect", "replicate", "circular"])
def test_padded_convolutions_run_on_integers(mode, path):
    layers = nn.Conv2d(3, 16, 1), nn.Conv2d(16, 16, 3, padding=1, padding_mode=mode)
    model = flows.trained_for_quantization(nn.Sequential(*layers), IMAGES)
    assert written(model, IMAGES, path, "qnn").integer_kernels == 2
    assert agreement(runtimes.on_the_npu, model, IMAGES, path) > 30
