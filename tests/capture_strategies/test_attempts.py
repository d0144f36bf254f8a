"""Capture makes few attempts, and the report says which and why."""

import re

import pytest
import torch
from torch import nn

import torch_onnx_q
from support import Net, axes, dynamic, mlp
from torch_onnx_q import ExportError, _capture_strategies

X = torch.randn(6, 32)


def attempts(model, x, folder, **settings):
    torch_onnx_q.export(model, (x,), verbose=False, report=True, artifacts_dir=folder, **settings)
    (report,) = folder.glob("*.md")
    table = report.read_text(encoding="utf-8").split("## Capture")[1].split("##")[0]
    return re.findall(r"^\| (.*?) \| (.*?) \| .* \|$", table, re.M)[2:]


def branching():
    return dynamic(Net(lambda m, x: m.fc(x) if x.shape[0] > 3 else -m.fc(x), fc=nn.Linear(32, 8)))


@pytest.mark.parametrize(
    "build, name, reason",
    [(mlp, "PyTorch's own", "nothing in the model"), (lambda: dynamic(mlp()), "stand-in", "holds quantized layers")],
)
def test_an_ordinary_model_is_traced_once(build, name, reason, tmp_path):
    (only,) = attempts(build(), X, tmp_path, **axes(0))
    assert name in only[0] and reason in only[1]


def test_a_second_trace_has_its_reason(tmp_path):
    _, (name, reason) = attempts(branching(), X, tmp_path, **axes(0))
    assert "both sides" in name and "dynamic size" in reason


def test_capture_refuses_at_its_bound(tmp_path, monkeypatch):
    monkeypatch.setattr(_capture_strategies, "MOST_TRACES", 1)
    with pytest.raises(ExportError, match="After 1 traces, the model decides"):
        attempts(branching(), X, tmp_path, **axes(0))
