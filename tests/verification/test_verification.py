"""`verify()` passes right files, and finds and places what is wrong with others."""

import json
import pathlib

import numpy as np
import onnx
import pytest
import torch
from onnxscript import opset18 as op
from torch import nn
from torch.ao import quantization as tq
from torch.ao.quantization import quantize_fx
from torchao import quantization as ao

import torch_onnx_q
import zoo
from support import Net, archived, axes, dynamic, exported, mlp
from torch_onnx_q import verify
from torch_onnx_q._torchscript import _scalars

X = torch.randn(6, 32, generator=torch.Generator().manual_seed(1))


def deep():
    return nn.Sequential(*mlp(), nn.ReLU(), nn.Linear(32, 16), nn.LayerNorm(16)).eval()


def fake_quantized():
    model = quantize_fx.prepare_qat_fx(deep().train(), tq.get_default_qat_qconfig_mapping(), (X,))
    model(X)
    return model.apply(tq.disable_observer).eval()


def with_torchao():
    model = deep()
    ao.quantize_(model, ao.Int8DynamicActivationInt8WeightConfig())
    return model


FLOWS = {
    "dynamic": lambda: dynamic(deep()),
    "static": lambda: zoo.fx_static(deep(), X),
    "qat": fake_quantized,
    "pt2e": lambda: zoo.pt2e(deep(), X, zoo.quantizer("xnnpack")),
    "torchao": with_torchao,
    "script": lambda: archived(dynamic(deep())),
}


def proto_of(model, *inputs, **settings):
    return torch_onnx_q.export(model, inputs, verbose=False, **settings).model_proto


def mutated(proto, name, change):
    copy = onnx.ModelProto()
    copy.CopyFrom(proto)
    (tensor,) = (tensor for tensor in copy.graph.initializer if tensor.name == name)
    array = onnx.numpy_helper.to_array(tensor)
    tensor.CopyFrom(onnx.numpy_helper.from_array(np.asarray(change(array.copy())).astype(array.dtype), name))
    return copy


@pytest.mark.sampled(every=2)
@pytest.mark.parametrize("flow", FLOWS)
def test_mutations_are_caught_and_placed(flow):
    model = FLOWS[flow]()
    proto = proto_of(model, X, **axes(0))
    result = verify(model, proto, [(X,), (X[:2] * 2,)])
    assert result.ok and result.first_divergence is None
    assert [layer.module for layer in result.layers if layer.on_integer_kernel] == ["0", "2", "4"]
    assert result.shapes_tried == ["x0 [6, 32]", "x0 [2, 32]", "x0 [7, 32]"]
    changes = {
        "2.weight": lambda w: np.roll(w, 1, 0),
        "2.weight_scale": lambda s: s * 1.2,
        "2.bias": lambda b: -b,
        "2.weight_zero_point": lambda z: z + 5,
    }
    names = {tensor.name for tensor in proto.graph.initializer}
    for name in changes.keys() & names:
        result = verify(model, mutated(proto, name, changes[name]), [(X,)])
        assert [layer.module for layer in result.layers if not layer.ok] == ["2"], name
        assert not result.ok and "2 (" in result.problems[0]
    assert len(changes.keys() & names) >= 3


@pytest.mark.parametrize("flow", ["dynamic", "static"])
def test_one_weight_off_by_one(flow):
    def nudge(codes):
        codes[3, 5] += 1 if codes[3, 5] < 0 else -1
        return codes

    model = FLOWS[flow]()
    assert verify(model, mutated(proto_of(model, X), "2.weight", nudge), [(X,)]).first_divergence.module == "2"


def test_a_float_layer_is_checked_too():
    model = FLOWS["dynamic"]()
    assert (
        verify(model, mutated(proto_of(model, X), "5.weight", lambda w: w * 1.01), [(X,)]).first_divergence.module
        == "5"
    )


@pytest.mark.parametrize("steps", [4, 400])
def test_swapped_gates(steps):
    model = dynamic(
        Net(lambda m, x: m.head(m.gru(x)[0]), gru=nn.GRU(32, 64, 2, bidirectional=True), head=nn.Linear(128, 4))
    )
    x = torch.randn(steps, 4, 32)
    proto = proto_of(model, x)
    assert verify(model, proto, [(x,)]).ok
    swap = lambda w: np.concatenate([w[:, 64:128], w[:, :64], w[:, 128:]], 1)
    result = verify(model, mutated(proto, "gru.weight_ih_l1", swap), [(x,)])
    assert [layer.module for layer in result.layers if not layer.ok] == ["gru"]


def test_another_model_of_the_same_shape():
    assert verify(dynamic(deep()), proto_of(dynamic(deep()), X), [(X,)]).first_divergence.module == "0"
    assert not verify(deep(), proto_of(dynamic(deep()), X), [(X,)]).ok
    assert not verify(mlp(), proto_of(mlp(), X), [(X,)]).ok


@pytest.mark.parametrize("where", ["before", "between", "after"])
def test_a_step_that_the_file_lacks(where):
    model, x = dynamic(nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32))), torch.randn(4, 32)
    program = torch_onnx_q.export(model, x, verbose=False)
    model.insert(len(model), nn.Identity())
    owner = model[{"before": 0, "between": 1, "after": 2}[where]]
    owner.register_forward_pre_hook(lambda module, inputs: inputs[0] + 0.01)
    result = torch_onnx_q.verify(model, program, [(x,)])
    assert not result.ok and "that the file lacks" in result.first_divergence.problem


def test_axes_that_only_the_file_needs_to_be_equal_grow_together():
    def function(m, x, mask):
        return m.fc(x) * mask if torch.onnx.is_in_onnx_export() or not mask.all() else m.fc(x)

    model, inputs = dynamic(Net(function, fc=nn.Linear(32, 4))), (torch.randn(3, 32), torch.ones(3, 1))
    proto = exported(model, *inputs, **axes(0, inputs=2)).proto
    proto.graph.input[1].type.tensor_type.shape.dim[0].dim_param = "rows_of_the_mask"
    result = torch_onnx_q.verify(model, proto, [inputs])
    assert result.ok and "x0 [4, 32], x1 [4, 1]" in result.shapes_tried and "only with its equals" in result.notes[0]


def test_a_silently_float_file_fails():
    model = mlp()
    assert verify(model, proto_of(model, X), [X]).ok
    assert not verify(dynamic(model), proto_of(model, X), [(X,)]).ok


def test_a_baked_in_size_shows_at_the_second_size():
    model = dynamic(Net(lambda m, x: m.fc(x) / (6 if torch.onnx.is_in_onnx_export() else len(x)), fc=nn.Linear(32, 4)))
    assert verify(model, proto_of(model, X), [(X,)]).ok
    assert not verify(model, proto_of(model, X, **axes(0)), [(X,)]).ok


def test_files_that_do_not_check_or_run(path):
    model = dynamic(mlp())
    path.write_bytes(b"not a model")
    assert "checker rejects" in verify(model, path, [(X,)]).problems[0]
    assert "cannot run" in verify(model, proto_of(model, X), [(X[:2],)]).problems[0]
    with pytest.raises(FileNotFoundError, match="Export one first"):
        verify(model, path.with_name("missing.onnx"), [(X,)])
    with pytest.raises(ValueError, match="list of example"):
        verify(model, path, X)


def test_figures_of_the_result():
    model = FLOWS["static"]()
    result = verify(model, proto_of(model, X), [(X,)])
    (output,) = result.outputs
    assert output.sqnr > 30 and output.noise_floor > 20 and output.top1_agreement > 0.8 and output.largest_error < 0.2
    assert all(layer.steps <= 1 for layer in result.layers)
    assert json.loads(result.to_json())["ok"] and "QGemm" in str(result) and "█" in result.to_markdown()


def test_a_failed_verification_leaves_the_earlier_file(path):
    path.write_text("earlier")
    table = {torch.ops.aten.relu.default: lambda x: op.Abs(x)}
    with pytest.raises(torch_onnx_q.ExportError, match="Verification failed"):
        torch_onnx_q.export(dynamic(mlp()), X, path, verbose=False, verify=True, custom_translation_table=table)
    assert path.read_text() == "earlier"


def stored_model():
    """The model of `data/release-0.1.0.onnx`."""
    model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4)).eval()
    for parameter in model.parameters():
        parameter.data = (torch.arange(parameter.numel()) * 37 % 23 - 11).reshape(parameter.shape) / 17
    return dynamic(model)


def test_a_file_from_an_earlier_release_verifies_layer_by_layer():
    path = pathlib.Path(__file__).parents[1] / "data" / "release-0.1.0.onnx"
    result = torch_onnx_q.verify(stored_model(), path, [(torch.randn(3, 8),)])
    assert result.ok and [layer.module for layer in result.layers] == ["0", "2"]


def with_a_table():
    model = nn.Sequential(nn.Embedding(50, 32), nn.Linear(32, 4)).eval()
    return tq.quantize_dynamic(model, {"0": tq.float_qparams_weight_only_qconfig, "1": tq.default_dynamic_qconfig})


@pytest.mark.parametrize("quantize", [with_a_table, lambda: nn.Sequential(nn.Embedding(50, 32)).eval()])
def test_rows_that_no_input_reads_are_compared_too(quantize):
    model, tokens = quantize(), torch.arange(4)[None]
    swapped = mutated(proto_of(model, tokens), "0.weight", lambda w: w[[*range(48), 49, 48]])
    assert "'0.weight' is not the model's" in (verdict := verify(model, swapped, [(tokens,)]).verdict())
    assert "the first at [48, " in verdict


def scaled(proto, name, factor, dtype=np.float32):
    """The file with a value multiplied where it is made."""
    index, node = next((index, node) for index, node in enumerate(proto.graph.node) if name in node.output)
    node.output[0] = "unscaled"
    proto.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(factor, dtype), "const_factor"))
    proto.graph.node.insert(index + 1, onnx.helper.make_node("Mul", ["unscaled", "const_factor"], [name]))
    return proto


@pytest.mark.parametrize("options", [{}, {"exact": False}])
@pytest.mark.parametrize(
    "factor", [2, 1.03, np.where(np.arange(32) == 5, 1.2, 1), np.where(np.arange(40) == 7, 1.2, 1)[:, None]]
)
def test_the_whole_output_one_channel_or_one_row(factor, options):
    model, x = dynamic(mlp()), torch.randn(40, 32)
    with torch_onnx_q.options(**options):
        proto = proto_of(model, x)
    assert verify(model, proto, [(x,)]).ok
    assert verify(model, scaled(proto, proto.graph.output[0].name, factor), [(x,)]).first_divergence.module == "2"


def test_exact_layers_of_an_inexact_file_keep_their_limits():
    model = dynamic(Net(lambda m, x: m.half_layer(m.fc(x)), fc=nn.Linear(32, 32), half_layer=nn.Identity()))
    model.half_layer = dynamic(nn.Sequential(nn.Linear(32, 8)), dtype=torch.float16)
    with torch_onnx_q.options(exact=False):
        proto = proto_of(model, X)
    assert (
        verify(model, scaled(proto, proto.graph.output[0].name, 1.001), [(X,)]).first_divergence.module
        == "half_layer.0"
    )


def with_a_massive_activation(dtype, size):
    """A residual stream in which one layer adds a large value to a marked token, and a later one takes it away."""

    def forward(m, x):
        stream = x + m.adds(x)
        for layer in m.between:
            stream = stream + layer(x)
        return m.head(m.norm(stream + m.removes(x)))

    torch.manual_seed(0)
    layers = {name: nn.Linear(32, 32) for name in ("adds", "removes", "head")}
    model = Net(forward, between=nn.ModuleList(nn.Linear(32, 32) for _ in range(8)), norm=nn.RMSNorm(32), **layers)
    model.adds.weight.data[5, 0], model.removes.weight.data[5, 0] = size, -size
    ao.quantize_(model.to(dtype).eval(), ao.Int8WeightOnlyConfig())
    return model


@pytest.mark.parametrize(("dtype", "size"), [(torch.float16, 500), (torch.bfloat16, 200)])
def test_terms_that_cancel_in_16_bits_excuse_only_their_own_rounding(dtype, size):
    model, x = with_a_massive_activation(dtype, size), X.to(dtype)
    x[:, 0] = torch.arange(len(x)) < 2
    proto = proto_of(model, x)
    assert verify(model, proto, [(x,)]).ok

    in_file = np.float16 if dtype == torch.float16 else np.float32
    last_sum = [node for node in proto.graph.node if node.op_type == "Add"][-2].output[0]
    channels, tokens = np.arange(32), np.arange(len(x))[:, None]
    for factor in (np.where(channels == 5, 1.5, 1), np.where(channels < 16, 1.15, 1), np.where(tokens == 0, -1, 1)):
        faulty = scaled(onnx.load_from_string(proto.SerializeToString()), last_sum, factor, in_file)
        assert verify(model, faulty, [(x,)]).first_divergence.operator == "float operators"


def test_a_fault_of_our_interpreter_is_no_noise(monkeypatch):
    class Reversing(nn.Module):
        def __init__(self):
            super().__init__()
            self.fc = nn.Linear(32, 3)

        def forward(self, x):
            order = [0, 1, 2]
            order.reverse()
            return self.fc(x)[:, order[0]]

    monkeypatch.setitem(_scalars.ALWAYS, "aten::reverse", lambda items: None)
    model = archived(dynamic(Reversing()))
    assert (
        "between PyTorch's run of the model and torch_onnx_q's" in verify(model, proto_of(model, X), [(X,)]).verdict()
    )


def test_a_quantized_model_with_no_layer_checked_has_not_passed():
    model = dynamic(mlp())
    proto = proto_of(model, X)
    for value in (*proto.graph.input, *proto.graph.value_info, *proto.graph.output):
        del value.metadata_props[:]
    assert "no layer could be checked" in verify(model, proto, [(X,)]).verdict()
    del proto.metadata_props[:]
    assert "no layer could be checked" in verify(model, proto, [(X,)]).verdict()


@pytest.mark.parametrize("size, second", [(1, 3), (8, 11), (224, 281)])
def test_the_second_size_shares_no_factor_with_the_examples(size, second):
    model, x = dynamic(mlp()), torch.randn(size, 32)
    assert verify(model, proto_of(model, x, **axes(0)), [(x,)]).shapes_tried[1] == f"x0 [{second}, 32]"


def test_layers_beside_float_attention_count_as_integer_kernels():
    class Attention(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList(nn.Linear(32, 32) for _ in range(4))

        def forward(self, x):
            heads = [layer(x).unflatten(-1, (4, 8)).transpose(1, 2) for layer in self.layers[:3]]
            return x + self.layers[3](nn.functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))

    model, x = Attention().eval(), torch.randn(2, 5, 32)
    model = zoo.pt2e(model, x, zoo.quantizer("x86"))
    result = verify(model, proto_of(model, x), [(x,)])
    assert result.ok and "4 of 4 run on integer kernels" in result.verdict()
    assert all(layer.on_integer_kernel for layer in result.layers if layer.kernel)


def test_the_cpu_is_not_blamed_for_a_fault_in_the_file():
    model = dynamic(mlp())
    proto = proto_of(model, X)
    faulty = (mutated(proto, "2.weight", lambda w: w[::-1]), scaled(proto, proto.graph.output[0].name, 2))
    assert all(
        "differs is 2" in (text := verify(model, file, [(X,)]).verdict()) and "VNNI" not in text for file in faulty
    )


class TakesAnyCount(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = dynamic(mlp())

    def forward(self, *inputs, more):
        return self.body(sum(inputs) + more)


def test_a_stored_file_with_dynamic_axes_and_a_starred_parameter():
    model, x = TakesAnyCount().eval(), torch.randn(3, 32)
    proto = exported(model, x, x + 1, kwargs={"more": x + 2}, **axes(0, inputs=3)).proto
    result = torch_onnx_q.verify(model, proto, [(x, x + 1, {"more": x + 2})])
    assert result.ok and not any("Only parameters" in note for note in result.notes)


def test_an_operand_of_another_type_is_not_taken_for_the_layers_input():
    body = lambda m, x: m.layer(x * x.amax(1, keepdim=True).half())
    file = exported(dynamic(Net(body, layer=nn.Linear(32, 8))), torch.randn(4, 32), verify=True)
    assert file.operators["MatMulInteger"] == 1


def linear(seed=0):
    torch.manual_seed(seed)
    return nn.Linear(32, 8).eval()


def test_a_mask_value_does_not_hide_wrong_logits():
    masked = lambda sign: Net(lambda m, x: (sign * m.layer(x)).masked_fill(x[:, :8] > 1, -1e9), layer=linear())
    assert verify(masked(1), proto_of(masked(1), X), [(X,)]).ok
    assert not verify(masked(1), proto_of(masked(-1), X), [(X,)]).ok


@pytest.mark.parametrize("join", [tuple, lambda pair: torch.cat(pair, 1)])
def test_a_large_output_does_not_hide_a_wrong_small_one(join):
    both = lambda sign: Net(lambda m, x: join([m.layer(x) * 1e5, sign * m.layer(x).sigmoid()]), layer=linear())
    assert verify(both(1), proto_of(both(1), X), [(X,)]).ok
    assert not verify(both(1), proto_of(both(-1), X), [(X,)]).ok


@pytest.mark.parametrize("quantize", [dynamic, lambda model: model])
def test_outputs_under_swapped_keys_fail(quantize):
    keyed = lambda *keys: quantize(Net(lambda m, x: dict(zip(keys, m.layer(x).chunk(2, 1))), layer=linear()))
    proto = proto_of(keyed("start", "end"), X)
    assert verify(keyed("start", "end"), proto, [(X,)]).ok
    assert "the model returns 'end' in its place" in verify(keyed("end", "start"), proto, [(X,)]).problems[0]


@pytest.mark.parametrize("x", [X[:0], X * torch.nan])
def test_no_evidence_is_no_pass(x):
    result = verify(linear(), proto_of(linear(), x), [(x,)])
    assert not result.ok and not result.is_complete and "nothing was compared" in result.problems[0]


def test_an_input_that_is_given_twice_is_also_tried_with_two_tensors():
    two = lambda function: Net(lambda m, a, b: m.layer(function(a, b)), layer=linear())
    proto = proto_of(two(lambda a, b: a + 2 * b), X, X)
    assert verify(two(lambda a, b: a + 2 * b), proto, [(X, X)]).ok
    assert not verify(two(lambda a, b: 2 * a + b), proto, [(X, X)]).ok


def test_a_runtime_that_hangs_is_stopped(monkeypatch):
    endless = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 18]>
        endless (float[6, 32] x) => (float[6, 32] y) <bool always = {1}> {
            y = Loop("", always, x) <body = body (int64 i, bool go, float[6, 32] a) => (bool on, float[6, 32] b) {
                on = Identity(go)
                b = Neg(a)
            }>
        }""")
    monkeypatch.setenv("TORCH_ONNX_Q_TIME_LIMIT", "4")
    assert "It took over 4 seconds" in verify(nn.Identity(), endless, [(X,)]).problems[0]


def test_the_tail_of_a_gelu_behind_a_large_gate_is_no_fault():
    """As in T5, where `1 + tanh` has lost all but its last bits."""

    def gated(m, x):
        inner = m.inner(x)
        return m.last(0.5 * inner * (1 + torch.tanh(0.7979 * (inner + 0.044715 * inner**3))) * m.gate(x))

    model = Net(gated, inner=nn.Linear(32, 256), gate=nn.Linear(32, 256), last=nn.Linear(256, 32)).eval()
    with torch.no_grad():
        model.inner.weight[7] /= 8
        model.inner.bias[7:9], model.gate.bias[7:9] = torch.tensor([[-5.0, 9.0], [600.0, 30.0]])
    model, x = zoo.weight_only(model, 8), torch.randn(8, 32)
    result = torch_onnx_q.verify(model, torch_onnx_q.export(model, (x,), verbose=False), [(x,)])
    assert result.ok, str(result)


def test_a_fault_that_one_retry_misses_is_still_found():
    def above(threshold):
        torch.manual_seed(19)
        return dynamic(Net(lambda m, x: torch.where((y := m.fc(x)) > threshold, y + 0.1, y), fc=nn.Linear(32, 16)))

    other, model, x = above(0.27), above(0.25), torch.randn(4, 32)
    assert not verify(model, torch_onnx_q.export(other, (x,), verbose=False), [(x,)]).ok
