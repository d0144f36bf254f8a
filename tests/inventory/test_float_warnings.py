"""Whenever a model looks quantized and its file is not, the export says so."""

import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.ao import quantization as tq

import torch_onnx_q
from support import DYNAMIC, File, Net, dynamic, exported, mlp, static
from torch_onnx_q import ExportError, ExportWarning

X = torch.randn(4, 32, generator=torch.Generator().manual_seed(0))


def layer(function, **tensors):
    module = Net(function)
    for name, tensor in tensors.items():
        module.register_buffer(name, tensor)
    return module


def codes(dtype):
    return torch.randn(32, 32).mul(3).to(dtype)


def unpacked(m, x):
    codes = (m.packed[..., None] >> torch.arange(0, 32, 4)) & 15
    return x @ ((codes.flatten(1) - 8) * m.scale).tanh().T


def halves(m, x):
    weight = torch.empty(32, 32)
    weight[:16], weight[16:] = m.packed >> 4, m.packed & 15
    return x @ ((weight - 8) * m.scale).tanh().T


SCALE = torch.rand(32, 1)
# None of these is codes times a scale.
STORED = {
    "int8": lambda: layer(lambda m, x: F.linear(x, (m.codes * m.scale).sin()), codes=codes(torch.int8), scale=SCALE),
    "on_the_left": lambda: layer(lambda m, x: (m.codes.sin() @ x.T).T, codes=codes(torch.int8)),
    "einsum": lambda: layer(lambda m, x: torch.einsum("bi,oi->bo", x, m.codes.sin()), codes=codes(torch.int8)),
    "nibbles": lambda: layer(unpacked, packed=torch.randint(2**31, (32, 4), dtype=torch.int32), scale=SCALE),
    "written_in_halves": lambda: layer(halves, packed=codes(torch.uint8)[:16].clone(), scale=SCALE),
    "two_scales": lambda: layer(lambda m, x: x @ (m.codes * m.scale * m.scale.T), codes=codes(torch.int8), scale=SCALE),
    "float8": lambda: layer(lambda m, x: F.linear(x, m.codes.float().sin()), codes=codes(torch.float8_e4m3fn)),
}


@pytest.mark.sampled(every=3)
@pytest.mark.parametrize("name", STORED)
@pytest.mark.parametrize("neighbour", [lambda model: model, dynamic])
def test_codes_that_become_a_weight_are_named_and_stay_packed(name, neighbour, capsys, path):
    model = neighbour(nn.Sequential(nn.Linear(32, 32), STORED[name]()).eval())
    with pytest.warns(ExportWarning, match=r"stored integers.*In: 1\.$"):
        file = exported(model, X)
        torch_onnx_q.export(model, X)
    weights = [tensor for key, tensor in file.tensors.items() if not key.startswith("0.") and tensor.any()]
    assert file.db(X) > 100 and max(tensor.nbytes for tensor in weights) <= 1024
    summary = capsys.readouterr().out
    assert f"{int(neighbour is dynamic)} of 2 layers quantized." in summary and summary.count("Warning:") == 1
    assert 1024 * 4 <= torch_onnx_q.analyze(model, X).float_bytes - 33 * 32 * 4 < 1200 * 4


@torch.library.custom_op("testing::fake_quantize_in_numpy", mutates_args=())
def fake_quantize_in_numpy(x: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(np.round(x.numpy() * 4) / 4)


fake_quantize_in_numpy.register_fake(torch.empty_like)


@pytest.mark.parametrize(
    "function, message",
    [
        (lambda m, x: F.linear(x, fake_quantize_in_numpy(m.weight).sin()), "rounds its weight"),
        (lambda m, x: F.linear(x, (m.weight * 9).round().sin()), "rounds its weight"),
        (lambda m, x: F.linear(x, m.weight + (m.weight.sign() - m.weight).detach() / 2), "rounds its weight"),
        (lambda m, x: F.linear(x + ((x * 9).round() / 9 - x).detach(), m.weight), "rounds its input"),
        (lambda m, x: (x * 9).to(torch.int8).float() @ m.weight, "rounds its input"),
    ],
)
def test_rounding_before_a_product(function, message):
    with pytest.warns(ExportWarning, match=rf"{message}.*In: 0\.$"):
        assert exported(nn.Sequential(layer(function, weight=torch.randn(32, 32))).eval(), X).db(X) > 100


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: F.linear(x, m.weight * m.mask),
        lambda m, x: F.linear(x, m.weight[m.order]),
        lambda m, x: F.linear(x, m.weight).round(),
        lambda m, x: F.linear(x.masked_fill(m.mask[:4], 0), m.weight),
    ],
)
def test_masks_permutations_and_other_roundings_are_no_sign(function):
    tensors = {"weight": torch.randn(32, 32), "mask": torch.randn(32, 32) > 0, "order": torch.randperm(32)}
    assert not torch_onnx_q.analyze(layer(function, **tensors), X).warnings


def test_a_quantization_config_on_float_layers():
    model = mlp()
    model.config = types.SimpleNamespace(quantization_config={"quant_method": "fp8"})
    with pytest.warns(ExportWarning, match=r"quantization_config.*In: 0, 2\."):
        exported(model, X)
    assert not torch_onnx_q.analyze(dynamic(model), X).warnings


def test_weights_that_a_hook_expands():
    def expand(module, inputs):
        module.weight = torch.from_numpy(module.stored[0] * np.float32(0.1))

    model = layer(lambda m, x: F.linear(x, m.weight), codes=codes(torch.int8).repeat(4, 1))
    model.stored = [model.codes.numpy()]
    model.register_forward_pre_hook(expand)
    with pytest.warns(ExportWarning, match="16.4 kB of floats, and the model only 4.1 kB"):
        exported(dynamic(nn.Sequential(model)), X)


@torch.library.custom_op("testing::unpacked_in_numpy", mutates_args=())
def unpacked_in_numpy(packed: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(packed.numpy() / np.float32(9))


unpacked_in_numpy.register_fake(lambda packed: packed / 9)


def test_a_packed_constant_is_not_folded_into_a_larger_one():
    model = layer(lambda m, x: F.linear(x, unpacked_in_numpy(m.codes)), codes=codes(torch.int8))
    with pytest.raises(ExportError, match=r"(?s)unpacked_in_numpy.*packed tensor as a larger one"):
        exported(model, X)


def test_the_old_exporter_is_not_quiet_either(path):
    with pytest.warns(ExportWarning, match=r"looks quantized.*In: 0\."):
        torch_onnx_q.export(nn.Sequential(STORED["int8"]()).eval(), X, path, dynamo=False)


def test_float16_counts_as_quantized_only_in_a_float32_model():
    assert [x.is_quantized for x in torch_onnx_q.analyze(mlp().half(), X.half()).layers] == [False] * 2
    assert [x.is_quantized for x in torch_onnx_q.analyze(dynamic(mlp(), dtype=torch.float16), X).layers] == [True] * 2


def test_a_fake_quantized_embedding_needs_no_convert():
    model = nn.Sequential(nn.Embedding(20, 16)).train()
    model.qconfig = tq.default_embedding_qat_qconfig
    tq.prepare_qat(model, tq.get_embedding_qat_module_mappings(), inplace=True)(tokens := torch.arange(20))
    file = exported(model.apply(tq.disable_observer).eval(), tokens, verify=True)
    assert file.db(tokens) > 100 and file.largest_float() == 20


class TestIdleOptions:
    @staticmethod
    def idle(model, settings=(), **options):
        with torch_onnx_q.options(**options):
            return [note for note in torch_onnx_q.analyze(model, X, **dict(settings)).notes if "no effect" in note]

    def test_each_is_named(self):
        assert "exact=False" in self.idle(static(mlp(), X), exact=False)[0]
        assert "uint8_weights=True" in self.idle(dynamic(mlp()), uint8_weights=True)[0]
        assert "target='tensorrt'" in self.idle(mlp(), target="tensorrt")[0]
        assert "target='onnxruntime'" in self.idle(dynamic(mlp()), target="onnxruntime")[0]
        assert "custom_opsets" in self.idle(mlp(), {"custom_opsets": {"mine": 2}})[0]
        program = torch.export.export(mlp(), (X,))
        assert "dynamic_shapes" in self.idle(program, {"dynamic_shapes": ({0: DYNAMIC},)})[0]

    def test_one_that_had_an_effect_is_not(self):
        assert not self.idle(dynamic(mlp()), exact=False, uint8_weights=True)
        assert not self.idle(static(mlp(), X), target="openvino")


def test_a_mask_of_bytes_is_no_sign_for_the_old_exporter(path):
    model = layer(lambda m, x: x * m.mask[:4], mask=torch.ones(32, 32, dtype=torch.uint8).tril()).eval()
    torch_onnx_q.export(model, X, path, dynamo=False)
    assert File(path, model).db(X) > 100
