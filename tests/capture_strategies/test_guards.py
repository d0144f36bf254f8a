"""A decision on a dynamic size stays open, gets both sides, or makes the file stop. It is never wrong."""

import logging
import math

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import torch_onnx_q
from support import Net, axes, dynamic, exported, static
from torch_onnx_q import ExportError, ExportWarning

script = torch.jit._script.script
FLOWS = {"quantized": dynamic, "float": lambda model: model.eval()}
SIZES = (1, 2, 3, 4, 5, 6, 7, 9, 12, 40)


def rows(count):
    return torch.randn(count, 8)


def after_a_layer(flow, function, **members):
    return FLOWS[flow](Net(lambda m, x: function(m, m.fc(x)), fc=nn.Linear(8, 8), **members))


def in_steps(m, y):
    if y.shape[0] > 8:
        return y * 3
    y = y + 1 if y.shape[0] % 2 else y
    return y if y.shape[0] < 4 else -y


def padded_to_even(m, y):
    if y.shape[0] != (even := (y.shape[0] + 1) // 2 * 2):
        y = torch.cat([y, y[-1:].expand(even - y.shape[0], -1)])
    return y.reshape(even // 2, 2, 8).mean(1)


def raising_last(m, y):
    if y.shape[0] == 1:
        if y.shape[1] == 8:
            return y * 3
        raise NotImplementedError
    return y


BRANCHES = {
    "raising_last": raising_last,
    "threshold": lambda m, y: y if y.shape[0] > 3 else -y,
    "remainder": lambda m, y: y * 2 if y.shape[0] % 3 else y,
    "one_row": lambda m, y: y if y.shape[0] == 1 else y - y.mean(0),
    "only_loud_values_differ": lambda m, y: y.clamp(-9, 9) if y.shape[0] == 1 else y,
    "other_lengths": lambda m, y: y[:5] * 2 if y.shape[0] > 5 else y,
    "two_results": lambda m, y: {"a": y, "b": (y.sum(0), None)} if y.shape[0] < 7 else {"a": -y, "b": (y[0], None)},
    "nested": in_steps,
    "padding": padded_to_even,
}


@pytest.mark.parametrize("flow", FLOWS)
@pytest.mark.parametrize("name", BRANCHES)
def test_a_branch_gets_both_sides(name, flow):
    file = exported(after_a_layer(flow, BRANCHES[name]), rows(6), verify=True, **axes(0))
    assert min(file.median_db(lambda _, n=n: (rows(n) * 20,), 3) for n in SIZES) > 100
    assert file.operators["If"] > 0 and file.operators["MatMulInteger"] == (flow == "quantized")


def test_each_side_keeps_its_integer_layer_and_both_share_what_comes_before():
    layers = {name: nn.Linear(8, 8) for name in ("first", "few", "many")}
    body = Net(lambda m, x: (y := m.first(x), m.few(y) if x.shape[0] < 5 else m.many(y))[1], **layers)
    model = static(Net(lambda m, x: (m.body(x), m.body(rows(4)))[0], body=body), rows(50))
    model.module.function = lambda m, x: m.body(x)  # Both sides are calibrated.
    file = exported(model, rows(6), verify=True, **axes(0))
    assert min(file.db(rows(n)) for n in (2, 9)) > 35
    assert (file.operators["Gemm"], file.kernels["QGemm"], file.operators["If"]) == (3, 3, 1)


def test_a_branch_in_torchscript_gets_both_sides():
    def function(x: Tensor):
        return x * 2 if x.size(0) > 3 else x - 1

    file = exported(script(function), rows(6), verify=True, **axes(0))
    assert [file.db(rows(n)) for n in (2, 9)] == [200, 200] and file.operators["If"] == 1


@pytest.mark.parametrize("flow", FLOWS)
def test_an_example_of_size_1_takes_its_own_side(flow):
    file = exported(after_a_layer(flow, lambda m, y: y if y.shape[0] > 1 else -y), rows(1), **axes(0))
    assert min(file.db(rows(n)) for n in (1, 3)) > 100


@pytest.mark.parametrize("flow", FLOWS)
def test_a_shortcut_for_one_row_leaves_no_trace(flow):
    file = exported(after_a_layer(flow, lambda m, y: y.softmax(0) if y.shape[0] > 1 else y / y), rows(4), **axes(0))
    assert file.db(rows(1)) > 100 and file.operators["If"] == file.operators["Greater"] == 0


@pytest.mark.parametrize("flow", FLOWS)
def test_int_of_size_arithmetic_stays_symbolic(flow):
    def function(m, y):
        return F.pad(y, (0, 0, 0, int(math.ceil(y.shape[0] / 4) * 4) - y.shape[0]))

    file = exported(after_a_layer(flow, function), rows(7), **axes(0))
    assert min(file.db(rows(n)) for n in (2, 8, 13)) > 100 and not file.operators["If"]


CHECKED = {
    "split": lambda m, y: torch.cat(y.split(4)[::-1]),
    "chunk": lambda m, y: torch.cat(y.chunk(4)[::-1]) * len(y.chunk(4)),
    "window": lambda m, y: F.avg_pool1d(y.t()[None], (y.shape[0] + 3) // 3),
    "stride": lambda m, y: F.avg_pool1d(y.t()[None], 1, stride=y.shape[0] // 8 + 1),
    "number": lambda m, y: y * math.log(y.shape[0] // 2 + 1),
    "loop": lambda m, y: sum(y * n for n in range(y.shape[0] // 3 + 1)),
    "squeeze": lambda m, y: y.squeeze(0).sum(0),
    "squeezed_slice": lambda m, y: y[::8].squeeze(0),
    "ranks": lambda m, y: y if y.shape[0] > 3 else y.sum(0),
    "text": lambda m, y: y * (2 if str(y.shape[0]) == "5" else 1),
    "text_of_a_shape": lambda m, y: y * (2 if "[7," in f"{y.shape}" else 1),
    "transposed_layout": lambda m, y: y * (2 if y.t().is_contiguous() else 1),
    "sliced_layout": lambda m, y: y * (2 if y.t().contiguous()[:, :6].is_contiguous() else 1),
    "channels_last": lambda m, y: y * (1 + y[None, :, :, None].is_contiguous(memory_format=torch.channels_last)),
    "unbound_layout": lambda m, y: y * (2 if Tensor.is_contiguous(y.t()) else 1),
    "write_to_a_later_view": lambda m, y: (copy := y.t().contiguous(), y[:, 0].zero_(), copy + 1)[2],
    "write_to_a_copy": lambda m, y: (y.t().contiguous().mul_(2).sum(), y + 1)[1],
    "write_to_the_source": lambda m, y: (copy := y.t().reshape(-1), y.mul_(2), copy + 1)[2],
}


@pytest.mark.parametrize("flow", FLOWS)
@pytest.mark.parametrize("name", CHECKED)
def test_any_other_decision_is_checked(name, flow):
    with pytest.warns(ExportWarning, match=r"stops with an error unless .*x0\.shape\[0\]"):
        file = exported(after_a_layer(flow, CHECKED[name]), rows(6), verify=True, **axes(0))
    stopped = []
    for size in SIZES:
        try:
            assert file.db(rows(size)) > 40
        except Exception as error:
            assert "The file cannot serve this input: it needs" in str(error) or size < 3
            stopped.append(size)
    assert stopped and 6 not in stopped and "If" not in file.operators


def test_sorting_sizes_in_torchscript_is_checked():
    def function(x: Tensor):
        sizes = [x.size(0), 4]
        sizes.sort()
        return x * sizes[0]

    with pytest.warns(ExportWarning, match=r"x0\.shape\[0\] <= 4"):
        file = exported(script(function), rows(3), **axes(0))
    assert file.db(rows(2)) == 200 and file.stops(rows(5))


@pytest.mark.parametrize("flow", FLOWS)
def test_a_test_for_no_rows_is_checked(flow):
    file = exported(after_a_layer(flow, lambda m, y: y.sum(0) if y.shape[0] else torch.ones(8)), rows(3), **axes(0))
    assert file.db(rows(1)) > 100 and file.stops(rows(0))


def test_a_branch_that_an_earlier_call_has_settled_still_counts():
    def function(m, y):
        return y + m.table[: y.shape[0]].sum() if y.shape[0] <= 10 else -y

    model = after_a_layer("quantized", lambda m, y: function(m, y + m.table[: y.shape[0]].sum()), table=torch.ones(10))
    assert exported(model, rows(6), **axes(0)).db(rows(12)) > 100


def test_a_side_that_writes_to_what_both_share_is_not_mixed_up():
    def function(m, x):
        y = m.fc(x)
        y += 1
        return y.mul_(2) if x.shape[0] > 3 else y

    file = exported(dynamic(Net(function, fc=nn.Linear(8, 8))), rows(6), **axes(0))
    assert min(file.db(rows(n)) for n in (2, 5)) > 100


@pytest.mark.parametrize("flow", FLOWS)
def test_squeeze_on_an_example_of_size_1_is_refused(flow):
    with pytest.raises(ExportError, match=r"size 1.*axis 0 of input 'x0'.*name the axes"):
        exported(after_a_layer(flow, lambda m, y: y[:, None].squeeze().cumsum(-1)), rows(1), **axes(0))


@pytest.mark.parametrize("target", ["openvino", "tensorrt"])
@pytest.mark.parametrize("function", [CHECKED["split"], CHECKED["ranks"]])
def test_a_runtime_that_overlooks_a_check_gets_a_refusal(function, target):
    from torchao import quantization as ao

    model = after_a_layer("float", function)
    ao.quantize_(model, ao.Int8WeightOnlyConfig())
    with torch_onnx_q.options(target=target), pytest.raises(ExportError, match=r"does not stop.*x0\.shape\[0\]"):
        exported(model, rows(6), **axes(0))


def test_a_branch_on_a_mask_stops_and_is_refused_for_openvino():
    model = dynamic(Net(lambda m, x, mask: m.fc(x) if mask.all() else -m.fc(x), fc=nn.Linear(8, 8)))
    x, mask = rows(2), torch.ones(2, dtype=torch.bool)
    with pytest.warns(ExportWarning, match="values of an integer input"):
        file = exported(model, x, mask)
    assert file.db(x, mask) > 100 and file.stops(x, ~mask)
    with torch_onnx_q.options(target="openvino"), pytest.raises(ExportError, match="does not stop"):
        exported(model, x, mask)


def test_a_check_works_on_derived_sizes_at_the_oldest_opset():
    shapes = (({0: 2 * torch.export.Dim("half")},),)
    with pytest.warns(ExportWarning, match="stops"):
        file = exported(after_a_layer("quantized", CHECKED["ranks"]), rows(6), dynamic_shapes=shapes, opset_version=13)
    assert file.db(rows(4)) > 100 and file.stops(rows(2))


@pytest.mark.parametrize("flow", FLOWS)
@pytest.mark.parametrize("length", [1, 30])
def test_a_test_behind_a_test_for_size_1_is_found(length, flow):
    model = after_a_layer(flow, lambda m, y: -y if y.shape[0] == 1 and y.shape[1] == length else y)
    file = exported(model, torch.randn(3, 5, 8), **axes(0, 1))
    assert min(file.db(torch.randn(*sizes, 8)) for sizes in [(1, length), (1, 5), (3, length)]) > 100


def with_a_batch_axis(y):
    return y[None] if y.dim() == 1 else y


@pytest.mark.parametrize("flow", FLOWS)
@pytest.mark.parametrize("example", [1, 3])
@pytest.mark.parametrize("then", [lambda y: y, torch.sigmoid, with_a_batch_axis])
def test_a_squeeze_near_the_end_takes_any_batch(then, example, flow):
    file = exported(after_a_layer(flow, lambda m, y: then(y.squeeze())), rows(example), verify=True, **axes(0))
    assert min(file.db(rows(count)) for count in (1, 2, 5)) > 100


def with_messages(m, y):
    message = f"The layer gave {y.shape[0]} rows"
    message += f" of {y.shape}"
    print(y.shape, message)
    logging.getLogger("model").warning("%s", y.shape)
    assert y.dim() == 2, message
    scales = {}
    y = y * scales.setdefault(f"{y.shape[0]}_{y.device}", 2)
    first, second = y.chunk(2, 1)
    y = torch.cat([first.reshape(-1, 2, 2).mul_(2).flatten(1), second], 1)
    start = y.t().contiguous()[:, :4]
    y = y + (start if start.is_contiguous() else start.contiguous()).sum()
    turned = y.t()
    return (turned if turned.is_contiguous() else turned.contiguous()).add(1).t().contiguous().mul_(2)


@pytest.mark.parametrize("flow", FLOWS)
def test_messages_keys_and_needless_copies_leave_no_guard(flow):
    file = exported(after_a_layer(flow, with_messages), rows(6), **axes(0))
    assert min(file.db(rows(n)) for n in (1, 2, 9)) > 100 and not file.operators["If"]
