"""The debug log shows what each pass did, and each error that a fallback took over from."""

import logging
import subprocess
import sys

import pytest
import torch
from torch import nn

import torch_onnx_q
from support import Net, archived, dynamic, mlp
from torch_onnx_q import _targets
from torch_onnx_q._text._log import name_of_pass

X = torch.ones(2, 32)


def messages(caplog):
    return [record.getMessage() for record in caplog.records if record.name == "torch_onnx_q"]


@pytest.mark.parametrize("target", ["onnx", "openvino"])
def test_each_pass_has_a_line_with_its_changes(caplog, target):
    with caplog.at_level(logging.DEBUG, "torch_onnx_q"), torch_onnx_q.options(target=target):
        torch_onnx_q.export(dynamic(mlp()), (X,), verbose=False)
    lines = dict(line.split(": ", 1) for line in messages(caplog) if ": " in line)
    chosen = _targets.load(target)
    assert set(map(name_of_pass, (*chosen.fx_passes, *chosen.ir_passes))) <= set(lines)
    lowering = lines["lower_dynamic_linear" if target == "onnx" else "dynamic_linear_on_floats"]
    assert "-2 torch_onnx_q.dynamic_linear" in lowering and "+2 torch_onnx_q.quantize_dynamic" in lowering


def test_a_fallback_logs_the_error_that_it_swallows(caplog):
    def takes_one_row(m, x):
        assert len(x) == 1, "one row only"
        return m.fc(x)

    model = dynamic(Net(takes_one_row, fc=nn.Linear(32, 4)))
    with caplog.at_level(logging.DEBUG, "torch_onnx_q"):
        torch_onnx_q.export(model, (X[:1],), dynamic_shapes=(({0: torch.export.Dim.AUTO},),), verbose=False)
    assert any(record.exc_info and "one row only" in str(record.exc_info[1]) for record in caplog.records)


def test_it_is_silent_by_default(caplog):
    torch_onnx_q.export(dynamic(mlp()), (X,), verbose=False)
    assert messages(caplog) == []


def test_the_command_logs_to_standard_error(tmp_path):
    torch.jit._serialization.save(archived(dynamic(mlp())), tmp_path / "model.pt")
    command = [sys.executable, "-m", "torch_onnx_q", "analyze", tmp_path / "model.pt", "--input", "x:2,32", "--debug"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "lower_dynamic_linear: " in result.stderr and "lower_dynamic_linear" not in result.stdout
