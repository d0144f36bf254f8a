"""Folders that give one vector for a text or a picture. The judges are sentence-transformers and transformers."""

import json

import numpy as np
import onnxruntime
import pytest
import torch
from test_quantizing import TEXTS, published

import torch_onnx_q
from architectures import decoder, int4
from folders import SMALL, pretrained, size
from measuring import sqnr
from torch_onnx_q._cli import main
from vision_language import letters

pytestmark = pytest.mark.libraries
SENTENCES = [*TEXTS, "Hi"]


def sentence_transformer(folder, mode, side="right", **pooling):
    import transformers
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    torch.manual_seed(0)
    bert = transformers.BertModel(transformers.BertConfig(vocab_size=288, **SMALL))
    first, pool = modules.Transformer(str(published(bert, folder))), modules.Pooling(64, mode, **pooling)
    first.tokenizer.padding_side = side
    stages = [first, pool, modules.Dense(pool.get_embedding_dimension(), 8), modules.Normalize()]
    return SentenceTransformer(modules=stages, device="cpu")


def run(file, output, inputs):
    session = onnxruntime.InferenceSession(file)
    return session.run([output], {each.name: np.asarray(inputs[each.name]) for each in session.get_inputs()})[0]


def vectors(folder, tokenizer, texts):
    inputs = tokenizer(texts, padding=True, return_token_type_ids=True, return_tensors="np")
    return run(folder / "onnx" / "model.onnx", "sentence_embedding", inputs)


@pytest.mark.parametrize("side", ["left", "right"])
def test_each_pooling_and_the_later_stages_are_in_the_file(side, tmp_path):
    modes = ("lasttoken", "cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean")
    model = sentence_transformer(tmp_path / "float", modes, side)
    int4(model[0].auto_model)
    pretrained(model, tmp_path / "out", "onnx")
    assert sqnr(model.encode(SENTENCES), vectors(tmp_path / "out", model.tokenizer, SENTENCES)) > 100


def test_a_quantized_vector_does_not_depend_on_its_batch_and_its_cosine_is_the_loss(tmp_path):
    model = sentence_transformer(tmp_path / "bert", "mean")
    model.save(str(tmp_path / "float"))
    flags = {"word_embedding_dimension": 64, "pooling_mode_cls_token": False, "pooling_mode_mean_tokens": True}
    (tmp_path / "float" / "1_Pooling" / "config.json").write_text(json.dumps(flags))  # As older releases wrote it.
    loss = pretrained(tmp_path / "float", tmp_path / "out", "onnx", quantize="int8", samples=SENTENCES).loss
    together = vectors(tmp_path / "out", model.tokenizer, SENTENCES)
    alone = np.concatenate([vectors(tmp_path / "out", model.tokenizer, [text]) for text in SENTENCES])
    assert sqnr(alone, together) > 100
    assert loss.lowest_cosine == pytest.approx((model.encode(SENTENCES) * alone).sum(1).min(), abs=1e-6)
    assert main(["verify", str(tmp_path / "float"), str(tmp_path / "out")]) == 0


def test_a_language_model_that_pools_is_an_encoder(tmp_path):
    from sentence_transformers import SentenceTransformer

    folder = published(decoder(vocab_size=288, initializer_range=0.05), tmp_path / "float")
    paths = {"Transformer": "", "Pooling": "1_Pooling"}
    stages = [
        {"idx": n, "name": str(n), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for n, (kind, path) in enumerate(paths.items())
    ]
    (folder / "modules.json").write_text(json.dumps(stages))
    (folder / "1_Pooling").mkdir()
    settings = {"word_embedding_dimension": 64, "pooling_mode_lasttoken": True}
    (folder / "1_Pooling" / "config.json").write_text(json.dumps(settings))
    pretrained(folder, tmp_path / "out", quantize="int8")
    assert (
        sqnr(SentenceTransformer(str(folder)).encode(SENTENCES), vectors(tmp_path / "out", letters(), SENTENCES)) > 25
    )


def test_a_pooling_that_needs_the_prompt_is_left_out_by_name(tmp_path):
    model = sentence_transformer(tmp_path / "float", "mean", include_prompt=False)
    int4(model[0].auto_model)
    with pytest.warns(torch_onnx_q.ExportWarning, match="no sentence_embedding, since its pooling leaves out a prompt"):
        pretrained(model, tmp_path / "out")
    outputs = onnxruntime.InferenceSession(tmp_path / "out" / "onnx" / "model.onnx").get_outputs()
    assert "sentence_embedding" not in [each.name for each in outputs]


@torch.no_grad()
@pytest.mark.parametrize("kind", ["clip", "siglip"])
def test_an_encoder_of_both_gets_a_graph_for_each_and_stores_its_weights_once(kind, tmp_path):
    import transformers

    torch.manual_seed(0)
    sizes = SMALL | {"intermediate_size": 2048}
    text, vision = sizes | {"vocab_size": 288, "eos_token_id": 1}, sizes | {"image_size": 32, "patch_size": 8}
    model = transformers.AutoModel.from_config(
        transformers.AutoConfig.for_model(kind, text_config=text, vision_config=vision)
    )
    published(model.eval(), source := tmp_path / "float")
    transformers.SiglipImageProcessor(size={"height": 32, "width": 32}).save_pretrained(source)
    loss = pretrained(source, out := tmp_path / "out", "onnx", quantize="int8").loss
    assert loss.samples == "4 built-in pictures and 8 built-in texts" and loss.lowest_cosine > 0.99
    assert size(out / "onnx") < 0.45 * size(source, "*.safetensors")

    texts, pixels = (
        letters()([f"{text}<eos>" for text in TEXTS], padding=True, return_tensors="pt"),
        torch.randn(3, 3, 32, 32),
    )
    inputs = {**texts, "pixel_values": pixels}
    expected = model.get_text_features(**texts).pooler_output, model.get_image_features(pixels).pooler_output
    for name, output, vector in zip(("text", "vision"), ("text_embeds", "image_embeds"), expected):
        actual = run(out / "onnx" / f"{name}_model.onnx", output, inputs)
        assert sqnr(vector.numpy(), actual) > 25
        assert (
            sqnr(
                actual / np.linalg.norm(actual, axis=1, keepdims=True), run(out / "onnx" / "model.onnx", output, inputs)
            )
            > 100
        )
    assert main(["verify", str(source), str(out)]) == 0
