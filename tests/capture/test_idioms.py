"""Ordinary Python and TorchScript around quantized layers: a right file, or a word about what is not."""

import collections
import contextlib
import math
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.ao import quantization as tq

import torch_onnx_q
from support import Net, archived, axes, dynamic, exported, static
from torch_onnx_q import ExportError, ExportWarning

script = torch.jit._script.script
X = torch.randn(4, 32, generator=torch.Generator().manual_seed(0))


def around_a_layer(function, **members):
    return dynamic(Net(function, fc=nn.Linear(32, 8), **members))


def at_other_sizes(file):
    return file.median_db(lambda n: (torch.randn(3 + n, 32),)), min(file.db(torch.randn(n, 32)) for n in (6, 7))


@pytest.fixture
def no_warnings():
    with warnings.catch_warnings():
        warnings.simplefilter("error", ExportWarning)
        yield


def checked(m, x):
    assert x.shape[0] < 100
    if x.shape[0] > 50:
        raise ValueError("too many rows")
    return m.fc(x)


def written_through_data(m, x):
    y = m.fc(x)
    y.data.clamp_(0)
    return y


IDIOMS = {
    "negative_floor_division": lambda m, x: m.fc(x)[-x.shape[0] // 2 :],
    "ceiling_division": lambda m, x: m.fc(F.pad(x, (0, 0, 0, -(-x.shape[0] // 4) * 4 - x.shape[0]))),
    "write_after_dropout": lambda m, x: (y := m.fc(x)) + F.dropout(y, 0.1, training=False).relu_(),
    "broadcast_copy": lambda m, x: x.new_zeros(x.shape[0], 8).copy_(m.fc(x)[:1]),
    "one_minus_integers": lambda m, x: m.fc(x) * (1.0 - (x[:, :1] > 0).long()),
    "written_through_data": written_through_data,
    "argument_checks": checked,
}


@pytest.mark.parametrize("name", IDIOMS)
def test_idiom(name, no_warnings):
    file = exported(around_a_layer(IDIOMS[name]), X, verify=True, **axes(0))
    typical, worst = at_other_sizes(file)
    assert typical > 100 and worst > 40 and file.operators["MatMulInteger"] == 1


@pytest.mark.parametrize(
    "function, message",
    [
        (lambda m, x: m.fc(x) * 2 if x.shape[0] > 2 else m.fc(x), "side that the example takes"),
        (lambda m, x: m.fc(x) * 2 if x.shape[0] % 3 else m.fc(x), "side that the example takes"),
        (lambda m, x: m.fc(x) * math.log(x.shape[0] + 1.0), "example's result"),
    ],
)
def test_python_that_reads_a_dynamic_size_is_pointed_out(function, message):
    with pytest.warns(ExportWarning, match=message):
        assert exported(around_a_layer(function), X, **axes(0)).db(X) > 100


def test_a_branch_for_size_1_is_only_noted(no_warnings, capsys):
    torch_onnx_q.export(around_a_layer(lambda m, x: m.fc(x) if x.shape[0] > 1 else -m.fc(x)), X, **axes(0))
    assert "Note: A branch asks whether a dynamic axis has size 0 or 1" in capsys.readouterr().out


def test_a_named_axis_that_the_model_fixes_is_pointed_out():
    with pytest.warns(ExportWarning, match="Axis 'rows' was declared dynamic, but the model fixes it at 4"):
        exported(around_a_layer(lambda m, x: m.fc(x) / len(x)), X, dynamic_shapes=(({0: torch.export.Dim("rows")},),))


def test_codes_are_chunked_along_a_dynamic_axis():
    file = exported(static(Net(lambda m, x: m.fc(x).chunk(2)[1], fc=nn.Linear(32, 8)), X), X, **axes(0))
    assert file.db(torch.randn(7, 32)) > 35 and not file.operators["SplitToSequence"]


def test_a_decoder_that_inspects_its_causal_mask(no_warnings, capsys):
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


def test_batch_norm_in_training_mode_is_named():
    with pytest.warns(ExportWarning, match=r"running statistics.*In: 1\."):
        file = exported(dynamic(nn.Sequential(nn.Linear(32, 8), nn.BatchNorm1d(8))).train(), X)
    assert file.model.eval() and file.db(X) > 100


class TestOutputs:
    @pytest.mark.parametrize("kind", [type("Output", (dict,), {}), collections.UserDict])
    def test_a_mapping_of_any_class(self, kind):
        model = around_a_layer(lambda m, x: (x * 2, kind(logits=m.fc(x))))
        torch.testing.assert_close(torch.tensor(exported(model, X)(X)[1]), model.fc(X))

    def test_numbers_and_text_before_codes(self, no_warnings):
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


class Extractor(nn.Module):
    def __init__(self, reach):
        super().__init__()
        self.body, self.features = dynamic(nn.Sequential(nn.Linear(32, 8), nn.ReLU())), {}
        features = self.features
        hooks = {
            "self": lambda module, inputs, y: self.features.update(first=y),
            "dict": lambda module, inputs, y: features.update(first=y),
            "default": lambda module, inputs, y, owner=self: owner.features.update(first=y),
            "global": lambda module, inputs, y: LATEST[0].features.update(first=y),
        }
        self.body[0].register_forward_hook(hooks[reach])
        LATEST[:] = [self.eval()]

    def forward(self, x):
        self.body(x)
        return self.features["first"] * 2


LATEST = []


class TestHooks:
    @pytest.mark.parametrize("reach", ["self", "dict", "default"])
    @pytest.mark.parametrize("has_run", [False, True])
    def test_one_that_keeps_a_feature(self, reach, has_run, no_warnings):
        model = Extractor(reach)
        before = {"first": model(X) is not None and model.features["first"]} if has_run else {}
        file = exported(model, X, verify=True)
        assert model.features.keys() == before.keys() and all(model.features[key] is before[key] for key in before)
        assert file.db(-X) > 100

    def test_one_that_reaches_the_model_through_a_global(self):
        model = Extractor("global")
        with pytest.raises(ExportError, match="sets 'features' through a global"):
            exported(model, X)
        assert model.features == {} and model(X) is not None
        with pytest.warns(ExportWarning, match="old value.*In: features"):
            exported(model, X)
        assert type(model.features["first"]) is Tensor

    @pytest.mark.parametrize("form", ["scripted", "added_later"])
    def test_on_a_script_module(self, form, no_warnings):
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

    def test_a_deque(self):
        model = around_a_layer(lambda m, x: m.past.append(m.fc(x)) or m.past[-1], past=collections.deque(maxlen=4))
        file = exported(model, X)
        assert not model.past and file.db(X) > 100

    @pytest.mark.parametrize("branches", [False, True])
    def test_observers_and_flags_behind_a_closure_or_the_old_exporter(self, branches, path):
        body = Net(lambda m, x: m.call(x) if not branches or x.sum() > 0 else x, fc=nn.Linear(32, 8), norm=nn.Dropout())
        body.call = lambda x: body.fc(x)
        model = tq.QuantWrapper(body).train()
        model.qconfig = model.quant.qconfig = tq.default_qat_qconfig
        tq.prepare_qat(model, inplace=True)(X.abs())
        body.norm.eval()
        before = {name: value.clone() for name, value in model.state_dict().items()}
        # We refuse the branch, and the old exporter then fails on the live observers.
        with pytest.raises(torch.onnx.OnnxExporterError) if branches else contextlib.nullcontext():
            torch_onnx_q.export(model, X.abs() * 3, path, dynamo=False)
        torch.testing.assert_close(dict(model.state_dict()), before, rtol=0, atol=0)
        assert model.training and not body.norm.training


class Box:
    def __init__(self, item: Tensor):
        self.item = item


class TestScript:
    def test_math_on_a_dynamic_size(self, no_warnings):
        def function(x: Tensor):
            n = x.size(0)
            return x[: int(round(n * 0.6))] * math.log(n + 1.0) + math.exp(-n / 4)  # noqa: RUF046

        assert min(at_other_sizes(exported(script(function), X, **axes(0)))) > 100

    def test_other_arithmetic_on_one_is_refused(self):
        def function(x: Tensor):
            return x + (x.size(0) >> 1)

        with pytest.raises(ExportError, match=r"__rshift__.*size of a dynamic axis"):
            exported(script(function), X, **axes(0))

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
