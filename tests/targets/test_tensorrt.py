"""TensorRT's builder. Without a GPU an engine cannot run, so the numbers are ONNX Runtime's."""

import onnx
import pytest
import torch
from torch import nn
from torch.ao import quantization as tq
from torchao import quantization as ao

import flows
import runtimes
import torch_onnx_q
import vision
import zoo
from compiled import written
from flows import AFFINE, IMAGES, ROWS, SYMMETRIC, TOKENS, Float8Input, by_torchao, int4, with_float8_inputs
from support import Net, archived, axes
from torch_onnx_q._targets._target import Rules

pytestmark = pytest.mark.runtimes
ASYMMETRIC = ao.MappingType.ASYMMETRIC


def table():
    return nn.Sequential(nn.Embedding(64, 128)).eval()


def tied():
    model = Net(lambda m, x: m.head(m.table(x)), table=nn.Embedding(64, 128), head=nn.Linear(128, 64, bias=False))
    model.head.weight = model.table.weight
    return model


def int8(model=None):
    return by_torchao(ao.IntxWeightOnlyConfig(torch.int8, ao.PerAxis(0)), model)


def per_token(**settings):
    return by_torchao(ao.Int8DynamicActivationIntxWeightConfig(torch.int4, ao.PerGroup(32), **settings))


def with_four_bit_input():
    return Net(lambda m, x: m.body(torch.fake_quantize_per_tensor_affine(x, 0.25, 3, 0, 15)), body=int8())


# How to build it, its input, the type of its weights, and that of its activations.
MODELS = {
    "int8 weights": (int8, ROWS, "INT8", None),
    "int4 weights": (int4, ROWS, "INT4", None),
    "int4 with zero points": (lambda: int4(mapping_type=ASYMMETRIC), ROWS, "INT4", None),
    "short groups with zero points": (
        lambda: by_torchao(ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(8), mapping_type=ASYMMETRIC)),
        ROWS,
        None,
        None,
    ),
    "int4 in float16": (lambda: int4(flows.mlp().half()), ROWS.half(), "INT4", None),
    "int2 weights": (lambda: by_torchao(ao.IntxWeightOnlyConfig(torch.int2, ao.PerGroup(32))), ROWS, "INT4", None),
    "float8 weights": (flows.float8, ROWS, "FLOAT8E4M3FN", None),
    "float4 weights": (flows.nvfp4, ROWS, "FLOAT4E2M1", None),
    "int8 table": (lambda: int8(table()), TOKENS, "INT8", None),
    "int4 table": (lambda: int4(table()), TOKENS, "INT4", None),
    "int4 table with zero points": (lambda: int4(table(), mapping_type=ASYMMETRIC), TOKENS, None, None),
    "tied table": (lambda: int4(tied()), TOKENS, "INT4", None),
    "static cnn": (lambda: flows.static(flows.cnn(), IMAGES, SYMMETRIC), IMAGES, "INT8", "INT8"),
    "float8 activations": (lambda: with_float8_inputs(flows.float8()), ROWS, "FLOAT8E4M3FN", "FLOAT8E4M3FN"),
    "float8 per token": (lambda: with_float8_inputs(flows.float8(), None), ROWS, "FLOAT8E4M3FN", "FLOAT8E4M3FN"),
    "float8 by int4": (lambda: with_float8_inputs(int4()), ROWS, "INT4", "FLOAT8E4M3FN"),
    "int8 per token": (lambda: by_torchao(ao.Int8DynamicActivationInt8WeightConfig()), ROWS, "INT8", "INT8"),
    "asymmetric per token": (per_token, ROWS, "INT4", "INT8"),
    "4-bit activations": (with_four_bit_input, ROWS, "INT8", "INT8"),
    "16-bit activations": (lambda: flows.with_16_bit_activations(flows.cnn(), IMAGES), IMAGES, "INT8", None),
}


@pytest.mark.parametrize("name", MODELS)
def test_native_tensors_build(name, path):
    build, x, weights, activations = MODELS[name]
    result = written(build(), x, path, "tensorrt", **axes(0))
    assert result.built_by[0].startswith("TensorRT") and "built its engine" in result.verdict()
    assert runtimes.engine_bytes(path, [x.numpy()])
    graph = onnx.load(path).graph
    types = {tensor.name: onnx.TensorProto.DataType.Name(tensor.data_type) for tensor in graph.initializer}
    largest = max(graph.initializer, key=lambda tensor: torch.Size(tensor.dims).numel())
    assert weights is None or types[largest.name] == weights
    assert {node.op_type for node in graph.node if largest.name in node.input} == {"DequantizeLinear"}
    made = {types[node.input[2]] for node in graph.node if node.op_type == "QuantizeLinear"}
    assert made == ({activations} if activations else set())


def test_a_residual_network_builds(path):
    batch = torch.randn(4, 3, 64, 64)
    model = flows.static(vision.settled(vision.resnet18(), batch), batch, SYMMETRIC)
    assert written(model, batch, path, "tensorrt").integer_kernels == 21
    assert runtimes.engine_bytes(path, [batch.numpy()])


def with_float8_e5m2():
    return nn.Sequential(Float8Input(0.01, torch.float8_e5m2), flows.float8()).eval()


def from_zero():
    return Net(lambda m, x: torch.fake_quantize_per_tensor_affine(x, 0.01, 0, 0, 255))


def with_quantized_output():
    return Net(lambda m, x: torch.quantize_per_tensor(x, 0.01, 128, torch.quint8))


REFUSED = {
    "affine": (lambda: flows.static(flows.cnn(), IMAGES, AFFINE), IMAGES, "a zero point that is not in the middle"),
    "affine int8": (lambda: zoo.pt2e(flows.cnn(), IMAGES, zoo.quantizer("xnnpack")), IMAGES, "a zero point"),
    "uint8 from zero": (from_zero, ROWS, "a zero point that is not in the middle"),
    "dynamic linear": (lambda: tq.quantize_dynamic(flows.mlp()), ROWS, "dynamic quantization"),
    "dynamic lstm": (lambda: tq.quantize_dynamic(zoo.Lstm(32).eval()), torch.ones(5, 2, 32), "dynamic quantization"),
    "e5m2": (with_float8_e5m2, ROWS, "the type float8e5m2"),
    "uint8 output": (with_quantized_output, ROWS, "a uint8 input or output"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_is_refused_the_builder_rejects(name, path, monkeypatch):
    build, x, cause = REFUSED[name]
    model = build()
    with torch_onnx_q.options(target="tensorrt"):
        with pytest.raises(torch_onnx_q.ExportError, match=cause):
            torch_onnx_q.export(model, (x,), path, verbose=False)
        monkeypatch.setattr(Rules, "enforce", lambda rules, model: None)
        torch_onnx_q.export(model, (x,), path, verbose=False)
    with pytest.raises(runtimes.Rejected):
        runtimes.engine_bytes(path, [x.numpy()])


def test_an_operator_that_it_lacks_fails_verification(path):
    model = Net(lambda m, x: torch.linalg.det(m.body(x)[:, :4]), body=int4())
    with torch_onnx_q.options(target="tensorrt"):
        torch_onnx_q.export(model, (ROWS,), path, verbose=False)
    result = torch_onnx_q.verify(model, path, [(ROWS,)])
    assert not result.ok and "TensorRT" in result.problems[0] and "Det" in result.problems[0]


class OnBothSides(nn.Linear):
    def forward(self, x):
        if x.mean() > 0:
            return nn.functional.linear(x, torch.fake_quantize_per_tensor_affine(self.weight, 0.02, 0, -8, 7))
        return nn.functional.linear(x.tanh(), torch.fake_quantize_per_tensor_affine(self.weight, 0.02, 0, -8, 7))


def test_a_weight_on_both_sides_of_a_branch(path):
    assert written(archived(OnBothSides(128, 32).eval()), ROWS, path, "tensorrt").built_by
    graph = onnx.load(path).graph
    assert {"If", "DequantizeLinear"} <= {node.op_type for node in graph.node}
    assert sum(tensor.data_type == onnx.TensorProto.INT4 for tensor in graph.initializer) == 1


def test_the_product_with_zero_points_is_no_layer(path):
    assert written(int4(mapping_type=ASYMMETRIC), ROWS, path, "tensorrt").quantized_kernels == 2
