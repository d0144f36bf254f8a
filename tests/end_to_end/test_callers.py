"""Libraries that call `torch.onnx.export`, under `patch()`."""

import onnx
import pytest
import torch
from torch import nn

import torch_onnx_q
import zoo
from support import File, dynamic, mlp

pytestmark = pytest.mark.callers


def through_timm(model, x, path):
    from timm.utils.onnx import onnx_export

    onnx_export(model, str(path), example_input=x, check=True)


def through_lightning(model, x, path):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, x):
            return self.model(x)

    Module().eval().to_onnx(path, x)


def without_stack_traces(path):
    """We leave these out of every file, because they hold local paths."""
    model = onnx.load(path)
    for node in model.graph.node:
        kept = [entry for entry in node.metadata_props if "stack_trace" not in entry.key]
        del node.metadata_props[:]
        node.metadata_props.extend(kept)
    return model


def cnn():
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), *mlp(8)).eval()


@pytest.mark.parametrize("caller", [through_timm, through_lightning])
@pytest.mark.parametrize("quantize", [lambda model, x: dynamic(model), zoo.fx_static])
def test_a_quantized_model(caller, quantize, path):
    x = torch.randn(2, 3, 8, 8)
    model = quantize(cnn(), x)
    with torch_onnx_q.patch():
        caller(model, x, path)
    file = File(path, model)
    assert file.db(x) > 38 and file.kernels["MatMulIntegerToFloat"] + file.kernels["QGemm"] == 2


@pytest.mark.parametrize("caller", [through_timm, through_lightning])
def test_a_float_model_gives_what_it_gave_without_us(caller, path):
    model, x = cnn(), torch.randn(2, 3, 8, 8)
    caller(model, x, path)
    before = without_stack_traces(path)
    with torch_onnx_q.patch():
        caller(model, x, path)
    assert without_stack_traces(path) == before


def test_optimum(tmp_path):
    """It needs transformers 4, and so an environment of its own: tox -e optimum."""
    exporter = pytest.importorskip("optimum.exporters.onnx")
    from transformers import BertConfig, BertModel

    config = BertConfig(vocab_size=50, hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=32)
    model = BertModel(config, add_pooling_layer=False).eval()

    def export(model, name):
        exporter.onnx_export_from_model(model, tmp_path / name, task="feature-extraction", do_validation=False)
        return tmp_path / name / "model.onnx"

    before = export(model, "before").read_bytes()
    with torch_onnx_q.patch():
        assert export(model, "after").read_bytes() == before
        file = File(export(quantized := dynamic(model), "quantized"), quantized)
    assert file.kernels["MatMulIntegerToFloat"] == 6
    tokens = torch.randint(50, (3, 7))
    assert file.db(tokens, torch.ones_like(tokens), torch.zeros_like(tokens)) > 40
