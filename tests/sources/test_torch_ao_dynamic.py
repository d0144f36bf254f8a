"""Dynamic and weight-only quantization, against PyTorch's kernels."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.ao import quantization as tq
from torch.ao.nn.quantized import dynamic as nnqd
from torch.nn.utils import rnn

import torch_onnx_q
import zoo
from measuring import sqnr
from support import ENGINES, Net, axes, dynamic, exported, mlp, weight
from torch_onnx_q import ExportError, ExportWarning

Q = torch.ops.quantized
QCONFIGS = st.sampled_from([tq.default_dynamic_qconfig, tq.per_channel_dynamic_qconfig, tq.float16_dynamic_qconfig])
SEEDS = st.integers(0, 2**16)


@given(
    SEEDS,
    st.lists(st.integers(1, 4), min_size=1, max_size=3),
    st.integers(1, 40),
    st.integers(1, 40),
    st.sampled_from([1e-7, 1e-4, 1.0, 1e6]),
    st.sampled_from([0, -9, 9]),
    *[st.booleans()] * 4,
)
def test_linear(seed, leading, inputs, outputs, size, shift, per_channel, bias, relu, reduce_range):
    torch.manual_seed(seed)
    packed = Q.linear_prepack(
        weight(outputs, inputs, per_channel=per_channel, zero_point=seed % 3),
        torch.randn(outputs) * size if bias else None,
    )
    kernel = Q.linear_relu_dynamic if relu else Q.linear_dynamic
    make = lambda trial: ((torch.randn(leading[0] + trial, *leading[1:], inputs) + shift) * size,)
    file = exported(Net(lambda m, x: kernel(x, m.packed, reduce_range), packed=packed), *make(0), **axes(0))
    assert file.median_db(make) > 110
    assert (file.operators["MatMulInteger"], file.float_kernels) == (1, 0)


def test_zero_and_symmetric_inputs():
    file = exported(dynamic(nn.Sequential(nn.Linear(32, 8))), torch.randn(4, 32))
    assert file.db(torch.zeros(4, 32)) > 130
    x = torch.rand(4, 32) - 0.5
    x[0, :2] = torch.tensor([-1.0, 1.0])  # The zero point lies on a rounding tie, and so do these two.
    ((expected, actual),) = file.pairs(x)
    assert sqnr(expected[1:], actual[1:]) > 130


@given(SEEDS, st.sampled_from([nn.LSTM, nn.GRU]), st.integers(1, 2), QCONFIGS, *[st.booleans()] * 3)
def test_recurrent_layers(seed, kind, layers, qconfig, bidirectional, batch_first, with_state):
    torch.manual_seed(seed)
    layer = kind(6, 8, layers, bidirectional=bidirectional, batch_first=batch_first)

    def function(m, x):
        state = torch.ones(layers * (1 + bidirectional), x.shape[not batch_first], 8) * x.mean().tanh()
        return m.rnn(x, ((state, -state) if kind is nn.LSTM else state) if with_state else None)

    file = exported(dynamic(Net(function, rnn=layer), qconfig), torch.randn(2, 3, 6), **axes(0, 1))
    assert file.median_db(lambda n: (torch.randn(1 + n, 4 - n % 3, 6),)) > 100
    operator = kind.__name__ if qconfig is tq.float16_dynamic_qconfig else "Scan"
    assert file.operators[operator] == layers * (1 + bidirectional)
    assert file.largest_float() <= 64


@pytest.mark.sampled(every=5)
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
@pytest.mark.parametrize("dtype", [torch.qint8, torch.float16])
@pytest.mark.parametrize("is_sorted, total_length", [(True, None), (False, None), (False, 9)])
def test_packed_sequences(kind, dtype, is_sorted, total_length):
    def function(m, x, lengths):
        y, state = m.rnn(rnn.pack_padded_sequence(x, lengths, enforce_sorted=is_sorted))
        y = y._replace(data=m.head(y.data))
        return rnn.pad_packed_sequence(y, padding_value=-1.0, total_length=total_length), state

    def make(trial):
        lengths = (
            (torch.randperm(2 + trial) + 1).sort(descending=True)[0] if is_sorted else torch.randperm(2 + trial) + 1
        )
        return torch.randn(4 + trial, 2 + trial, 6), lengths

    model = dynamic(Net(function, rnn=kind(6, 8, 2, bidirectional=True), head=nn.Linear(16, 3)), dtype=dtype)
    file = exported(model, *make(1), input_names=["x", "n"], dynamic_axes={"x": [0, 1], "n": [0]})
    assert file.median_db(make) > 100 and file.operators["Scan"] == 4


@pytest.mark.parametrize("dtype", [torch.qint8, torch.float16])
@pytest.mark.parametrize("cell", [nn.GRUCell, nn.LSTMCell, nn.RNNCell, lambda *n: nn.RNNCell(*n, nonlinearity="relu")])
def test_cells(cell, dtype):
    model = dynamic(Net(lambda m, x: m.cell(x, m.cell(x)), cell=cell(8, 8)), dtype=dtype)
    file = exported(model, torch.randn(2, 8), **axes(0))
    assert file.median_db(lambda n: (torch.randn(1 + n, 8),)) > 100
    assert file.tensors["cell.weight_hh"].dtype == (np.int8 if dtype == torch.qint8 else np.float16)


def test_a_float_recurrent_layer_beside_quantized_ones_takes_any_length():
    model = tq.quantize_dynamic(
        Net(lambda m, x: m.fc(m.rnn(x)[0]), rnn=nn.LSTM(4, 4, 2), fc=nn.Linear(4, 4)), {nn.Linear}
    )
    file = exported(model, torch.randn(3, 2, 4), **axes(0, 1))
    assert file.median_db(lambda n: (torch.randn(1 + n, 3, 4),)) > 100 and file.operators["LSTM"] == 2


def test_float16_linear_stays_float16():
    file = exported(dynamic(mlp(), dtype=torch.float16), torch.randn(3, 32))
    assert file.tensors["0.weight"].dtype == np.float16 and file.db(torch.randn(3, 32)) > 110


@given(
    SEEDS,
    st.integers(1, 3),
    st.booleans(),
    st.integers(1, 2),
    st.integers(0, 1),
    st.integers(1, 2),
    st.integers(1, 2),
    st.booleans(),
)
def test_convolutions(seed, rank, transposed, stride, padding, dilation, groups, per_channel):
    torch.manual_seed(seed)
    torch.backends.quantized.engine = "fbgemm"
    name = f"Conv{'Transpose' * transposed}{rank}d"
    layer = getattr(nn, name)(4, 6, 3, stride=stride, padding=padding, dilation=dilation, groups=groups)
    qconfig = tq.per_channel_dynamic_qconfig if per_channel and not transposed else tq.default_dynamic_qconfig
    model = tq.quantize_dynamic(
        nn.Sequential(layer).eval(), {type(layer): qconfig}, mapping={type(layer): getattr(nnqd, name)}
    )
    with pytest.warns(ExportWarning, match="clips its output"):
        file = exported(model, torch.randn(2, 4, *[6] * rank), **axes(0))
    assert transposed or file.float_kernels == 0
    for x in (torch.randn(3, 4, *[6] * rank), torch.zeros(1, 4, *[6] * rank)):
        ((expected, actual),) = file.pairs(x)
        step = float(x.max() - x.min()) / 127 or 0.1
        assert np.abs(expected - actual).max() < 1.01 * step and (np.abs(expected - actual) > step / 2).mean() < 0.02


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.filterwarnings("ignore:PyTorch's dynamic convolution clips")
def test_a_transposed_convolution_is_right_or_refused(engine):
    torch.backends.quantized.engine = engine
    layer, x = nn.ConvTranspose1d(4, 6, 3), torch.randn(2, 4, 6)
    model = tq.quantize_dynamic(
        nn.Sequential(layer).eval(),
        {type(layer): tq.default_dynamic_qconfig},
        mapping={type(layer): nnqd.ConvTranspose1d},
    )
    if sqnr(layer(x).detach().numpy(), model(x).numpy()) > 20:
        assert exported(model, x).db(x) > 40
    else:
        with pytest.raises(ExportError, match="own kernel returns wrong values"):
            exported(model, x)


@pytest.mark.parametrize("bits, name", [(8, "byte"), (4, "4bit"), (2, "2bit")])
@pytest.mark.parametrize("include_last, weighted", [(False, False), (True, True)])
def test_embedding_bags_on_packed_rows(bits, name, include_last, weighted):
    def function(m, indices, offsets, weights):
        kernel = getattr(Q, f"embedding_bag_{name}_rowwise_offsets")
        return kernel(
            m.table,
            indices,
            offsets,
            per_sample_weights=weights if weighted else None,
            include_last_offset=include_last,
        )

    model = Net(function)
    model.register_buffer("table", getattr(Q, f"embedding_bag_{name}_prepack")(torch.randn(100, 64)))
    make = lambda n: (torch.randint(100, (7 + n,)), torch.tensor([0, 0, *range(2, 4 + n), 7 + n]), torch.rand(7 + n))
    file = exported(model, *make(0), **axes(0, inputs=3))
    assert file.median_db(make) > 110
    assert file.bytes < model.table.numel() + 200
    assert [node.op_type for node in file.proto.graph.node if "table" in node.input] == ["Gather"]


def test_pruned_embedding_bag():
    mapping = torch.tensor([0, -1, 1, -1, 2], dtype=torch.int32)
    function = lambda m, i, o: Q.embedding_bag_byte_rowwise_offsets(m.table, i, o, False, 0, True, None, mapping)
    inputs = torch.tensor([0, 1, 4, 3, 2]), torch.tensor([0, 3, 4])
    assert exported(Net(function, table=Q.embedding_bag_byte_prepack(torch.randn(3, 8))), *inputs).db(*inputs) > 110


@pytest.mark.parametrize("qconfig", [tq.float_qparams_weight_only_qconfig, tq.float_qparams_weight_only_qconfig_4bit])
def test_a_mean_bag_sums_like_pytorchs_and_says_so_once(qconfig):
    bags = {"a": nn.EmbeddingBag(50, 16, mode="mean"), "b": nn.EmbeddingBag(50, 16, mode="max")}
    model = tq.quantize_dynamic(Net(lambda m, i: m.a(i) + m.b(i), **bags), {nn.EmbeddingBag: qconfig})
    with pytest.warns(ExportWarning, match="always sums.*a, b") as caught:
        file = exported(model, torch.randint(50, (3, 4)), **axes(0, 1))
    assert sum("always sums" in str(warning.message) for warning in caught) == 1
    assert file.db(torch.randint(50, (2, 5))) > 110


def test_embeddings():
    indices = torch.randint(50, (2, 3))
    layer = nn.Sequential(nn.Embedding(50, 16)).eval()
    for qconfig, width in ((tq.float_qparams_weight_only_qconfig, 16), (tq.float_qparams_weight_only_qconfig_4bit, 8)):
        model = zoo.fx_static(layer, indices, tq.QConfigMapping().set_global(qconfig))
        model.get_submodule("0").dtype = qconfig.weight().dtype
        file = exported(model, indices, **axes(0))
        assert file.tensors["0.weight"].shape == (50, width) and file.db(indices[:1]) > 110


def test_a_4_bit_table_read_as_bytes_is_refused():
    model = tq.quantize_dynamic(
        nn.Sequential(nn.Embedding(50, 16)), {nn.Embedding: tq.float_qparams_weight_only_qconfig_4bit}
    )
    model[0].dtype = torch.quint8
    with pytest.raises(ExportError, match=r"(?s)embedding_byte.*4-bit table as 8-bit.*module '0'"):
        exported(model.eval(), torch.tensor([1, 2]))


@pytest.mark.parametrize("packed_under", ENGINES)
@pytest.mark.parametrize("current", ["x86", "qnnpack"])
def test_the_engine_that_packed_the_weights_decides(packed_under, current):
    torch.backends.quantized.engine = packed_under
    model = dynamic(Net(lambda m, x: m.fc(m.rnn(x)[0]), rnn=nn.GRU(8, 8), fc=nn.Linear(8, 8)))
    torch.backends.quantized.engine = current
    assert exported(model, torch.randn(3, 2, 8)).median_db(lambda n: (torch.randn(3, 2, 8),)) > 100


def test_subclasses_hooks_and_shared_layers():
    class Doubled(nnqd.Linear):
        def forward(self, x):
            return 2 * super().forward(x) + self.weight().dequantize().sum(1)

    layer = dynamic(nn.Sequential(nn.Linear(32, 32)))[0]
    layer.__class__ = Doubled
    layer.register_forward_pre_hook(lambda module, args: (args[0].tanh(),))
    layer.register_forward_hook(lambda module, args, y: y + module.bias())
    file = exported(Net(lambda m, x: m.b(m.a(x)), a=layer, b=layer), torch.randn(2, 32))
    assert file.median_db(lambda n: (torch.randn(2, 32),)) > 100 and file.operators["MatMulInteger"] == 2
    assert exported(layer.eval(), torch.randn(2, 32)).median_db(lambda n: (torch.randn(2, 32),)) > 100


def test_autocast_switched_off_and_cond_beside_quantized_layers():
    def function(m, x):
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            y = m.fc(x)
        return torch.cond(x.sum() > 0, lambda y: y.sin(), lambda y: y.cos(), (y,))

    x = torch.rand(2, 8)
    file = exported(dynamic(Net(function, fc=nn.Linear(8, 8))), x)
    assert file.operators["If"] == 1 and min(file.db(x), file.db(-x)) > 100


def test_a_layer_used_twice_is_stored_once():
    file = exported(dynamic(Net(lambda m, x: m.fc(m.fc(x)), fc=nn.Linear(16, 16))), torch.randn(2, 16))
    assert [name for name, tensor in file.tensors.items() if tensor.ndim == 2] == ["fc.weight"]


@pytest.mark.parametrize("qconfig", [tq.default_dynamic_qconfig, tq.float16_dynamic_qconfig])
def test_functional_linear_in_fx_mode(qconfig):
    class Functional(nn.Module):
        def __init__(self):
            super().__init__()
            self.w = nn.Parameter(torch.randn(32, 32))

        def forward(self, x):
            return nn.functional.relu(nn.functional.linear(x, self.w))

    x = torch.randn(2, 32)
    file = exported(zoo.fx_static(Functional().eval(), x, tq.QConfigMapping().set_global(qconfig)), x)
    assert file.db(x) > 100 and file.largest_float() < 64


def test_packing_inside_forward():
    def function(m, x):
        codes = torch.quantize_per_channel(m.w * 2, torch.full([8], 0.05), torch.zeros(8).long(), 0, torch.qint8)
        y = Q.linear_dynamic(x, Q.linear_prepack(codes, m.w[:, 0]), True)
        return (
            y
            + Q.linear_dynamic_fp16(x, Q.linear_prepack_fp16(m.w))
            + Q.linear_dynamic_fp16_unpacked_weight(x, m.w, None)
        )

    file = exported(Net(function, w=nn.Parameter(torch.randn(8, 32))), torch.randn(2, 32))
    assert file.db(torch.randn(2, 32)) > 100 and file.largest_float() == 8


def test_packing_an_input_is_refused():
    function = lambda m, x: Q.linear_dynamic(x, Q.linear_prepack(torch.quantize_per_tensor(x, 0.1, 0, torch.qint8)))
    with pytest.raises(ExportError, match=r"linear_prepack.*depends on the model's inputs"):
        exported(Net(function), torch.randn(4, 4))


def test_a_shared_input_is_quantized_once():
    model = dynamic(Net(lambda m, x: m.q(x) * m.k(x) + m.v(x), **{name: nn.Linear(8, 8) for name in "qkv"}))
    file = exported(model, torch.randn(2, 8))
    assert (file.operators["QuantizeLinear"], file.kernels["MatMulIntegerToFloat"]) == (1, 3)


@pytest.mark.parametrize(
    "target, kind, width, kernel",
    [
        ("onnx", nn.GRU, 16, "GRU"),
        ("onnx", nn.LSTM, 16, "LSTM"),
        ("onnx", nn.GRU, 192, "DynamicQuantizeMatMul"),
        ("onnxruntime", nn.LSTM, 16, "DynamicQuantizeLSTM"),
    ],
)
def test_inexact_recurrences(target, kind, width, kernel):
    model = dynamic(Net(lambda m, x: m.rnn(x), rnn=kind(8, width, bidirectional=True)), tq.per_channel_dynamic_qconfig)
    x = torch.randn(5, 2, 8)
    with torch_onnx_q.options(target=target, exact=False):
        file = exported(model, x, standard=target == "onnx", **axes(0, 1))
        program = torch_onnx_q.export(model, x, verbose=False)
    assert file.kernels[kernel] and 30 < file.db(x[:4, :1]) < 80 and file.largest_float() <= 8 * width
    torch.testing.assert_close(program.exported_program.module()(x)[0], program(x)[0], atol=0.02, rtol=0)
