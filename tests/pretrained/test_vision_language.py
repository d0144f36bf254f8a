"""Models that see. The judge is the whole model in PyTorch, on what its own processor makes, with no cache."""

import functools
import json
import pathlib
import re

import numpy as np
import pytest
import torch
from chatting import Chat

import torch_onnx_q
from architectures import int4
from folders import pretrained, size
from measuring import sqnr
from support import File
from vision_language import CONFIGS, WITH_ONE_PICTURE, model_of, picture, processed, processor_of, text_with

pytestmark = pytest.mark.libraries


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    @functools.cache
    def export(kind, target="onnxruntime"):
        model, processor, folder = model_of(kind), processor_of(kind), tmp_path_factory.mktemp(kind)
        int4(model.get_decoder())
        pretrained(model, folder, target, tokenizer=processor)
        return model, processor, folder

    return export


def said(chat, inputs):
    arrays = {name: value.numpy() for name, value in inputs.items()}
    return chat.say(arrays["input_ids"], arrays["attention_mask"], arrays if "pixel_values" in arrays else None)


def whole(model, inputs, later=()):
    ends = {"input_ids": later, "attention_mask": [1] * len(later)}
    ends |= {"token_type_ids": [1] * len(later)} if model.config.model_type == "paligemma" else {}
    longer = {
        name: torch.tensor([[*inputs[name][0], *ends.get(name, [0] * len(later))]])
        for name in ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids")
        if name in inputs
    }
    with torch.no_grad():
        return model(**{**inputs, **longer, "labels": None}, use_cache=False).logits[0, -1].numpy()


ROWS = [[(40, 100), (16, 16), (90, 33)], [], [(64, 48)]]
CASES = [*((kind, "onnxruntime") for kind in CONFIGS), ("qwen3_vl", "onnx")]


@pytest.mark.parametrize(("kind", "target"), CASES)
def test_each_row_with_any_pictures_is_its_prompt_alone(exported, kind, target):
    model, processor, folder = exported(kind, target)
    for rows, side in ((ROWS, "left"), (ROWS, "right"), ([[]], "left")):
        chat = Chat(folder, len(rows))
        steps = [
            said(chat, processed(kind, processor, *rows, side=side)),
            *(chat.say([[n]] * len(rows)) for n in (50, 60)),
        ]
        for number, row in enumerate(rows):
            alone = processed(kind, processor, row)
            assert min(sqnr(whole(model, alone, [50, 60][:n]), step[number]) for n, step in enumerate(steps)) > 80
    decoder = File(folder / "model.onnx").operators
    fused = {"gemma3": 3, "qwen3_5": 1, "molmo2": 0}.get(kind, 2) * (target == "onnxruntime")
    assert (decoder["GroupQueryAttention"], File(folder / "vision.onnx").operators["Loop"]) == (fused, 1)
    assert (decoder["MatMulNBits"] >= 8) == (target == "onnxruntime")
    assert sum(tensor.dtype == np.uint8 for tensor in File(folder / "model.onnx").tensors.values()) >= 8


@pytest.mark.parametrize("target", ["onnx", "onnxruntime"])
@pytest.mark.parametrize("kind", WITH_ONE_PICTURE)
def test_padded_questions_about_one_picture_each(exported, kind, target):
    model, processor, folder = exported(kind, target)
    texts, pictures = ["What is this?", "Say."], [picture(40, 100), picture(64, 48)]
    chat = Chat(folder, 2)
    steps = [
        said(chat, processor(text=texts, images=pictures, padding=True, return_tensors="pt")),
        chat.say([[50]] * 2),
    ]
    for row, (text, image) in enumerate(zip(texts, pictures)):
        alone = processor(text=[text], images=[image], return_tensors="pt")
        assert min(sqnr(whole(model, alone, [50][:n]), step[row]) for n, step in enumerate(steps)) > 80
    assert File(folder / "model.onnx").operators["GroupQueryAttention"] == 2 * (
        kind == "blip-2" and target == "onnxruntime"
    )


def test_a_prefix_needs_no_picture(exported):
    model, _, folder = exported("paligemma")
    tokens, chat = torch.tensor([[25, 17, 33, 28]]), Chat(folder)
    inputs = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "token_type_ids": tokens * 0}
    assert sqnr(whole(model, inputs), said(chat, inputs)[0]) > 80
    assert sqnr(whole(model, inputs, [50, 60]), chat.say([[50, 60]])[0]) > 80


def test_the_loss_on_a_text_lets_no_token_see_ahead(tmp_path):
    settings = {"tokenizer": processor_of("paligemma"), "samples": ["The cat sat on the mat."]}
    assert pretrained(model_of("paligemma"), tmp_path, "onnx", quantize="int8", **settings).loss.kl_divergence < 1e-3


def test_fused_attention_stops_on_a_later_picture_that_attends_ahead(exported):
    _, processor, folder = exported("gemma3")
    said(chat := Chat(folder), inputs := processed("gemma3", processor, [(40, 100), (20, 20)]))
    assert chat.state["past_key_values.0.key"].shape[2] == 300 < chat.state["past_key_values.1.key"].shape[2]
    with pytest.raises(Exception, match="a picture must come in the first call"):
        said(chat, inputs)


@pytest.mark.parametrize(("kind", "target"), [("gemma3", "onnx"), ("qwen3_vl", "onnxruntime")])
def test_a_later_turn_may_bring_a_picture(exported, kind, target):
    model, processor, folder = exported(kind, target)
    chat, turns = Chat(folder), [processed(kind, processor, [sides]) for sides in ((40, 100), (64, 48))]
    logits = [said(chat, turn) for turn in turns][-1]
    both = {
        name: torch.cat([turn[name] for turn in turns], 0 if "pixel" in name or "grid" in name else 1)
        for name in turns[0]
    }
    assert sqnr(whole(model, both), logits[0]) > 80


@pytest.mark.parametrize("kind", ["gemma3", "mistral3", "qwen2_5_vl", "qwen3_vl", "qwen3_5"])
@pytest.mark.parametrize("sizes", [[], [(64, 64)], [(32, 48), (48, 64)]], ids=len)
def test_genai_runs_it_with_its_own_processor(exported, kind, sizes, tmp_path):
    import onnxruntime_genai as genai

    reference, processor, folder = exported(kind)
    for number, sides in enumerate(sizes):
        picture(*sides).save(tmp_path / f"{number}.png")
    images = genai.Images.open(*map(str, sorted(tmp_path.iterdir()))) if sizes else None
    model = genai.Model(str(folder))
    given = model.create_multimodal_processor()(text_with(kind, len(sizes)), images=images)
    if kind == "gemma3" and len(sizes) > 1:  # Its processor counts the tokens of one picture only.
        given["num_image_tokens"] = np.array([256 * len(sizes)])
    generator = genai.Generator(model, genai.GeneratorParams(model))
    generator.set_inputs(given)
    inputs, logits = processed(kind, processor, sizes), []
    assert generator.get_sequence(0).tolist() == inputs["input_ids"][0].tolist()
    for _ in range(3):
        generator.generate_next_token()
        logits.append(generator.get_output("logits")[0, -1].copy())
    tokens = generator.get_sequence(0)[-3:].tolist()
    needed = 35 if kind == "gemma3" and len(sizes) > 1 else 80  # Only these are resized, which rounds in another way.
    assert min(sqnr(whole(reference, inputs, tokens[:n]), each) for n, each in enumerate(logits)) > needed


@pytest.mark.parametrize("kind", ["idefics3", "qwen3_5"])
def test_the_manuals_loop_gives_pytorchs_tokens(exported, kind, tmp_path, monkeypatch):
    model, processor, folder = exported(kind)
    (tmp_path / "out").symlink_to(folder)
    monkeypatch.chdir(tmp_path)
    manual = (pathlib.Path(__file__).parents[2] / "docs/pretrained.md").read_text(encoding="utf-8")
    names = {"prompt": text_with(kind, 1), "pictures": [picture(40, 100)]}
    exec(re.search(r"^```py\n(.*?)^```", manual, re.S | re.M)[1], names)
    expected = model.generate(**processed(kind, processor, [(40, 100)]), max_new_tokens=20, do_sample=False)
    assert names["tokens"] == expected[0, -len(names["tokens"]) :].tolist()


def test_the_files_stop_on_inputs_that_do_not_belong_together(exported):
    _, processor, folder = exported("qwen3_vl")
    inputs = processed("qwen3_vl", processor, [(40, 100), (64, 48)])
    for name, cause in (("image_grid_thw", "cannot be reshaped"), ("input_ids", "one row of image_features")):
        shorter = inputs[name][:1] if name == "image_grid_thw" else inputs[name][:, :9]
        with pytest.raises(Exception, match=cause):
            said(Chat(folder), {**inputs, name: shorter})


def test_a_checkpoint_brings_its_processor_and_its_folder_verifies_again(tmp_path):
    import transformers
    from torchao import quantization as ao

    from torch_onnx_q._cli import main

    model_of("mistral3").save_pretrained(tmp_path / "float")
    settings = transformers.TorchAoConfig(ao.Int8WeightOnlyConfig(version=2))
    model = transformers.AutoModelForImageTextToText.from_pretrained(tmp_path / "float", quantization_config=settings)
    for part in (model, processor_of("mistral3")):
        part.save_pretrained(tmp_path / "int8")
    pretrained(tmp_path / "int8", tmp_path / "out")
    assert type(transformers.AutoProcessor.from_pretrained(tmp_path / "out")) is transformers.PixtralProcessor
    assert json.loads((tmp_path / "out/genai_config.json").read_text())["model"]["type"] == "mistral3"
    assert sum(tensor.dtype == np.int8 for tensor in File(tmp_path / "out/vision.onnx").tensors.values()) == 10
    assert model.lm_head.weight is model.get_input_embeddings().weight
    assert not (tmp_path / "out/embedding.onnx.data").exists() and size(tmp_path / "out/embedding.onnx") < 20_000
    assert main(["verify", str(tmp_path / "int8"), str(tmp_path / "out")]) == 0


def test_a_model_that_treats_pictures_in_another_way_is_refused(tmp_path):
    model = int4(model_of("idefics3"))

    class Scaled(type(model.model)):
        def inputs_merger(self, **kwargs):
            return super().inputs_merger(**kwargs) * 2

    model.model.__class__ = Scaled
    with pytest.raises(torch_onnx_q.ExportError, match="makes the 'inputs_embeds' of its language model"):
        pretrained(model, tmp_path / "out", verify=False)


@pytest.mark.slow
def test_the_real_smolvlm_describes_a_picture_as_pytorch_does(tmp_path):
    import PIL.Image
    import PIL.ImageDraw
    import transformers
    from torchao import quantization as ao

    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    model = transformers.AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
    processor = transformers.AutoProcessor.from_pretrained(name)
    ao.quantize_(model, ao.Int8WeightOnlyConfig())
    pretrained(model, tmp_path)
    image = PIL.Image.new("RGB", (400, 100), "white")
    PIL.ImageDraw.Draw(image).ellipse((160, 10, 240, 90), "red")
    content = [{"type": "image", "image": image}, {"type": "text", "text": "Describe this picture."}]
    settings = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    inputs = processor.apply_chat_template([{"role": "user", "content": content}], **settings)
    expected = model.generate(**inputs, max_new_tokens=20, do_sample=False)[0, inputs["input_ids"].shape[1] :].tolist()
    chat = Chat(tmp_path)
    tokens = [int(said(chat, inputs).argmax())]
    while len(tokens) < len(expected):
        tokens.append(int(chat.say([tokens[-1:]]).argmax()))
    assert tokens == expected
    assert "red" in processor.decode(tokens)
