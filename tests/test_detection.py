"""`detect()` gives each kind of evidence, and runs the model only if it is asked about calls."""

import torch
from torch import nn

from support import Net, dynamic, mlp, quantized
from torch_onnx_q._arguments._request import Request
from torch_onnx_q._detection import detect

X = torch.randn(2, 32)


def test_a_look_is_enough_for_layers_and_inputs():
    never_run = Net(lambda m, x: 1 / 0, body=dynamic(mlp()))
    assert "layers" in detect(Request(never_run, (X,))).summary()
    assert "input" in detect(Request(nn.ReLU(), (quantized(2, 4),))).summary()
    assert not detect(Request(mlp(), (X,))).summary()


def test_a_weight_that_is_rounded_by_hand_shows_in_calls_and_in_arithmetic():
    model = Net(lambda m, x: nn.functional.linear(x, m.fc.weight.sign() * 0.1), fc=nn.Linear(32, 8))
    assert detect(Request(model, (X,))).in_calls.rounded_weight
    assert not detect(Request(mlp(), (X,))).in_calls.rounded_weight
    programs = (torch.export.export(each, (X,)) for each in (model, mlp()))
    assert [detect(Request(program)).in_arithmetic for program in programs] == [True, False]
