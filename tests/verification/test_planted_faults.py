"""No fault that moves an output by 5% of its spread passes `verify`."""

import pytest
import torch
from torch import nn
from torch.ao import quantization as tq
from torch.ao.quantization import quantize_fx
from torchao import quantization as ao
from torchao.quantization import qat

import torch_onnx_q
import zoo
from faults import visible_faults
from support import archived, cnn, dynamic, static

GENERATOR = torch.Generator().manual_seed(1)
ROWS, IMAGES = torch.randn(12, 32, generator=GENERATOR), torch.randn(4, 3, 16, 16, generator=GENERATOR)
TOKENS = torch.randint(40, (3, 8), generator=GENERATOR)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.third = nn.Linear(32, 64), nn.Linear(64, 32), nn.Linear(32, 32)
        self.norm = nn.LayerNorm(32)

    def forward(self, x):
        return self.third(self.norm(x + self.second(self.first(x).relu())))


class Tagger(nn.Module):
    def __init__(self, recurrent=nn.GRU):
        super().__init__()
        self.table, self.head = nn.Embedding(40, 32), nn.Linear(32, 16)
        self.recurrent = recurrent(32, 32, batch_first=True)

    def forward(self, tokens):
        return self.head(self.recurrent(self.table(tokens))[0])


class Looping(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.head = nn.Linear(32, 32), nn.Linear(32, 8)

    def forward(self, x):
        if x.abs().sum() > 0:
            x = self.inner(x).tanh()
        return self.head(x)


def by_torchao(config, model=None, dtype=torch.float32):
    model = (model or Residual()).to(dtype).eval()
    ao.quantize_(model, config, lambda module, name: isinstance(module, (nn.Linear, nn.Embedding)))
    return model


def fake_quantized():
    model = quantize_fx.prepare_qat_fx(Residual().train(), tq.get_default_qat_qconfig_mapping(), (ROWS,))
    model(ROWS)
    return model.apply(tq.disable_observer).eval()


def torchao_qat():
    activations = qat.IntxFakeQuantizeConfig(torch.int8, "per_token", is_symmetric=False)
    weights = qat.IntxFakeQuantizeConfig(torch.int4, group_size=32)
    return by_torchao(qat.QATConfig(activation_config=activations, weight_config=weights, step="prepare"))


def with_a_table():
    specs = {
        nn.Embedding: tq.float_qparams_weight_only_qconfig,
        **dict.fromkeys((nn.GRU, nn.Linear), tq.default_dynamic_qconfig),
    }
    return tq.quantize_dynamic(Tagger().eval(), specs)


INT4 = ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32))
INEXACT, FOR_RUNTIME = {"exact": False}, {"exact": False, "target": "onnxruntime"}
# The model, its input, and options.
FILES = {
    "dynamic": (lambda: dynamic(Residual()), ROWS, {}),
    "table_and_gru": (with_a_table, TOKENS, {}),
    "static_cnn": (lambda: static(cnn(), IMAGES), IMAGES, {}),
    "fx": (lambda: zoo.fx_static(Residual().eval(), ROWS), ROWS, {}),
    "qat": (fake_quantized, ROWS, {}),
    "pt2e": (lambda: zoo.pt2e(Residual().eval(), ROWS, zoo.quantizer("x86")), ROWS, {}),
    "int8_activations": (lambda: by_torchao(ao.Int8DynamicActivationInt8WeightConfig()), ROWS, {}),
    "int4_table": (lambda: by_torchao(INT4, Tagger()), TOKENS, {"target": "onnxruntime"}),
    "torchao_qat": (torchao_qat, ROWS, {}),
    "inexact": (lambda: dynamic(Residual()), ROWS, INEXACT),
    "inexact_lstm": (lambda: dynamic(Tagger(nn.LSTM)), TOKENS, FOR_RUNTIME),
    "inexact_int4": (lambda: by_torchao(INT4), ROWS, FOR_RUNTIME),
    "inexact_openvino": (lambda: dynamic(Residual()), ROWS, {"exact": False, "target": "openvino"}),
    "float16": (lambda: by_torchao(ao.Int8WeightOnlyConfig(), dtype=torch.float16), ROWS.half(), {}),
    "bfloat16": (lambda: by_torchao(ao.Int8WeightOnlyConfig(), dtype=torch.bfloat16), ROWS.bfloat16(), {}),
    "script": (lambda: archived(dynamic(Tagger())), TOKENS, {}),
    "script_with_a_branch": (lambda: archived(dynamic(Looping())), ROWS, {}),
    "traced_static": (lambda: archived(static(cnn(), IMAGES), (IMAGES,)), IMAGES, {}),
}


def passing_faults(name, count):
    build, x, options = FILES[name]
    model = build()
    with torch_onnx_q.options(**options):
        proto = torch_onnx_q.export(model, (x,), verbose=False).model_proto
    result = torch_onnx_q.verify(model, proto, [(x,)])
    assert result.ok and result.layers, result
    return [
        text for text, faulty in visible_faults(proto, (x,), count) if torch_onnx_q.verify(model, faulty, [(x,)]).ok
    ]


@pytest.mark.sampled(every=3)
@pytest.mark.parametrize("name", FILES)
def test_a_few_faults(name):
    assert passing_faults(name, 2) == []


@pytest.mark.slow
@pytest.mark.parametrize("name", FILES)
def test_many_faults(name):
    assert passing_faults(name, 40) == []
