"""The fallbacks, the error when none works, and `analyze()`."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from onnxscript import opset18 as op
from torch import Tensor, nn

import torch_onnx_q
from support import Net, axes, dynamic, exported, mlp, quantized
from torch_onnx_q import ExportError

X = torch.linspace(-1, 2, 96).reshape(3, 32)
library = torch.library.Library("testing", "FRAGMENT")


@torch.library.custom_op("testing::squash", mutates_args=())
def squash(x: Tensor, limit: float) -> tuple[Tensor, Tensor]:
    y = x.clone()
    y[:, 0] *= 2
    return limit * torch.tanh(y / limit), x.sum(0)


@torch.library.custom_op("testing::in_numpy", mutates_args=())
def in_numpy(x: Tensor, shift: int) -> Tensor:
    return torch.from_numpy(np.roll(x.numpy(force=True), shift, -1) + 1)


squash.register_fake(lambda x, limit: (torch.empty_like(x), x.new_empty(x.shape[1:])))
in_numpy.register_fake(lambda x, shift: torch.empty_like(x))
library.define("plain(Tensor x) -> Tensor")
library.impl("plain", lambda x: x.sin() + 1, "CPU")
torch.library.register_fake("testing::plain", torch.empty_like, lib=library)
for name, function in (("softsign", nn.functional.softsign), ("cos", torch.cos), ("sin", torch.cos)):
    library.define(f"{name}(Tensor x, float output_scale, int output_zero_point) -> Tensor")
    library.impl(
        name, lambda x, *grid, f=function: torch.quantize_per_tensor(f(x.dequantize()), *grid, x.dtype), "QuantizedCPU"
    )

FALLBACKS = {
    "aten.hardshrink.default": (lambda m, x: nn.functional.hardshrink(x), "decomposition"),
    "testing.squash.default": (lambda m, x: squash(x, 2.0), "Python body"),
    "testing.plain.default": (lambda m, x: torch.ops.testing.plain(x), "Python body"),
    "testing.in_numpy.default": (lambda m, x: x + in_numpy(m.shift * 2, 1), "constant inputs"),
}


@pytest.mark.parametrize("quantize", [lambda model: model, dynamic])
@pytest.mark.parametrize("name", FALLBACKS)
def test_fallback(name, quantize):
    function, how = FALLBACKS[name]
    model = quantize(Net(lambda m, x: function(m, m.fc(x)), fc=nn.Linear(32, 8), shift=nn.Parameter(torch.randn(8))))
    assert exported(model, X, **axes(0)).db(X[:2]) > 100
    assert how in torch_onnx_q.analyze(model, X).fallbacks[name]


def test_folding_leaves_the_users_program_whole():
    model = Net(FALLBACKS["testing.in_numpy.default"][0], shift=nn.Parameter(torch.randn(32)))
    program = torch.export.export(model, (X,))
    assert exported(program).db(X) > 100 and list(program.state_dict) == ["shift"] and not program.constants


def test_a_float_twin_is_used_only_if_it_matches_the_kernel():
    model = Net(lambda m, x: torch.ops.testing.cos(x, 0.01, 128))
    assert exported(model, quantized(4, 8), **axes(0)).steps(quantized(9, 8)) <= 1
    assert "float twin" in torch_onnx_q.analyze(model, quantized(4, 8)).fallbacks["testing::cos"]
    with pytest.raises(ExportError, match="no float operator matches"):
        exported(Net(lambda m, x: torch.ops.testing.sin(x, 0.01, 128)), quantized(4, 8))


def test_the_user_can_translate_an_unknown_quantized_operator():
    table = {torch.ops.testing.softsign.default: lambda x, scale, zero_point: op.Softsign(x)}
    file = exported(
        Net(lambda m, x: torch.ops.testing.softsign(x, 0.01, 128)), quantized(4, 8), custom_translation_table=table
    )
    assert file.steps(quantized(4, 8)) <= 1 and file.operators["Softsign"] == 1


class Rolling(nn.Module):
    def forward(self, x):
        return in_numpy(x, 3)


def unsupported_model():
    def function(m, x):
        y = m.second(m.first(m.fc(x)))
        codes = torch.ops.testing.sin(torch.quantize_per_tensor(y, 0.1, 128, torch.quint8), 0.01, 128)
        return torch.linalg.eigvalsh(codes.dequantize()[:, :3])

    return dynamic(Net(function, fc=nn.Linear(32, 8), first=Rolling(), second=Rolling()))


def test_one_error_lists_every_unsupported_node():
    with pytest.raises(ExportError) as caught:
        exported(unsupported_model(), X)
    message = str(caught.value)
    assert "3 operators cannot be exported" in message
    for expected in (
        "testing.sin.default",
        "eigh",
        "in module 'first'",
        "in module 'second'",
        "return in_numpy(x, 3)",
        "test_dispatching.py:",
    ):
        assert expected in message
    assert (
        "def testing_in_numpy(x, shift):" in message
        and "torch.ops.testing.in_numpy.default: testing_in_numpy" in message
    )


def test_a_translation_that_fails_names_its_node():
    with pytest.raises(ExportError, match=r"translate.*aten.relu.default in module '1'.*ZeroDivisionError"):
        exported(dynamic(mlp()), X, custom_translation_table={torch.ops.aten.relu.default: lambda x: 1 / 0})


class TestAnalyze:
    def test_a_model_that_exports(self, tmp_path, monkeypatch):
        monkeypatch.chdir(tmp_path)
        model = torch.ao.quantization.quantize_dynamic(nn.Sequential(*mlp(), nn.BatchNorm1d(32)).eval(), {"0"})
        analysis = torch_onnx_q.analyze(model, (X,))
        assert not analysis.unsupported and analysis.error is None and not list(tmp_path.iterdir())
        assert [(layer.module, layer.weights, layer.activations) for layer in analysis.layers] == [
            ("0", "int8 per tensor", "dynamic, 7 bits"),
            ("2", "float32", "float"),
        ]
        assert analysis.parameters["int8"] == 2048 and analysis.buffers == {"float32": 64}
        assert analysis.float_bytes - analysis.bytes == 3 * 2048 - 4
        assert (analysis.inputs, json.loads(analysis.to_json())["float_layers"]) == (["input float32 [3, 32]"], ["2"])
        assert "Still float: 2" in str(analysis) and "| 0 | linear |" in analysis.to_markdown()

    def test_it_takes_the_arguments_of_export(self, path):
        model = dynamic(Net(lambda m, x: m.fc(in_numpy(x, 1)), fc=nn.Linear(32, 8)))
        table = {torch.ops.testing.in_numpy.default: lambda x, shift: op.Identity(x)}
        settings = {"custom_translation_table": table, "opset_version": 17, "verify": True, **axes(0)}
        analysis = torch_onnx_q.analyze(model, [X], path, output_names=["y"], **settings)
        assert analysis.error is None and analysis.outputs[0].startswith("y float32 [s") and not path.exists()
        assert "from 13 to" in torch_onnx_q.analyze(model=model, args=X, opset_version=7).error
        with pytest.raises(TypeError, match="opset"):
            torch_onnx_q.analyze(model, X, opset=17)

    def test_keywords_in_each_place_that_takes_them(self):
        model = dynamic(mlp())
        calls = [((), {"input": X}), (({"input": X},),)]
        assert all(torch_onnx_q.analyze(model, *call).inputs == ["input float32 [3, 32]"] for call in calls)
        assert torch_onnx_q.analyze(model, kwargs={"input": X}).error is None

    def test_an_exported_program_is_not_changed(self):
        program = torch.export.export(mlp(), (X,))
        before = str(program)
        assert torch_onnx_q.analyze(program).operators_before == {"aten.linear.default": 2, "aten.relu.default": 1}
        assert str(program) == before

    def test_a_model_that_cannot_be_captured(self):
        analysis = torch_onnx_q.analyze(Net(lambda m, x: x if x.sum() > 0 else -x), X)
        assert "depend on tensor values" in analysis.error and "does not export" in str(analysis)

    def test_each_repro_fails_on_its_operator_alone(self, tmp_path):
        analysis = torch_onnx_q.analyze(unsupported_model(), X)
        assert [len(entry.nodes) for entry in analysis.unsupported] == [2, 1, 1]
        assert json.loads(analysis.to_json())["unsupported"][0]["example"]["module"] == "first"
        for entry, script in zip(analysis.unsupported, analysis.write_repro(tmp_path / "new"), strict=True):
            run = subprocess.run([sys.executable, script], capture_output=True, text=True, cwd=tmp_path)
            assert f"on {entry.operator} in the root module: 1 operator cannot be exported" in run.stderr
            assert "test_dispatching" not in script.read_text()
