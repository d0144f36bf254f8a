"""Targets and attention."""

import importlib.util

import onnx
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.ao import quantization as tq
from torchao import quantization as ao

import flows
import torch_onnx_q
import zoo
from flows import IMAGES, ROWS, TOKENS, by_torchao, int4
from support import Net, axes, cnn, dynamic, exported, static
from torch_onnx_q import ExportError

IMAGE = torch.randn(4, 3, 16, 16, generator=torch.Generator().manual_seed(0))
SYMMETRIC = tq.QConfig(
    activation=tq.HistogramObserver.with_args(dtype=torch.quint8, qscheme=torch.per_tensor_symmetric),
    # With 7 bits, neither PyTorch's kernels nor ONNX Runtime's saturate on a CPU without VNNI.
    weight=tq.PerChannelMinMaxObserver.with_args(
        dtype=torch.qint8, qscheme=torch.per_channel_symmetric, quant_min=-64, quant_max=63
    ),
)
MASKS = {
    "none": lambda keep: {},
    "causal": lambda keep: {"is_causal": True},
    "no_scale": lambda keep: {"scale": 0.0},
    "causal_and_padding": lambda keep: {"is_causal": True, "attn_mask": keep[:, None, None]},
    "causal_and_additive": lambda keep: {"is_causal": True, "attn_mask": keep[:, None, None] * 2.0},
    "padding": lambda keep: {"attn_mask": keep[:, None, None]},
    "empty_rows": lambda keep: {"attn_mask": keep[:, None, None] & keep[:, None, :, None]},
    "additive": lambda keep: {"attn_mask": torch.where(keep[:, None, None] & keep[:, None, :, None], 0.5, -torch.inf)},
}


@pytest.mark.sampled(every=3)
@pytest.mark.parametrize("target", ["onnx", "onnxruntime"])
@pytest.mark.parametrize("groups", [4, 2])
@pytest.mark.parametrize("mask", MASKS)
def test_attention(target, groups, mask):
    if "causal_and" in mask and torch.__version__ >= "2.14":
        pytest.skip("PyTorch rejects a mask beside is_causal from 2.14 on")

    def function(m, x):
        q, k, v = (layer(x).view(*x.shape[:2], -1, 4).transpose(1, 2) for layer in (m.q, m.k, m.v))
        v = v[:, :, None].expand(-1, -1, 4 // groups, -1, -1).reshape(q.shape) if groups < 4 else v
        k = k[:, :, None].expand(-1, -1, 4 // groups, -1, -1).reshape(q.shape) if groups < 4 else k
        y = F.scaled_dot_product_attention(q, k, v, **MASKS[mask](x[..., 0] > -0.5))
        return m.norm(y.transpose(1, 2).reshape(x.shape) + x)

    model = dynamic(
        Net(
            function,
            q=nn.Linear(16, 16),
            k=nn.Linear(16, 4 * groups),
            v=nn.Linear(16, 4 * groups),
            norm=nn.LayerNorm(16),
        )
    )
    with torch_onnx_q.options(target=target):
        file = exported(model, torch.randn(2, 5, 16), standard=target == "onnx", **axes(0, 1))
    assert file.median_db(lambda n: (torch.randn(1 + n, 7 - n, 16),)) > 100
    assert not file.operators["IsNaN"] and not file.operators["Expand"] and not file.kernels["SkipLayerNormalization"]
    assert file.operators["MultiHeadAttention"] == (
        target == "onnxruntime" and groups == 4 and mask not in ("padding", "no_scale")
    )


class TestTensorRT:
    def test_a_symmetric_model_follows_its_rules(self):
        torch.backends.quantized.engine = "qnnpack"  # It rounds biases as ONNX Runtime does, so no code flips.
        model = static(cnn(), IMAGE, SYMMETRIC)
        with torch_onnx_q.options(target="tensorrt"):
            file = exported(model, IMAGE)
        assert file.db(IMAGE) > 40 and torch_onnx_q.verify(model, file.proto, [(IMAGE,)]).ok
        assert {tensor.dtype.name for tensor in file.tensors.values()} == {"int8", "float32", "int64"}
        nodes = file.proto.graph.node
        codes = {node.output[0] for node in nodes if node.op_type == "QuantizeLinear"}
        for node in nodes:
            assert node.op_type == "DequantizeLinear" or not codes & set(node.input)
            if node.op_type.endswith("uantizeLinear"):
                assert not file.tensors[node.input[2]].any()
                assert file.tensors[node.input[1]].ndim == 0 or node.input[0] in file.tensors

    @pytest.mark.parametrize(
        "quantize, cause", [(lambda m: static(m, IMAGE), "zero point"), (dynamic, "dynamic quantization")]
    )
    def test_others_are_refused_with_a_qconfig(self, quantize, cause):
        with (
            torch_onnx_q.options(target="tensorrt"),
            pytest.raises(ExportError, match=rf"(?s){cause}.*6'.*per_tensor_symmetric"),
        ):
            exported(quantize(cnn()), IMAGE)


class TestQnn:
    @pytest.mark.parametrize(
        "build, x, settings, message",
        [
            (lambda: static(cnn(), IMAGE), IMAGE, axes(0), "dynamic axes.*one file for each size"),
            (lambda: dynamic(cnn()), IMAGE, {}, "dynamic quantization: .*6'.*Calibrate"),
            (lambda: dynamic(zoo.Lstm(32)), torch.ones(5, 2, 32), {}, "dynamic quantization.*Calibrate"),
            (lambda: by_torchao(ao.Int8DynamicActivationInt8WeightConfig()), ROWS, {}, "dynamic quantization"),
            (lambda: flows.with_float8_inputs(flows.float8()), ROWS, {}, "float8 activations.*integers"),
            (lambda: Net(lambda m, x: m.body(x).double().exp(), body=int4()), ROWS, {}, "float64.*float32"),
        ],
    )
    def test_refusals_say_what_to_do(self, build, x, settings, message):
        with torch_onnx_q.options(target="qnn"), pytest.raises(ExportError, match=f"(?s){message}"):
            exported(build(), x, **settings)


@pytest.mark.parametrize("target", ["onnx", "onnxruntime", "openvino", "qnn"])
@pytest.mark.parametrize("low, high, dtype", [(0, 2**16 - 1, "uint16"), (-(2**15), 2**15 - 1, "int16")])
def test_16_bit_activations_are_qdq(target, low, high, dtype):
    with torch_onnx_q.options(target=target):
        file = exported(flows.with_16_bit_activations(flows.cnn(), IMAGES, low, high), IMAGES, standard=False)
    quantizers = [node for node in file.proto.graph.node if node.op_type == "QuantizeLinear"]
    types = {file.tensors[node.input[2]].dtype.name for node in quantizers}
    assert types == {"uint16" if target == "qnn" else dtype} and file.opset == 21
    assert not file.operators["Round"] and all(tensor.dtype != "float64" for tensor in file.tensors.values())
    assert target == "openvino" or file.db(IMAGES) > 70  # Its numbers are checked in OpenVINO.


def test_16_bit_activations_below_opset_21():
    file = exported(flows.with_16_bit_activations(flows.cnn(), IMAGES), IMAGES, opset_version=18)
    assert file.operators["Round"] and not file.operators["QuantizeLinear"] and file.db(IMAGES) > 70


class TestBlockedForm:
    @pytest.mark.parametrize("mapping", [ao.MappingType.SYMMETRIC, ao.MappingType.ASYMMETRIC])
    def test_an_inexact_file_has_it_and_stays_packed(self, mapping):
        model = int4(mapping_type=mapping)
        with torch_onnx_q.options(exact=False):
            file = exported(model, ROWS)
        assert file.operators["DequantizeLinear"] == file.kernels["MatMulNBits"] == 2
        assert file.tensors["0.weight"].dtype.name == "int4" and file.db(ROWS) > 35
        assert torch_onnx_q.verify(model, file.proto, [(ROWS,)]).ok

    @pytest.mark.parametrize(
        "after", [F.relu, F.relu6, lambda y: torch.fake_quantize_per_tensor_affine(y, 0.02, 128, 0, 255)]
    )
    def test_a_layer_without_a_bias_stays_packed_before_a_clamp(self, after):
        model = int4(Net(lambda m, x: after(m.fc(x)), fc=nn.Linear(128, 64, bias=False)))
        with torch_onnx_q.options(exact=False):
            file = exported(model, ROWS)
        assert file.kernels["MatMulNBits"] == 1 and file.db(ROWS) > 35
        assert torch_onnx_q.verify(model, file.proto, [(ROWS,)]).ok

    @pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
    @pytest.mark.parametrize("target", ["onnx", "onnxruntime"])
    def test_a_layer_that_is_called_again_stays_packed(self, target, dtype):
        layer = nn.Linear(128, 128, bias=False)
        model = int4(Net(lambda m, x: m.fc(m.fc(m.fc(x.erf()).erf()).erf()).erf(), fc=layer).to(dtype))
        with torch_onnx_q.options(target=target, exact=False):
            file = exported(model, ROWS.to(dtype), standard=False)
        assert file.kernels["MatMulNBits"] == 3 and file.db(ROWS.to(dtype)) > 35
        assert sum(tensor.size >= 128 * 64 for tensor in file.tensors.values()) == 1
        assert torch_onnx_q.verify(model, file.proto, [(ROWS.to(dtype),)]).ok

    @pytest.mark.parametrize(
        "dtype, stored, shift", [(torch.int2, "uint4", 8), (torch.int4, "uint4", 8), (torch.int8, "uint8", 128)]
    )
    def test_openvinos_faster_kernel_gets_unsigned_codes_with_zero_points(self, dtype, stored, shift):
        model = by_torchao(ao.IntxWeightOnlyConfig(dtype, ao.PerGroup(32), ao.MappingType.ASYMMETRIC))
        with torch_onnx_q.options(target="openvino", exact=False):
            file = exported(model, ROWS)
        weight = model[0].weight
        for name, own in (("0.weight", weight.qdata), ("0.weight_zero_point", weight.zero_point)):
            assert file.tensors[name].dtype.name == stored
            assert (file.tensors[name].astype(int) - shift == own.T.numpy()).all()
        assert file.operators["DequantizeLinear"] == file.operators["MatMul"] == 2
        assert torch_onnx_q.verify(model, file.proto, [(ROWS,)]).ok

    @pytest.mark.parametrize(
        "name, layers", [("int4 weights", ["0, 2."]), ("Dynamic linear", ["0, 2."]), ("Static, FX", [])]
    )
    @pytest.mark.parametrize("exact, setting", [(True, "PRECISION_HINT"), (False, "QUANTIZATION_GROUP_SIZE=0")])
    def test_layers_whose_inputs_openvino_may_round_are_named(self, name, layers, exact, setting):
        flow = flows.FLOWS[name]
        with torch_onnx_q.options(target="openvino", exact=exact):
            notes = torch_onnx_q.analyze(flow.build(), (flow.x,)).notes
        assert [note.partition("In: ")[2] for note in notes if setting in note] == layers

    @pytest.mark.parametrize("exact, opset", [(True, None), (False, 20)])
    def test_other_files_do_not(self, exact, opset):
        with torch_onnx_q.options(exact=exact):
            file = exported(int4(), ROWS, opset_version=opset)
        assert not file.operators["DequantizeLinear"] and file.db(ROWS) > 100


@pytest.mark.parametrize(
    "build, opset, version",
    [(int4, 13, 7), (int4, 18, 8), (int4, 20, 9), (flows.float8, 19, 9), (int4, 21, 10), (int4, 23, 11)],
)
def test_the_ir_version_is_the_lowest(build, opset, version):
    assert exported(build(), ROWS, opset_version=opset).proto.ir_version == version


class TestContribOperators:
    @pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
    def test_they_have_constant_weights_no_bias_and_the_models_type(self, dtype):
        layers = {"table": nn.Embedding(64, 128), "body": flows.mlp(), "head": nn.Linear(128, 64)}
        model = Net(lambda m, x: m.head(m.body(m.table(x))), **layers).to(dtype)
        model.head.weight = model.table.weight
        with torch_onnx_q.options(target="onnxruntime"):
            file = exported(int4(model), TOKENS, standard=False)
        products = [node for node in file.proto.graph.node if node.op_type == "MatMulNBits"]
        casts = [node.attribute[0].i for node in file.proto.graph.node if node.op_type == "Cast"]
        assert len(products) == 3 and file.db(TOKENS) > 55
        assert dtype == torch.float32 or onnx.TensorProto.FLOAT not in casts
        for node in products:
            assert len(node.input) == 3 and file.tensors[node.input[1]].ndim == 3
            assert f"torch.{file.tensors[node.input[2]].dtype}" == str(dtype)
        assert sum(tensor.dtype == "uint8" for tensor in file.tensors.values()) == 3


@pytest.mark.parametrize("target, package", [("openvino", "openvino"), ("qnn", "onnxruntime-qnn")])
def test_verify_says_that_a_runtime_is_missing(target, package):
    if importlib.util.find_spec(package.replace("-", "_")):
        pytest.skip(f"{package} is installed")
    model = static(cnn(), IMAGE)
    with torch_onnx_q.options(target=target):
        result = torch_onnx_q.verify(model, exported(model, IMAGE).proto, [(IMAGE,)])
    assert result.ok and len(result.runtimes) == 1 and f"pip install {package}" in str(result)


@pytest.mark.parametrize("mode", ["constant", "reflect", "replicate", "circular"])
def test_a_padded_convolution_without_a_bias_runs_on_integers(mode):
    def forward(m, x):
        x = F.pad(torch.fake_quantize_per_tensor_affine(x, 0.03, 120, 0, 255), (2, 0, 1, 1), mode)
        y = F.conv2d(x, torch.fake_quantize_per_tensor_affine(m.weight, 0.004, 0, -64, 63))
        return torch.fake_quantize_per_tensor_affine(y, 0.03, 128, 0, 255)

    model = Net(forward, weight=nn.Parameter(torch.randn(16, 3, 3, 3) / 10))
    file = exported(model, IMAGE, **axes(0, 2, 3))
    assert file.kernels["QLinearConv"] == 1 and file.db(IMAGE[:2, :, :9]) > 45
    assert torch_onnx_q.verify(model, file.proto, [(IMAGE,)]).ok
