"""The fusions for ONNX Runtime, on a decoder that no library has: they go by pattern."""

import dataclasses

import onnx_ir as ir
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchao import quantization as ao

import torch_onnx_q
from measuring import sqnr
from promise import kept, noise
from support import File, Net
from torch_onnx_q import _core
from torch_onnx_q._arguments._graph_spec import BATCH, GraphSpec, Input, KeyValue, Role, Stage
from torch_onnx_q._arguments._request import request_for_spec
from torch_onnx_q._reporting import Reporting

HEADS, GROUPS, WIDTH, CONTEXT = 4, 2, 16, 24
GQA, SKIP, ROTARY = "GroupQueryAttention", "SkipSimplifiedLayerNormalization", "RotaryEmbedding"


def by_halves(x, angles):
    angles = torch.cat([angles, angles], -1)
    return x * angles.cos() + torch.cat([-x[..., 8:], x[..., :8]], -1) * angles.sin()


def by_neighbours(x, angles):
    angles = angles.repeat_interleave(2, -1)
    return x * angles.cos() + torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2) * angles.sin()


def unequal_halves(x, angles):
    angles = torch.cat([angles, angles * 2], -1)
    return x * angles.cos() + torch.cat([-x[..., 8:], x[..., :8]], -1) * angles.sin()


@dataclasses.dataclass
class Variant:
    turn: object = by_halves
    sees: object = lambda queries, keys: keys <= queries
    place: object = lambda positions, slots: positions


class Decoder(nn.Module):
    def __init__(self, variant):
        super().__init__()
        self.variant, self.table, self.gain = variant, nn.Embedding(50, 64), nn.Parameter(torch.rand(64) + 0.5)
        self.q, self.k, self.v = (nn.Linear(64, heads * WIDTH) for heads in (HEADS, GROUPS, GROUPS))
        self.o, self.head = nn.Linear(64, 64), nn.Linear(64, 50)
        self.register_buffer("frequencies", 0.5 ** torch.arange(8))
        ao.quantize_(self.eval(), ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32)))

    def forward(self, tokens, mask, past_key, past_value):
        x, length, total = self.table(tokens), tokens.shape[1], mask.shape[1]
        torch._check(past_key.shape[2] + length == total)
        slots = torch.arange(length) + (total - length)
        positions = self.variant.place(mask.cumsum(1).narrow(1, total - length, length) - 1, past_key.shape[2])
        q, k, v = (layer(x).unflatten(-1, (-1, WIDTH)).transpose(1, 2) for layer in (self.q, self.k, self.v))
        q, k = (self.variant.turn(part, positions[:, None, :, None] * self.frequencies) for part in (q, k))
        k, v = torch.cat([past_key, k], 2), torch.cat([past_value, v], 2)
        visible = self.variant.sees(slots[:, None], torch.arange(total)) & mask.bool()[:, None, None]
        y = F.scaled_dot_product_attention(q, k, v, visible, enable_gqa=True)
        x = x + self.o(y.transpose(1, 2).flatten(2))
        return self.head(self.gain * x.div((x * x).mean(-1, keepdim=True).add(1e-5).sqrt())), k, v


def inputs(batch, length, past):
    cache = {name: torch.randn(batch, GROUPS, past, WIDTH) for name in ("key", "value")}
    return {"tokens": torch.randint(50, (batch, length)), "mask": torch.ones(batch, past + length).long(), **cache}


def as_decoder(model, path):
    tokens, mask, *cache = inputs(2, 3, 4).values()
    own = {
        "tokens": Input(tokens, {0: BATCH, 1: "new"}, Role.TOKENS),
        "mask": Input(mask, {0: BATCH, 1: "all"}, Role.MASK),
    }
    samples, outputs = [inputs(2, 9, 0), inputs(1, 2, 8)], ["logits", "keys", "values"]
    spec = GraphSpec(Stage.DECODER, model, own, outputs, [KeyValue("0", cache)], samples, CONTEXT)
    calls = [(tuple(sample.values()), {}) for sample in samples]
    with torch_onnx_q.options(target="onnxruntime"):
        outcome = _core.export(request_for_spec(spec, None), _core.Destination(path), Reporting(verbose=False), calls)
    assert {"q", "k", "v", "o", "head"} == {each.module for each in outcome.verification.layers}
    return File(path), " ".join(outcome.findings.notes)


@torch.no_grad()
def worst_with_padding(model, file):
    """Over a prompt that is padded on the left, in the middle and on the right, and three steps after it."""
    tokens, mask, *own = inputs(4, 7, 0).values()
    mask[0, :3] = mask[1, 2:4] = mask[2, 5:] = 0
    past, figures = own, []
    for _ in range(4):
        (expected, *own), (actual, *past) = model(tokens, mask, *own), map(torch.from_numpy, file(tokens, mask, past))
        is_real = mask[:, -tokens.shape[1] :].bool()
        figures.append(sqnr(expected[is_real].numpy(), actual[is_real].numpy()))
        tokens, mask = torch.randint(50, (4, 1)), F.pad(mask, (0, 1), value=1)
    return min(figures)


@pytest.mark.parametrize("turn", [by_halves, by_neighbours])
def test_a_decoder_becomes_a_few_operators_and_takes_any_padding(turn, path):
    model = Decoder(Variant(turn))
    file, notes = as_decoder(model, path)
    assert [file.operators[name] for name in (GQA, SKIP, "MatMulNBits", ROTARY, "Softmax")] == [1, 1, 3, 0, 0]
    assert "Not fused" not in notes and worst_with_padding(model, file) > 100


def test_a_sliding_window(path):
    file, _ = as_decoder(Decoder(Variant(sees=lambda queries, keys: (keys <= queries) & (keys > queries - 8))), path)
    nodes = [node for node in ir.from_proto(file.proto).graph.all_nodes() if node.op_type == GQA]
    assert {node.attributes.get_int("local_window_size") for node in nodes} == {8}


@pytest.mark.parametrize(
    "variant, counts, reason",
    [
        (Variant(unequal_halves), [1, 0], "may have different angles"),
        (Variant(place=lambda positions, _: positions.clamp(max=20)), [1, 2], "not follow from the position alone"),
        (
            Variant(sees=lambda queries, keys: (keys <= queries) & (keys // 12 == queries // 12)),
            [0, 2],
            "mask is not causal",
        ),
        (Variant(sees=lambda queries, keys: (keys <= queries) | (keys < 2)), [0, 2], "mask is not causal"),
        (Variant(place=lambda positions, past: positions * 0 + past), [0, 2], "positions that count padding"),
    ],
)
def test_what_does_not_match_stays_correct_and_says_why(variant, counts, reason, path):
    model = Decoder(variant)
    file, notes = as_decoder(model, path)
    assert [file.operators[GQA], file.operators[ROTARY]] == counts and reason in notes
    assert worst_with_padding(model, file) > 100


def test_plain_export_keeps_the_layout_of_the_cache(path):
    model, example = Decoder(Variant()), tuple(inputs(2, 3, 4).values())
    with torch_onnx_q.options(target="onnxruntime"):
        torch_onnx_q.export(model, example, path, verbose=False, verify=True)
        assert "export_pretrained() uses it" in " ".join(torch_onnx_q.analyze(model, example).notes)
    file = File(path, model)
    assert [file.operators[name] for name in (GQA, ROTARY, SKIP)] == [0, 2, 1] and file.db(*example) > 100


def gated(quantize):
    return quantize(Net(lambda m, x: F.silu(m.gate(x)) * m.up(x), gate=nn.Linear(64, 48), up=nn.Linear(64, 48)).eval())


def in_groups(model, groups=(32, 32)):
    for name, size in zip(("gate", "up"), groups):
        ao.quantize_(
            model, ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(size)), lambda _, path, name=name: path == name
        )
    return model


@pytest.mark.parametrize(
    "quantize, kernel", [(in_groups, "MatMulNBits"), (torch.ao.quantization.quantize_dynamic, "MatMulInteger")]
)
def test_joined_layers_are_verified_one_by_one(quantize, kernel, path):
    model = gated(quantize)
    file = kept(model, noise(3, 64), 90, "onnxruntime")
    assert file.operators[kernel] == 1 and [layer.module for layer in file.verified.layers] == ["gate", "up"]
    other = Net(model.function, gate=model.gate, up=gated(quantize).up).eval()
    result = torch_onnx_q.verify(other, file.proto, [noise(3, 64)(0)])
    assert not result.ok and result.first_divergence.module == "up"


def test_layers_with_other_groups_are_not_joined():
    file = kept(gated(lambda model: in_groups(model, (32, 16))), noise(3, 64), 100, "onnxruntime")
    assert file.operators["MatMulNBits"] == 2 and any("size of their groups" in note for note in file.notes)


@pytest.mark.parametrize(
    "norm, fused",
    [
        (lambda m, x: x * (x.pow(2).mean(-1, keepdim=True) + 1e-6).pow(-0.5), 1),
        (lambda m, x: x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * (1 + m.layer.bias), 1),
        (lambda m, x: F.rms_norm(x, [64], m.layer.bias, 1e-6), 1),
        (lambda m, x: x * torch.rsqrt(x.pow(2).mean(1, keepdim=True) + 1e-6), 0),
        (lambda m, x: x.sin() * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6), 0),
    ],
)
def test_spellings_of_the_norm(norm, fused):
    model = torch.ao.quantization.quantize_dynamic(
        Net(lambda m, x: m.last(norm(m, x + x.cos())), layer=nn.LayerNorm(64), last=nn.Linear(64, 8)).eval()
    )
    model.layer.bias.data = torch.randn(64)
    file = kept(model, noise(2, 5, 64), 35, "onnxruntime")
    assert file.operators[SKIP] == fused and any("Not fused: an RMSNorm" in note for note in file.notes) == (not fused)


def test_a_float32_norm_of_a_float16_sum_is_not_rounded():
    def norm(m, x):
        total = (m.gate(x) + x[..., :48]).float()
        return total * torch.rsqrt(total.pow(2).mean(-1, keepdim=True) + 1e-6) * (m.up.bias.float() * 1e7)

    layers = in_groups(gated(lambda model: model.half()))
    file = kept(
        Net(norm, gate=layers.gate, up=layers.up).eval(), noise(2, 5, 64, dtype=torch.float16), 50, "onnxruntime"
    )
    assert not file.operators[SKIP] and not file.kernels["ReduceMean"]


def test_a_rotary_embedding_of_no_tokens():
    def turned(m, x):
        return by_halves(m.gate(x).unflatten(-1, (3, 16)).transpose(1, 2), x[:, None, :, :8])

    file = kept(Net(turned, gate=gated(in_groups).gate).eval(), noise(2, 5, 64), 100, "onnxruntime", dynamic=(0, 1))
    assert file.operators[ROTARY] == 1 and file(torch.ones(2, 0, 64))[0].shape == (2, 3, 0, 16)
