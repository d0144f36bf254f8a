"""Each primitive is a well-formed operator, and each view names its arguments."""

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from torch_onnx_q import _ops
from torch_onnx_q._ops import _views


def floats(*shape):
    return torch.randn(shape)


def codes(*shape, dtype=torch.uint8):
    return torch.randint(100, shape, dtype=dtype)


def scales(*shape):
    return torch.rand(shape) + 0.1


def weight(*shape):
    return codes(*shape, dtype=torch.int8)


def shapeless(*shape, dtype=torch.float32):
    """For a marker, which has no values to compute."""
    return torch.empty(shape, dtype=dtype, device="meta")


def loop_exit():
    trips, flag = shapeless(dtype=torch.int64), shapeless(dtype=torch.bool)
    return 0, trips, flag, flag, [shapeless(3)], [shapeless(3)], [shapeless(2)], [0], 5


CHOICES = torch.tensor([[0, 1], [2, 0], [1, 2]])
SAMPLES = {
    "add_and_rms_norm": lambda: (floats(2, 3, 8), floats(2, 3, 8), floats(8), 1e-6),
    "align_mask": lambda: (torch.tensor([[1, 1, 0, 0]]), torch.tensor([[5]]), floats(1, 1, 4, 8)),
    "stop_if": lambda: (floats(3, 4).T, torch.tensor(False), "a message"),
    "cached_attention": lambda: (
        *(floats(2, 1, 64), None, None, floats(2, 1, 3, 16), floats(2, 1, 3, 16)),
        *(torch.tensor([3, 1]).int(), torch.tensor(4).int(), floats(9, 8), floats(9, 8), 2, 0.3, 2, False),
    ),
    "general_cached_attention": lambda: (*SAMPLES["cached_attention"](), floats(2), 3.0, None),
    "expert_input": lambda: (floats(3, 4), CHOICES, torch.tensor(1)),
    "add_expert": lambda: (floats(3, 4), floats(2, 4), CHOICES, scales(3, 2), torch.tensor(1)),
    "chosen_experts": lambda: (CHOICES,),
    "gated_experts": lambda: (
        *(floats(3, 32), CHOICES, scales(3, 2), codes(3, 64, 16), scales(3, 64, 2), codes(3, 64, 1), floats(3, 64)),
        *(codes(3, 32, 16), scales(3, 32, 2), None, None, 4, 1.5, 1.0, 2.0, True),
    ),
    "linear_attention": lambda: (
        *(floats(2, 3, 2, 4), floats(2, 3, 2, 4), floats(2, 3, 2, 5), floats(2, 2, 4, 5)),
        *(-scales(2, 3, 2, 1), scales(2, 3, 2, 1)),
    ),
    "move_padding_last": lambda: (torch.tensor([[5, 6, 7]]), torch.tensor([[1, 0, 1, 1]])),
    "rms_norm": lambda: (floats(2, 3, 8), floats(8), 1e-6),
    "rotate": lambda: (floats(2, 3, 4, 8), floats(1, 1, 4, 2), floats(1, 1, 4, 2), True),
    "split_columns": lambda: (floats(3, 8), [2, 6]),
    "attention": lambda: (floats(2, 4, 5, 8), floats(2, 2, 5, 8), floats(2, 2, 5, 8), None, True, 0.3),
    "block_gather": lambda: (codes(10, 16), torch.tensor([[1, 7]]), scales(10, 2), None, 4),
    "block_gather_half": lambda: (codes(10, 16), torch.tensor([[1, 7]]), scales(10, 2), None, 4),
    "block_matmul": lambda: (floats(3, 32), codes(10, 16), scales(10, 2), codes(10, 1), floats(10), 4, True),
    "branch": lambda: (torch.tensor(True), [floats(3, 4)], [floats(3, 4)], [0]),
    "checkpoint": lambda: (floats(3, 4).T, "label"),
    "clip_codes": lambda: (codes(3, 4).T, 10, 50),
    "decode_weight": lambda: (codes(4, 5), "nf4", floats(16), 10, scales(4, 3), None, None, [1, 4], None, [2, 20]),
    "dequantize": lambda: (codes(3, 4).T, 0.1, 5),
    "dequantize_blocks": lambda: (codes(4, 8), scales(4, 2), codes(4, 2), floats(4, 1)),
    "dequantize_channels": lambda: (weight(4, 8), scales(4), weight(4), 0),
    "dequantize_native": lambda: (codes(16), "uint4", [8, 4], scales(2, 4), codes(4), 0),
    "dynamic_linear": lambda: (floats(2, 3, 8), weight(4, 8), scales(4), None, floats(4), 127),
    "fused_attention": lambda: (floats(2, 5, 16), floats(2, 6, 16), floats(2, 6, 16), floats(1, 1, 5, 6), 4, 0.5),
    "fused_recurrence": lambda: (
        "gru",
        floats(5, 2, 3),
        [floats(2, 4)],
        floats(12, 3),
        floats(12, 4),
        floats(24),
        [],
        False,
    ),
    "integer_matmul": lambda: (codes(3, 8), scales(), codes(), weight(8, 4), scales(4), None, floats(4)),
    "loop_enter": lambda: (0, [shapeless(3)], [0]),
    "loop_exit": loop_exit,
    "opaque": lambda: ("library::operator", 0, [shapeless(3)], [3, 2], torch.float32),
    "quantize": lambda: (floats(3, 4).T, 0.1, 5, 0, 255, torch.uint8),
    "quantize_blocks": lambda: (floats(4, 8), scales(4, 2), None, -8, 7, torch.int8),
    "quantize_dynamic": lambda: (floats(3, 4).T, 127, False),
    "recurrence": lambda: (
        "lstm",
        floats(5, 2, 16),
        [floats(2, 4), floats(2, 4)],
        weight(4, 16),
        scales(16),
        None,
        None,
        127,
        True,
        None,
    ),
    "requantizing_conv": lambda: (
        codes(2, 3, 6, 6),
        scales(),
        codes(),
        weight(4, 3, 3, 3),
        scales(4),
        None,
        None,
        [1, 1],
        [1, 1],
        [1, 1],
        1,
    ),
    "segment_sum": lambda: (floats(6, 4), torch.tensor([0, 2]), torch.tensor([2, 6])),
    "sparse_linear": lambda: (floats(3, 8), torch.arange(8.0) % 3, weight(4, 8), scales(4), None, 1),
    "table_matmul": lambda: (floats(3, 24), codes(48), scales(6), "nf4", 16, 4),
    "unpack": lambda: (codes(3, 4), 4, 7, torch.int8),
}


def test_every_primitive_has_a_sample():
    defined = {schema.name for schema in torch._C._jit_get_all_schemas() if schema.name.startswith("torch_onnx_q::")}
    assert defined == {f"torch_onnx_q::{name}" for name in (*SAMPLES, "stored")}


@pytest.mark.parametrize("name", SAMPLES)
def test_opcheck(name):
    assert set(torch.library.opcheck(getattr(_ops, name), SAMPLES[name]()).values()) == {"SUCCESS"}


def test_the_marker_without_operands_has_only_a_shape():
    """opcheck must run an operator, and this one has no tensor that could be on the meta device."""
    with FakeTensorMode():
        result = _ops.stored(0, [2, 3], torch.int8)
    assert (result.shape, result.dtype) == ((2, 3), torch.int8)
    with pytest.raises(NotImplementedError, match="only during capture"):
        _ops.stored(0, [2, 3], torch.int8)


@pytest.mark.parametrize(
    "view",
    [view for view in _views.View.__subclasses__() if view.__module__ == _views.__name__],
    ids=lambda v: v.__name__,
)
def test_a_view_has_the_names_of_its_schema(view):
    (operator,) = view.operators
    assert view.names() == [argument.name for argument in operator._schema.arguments]
