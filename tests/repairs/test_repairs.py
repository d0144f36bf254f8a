"""Calls that PyTorch's own translations get wrong, beside a quantized layer and in a float model."""

import pytest
import torch
import torch.nn.functional as F
from onnxscript import opset18 as op
from torch import nn

import torch_onnx_q
from support import Net, axes, dynamic, exported
from torch_onnx_q import ExportError

IMAGE = (2, 4, 8, 10)
ORDER = torch.tensor([3, 0, 2, 1], dtype=torch.int32)
INDICES, OFFSETS = torch.tensor([1, 0, 3, 3, 2]), torch.tensor([0, 2, 2, 5])


def bags(mode, **settings):
    return lambda x: F.embedding_bag(INDICES, x[0, :, 0], OFFSETS, mode=mode, **settings)


def as_bytes(x):
    return (x.abs() * 150).clamp(max=255).to(torch.uint8)


def resized(**settings):
    return lambda x: F.interpolate(x, **settings)


def scattered(x):
    rows = torch.tensor([1, 1])
    places = rows[:, None, None, None].expand_as(x)
    sums = x.index_put((rows,), x, accumulate=True), x.index_add(0, rows, x, alpha=2), x.scatter_add(0, places, x)
    return *sums, *(x.scatter_reduce(0, places, x, kind) for kind in ("sum", "prod", "mean"))


# The function, and the axes that are dynamic.
CALLS = {
    "remainder_by_a_size": (lambda x: ((x * 20).long() % x.shape[2], (x[0, 0, 0, 0] * 20).int() % x.shape[2]), (2,)),
    "reshape_of_no_width": (lambda x: x[..., :0].reshape(2, 4, 1, x.shape[2], 0).sum(4) + x.mean(), (2,)),
    "cat_of_no_width": (lambda x: torch.cat([x[..., :0], x[:, :, 1:, :0]], 2).sum(3) + x.mean(), (2,)),
    "adaptive_average": (lambda x: (F.adaptive_avg_pool2d(x, 3), F.adaptive_avg_pool2d(x, (8, 10))), (2,)),
    "adaptive_average_1d_3d": (lambda x: (F.adaptive_avg_pool1d(x.mean(3), 4), F.adaptive_avg_pool3d(x, 3)), (2,)),
    "adaptive_maximum": (
        lambda x: (*F.adaptive_max_pool2d(x, (3, 4), True), F.adaptive_max_pool1d(x[..., 0], 2)),
        (2,),
    ),
    "divisor": (lambda x: (F.avg_pool2d(x, 2, divisor_override=3), F.avg_pool2d(x, 3, 2, 1, True, False, 2)), (2,)),
    "nearest": (resized(scale_factor=0.7), ()),
    "nearest_at_any_size": (resized(scale_factor=2.03), (2,)),
    "nearest_exact": (resized(scale_factor=0.7, mode="nearest-exact"), (2,)),
    "bilinear": (resized(scale_factor=0.7, mode="bilinear"), (2,)),
    "bicubic": (resized(scale_factor=1.1, mode="bicubic"), (2,)),
    "linear": (lambda x: F.interpolate(x[..., 0], scale_factor=1.3, mode="linear"), (2,)),
    "antialias": (resized(scale_factor=0.45, mode="bilinear", antialias=True), (2,)),
    "antialias_by_corners": (resized(size=(3, 4), mode="bicubic", antialias=True, align_corners=True), ()),
    "pad_and_crop": (lambda x: F.pad(x, (-10, 3, 2, -1), "replicate"), ()),
    "atan2": (lambda x: (torch.atan2(x.relu(), x.flip(1)), torch.atan2(x.relu(), x.flip(1).relu())), (0,)),
    "clamp": (lambda x: (x.clamp(0, 0.3), x.clip(-0.5, 1), x.half().clamp(0, 0.5), x.long().clamp(0, 0.5)), (0,)),
    "erfc": (lambda x: (torch.special.erfcx(x * 8 + 8), torch.special.erfcx(x), torch.erfc(x + 4).log()), (0,)),
    "chunk_cat": (lambda x: torch._chunk_cat([x, x * 2], 2, 2), (0,)),
    "logit": (lambda x: torch.logit(x.sigmoid(), 0.7), ()),
    "larger_source": (
        lambda x: (
            x.scatter_reduce(1, ORDER[None, :2, None, None].long(), x * 2, "amax", include_self=False),
            x.scatter(1, ORDER[None, :2, None, None].long(), x * 2),
            x.scatter_add(1, ORDER[None, :2, None, None].long(), x * 2),
        ),
        (2,),
    ),
    "log_ndtr": (lambda x: torch.special.log_ndtr(x * 20), ()),
    "aliases": (lambda x: (torch.divide(x, (x > 0).long() + 1), torch.greater(x, (x > 0).long())), ()),
    "arange": (lambda x: x.sum() + torch.arange(0.1, 1.1, 1.0), ()),
    "arange as bounds": (
        lambda x: x.sum() + torch.bucketize(torch.arange(54) / 54, torch.arange(1 / 27, 1, 1 / 27)),
        (),
    ),
    "all_axes": (lambda x: (x.amax(), torch.linalg.vector_norm(x, 3, keepdim=True), x.any(dim=())), (0,)),
    "mean_of_nothing": (lambda x: (x[x > 99].mean().isnan(), x[:, :0].var().isnan(), x[x > 0].mean()), ()),
    "shifts_of_bytes": (lambda x: (as_bytes(x) >> 4, as_bytes(x) << (as_bytes(x) & 3)), ()),
    "integer_products": (lambda x: F.linear(*(x[0, :3] * 9).long()[:2], (x[1, 0, 0, :8] * 9).long()).relu(), ()),
    "narrow_integers": (lambda x: (as_bytes(x).tril(), as_bytes(x) ** 3, *as_bytes(x).unique(return_counts=True)), ()),
    "integer_pixels": (lambda x: F.pixel_shuffle((x * 9).long(), 2), (2,)),
    "resized_bytes": (lambda x: F.interpolate(as_bytes(x), scale_factor=2, mode="bilinear"), (2,)),
    "choices_of_booleans": (lambda x: (torch.where(x > 0, x > 1, x < -1), (x > 0).masked_fill(x < -1, True)), (0,)),
    "alpha_by_position": (lambda x: torch.ops.aten.sub.Scalar(torch.ops.aten.add.Scalar(x, 1, 3), 2, 2), ()),
    "running_log_sum": (lambda x: (torch.logcumsumexp(x * 200, 2), torch.logcumsumexp(x * 200, -1)), (2,)),
    "int32_index": (lambda x: (x[:, ORDER], x.index_put((ORDER[1:2],), x[:1] * 2)), ()),
    "sums_in_float16": (lambda x: scattered((x * 4).round().half()), (2,)),
    "squeeze_of_a_longer_axis": (lambda x: x.squeeze(1).squeeze(0), ()),
    "complex": (lambda x: torch.view_as_real(torch.fft.rfft(x)[0].unsqueeze(0).repeat(2, 1, 1, 1)), ()),
    "inverse_transform": (lambda x: torch.fft.hfft(x, dim=2, norm="ortho"), (2,)),
    "diagonal_scatter": (lambda x: x.diagonal_scatter(x[..., 0] * 2, 0, 2, 3), ()),
    "scalars": (lambda x: (x.sum().amax(0), x.sum().sort(0)[0], x.sum().nonzero().sum()), ()),
    "nothing": (lambda x: (F.group_norm(x[:0], 2), F.unfold(x[:0], 2), x[:0].sort(0)[0], x), ()),
    "attention_3d": (lambda x: F.scaled_dot_product_attention(x[0], x[1], x[1], is_causal=True), (2,)),
    "attention_5d": (lambda x: F.scaled_dot_product_attention(x[None], x[None], x[None], x[..., :8] > 1), ()),
    "any of nothing": (
        lambda x: torch.cat([(x[x > 1e9] > 0).any()[None], x.flatten(1)[x[:, 0, 0, 0] > 1e9].any(0)]),
        (),
    ),
    "conv3d": (lambda x: F.conv3d(x[None], x[None, :, :2, :2, :2]), ()),
    "output_size": (lambda x: x.repeat_interleave((x[:1].flatten()[:2] * 0).long() + 2, 0, output_size=4), ()),
    "output_padding": (lambda x: F.conv_transpose2d(x, x[0, :, None, :2, :2], None, 2, 1, 2, dilation=3), ()),
    "loss_of_one_sample": (lambda x: F.cross_entropy(x[0, 0, 0], torch.tensor(1)), ()),
    "bags": (lambda x: (bags("sum")(x), bags("mean", padding_idx=3)(x), bags("max", include_last_offset=True)(x)), ()),
    "cast_before_a_product": (lambda x: x[0].double().transpose(0, 1).float() @ x[1, 0].T, ()),
    "one_scaling_in_three_roles": (lambda x: (y := x * 0.5) * 0.25 @ y.transpose(2, 3) @ y, ()),
}


def check(model, open_axes, shape=IMAGE):
    file = exported(model, torch.randn(shape), **axes(*open_axes))
    for extra in (0, 3, 6) if open_axes else (0,):
        x = torch.randn([size + extra * (axis in open_axes) for axis, size in enumerate(shape)])
        for expected, actual in file.pairs(x):
            torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
    return file


@pytest.mark.parametrize("name", CALLS)
def test_beside_a_quantized_layer(name):
    function, open_axes = CALLS[name]
    model = dynamic(Net(lambda m, x: (function(x), m.fc(x[:, 0, 0])), fc=nn.Linear(10, 4)))
    assert check(model, open_axes).operators["MatMulInteger"] == 1


@pytest.mark.sampled(every=4)
@pytest.mark.parametrize("name", CALLS)
def test_in_a_float_model(name):
    function, open_axes = CALLS[name]
    assert not check(Net(lambda m, x: function(x)), open_axes).proto.metadata_props  # It took PyTorch's pipeline.


def test_chunks_along_a_dynamic_axis():
    function, _ = CALLS["chunk_cat"]
    assert check(Net(lambda m, x: function(x)), (2,)).operators["Pad"] == 2
    with pytest.warns(torch_onnx_q.ExportWarning, match="stops with an error"):  # Our trace has PyTorch's shape for it.
        model = dynamic(Net(lambda m, x: (function(x), m.fc(x[:, 0, 0])), fc=nn.Linear(10, 4)))
        assert exported(model, torch.randn(2, 3, 4, 10), **axes(2)).stops(torch.randn(2, 3, 5, 10))


@pytest.mark.parametrize("settings", [{}, {"num_layers": 2, "bidirectional": True, "bias": False}])
def test_an_lstm_with_projections(settings):
    lstm = nn.LSTM(10, 6, proj_size=3, batch_first=True, **settings)
    model = Net(lambda m, x: (m.lstm(x), m.fc(x)), lstm=lstm, fc=nn.Linear(10, 4))
    model = torch.ao.quantization.quantize_dynamic(model.eval(), {nn.Linear})
    assert not check(model, (0,), (2, 5, 10)).operators["LSTM"]
    with pytest.raises(ExportError, match="axis 1 of input 'x0'"):
        exported(model, torch.randn(2, 5, 10), **axes(1))


def test_a_float_model_keeps_the_stock_graph_where_that_is_right():
    def function(m, x):
        y = F.interpolate(F.adaptive_avg_pool2d(x, (4, 5)), scale_factor=2).squeeze(0)
        return F.avg_pool2d(F.interpolate(y[None], scale_factor=1.5, mode="bilinear"), 2).mean(1), x[:, ORDER.long()]

    model, x = Net(function), torch.randn(1, 4, 8, 10)
    ours, stock = (export(model, (x,), verbose=False).model for export in (torch_onnx_q.export, torch.onnx.export))
    assert [node.op_type for node in ours.graph] == [node.op_type for node in stock.graph]


def test_the_users_program_is_not_repaired_in_place():
    program = torch.export.export(Net(lambda m, x: F.avg_pool2d(x, 2, divisor_override=3)), (torch.randn(IMAGE),))
    before = str(program)
    assert exported(program).db(torch.randn(IMAGE)) > 120 and str(program) == before
    assert "divisor_override" in torch_onnx_q.analyze(program).fallbacks["aten.avg_pool2d.default"]


def test_an_invalid_translation_is_refused_by_name(path):
    model = dynamic(nn.Sequential(nn.Linear(8, 8), nn.ReLU()))
    table = {torch.ops.aten.relu.default: lambda x: op.Squeeze(x, [1])}
    with pytest.raises(ExportError, match=r"aten.relu.default in module '1'.*not valid ONNX"):
        torch_onnx_q.export(model, torch.randn(2, 8), path, custom_translation_table=table, verbose=False)
    assert not path.exists()


def test_a_fault_inside_cond_is_refused():
    def function(m, x):
        return torch.cond(x.sum() > 0, lambda y: torch.atan2(y, y + 1), lambda y: y.cos(), (m.fc(x),))

    with pytest.raises(ExportError, match=r"atan2.*inside control flow"):
        exported(dynamic(Net(function, fc=nn.Linear(8, 8))), torch.randn(2, 8))
