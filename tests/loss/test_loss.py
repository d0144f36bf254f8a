"""The loss of a single file against a float model. The judge of each figure is PyTorch."""

import copy
import json
from xml.etree import ElementTree

import pytest
import torch
from torch import nn
from torch.nn import functional
from torchao import quantization as ao

import torch_onnx_q
from support import Net, archived, dynamic, static
from torch_onnx_q._cli import main
from torch_onnx_q._loss import LayerLoss, Loss
from torch_onnx_q._loss._measures import of_words
from torch_onnx_q._loss._plot import bar_chart

X = torch.randn(40, 32, generator=torch.Generator().manual_seed(0))


def network(outputs=10):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, outputs)).eval()


def with_bits(model, **bits):
    model = copy.deepcopy(model)
    for name, count in bits.items():
        ao.quantize_(model.get_submodule(name[1:]), ao.IntxWeightOnlyConfig(getattr(torch, f"int{count}")))
    return model


def verified(model, reference, *inputs):
    program = torch_onnx_q.export(model, inputs, verbose=False)
    return torch_onnx_q.verify(model, program, [inputs], reference=reference)


@torch.no_grad()
def test_a_matrix_gets_its_cosine_and_its_top_class_and_the_narrow_layer_ranks_first():
    reference = network()
    model = with_bits(reference, _0=8, _2=2, _4=8)
    result = verified(model, reference, X)
    cosine, loss = functional.cosine_similarity(reference(X), model(X)), result.loss
    assert result.ok and loss.is_large and loss.kl_divergence is None
    assert (loss.mean_cosine, loss.lowest_cosine) == pytest.approx(
        (cosine.mean().item(), cosine.min().item()), abs=1e-5
    )
    assert loss.top1_agreement == pytest.approx((reference(X).argmax(1) == model(X).argmax(1)).float().mean().item())
    assert loss.to_keep == ["2"] and len(loss.layers) == 3 and loss.layers[0].share > 0.99
    assert "random ones show no real loss" in str(result) and "| 2 |" in result.to_markdown()
    assert json.loads(result.to_json())["loss"]["layers"][0]["module"] == "2"


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(50, 32), nn.Linear(32, 50)

    def forward(self, tokens, mask):
        return self.head((self.table(tokens) * mask[..., None]).cumsum(1))


@torch.no_grad()
def test_a_decoder_gets_its_divergence_and_perplexity_without_the_padding():
    torch.manual_seed(0)
    reference, tokens = Decoder().eval(), torch.randint(50, (1, 12))
    model, inputs = with_bits(reference, _head=3), (tokens, (torch.arange(12) < 9).long()[None])
    loss = verified(model, reference, *inputs).loss
    own, other = (each(*inputs)[0, :8].log_softmax(1) for each in (reference, model))
    assert loss.kl_divergence == pytest.approx(
        functional.kl_div(other, own, log_target=True, reduction="batchmean").item(), 1e-3
    )
    perplexities = [functional.nll_loss(each, tokens[0, 1:9]).exp().item() for each in (own, other)]
    assert [loss.float_perplexity, loss.perplexity] == pytest.approx(perplexities, 1e-3)


@torch.no_grad()
def test_one_number_gets_its_error_and_not_a_top_class():
    model = dynamic(reference := network(1))
    loss = verified(model, reference, X).loss
    assert loss.score_error == pytest.approx((model(X) - reference(X)).square().mean().sqrt().item(), 0.05)
    assert loss.top1_agreement is None and not loss.is_large and len(loss.layers) == 3


def test_static_layers_have_a_loss_and_no_ranking():
    model = static(copy.deepcopy(reference := network()), X)
    loss = verified(model, reference, X).loss
    assert 0.9 < loss.lowest_cosine < 1 and loss.layers == []


@pytest.mark.parametrize(
    ("reference", "cause"), [(network(7), "no float output of one shape"), (nn.Linear(5, 5), "fails")]
)
def test_another_model_is_no_reference(reference, cause):
    with pytest.raises(torch_onnx_q.ExportError, match=cause):
        verified(dynamic(network()), reference, X)


def test_the_command_takes_a_reference(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    archived(network(), (X,)).save("float.pt")
    archived(dynamic(network()), (X,)).save("model.pt")
    assert main(["export", "model.pt", "--input", "x:40,32"]) == 0
    assert main(["verify", "model.pt", "model.onnx", "--input", "x:40,32", "--reference", "float.pt"]) == 0
    assert "mean cosine 0.99" in capsys.readouterr().out
    assert main(["export", "float.pt", "--input", "x:40,32", "--quantize", "int8"]) == 2
    assert "Quantize this model in PyTorch" in capsys.readouterr().err


def test_words_are_counted_without_case_and_punctuation():
    loss = Loss.of(of_words("The cat sat, on a mat.", "the hat sat on mat today"), "one sound")
    assert (loss.differing_words, loss.words) == (3, 6) and loss.is_large


def test_a_layers_name_stays_text():
    loss = Loss("two texts", 0.1, 0.9, layers=[LayerLoss("<b>\x1b[2J|", 0.7), LayerLoss("other", 0.3)])
    assert "<b>" not in loss.to_markdown() and "\x1b" not in str(loss)
    chart = ElementTree.fromstring(bar_chart(loss.layers))
    assert [each.text for each in chart if each.text] == ["<b>\\x1b[2J|", "70.0%", "other", "30.0%"]


def test_words_are_found_in_any_script():
    assert Loss.of(of_words("नमस्ते दुनिया", "नमस्ता दुनिया"), "").differing_words == 1
    loss = Loss.of(of_words("今天天气很好。", "今天天气不好"), "")
    assert (loss.differing_words, loss.words) == (1, 6)


@torch.no_grad()
def test_each_output_is_measured_and_a_segmentation_by_its_pixels():
    def outputs(m, x):
        return {"pred_boxes": m.boxes(x)[None], "logits": m.classes(x).reshape(1, 40, 2, 5)}

    reference = Net(outputs, boxes=network(), classes=network()).eval()
    model = with_bits(reference, _boxes=2, _classes=3)
    loss, (own, other) = verified(model, reference, X).loss, (each(X) for each in (reference, model))
    assert loss.top1_agreement == pytest.approx(
        (own["logits"].argmax(1) == other["logits"].argmax(1)).float().mean().item()
    )
    cosine = functional.cosine_similarity(own["pred_boxes"].flatten(), other["pred_boxes"].flatten(), 0)
    assert loss.lowest_cosine == pytest.approx(cosine.item(), abs=1e-5)


def test_few_equal_classes_are_a_large_loss_whatever_the_cosine():
    assert Loss("", top1_agreement=0.44, mean_cosine=0.999, lowest_cosine=0.999).is_large
