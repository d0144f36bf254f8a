"""Random networks, judged by running the file beside PyTorch. Each is right, stops, or is refused."""

import collections
import contextlib
import re
import warnings

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import torch_onnx_q
from measuring import sqnr
from networks import mixed_network, random_network
from support import arrays, axes, exported
from torch_onnx_q import ExportError

# Faults of PyTorch's kernels, and sizes that a trace cannot leave open.
REFUSALS = (
    "own kernel returns wrong values|unpacks other values|changes no size|pooled 1x1 image"
    "|axis \\d of input|fixes an axis|on aten::adaptive_avg_pool2d .*shapes depend on"
)


def build(seed):
    """Even seeds are static networks from the operator table, and odd ones mix a flow with float operators."""
    if seed % 2:
        return mixed_network(seed // 2)[1:]
    return *random_network(seed // 2), (0,) if seed % 4 else ()


@torch.no_grad()
def result_of(model, x):
    """None if PyTorch does not take the input."""
    try:
        (y,) = arrays(model(x))
    except Exception:
        return None
    return y


def round_ties_the_other_way(pool, inputs, y):
    if not y.is_quantized:
        return y
    exact = pool.forward(inputs[0].dequantize().double()) / y.q_scale() + y.q_zero_point()
    codes = torch.where((exact % 1 - 0.5).abs() < 1e-4, (2 * exact - y.int_repr()).round(), y.int_repr())
    return torch._make_per_tensor_quantized_tensor(codes.to(y.int_repr().dtype), y.q_scale(), y.q_zero_point())


def result_with_other_ties(model, x):
    """A quarter of the averages of four codes lie exactly between two, and either is right."""
    with contextlib.ExitStack() as hooks:
        for module in model.modules():
            if isinstance(module, torch.nn.AvgPool2d):
                hooks.enter_context(module.register_forward_hook(round_ties_the_other_way))
        return result_of(model, x)


def assert_right(file, model, x):
    """To 35 dB. A network that amplifies a flipped code may be as far off as PyTorch is on inputs that flip some."""
    expected, (actual,) = result_of(model, x), file(x)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if (agreement := sqnr(expected, actual)) < 35:
        floor = min(sqnr(expected, result_of(model, x + torch.randn(x.shape) * x.std() / 50)) for _ in range(5))
        floor = min(floor, sqnr(expected, result_with_other_ties(model, x)))
        assert agreement > floor - 3, f"{agreement:.0f} dB on {list(x.shape)}, where PyTorch has {floor:.0f}"


def skips_a_sample(model, x):
    """PyTorch's GroupNorm can, on 1x1 images."""
    body = model.module if isinstance(model, torch.ao.quantization.QuantWrapper) else ()
    norms = [index for index, layer in enumerate(body) if isinstance(layer, torch.nn.GroupNorm)]
    return any(body[:index](model.quant(x)).shape[2:] == (1, 1) for index in norms)


def stops(file, x):
    try:
        file(x)
    except Exception as error:
        return "The file cannot serve this input" in str(error)
    return False


def outcome(seed, with_verify=True):
    try:
        model, x, open_axes = build(seed)
    except Exception:
        return "not built"
    if result_of(model, x) is None or skips_a_sample(model, x):
        return "not built"
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # A warning excuses nothing.
        try:
            file = exported(model, x, **axes(*open_axes))
        except ExportError as error:
            assert re.search(REFUSALS, str(error)), error
            return "refused"
    has_stopped = False
    for extra in (0, 3, 7) if open_axes else (0,):
        other = (
            torch.randn([size + extra * (axis in open_axes) for axis, size in enumerate(x.shape)]) * x.std() + x.mean()
        )
        if result_of(model, other) is None:
            continue
        if extra and stops(file, other):
            has_stopped = True
        else:
            assert_right(file, model, other if extra else x)
    if with_verify:  # It is no judge here, but must not cry wolf.
        result = torch_onnx_q.verify(model, file.proto, [(x,)])
        assert result.ok or np.isnan(result_of(model, x)).all(), result
    return "stops" if has_stopped else "right"


@given(st.integers(0, 10**6))
def test_random_network(seed):
    assert outcome(seed, with_verify=seed % 3 == 0)


@pytest.mark.parametrize("seed", [16, 67, 111, 119, 342, 349, 353, 706, 875, 923, 937, 1243, 1258, 1278])
def test_static_networks_that_once_differed(seed):
    assert outcome(2 * seed) in ("right", "refused")


@pytest.mark.slow
@pytest.mark.parametrize("start", range(0, 2400, 100))
def test_thousands_of_networks(start, record_property):
    counts = collections.Counter(outcome(seed, with_verify=seed % 3 == 0) for seed in range(start, start + 100))
    record_property("counts", dict(counts))
    assert counts["right"] >= 75 and counts["refused"] + counts["stops"] <= 15, counts


def test_a_range_per_token_along_an_axis_that_the_example_shrinks_to_one():
    assert outcome(2337) == "right"
