"""Random static networks agree with PyTorch, layer by layer and to the end."""

import re

import pytest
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
        assert re.search(
            r"conv_transpose2d.*own kernel returns wrong values|interpolate.*(changes no size|1x1 image)", str(error)
        )
        return
    result = torch_onnx_q.verify(model, program, [(x,)])
    assert result.ok, f"{model}\n{result}"


@settings(max_examples=40)
@given(st.integers(0, 10**6))
def test_random_network(seed):
    check(seed)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2000))
def test_thousands_of_networks(seed):
    check(seed)
