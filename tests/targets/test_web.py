"""The forms of target="web", and where ONNX Runtime's WebGPU provider runs them."""

import importlib.util

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import runtime_table
import torch_onnx_q
from architectures import decoder, int4
from flows import FLOWS
from folders import pretrained
from measuring import sqnr
from support import File, Net, archived, dynamic, mlp
from torch_onnx_q._cli import main

X = torch.randn(4, 32, generator=torch.Generator().manual_seed(0))
SELECTION = ("Static, FX", "Dynamic linear", "int4 weights", "FP8 weights")


def for_the_web(model, x, path, exact=True, **settings):
    with torch_onnx_q.options(target="web", exact=exact):
        torch_onnx_q.export(model, (x,), path, **settings)
    return path


def of_flow(name, folder, **settings):
    torch.manual_seed(0)
    model, x = FLOWS[name].build(), FLOWS[name].x
    return model, x, for_the_web(model, x, folder / "model.onnx", **settings)


def test_a_static_network_has_no_quantizer_and_keeps_its_codes(tmp_path):
    model, x, path = of_flow("Static, FX", tmp_path)
    assert not {"QuantizeLinear", "DequantizeLinear", "Round"} & set(File(path).operators)
    assert onnx.TensorProto.INT8 in {each.data_type for each in onnx.load(path).graph.initializer}
    result = torch_onnx_q.verify(model, path, [(x,)])
    assert result.ok and any(layer.steps is not None for layer in result.layers)


def test_the_summary_names_what_runs_on_the_cpu_and_what_would_move_it(tmp_path, capsys):
    path = for_the_web(model := dynamic(mlp()), X, tmp_path / "model.onnx")
    summary = capsys.readouterr().out
    assert "the layers '0', '2' run on the CPU" in summary and "exact=False" in summary
    assert onnx.TensorProto.DOUBLE not in {
        a.i for node in onnx.load(path).graph.node for a in node.attribute if a.name == "to"
    }
    assert "MatMulInteger" not in File(for_the_web(model, X, path, exact=False)).operators


@pytest.mark.skipif(importlib.util.find_spec("onnxruntime_ep_webgpu") is not None, reason="WebGPU would be checked")
def test_without_the_provider_the_summary_says_that_webgpu_was_not_checked(tmp_path, capsys):
    of_flow("int4 weights", tmp_path, verify=True)
    assert "WebGPU was not checked. For that, run: pip install onnxruntime-ep-webgpu" in capsys.readouterr().out


def test_types_that_the_web_build_lacks_are_refused(tmp_path):
    with pytest.raises(torch_onnx_q.ExportError, match="float8: module '0'"):
        of_flow("FP8 weights", tmp_path)
    with pytest.raises(torch_onnx_q.ExportError, match="float64"):
        for_the_web(dynamic(Net(lambda m, x: m.layer(x).double().cumsum(1), layer=nn.Linear(32, 8))), X, tmp_path / "a")


def test_a_named_provider_is_used_or_verification_does_not_finish(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    archived(model := dynamic(mlp()), (X,)).save("model.pt")
    assert main(["export", "model.pt", "--input", "x:4,32"]) == 0
    assert main(["verify", "model.pt", "model.onnx", "--input", "x:4,32", "--provider", "cuda"]) == 2
    assert "CUDA was not checked" in capsys.readouterr().out
    program = torch_onnx_q.export(model, (X,), verbose=False)
    result = torch_onnx_q.verify(model, program, [(X,)], provider="CPUExecutionProvider")
    assert result.ok and result.runtimes[-1].endswith("on CPU") and {layer.device for layer in result.layers} == {"CPU"}


@pytest.mark.browser
@pytest.mark.parametrize(
    "name", [name if name in SELECTION else pytest.param(name, marks=pytest.mark.long) for name in FLOWS]
)
def test_the_tables_column_for_webgpu_holds(name):
    assert runtime_table.cells(name, ["WebGPU"]) == runtime_table.documented(name, ["WebGPU"])


@pytest.mark.browser
@pytest.mark.parametrize(("name", "device"), [("Static, FX", "WebGPU"), ("Dynamic linear", "CPU")])
def test_verify_runs_the_file_on_webgpu_and_places_each_layer(name, device, tmp_path):
    model, x, path = of_flow(name, tmp_path)
    result = torch_onnx_q.verify(model, path, [(x,)])
    assert result.ok and result.runtimes[-1].endswith("on WebGPU"), str(result)
    assert {layer.device for layer in result.layers} == {device}


@pytest.mark.browser
def test_an_adapter_without_float16_fails_no_file(tmp_path, capsys):
    model = dynamic(Net(lambda m, x: m.layer(x).half(), layer=nn.Linear(32, 8)))
    assert for_the_web(model, X, tmp_path / "model.onnx", verify=True).exists()
    assert "WebGPU was not checked. The file needs an adapter with shader-f16" in capsys.readouterr().out


@pytest.mark.browser
def test_a_check_still_stops_the_file_on_webgpu(tmp_path):
    import webgpu

    def by_size(m, x):
        return m.layer(x)[:, 0] if x.shape[0] > 5 else m.layer(x)

    with pytest.warns(torch_onnx_q.ExportWarning, match="The file stops"):
        model, axes = dynamic(Net(by_size, layer=nn.Linear(32, 8))), {"x": {0: "batch"}}
        path = for_the_web(model, X, tmp_path / "model.onnx", input_names=["x"], dynamic_axes=axes)
    assert sqnr(model(X).numpy(), webgpu.run(path, {"x": X.numpy()}).outputs[0]) > 100
    with pytest.raises(Exception, match="cannot serve this input"):
        webgpu.run(path, {"x": X.repeat(2, 1).numpy()})


@pytest.mark.browser
@pytest.mark.parametrize("kind", ["llama", pytest.param("mistral", marks=pytest.mark.long)])
def test_a_decoders_step_copies_only_its_inputs(kind, tmp_path):
    import webgpu

    settings = {"head_dim": 16, "sliding_window": 9} if kind == "mistral" else {}
    model = decoder(kind, tie_word_embeddings=True, hidden_size=128, num_attention_heads=8, **settings)
    with pytest.warns(torch_onnx_q.ExportWarning, match="no tokenizer"):
        result = pretrained(model, tmp_path, "web", quantize="int4")
    assert {layer.device for layer in result.layers} == {"WebGPU"}
    path, tokens = tmp_path / "onnx" / "model.onnx", np.random.default_rng(0).integers(3, 96, (1, 40))
    names = [each.name for each in onnx.load(path, load_external_data=False).graph.input]
    feeds = dict(zip(names, [tokens, np.ones_like(tokens), *[np.zeros((1, 2, 0, 16), np.float32)] * 4]))
    run = webgpu.run(path, feeds)
    assert sqnr(File(path).session.run(None, feeds)[0], run.outputs[0]) > 90
    assert run.copies == {"MemcpyFromHost": 2}
    assert set(run.on_the_cpu) <= {"Cast", "Shape", "Squeeze", "Reshape", "Concat", "Add", "Sub"}  # Of sizes.
    with pytest.raises(Exception, match=r"cannot serve this input|total_sequence_length"):
        webgpu.run(path, feeds | {"attention_mask": np.ones((1, 50), np.int64)})


@pytest.mark.browser
@pytest.mark.long
def test_attention_with_a_soft_cap_stays_unfused_and_right(tmp_path):
    result = pretrained(int4(decoder("gemma2", head_dim=16, attn_logit_softcapping=0.5)), tmp_path, "web")
    assert result.runtimes[-1].endswith("on WebGPU")
    assert "GroupQueryAttention" not in File(tmp_path / "onnx" / "model.onnx").operators
