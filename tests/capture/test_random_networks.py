"""Random static networks agree with PyTorch, layer by layer and to the end."""

import re

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import torch_onnx_q
from networks import random_network


def check(seed):
    model, x = random_network(seed)
    try:
        model(x)
    except (RuntimeError, ValueError):  # PyTorch cannot run it, and the exporter must say so.
        with pytest.raises(torch_onnx_q.ExportError, match="model itself fails"):
            torch_onnx_q.export(model, x, verbose=False)
        return
    try:
        program = torch_onnx_q.export(model, x, verbose=False, dynamic_shapes=({0: "batch"},) if seed % 2 else None)
    except torch_onnx_q.ExportError as error:  # The faults of PyTorch's kernels that these networks can meet.
        assert re.search("own kernel returns wrong values|changes no size|pooled 1x1 image", str(error))
        return
    norms = [index for index, layer in enumerate(model.module) if isinstance(layer, torch.nn.GroupNorm)]
    if any(model.module[:index](model.quant(x)).shape[2:] == (1, 1) for index in norms):
        return  # PyTorch's kernel can skip the last sample here.
    result = torch_onnx_q.verify(model, program, [(x,)])
    assert result.ok, f"{model}\n{result}"


@settings(max_examples=40)
@given(st.integers(0, 10**6))
def test_random_network(seed):
    check(seed)


@pytest.mark.parametrize("seed", [16, 67, 111, 119, 342, 349, 353, 706, 875, 923, 937, 1243, 1258, 1278])
def test_networks_that_once_differed(seed):
    check(seed)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2000))
def test_thousands_of_networks(seed):
    check(seed)
