"""A dynamic axis stays dynamic, or the export names it."""

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.ao import quantization as tq
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from support import Net, axes, dynamic, exported, static
from torch_onnx_q import ExportError, _upstream
from torch_onnx_q._graph._sizes import Axes

script = torch.jit._script.script


def after_a_layer(function, **members):
    model = Net(lambda m, x: function(m, m.fc(x)), fc=nn.Linear(8, 8), **members)
    return tq.quantize_dynamic(model.eval(), {nn.Linear})


def declared(value):
    return [dim.dim_param or dim.dim_value for dim in value.type.tensor_type.shape.dim]


WHOLE_AXIS = {
    "average": lambda y: F.avg_pool1d(y, y.shape[-1]),
    "maximum": lambda y: F.max_pool1d(y, kernel_size=y.size(2)),
    "one_of_two": lambda y: F.avg_pool2d(y.unsqueeze(1), (2, y.shape[-1])),
    "fixed_window": lambda y: F.max_pool1d(y, 2),
}


@pytest.mark.parametrize("name", WHOLE_AXIS)
@pytest.mark.parametrize("flow", ["static", "beside", "float"])
def test_a_pool_over_an_axis_that_a_convolution_made(name, flow):
    x, function = torch.randn(2, 8, 40), WHOLE_AXIS[name]
    model = Net(lambda m, x: function(m.conv(x)), conv=nn.Conv1d(8, 8, 5, 2)).eval()
    if flow == "static":
        model = static(model, x)
    elif flow == "beside":
        model = dynamic(Net(lambda m, x: (m.body(x), m.fc(x[..., 0])), body=model, fc=nn.Linear(8, 2)))
    file = exported(model, x, **axes(2))
    step = model.module.conv.scale if flow == "static" else 0
    for length in (40, 57, 23):
        expected, actual = file.pairs(torch.randn(2, 8, length))[0]
        torch.testing.assert_close(actual, expected, rtol=0, atol=step + 1e-5)


KEPT = {
    "loop": lambda m, y: torch.stack([2 * row for row in y]),
    "range": lambda m, y: sum(y[index] for index in range(y.shape[0])),
    "loop_after_a_convolution": lambda m, y: torch.stack([*F.conv1d(y[:, None], torch.ones(1, 1, 3))]),
    "transform_of_a_fixed_length": lambda m, y: torch.fft.rfft(y, n=6, dim=0).abs(),
}


@pytest.mark.parametrize("name, size", [*((name, 6) for name in KEPT), *((name, 1) for name in list(KEPT)[:-1])])
def test_a_size_that_would_be_kept_is_refused(name, size):
    model = after_a_layer(KEPT[name])
    with pytest.raises(ExportError, match=r"axis 0 \(rows\) of input 'x'"):
        exported(model, torch.randn(size, 8), input_names=["x"], dynamic_axes={"x": {0: "rows"}})


def test_an_automatic_axis_that_the_model_fixes_is_fixed_in_the_file():
    for size in (1, 3):
        x, shapes = torch.randn(size, 8), (({0: torch.export.Dim.AUTO},),)
        file = exported(after_a_layer(KEPT["loop"]), x, dynamic_shapes=shapes)
        assert declared(file.proto.graph.input[0]) == [size, 8] and file.db(x) > 100


@pytest.mark.parametrize(
    "function",
    [
        lambda m, y: y.view(y.shape[0], -1, 2).transpose(0, 1).reshape(-1, 2),
        lambda m, y: torch.kron(y, torch.ones(1, 2)).sum(1),
        lambda m, y: F.conv1d(y[:, None], torch.ones(2, 1, 3)).flatten(1),
        lambda m, y: y + torch.ones(1, 8).expand(y.shape[0], -1),
    ],
)
def test_an_example_of_size_1_declares_no_output_of_size_1(function):
    try:
        file = exported(after_a_layer(function), torch.randn(1, 8), **axes(0))
    except ExportError as error:
        assert "kron" in str(error) or "axis 0 of input" in str(error)
        return
    assert isinstance(declared(file.proto.graph.output[0])[0], str)
    assert min(file.db(torch.randn(size, 8)) for size in (1, 5)) > 40


def test_a_dynamic_axis_that_the_example_broadcasts():
    model = dynamic(Net(lambda m, x, mask: m.fc(x) * mask, fc=nn.Linear(8, 8)))
    with pytest.raises(ExportError, match="size 1 on axis 0 of input 'x1'"):
        exported(model, torch.randn(2, 8), torch.ones(1, 8), **axes(0, inputs=2))


def test_sizes_that_are_tied_in_a_chain_are_tried_together():
    environment = ShapeEnv(duck_shape=False)
    mode = _upstream.FakeTensorMode(shape_env=environment)
    inputs = [mode.from_tensor(torch.ones(4)) for _ in range(3)]
    first, second, last = (tensor.shape[0].node.expr for tensor in inputs)
    open_axes = Axes(inputs, lambda position, axis: f"input {position}")
    environment.replacements.update({first: second, second: last})
    assert len(open_axes.new_conditions()) == 2
    assert inputs[0].shape[0] % 2 == 0  # A guard, for which PyTorch ties the first size straight to the last.
    (condition,) = open_axes.new_conditions()
    assert condition.free_symbols == {last}
    assert [set(trial.sizes.values()) for trial in open_axes.trials([condition])] == [{5}, {7}]


FLOWS = {"quantized": after_a_layer, "float": lambda function: Net(function).eval()}


@pytest.mark.parametrize("flow", FLOWS)
def test_a_slice_of_one_row_is_squeezed(flow):
    def function(m, y):
        return y[1:2].squeeze(0).softmax(-1), y[-2:-1, None].squeeze((0, 1)).sum(0), y[2:3].clone().squeeze_(0)

    file = exported(FLOWS[flow](function), torch.randn(6, 8), **axes(0))
    assert list(map(declared, file.proto.graph.output)) == [[8], [], [8]]
    assert min(file.db(torch.randn(size, 8)) for size in (3, 18)) > 100


class TestScript:
    def test_lists_that_change_in_place(self):
        def function(x: Tensor):
            order, steps = [2, 0, 3, 1], [1]
            order.sort(reverse=True)
            order.remove(2)
            steps *= 2
            return x[:, order[0]] + x[:, order[1]] * len(steps) + len(order)

        assert exported(script(function), torch.randn(3, 8)).db(torch.randn(3, 8)) == 200

    def test_a_change_without_a_rule_is_refused(self):
        def function(x: Tensor):
            gains = {"a": 2.0, "b": 3.0}
            gains.popitem()
            return x * len(gains)

        with pytest.raises(ExportError, match=r"popitem.*changes a list or a dict"):
            exported(script(function), torch.randn(3, 8))

    @pytest.mark.parametrize("divisor", [2, -2])
    def test_a_truncating_division_of_a_negative_size(self, divisor):
        function = lambda x: x + torch.div(5 - x.size(0), divisor, rounding_mode="trunc")
        file = exported(torch.jit._trace.trace(function, torch.randn(8, 2)), torch.randn(8, 2), **axes(0))
        assert [file.db(torch.randn(size, 2)) for size in (2, 5, 8, 10)] == [200] * 4


def test_counts_of_elements_and_grids_follow_the_sizes():
    def on_a_grid(m, y):
        rows, columns = torch.meshgrid(torch.arange(y.shape[0]), torch.arange(y.shape[1]), indexing="ij")
        return y / y.numel() + (rows * columns).unsqueeze(-1)

    file = exported(after_a_layer(on_a_grid), torch.randn(3, 4, 8), **axes(0, 1))
    assert file.db(torch.randn(5, 9, 8)) > 100
