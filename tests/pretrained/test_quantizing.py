"""From a float checkpoint to a quantized folder. The judges are torchao and the float model in PyTorch."""

import io
import json
import shutil

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch.nn import functional

import checkpoints
import torch_onnx_q
from architectures import SIZES, decoder
from folders import SMALL, agreement, pretrained, quantized_folder, size
from torch_onnx_q._cli import main
from vision_language import letters, model_of, processor_of

pytestmark = [pytest.mark.libraries, pytest.mark.filterwarnings("ignore:The file loses very much")]
TEXTS = ["The cat sat on the mat.", "Rain fell all night long."]
FOUR_BLOCKS = {"num_hidden_layers": 4, "intermediate_size": 128, "vocab_size": 288, "initializer_range": 0.05}


def published(model, folder):
    model.save_pretrained(folder)
    letters().save_pretrained(folder)
    return folder


def recipe(folder):
    settings = json.loads((folder / "quantization_recipe.json").read_text())["settings"]
    return {layer: each["bits"] for each in settings for layer in each["layers"]}


@torch.no_grad()
@pytest.mark.parametrize("target", ["onnx", "onnxruntime"])
def test_the_file_is_what_the_printed_settings_give_and_the_loss_is_against_float(target, tmp_path, capsys):
    from torchao import quantization as ao

    model = decoder(tie_word_embeddings=True, **FOUR_BLOCKS)
    before = {name: (tensor, tensor.clone()) for name, tensor in model.named_parameters()}
    with torch_onnx_q.options(target=target):
        result = torch_onnx_q.export_pretrained(model, tmp_path, quantize="int4", samples=TEXTS, tokenizer=letters())
    assert all(before[name][0] is x and before[name][1].equal(x) for name, x in model.named_parameters())

    lines = capsys.readouterr().out.splitlines()
    settings = (eval(x.split("torchao's ")[1].split(" for ")[0], {"torch": torch, **vars(ao)}) for x in lines[:3])
    narrow, wide, widening = settings
    twin = decoder(tie_word_embeddings=True, **FOUR_BLOCKS)
    for path, layer in twin.named_modules():
        if isinstance(layer, torch.nn.Linear):
            usual = widening if path.endswith(("gate_proj", "up_proj")) else narrow
            ao.quantize_(layer, wide if path == "lm_head" or ".3." in path else usual)
    twin.model.embed_tokens.weight = twin.lm_head.weight
    assert result.ok and agreement(tmp_path, twin) > 100
    stored = onnx.load(tmp_path / "model.onnx").graph.initializer
    assert [each.data_type for each in stored if np.prod(each.dims) == 288 * 64] in ([2], [3])  # Once, in 8 bits.

    tokens = [letters()(text, return_tensors="pt").input_ids for text in TEXTS]
    own, other = (torch.cat([each(x).logits[0, :-1] for x in tokens]).log_softmax(1) for each in (model, twin))
    following, loss = torch.cat([x[0, 1:] for x in tokens]), result.loss
    assert loss.kl_divergence == pytest.approx(
        functional.kl_div(other, own, log_target=True, reduction="batchmean").item(), 1e-2
    )
    assert loss.top1_agreement == pytest.approx((own.argmax(1) == other.argmax(1)).float().mean().item())
    assert loss.perplexity == pytest.approx(functional.nll_loss(other, following).exp().item(), 1e-3)
    assert loss.float_perplexity == pytest.approx(functional.nll_loss(own, following).exp().item(), 1e-3)
    assert any("Loss against the float model, on 2 texts of your 2: KL" in line for line in lines)


def test_the_command_ranks_layers_keeps_them_verifies_the_folder_and_chats(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    model = decoder(dtype=torch.bfloat16, **FOUR_BLOCKS | {"vocab_size": 4096})
    model.model.layers[1].mlp.down_proj.weight.data[:, ::16] *= 30  # Outliers, which leave few levels to the rest.
    model.model.layers[1].mlp.up_proj.weight.data[::16] = 0
    published(model, "float")
    (tmp_path / "texts.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in TEXTS))
    command = ["export", "float", "-o", "out", "--quantize", "int4", "--samples", "texts.jsonl", "--json"]
    assert main([*command, "--report", "reports"]) == 0
    first = json.loads(capsys.readouterr().out)
    (plot,) = (tmp_path / "reports").glob("*.svg")
    report = (tmp_path / first["report"]).read_text()
    assert "--keep model.layers.1.mlp.down_proj" in report and f"({plot.name})" in report

    assert main([*command, "--keep", "1.mlp.down_proj", "--keep", "lm_head"]) == 0
    second = json.loads(capsys.readouterr().out)["loss"]
    assert second["kl_divergence"] < first["loss"]["kl_divergence"] / 2
    bits = recipe(tmp_path / "out")
    assert (bits["model.layers.1.mlp.down_proj"], bits["model.layers.0.mlp.down_proj"]) == (
        8,
        4,
    ) and "lm_head" not in bits

    assert main(["verify", "float", "out", "--samples", "texts.jsonl", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["loss"] == second
    published(decoder(**FOUR_BLOCKS), "other")
    assert main(["export", "other", "-o", "out", "--quantize", "int8", "--target", "onnxruntime"]) == 0
    assert "8 built-in texts" in capsys.readouterr().out
    monkeypatch.setattr("sys.stdin", io.StringIO("Hello\n"))
    assert main(["chat", "out", "--max-tokens", "3"]) == 0 and "\x1b" not in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["float"], "--quantize int4"),
        (["quantized", "--quantize", "int4"], "quantized already"),
        (["quantized", "--samples", "float/config.json"], "--reference"),
        (["float", "--keep", "lm_head"], "--keep names layers for --quantize"),
        (["float", "--quantize", "int4", "--keep", "lm_haed"], "nearest is 'lm_head'"),
        (["float", "--quantize", "int4", "--samples", "none.txt"], "no samples at"),
        (["float", "--quantize", "int4", "--samples", "float/config.json"], "Give it texts"),
    ],
)
def test_a_refusal_names_the_next_step(arguments, cause, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    published(decoder(), "float")
    shutil.copytree(quantized_folder(), "quantized")
    assert main(["export", *arguments, "-o", "out"]) == 2
    assert cause in capsys.readouterr().err and not (tmp_path / "out").exists()


def test_a_float_checkpoint_with_scales_that_nothing_reads_is_refused(tmp_path):
    model = decoder()
    model.lm_head.register_buffer("weight_scale", torch.ones(1))
    with pytest.raises(torch_onnx_q.ExportError, match="does not read"):
        pretrained(published(model, tmp_path / "float"), tmp_path / "out", quantize="int8")


def test_a_model_that_was_quantized_elsewhere_takes_a_reference(tmp_path):
    model, reference = checkpoints.compressed_tensors("W4A16"), checkpoints.llama()
    checkpoints.add_a_tokenizer(model.name_or_path)
    words = type(letters()).__mro__[1].from_pretrained(model.name_or_path)
    words.backend_tokenizer.pre_tokenizer = letters().backend_tokenizer.pre_tokenizer
    settings = {"report": True, "artifacts_dir": tmp_path / "reports", "tokenizer": words}
    loss = pretrained(model, tmp_path / "out", reference=reference, samples=["5,17,33,8"], **settings).loss
    assert 0 < loss.kl_divergence < 1 and len(loss.layers) == 7


def test_a_large_loss_is_a_warning_and_no_tokenizer_means_no_figure(tmp_path):
    model = decoder(**FOUR_BLOCKS | {"initializer_range": 1.0})
    with pytest.warns(torch_onnx_q.ExportWarning, match="loses very much"):
        assert pretrained(model, tmp_path, quantize="int4", samples=TEXTS, tokenizer=letters()).ok
    with pytest.warns(torch_onnx_q.ExportWarning, match="not measured. The model has no tokenizer"):
        assert pretrained(model, tmp_path, quantize="int4").loss is None


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("mixtral", {"num_local_experts": 16}),
        ("gpt_oss", {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 16}),
        ("gpt2", {"num_key_value_heads": None}),
        ("falcon", {"num_key_value_heads": None}),
    ],
)
def test_experts_and_other_kinds_of_linear_layer_are_covered(kind, settings, bits, tmp_path):
    import transformers

    torch.manual_seed(0)
    fields = {name: value for name, value in (SIZES | FOUR_BLOCKS | settings).items() if value is not None}
    config = transformers.AutoConfig.for_model(kind, **fields | {"num_hidden_layers": 1})
    model = transformers.AutoModelForCausalLM.from_config(config)
    loss = pretrained(model, tmp_path, quantize=f"int{bits}", samples=TEXTS, tokenizer=letters()).loss
    assert loss.kl_divergence < (0.02 if bits == 4 else 0.002)
    assert size(tmp_path, "*.data") < model.num_parameters() * (1.1 if bits == 4 else 1.4)
    assert not any(layer.endswith(("router", "mlp.gate")) for layer in recipe(tmp_path))


@pytest.mark.parametrize("kind", ["idefics3", "qwen3_vl"])
def test_a_model_that_sees_keeps_8_bits_in_its_tower_and_is_measured_on_pictures(kind, tmp_path):
    import PIL.Image

    (samples := tmp_path / "samples").mkdir()
    PIL.Image.effect_mandelbrot((90, 70), (-2, -1, 1, 1), 20).save(samples / "set.png")
    (samples / "notes.txt").write_text(TEXTS[0])
    settings = {"quantize": "int4", "samples": samples, "tokenizer": processor_of(kind)}
    loss = pretrained(model_of(kind), tmp_path / "out", **settings).loss
    bits = recipe(tmp_path / "out")
    assert {count for layer, count in bits.items() if ".vis" in layer} == {8} and 4 in bits.values()
    assert loss.samples == "1 text and 1 picture of your 2" and 0 < loss.kl_divergence < 0.2


def test_the_tied_table_of_a_model_that_sees_is_stored_once(tmp_path):
    settings = {"quantize": "int8", "samples": TEXTS, "tokenizer": processor_of("gemma3")}
    assert pretrained(model_of("gemma3"), tmp_path, "onnxruntime", **settings).ok
    stored = onnx.load(tmp_path / "embedding.onnx", load_external_data=False).graph.initializer
    assert [each.external_data[0].value for each in stored if each.dims == [288, 64]] == ["model.onnx.data"]


def test_an_encoder_decoder_is_measured_along_the_float_models_answer(tmp_path):
    import transformers

    torch.manual_seed(0)
    sizes = {"vocab_size": 288, "d_model": 64, "d_ff": 64, "d_kv": 32, "num_layers": 1, "num_heads": 2}
    model = transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes, decoder_start_token_id=0))
    settings = {"samples": TEXTS, "tokenizer": letters(), "report": True, "artifacts_dir": tmp_path / "reports"}
    loss = pretrained(model, tmp_path / "out", quantize="int8", **settings).loss
    assert 0 < loss.kl_divergence < 0.01 and loss.perplexity is None and len(loss.layers) > 10


def test_a_classifier_keeps_its_last_layer_in_float_and_runs_on_integer_kernels(tmp_path):
    import transformers

    model = transformers.BertForSequenceClassification(transformers.BertConfig(vocab_size=288, **SMALL))
    result = pretrained(model, tmp_path, "onnx", quantize="int8", tokenizer=(tokenizer := letters()))
    assert tokenizer.backend_tokenizer.truncation is None
    assert result.loss.top1_agreement == 1 and result.loss.mean_cosine is None
    assert "classifier" not in recipe(tmp_path) and result.integer_kernels == result.quantized_kernels == 7
    session = onnxruntime.InferenceSession(tmp_path / "onnx" / "model.onnx")
    assert [value.name for value in session.get_outputs()] == ["logits"]


def test_much_that_stays_float_is_named(tmp_path):
    model = decoder(vocab_size=20_000)
    with pytest.warns(torch_onnx_q.ExportWarning, match="4.% of the weights stay float, such as 'lm_head.weight'"):
        pretrained(model, tmp_path, quantize="int8", keep="lm_head", samples=["Hi there"], tokenizer=letters())
