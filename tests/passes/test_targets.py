"""Targets and attention."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.ao import quantization as tq
from torchao import quantization as ao

import measuring
import torch_onnx_q
import zoo
from support import Net, axes, cnn, dynamic, exported, mlp, static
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


@pytest.mark.callers
class TestOpenVINO:
    def run(self, model, x, path, **options):
        with torch_onnx_q.options(target="openvino", **options):
            torch_onnx_q.export(model, x, path, verbose=False, **axes(0))
        compiled = measuring.compile_for_openvino(path, 1)
        layers = [op.get_rt_info() for op in compiled.get_runtime_model().get_ordered_ops()]
        precisions = [
            i["runtimePrecision"].astype(str)
            for i in layers
            if i["layerType"].astype(str) in ("Convolution", "FullyConnected")
        ]
        return measuring.sqnr(model(x).detach().numpy(), compiled([x.numpy()])[0]), precisions

    def test_a_static_cnn_runs_on_int8_kernels(self, path):
        agreement, precisions = self.run(static(cnn(), IMAGE), IMAGE, path)
        assert agreement > 35 and len(precisions) == 3 and set(precisions) <= {"u8", "i8"}

    @pytest.mark.parametrize("uint8_weights", [None, True])
    def test_full_range_codes_do_not_saturate(self, uint8_weights, path):
        model = zoo.pt2e(cnn(), IMAGE, zoo.quantizer("xnnpack"))
        assert self.run(model, IMAGE, path, uint8_weights=uint8_weights)[0] > 35

    def test_a_layer_after_one_that_is_always_zero(self, path):
        dead = nn.Conv2d(3, 16, 1)
        nn.init.constant_(dead.bias, -10)
        fused = torch.ao.quantization.fuse_modules(nn.Sequential(dead, nn.ReLU()).eval(), ["0", "1"])
        model = static(nn.Sequential(fused, nn.Conv2d(16, 16, 3), nn.Sigmoid()), IMAGE)
        assert model.module[0][0].scale < 2e-7 and self.run(model, IMAGE, path)[0] > 35

    def test_padding_that_an_average_counts(self, path):
        model = static(nn.AvgPool2d(3, 2, 1), IMAGE)
        with torch_onnx_q.options(target="openvino"):
            torch_onnx_q.export(model, IMAGE, path, verbose=False)
        (actual,) = measuring.compile_for_openvino(path, 1)([IMAGE.numpy()]).values()
        assert abs(model(IMAGE).numpy() - actual).max() < 1.01 * float(model.quant.scale)

    def test_a_dynamic_transformer(self, path):
        model, x = dynamic(nn.TransformerEncoderLayer(32, 2, 64)), torch.randn(4, 2, 32)
        assert self.run(model, x, path)[0] > 100 and self.run(model, x, path, exact=False)[0] > 35

    @pytest.mark.parametrize("dtype", [torch.int4, torch.int2])
    def test_packed_weights(self, dtype, path):
        ao.quantize_(model := mlp(), ao.IntxWeightOnlyConfig(dtype, ao.PerGroup(32)))
        assert self.run(model, torch.randn(4, 32), path)[0] > 100

    @pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
    @pytest.mark.parametrize("dtype, least", [(torch.qint8, 30), (torch.float16, 100)])
    def test_two_directions_on_one_input(self, kind, dtype, least, path):
        model = dynamic(Net(lambda m, x: m.rnn(x)[0], rnn=kind(16, 16, bidirectional=True)), dtype=dtype)
        assert self.run(model, torch.randn(5, 2, 16), path, exact=False)[0] > least

    def test_the_speech_model(self, path):
        x = torch.randn(1, 3840)
        assert self.run(zoo.fx_dynamic(zoo.SpeechModel().eval(), (x,)), x, path)[0] > 37
