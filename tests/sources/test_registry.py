"""A source is loaded only when a model needs it, and the others do without what PyTorch plans to remove."""

import os
import subprocess
import sys

import pytest
import torch
from torch import nn

import torch_onnx_q
from support import Net, exported
from torch_onnx_q import _sources
from torch_onnx_q._arguments._request import Request
from torch_onnx_q._cli._models import load_model
from torch_onnx_q._detection import detect
from torch_onnx_q._graph._program import Program
from torch_onnx_q._inventory._layers import find_layers
from torch_onnx_q._recording._table import When

# It removes names only after PyTorch's own modules have read them.
SCRIPT = """
import sys, torch, torch._dynamo, torch.onnx._internal.exporter._compat, torch.export._trace
from torch import nn
from torch.ao.quantization import quantize_dynamic
from torchao import quantization as ao

def mlp():
    return nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 8)).eval()

def with_torchao(config):
    model = mlp()
    ao.quantize_(model, config)
    return model

x = torch.randn(3, 32)
models = {{
    "float": mlp(),
    "int4": with_torchao(ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32))),
    "int8": with_torchao(ao.Int8DynamicActivationInt8WeightConfig()),
    "dynamic": quantize_dynamic(mlp()),
}}
torch.onnx.export(mlp(), (x,), verbose=False)
{removal}
import torch_onnx_q
for name in {names}:
    program = torch_onnx_q.export(models[name], (x,), verbose=False)
    assert torch_onnx_q.verify(models[name], program, [(x,)]).ok, name
    ours = [module.split(".") for module in sys.modules if module.startswith("torch_onnx_q.")]
    loaded = {{parts[2] for parts in ours if parts[1] == "_sources" and len(parts) > 2 and parts[2][0] != "_"}}
    print(name, *sorted(loaded | {{"interpreter" for parts in ours if parts[1] == "_torchscript"}}))
"""
WITHOUT_SCRIPT = """
from torch_onnx_q import _upstream
for name in ("ScriptModule", "ScriptFunction", "ScriptMethod", "ModuleObject"):
    _upstream.NAMES[name] += "_that_is_gone"
del torch.ScriptModule, torch.ScriptFunction, torch.ScriptMethod
"""


def sources_after_each(names, removal):
    script = SCRIPT.format(names=names, removal=removal)
    environment = {**os.environ, "ORT_DISABLE_TELEMETRY": "1"}
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, env=environment)
    assert result.returncode == 0, result.stderr[-3000:]
    return result.stdout.splitlines()


def test_without_sub_byte_types_and_torchscript_each_model_loads_only_its_own_source():
    removal = "del torch.quint4x2, torch.quint2x4" + WITHOUT_SCRIPT
    assert sources_after_each(["float", "int4", "dynamic"], removal) == [
        "float",
        "int4 torchao",
        "dynamic torch_ao torchao",
    ]


def test_without_any_quantized_type_float_and_torchao_models_export():
    removal = "del torch.quint4x2, torch.quint2x4, torch.quint8, torch.qint8, torch.qint32"
    assert sources_after_each(["float", "int8"], removal) == ["float", "int8 torchao"]


@pytest.mark.parametrize("name", _sources.names())
def test_a_call_of_each_operator_finds_its_source(name):
    source = _sources.load(name)
    operators = [operator for operator, when in source.table.rows if when is When.ALWAYS]
    assert [operator for operator in operators if source not in _sources.of_operator(operator)] == []


def test_no_two_sources_have_a_row_for_one_call():
    rows = [key for name in _sources.names() for key in _sources.load(name).table.rows]
    assert len(rows) == len(set(rows))


def test_a_class_is_known_by_its_package_and_not_by_its_name():
    class ObserverBase(nn.Module):
        def forward(self, x):
            return x * 2

    model, x = Net(lambda m, x: m.double_it(x), double_it=ObserverBase()), torch.randn(2, 4)
    assert exported(model, x).db(x) == 200


def test_an_error_that_mentions_quantization_does_not_choose_the_exporter(path):
    def fails_in_the_old_exporter(m, x):
        if torch.jit.is_tracing():
            raise RuntimeError("nothing here is quantized")
        return x + 1

    with pytest.raises(RuntimeError, match="nothing here is quantized"):
        torch_onnx_q.export(Net(fails_in_the_old_exporter), (torch.randn(2),), path, dynamo=False)


def test_a_model_that_quantizes_inside_forward_is_ours_whatever_the_old_exporter_says(path):
    def forward(m, x):
        if torch.jit.is_tracing():
            raise RuntimeError("no")
        return torch.quantize_per_tensor(x, 0.1, 128, torch.quint8).dequantize()

    model, x = Net(forward), torch.randn(2, 4)
    file = exported(model, x, dynamo=False)
    assert file.db(x) == 200 and file.operators["QuantizeLinear"] == 1


def test_quantization_inside_a_scripted_function_is_heard():
    @torch.jit._script.script
    def round_trip(x):
        return torch.quantize_per_tensor_dynamic(x, torch.quint8, False).dequantize()

    model, x = Net(lambda m, x: m.part(x), part=round_trip), torch.randn(2, 4)
    assert detect(Request(model, (x,))).in_calls.source


def opaque(name, kernel, schema="(Tensor x) -> Tensor"):
    """An operator whose body no trace sees."""
    operator = torch.library.custom_op(f"testing::{name}", kernel, mutates_args=(), schema=schema)
    operator.register_fake(lambda x, *others: torch.empty_like(x))
    return operator


by_step = opaque("by_step", lambda x, step: (x / step).round() * step, "(Tensor x, Tensor step) -> Tensor")
BEFORE_A_LAYER = {
    "a scale from the values": (lambda x: by_step(x, x.abs().max() / 127), True),
    "16 bits": (opaque("fine", lambda x: (x * 8000).round() / 8000), True),
    "1 bit": (opaque("binary", torch.sign), True),
    "a clamp": (opaque("narrow", lambda x: x.clamp(-0.25, 0.25)), False),
    "a function in 16 bits": (opaque("coarse", lambda x: x.bfloat16().tanh().float()), False),
    "a name": (opaque("quantum_leap", lambda x: x * 2), False),
}


@pytest.mark.parametrize("name", BEFORE_A_LAYER)
def test_an_operator_of_a_library_is_suspected_for_what_it_does(name):
    function, rounds = BEFORE_A_LAYER[name]
    model = Net(lambda m, x: m.fc(function(x)), fc=nn.Linear(32, 4))
    program = Program(torch.export.export(model, (torch.randn(3, 32),)))
    assert [bool(layer.suspicion) for layer in find_layers(program, ())] == [rounds]


def test_a_saved_program_of_aten_operators_needs_no_library(tmp_path, monkeypatch):
    members = {"codes": torch.randint(-99, 99, (8, 32), dtype=torch.int8), "scales": torch.rand(8)}
    model = Net(lambda m, x: torch.ops.aten._weight_int8pack_mm(x, m.codes, m.scales), **members)
    torch.export.save(torch.export.export(model, (torch.randn(2, 32),)), tmp_path / "model.pt2")
    monkeypatch.setitem(sys.modules, "torchao.quantization", None)
    assert isinstance(load_model(str(tmp_path / "model.pt2"), allow_pickle=False), torch.export.ExportedProgram)


@pytest.mark.parametrize(
    "operator, quantizes",
    [
        ("tensorrt::quantize_op", True),
        ("aimet::quantize_dequantize", True),
        ("aten::lstm", False),
        ("my::quantize", False),
    ],
)
def test_only_a_source_makes_an_operator_a_sign_of_quantization(operator, quantizes):
    assert _sources.is_quantizing(operator) == quantizes
