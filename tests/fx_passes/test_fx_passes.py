"""Each FX pass alone: the calls that it leaves, and the same values as the program had before."""

import collections
import dataclasses

import pytest
import torch
import torch.nn.functional as F

from support import DYNAMIC, Net
from torch_onnx_q import _fx_passes, _ops, _targets, _upstream
from torch_onnx_q._findings import Findings
from torch_onnx_q._graph._program import LABELS, Program
from torch_onnx_q._options import TARGETS, Options
from torch_onnx_q._text._log import name_of_pass

aten = torch.ops.aten
_random = torch.Generator().manual_seed(0)


def floats(*shape):
    return torch.randn(shape, generator=_random)


def codes(*shape, limit=64):
    return torch.randint(-limit, limit, shape, dtype=torch.int8, generator=_random)


X, IMAGE, TOKENS, SEQUENCE = floats(3, 32), floats(2, 16, 6, 6), torch.tensor([[1, 5, 2]]), floats(4, 2, 32)
CONSTANTS = {
    "w": codes(16, 32),
    "w4": codes(16, 32, limit=8),
    "w3": codes(16, 32, limit=4),
    "group_scale": torch.linspace(0.001, 0.01, 32).reshape(16, 2),
    "kernel": codes(16, 16, 3, 3),
    "gates": codes(32, 32),
    "hidden": codes(8, 32, limit=128),
    "scale": torch.rand(16, 1, generator=_random) / 100 + 0.01,
    "one_scale": torch.tensor(0.004),
    "bias": floats(16),
    "float_gates": floats(32, 32) / 4,
    "float_hidden": floats(8, 32) / 4,
    "zeros": torch.zeros(2, 8),
    "packed": codes(16, 1, 16).view(torch.uint8),
    "packed_too": codes(16, 1, 16).view(torch.uint8),
    "w8": floats(16, 32).to(torch.float8_e4m3fn),
    "gain": torch.rand(16, generator=_random) + 0.5,
    "tiles": codes(16, 16, 2, 2),
    "first_expert": codes(64, 32, limit=8),
    "second_expert": codes(64, 32, limit=8),
    "down": codes(32, 32, limit=8),
    "unit": torch.full((1, 1), 0.03),
}
LARGE_IMAGE = floats(2, 16, 8, 8)


def quantized(x, scale=0.05):
    return _ops.quantize(x, scale, 128, 0, 255, torch.uint8)


def on_grid(x, scale=0.05):
    return _ops.dequantize(quantized(x, scale), scale, 128)


def weight(m, name="w"):
    return _ops.dequantize_blocks(getattr(m, name), m.scale, None, None)


def in_groups(m, stored, offset=None):
    return _ops.dequantize_blocks(stored, m.group_scale, None, offset)


def convolve(m, x):
    return aten.convolution(
        x, _ops.dequantize_blocks(m.kernel, m.one_scale, None, None), m.bias, [1, 1], [1, 1], [1, 1], False, [0, 0], 1
    )


def upsample(m, x):
    tiles = _ops.dequantize_blocks(m.tiles, m.one_scale, None, None)
    return aten.convolution(x, tiles, m.bias, [2, 2], [0, 0], [1, 1], True, [0, 0], 1)


def normalize(m, x):
    return aten._native_batch_norm_legit_no_training(x, m.gain, m.bias, m.bias.sin(), m.gain, 0.1, 1e-5)[0]


def int4_layer(m, x):
    return F.linear(x, weight(m, "w4"), m.bias)


def on_float8(x):
    return (x / 0.01).clamp(-448, 448).to(torch.float8_e4m3fn).float() * 0.01


def dynamic_linear(m, x):
    return _ops.dynamic_linear(x, m.w, m.one_scale, None, m.bias, 127)


def dynamic_convolution(m, x):
    codes, scale, zero_point = _ops.quantize_dynamic(x, 127, True)
    y = convolve(m, _ops.dequantize_blocks(codes, scale, zero_point, None))
    return _ops.quantize_blocks(y, scale, zero_point, 0, 255, torch.uint8)


def dynamic_lstm(m, x):
    projected = _ops.dynamic_linear(x, m.gates, m.one_scale, None, None, 255)
    return _ops.recurrence("lstm", projected, [m.zeros, m.zeros], m.hidden, m.one_scale, None, None, 255, False, None)[
        0
    ]


def float_lstm(m, x, reverse=False):
    projected = F.linear(x, m.float_gates)
    return _ops.recurrence("lstm", projected, [m.zeros, m.zeros], m.float_hidden, None, None, None, 0, reverse, None)[0]


def heads(x):
    return x.view(4, 2, 4, 8).transpose(1, 2)


def causal_attention(m, x):
    return _ops.attention(heads(x), heads(x), heads(x), None, True, 0.3)


def rms_norm(m, x):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * m.float_gates[0]


def rotary(m, x):
    angles, x = torch.cat([x[:, None, :, :4]] * 2, -1), heads(x)
    return x * angles.cos() + torch.cat([-x[..., 4:], x[..., :4]], -1) * angles.sin()


def two_packed_layers(m, x):
    return _ops.block_matmul(x, m.packed, m.scale, None, None, 4, True) * _ops.block_matmul(
        x, m.packed_too, m.scale, None, None, 4, True
    )


@dataclasses.dataclass
class Case:
    name: str  # Of the pass.
    function: object
    x: torch.Tensor
    changes: dict  # In the count of each operator that matters.
    target: str = "onnx"
    options: Options = dataclasses.field(default_factory=Options)
    is_dynamic: bool = False
    tolerance: float = 1e-5
    share_a_step_off: float = 0  # Where the results are codes.
    check: object = lambda program: True
    runs_in_pytorch: bool = True  # A loop runs only as ONNX, so whole exports compare its values.


def types_of(program, operator):
    return [node.meta["val"].dtype for node in program.nodes(operator)]


def stored_types(program):
    return {tensor.dtype for tensor in program.exported.constants.values()}


def mixture(m, x):
    choices, shares, total = x[:, :2].argsort(1), x[:, :2].abs(), torch.zeros_like(x)
    for index, stored in enumerate((m.first_expert, m.second_expert)):
        number = torch.scalar_tensor(index, dtype=torch.int64)
        gate, value = F.linear(
            _ops.expert_input(x, choices, number), _ops.dequantize_blocks(stored, m.unit, None, None)
        ).chunk(2, 1)
        result = F.linear(F.silu(gate) * value, _ops.dequantize_blocks(m.down, m.unit, None, None))
        total = _ops.add_expert(total, result, choices, shares, number)
    return total


INEXACT = {"options": Options(exact=False), "tolerance": 0.05}
STANDARD_FORM = {"linear": -1, "dequantize_blocks": -1, "dequantize_native": 1, "matmul": 1}
CASES = [
    Case("split_into_bit_planes", lambda m, x: F.linear(x, weight(m, "w3")), X, {"unpack": 2}),
    Case("fuse_experts", mixture, X, {"linear": -4, "gated_experts": 1}, "onnxruntime"),
    Case("loop_over_experts", mixture, X, {"linear": -2, "loop_exit": 1}, runs_in_pytorch=False),
    Case(
        "share_sparse_weights",
        lambda m, x: _ops.sparse_linear(x, x[0].relu(), m.w, m.bias, None, 1),
        X,
        {"sparse_linear": 0},
        check=lambda program: (32, 16) in [tensor.shape for tensor in program.exported.constants.values()],
    ),
    Case(
        "absorb_checkpoints",
        lambda m, x: _ops.checkpoint(x.sin(), "label"),
        X,
        {"checkpoint": -1},
        check=lambda program: [node.meta.get(LABELS) for node in program.nodes()] == [["label"]],
    ),
    Case("remove_no_ops", lambda m, x: x.clone().view(-1).sin(), X, {"clone": -1, "view": -1, "reshape": 1}),
    Case("split_by_slicing", lambda m, x: x.split(20, 1)[1].sin(), X, {"split": -1, "slice": 1}),
    Case("count_by_sizes", lambda m, x: x * x.numel(), X, {"sym_numel": -1}, is_dynamic=True),
    Case(
        "floor_negative_quotients",
        lambda m, x: x + (x.shape[0] - 8) // 3,
        X,
        {"mod": 1, "floordiv": 0},
        is_dynamic=True,
    ),
    Case(
        "fold_weight_arithmetic",
        lambda m, x: F.linear(x, _ops.dequantize_blocks(m.w, m.bias.unsqueeze(1), None, None)),
        X,
        {"unsqueeze": -1},
    ),
    Case("merge_repeated_calls", lambda m, x: on_grid(x) + on_grid(x), X, {"quantize": -1, "dequantize": -1}),
    Case(
        "use_unsigned_activations",
        lambda m, x: _ops.dequantize(_ops.quantize(x, 0.01, -3, -128, 127, torch.int8), 0.01, -3),
        X,
        {"quantize": 0},
        check=lambda program: types_of(program, _ops.quantize) == [torch.uint8],
    ),
    Case(
        "rewrite_matmuls_as_linear",
        lambda m, x: torch.addmm(m.bias, x, weight(m).t()),
        X,
        {"addmm": -1, "t": -1, "linear": 1},
    ),
    Case("rewrite_matmuls_as_linear", lambda m, x: weight(m) @ x.t(), X, {"matmul": -1, "t": -1, "linear": 1}),
    Case("split_off_offsets", lambda m, x: F.linear(on_grid(x) + 0.01, weight(m)), X, {"mul": 1, "add": 0}),
    Case(
        "split_off_offsets",
        lambda m, x: F.linear(on_grid(x), _ops.dequantize_blocks(m.w, m.scale, None, m.scale)),
        X,
        {"linear": 1, "mul": 1, "add": 1},
    ),
    Case(
        "fold_channel_arithmetic",
        lambda m, x: F.linear(on_grid(x), weight(m)) / m.bias.exp() + m.bias,
        X,
        {"div": -1, "add": -1},
    ),
    Case(
        "keep_codes",
        lambda m, x: quantized(on_grid(x).relu().t()),
        X,
        {"relu": -1, "clip_codes": 1, "quantize": -1, "dequantize": -1},
    ),
    Case(
        "drop_roundings_before_batch_norms",
        lambda m, x: on_grid(normalize(m, on_grid(convolve(m, on_grid(x)), 0.1)), 0.2),
        IMAGE,
        {"quantize": -1, "dequantize": -1},
        options=Options(exact=False),
        tolerance=0.2,  # One step.
    ),
    Case(
        "convolve_batch_norms",
        lambda m, x: quantized(normalize(m, on_grid(x))),
        LARGE_IMAGE,
        {"_native_batch_norm_legit_no_training": -1, "convolution": 1},
        share_a_step_off=0.01,
    ),
    Case("quantize_before_joining", lambda m, x: quantized(torch.cat([on_grid(x), x.sin()])), X, {"quantize": 1}),
    Case(
        "average_codes",
        lambda m, x: on_grid(x.mean([2, 3], keepdim=True)) * on_grid(x),
        LARGE_IMAGE,
        {"dequantize": 1},
        options=Options(exact=False),
        tolerance=0.2,  # One step, times the largest input.
    ),
    Case(
        "gate_on_codes",
        lambda m, x: quantized(F.hardswish(on_grid(x, 0.125)), 0.11),
        LARGE_IMAGE,
        {"hardswish": -1, "mul": 1},
    ),
    Case(
        "gate_on_codes",
        lambda m, x: quantized(F.silu(on_grid(x)), 0.03),
        LARGE_IMAGE,
        {"silu": -1, "sigmoid": 1},
        options=Options(exact=False),
        share_a_step_off=0.1,
    ),
    Case(
        "upsample_by_pointwise_convolution",
        lambda m, x: quantized(upsample(m, on_grid(x))),
        IMAGE,
        {"convolution": 0, "reshape": 2},
        share_a_step_off=0.001,
    ),
    Case("note_expanded_weights", int4_layer, X, {"linear": 0}),
    Case("use_native_recurrences", float_lstm, SEQUENCE, {"recurrence": -1, "linear": -1, "fused_recurrence": 1}),
    Case("use_native_recurrences", dynamic_lstm, SEQUENCE, {"fused_recurrence": 1, "dequantize_blocks": 2}, **INEXACT),
    Case(
        "use_native_recurrences",
        dynamic_lstm,
        SEQUENCE,
        {"fused_recurrence": 1, "dequantize_blocks": 0},
        "onnxruntime",
        **INEXACT,
    ),
    Case(
        "use_native_recurrences",
        lambda m, x: float_lstm(m, x) + float_lstm(m, x, True),
        SEQUENCE,
        {"fused_recurrence": 1},
        "openvino",
    ),
    Case(
        "lower_dynamic_linear",
        lambda m, x: dynamic_linear(m, x) * dynamic_linear(m, x),
        X,
        {"dynamic_linear": -2, "integer_matmul": 2, "quantize_dynamic": 1},
    ),
    Case(
        "lower_dynamic_recurrence",
        dynamic_lstm,
        SEQUENCE,
        {"recurrence": 0},
        options=Options(uint8_weights=True),
        check=lambda program: torch.uint8 in stored_types(program),
    ),
    Case(
        "use_integer_kernels",
        lambda m, x: quantized(F.linear(on_grid(x), weight(m), m.bias), 0.3),
        X,
        {"dequantize_blocks": -1, "dequantize_channels": 2},
    ),
    Case(
        "use_integer_kernels",
        lambda m, x: F.linear(on_grid(x), weight(m), m.bias),
        X,
        {"linear": -1, "integer_matmul": 1},
    ),
    Case("use_integer_kernels", lambda m, x: convolve(m, on_grid(x)), IMAGE, {"convolution": -1, "integer_matmul": 1}),
    Case("use_integer_kernels", dynamic_convolution, IMAGE, {"convolution": -1, "requantizing_conv": 1}),
    Case(
        "use_integer_kernels",
        lambda m, x: F.linear(on_grid(x), weight(m), m.bias),
        X,
        {"linear": 0, "dequantize_channels": 1},
        "openvino",
    ),
    Case("lower_attention", causal_attention, SEQUENCE, {"attention": 0, "ge": 1}),
    Case("lower_attention", causal_attention, SEQUENCE, {"attention": -1, "fused_attention": 1}, "onnxruntime"),
    Case(
        "cancel_head_split",
        lambda m, x: heads(x).transpose(1, 2).reshape(4, 2, 32).sin(),
        SEQUENCE,
        {"transpose": -2, "reshape": -1},
    ),
    Case(
        "gather_before_dequantizing",
        lambda m, x: F.embedding(x, weight(m)),
        TOKENS,
        {"embedding": 1},
        check=lambda program: types_of(program, aten.embedding.default) == [torch.int8, torch.float32],
    ),
    Case(
        "pack_narrow_codes",
        lambda m, x: F.linear(x, weight(m, "w4")),
        X,
        {"unpack": 1},
        check=lambda program: torch.int8 not in stored_types(program),
    ),
    Case(
        "use_block_kernels",
        lambda m, x: F.linear(F.embedding(x, weight(m, "w4")), weight(m, "w3"), m.bias),
        TOKENS,
        {"block_gather": 1, "block_matmul": 1, "dequantize_blocks": -2},
        "onnxruntime",
    ),
    Case(
        "use_four_bit_planes",
        lambda m, x: F.linear(F.embedding(x, in_groups(m, m.w)), in_groups(m, m.w4, m.group_scale), m.bias),
        TOKENS,
        {"block_gather": 2, "block_matmul": 1, "matmul": 1, "dequantize_blocks": -2},
        "onnxruntime",
    ),
    Case("fuse_rms_norms", rms_norm, X, {"rsqrt": -1, "rms_norm": 1}, "onnxruntime"),
    Case(
        "fuse_rms_norms",
        lambda m, x: rms_norm(m, x + x.sin()),
        SEQUENCE,
        {"add": -2, "add_and_rms_norm": 1},
        "onnxruntime",
    ),
    Case("fuse_rotations", rotary, SEQUENCE, {"neg": -1, "rotate": 1}, "onnxruntime"),
    Case("join_layers", two_packed_layers, X, {"block_matmul": -1, "split_columns": 1}, "onnxruntime"),
    # It has no cache. test_onnxruntime_fusions.py has those that do.
    Case("fuse_cached_attention", causal_attention, SEQUENCE, {"attention": 0}, "onnxruntime"),
    # It has no padding. test_hybrids.py has a decoder that does.
    Case("shorten_plain_steps", causal_attention, SEQUENCE, {"branch": 0}, "onnxruntime"),
    Case(
        "dynamic_linear_on_floats",
        dynamic_linear,
        X,
        {"dynamic_linear": -1, "linear": 1, "quantize_dynamic": 1},
        "openvino",
    ),
    Case(
        "dequantize_weights_by_channel",
        lambda m, x: F.linear(on_grid(x), weight(m)),
        X,
        {"dequantize_blocks": -1, "dequantize_channels": 1},
        "tensorrt",
    ),
    Case(
        "use_16_bit_codes",
        lambda m, x: _ops.dequantize(_ops.quantize(x, 1e-4, 30000, 0, 65535, torch.int32), 1e-4, 30000),
        X,
        {"quantize": 0},
        check=lambda program: types_of(program, _ops.quantize) == [torch.uint16],
    ),
    Case("use_standard_form_if_inexact", int4_layer, X, {"dequantize_native": 0}),
    Case("use_standard_form_if_inexact", int4_layer, X, STANDARD_FORM, options=Options(exact=False)),
    Case("keep_weights_compressed", int4_layer, X, STANDARD_FORM, "openvino"),
    Case("use_native_weights", int4_layer, X, STANDARD_FORM, "tensorrt"),
    Case("use_native_weights", convolve, IMAGE, {"dequantize_blocks": -1, "dequantize_native": 1}, "tensorrt"),
    Case(
        "use_float8_quantizers",
        lambda m, x: F.linear(on_float8(x), weight(m, "w8")),
        X,
        {"mul": -1, "quantize": 1, "dequantize": 1},
        "tensorrt",
    ),
    Case(
        "centre_narrow_ranges",
        lambda m, x: _ops.dequantize(_ops.quantize(x, 0.1, 3, 0, 15, torch.uint8), 0.1, 3),
        X,
        {"quantize": 0},
        "tensorrt",
        check=lambda program: types_of(program, _ops.quantize) == [torch.int8],
    ),
    Case(
        "use_unsigned_16_bit_codes",
        lambda m, x: _ops.dequantize(_ops.quantize(x, 1e-4, 3, -(2**15), 2**15 - 1, torch.int16), 1e-4, 3),
        X,
        {"quantize": 0},
        "qnn",
        check=lambda program: types_of(program, _ops.quantize) == [torch.uint16],
    ),
    Case(
        "keep_float16",
        lambda m, x: aten._to_copy(F.linear(aten._to_copy(x, dtype=torch.float32), weight(m, "w4")), dtype=x.dtype),
        X.half(),
        {"linear": 0},
        "onnxruntime",
        tolerance=1e-3,
        check=lambda program: types_of(program, aten.linear.default) == [torch.float16],
    ),
    Case("dequantize_other_codes", int4_layer, X, {"dequantize_blocks": 0, "dequantize_native": 1}, "tensorrt"),
    Case("refuse_dynamic_quantization", lambda m, x: F.linear(on_grid(x), weight(m)), X, {"linear": 0}, "qnn"),
    Case(
        "use_integer_kernels",
        lambda m, x: quantized(F.linear(on_grid(x), weight(m), m.bias), 0.3),
        X,
        {"dequantize_blocks": -1, "dequantize_channels": 2},
        "qnn",
    ),
    Case("note_float_layers", int4_layer, X, {"linear": 0}, "qnn"),
    Case("note_layers_on_the_cpu", dynamic_linear, X, {"dynamic_linear": 0}, "web"),
    Case("drop_dynamic_quantizers_if_inexact", dynamic_linear, X, {"dynamic_linear": -1}, "web", **INEXACT),
]


def context_of(function, x, options, is_dynamic=False):
    model = Net(function, **{name: tensor.clone() for name, tensor in CONSTANTS.items()})
    exported = torch.export.export(model, (x,), dynamic_shapes=(({0: DYNAMIC},),) if is_dynamic else None)
    _upstream.remove_assertions(exported.graph_module)
    program = Program(exported)
    program.drop_unused()
    return _fx_passes.Context(program, options, Findings(), frozenset(), frozenset(), lambda: False)


def counts(program):
    names = (operator.split(".") for operator in program.operators())
    return collections.Counter(parts[1] if len(parts) > 1 else parts[0] for parts in names)


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case.name}-{case.target}")
def test_a_pass_alone(case):
    step = next(step for step in _targets.load(case.target).fx_passes if name_of_pass(step) == case.name)
    context = context_of(case.function, case.x, case.options, case.is_dynamic)
    expected, before = Net(case.function, **CONSTANTS)(case.x), counts(context.program)
    _fx_passes.lower(context, [step])
    after = counts(context.program)
    assert {name: after[name] - before[name] for name in case.changes} == case.changes
    assert case.check(context.program)
    if not case.runs_in_pytorch:
        return
    actual = context.program.finish().module()(case.x)
    if case.share_a_step_off:
        steps = (actual.int() - expected).abs()
        assert steps.max() <= 1 and steps.float().mean() <= case.share_a_step_off
    else:
        torch.testing.assert_close(actual, expected, rtol=case.tolerance, atol=case.tolerance)


@pytest.mark.parametrize("target", TARGETS)
def test_every_pass_of_a_target_has_a_case_and_its_order_holds(target):
    passes = _targets.load(target).fx_passes
    assert set(map(name_of_pass, passes)) <= {case.name for case in CASES}
    _fx_passes.lower(context_of(lambda m, x: x.sin(), X, Options()), passes)


def test_passes_in_the_wrong_order_are_refused_with_the_reason():
    passes = [_fx_passes.lower_dynamic_linear, _fx_passes.use_native_recurrences]
    with pytest.raises(ValueError, match="use_native_recurrences must run before lower_dynamic_linear: the input"):
        _fx_passes.lower(context_of(lambda m, x: x.sin(), X, Options()), passes)


def test_promote_types_alone():
    def mixed(m, x):
        return x[0, :16] * m.w[:, 0]

    program = context_of(mixed, X, Options()).program
    _fx_passes.promote_types(program)
    (product,) = program.nodes(aten.mul.Tensor)
    assert [source.meta["val"].dtype for source in product.all_input_nodes] == [torch.float32] * 2
    torch.testing.assert_close(program.finish().module()(X), mixed(Net(None, **CONSTANTS), X))
