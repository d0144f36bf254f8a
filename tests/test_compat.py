"""`export()` and `patch()` as drop-in replacements."""

import inspect
import io
import subprocess
import sys
import threading

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
from onnxscript import opset18 as op
from torch import nn

import torch_onnx_q
import zoo
from support import DYNAMIC, File, Net, axes, dynamic, exported, mlp, static
from torch_onnx_q import ExportError, ExportWarning, _compat, _options
from torch_onnx_q._ir_passes import _opset

X = torch.linspace(-1, 2, 96).reshape(3, 32)


class Two(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(32, 8)

    def forward(self, a, scale=2.0, b=None):
        return {"y": self.fc(a) * scale + b}


def shape_of(value):
    return [dim.dim_param or dim.dim_value for dim in value.type.tensor_type.shape.dim]


def test_parameters_and_defaults_are_pytorchs():
    def described(signature):
        return [(p.name, p.kind, p.default) for p in signature.parameters.values()]

    written = inspect.signature(type(_compat.export)(_compat.export.__code__, {}, None, _compat.export.__defaults__))
    written_defaults = _compat.export.__kwdefaults__
    expected = described(inspect.signature(torch.onnx.export))
    assert [(n, k, written_defaults.get(n, d)) for n, k, d in described(written)] == expected


def test_speech_model_after_torch_save_at_any_batch_and_length():
    saved = io.BytesIO()
    torch.save(zoo.fx_dynamic(zoo.SpeechModel().eval(), (torch.randn(1, 3840),)), saved)
    model = torch.load(io.BytesIO(saved.getvalue()), weights_only=False).eval()
    file = exported(model, torch.randn(1, 3840), dynamic_shapes=({0: "batch", 1: "samples"},))
    assert file.median_db(lambda n: (torch.randn(1 + n % 2, 960 + 480 * n),)) > 100
    assert (file.operators["Scan"], file.float_kernels, file.kernels["MatMulIntegerToFloat"]) == (2, 1, 6)
    assert {name for name, tensor in file.tensors.items() if tensor.dtype == np.int8} == {
        *(f"gru.weight_{part}_l{layer}" for part in ("ih", "hh") for layer in (0, 1)),
        *("hidden.weight", "classes.weight"),
    }


def test_returns_a_program_that_runs_without_a_file():
    model = dynamic(mlp())
    program = torch_onnx_q.export(model, X, verbose=False)
    assert type(program) is torch.onnx.ONNXProgram
    torch.testing.assert_close(program(X)[0], model(X))
    torch.testing.assert_close(program.exported_program.module()(X), model(X))


@pytest.mark.parametrize(
    "shapes",
    [
        {"dynamic_shapes": {"a": {0: "n"}, "b": {0: "n"}}},
        {"dynamic_shapes": {"b": {0: "n"}, "a": {0: "n"}}},
        {"dynamic_shapes": ({0: torch.export.Dim("n")}, {0: torch.export.Dim("n")})},
        {"dynamic_axes": {"second": {0: "n"}, "first": {0: "n"}, "out": {0: "n"}}},
    ],
)
def test_keywords_names_and_axes(shapes, path):
    model, b = dynamic(Two()), torch.randn(3, 8)
    names = {"input_names": ["first", "second"], "output_names": ["out"]}
    torch_onnx_q.export(model, (X,), path, kwargs={"b": b}, verbose=False, **names, **shapes)
    file = File(path)
    graph = file.proto.graph
    assert [(v.name, shape_of(v)) for v in (*graph.input, *graph.output)] == [
        ("first", ["n", 32]),
        ("second", ["n", 8]),
        ("out", ["n", 8]),
    ]
    np.testing.assert_allclose(file(X[:1], b[:1])[0], model(X[:1], b=b[:1])["y"], atol=1e-5)


def test_a_last_dict_is_keywords_only_if_it_can_be():
    assert len(exported(dynamic(Two()), X, {"b": torch.ones(3, 8)}).proto.graph.input) == 2
    model = dynamic(Net(lambda m, batch: m.fc(batch["x"]), fc=nn.Linear(32, 8)))
    assert exported(model, {"x": X}).db({"x": X}) > 100


def test_a_name_that_an_inner_value_has():
    file = exported(dynamic(mlp()), X, input_names=["relu"], output_names=["0.weight"])
    assert [value.name for value in file.proto.graph.output] == ["0.weight"]
    assert file.db(X) > 100


def test_where_the_weights_go(path):
    model = dynamic(mlp())
    torch_onnx_q.export(model, X, path, verbose=False)
    assert sorted(p.name for p in path.parent.iterdir()) == ["model.onnx", "model.onnx.data"]
    stream = io.BytesIO()
    torch_onnx_q.export(model, X, stream, verbose=False, keep_initializers_as_inputs=True)
    graph = onnx.load_from_string(stream.getvalue()).graph
    assert "0.weight" in {value.name for value in graph.input} & {tensor.name for tensor in graph.initializer}
    torch_onnx_q.export(model, X, path, verbose=False, export_params=False)
    assert not onnx.load(path).graph.initializer


def test_optimize_false_is_still_right():
    model = dynamic(Net(lambda m, x: m.fc(x.view(x.shape)).clamp(-1, 1), fc=nn.Linear(32, 8)))
    plain, optimized = (exported(model, X, optimize=flag, **axes(0)) for flag in (False, True))
    assert plain.operators.total() > optimized.operators.total()
    assert plain.db(X[:2]) > 100


def test_the_users_translations_win():
    table = {torch.ops.aten.relu.default: lambda x: op.Abs(x)}
    file = exported(dynamic(mlp()), X, custom_translation_table=table)
    assert (file.operators["Abs"], file.operators["Relu"]) == (1, 0)


def test_a_translation_of_a_quantized_operator_gets_real_values():
    def linear(x, packed, reduce_range):
        return op.Gemm(x, packed[0], packed[1], transB=1)

    model = dynamic(mlp())
    file = exported(model, X, custom_translation_table={torch.ops.quantized.linear_dynamic.default: linear})
    assert (file.operators["Gemm"], file.operators["MatMulInteger"]) == (2, 0)
    expected = nn.functional.linear(X, model[0].weight().dequantize(), model[0].bias()).relu()
    expected = nn.functional.linear(expected, model[2].weight().dequantize(), model[2].bias())
    np.testing.assert_allclose(file(X)[0], expected.detach(), atol=1e-5)


def test_the_dumped_program_loads_and_runs_in_a_new_process(tmp_path):
    model = dynamic(Net(lambda m, x: m.fc(m.gru(x)[0]), gru=nn.GRU(32, 16), fc=nn.Linear(16, 4)))
    x = torch.randn(4, 2, 32)
    torch_onnx_q.export(model, x, dump_exported_program=True, artifacts_dir=tmp_path, verbose=False)
    (dumped,) = tmp_path.glob("*.pt2")
    torch.save((x, model(x)), tmp_path / "case.pt")
    script = (
        "import sys, torch_onnx_q, torch; x, y = torch.load(sys.argv[2]);"
        "torch.testing.assert_close(torch.export.load(sys.argv[1]).module()(x), y);"
        "assert 'torch_onnx_q' not in torch.onnx.export.__module__ and 'torchao' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, dumped, tmp_path / "case.pt"], check=True)
    assert exported(torch.export.load(dumped)).db(x) > 100


@pytest.mark.parametrize("settings", [{}, {"opset_version": 18, "optimize": False}, {"dynamic_shapes": ({0: "n"},)}])
def test_a_float_model_gives_the_stock_graph(settings):
    model = nn.Sequential(nn.Conv1d(3, 4, 3), nn.BatchNorm1d(4), nn.GELU(), nn.Flatten(), nn.Linear(120, 5)).eval()
    x = torch.randn(2, 3, 32)
    with torch_onnx_q.options(source_metadata=True):
        ours = torch_onnx_q.export(model, (x,), verbose=False, **settings).model_proto
    stock = torch.onnx.export(model, (x,), verbose=False, **settings).model_proto
    for proto in (ours, stock):  # Symbols are numbered per trace, and stack traces begin at the caller.
        del proto.graph.metadata_props[:]
        for node in proto.graph.node:
            del node.metadata_props[:]
    assert ours == stock


@pytest.mark.sampled(every=3)
@pytest.mark.parametrize("opset", range(13, 26))
def test_each_opset(opset):
    def function(m, x):
        y = m.attention(m.norm(m.gru(x)[0]), is_causal=True, src_mask=nn.Transformer.generate_square_subsequent_mask(4))
        return nn.functional.hardswish(y).mean(-1), y.chunk(2, -1)[1].amax(0)

    layers = {
        "gru": nn.GRU(8, 8),
        "norm": nn.LayerNorm(8),
        "attention": nn.TransformerEncoderLayer(8, 2, 16, activation="gelu"),
    }
    file = exported(dynamic(Net(function, **layers)), torch.randn(4, 2, 8), opset_version=opset, **axes(1))
    assert file.opset == opset
    assert file.median_db(lambda n: (torch.randn(4, 1 + n, 8),)) > 100


def test_an_opset_too_low_names_the_operator_and_the_lowest_that_works():
    model = dynamic(
        Net(lambda m, x, grid: nn.functional.grid_sample(m.fc(x), grid, align_corners=False), fc=nn.Linear(4, 4))
    )
    inputs = torch.randn(1, 1, 4, 4), torch.rand(1, 2, 2, 2)
    with pytest.raises(ExportError, match=r"translate.* GridSample.*lowest that works is 16"):
        exported(model, *inputs, opset_version=13)
    assert all(exported(model, *inputs, opset_version=opset).db(*inputs) > 100 for opset in (16, 20, 22))
    with pytest.raises(ExportError, match="from 13 to"):
        exported(model, *inputs, opset_version=11)


@pytest.mark.parametrize("opset, optimize", [(13, True), (18, True), (18, False), (19, True)])
def test_circular_padding_is_written_as_its_opset_allows(opset, optimize):
    model = dynamic(Net(lambda m, x: nn.functional.pad(m.fc(x), (2, 1, 1, 0), "circular"), fc=nn.Linear(8, 8)))
    file = exported(model, torch.randn(2, 3, 8), opset_version=opset, optimize=optimize, **axes(1))
    assert file.db(torch.randn(2, 5, 8)) > 100 and file.operators["Pad"] == (opset == 19)


def test_a_default_that_older_opsets_lack_is_not_dropped():
    text = """<ir_version: 9, opset_import: ["": 18]>
    g(float[1, 1, 8, 8] x, float[1, 4] boxes, int64[1] images) => (float[1, 1, 1, 1] y) {
        y = RoiAlign(x, boxes, images)
    }"""
    with pytest.raises(ExportError, match=r"RoiAlign.*lowest that works is 16"):
        _opset.convert_opset(ir.from_onnx_text(text), 13)


def test_errors_name_the_step_the_operator_and_the_module():
    model = dynamic(
        Net(lambda m, x: m.inner(m.fc(x)), fc=nn.Linear(32, 4), inner=Net(lambda m, y: y if y.sum() > 0 else -y))
    )
    with pytest.raises(torch.onnx.OnnxExporterError, match="depend on tensor values") as caught:
        exported(model, X)
    assert (caught.value.step, caught.value.operator, caught.value.module) == ("capture", "aten::__bool__", "inner")


def test_a_branch_on_a_mask_is_assumed_aloud_and_checked_when_the_file_runs():
    def function(m, x, mask):
        return m.fc(x) * mask if (mask > 1).any().item() else m.fc(x) + mask

    model, mask = dynamic(Net(function, fc=nn.Linear(32, 4))), torch.ones(3, 4).long()
    with pytest.warns(ExportWarning, match="branches on the values of an integer input"):
        file = exported(model, X, mask, **axes(0, inputs=2))
    assert file.db(X[:2], 0 * mask[:2]) > 100
    with pytest.raises(Exception, match="out of data bounds"):
        file(X, 2 * mask)


def test_is_in_onnx_export_while_tracing():
    model = dynamic(Net(lambda m, x: m.fc(x).abs() if torch.onnx.is_in_onnx_export() else m.fc(x), fc=nn.Linear(32, 4)))
    assert exported(model, X).operators["Abs"] == 1
    assert not torch.onnx.is_in_onnx_export()


def test_a_compiled_model_and_a_float_one_that_is_ready_for_quantization():
    model = dynamic(mlp())
    assert exported(torch.compile(model, backend="eager"), X).operators["MatMulInteger"] == 2
    ready = Net(
        lambda m, x: m.f.add(m.stub(x), x),
        f=torch.ao.nn.quantized.FloatFunctional(),
        stub=torch.ao.quantization.QuantStub(),
    )
    assert not exported(ready, X).proto.metadata_props


class TestOldExporter:
    def test_a_float_model_goes_there_untouched(self):
        ours, stock, model = io.BytesIO(), io.BytesIO(), mlp()
        assert torch_onnx_q.export(model, (X,), ours, dynamo=False) is None
        torch.onnx.export(model, (X,), stock, dynamo=False)
        assert ours.getvalue() == stock.getvalue()

    def test_a_quantized_model_gives_one_file_in_eval_mode(self, path, capsys):
        model = dynamic(nn.Sequential(nn.Linear(32, 32), nn.Dropout())).train()
        names = {"input_names": ["x"], "output_names": ["y"], "dynamic_axes": {"x": {0: "in"}, "y": {0: "out"}}}
        assert torch_onnx_q.export(model, X, path, dynamo=False, opset_version=17, **names) is None
        assert list(path.parent.iterdir()) == [path] and model[1].training and not capsys.readouterr().out
        file = File(path, model.eval())
        assert file.db(X[:2]) > 100 and shape_of(file.proto.graph.output[0]) == ["out", 32]

    def test_it_gets_no_quantized_model_that_ours_refuses(self, path):
        model = static(Net(lambda m, x: m.fc(x) if x.dequantize().sum() > 0 else x, fc=nn.Linear(32, 4)), X)
        with pytest.raises(ExportError, match="tensor values"):
            torch_onnx_q.export(model, X, path, dynamo=False)
        assert not path.exists()

    def test_a_model_that_quantizes_only_inside_forward(self, path):
        def function(m, x):
            packed = torch.ops.quantized.linear_prepack(torch.quantize_per_tensor(m.w, 0.05, 0, torch.qint8))
            return torch.ops.quantized.linear_dynamic(x, packed, True)

        model = Net(function, w=nn.Parameter(torch.randn(4, 32)))
        torch_onnx_q.export(model, X, path, dynamo=False)
        assert File(path, model).db(X) > 100


class TestPatch:
    def test_it_is_idempotent_and_reversible(self):
        stock = torch.onnx.export
        torch_onnx_q.patch()
        torch_onnx_q.patch()
        assert torch.onnx.export is not stock and inspect.signature(torch.onnx.export) == inspect.signature(stock)
        assert "MatMulInteger" in str(torch.onnx.export(dynamic(mlp()), (X,), verbose=False).model)
        torch_onnx_q.unpatch()
        torch_onnx_q.unpatch()
        assert torch.onnx.export is stock

    def test_a_block_restores_what_was_there(self):
        stock = torch.onnx.export
        with pytest.raises(KeyError), torch_onnx_q.patch():
            with torch_onnx_q.patch(exact=False, uint8_weights=True):
                assert "DynamicQuantizeLinear" in str(torch.onnx.export(dynamic(mlp()), (X,), verbose=False).model)
                with torch_onnx_q.options(exact=True):
                    assert "ReduceMin" in str(torch.onnx.export(dynamic(mlp()), (X,), verbose=False).model)
            assert torch.onnx.export is not stock
            raise KeyError
        assert torch.onnx.export is stock


class TestOptions:
    @pytest.mark.parametrize("function", [torch_onnx_q.options, torch_onnx_q.patch])
    def test_wrong_ones_are_refused_with_the_right_ones(self, function):
        with pytest.raises(TypeError, match="target, exact"):
            function(traget="onnx")
        with pytest.raises(ValueError, match="'onnx', 'onnxruntime'"):
            function(target="ort")
        with pytest.raises(ValueError, match="True or False"):
            function(exact="no")

    def test_they_nest_and_stay_in_their_thread(self):
        seen = []
        with torch_onnx_q.options(target="openvino"), torch_onnx_q.options(exact=False):
            assert _options.current() == _options.Options("openvino", False)
            thread = threading.Thread(target=lambda: seen.append(_options.current()))
            thread.start()
            thread.join()
        assert seen == [_options.current()] == [_options.Options()]


def test_wrong_arguments_say_what_to_change():
    model = dynamic(mlp())
    with pytest.raises(ExportError, match="has 2 axes"):
        exported(model, X, dynamic_axes={"input": [5]})
    with pytest.warns(ExportWarning, match="names no input or output"):
        exported(model, X, dynamic_axes={"typo": [0]})
    with pytest.raises(ValueError, match="duplicated"):
        exported(model, X, output_names=["y", "y"])
    with pytest.raises(ExportError, match="fixes an axis"):
        exported(
            dynamic(Net(lambda m, x: m.fc(x).view(3, 4), fc=nn.Linear(32, 4))), X, dynamic_shapes=(({0: DYNAMIC},),)
        )
    with pytest.raises(ExportError, match=r"must be an nn\.Module"):
        exported(model.state_dict(), X)
