"""The trace must be the model: with its own inputs under their own names, and on the path of a real run."""

import pytest
import torch
from torch import nn

import torch_onnx_q
from measuring import sqnr
from support import File, Net, axes, dynamic, exported, mlp
from torch_onnx_q import ExportError

FLOWS = {"quantized": dynamic, "float": lambda model: model.eval()}
X = torch.randn(4, 32, generator=torch.Generator().manual_seed(0))


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.users, self.items = mlp(), mlp()

    def forward(self, user, item):
        return {"score": self.users(user) * self.items(item).tanh(), "user": self.users(user)}


@pytest.mark.parametrize("flow", FLOWS)
def test_one_tensor_given_twice_is_two_inputs(flow):
    assert exported(FLOWS[flow](Towers()), X, X, verify=True).db(X, X.flip(1)) > 100


def test_verify_tells_two_equal_inputs_apart():
    model = dynamic(Net(lambda m, a, b: m.fc(a) - b, fc=nn.Linear(32, 32)))
    file = exported(model, X, X)
    model.function = lambda m, a, b: m.fc(b) - a
    assert not torch_onnx_q.verify(model, file.proto, [(X, X)]).ok


@pytest.mark.parametrize("flow", FLOWS)
@pytest.mark.parametrize("settings", [{}, {"dynamic_axes": {"item": [0], "user": [0]}}])
def test_a_name_that_is_a_keyword_or_a_key_goes_to_that_tensor(flow, settings, path):
    model, pair = FLOWS[flow](Towers()), {"item": X, "user": X.flip(1)}
    names = {"input_names": ["item", "user"], "output_names": ["first", "score"]}
    for kwargs in (pair, dict(reversed(pair.items()))):
        torch_onnx_q.export(model, (), path, kwargs=kwargs, verbose=False, verify=True, **names, **settings)
        (score,) = File(path).session.run(["score"], {name: tensor.numpy() for name, tensor in pair.items()})
        assert sqnr(model(**pair)["score"].detach().numpy(), score) > 100


def behind_numpy(m, x):
    try:
        level = float(abs(x.detach().numpy()).max())
    except Exception:
        level = 1.0
    return m.fc(x / level)


@pytest.mark.parametrize(
    "function, cause",
    [
        (behind_numpy, r"catches the error that numpy\(\)"),
        (lambda m, x: m.fc(x) * (1.05 if type(x.shape[0]) is int else 1), "isinstance"),
        (lambda m, x: m.fc(x.clamp(-9, 9) if type(x) is torch.Tensor else x), "computes something else"),
        (lambda m, x: torch.sub(*[m.fc(x), x[:, :8]][:: 1 if type(x) is torch.Tensor else -1]), "something else"),
    ],
)
@pytest.mark.parametrize("flow", FLOWS)
def test_another_path_under_the_tracer_is_refused(flow, function, cause):
    with pytest.raises(ExportError, match=rf"(?s){cause}.*test_comparison\.py"):
        exported(FLOWS[flow](Net(function, fc=nn.Linear(32, 8))), X, **axes(0))


@pytest.mark.parametrize("flow", FLOWS)
@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: m.fc(x) * (m.norm.weight if type(x) is torch.Tensor else m.norm.bias),
        lambda m, x: (m.fc(x), x[:, :8] * 2)[type(x) is torch.Tensor],
    ],
)
def test_the_same_calls_with_another_parameter_or_result_are_refused(flow, function):
    with pytest.raises(ExportError, match="computes something else"):
        exported(FLOWS[flow](Net(function, fc=nn.Linear(32, 8), norm=nn.LayerNorm(8))), X)


def on_codes(weight):
    return torch.fake_quantize_per_tensor_affine(weight, 0.02, 0, -128, 127)


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x, is_real: nn.functional.linear(x, on_codes(m.weight * (1 if is_real else 2))),
        lambda m, x, is_real: nn.functional.linear(x, on_codes(m.weight if is_real else m.weight.t())),
        lambda m, x, is_real: nn.functional.linear(x, on_codes(m.weight), m.weight[0 if is_real else 1]),
        lambda m, x, is_real: nn.functional.linear(x, on_codes(m.weight))[:, : 4 if is_real else 5].sum(1),
    ],
)
def test_a_layer_with_other_settings_under_the_tracer_is_refused(function):
    model = Net(lambda m, x: function(m, x, type(x) is torch.Tensor), weight=nn.Parameter(torch.randn(32, 32) / 2))
    with pytest.raises(ExportError, match="computes something else"):
        exported(model.eval(), X)


def test_a_small_difference_does_not_drown_in_the_noise_of_many_dynamic_layers():
    def function(m, x):
        x = x if type(x) is torch.Tensor else x + 0.03
        for layer in m.layers:
            x = m.norm(x + layer(x))
        return x

    layers = nn.ModuleList(nn.Linear(256, 256) for _ in range(30))
    with pytest.raises(ExportError, match="computes something else"):
        exported(dynamic(Net(function, layers=layers, norm=nn.LayerNorm(256))), torch.randn(64, 256))


@pytest.mark.parametrize("flow", FLOWS)
@pytest.mark.parametrize("asks", [lambda: torch.compiler.is_exporting(), lambda: torch.compiler.is_compiling()])
def test_a_model_that_asks_is_told_that_it_is_not_traced(flow, asks):
    model = FLOWS[flow](Net(lambda m, x: m.fc(x) if asks() else m.fc(x).relu(), fc=nn.Linear(32, 8)))
    assert exported(model, X).db(X) > 100


@pytest.mark.parametrize("flow", FLOWS)
@pytest.mark.parametrize("is_eager", [lambda n: isinstance(n, int), lambda n: not torch.compiler.is_compiling()])
def test_a_question_whose_answer_matters_at_other_sizes_only(is_eager, flow):
    model = Net(lambda m, x: m.fc(x[:20] if is_eager(x.shape[0]) and x.shape[0] > 20 else x), fc=nn.Linear(32, 8))
    file = exported(FLOWS[flow](model), X, **axes(0))
    assert min(file.db(torch.randn(count, 32)) for count in (2, 25)) > 100


def padding(*lengths):
    return torch.arange(max(lengths)) >= torch.tensor(lengths)[:, None]


@pytest.mark.parametrize("norm", [None, nn.LayerNorm(8)])
@pytest.mark.parametrize("quantized", [{"head"}, {}])
def test_an_encoder_zeroes_padded_rows_as_its_fast_path_does(quantized, norm):
    body = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2, norm)
    model = Net(lambda m, x, mask: m.head(m.body(x, src_key_padding_mask=mask)), body=body, head=nn.Linear(8, 8)).eval()
    model = torch.ao.quantization.quantize_dynamic(model, quantized) if quantized else model
    file = exported(model, torch.randn(2, 5, 8), padding(5, 4), verify=True, **axes(0, 1, inputs=2))
    for mask in (padding(6, 2, 4), padding(6, 2, 4).flip(1)):  # On the left, PyTorch leaves its fast path.
        assert file.median_db(lambda _, mask=mask: (torch.randn(3, 6, 8), mask)) > 100


@pytest.mark.parametrize("flow", FLOWS)
def test_a_transformer_takes_any_mask_as_an_input(flow):
    model = FLOWS[flow](Net(lambda m, x, mask: m.body(x, x, tgt_mask=mask), body=nn.Transformer(8, 2, 1, 1, 16)))
    file = exported(model, torch.randn(4, 2, 8), nn.Transformer.generate_square_subsequent_mask(4))
    assert file.median_db(lambda _: (torch.randn(4, 2, 8), torch.randn(4, 4))) > 100


def profiled(m, x):
    with torch.profiler.record_function("layer"):
        return m.body(x)


@pytest.mark.parametrize("wrap", [nn.DataParallel, lambda body: Net(profiled, body=body)])
def test_wrappers_leave_no_trace(wrap):
    file = exported(wrap(dynamic(mlp())).eval(), X, verify=True, **axes(0))
    assert file.db(X[:3]) > 100 and file.operators["MatMulInteger"] == 2


@pytest.mark.parametrize("flow", FLOWS)
def test_the_callers_autocast_is_not_exported(flow):
    with torch.autocast("cpu"):
        file = exported(FLOWS[flow](mlp()), X, verify=True)
        assert torch.is_autocast_enabled("cpu")
    assert file.db(X) > 100


@pytest.mark.parametrize("flow", FLOWS)
@pytest.mark.parametrize(
    "layer", [lambda: nn.RNN(8, 8), lambda: nn.RNN(8, 8, 2, "relu", False, True, 0, True), lambda: nn.GRU(8, 8)]
)
def test_a_float_recurrence_takes_any_length(layer, flow):
    model = Net(lambda m, x: (m.rnn(x), m.fc(x)), rnn=layer(), fc=nn.Linear(8, 8)).eval()
    model = torch.ao.quantization.quantize_dynamic(model, {"fc"}) if flow == "quantized" else model
    file = exported(model, torch.randn(1, 2, 8), **axes(0, 1))
    assert file.db(torch.randn(7, 3, 8)) > 100 and file.operators["Scan"] + file.operators["GRU"] in (1, 4)


@pytest.mark.parametrize("flow", FLOWS)
@pytest.mark.parametrize("is_dynamic", [False, True])
@pytest.mark.parametrize(
    "settings", [{"n_fft": 32}, {"n_fft": 30, "hop_length": 7, "win_length": 20, "normalized": True, "onesided": False}]
)
def test_istft(settings, is_dynamic, flow):
    def function(m, x):
        spectrum = torch.stft(x, window=m.window, return_complex=True, **settings)
        spectrum = spectrum * spectrum.abs().sigmoid()
        ends = (torch.istft(spectrum, window=m.window, length=length, **settings) for length in (None, x.shape[-1]))
        return *ends, m.fc(x[:, :8])

    model = FLOWS[flow](Net(function, window=torch.hann_window(settings.get("win_length", 32)), fc=nn.Linear(8, 8)))
    file = exported(model, torch.randn(2, 200), **axes(*[0, 1] * is_dynamic))
    assert file.db(torch.randn(3, 333) if is_dynamic else torch.randn(2, 200)) > 90
