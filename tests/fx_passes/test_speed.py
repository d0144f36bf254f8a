"""What keeps a whole network on fast kernels, and what the user is told about its time."""

import json

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.ao import quantization as tq

import torch_onnx_q
import zoo
from support import File, Net, axes, dynamic, exported, mlp, static

NARROW = tq.QConfig(  # No kernel of PyTorch saturates on such weights, on any CPU.
    tq.MinMaxObserver.with_args(reduce_range=True),
    tq.MinMaxObserver.with_args(dtype=torch.qint8, qscheme=torch.per_tensor_symmetric, quant_min=-64, quant_max=63),
)
GRIDS_WITHOUT_TIES = [(0.125, 128, 0.1137), (0.0513, 100, 0.0307), (0.6131, 60, 0.4713), (0.0131, 7, 0.0127)]


def trained_norm(kind, channels, lowest_gain=0.5):
    norm = kind(channels)
    norm.weight.data.uniform_(lowest_gain, 2)
    norm.bias.data.normal_(0, 0.3)
    norm.running_mean.normal_(0, 0.2)
    norm.running_var.uniform_(0.3, 1)
    return norm


def unfused(*after, lowest_gain=0.5):
    norm = trained_norm(nn.BatchNorm2d, 16, lowest_gain)
    return nn.Sequential(nn.Conv2d(8, 16, 1), norm, *after, nn.Conv2d(16, 8, 1))


def image(size=16, batch=2):
    return torch.randn(batch, 8, size, size)


def in_codes(model):
    model.dequant = nn.Identity()
    return model


def verified(model, x, path, **options):
    with torch_onnx_q.options(**options):
        torch_onnx_q.export(model, (x,), path, verbose=False)
    result = torch_onnx_q.verify(model, path, (x,))
    assert result.ok, str(result)
    return result


@pytest.mark.parametrize("target", ["onnx", "onnxruntime"])
@pytest.mark.parametrize("gain", [1.3, -0.7, 0.0, 1e-9, 400.0])
def test_a_batch_norm_between_grids_is_an_integer_convolution(gain, target):
    norm, x = trained_norm(nn.BatchNorm2d, 8), image()
    norm.weight.data[0] = gain
    with torch_onnx_q.options(target=target):
        file = exported(in_codes(static(norm, x, NARROW)), x, verify=True, **axes(0, 2, 3))
    assert file.kernels["QLinearConv"] == 1 and not file.kernels["BatchNormalization"]
    assert file.steps(other := image(9, 3)) <= 1 and file.share_off(other) < 0.01


def test_a_small_batch_norm_stays_as_it_is():
    x = image(2)
    file = exported(in_codes(static(trained_norm(nn.BatchNorm2d, 8), x, NARROW)), x)
    assert file.steps(x) <= 1 and not file.operators["Conv"]


def test_exact_false_drops_the_rounding_before_a_batch_norm_and_says_so(path):
    model = static(unfused(), x := image(), NARROW)
    verified(model, x, path)
    assert File(path).kernels["QLinearConv"] == 3
    verified(model, x, path, exact=False)
    file = File(path, model)
    assert file.kernels["QLinearConv"] == 2 and file.db(x) > 25
    with torch_onnx_q.options(exact=False):
        assert "rounding and clipping between the two are dropped" in str(torch_onnx_q.analyze(model, (x,)))


def test_a_dropped_rounding_does_not_hide_another_model(path):
    model = static(unfused(), x := image(), NARROW)
    verified(model, x, path, exact=False)
    model.module[1].bias.data += 0.5
    assert not torch_onnx_q.verify(model, path, (x,)).ok


def test_a_batch_norm_with_a_negative_gain_keeps_its_rounding(path):
    model = static(unfused(lowest_gain=-2), x := image(), NARROW)
    verified(model, x, path, exact=False)
    assert File(path).kernels["QLinearConv"] == 3


def between_grids(function, scale, zero_point, output_scale):
    def forward(m, x):
        y = function(torch.quantize_per_tensor(x, scale, zero_point, torch.quint8).dequantize())
        return torch.quantize_per_tensor(y, output_scale, 12, torch.quint8)

    return Net(forward)


@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.parametrize("grids", GRIDS_WITHOUT_TIES)
@pytest.mark.parametrize("activation", [F.hardswish, F.silu])
def test_a_gate_gives_every_code_of_the_table(activation, grids, exact):
    scale, zero_point, _ = grids
    x = ((torch.arange(256.0) - zero_point) * scale).expand(8, -1).contiguous()
    with torch_onnx_q.options(exact=exact):
        file = exported(between_grids(activation, *grids), x, verify=True)
    assert file.steps(x) <= (0 if exact else 1)
    assert exact or file.kernels["QLinearMul"] == 1


class SqueezeExcite(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.excite, self.last = (nn.Conv2d(8, 8, 1) for _ in range(3))

    def forward(self, x):
        x = F.silu(self.first(x))
        return self.last(x * self.excite(x.mean((2, 3), keepdim=True)).sigmoid())


def test_exact_false_keeps_a_squeeze_excite_block_on_integers(path):
    model = zoo.fx_static(SqueezeExcite().eval(), x := image())
    verified(model, x, path, exact=False)
    file = File(path, model)
    assert file.kernels["QLinearGlobalAveragePool"] == 1 and file.kernels["DequantizeLinear"] == 1
    assert file.db(x) > 25


@pytest.mark.parametrize(
    "kind, window",
    [
        (nn.ConvTranspose1d, (3,)),
        (nn.ConvTranspose2d, (2, 2)),
        (nn.ConvTranspose2d, (1, 3)),
        (nn.ConvTranspose3d, (2, 3, 2)),
    ],
)
@pytest.mark.parametrize("axis", [None, 1])
def test_a_transposed_convolution_that_tiles_runs_on_integers(kind, window, axis):
    def forward(m, x):
        y = m.transposed(
            torch.quantize_per_tensor(x, 0.05, 64, torch.quint8).dequantize(), m.weight.dequantize(), m.bias, window
        )
        return torch.quantize_per_tensor(y, 0.02, 120, torch.quint8)

    layer, transposed = kind(8, 6, window, window), getattr(F, f"conv_transpose{len(window)}d")
    values, scales = layer.weight.detach(), torch.linspace(0.004, 0.008, 6)
    if axis is None:
        weight = torch.quantize_per_tensor(values, 0.005, 0, torch.qint8)
    else:
        weight = torch.quantize_per_channel(values, scales, torch.zeros(6, dtype=torch.int64), axis, torch.qint8)
    model = Net(forward, transposed=transposed, weight=weight, bias=layer.bias)
    file = exported(model, torch.randn(2, 8, *[4] * len(window)), verify=True, **axes(0, 2))
    assert file.kernels["QLinearConv"] == 1 and not file.operators["ConvTranspose"]
    assert file.steps(other := torch.randn(3, 8, 7, *[4] * (len(window) - 1))) <= 1 and file.share_off(other) < 0.03


@pytest.mark.parametrize("channels, size, on_windows", [(16, 12, True), (16, 64, False), (64, 64, True)])
def test_windows_are_copied_only_where_that_beats_the_float_convolution(channels, size, on_windows):
    x = torch.randn(2, channels, size, size)
    model = zoo.pt2e(nn.Sequential(nn.Conv2d(channels, channels, 3, padding=1)), x, zoo.quantizer("x86"))
    file = exported(model, x, verify=True)
    assert (file.kernels["MatMulIntegerToFloat"] + file.kernels["MatMulInteger"], file.operators["Conv"]) == (
        on_windows,
        not on_windows,
    )
    assert file.db(x) > 100


@pytest.mark.parametrize("exact", [True, False])
def test_8_bit_weights_stay_packed_only_where_that_is_fast(exact):
    model, x = zoo.weight_only(mlp(64), 8), torch.randn(1, 64)
    with torch_onnx_q.options(target="onnxruntime", exact=exact):
        file, analysis = exported(model, x, standard=False, verify=True), torch_onnx_q.analyze(model, (x,))
    assert file.kernels["MatMulNBits"] == (0 if exact else 2) and file.largest_float() <= 256
    assert file.db(x) > (100 if exact else 35)
    assert ("expanded to float" in str(analysis)) == exact


def test_the_summary_says_when_weights_are_expanded_at_load(path, capsys):
    model = zoo.weight_only(mlp(64), 4)
    torch_onnx_q.export(model, (torch.randn(1, 64),), path)
    assert "expands these weights to float" in " ".join(capsys.readouterr().out.split())
    with torch_onnx_q.options(target="onnxruntime"):
        torch_onnx_q.export(model, (torch.randn(1, 64),), path)
    assert "expands" not in capsys.readouterr().out


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_a_single_step_needs_no_scan(kind):
    model = dynamic(Net(lambda m, x: m.rnn(x), rnn=kind(16, 16, 2, bidirectional=True)))
    file = exported(model, torch.randn(1, 2, 16), verify=True, **axes(1))
    assert not file.operators["Scan"] and file.median_db(lambda trial: (torch.randn(1, 1 + trial, 16),)) > 100


def test_verify_names_the_float_layer_that_takes_the_time(path):
    """It has 300 times the arithmetic of the other, so no machine's noise changes the order."""
    model = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 1024), nn.Linear(1024, 1024)).eval()
    timing = (result := verified(tq.quantize_dynamic(model, {"0"}), torch.randn(512, 16), path)).timing
    assert timing.layers[0].module == "2" and timing.outside_integer_kernels >= timing.layers[0].share
    assert "Quantize the layers that are still float." in timing.advice
    assert str(timing) in str(result) and "Time outside integer kernels" in result.to_markdown()
    assert json.loads(result.to_json())["timing"]["seconds"] == timing.seconds > 0


def test_verify_advises_fusing_a_batch_norm(path):
    convolution, norm, x = nn.Conv2d(8, 64, 1), trained_norm(nn.BatchNorm2d, 64), image(64)
    model = static(nn.Sequential(convolution, norm, nn.AdaptiveAvgPool2d(1)), x, NARROW)
    assert "Fuse each batch norm" in str(verified(model, x, path).timing)


def test_verify_gives_no_advice_that_cannot_be_followed(path):
    model = static(nn.Sequential(nn.MaxPool2d(1), trained_norm(nn.BatchNorm2d, 8)), x := image(64), NARROW)
    assert not verified(model, x, path).timing.advice


def test_a_mean_does_not_read_codes_that_a_relu_has_clipped():
    def forward(m, x):
        rectified = torch.quantize_per_tensor(x.relu(), 0.02, 0, torch.quint8)
        return rectified, torch.quantize_per_tensor(x.mean((2, 3), keepdim=True), 0.002, 128, torch.quint8)

    with torch_onnx_q.options(exact=False):
        assert exported(Net(forward), x := image()).steps(x) <= 1


def test_a_float_file_is_not_timed(path):
    assert verified(mlp(), torch.randn(2, 32), path).timing is None
