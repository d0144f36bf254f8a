"""A decoder's trace leaves work out, and must give the program that PyTorch's full trace gives."""

import torch
from torch import nn
from torch.fx.experimental import proxy_tensor
from torch.fx.passes import shape_prop

from support import Net, dynamic
from torch_onnx_q._arguments._graph_spec import GraphSpec, Stage
from torch_onnx_q._arguments._request import make_request
from torch_onnx_q._capture_strategies import capture
from torch_onnx_q._findings import Findings
from torch_onnx_q._tracer import _shortcuts


def nearly_repeated(m, x):
    """Each call comes twice, and differs from its neighbours in one respect."""
    y = m.fc(x)
    tensors = [y, y.half(), y.long(), y[..., :4], y.transpose(0, 1), y.transpose(0, 1).contiguous(), y.sum()]
    results = [tensor * factor for tensor in 2 * tensors for factor in (1, 1.0, True)]
    results += [torch.cat([y, y], axis) for axis in 2 * (0, 1)]
    results += [y.mean(axis, keepdim=keep) for axis in 2 * (0, 1) for keep in (True, False)]
    first, second = y + 1, y + 1
    second.add_(1)
    return *results, first, second


def traced(model, **settings):
    example, axes = (torch.randn(2, 3, 8),), {"x": [0, 1]}
    request = make_request(model, example, None, input_names=["x"], dynamic_axes=axes, evaluate=True, **settings)
    return capture(request, Findings(), []).program


def layouts(program):
    values = (node.meta["val"] for node in program.graph.output_node().args[0])
    return [str((value.dtype, value.shape, value.stride())) for value in values]


def test_the_shortcuts_change_no_layout_and_no_value(monkeypatch):
    model, x = dynamic(Net(nearly_repeated, fc=nn.Linear(8, 8))), torch.randn(4, 5, 8)
    short = traced(model, spec=GraphSpec(Stage.DECODER, model, {}, []))
    monkeypatch.setattr(_shortcuts, "remember_layouts", lambda traced: None)
    assert layouts(short) == layouts(traced(model))
    torch.testing.assert_close(short.module()(x), model(x), check_stride=False, atol=1e-5, rtol=1e-3)
    assert proxy_tensor._extract_tensor_metadata is shape_prop._extract_tensor_metadata
