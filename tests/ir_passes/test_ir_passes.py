"""Each IR pass alone: the nodes that it leaves, and the same values as the graph had before."""

import collections
import dataclasses
import sys

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
import torch

import torch_onnx_q
from support import dynamic, exported, mlp
from torch_onnx_q import _ir_passes, _options, _targets
from torch_onnx_q._findings import Findings
from torch_onnx_q._graph._onnx_graph import CHECKPOINTS, MAY_SATURATE, all_nodes
from torch_onnx_q._graph._program import LABELS
from torch_onnx_q._text._log import name_of_pass

HEADER = '<ir_version: 10, opset_import: ["": {opset}, "local": 1, "pkg.torch_onnx_q": 1]>'
GRID = "float s = {0.05}, uint8 z = {128}"
QDQ = "q = QuantizeLinear(x, s, z)  d = DequantizeLinear(q, s, z)"


def graph(body, constants="", x="float[1, 2, 4, 4] x", y="float[a, b, c, d] y", functions="", opset=18):
    initializers = f"<{constants}>" if constants else ""
    return f"{HEADER.format(opset=opset)} main ({x}) => ({y}) {initializers} {{ {body} }} {functions}"


@dataclasses.dataclass
class Case:
    name: str  # Of the pass.
    text: str
    changes: dict  # In the count of each operator that matters.
    same_as: str = ""  # A graph with the right values, where `text` cannot run.
    prepare: object = lambda model: None
    check: object = lambda model: True
    error: float = 1e-6  # More only for a pass that approximates, by its stated bound.


def with_a_labelled_fx_node(model):
    source = torch.fx.Graph().placeholder("y")
    source.meta[LABELS] = ["label"]
    model.graph[0].meta["node"] = source


def with_one_name_twice(model):
    model.graph[1].outputs[0].name = model.graph[0].outputs[0].name


def all_passes(target):
    chosen = _targets.load(target)
    common = [*_ir_passes.before_target(Findings(), True), *_ir_passes.after_target(14), *_ir_passes.TIDYING]
    return [*common, *chosen.ir_passes, *chosen.host.workarounds]


SIDES = "total = ReduceSum<keepdims = 0>(x)  c = Less(total, s)  a = Sin(x)  b = Cos(x)"
PRODUCT = "w = DequantizeLinear(codes, s)  p = MatMul(x, w)"
WEIGHT = "int8[4, 2] codes = {1, 2, 3, 4, 5, 6, 7, 8}, float s = {0.05}"
COLUMN = "float[4, 1] w = {1, 2, 3, 4}"
POOL = "kernel_shape = [3, 3], strides = [2, 2]"
THROUGH_FLOAT8 = "f = Cast<to = 17>(x)  y = Cast<to = 1>(f)"
CASES = [
    Case(
        "keep_checkpoints",
        graph("y = Sin(x)"),
        {"Sin": 0},
        prepare=with_a_labelled_fx_node,
        check=lambda model: model.graph.outputs[0].metadata_props[CHECKPOINTS] == "label",
    ),
    Case(
        "make_names_unique",
        graph("a = Sin(x)  b = Cos(x)  y = Sub(a, b)"),
        {"Sub": 0},
        prepare=with_one_name_twice,
        check=lambda model: len({node.outputs[0].name for node in model.graph}) == 3,
    ),
    Case(
        "nest_control_flow",
        graph(
            f"{SIDES}  y = pkg.torch_onnx_q.Branch(c, a, b)",
            "float s = {0}, float[1, 2, 4, 4] a, float[1, 2, 4, 4] b",
        ),
        {"Branch": -1, "If": 1, "Sin": -1, "Cos": -1},
        graph(
            f"{SIDES}  y = Where(c, a, b)",
            "float s = {0}",
        ),
    ),
    Case(
        "inline_functions",
        graph(
            "y = local.twice(x)",
            functions='<domain: "local", opset_import: ["": 18]> twice (a) => (b) { b = Add(a, a) }',
        ),
        {"twice": -1, "Add": 1},
    ),
    Case(
        "widen_bfloat16",
        graph("y = Sin(x)", x="bfloat16[4] x", y="bfloat16[4] y"),
        {"Sin": 0},
        graph("y = Sin(x)", x="float[4] x", y="float[4] y"),
    ),
    Case(
        "simplify",
        graph(
            "one = Constant<value = float {1}>()  two = Add(one, one)"
            "  i = Identity(x)  a = Mul(i, two)  b = Mul(x, two)  y = Sub(a, b)"
        ),
        {"Constant": -1, "Add": -1, "Identity": -1, "Mul": -1},
    ),
    Case(
        "pad_instead_of_ceil_mode",
        graph(f"y = MaxPool<{POOL}, ceil_mode = 1>(x)"),
        {"MaxPool": 0},
        check=lambda model: not model.graph[0].attributes.get_int("ceil_mode"),
    ),
    Case(
        "convert_opset",
        graph("y = Mish(x)"),
        {"Mish": -1, "Softplus": 1},
        check=lambda model: model.opset_imports[""] == 14,
    ),
    Case(
        "prevent_unfaithful_rewrites",
        graph(f"{QDQ}  r = QuantizeLinear(d, t, z)  y = DequantizeLinear(r, t, z)", f"{GRID}, float t = {{0.011}}"),
        {"LeakyRelu": 1},
    ),
    Case(
        "avoid_slow_fusions",
        graph("a = Sin(x)  b = Add(a, x)  y = LayerNormalization(b, g)", "float[4] g = {1, 2, 3, 4}"),
        {"Add": -1, "Sum": 1},
    ),
    Case("keep_matmuls_packed", graph(f"{PRODUCT}  y = Relu(p)", WEIGHT), {"Concat": 1}),
    Case(
        "give_matmuls_their_own_weights",
        graph(f"{PRODUCT}  a = Sin(x)  q = MatMul(a, w)  y = Add(p, q)", WEIGHT),
        {"Transpose": 4, "DequantizeLinear": 2},
    ),
    Case(
        "widen_unsafe_float16_matmuls",
        graph(
            f"{SIDES}  h = Cast<to = 10>(x)  t = Cast<to = 10>(s)  "
            "r = If(c) <then_branch = first () => (p) { w = DequantizeLinear(codes, t)  p = MatMul(h, w) },"
            "else_branch = second () => (z) { z = Identity(h) }>  y = Cast<to = 1>(r)",
            WEIGHT,
            opset=21,
        ),
        {"Cast": 0},
        check=lambda model: sum(node.op_type == "Cast" for node in all_nodes(model)) == 6,
        error=2e-3,  # The last bit of float16.
    ),
    Case(
        "dequantize_shared_weights_outside_branches",
        graph(
            f"{SIDES}  y = If(c) <then_branch = first () => (p) {{ {PRODUCT} }},"
            "else_branch = second () => (z) { v = DequantizeLinear(codes, s)  z = MatMul(a, v) }>",
            WEIGHT,
        ),
        {"DequantizeLinear": 2},
    ),
    Case(
        "keep_codes_from_float_layers", graph(f"{QDQ}  a = Neg(d)  y = MatMul(a, w)", f"{GRID}, {COLUMN}"), {"Max": 1}
    ),
    Case(
        "halve_saturating_weights",
        graph(
            f"{QDQ}  w = DequantizeLinear(codes, s)  y = Conv(d, w)", f"{GRID}, int8[1, 2, 1, 1] codes = {{127, -99}}"
        ),
        {"Concat": 2, "DequantizeLinear": 0},
        prepare=lambda model: model.graph[-1].metadata_props.update({MAY_SATURATE: "1"}),
    ),
    Case("hide_unfit_weights", graph("a = Cast<to = 1>(codes)  w = Mul(a, s)  y = MatMul(x, w)", WEIGHT), {"Floor": 1}),
    Case("keep_inputs_in_float", graph(f"{PRODUCT}  y = Neg(p)", WEIGHT, opset=21), {"DequantizeLinear": -1, "Sub": 1}),
    Case(
        "keep_inputs_in_float",
        graph(f"{PRODUCT}  y = Neg(p)", WEIGHT.replace("int8", "uint8"), opset=21),
        {"DequantizeLinear": 0, "Cast": 4},
    ),
    Case(
        "compute_fewer_shapes",
        graph(
            "a = local.LinearAttention(x)  b = Unsqueeze(a, axes)  y = Reshape(b, sizes)",
            "int64[1] axes = {0}, int64[4] sizes = {1, 4, 4, 2}",
            y="float[1, 4, 4, 2] y",
            functions='<domain: "local", opset_import: ["": 18]> LinearAttention (a) => (b) { b = Neg(a) }',
        ),
        {"Unsqueeze": -1, "Reshape": 0},
    ),
    Case("keep_codes_from_clamps_and_sums", graph(f"{QDQ}  a = Neg(d)  y = Clip(a, s)", GRID), {"Max": 1}),
    Case("keep_codes_from_clamps_and_sums", graph(f"{QDQ}  y = ReduceSum(d)", GRID), {"Max": 1}),
    Case(
        "clamp_before_quantizers",
        graph(
            'q = QuantizeLinear(x, s, z)  c = Clip(q, "", high)  y = DequantizeLinear(c, s, z)',
            f"{GRID}, uint8 high = {{135}}",
        ),
        {"Clip": 0},
        check=lambda model: model.graph.outputs[0].producer().inputs[0].producer().op_type == "QuantizeLinear",
    ),
    Case(
        "gather_circular_padding",
        graph('y = Pad<mode = "wrap">(x, pads)', "int64[8] pads = {0, 0, 0, 1, 0, 0, 0, 2}", opset=19),
        {"Pad": -1, "Mod": 1},
    ),
    Case(
        "count_uneven_padding",
        graph(f"y = AveragePool<{POOL}, pads = [1, 1, 2, 2]>(x)"),
        {"AveragePool": 1, "Mul": 1},
    ),
    Case(
        "pool_in_place_of_means",
        graph(f"{QDQ}  y = ReduceMean(d, axes)", f"{GRID}, int64[2] axes = {{-1, 2}}"),
        {"ReduceMean": -1, "GlobalAveragePool": 1},
    ),
    Case(
        "reshape_codes_before_casting",
        graph(
            "i = Cast<to = 6>(w)  g = Gather(table, i)  r = Reshape(g, rows)  c = Cast<to = 1>(r)"
            "  v = Reshape(c, groups)  y = Mul(x, v)",
            "uint8[2, 4] w = {0, 1, 2, 0, 2, 2, 1, 0}, int8[3, 2] table = {1, -2, 3, 4, -5, 6},"
            " int64[2] rows = {0, -1}, int64[3] groups = {0, 2, 4}",
            x="float[1, 2, 2, 4] x",
        ),
        {"Cast": 1},
        check=lambda model: model.graph[-1].inputs[1].producer().op_type == "Cast",
    ),
    Case(
        "keep_casts_from_matmuls",
        graph("t = Transpose<perm = [1, 0, 2, 3]>(x)  c = Cast<to = 1>(t)  y = MatMul(c, x)"),
        {"Concat": 1},
    ),
    Case(
        "keep_shared_scalings",
        graph(
            "a = Mul(x, s)  b = Mul(a, s)  t = Transpose<perm = [0, 1, 3, 2]>(a)  y = MatMul(b, t)", "float s = {0.5}"
        ),
        {"Concat": 1},
    ),
    Case(
        "hide_sizes_from_transforms",
        graph(
            "size = Size(x)  length = Sub(size, two)  y = DFT<inverse = 1, onesided = 1>(x, length)",
            "int64 two = {2}",
            "float[1, 5, 2] x",
            "float[a, b, c] y",
            opset=20,
        ),
        {"Abs": 1, "Reshape": 1},
    ),
    Case(
        "pair_quantizers",
        graph(f"q = QuantizeLinear(x, s, z)  p = MaxPool<{POOL}>(q)  y = DequantizeLinear(p, s, z)", GRID),
        {"QuantizeLinear": 1, "DequantizeLinear": 1},
    ),
    Case(
        "keep_padding_out_of_averages",
        graph(f"{QDQ}  y = AveragePool<{POOL}, pads = [1, 1, 1, 1], count_include_pad = 1>(d)", GRID),
        {"AveragePool": 1, "Mul": 1},
    ),
    Case(
        "spell_out_tiny_scales",
        graph(f"{QDQ}  y = Div(d, s)", "float s = {0.00001}, uint8 z = {128}"),
        {"DequantizeLinear": -1, "Round": 1},
    ),
    Case(
        "make_symmetric",
        graph(f"{QDQ}  y = Sin(d)", GRID),
        {"QuantizeLinear": 0},
        check=lambda model: (
            _targets.load("tensorrt").rules.violations(model) == []
            and model.graph[1].outputs[0].dtype == ir.DataType.INT8
        ),
    ),
    Case(
        "store_four_bit_tensors",
        graph(
            "n = pkg.torch_onnx_q.Nibbles(w)  d = DequantizeLinear(n, s)  y = Mul(x, d)",
            "uint8[2] w = {241, 120}, float s = {0.5}, int4[4] n",
            opset=21,
        ),
        {"Nibbles": -1},
        graph("y = Mul(x, d)", "float[4] d = {0.5, -0.5, -4, 3.5}"),
    ),
    Case("lower_ir_version", graph("y = Sin(x)", opset=13), {"Sin": 0}, check=lambda model: model.ir_version == 7),
    Case(
        "keep_biases_from_opencv",
        graph(
            f"{QDQ}  v = DequantizeLinear(w, s)  c = DequantizeLinear(b, s)  y = Gemm(d, v, c)",
            f"{GRID}, int8[2, 1] w = {{3, -5}}, int32[1] b = {{7}}",
            "float[3, 2] x",
            "float[a, b] y",
        ),
        {"Identity": 1},
    ),
    Case("round_before_float8_casts", graph(THROUGH_FLOAT8, opset=21), {"Round": 1}),
    Case(
        "quantize_in_place_of_casts",
        graph(THROUGH_FLOAT8, opset=21),
        {"Cast": -2, "QuantizeLinear": 1, "DequantizeLinear": 1},
    ),
    Case(
        "spell_out_16_bit_codes",
        graph(f"{QDQ}  y = Sin(d)", "float s = {0.0001220703125}, uint16 z = {3000}", opset=21),
        {"QuantizeLinear": -1, "DequantizeLinear": -1, "Round": 1},
    ),
    Case(
        "use_signed_codes",
        graph(
            "m = Div(x, s)  q = QuantizeLinear(m, one, z)  y = Cast<to = 1>(q)",
            "float s = {0.01}, float one = {1}, uint8 z = {100}",
        ),
        {"Round": 1},
        check=lambda model: ir.DataType.UINT8 not in {node.outputs[0].dtype for node in model.graph},
    ),
    Case(
        "keep_kinds_apart",
        graph(
            f"{QDQ}  f = Cast<to = 17>(x)  g = DequantizeLinear(f, s)  y = MatMul(g, d)",
            GRID,
            opset=21,
        ),
        {"Max": 1},
    ),
    Case(
        "clip_codes_by_min_and_max",
        graph(
            "q = QuantizeLinear(x, s, z)  c = Clip(q, z, high)  y = DequantizeLinear(c, s, z)",
            f"{GRID}, uint8 high = {{140}}",
        ),
        {"Clip": -1, "Max": 1, "Min": 1},
    ),
    Case("hide_masks", graph("m = Greater(x, s)  y = Cast<to = 1>(m)", GRID), {"Abs": 1}),
    Case(
        "clip_before_16_bit_quantizers",
        graph(f"{QDQ}  y = Neg(d)", "float s = {0.0001}, uint16 z = {9}", opset=21),
        {"Clip": 1},
    ),
    Case("spell_out_float_gelus", graph("y = Gelu(x)", opset=20), {"Gelu": -1, "Sigmoid": 1}, error=4e-6),
    Case("spell_out_float_gelus", graph('y = Gelu<approximate = "tanh">(x)', opset=20), {"Gelu": -1, "Sigmoid": 1}),
    Case(
        "keep_roundings_between_floats",
        graph(f"{QDQ}  y = Sin(d)", GRID),
        {"QuantizeLinear": 1, "LeakyRelu": 1},
    ),
    Case(
        "choose_weights_at_load",
        graph(
            "q = QuantizeLinear(x, s, z)  sums = MatMulInteger(q, w)  y = Cast<to = 1>(sums)",
            f"{GRID}, int8[4, 1] w = {{127, 127, -128, 3}}",
        ),
        {"If": 1},
        same_as=graph(
            "q = QuantizeLinear(x, s, z)  codes = Cast<to = 1>(q)  y = MatMul(codes, w)",
            f"{GRID}, float[4, 1] w = {{127, 127, -128, 3}}",
        ),
        prepare=lambda model: model.graph[1].metadata_props.update({MAY_SATURATE: "1"}),
    ),
    Case("quantize_in_floats", graph(f"{QDQ}  y = Sin(d)", GRID), {"QuantizeLinear": -1, "DequantizeLinear": -1}),
    Case(
        "compute_indices_in_floats",
        graph(
            "c = CumSum(x, one)  top = ReduceMax(c)  y = Cast<to = 1>(top)  h = local.GroupQueryAttention(y)",
            "int64 one = {1}",
            x="int64[1, 2, 4, 4] x",
        ),
        {"GroupQueryAttention": -1},  # It only marks a decoder here.
        same_as=graph(
            "c = CumSum(x, one)  top = ReduceMax(c)  y = Cast<to = 1>(top)", "int64 one = {1}", x="int64[1, 2, 4, 4] x"
        ),
        check=lambda model: [node.op_type for node in model.graph] == ["Cast", "CumSum", "ReduceMax", "Cast"],
    ),
]


def run(proto):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(proto.SerializeToString(), options, providers=["CPUExecutionProvider"])
    (given,) = session.get_inputs()
    x = np.random.default_rng(0).standard_normal(given.shape, np.float32)
    return session.run(None, {"x": (x * 9).astype(np.int64) if given.type == "tensor(int64)" else x})[0]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_a_pass_alone(case):
    step = next(step for target in _options.TARGETS for step in all_passes(target) if name_of_pass(step) == case.name)
    model = ir.from_proto(onnx.shape_inference.infer_shapes(onnx.parser.parse_model(case.text)))
    case.prepare(model)
    before = collections.Counter(node.op_type for node in model.graph)
    _ir_passes.run(model, [step])
    after = collections.Counter(node.op_type for node in model.graph)
    assert {name: after[name] - before[name] for name in case.changes} == case.changes
    assert case.check(model)
    ir.passes.common.NameFixPass()(model)
    expected = run(onnx.parser.parse_model(case.same_as or case.text))
    np.testing.assert_allclose(run(ir.to_proto(model)), expected, rtol=1e-5, atol=case.error)


@pytest.mark.parametrize("target", _options.TARGETS)
def test_every_pass_of_a_target_has_a_case(target):
    assert set(map(name_of_pass, all_passes(target))) <= {case.name for case in CASES}


NEW_TARGET = """
from torch_onnx_q import _fx_passes
from torch_onnx_q._targets.onnxruntime._host import OnnxRuntimeHost
from torch_onnx_q._targets._target import Rules, Target, Violation

def violations(model):
    return [Violation("a Tanh", "") for node in model.graph if node.op_type == "Tanh"]

TARGET = Target(
    fx_passes=(*_fx_passes.TIDYING, _fx_passes.lower_dynamic_linear),
    ir_passes=(),
    host=OnnxRuntimeHost(),
    rules=Rules(violations, "Acme cannot run this.", "Use ReLU."),
)
"""


def test_a_new_target_is_one_file(tmp_path, monkeypatch):
    (tmp_path / "acme.py").write_text(NEW_TARGET, encoding="utf-8")
    monkeypatch.setattr(_targets, "__path__", [*_targets.__path__, str(tmp_path)])
    monkeypatch.setattr(_options, "TARGETS", (*_options.TARGETS, "acme"))
    monkeypatch.setitem(sys.modules, "torch_onnx_q._targets.acme", None)
    del sys.modules["torch_onnx_q._targets.acme"]
    x = torch.randn(2, 32)
    with torch_onnx_q.options(target="acme"):
        file = exported(dynamic(mlp()), x, verify=True)
        with pytest.raises(
            torch_onnx_q.ExportError, match=r"Acme cannot run this.\n  a Tanh: the root module\nUse ReLU."
        ):
            exported(dynamic(mlp().append(torch.nn.Tanh())), x)
    assert file.db(x) > 100 and file.operators["MatMulInteger"] == 2


def small_model():
    model = ir.from_proto(
        onnx.parser.parse_model(graph("linear = Sin(x)  y = Cos(linear)", x="float[n, 4] x", y="float[n, 4] y"))
    )
    return model, model.graph


def test_name_values_moves_an_inner_value_out_of_the_way():
    model, main = small_model()
    _ir_passes.name_values(model, ["image"], ["linear"], Findings())
    assert [main.inputs[0].name, *(node.outputs[0].name for node in main)] == ["image", "linear_0", "linear"]


def test_name_axes_renames_each_use_of_an_axis():
    model, main = small_model()
    _ir_passes.name_axes(torch.onnx.ONNXProgram(model, None), {0: {0: "batch"}}, {}, Findings())
    assert [str(value.shape[0]) for value in (*main.inputs, *main.outputs)] == ["batch", "batch"]


def test_declare_fixed_axes():
    _, main = small_model()
    _ir_passes.declare_fixed_axes({(0, 0): 3}, dict(enumerate(main.inputs)))
    assert list(main.inputs[0].shape) == [3, 4]


def test_remove_source():
    model, main = small_model()
    main[0].metadata_props.update({"pkg.torch.onnx.stack_trace": "a path", "printed": "<object at 0x7f00>"})
    _ir_passes.remove_source(model)
    assert main[0].metadata_props == {"printed": "<object>"}


def test_describe_codes():
    model, main = small_model()
    _ir_passes.describe_codes(model, {}, {0: {"scale": 0.5}})
    assert main.outputs[0].metadata_props == {"scale": "0.5"}


def test_set_custom_opsets_adds_no_domain():
    model, _ = small_model()
    _ir_passes.set_custom_opsets(model, {"local": 3, "unused": 2, "": 9})
    assert model.opset_imports == {"": 18, "local": 3, "pkg.torch_onnx_q": 1}
