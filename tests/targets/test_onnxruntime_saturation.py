"""x86 CPUs without VNNI. These tests hold on CPUs with it too."""

import pathlib
import platform
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import nn
from torch.ao import quantization as tq

import measuring
import torch_onnx_q
import zoo
from support import Net, cnn, dynamic, exported, mlp, static, weight
from torch_onnx_q._targets.onnxruntime import _host

X = torch.rand(4, 64, generator=torch.Generator().manual_seed(0)) / 10 + 0.9
IMAGE = torch.randn(4, 3, 16, 16, generator=torch.Generator().manual_seed(0))


def large_weights():
    """With `X`, all codes are near their largest."""
    model = nn.Sequential(nn.Linear(64, 64, bias=False))
    nn.init.uniform_(model[0].weight, 0.9, 1)
    return model


def on_qnnpack(quantize, *arguments):
    torch.backends.quantized.engine = "qnnpack"
    return quantize(large_weights(), *arguments)


def packed_on_qnnpack():
    model = on_qnnpack(dynamic)
    torch.backends.quantized.engine = "x86"
    return model


def without_reduce_range():
    codes = weight(64, 64).int_repr() * 2
    packed = torch.ops.quantized.linear_prepack(torch.quantize_per_tensor(codes.float(), 1, 0, torch.qint8), None)
    return Net(lambda m, x: torch.ops.quantized.linear_dynamic(x, m.packed, False), packed=packed)


def weight_type(file):
    return max(file.tensors.values(), key=np.size).dtype


@pytest.fixture
def old_cpu(monkeypatch):
    monkeypatch.setattr(_host, "_saturates", lambda provider: True)


@pytest.mark.skipif((sys.platform, platform.machine()) != ("linux", "x86_64"), reason="reads Linux's x86 flags")
def test_the_probe_agrees_with_the_cpus_flags():
    flags = set(pathlib.Path("/proc/cpuinfo").read_text().split())
    assert _host.OnnxRuntimeHost().saturates() == flags.isdisjoint({"avx512_vnni", "avx_vnni"})


def test_exact_false_keeps_7_bits_where_8_would_need_unsigned_weights(old_cpu):
    model = dynamic(large_weights())
    with torch_onnx_q.options(exact=False):
        file, notes = exported(model, X, verify=True), torch_onnx_q.analyze(model, X).notes
    assert weight_type(file) == np.int8 and file.db(X) > 100
    assert sum("stay exact" in note for note in notes) == len(notes) == 1


def recurrent():
    layer = nn.LSTM(64, 64)
    for weight_ in (layer.weight_ih_l0, layer.weight_hh_l0):
        weight_.data = weight_.data.sign() / 16
    torch.backends.quantized.engine = "qnnpack"
    return dynamic(nn.Sequential(nn.Unflatten(0, (2, 2)), layer))


def convolutional():
    body = nn.Sequential(nn.Unflatten(1, (16, 2, 2)), nn.Conv2d(16, 16, 2))
    nn.init.uniform_(body[1].weight, 0.9, 1)
    return zoo.pt2e(body.eval(), X, zoo.quantizer("xnnpack"))


EXPOSED = {
    "dynamic": (lambda: on_qnnpack(dynamic), {}),
    "packed_elsewhere": (packed_on_qnnpack, {}),
    "static": (lambda: on_qnnpack(static, X, tq.get_default_qconfig("qnnpack")), {}),
    "pt2e": (lambda: zoo.pt2e(large_weights(), X, zoo.quantizer("xnnpack")), {"target": "onnxruntime"}),
    "convolution": (convolutional, {}),
    "recurrence": (recurrent, {}),
    "inexact": (lambda: on_qnnpack(dynamic), {"exact": False}),
    "fused_recurrence": (recurrent, {"exact": False, "target": "onnxruntime"}),
}


@pytest.mark.parametrize("name", EXPOSED)
def test_a_file_chooses_its_weights_as_it_loads(name, monkeypatch):
    build, options = EXPOSED[name]
    model, files = build(), []
    for saturates in (False, True):
        with monkeypatch.context() as patch, torch_onnx_q.options(**options):
            patch.setattr(_host, "_saturates", lambda provider, answer=saturates: answer)
            files.append(exported(model, X, standard=False))
    file = files[0]
    assert file.proto == files[1].proto and weight_type(file) == np.int8 and file.operators["If"] > 0
    assert file.db(X) > 25 and file.float_kernels == file.kernels["If"] == 0
    assert (result := torch_onnx_q.verify(model, file.proto, [(X,)])).ok, result
    assert result.integer_kernels == result.quantized_kernels > 0


def test_the_choice_exists_at_the_oldest_opset():
    file = exported(on_qnnpack(dynamic), X, opset_version=13)
    assert (file.opset, file.operators["If"]) == (13, 1) and file.db(X) > 100


@pytest.mark.parametrize("saturates", [False, True])
def test_openvino_sums_in_halves_on_any_machine(saturates, monkeypatch):
    monkeypatch.setattr(_host, "_saturates", lambda provider: saturates)
    model = zoo.pt2e(large_weights(), X, zoo.quantizer("x86"))
    with torch_onnx_q.options(target="openvino"):
        file, notes = exported(model, X), torch_onnx_q.analyze(model, X).notes
    assert weight_type(file) == np.int8 and file.operators["Floor"] == 1 and file.db(X) > 40
    assert not notes


@pytest.mark.parametrize(
    "build, options",
    [
        (lambda: static(large_weights(), X), {}),
        (without_reduce_range, {}),
        (lambda: on_qnnpack(dynamic), {"uint8_weights": False}),
    ],
)
def test_they_stay_signed_where_pytorch_saturates_too_or_on_request(build, options, old_cpu):
    model = build()
    with torch_onnx_q.options(**options):
        assert weight_type(exported(model, X)) == np.int8
        assert "uint8_weights=True" in torch_onnx_q.analyze(model, X).notes[0]


def test_unsigned_weights_on_request(monkeypatch):
    monkeypatch.setattr(_host, "_saturates", lambda provider: False)
    assert not torch_onnx_q.analyze(dynamic(mlp()), torch.randn(2, 32)).notes  # 7-bit activations cannot saturate.
    network, model = static(cnn(), IMAGE), on_qnnpack(dynamic)
    with torch_onnx_q.options(uint8_weights=True):
        file, convolutional = exported(model, X), exported(network, IMAGE)
        assert not torch_onnx_q.analyze(model, X).notes
    assert file.tensors["0.weight"].dtype == convolutional.tensors["module.0.weight"].dtype == np.uint8
    assert file.db(X) > 100 and convolutional.db(IMAGE) > 35 and file.float_kernels == convolutional.float_kernels == 0


@pytest.mark.skipif(onnxruntime.__version__ < "1.28", reason="that release has no exact kernel to compare with")
def test_verify_names_the_cpu_when_a_signed_file_saturates():
    model = on_qnnpack(dynamic)
    with torch_onnx_q.options(uint8_weights=False):
        result = torch_onnx_q.verify(model, exported(model, X).proto, [(X,)])
    assert "lacks VNNI" in result.verdict() if _host.OnnxRuntimeHost().saturates() else result.ok


def test_a_file_for_tensorrt_stays_signed_and_is_verified_without_saturation(old_cpu):
    observer = tq.MinMaxObserver.with_args(qscheme=torch.per_tensor_symmetric)
    model = on_qnnpack(static, X, tq.QConfig(observer, tq.default_weight_observer))
    with torch_onnx_q.options(target="tensorrt"):
        file = exported(model, X)
    assert weight_type(file) == np.int8 and torch_onnx_q.verify(model, file.proto, [(X,)]).ok


@pytest.mark.parametrize("target", ["tensorrt", "qnn"])
def test_verify_names_the_cpu_when_pytorch_saturates(target, path):
    observer = tq.MinMaxObserver.with_args(qscheme=torch.per_tensor_symmetric)
    layer, x = torch.nn.Linear(32, 8), torch.randn(4, 32).abs()
    torch.nn.init.uniform_(layer.weight, 0.9, 1.0)
    model = static(layer, x, tq.QConfig(observer, tq.default_weight_observer))
    exact = torch.nn.functional.linear(x, layer.weight, layer.bias)
    saturates = (model(x) - exact).abs().max() > 0.05 * exact.max()
    with torch_onnx_q.options(target=target):
        torch_onnx_q.export(model, (x,), path, verbose=False)
    result = torch_onnx_q.verify(model, path, [(x,)])
    assert "PyTorch's own sums" in result.verdict() if saturates else result.ok


@pytest.mark.slow
@pytest.mark.parametrize("uint8_weights", [False, True, None])
def test_on_a_cpu_without_vnni(uint8_weights, path):
    """valgrind presents such a CPU."""
    model = on_qnnpack(dynamic)
    with torch_onnx_q.options(uint8_weights=uint8_weights):
        onnx.save(exported(model, X).proto, path)
    np.save(path.with_name("x.npy"), X.numpy())
    script = (
        "import numpy, onnxruntime; session = onnxruntime.InferenceSession('model.onnx');"
        "numpy.save('y', session.run(None, {'input': numpy.load('x.npy')})[0])"
    )
    subprocess.run(["valgrind", "-q", "--tool=none", sys.executable, "-c", script], cwd=path.parent, check=True)
    agreement = measuring.sqnr(model(X).numpy(), np.load(path.with_name("y.npy")))
    assert agreement < 20 if uint8_weights is False else agreement > 100
