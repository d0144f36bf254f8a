"""TorchScript archives."""

import io
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch import Tensor, nn
from torch.ao import quantization as tq

import torch_onnx_q
import zoo
from faults import visible_faults
from networks import MobileNet, eager_mobilenet
from support import Net, archived, axes, dynamic, exported, mlp, static
from torch_onnx_q import ExportError

script = torch.jit._script.script
HAS_XNNPACK = hasattr(torch.ops.prepacked, "linear_clamp_run")
X = torch.linspace(-1, 2, 96).reshape(3, 32)


@pytest.mark.sampled(every=3)
@pytest.mark.parametrize("form", ["scripted", "traced", "frozen"])
def test_mobilenet(form):
    x = torch.randn(4, 3, 16, 16)
    model = archived(eager_mobilenet(x), (x,) if form == "traced" else None)
    model = torch.jit._freeze.freeze(model) if form == "frozen" else model
    file = exported(model, x, verify=True, **axes(0, 2, 3))
    assert file.median_db(lambda n: (torch.randn(1 + n, 3, 16, 12 + n),)) > 30
    assert file.float_kernels == 0
    assert form == "frozen" or file.tensors["blocks.1.body.0.weight"].dtype == np.int8


def test_a_float_archive():
    x = torch.randn(2, 3, 16, 16)
    assert exported(archived(MobileNet().eval()), x, dynamic_shapes={"x": {0: "n"}}).db(x[:1]) > 100


def test_a_traced_transformer():
    class Encoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.positions = nn.Embedding(20, 16), nn.Parameter(torch.randn(50, 1, 16))
            self.layers = nn.ModuleList(nn.TransformerEncoderLayer(16, 2, 32, activation="gelu") for _ in range(2))

        def forward(self, tokens):
            x = self.table(tokens) * 4 + self.positions[: tokens.size(0)]
            for layer in self.layers:
                x = layer(x, src_key_padding_mask=(tokens == 0).t())
            return x

    make = lambda n: (torch.cat([torch.randint(1, 20, (3 + n, 2 + n % 2)), torch.zeros(1, 2 + n % 2).long()]),)
    file = exported(archived(dynamic(Encoder()), make(0)), *make(0), **axes(0, 1))
    assert file.median_db(make) > 100 and file.operators["MatMulInteger"] == 4
    assert "layers.1.linear2.weight" in file.tensors


@pytest.mark.parametrize("settings", [{}, {"mask_check": False}, {"enable_nested_tensor": False}])
def test_a_scripted_encoder_gives_padded_rows_what_its_fast_path_does(settings):
    class Encoder(nn.Module):
        def __init__(self):
            super().__init__()
            layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
            self.stack = nn.TransformerEncoder(layer, 1, norm=nn.LayerNorm(16), **settings)
            nn.init.normal_(self.stack.norm.bias)

        def forward(self, x, padding):
            return self.stack(x, src_key_padding_mask=padding)

    make = lambda *lengths: (torch.randn(len(lengths), 6, 16), torch.arange(6) >= torch.tensor(lengths)[:, None])
    file = exported(archived(Encoder().eval()), *make(6, 3), verify=True, **axes(0, inputs=2))
    x, padding = make(2, 6, 4)
    assert file.db(x, padding) > 100 and ("mask_check" in settings or file.db(x, padding.flip(1)) > 100)


@pytest.mark.parametrize("form", ["scripted", "traced", "attention"])
@pytest.mark.parametrize("norm_first", [False, True])
def test_fused_transformer_kernels(form, norm_first):
    class Encoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.TransformerEncoderLayer(
                16, 2, 32, activation="gelu", batch_first=True, norm_first=norm_first
            )

        def forward(self, x):
            return self.layer(x, src_key_padding_mask=x[..., 0] > x[:, :1, 0])

    attention = Net(lambda m, x: m.attend(x, x, x), attend=nn.MultiheadAttention(16, 2, batch_first=True).eval())
    with torch.no_grad():
        model = archived(
            attention if form == "attention" else Encoder().eval(),
            None if form == "scripted" else (torch.randn(2, 5, 16),),
        )
    assert exported(model, torch.randn(2, 5, 16), **axes(0, 1)).db(torch.randn(3, 4, 16)) > 100


class Listener(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("window", torch.hann_window(64))
        self.lstm, self.head = nn.LSTM(33, 16, batch_first=True), nn.Linear(16, 1)

    def forward(self, audio: Tensor, rate: int = 16000):
        if rate not in [8000, 16000]:
            raise ValueError(f"Unsupported rate {rate}")
        if audio.dim() == 1:
            audio = audio.unsqueeze(0)
        spectrum = torch.stft(audio, 64, 32, window=self.window, return_complex=True).abs()
        return self.head(self.lstm.forward_tensor(torch.log1p(spectrum).transpose(1, 2))[0]).sigmoid()


def test_a_scripted_audio_model_with_stft():
    model = archived(dynamic(Listener()))
    file = exported(model, torch.randn(2, 320), **axes(0, 1))
    assert file.median_db(lambda n: (torch.randn(1 + n, 256 + 40 * n),)) > 55
    with pytest.raises(ExportError, match=r"model itself fails.*Unsupported rate 5"):
        exported(model, torch.randn(2, 320), 5)


def test_a_scripted_packed_sequence():
    class Tagger(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm = nn.LSTM(8, 8, batch_first=True)

        def forward(self, x, lengths):
            y, state = self.lstm(nn.utils.rnn.pack_padded_sequence(x, lengths, True, enforce_sorted=False))
            return nn.utils.rnn.pad_packed_sequence(y, batch_first=True)[0], state

    make = lambda n: (torch.randn(2 + n, 7, 8), torch.randperm(2 + n) + 1)
    assert exported(archived(dynamic(Tagger())), *make(1), **axes(0, inputs=2)).median_db(make) > 100


class Pair(NamedTuple):
    low: Tensor
    high: Tensor


def bounds(x: Tensor) -> Pair:
    return Pair(x.amin(-1), x.amax(-1))


class Containers(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.gains, self.names = nn.Linear(32, 8), [1.0, 2.0], {"a": 1}

    def helper(self, x: Tensor, extra: Tensor | None) -> Tensor:
        return x if extra is None else x + extra

    def forward(self, x: Tensor, extras: dict[str, Tensor], more: list[Tensor]):
        assert x.size(-1) == 32, "width"
        y = self.helper(self.fc(x), extras.get("shift"))
        parts = [y * gain for gain in self.gains] + more
        y[:, 0] += 1
        y.mul_(self.names["a"] + len(parts))
        rows, width = y.shape
        pair = bounds(y.view(rows * 2, max(width // 2, 1)))
        return {"sum": torch.stack(parts).sum(0), "span": (pair.high - pair.low).to(torch.float64)}, torch.zeros(
            rows, dtype=y.dtype
        )


def test_containers_calls_and_in_place_operators():
    make = lambda n: (torch.randn(n, 32), {"shift": torch.randn(n, 8)}, [torch.randn(n, 8)])
    assert exported(archived(dynamic(Containers())), *make(3), **axes(0, inputs=3)).db(*make(5)) > 100


def branching(x: Tensor, y: Tensor):
    z = x.clone()
    if x.sum() > 0 and y.max() > 0:
        z[0] += 1
        count = 2
        w = torch.cat([x, y])
    elif x.min() < -100:
        return x, y * 3
    else:
        count = 5
        w = x.relu()
    return z * count, w


def halving(x: Tensor, y: Tensor):
    steps = 0
    while x.abs().max() > 1:
        x = x / 2 if x.sum() > 0 else x / 3
        steps += 1
        if steps > 3:
            break
    return x * steps, y


def scanning(x: Tensor, y: Tensor):
    state, outputs, written = y[0], [], torch.zeros_like(x)
    for t in range(x.size(0)):
        state = torch.tanh(state + x[t])
        outputs.append(state)
        written[t] = state * 2
    return torch.stack(outputs), written


def weighting(x: Tensor, y: Tensor):
    rows, index = [], 0
    while index < x.size(0):
        rows.append(x[index : index + 1] * float(index))
        index += 1
    return torch.cat(rows), y.size(0) * y - x.size(0)


def growing(x: Tensor, y: Tensor):
    for _ in range(int((x > 0).sum())):
        for _ in range(y.size(0)):
            x = x + 1
        y = torch.cat([y, x[:1]])
    return x, y


@pytest.mark.parametrize(
    "function, operator",
    [(branching, "If"), (halving, "Loop"), (scanning, "Loop"), (weighting, "Loop"), (growing, "Loop")],
)
def test_data_dependent_control_flow(function, operator):
    file = exported(script(function), torch.randn(3, 2), torch.randn(3, 2), **axes(0, inputs=2))
    assert file.operators[operator]
    for rows, size, shift in ((3, 1, 2), (2, 1, -2), (4, 300, -200), (1, 0.1, 0), (5, 5, 1)):
        assert file.db(torch.randn(rows, 2) * size + shift, torch.randn(rows, 2) + 1) > 110


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.cell = nn.Linear(32, 32), nn.Linear(32, 32), nn.GRUCell(32, 32)

    def forward(self, x):
        h = self.a(x) if x.mean() > 0 else self.b(x)
        for _ in range(x.size(0)):
            h = self.cell(x, h)
        return h


def test_quantized_layers_inside_control_flow():
    model = archived(dynamic(Gated()))
    file = exported(model, X, **axes(0))
    assert (file.operators["If"], file.operators["Loop"], file.kernels["MatMulIntegerToFloat"]) == (1, 1, 4)
    assert sum(node.op_type == "MatMulInteger" for node in file.proto.graph.node) == 1  # Hoisted out of the loop.
    assert file.median_db(lambda n: (torch.randn(1 + n, 32) + (-1) ** n,)) > 100
    assert torch_onnx_q.verify(model, file.proto, [(X,), (-X,)]).ok


class OnOneSide(Gated):
    def forward(self, x):
        return self.a(x) if x.mean() > 0 else x.relu()


class OnBothSides(Gated):
    def forward(self, x):
        return self.a(x) if x.mean() > 0 else self.b(self.a(x.relu()))


class AlsoAfterABranch(Gated):
    def forward(self, x):
        return self.b(self.a(self.a(x) if x.mean() > 0 else x.tanh()))


class AlsoAfterALoop(Gated):
    def forward(self, x):
        h = x.tanh()
        for _ in range(2 * int((x.mean() > 0).long().item())):
            h = self.a(h) + self.b(x)
        return self.a(h)


@pytest.mark.parametrize("kind", [OnOneSide, OnBothSides, AlsoAfterABranch, AlsoAfterALoop])
def test_verify_follows_calls_that_depend_on_the_input(kind):
    model = archived(dynamic(kind()))
    file = exported(model, X)
    assert file.operators["If"] + file.operators["Loop"] == 1 and min(file.db(X), file.db(-X)) > 100
    assert torch_onnx_q.verify(model, file.proto, [(X,), (-X,)]).ok
    for inputs, faulty in ((x, faulty) for x in (X, -X) for _, faulty in visible_faults(file.proto, (x,), 1)):
        assert not torch_onnx_q.verify(model, faulty, [(inputs,)]).ok


class WithRoundedWeight(nn.Linear):
    def forward(self, x):
        return nn.functional.linear(x, torch.fake_quantize_per_tensor_affine(self.weight, 0.03, 1, -8, 7), self.bias)


class WithCodes(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("codes", torch.randint(-8, 8, (32, 2, 16), dtype=torch.int8))
        self.register_buffer("scale", torch.rand(32, 2, 1) / 100 + 0.01)

    def forward(self, x):
        return nn.functional.linear(x, (self.codes.to(x.dtype) * self.scale).flatten(1))


def with_layers(model, build):
    model.a, model.b = build(), build()
    return model.eval()


@pytest.mark.parametrize("target", ["onnx", "onnxruntime"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("kind", [OnBothSides, AlsoAfterALoop])
def test_inexact_layers_inside_control_flow_stay_packed(kind, dtype, target):
    model, x = archived(with_layers(kind(), WithCodes).to(dtype)), X.to(dtype)
    with torch_onnx_q.options(target=target, exact=False):
        file = exported(model, x, standard=False)
    assert file.kernels["MatMulNBits"] == 3 and min(file.db(x), file.db(-x)) > 35
    assert torch_onnx_q.verify(model, file.proto, [(x,), (-x,)]).ok


def test_verify_finds_faults_in_conditional_weight_only_layers():
    model = archived(with_layers(AlsoAfterABranch(), lambda: WithRoundedWeight(32, 32)))
    proto = exported(model, X).proto
    assert torch_onnx_q.verify(model, proto, [(X,)]).outputs[0].noise_floor > 100
    assert not any(torch_onnx_q.verify(model, faulty, [(X,)]).ok for _, faulty in visible_faults(proto, (X,), 4))


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return x * self.calls


class Summing(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(32))

    def forward(self, x):
        return x + self.total.add_(x[0])


@pytest.mark.parametrize("kind, name", [(Counting, "0.calls"), (Summing, "0.total")])
def test_state_is_refused_by_name_and_left_alone(kind, name):
    model = archived(nn.Sequential(kind()).eval())
    with pytest.raises(ExportError, match=f"'{name}' is state that changes between calls"):
        exported(model, X)
    torch.testing.assert_close(model(X), kind()(X))


def test_limits_are_met_quickly():
    def long(x: Tensor):
        for _ in range(1_000_000_000):
            x = x + 1
        return x

    with pytest.raises(ExportError, match="unroll more than 10,000"):
        exported(script(long), X)
    source = (
        "def deep(x):\n"
        + "".join(f"{' ' * (n + 1)}if bool(x.sum() > -{n}):\n" for n in range(70))
        + f"{' ' * 71}x = x + 1\n return x\n"
    )
    with pytest.raises(ExportError, match="more than 64 deep"):
        exported(torch._C.CompilationUnit(source).deep, X)


def test_packing_and_older_overloads_in_the_graph():
    class Packing(nn.Module):
        def __init__(self):
            super().__init__()
            self.w = torch.quantize_per_tensor(torch.randn(4, 3, 3, 3) / 5, 0.01, 0, torch.qint8)

        def forward(self, x):
            packed = torch.ops.quantized.conv2d_prepack(self.w, None, [1, 1], [0, 0], [1, 1], 1)
            codes = torch.quantize_per_tensor(x, 0.05, 64, torch.quint8)
            return torch.ops.quantized.conv2d(codes, packed, [1, 1], [0, 0], [1, 1], 1, 0.05, 100)

    file = exported(archived(Packing().eval()), torch.randn(1, 3, 6, 6))
    assert file.steps(torch.randn(1, 3, 6, 6)) <= 1 and file.kernels["QLinearConv"] == 1


def test_an_archive_inside_a_python_module_and_a_lite_file(tmp_path):
    inner = archived(dynamic(mlp()))
    assert exported(Net(lambda m, x: m.inner(x) + m.inner.forward(-x), inner=inner), X, **axes(0)).db(X[:1]) > 100
    inner._c._save_for_mobile(str(tmp_path / "model.ptl"))
    assert exported(torch.jit._serialization.load(io.BytesIO((tmp_path / "model.ptl").read_bytes())), X).db(X) > 100


def test_scripted_fake_quantization():
    model = tq.prepare_qat(
        nn.Sequential(tq.QuantWrapper(mlp()))
        .train()
        .apply(lambda m: setattr(m, "qconfig", tq.get_default_qat_qconfig()))
    )
    model(X)
    file = exported(archived(model.apply(tq.disable_observer).eval(), (X,)), X)
    assert file.db(X) > 40 and file.float_kernels == 0


@pytest.mark.skipif(not HAS_XNNPACK, reason="only torch 2.12 has XNNPACK")
def test_optimized_for_mobile():
    from torch.utils.mobile_optimizer import optimize_for_mobile

    layers = (
        nn.Conv2d(3, 4, 3),
        nn.Hardtanh(-0.5, 0.7),
        nn.ConvTranspose2d(4, 2, 2, 2),
        nn.Flatten(),
        nn.Linear(128, 4),
        nn.ReLU(),
    )
    x = 3 * torch.randn(2, 3, 6, 6)
    file = exported(optimize_for_mobile(archived(nn.Sequential(*layers).eval())), x, **axes(0))
    assert file.db(x[:1]) > 100
    plain = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), *layers[3:]).eval()
    for model in (static(plain, x), zoo.fx_static(plain, x)):
        assert exported(optimize_for_mobile(archived(model)), x).db(x) > 30
