"""A folder takes all that its model's processor makes, and keeps what belongs beside the model."""

import json

import onnxruntime
import pytest
import torch

import checkpoints
import torch_onnx_q
from architectures import VOCABULARY, int4
from folders import SMALL, pretrained
from measuring import sqnr

pytestmark = pytest.mark.libraries
TOKENS = torch.randint(5, 90, (3, 11))
TEXT = {"input_ids": TOKENS, "attention_mask": torch.ones_like(TOKENS), "token_type_ids": TOKENS % 2}
CORNERS = torch.randint(500, (3, 11, 2))
WAVES = {"conv_dim": [32, 32], "conv_kernel": [10, 3], "conv_stride": [5, 2], "feat_extract_norm": "layer"}
MODELS = {
    "LayoutLMModel": (SMALL, {**TEXT, "bbox": torch.cat([CORNERS, CORNERS + 9], -1)}),
    "XLNetModel": ({"d_model": 64, "d_inner": 64, "n_layer": 1, "n_head": 2, "initializer_range": 0.2}, TEXT),
    "Wav2Vec2Model": (
        {**SMALL, **WAVES, "num_conv_pos_embeddings": 16},
        {
            "input_values": torch.randn(3, 900),
            "attention_mask": (torch.arange(900) < torch.tensor([[900], [400], [650]])).long(),
        },
    ),
    "Dinov2Model": ({**SMALL, "image_size": 518, "patch_size": 14}, {"pixel_values": torch.randn(1, 3, 224, 224)}),
}


@pytest.mark.parametrize("name", MODELS)
def test_each_input_of_the_model_reaches_the_file(name, tmp_path):
    import transformers

    kind, (settings, inputs) = getattr(transformers, name), MODELS[name]
    pretrained(model := int4(kind(kind.config_class(vocab_size=VOCABULARY, **settings)).eval()), tmp_path, "onnx")
    session = onnxruntime.InferenceSession(tmp_path / "onnx" / "model.onnx")
    (states,) = session.run(["last_hidden_state"], {name: tensor.numpy() for name, tensor in inputs.items()})
    assert sqnr(model(**inputs).last_hidden_state.detach().numpy(), states) > 90


def bert_folder():
    import transformers

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefghijk"]
    folder = checkpoints.published(transformers.BertModel(transformers.BertConfig(vocab_size=len(words), **SMALL)))
    transformers.BertTokenizer(vocab={word: number for number, word in enumerate(words)}).save_pretrained(folder)
    return folder


def test_a_tokenizer_on_disk_is_left_out_once_the_vocabulary_has_changed(tmp_path):
    import transformers

    model = transformers.AutoModel.from_pretrained(bert_folder())
    model.resize_token_embeddings(20)
    with pytest.warns(torch_onnx_q.ExportWarning, match="Pass the changed one as tokenizer="):
        pretrained(int4(model), tmp_path, verify=False)
    assert not list(tmp_path.glob("tokenizer*"))


def test_a_sentence_transformer_in_memory_keeps_its_stages(tmp_path):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    first = modules.Transformer(str(bert_folder()))
    model = SentenceTransformer(modules=[first, modules.Pooling(64, "cls"), modules.Dense(64, 8)], device="cpu")
    int4(first.auto_model)
    pretrained(model, tmp_path)
    stages = [stage["path"] for stage in json.loads((tmp_path / "modules.json").read_text())]
    assert stages == ["", "1_Pooling", "2_Dense"] and "cls" in (tmp_path / "1_Pooling" / "config.json").read_text()
    assert [path.relative_to(tmp_path).as_posix() for path in tmp_path.rglob("*.safetensors")] == [
        "2_Dense/model.safetensors"
    ]
    assert (tmp_path / "tokenizer.json").exists()


def test_a_decoder_reads_the_projection_of_its_encoders_map(tmp_path):
    import transformers
    from architectures_sweep import quantized
    from tiny_models import tiny

    model = quantized(tiny("pp_formulanet", transformers.AutoModelForImageTextToText, False), ("q_proj",))
    assert torch_onnx_q.export_pretrained(model, tmp_path, verbose=False).ok


def test_a_decoder_that_reads_more_than_the_encoders_states_is_refused(tmp_path):
    import transformers
    from architectures_sweep import quantized
    from tiny_models import tiny

    def add_the_source(_, args, kwargs, outputs):
        if kwargs.get("input_ids") is not None:
            outputs.logits = outputs.logits + kwargs["input_ids"].sum()
        return outputs

    model = quantized(tiny("bart", transformers.AutoModelForSeq2SeqLM, False), ("q_proj",))
    model.register_forward_hook(add_the_source, with_kwargs=True)
    with pytest.raises(torch_onnx_q.ExportError, match="reads more than its encoder's last states"):
        torch_onnx_q.export_pretrained(model, tmp_path, verify=False, verbose=False)
