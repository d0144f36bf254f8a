"""Ordinary Python and TorchScript around quantized layers: a right file, or a word about what is not."""

import collections
import contextlib
import math

import onnx
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from packaging.version import Version
from torch import Tensor, nn
from torch.ao import quantization as tq

import torch_onnx_q
from support import Net, archived, axes, dynamic, exported, mlp, static
from torch_onnx_q import ExportError, ExportWarning

script = torch.jit._script.script
X = torch.randn(4, 32, generator=torch.Generator().manual_seed(0))


def around_a_layer(function, **members):
    return dynamic(Net(function, fc=nn.Linear(32, 8), **members))


def at_other_sizes(file):
    return file.median_db(lambda n: (torch.randn(3 + n, 32),)), min(file.db(torch.randn(n, 32)) for n in (6, 7))


def checked(m, x):
    assert x.shape[0] < 100
    if x.shape[0] > 50:
        raise ValueError("too many rows")
    return m.fc(x)


def written_through_data(m, x):
    y = m.fc(x)
    y.data.clamp_(0)
    y.data += 1
    return y


IDIOMS = {
    "negative_floor_division": lambda m, x: m.fc(x)[-x.shape[0] // 2 :],
    "ceiling_division": lambda m, x: m.fc(F.pad(x, (0, 0, 0, -(-x.shape[0] // 4) * 4 - x.shape[0]))),
    "write_after_dropout": lambda m, x: (y := m.fc(x)) + F.dropout(y, 0.1, training=False).relu_(),
    "broadcast_copy": lambda m, x: x.new_zeros(x.shape[0], 8).copy_(m.fc(x)[:1]),
    "one_minus_integers": lambda m, x: m.fc(x) * (1.0 - (x[:, :1] > 0).long()),
    "written_through_data": written_through_data,
    "write_after_dropout_of_nothing": lambda m, x: (y := m.fc(x)) + F.dropout(y, 0.0).add_(1),
    "tensor_split": lambda m, x: m.fc(x).tensor_split(3)[1],
    "stack_of_two_types": lambda m, x: m.fc(x) + torch.stack([x[:, :8] > 0, (x[:, :8] * 2).long()]).sum(0),
    "scattered_mean": lambda m, x: (y := m.fc(x)).scatter_reduce(1, (x[:, :8] > 0).long(), y * 2, "mean"),
    "scattered_mean_alone": lambda m, x: (y := m.fc(x)).scatter_reduce(
        1, (x[:, :8] > 0).long(), y * 2, "mean", include_self=False
    ),
    "argument_checks": checked,
}


@pytest.mark.parametrize("name", IDIOMS)
def test_idiom(name):
    file = exported(around_a_layer(IDIOMS[name]), X, verify=True, **axes(0))
    typical, worst = at_other_sizes(file)
    assert typical > 100 and worst > 40 and file.operators["MatMulInteger"] == 1


def test_a_dict_whose_keys_are_layers():
    model = around_a_layer(lambda m, x: m.fc(x) * m.gains.get(m.fc, 1.0))
    model.gains = {model.fc: 2.0}
    assert exported(model, X).db(X) > 100


def test_an_assignment_to_data_is_not_dropped():
    def function(m, x):
        y = m.fc(x)
        y.data = y * 2
        return y

    with pytest.raises(ExportError, match=r"assigns to `\.data`"):
        exported(around_a_layer(function), X)


def test_a_named_axis_that_the_model_fixes_is_pointed_out():
    with pytest.warns(ExportWarning, match="Axis 'rows' was declared dynamic, but the model fixes it at 4"):
        exported(around_a_layer(lambda m, x: m.fc(x) / len(x)), X, dynamic_shapes=(({0: torch.export.Dim("rows")},),))


def test_codes_are_chunked_along_a_dynamic_axis():
    file = exported(static(Net(lambda m, x: m.fc(x).chunk(2)[1], fc=nn.Linear(32, 8)), X), X, **axes(0))
    assert file.db(torch.randn(7, 32)) > 35 and not file.operators["SplitToSequence"]


def test_a_decoder_that_inspects_its_causal_mask(capsys):
    def function(m, x):
        return m.body(x, x, tgt_mask=nn.Transformer.generate_square_subsequent_mask(x.size(0)))

    file = exported(dynamic(Net(function, body=nn.Transformer(32, 4, 1, 1, 64))), X[:, None], **axes(0))
    assert file.median_db(lambda n: (torch.randn(2 + n, 1, 32),)) > 100 and not capsys.readouterr().err


def test_a_float_gru_on_a_packed_sequence():
    def function(m, x, lengths):
        return m.fc(m.gru(nn.utils.rnn.pack_padded_sequence(x, lengths, enforce_sorted=False))[1])

    model = tq.quantize_dynamic(Net(function, gru=nn.GRU(32, 32), fc=nn.Linear(32, 8)), {nn.Linear})
    file = exported(model, torch.randn(5, 2, 32), torch.tensor([3, 5]))
    assert file.median_db(lambda n: (torch.randn(5, 2, 32), torch.tensor([1 + n, 4]))) > 100


@pytest.mark.filterwarnings("ignore:Exporting a model while it is in training mode")
@pytest.mark.parametrize("quantize", [dynamic, lambda model: model])
def test_a_batch_norm_in_training_mode_is_refused(quantize):
    with pytest.raises(ExportError, match=r"in module '1'.*model\.eval\(\)"):
        exported(quantize(nn.Sequential(nn.Linear(32, 8), nn.BatchNorm1d(8))).train(), X)


class TestOutputs:
    @pytest.mark.parametrize("kind", [type("Output", (dict,), {}), collections.UserDict])
    def test_a_mapping_of_any_class(self, kind):
        model = around_a_layer(lambda m, x: (x * 2, kind(logits=m.fc(x))))
        torch.testing.assert_close(torch.tensor(exported(model, X)(X)[1]), model.fc(X))

    def test_numbers_and_text_before_codes(self):
        model = around_a_layer(
            lambda m, x: (x.shape[0], 0.5, "text", torch.quantize_per_tensor(m.fc(x), 0.25, 3, torch.quint8))
        )
        file = exported(model, X, verify=True, **axes(0))
        assert file(X[:3])[:2] == [3, 0.5]
        assert [any(e.key == "scale" for e in y.metadata_props) for y in file.proto.graph.output] == [0, 0, 1]

    def test_one_name_for_an_input_and_an_output(self):
        with pytest.warns(ExportWarning, match="'state.1'"):
            file = exported(around_a_layer(lambda m, x: m.fc(x)), X, input_names=["state"], output_names=["state"])
        assert (file.proto.graph.input[0].name, file.proto.graph.output[0].name) == ("state.1", "state")


class Keeper:
    def __init__(self, features):
        self.features = features

    def __call__(self, module, inputs, y):
        self.features["first"] = y


class Extractor(nn.Module):
    def __init__(self, reach):
        super().__init__()
        self.body, self.kept = dynamic(nn.Sequential(nn.Linear(32, 8), nn.ReLU())), {"features": {}}
        features = self.kept["features"]
        hooks = {
            "self": lambda module, inputs, y: self.kept["features"].update(first=y),
            "dict": lambda module, inputs, y: features.update(first=y),
            "global": lambda module, inputs, y: LATEST[0].kept["features"].update(first=y),
            "helper": Keeper(features),
            "attribute": lambda module, inputs, y: setattr(self, "kept", {"features": {"first": y}}),
            "default": lambda module, inputs, y, owner=self: setattr(owner, "kept", {"features": {"first": y}}),
            "global_attribute": lambda module, inputs, y: setattr(LATEST[0], "kept", {"features": {"first": y}}),
        }
        self.body[0].register_forward_hook(hooks[reach])
        LATEST[:] = [self.eval()]

    def forward(self, x):
        self.body(x)
        return self.kept["features"]["first"] * 2


LATEST = []


class TestHooks:
    @pytest.mark.parametrize("reach", ["self", "dict", "global", "helper", "attribute", "default"])
    @pytest.mark.parametrize("has_run", [False, True])
    def test_one_that_keeps_a_feature(self, reach, has_run):
        model = Extractor(reach)
        if has_run:
            model(X)
        before = model.kept["features"].get("first")
        file = exported(model, X, verify=True)
        assert model.kept["features"].get("first") is before and file.db(-X) > 100

    def test_one_that_sets_an_attribute_through_a_global(self):
        model = Extractor("global_attribute")
        with pytest.raises(ExportError, match="sets 'kept' through a global"):
            exported(model, X)
        assert model.kept == {"features": {}} and model(X) is not None
        with pytest.raises(ExportError, match="sets 'kept' through a global"):  # Now there is an old value to read.
            exported(model, X)
        assert type(model.kept["features"]["first"]) is Tensor

    def test_a_helper_keeps_no_tensor_of_the_trace(self):
        model = around_a_layer(lambda m, x: (m.fc(x), m.keeper.features["first"] * 2), keeper=Keeper({}))
        model.fc.register_forward_hook(model.keeper)
        file = exported(model, X)
        assert not model.keeper.features and file.db(-X) > 100

    @pytest.mark.parametrize("form", ["scripted", "added_later"])
    def test_on_a_script_module(self, form):
        def doubled(module, inputs: tuple[Tensor], y: Tensor):
            return y * 2

        plain = dynamic(nn.Sequential(nn.Linear(32, 8)))
        expected, model = plain(X) * 2, plain if form == "scripted" else archived(plain, (X,))
        nn.Module.register_forward_hook(model, doubled)
        file = exported(archived(model) if form == "scripted" else model, X, verify=True)
        torch.testing.assert_close(torch.tensor(file(X)[0]), expected)


class TestTheModelStaysAsItWas:
    def test_an_embedding_that_renormalizes(self):
        model = around_a_layer(lambda m, i: m.fc(m.table(i)), table=nn.Embedding(10, 32, max_norm=1.0))
        before = model.table.weight.clone()
        torch_onnx_q.analyze(model, torch.tensor([1, 2]))
        assert torch.equal(model.table.weight, before)

    @pytest.mark.parametrize("dynamo", [True, False])
    def test_odd_buffers(self, dynamo, path):
        model = nn.Linear(32, 8).eval()
        odd = (torch.ones(1, 3)[:, 0], torch.ones(0, 2).T, torch.ones(2, dtype=torch.cfloat).conj(), X / 0 * 0)
        for index, buffer in enumerate(odd):
            model.register_buffer(f"odd_{index}", buffer, persistent=False)
        places = [buffer.data_ptr() for buffer in odd]
        torch_onnx_q.export(nn.Sequential(dynamic(mlp()), model).eval() if dynamo else model, X, path, dynamo=dynamo)
        assert path.stat().st_size and [buffer.data_ptr() for buffer in model.buffers()] == places

    def test_a_parameter_whose_data_is_replaced(self):
        def function(m, x):
            m.gain.data = m.gain.data.clamp(max=0)
            return m.fc(x) * m.gain

        model = around_a_layer(function, gain=nn.Parameter(torch.ones(8)))
        torch_onnx_q.analyze(model, X)
        assert model.gain.min() == 1

    def test_a_deque(self):
        model = around_a_layer(lambda m, x: m.past.append(m.fc(x)) or m.past[-1], past=collections.deque(maxlen=4))
        file = exported(model, X)
        assert not model.past and file.db(X) > 100

    @pytest.mark.parametrize("branches", [False, True])
    def test_observers_and_flags_behind_a_closure(self, branches, path):
        body = Net(lambda m, x: m.call(x) if not branches or x.sum() > 0 else x, fc=nn.Linear(32, 8), norm=nn.Dropout())
        body.call = lambda x: body.fc(x)
        model = tq.QuantWrapper(body).train()
        model.qconfig = model.quant.qconfig = tq.default_qat_qconfig
        tq.prepare_qat(model, inplace=True)(X.abs())
        body.norm.eval()
        before = {name: value.clone() for name, value in model.state_dict().items()}
        ending = pytest.raises(ExportError, match="values") if branches else contextlib.nullcontext()
        with ending, torch_onnx_q.options(expose_state=False):
            torch_onnx_q.export(model, X.abs() * 3, path, dynamo=False)
        torch.testing.assert_close(dict(model.state_dict()), before, rtol=0, atol=0)
        assert model.training and not body.norm.training


class Box:
    def __init__(self, item: Tensor):
        self.item = item


class TestScript:
    def test_math_on_a_dynamic_size(self):
        def function(x: Tensor):
            n = x.size(0)
            return x[: int(round(n * 0.6))] * math.log(n + 1.0) + math.exp(-n / 4)  # noqa: RUF046

        assert min(at_other_sizes(exported(script(function), X, **axes(0)))) > 100

    def test_checks_on_one_pass_and_other_arithmetic_is_checked(self):
        def checks(x: Tensor):
            assert all([size > 0 for size in x.shape])  # noqa: C419
            return x * 2

        def computes(x: Tensor):
            return x + math.asinh(x.size(0) + 1.0)

        assert exported(script(checks), X, **axes(0)).db(X[:3]) == 200
        with pytest.warns(ExportWarning, match="stops.*plain number"):
            assert exported(script(computes), X, **axes(0)).stops(X[:3])

    def test_a_loop_under_inference_mode(self):
        def function(x: Tensor):
            rows = [x[0]]
            for index in range(x.size(0)):
                rows.append(x[index] * 2)
            return torch.stack(rows)

        with torch.inference_mode():
            assert exported(script(function), X, **axes(0)).db(X[:3]) == 200

    def test_a_write_to_what_a_branch_may_have_passed_through(self):
        def read_again(x: Tensor):
            y = x + 1
            z = y if x.sum() > 0 else y * 2
            z += 1
            return y

        def not_read_again(x: Tensor):
            y = x + 1
            z = y if x.sum() > 0 else y * 2
            z += 1
            return z

        with pytest.raises(ExportError, match="changed in place"):
            exported(script(read_again), X)
        assert min(map(exported(script(not_read_again), X).db, (X, -X))) == 200

    @staticmethod
    def chain_of_elif(levels):
        chain = "".join(f"    {'el' * bool(n)}if x.sum() < {n}:\n        x = x + {n}\n" for n in range(levels))
        return torch._C.CompilationUnit(f"def f(x):\n{chain}    return x\n").f

    def test_the_longest_chain_of_elif_that_a_file_holds(self, path, capsys):
        torch_onnx_q.export(self.chain_of_elif(31), (X,), path, verbose=True)
        onnx.checker.check_model(path)
        assert "ONNX Runtime 1.29 or later" in capsys.readouterr().out
        with pytest.raises(ExportError, match="more than 31 deep"):
            exported(self.chain_of_elif(32), X)

    def test_a_long_chain_of_elif_runs(self):
        loads_quickly = Version(onnxruntime.__version__) >= Version("1.29")
        assert exported(self.chain_of_elif(31 if loads_quickly else 10), X).db(X.abs() / 10) == 200

    def test_a_number_written_to_a_column_and_no_gradients(self):
        def function(x: Tensor):
            y = x * 2 if x.requires_grad or torch.is_grad_enabled() else x * 3
            y[:, 0] = 5.0
            return y

        assert exported(script(function), X).db(X) == 200

    def test_a_change_to_an_object_or_an_item_in_a_branch_is_refused(self):
        def sets_an_attribute(x: Tensor):
            box = Box(x)
            if x.sum() > 0:
                box.item = x * 2
            return box.item

        def writes_to_an_item(x: Tensor):
            items = [x + 1, x + 2]
            if x.sum() > 0:
                items[0].mul_(2)
            return torch.stack(items)

        for function in (sets_an_attribute, writes_to_an_item):
            with pytest.raises(ExportError, match="changes a list, a dict or an object"):
                exported(script(function), X)

    def test_chunks_that_may_be_uneven_are_pointed_out(self):
        def function(x: Tensor):
            return torch.cat([x[start : start + 2] * 2 for start in range(0, x.size(0), 2)])

        with pytest.warns(ExportWarning, match="short last chunk"):
            assert exported(script(function), X, **axes(0)).db(X.repeat(2, 1)) == 200

    def test_an_encoder_with_a_padding_mask_at_any_length(self):
        class Encoder(nn.Module):
            def __init__(self):
                super().__init__()
                self.body = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 4, 64, batch_first=True), 1)

            def forward(self, x, padding):
                return self.body(x, src_key_padding_mask=padding).masked_fill(padding[..., None], 0.0)

        inputs = lambda n: (torch.randn(2, n, 32), torch.arange(n) >= torch.tensor([[n], [3]]))
        assert exported(archived(Encoder().eval()), *inputs(5), **axes(1, inputs=2)).db(*inputs(7)) > 100
