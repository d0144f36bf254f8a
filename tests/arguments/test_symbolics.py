"""With `dynamo=False`, what only the old exporter knew is honoured or refused."""

import onnx
import pytest
import torch
from torch import nn
from torch.onnx import symbolic_helper

import torch_onnx_q
from support import File, Net, axes, dynamic, exported, mlp, static
from torch_onnx_q import ExportError, ExportWarning

X = torch.randn(4, 32, generator=torch.Generator().manual_seed(0))


class Suppress(torch.autograd.Function):
    @staticmethod
    def forward(context, scores, threshold):
        return torch.zeros(scores.shape[0], 7), torch.zeros(3, dtype=torch.int32)

    @staticmethod
    def symbolic(g, scores, threshold):
        return g.op("plugins::Suppress", scores, threshold_f=threshold, axes_i=[0, 1], outputs=2)


class Negate(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return torch.zeros_like(x)

    @staticmethod
    def symbolic(g, x):
        return g.op("Mul", x, g.op("Constant", value_t=torch.tensor(-1.0))).setType(x.type())


negate = Negate.apply


def around(function):
    return dynamic(Net(lambda m, x: function(m, m.fc(x)), fc=nn.Linear(32, 8), head=nn.Linear(8, 8)))


def test_a_plug_in_gets_its_node_and_its_opset(path):
    forward, model = vars(Suppress)["forward"], around(lambda m, y: Suppress.apply(y, 0.5))
    torch_onnx_q.export(model, X, path, dynamo=False, custom_opsets={"plugins": 3}, **axes(0))
    proto = onnx.load(path)
    (node,) = (node for node in proto.graph.node if node.domain == "plugins")
    assert {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute} == {"threshold": 0.5, "axes": [0, 1]}
    assert list(node.output) == [value.name for value in proto.graph.output]
    assert not any(dim.dim_value for value in proto.graph.output for dim in value.type.tensor_type.shape.dim)
    assert {entry.domain: entry.version for entry in proto.opset_import}["plugins"] == 3
    assert any(node.op_type == "MatMulInteger" for node in proto.graph.node) and vars(Suppress)["forward"] is forward


def test_a_symbolic_between_two_layers(path):
    model = around(lambda m, y: m.head(negate(y)))
    torch_onnx_q.export(model, X, path, dynamo=False)
    file = File(path, lambda x: model.head(-model.fc(x)))
    assert file.db(X) > 100 and file.operators["MatMulInteger"] == 2


def test_with_dynamo_a_placeholder_is_refused():
    for model in (around(lambda m, y: negate(y) + y), Net(lambda m, x: negate(x) + x)):
        with pytest.raises(ExportError, match=r"Negate\.forward .* placeholder.*dynamo=False"):
            exported(model, X)


@pytest.fixture
def register():
    yield lambda symbolic: torch.onnx.register_custom_op_symbolic("aten::softplus", symbolic, 13)
    torch.onnx.unregister_custom_op_symbolic("aten::softplus", 13)


def test_a_registered_symbolic(register, path):
    register(lambda g, x, beta, threshold: g.op("Abs", x))
    model = around(lambda m, y: nn.functional.softplus(y))
    torch_onnx_q.export(model, X, path, dynamo=False, opset_version=13)
    assert File(path, lambda x: model.fc(x).abs()).db(X) > 100
    assert exported(model, X, opset_version=13).db(X) > 100


def test_one_that_needs_the_old_graph_is_refused(register, path):
    register(lambda g, x, beta, threshold: g.op("Abs" if x.node().kind() else "Neg", x))
    model = Net(lambda m, x: nn.functional.softplus(m.body(x)), body=static(mlp(), X)).eval()
    with pytest.raises(ExportError, match=r"softplus.*custom_translation_table"):
        torch_onnx_q.export(model, X, path, dynamo=False, opset_version=13)
    assert not path.exists()


@pytest.mark.parametrize(
    "name, value",
    [
        ("training", torch.onnx.TrainingMode.TRAINING),
        ("operator_export_type", torch.onnx.OperatorExportTypes.ONNX_ATEN),
        ("export_modules_as_functions", True),
    ],
)
def test_a_setting_that_we_cannot_honour_is_refused(name, value, path):
    with pytest.raises(ExportError, match=name):
        torch_onnx_q.export(dynamic(mlp()), X, path, dynamo=False, **{name: value})
    assert not path.exists()


def function(forward, symbolic):
    members = {"forward": staticmethod(forward), "symbolic": staticmethod(symbolic)}
    return type("Custom", (torch.autograd.Function,), members).apply


def with_helpers(g, x, rows):
    scale = g.op("Constant", value_t=torch.tensor(symbolic_helper._get_tensor_rank(x), dtype=x.type().dtype()))
    assert x.type().scalarType() == "Float" and g.opset == 17
    return symbolic_helper._unsqueeze_helper(g, g.op("Div", g.op("Mul", x, scale), g.op("Cast", rows, to_i=1)), [1])


def test_a_symbolic_gets_types_the_opset_and_dynamic_sizes(path):
    custom = function(lambda context, x, rows: x.unsqueeze(1), with_helpers)
    model = around(lambda m, y: custom(y, y.shape[0]))
    torch_onnx_q.export(model, X, path, dynamo=False, opset_version=17, **axes(0))
    assert File(path, lambda x: (model.fc(x) * 2 / len(x)).unsqueeze(1)).db(torch.randn(7, 32)) > 100


def test_a_symbolic_that_cannot_run_is_named(path):
    real = function(lambda context, x: x.tanh(), lambda g, x: g.op(x.node().kind(), x))
    model = around(lambda m, y: real(y))
    with pytest.warns(ExportWarning, match="Custom.symbolic fails.*its `forward` computes"):
        torch_onnx_q.export(model, X, path, dynamo=False)
    assert File(path, model).db(X) > 100
    placeholder = function(lambda context, x: torch.zeros_like(x), lambda g, x: g.op(x.node().kind(), x))
    with pytest.raises(ExportError, match=r"Custom\.symbolic fails"):
        torch_onnx_q.export(around(lambda m, y: placeholder(y)), X, path, dynamo=False)
