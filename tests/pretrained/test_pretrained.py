"""From a model of transformers to a folder, judged by transformers and run in the libraries that read such folders."""

import json
import sys

import numpy as np
import onnxruntime
import pytest
import torch
from speech import spoken, transcribed
from torch.ao.quantization import quantize_dynamic

import checkpoints
import torch_onnx_q
import zoo
from architectures import DECODERS, VOCABULARY, decoder, int4
from folders import (
    CALLS,
    PROMPTS,
    SMALL,
    agreement,
    agreements,
    edited,
    from_the_sweep,
    in_genai,
    in_pytorch,
    pretrained,
    quantized_folder,
    size,
)
from measuring import sqnr
from support import File, Net
from torch_onnx_q import ExportError
from torch_onnx_q._cli import main

pytestmark = pytest.mark.libraries
GQA = "GroupQueryAttention"


@pytest.mark.parametrize("kind", DECODERS)
def test_each_architecture_generates_pytorchs_tokens_in_genai(kind, tmp_path):
    model = int4(decoder(kind))
    result = pretrained(model, tmp_path)
    file, settings = File(tmp_path / "model.onnx"), json.loads((tmp_path / "genai_config.json").read_text())
    assert result.notes[-1].startswith("12 of 12 greedy tokens") and settings["search"]["past_present_share_buffer"]
    assert (
        file.operators[GQA] - (file.operators["If"] - 1),  # One If is that of a plain step.
        file.operators["RotaryEmbedding"],
        file.kernels["ReduceMean"],
    ) == (2, 0, 0)
    assert file.operators["MatMulNBits"] == {"phi": 7, "mixtral": 5}.get(kind, 9)
    assert in_genai(tmp_path, PROMPTS) == [in_pytorch(model, prompt) for prompt in PROMPTS]


@pytest.mark.parametrize("target, settings", [("onnx", {}), ("onnxruntime", {"all_logits": True})])
def test_all_logits_of_a_batch_that_is_padded_on_the_left(target, settings, tmp_path):
    model = int4(decoder("mistral"))
    pretrained(model, tmp_path, target, **settings)
    file, tokens = File(tmp_path / "model.onnx"), torch.tensor([PROMPTS[0], [0] * 4 + PROMPTS[1]])
    logits, *_ = file(tokens, (tokens != 0).long(), [torch.zeros(2, 2, 0, 16)] * 4)
    for row, prompt in zip(logits, PROMPTS):
        assert sqnr(model(torch.tensor([prompt])).logits[0].detach().numpy(), row[-len(prompt) :]) > 100
    assert [value.name for value in file.proto.graph.input][:4] == [
        "input_ids",
        "attention_mask",
        "past_key_values.0.key",
        "past_key_values.0.value",
    ]
    assert file.domains == ({""} if target == "onnx" else {"", "com.microsoft"})
    assert in_genai(tmp_path, PROMPTS[:1]) == [in_pytorch(model, PROMPTS[0])]


@pytest.mark.parametrize("kind", ["bloom", "mpt"])
def test_attention_that_folds_or_slices_its_sizes(kind, tmp_path):
    model = int4(decoder(kind, num_hidden_layers=3))
    pretrained(model, tmp_path)
    assert File(tmp_path / "model.onnx").operators["Softmax"] == 3
    assert in_genai(tmp_path, PROMPTS[:1]) == [in_pytorch(model, PROMPTS[0])]


@pytest.mark.parametrize("target", ["onnx", "onnxruntime"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_experts_in_16_bits_run(target, dtype, tmp_path):
    pretrained(int4(decoder("mixtral", dtype, num_hidden_layers=1)), tmp_path, target)
    assert File(tmp_path / "model.onnx").operators["Loop"] == 1


def test_experts_with_a_norm_of_their_own(tmp_path):
    model = int4(decoder("ergo", head_dim=16, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=32))
    (gains,) = (tensor for name, tensor in model.named_parameters() if "post_expert_norm" in name)
    gains.data.uniform_(0.5, 2)  # Each expert's own, so that a wrong one shows.
    pretrained(model, tmp_path)
    assert File(tmp_path / "model.onnx").operators["Loop"] == 1
    assert in_genai(tmp_path, PROMPTS[:1]) == [in_pytorch(model, PROMPTS[0])]


def test_experts_in_joined_matrices_are_one_loop_a_layer(tmp_path):
    pretrained(model := from_the_sweep("dbrx", ("",)), tmp_path, "onnx")
    assert File(tmp_path / "model.onnx").operators["Loop"] == model.config.n_layers
    assert min(agreements(tmp_path, model, CALLS)) > 80


def test_a_rotary_embedding_that_changes_with_the_length(tmp_path):
    factors = {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8, "original_max_position_embeddings": 4096}
    rope, lengths = {"rope_type": "longrope", "rope_theta": 1e4, **factors}, {"max_position_embeddings": 8192}
    model = int4(
        decoder("phi3", num_hidden_layers=1, rope_parameters=rope, original_max_position_embeddings=4096, **lengths)
    )
    pretrained(model, tmp_path)
    operators, prompt = File(tmp_path / "model.onnx").operators, torch.randint(3, VOCABULARY, [4092]).tolist()
    assert (operators[GQA], operators["RotaryEmbedding"]) == (1, 2)
    assert in_genai(tmp_path, [prompt]) == [in_pytorch(model, prompt)]


def test_a_cache_that_genai_cannot_hold_is_named(tmp_path):
    widths = {"kv_lora_rank": 32, "q_lora_rank": 32, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 16}
    with pytest.warns(torch_onnx_q.ExportWarning, match="differ in shape"):
        pretrained(int4(decoder("deepseek_v3", num_hidden_layers=1, num_key_value_heads=4, **widths)), tmp_path)
    assert not (tmp_path / "genai_config.json").exists()


def test_a_lora_is_kept_unless_peft_applies_it_around_the_model(tmp_path):
    import peft

    model = checkpoints.with_lora(checkpoints.bitsandbytes(load_in_4bit=True))
    pretrained(model, tmp_path)
    assert in_genai(tmp_path, [[5, 17, 33]]) == [in_pytorch(model, [5, 17, 33])]
    config = peft.LoraConfig(r=4, task_type="CAUSAL_LM", target_modules=["q_proj"], alora_invocation_tokens=[17, 33])
    with pytest.raises(ExportError, match="around the model"):
        pretrained(peft.get_peft_model(checkpoints.bitsandbytes(load_in_4bit=True), config), tmp_path)


def test_attention_that_is_not_fused_still_generates(tmp_path, capsys):
    model = int4(decoder("gemma2", head_dim=12, num_attention_heads=8, sliding_window=32))
    with torch_onnx_q.options(target="onnxruntime"):
        assert torch_onnx_q.export_pretrained(model, tmp_path).ok
    summary = capsys.readouterr().out
    assert "Not fused: attention over a cache, because" in summary and "stops with an error" in summary
    assert "12 of 12 greedy tokens" in summary and summary.count("Wrote") == 1
    assert in_genai(tmp_path, PROMPTS) == [in_pytorch(model, prompt) for prompt in PROMPTS]


def test_quantize_dynamic_stays_on_integers_and_as_it_was(tmp_path):
    model = quantize_dynamic(decoder().train())
    result = pretrained(model, tmp_path)
    assert (result.integer_kernels, len(result.layers)) == (9, 15) and len(in_genai(tmp_path, PROMPTS[:1])[0]) == 10
    assert not model.lm_head._forward_pre_hooks and model.config.architectures is None


CHECKPOINTS = {
    "compressed-tensors": lambda: checkpoints.compressed_tensors("W4A16", torch.bfloat16).name_or_path,
    "gptq": lambda: checkpoints.packed("gptq").name_or_path,
    "bitsandbytes": lambda: checkpoints.published(
        checkpoints.bitsandbytes(load_in_4bit=True, bnb_4bit_use_double_quant=True)
    ),
}


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_the_command_takes_a_checkpoint(name, tmp_path, capsys):
    source, out = str(CHECKPOINTS[name]()), tmp_path / "new" / "out"
    capsys.readouterr()
    assert main(["export", source, "-o", str(out), "--target", "onnxruntime", "--json"]) == 0
    assert len(json.loads(capsys.readouterr().out)["verification"]["layers"]) == checkpoints.LAYERS
    operators = File(out / "model.onnx").operators
    assert (operators[GQA], operators["MatMulNBits"] + operators["MatMulBnb4"]) == (1, 4)
    assert len(in_genai(out, [[5, 17, 33]])[0]) == 10


def truncated(folder):
    (folder / "model.safetensors").write_bytes((folder / "model.safetensors").read_bytes()[:999])
    return folder


def with_code(folder):
    code = "from transformers import LlamaForCausalLM\nclass Own(LlamaForCausalLM): pass\n"
    (folder / "own.py").write_text(f"{code}open({str(folder / 'ran')!r}, 'w').close()\n")
    return edited(folder, architectures=["Own"], auto_map={"AutoModelForCausalLM": "own.Own"})


@pytest.mark.parametrize(
    "make, message",
    [
        (lambda: quantized_folder().parent / "organisation" / "name", "hf://"),
        (lambda: (folder := quantized_folder(), (folder / "config.json").unlink())[0], "has no config.json"),
        (lambda: checkpoints.published(checkpoints.llama()), "is a float checkpoint"),
        (lambda: edited(quantized_folder(), architectures=["LlamaForDreaming"]), "is unknown"),
        (lambda: edited(quantized_folder(), quantization_config={"quant_method": "exl2"}), "quantized by 'exl2'"),
        (lambda: edited(quantized_folder(), quantization_config=None, text_config=None), "is a float checkpoint"),
        (lambda: edited(quantized_folder(), quantization_config="int4", auto_map=None), "The config.json of"),
        (lambda: edited(quantized_folder(), num_hidden_layers=2), "would make them up"),
        (lambda: truncated(quantized_folder()), "cut short or damaged"),
        (lambda: with_code(quantized_folder()), "--trust-remote-code"),
    ],
)
def test_what_cannot_be_exported_gets_one_line(make, message, tmp_path, capsys):
    source = make()
    capsys.readouterr()
    assert main(["export", str(source), "-o", str(tmp_path / "out")]) == 2
    *progress, line = capsys.readouterr().err.splitlines()
    assert not progress or message == "would make them up"  # That shows while it loads.
    assert message in line and not list(tmp_path.iterdir()) and not (source / "ran").exists()


def test_a_checkpoints_code_runs_when_it_is_trusted(tmp_path):
    source = with_code(quantized_folder())
    pretrained(source, tmp_path, trust_remote_code=True, verify=False)
    assert (source / "ran").exists() and File(tmp_path / "model.onnx").operators[GQA] == 1


def test_positions_start_where_the_model_itself_starts_them(tmp_path):
    model = int4(decoder("roberta", is_decoder=True, num_key_value_heads=None))
    pretrained(model, tmp_path)
    assert agreement(tmp_path, model) > 90


def test_models_in_memory_that_cannot_be_exported(tmp_path, monkeypatch):
    import transformers

    config = transformers.RwkvConfig(vocab_size=50, hidden_size=32, num_hidden_layers=2, rescale_every=0)
    rwkv = transformers.RwkvForCausalLM(config)
    for model, message in [
        (decoder(), "float model"),
        (quantize_dynamic(rwkv), "keeps its state"),
        (Net(None), "to export"),
    ]:
        with pytest.raises(ExportError, match=message):
            torch_onnx_q.export_pretrained(model, tmp_path / "out")
    source = quantized_folder()
    monkeypatch.setitem(sys.modules, "compressed_tensors", None)
    with pytest.raises(ExportError, match="pip install compressed-tensors"):
        torch_onnx_q.export_pretrained(source, tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_a_fault_that_only_generation_shows_leaves_the_earlier_folder(tmp_path, monkeypatch):
    from torch_onnx_q._pretrained._tasks import _decoder, _limits

    pretrained(model := int4(decoder(num_hidden_layers=1)), tmp_path, verify=False)
    before, own = {path: path.read_bytes() for path in tmp_path.iterdir()}, _decoder._WithCache.forward
    monkeypatch.setattr(
        _decoder._WithCache, "forward", lambda self, ids, mask, *past: own(self, ids, mask * 0 + 1, *past)
    )
    monkeypatch.setattr(_limits, "sqnr", lambda *_: 200)  # Or the file would stop on padding.
    with pytest.raises(ExportError, match="Generation differs"):
        torch_onnx_q.export_pretrained(model, tmp_path, verbose=False)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_weight_only_model_must_generate_closely(tmp_path, monkeypatch):
    from torch_onnx_q._pretrained._tasks import _decoder

    own = _decoder._Greedy.forward
    monkeypatch.setattr(_decoder._Greedy, "forward", lambda *inputs: own(*inputs) * 1.02)
    with pytest.raises(ExportError, match=r"Generation differs.* 34 dB"):
        torch_onnx_q.export_pretrained(int4(decoder(num_hidden_layers=1)), tmp_path, verbose=False)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_chaos_in_the_verified_calls_does_not_excuse_a_wrong_generation(dtype, tmp_path, monkeypatch):
    from torch_onnx_q._pretrained._tasks import _decoder
    from torch_onnx_q._verification._end_to_end import EndToEnd

    model, own = int4(decoder(dtype=dtype, num_hidden_layers=1)), _decoder._Greedy.forward
    monkeypatch.setattr(EndToEnd, "floors", lambda self, *_: [-7.0] * 3)  # As for SmolLM2 in float16.
    assert torch_onnx_q.export_pretrained(model, tmp_path / "right", verbose=False).ok
    monkeypatch.setattr(_decoder._Greedy, "forward", lambda *inputs: own(*inputs) * 2)
    with pytest.raises(ExportError, match=r"Generation differs.* 6 dB"):
        torch_onnx_q.export_pretrained(model, tmp_path / "wrong", verbose=False)


def test_a_generation_that_noise_moves_as_far_is_accepted(tmp_path, monkeypatch):
    from torch_onnx_q._pretrained import _generation

    monkeypatch.setattr(_generation, "_SUSPECT", 200)
    model = int4(decoder(dtype=torch.bfloat16, num_hidden_layers=1))
    assert torch_onnx_q.export_pretrained(model, tmp_path, verbose=False).ok


def test_the_bar_follows_the_layers(tmp_path, monkeypatch):
    from rich.progress import Progress

    shown = []
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(Progress, "update", lambda self, task, **fields: shown.append(fields.get("layer", "")))
    torch_onnx_q.export_pretrained(int4(decoder(num_hidden_layers=1)), tmp_path, verify=False)
    assert any(text.startswith("layer ") and text.endswith("layers.0.mlp.up_proj") for text in shown)


TEXT = {
    "input_ids": torch.randint(5, 90, (3, 11)),
    "attention_mask": (torch.arange(11) < torch.tensor([[11], [4], [9]])).long(),
}
ENCODERS = {
    "BertModel": ({**TEXT, "token_type_ids": TEXT["input_ids"] % 2}, ["last_hidden_state", "pooler_output"]),
    "RobertaForQuestionAnswering": ({**TEXT, "token_type_ids": TEXT["input_ids"] * 0}, ["start_logits", "end_logits"]),
    "ViTForImageClassification": ({"pixel_values": torch.randn(1, 3, 32, 32)}, ["logits"]),
}


@pytest.mark.parametrize("name", ENCODERS)
def test_encoders_get_the_usual_names(name, tmp_path):
    import transformers

    kind, (inputs, outputs) = getattr(transformers, name), ENCODERS[name]
    model = int4(kind(kind.config_class(vocab_size=VOCABULARY, image_size=32, **SMALL)).eval())
    pretrained(model, tmp_path, "onnx")
    session = onnxruntime.InferenceSession(tmp_path / "onnx" / "model.onnx")
    assert [value.name for value in session.get_outputs()] == outputs
    results = session.run(None, {name: tensor.numpy() for name, tensor in inputs.items()})
    assert min(sqnr(model(**inputs)[name].detach().numpy(), each) for name, each in zip(outputs, results)) > 100
    assert transformers.AutoConfig.from_pretrained(tmp_path).architectures == [name]


def test_stages_of_sentence_transformers_that_cannot_be_read_still_come_along(tmp_path):
    import transformers

    source = checkpoints.published(transformers.BertModel(transformers.BertConfig(vocab_size=VOCABULARY, **SMALL)))
    (source / "modules.json").write_text(json.dumps([{"path": ""}, {"path": "2_Dense"}]))
    (source / "2_Dense").mkdir()
    (source / "2_Dense" / "model.safetensors").write_text("weights")
    with pytest.warns(torch_onnx_q.ExportWarning, match="no sentence_embedding, since its stages cannot be read"):
        pretrained(quantize_dynamic(transformers.AutoModel.from_pretrained(source)), tmp_path, verify=False)
    assert (tmp_path / "2_Dense" / "model.safetensors").read_text() == "weights"


def decoded(folder, inputs, prompt, end):
    """As optimum and transformers.js run the two files."""
    encoder, merged = (
        onnxruntime.InferenceSession(folder / "onnx" / f"{n}.onnx") for n in ("encoder_model", "decoder_model_merged")
    )
    feeds = {
        value.name: np.zeros((1, value.shape[1], 0, value.shape[3]), np.float32)
        for value in merged.get_inputs()
        if "past" in value.name
    }
    feeds |= {"encoder_hidden_states": encoder.run(["last_hidden_state"], inputs)[0], "input_ids": np.array([prompt])}
    feeds |= {"encoder_attention_mask": inputs["attention_mask"]} if "attention_mask" in inputs else {}
    tokens = []
    while end not in tokens and len(tokens) < 30:
        logits, *present = merged.run(None, {**feeds, "use_cache_branch": np.array([bool(tokens)])})
        for value, array in zip(merged.get_outputs()[1:], present):
            if ".decoder." in value.name or not tokens:
                feeds[value.name.replace("present", "past_key_values")] = array
        tokens.append(int(logits[0, -1].argmax()))
        feeds["input_ids"] = np.array([tokens[-1:]])
    return tokens


def int8(model):
    from torchao import quantization as ao

    ao.quantize_(model.eval(), ao.IntxWeightOnlyConfig(torch.int8, ao.PerAxis(0)))
    return model


def test_t5_translates_as_pytorch_does(tmp_path):
    import transformers

    model = int8(transformers.AutoModelForSeq2SeqLM.from_pretrained("google-t5/t5-small"))
    tokenizer = transformers.AutoTokenizer.from_pretrained("google-t5/t5-small")
    pretrained(model, tmp_path, "onnx")
    inputs = tokenizer("translate English to German: The house is small.", return_tensors="pt")
    tokens = decoded(tmp_path, {name: tensor.numpy() for name, tensor in inputs.items()}, [0], 1)
    assert tokens == model.generate(**inputs)[0, 1:].tolist() and "Haus" in tokenizer.decode(tokens)
    # 25 MB of codes, the embedding in float32, and the head's codes. Twice the decoder would be 25 MB more.
    assert (tmp_path / "onnx" / "decoder_model_merged.onnx").stat().st_size < 112e6


def test_an_inexact_merged_decoder_stays_packed_and_has_each_weight_once(tmp_path):
    import transformers

    sizes = {"vocab_size": VOCABULARY, "d_model": 64, "d_kv": 16, "d_ff": 128, "num_layers": 1, "num_heads": 4}
    model = int4(transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes, decoder_start_token_id=0)))
    with torch_onnx_q.options(exact=False):
        assert torch_onnx_q.export_pretrained(model, tmp_path, verbose=False).ok
    file = File(tmp_path / "onnx" / "decoder_model_merged.onnx", model)
    # The first call has 11 layers. Later ones leave out the keys and values of the encoding.
    assert sum(tensor.dtype.name == "int4" for tensor in file.tensors.values()) == 11
    assert file.kernels["MatMulNBits"] == 11 + 9 and not file.kernels["DequantizeLinear"]


@pytest.mark.long
def test_whisper_transcribes_as_pytorch_does(tmp_path):
    import transformers

    model = int8(transformers.WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny"))
    transformers.AutoProcessor.from_pretrained("openai/whisper-tiny")  # Now it is on this machine.
    pretrained(model, tmp_path)
    processor = transformers.AutoProcessor.from_pretrained(tmp_path)
    sound = spoken("ðə wˈɛðɚ ɪz vˈɛɹi nˈaɪs tədˈeɪ.")  # noqa: RUF001
    features = processor(sound, sampling_rate=16000, return_tensors="pt").input_features
    expected = processor.batch_decode(
        model.generate(features, language="en", task="transcribe"), skip_special_tokens=True
    )
    tokens = decoded(tmp_path, {"input_features": features.numpy()}, [50258, 50259, 50359, 50363], 50257)
    assert [processor.decode(tokens, skip_special_tokens=True)] == expected and "weather is very nice" in expected[0]
    assert size(tmp_path / "onnx", "genai_*") < 0.02 * size(tmp_path / "onnx")
    assert transcribed(tmp_path, sound) == expected[0]


@pytest.mark.long
def test_smollm_chats_with_pytorchs_tokens(tmp_path):
    import onnxruntime_genai as genai
    import transformers

    model, tokenizer = (
        zoo.weight_only(zoo.language_model().model, 4),
        transformers.AutoTokenizer.from_pretrained(zoo.LANGUAGE_MODEL),
    )
    pretrained(model, tmp_path)
    chat, own = (
        [{"role": "user", "content": "What is the capital of France?"}],
        genai.Tokenizer(genai.Model(str(tmp_path))),
    )
    prompt = own.encode(own.apply_chat_template(json.dumps(chat), add_generation_prompt=True)).tolist()
    assert prompt == tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    assert in_genai(tmp_path, [prompt], 16) == [in_pytorch(model, prompt, 16)]
    assert File(tmp_path / "model.onnx").operators.total() <= 400


@pytest.mark.parametrize("quantize", [int4, lambda model: model])
def test_plain_export_takes_a_cache(quantize, path):
    import transformers

    model = quantize(decoder("mistral", sliding_window=8, num_hidden_layers=1))
    name = "cache" if "cache" in model(torch.tensor([[1]])) else "past_key_values"

    @torch.no_grad()
    def inputs(batch, past):
        tokens = torch.randint(VOCABULARY, (batch, past + 2))
        cache = model(tokens[:, :past])[name]
        return {"input_ids": tokens[:, past:], "attention_mask": torch.ones_like(tokens), name: cache}

    example, other = inputs(2, 3), inputs(3, 6)
    shapes = {
        "input_ids": {0: "batch"},
        "attention_mask": {0: "batch", 1: "total"},
        name: [{0: "batch", 2: "past"}] * 2,
    }
    torch_onnx_q.export(model, (), path, kwargs=example, dynamic_shapes=shapes, verbose=False, verify=True)
    assert example[name].get_seq_length() == 3 and transformers.DynamicCache not in torch.utils._pytree.SUPPORTED_NODES
    assert torch_onnx_q.verify(model, path, [other]).ok and torch_onnx_q.analyze(model, (), other).error is None
    (layer,) = other[name].layers
    logits, key, _ = File(path)(other["input_ids"], other["attention_mask"], layer.keys, layer.values)
    assert key.shape[2] == 8 and sqnr(model(**other).logits.detach().numpy(), logits) > 100
    with pytest.raises(ExportError, match=r"dropped tokens.*DynamicCache"):
        torch_onnx_q.export(model, (), path, kwargs=inputs(2, 12))
