"""Writes folders, edits checkpoints, and generates with both."""

import json
import pathlib

import numpy as np
import onnxruntime
import torch
from chatting import Chat

import checkpoints
import torch_onnx_q
from measuring import sqnr

PROMPTS = [[5, 17, 33, 8, 61, 20, 9], [44, 12, 70]]
CALLS = [
    [[5, 17, 33, 8, 61, 20, 9], [0, 0, 0, 0, 44, 12, 70], [3, 4, 0, 0, 0, 0, 0]],
    [[7], [8], [9]],
    [[21, 22, 23, 24, 25], [31, 0, 0, 32, 33], [0, 0, 41, 42, 0]],
    [[50], [51], [52]],
]
SMALL = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}


def pretrained(model, folder, target="onnxruntime", **settings):
    with torch_onnx_q.options(target=target):
        result = torch_onnx_q.export_pretrained(model, folder, verbose=False, **settings)
    assert result is None or result.ok, str(result)
    return result


def quantized_folder():
    return pathlib.Path(checkpoints.compressed_tensors("W4A16").name_or_path)


def edited(folder, **fields):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | fields))
    return folder


def in_pytorch(model, prompt, count=10):
    tokens = torch.tensor([prompt])
    settings = {"max_new_tokens": count, "min_new_tokens": count, "do_sample": False}
    return model.generate(tokens, attention_mask=torch.ones_like(tokens), **settings)[0, -count:].tolist()


def in_genai(folder, prompts, count=10):
    """It pads a batch on the right."""
    import onnxruntime_genai as genai

    model, longest = genai.Model(str(folder)), max(map(len, prompts))
    padding = json.loads((folder / "genai_config.json").read_text())["model"]["pad_token_id"]
    settings = genai.GeneratorParams(model)
    settings.set_search_options(
        batch_size=len(prompts), max_length=longest + count, min_length=longest + count, do_sample=False
    )
    generator = genai.Generator(model, settings)
    generator.append_tokens(np.array([prompt + [padding] * (longest - len(prompt)) for prompt in prompts], np.int32))
    while not generator.is_done():
        generator.generate_next_token()
    return [generator.get_sequence(row)[-count:].tolist() for row in range(len(prompts))]


def agreement(folder, model):
    """The dB of a decoder's last logits in ONNX Runtime, on a prompt."""
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    tokens = torch.tensor([[5, 17, 33, 8, 41, 20, 9, 44, 12, 30, 7]])
    feeds = {"input_ids": tokens.numpy(), "attention_mask": np.ones_like(tokens.numpy())}
    for past in session.get_inputs()[2:]:
        dtype = np.float16 if "float16" in past.type else np.float32
        feeds[past.name] = np.zeros((1, past.shape[1], 0, past.shape[3]), dtype)
    with torch.no_grad():
        return sqnr(model(tokens).logits[0, -1].float().numpy(), session.run(["logits"], feeds)[0][0, -1])


def agreements(folder, model, calls):
    """The dB of each row's logits after each call of a chat, in which a 0 is padding."""
    chat, texts = Chat(folder, len(calls[0])), [[] for _ in calls[0]]
    for call in calls:
        for text, new, logits in zip(texts, call, chat.say(call)):
            text += filter(None, new)
            with torch.no_grad():
                expected = model(torch.tensor([text]), use_cache=False).logits[0, -1].numpy()
            yield sqnr(expected, logits)


def from_the_sweep(kind, ends=("q_proj", "q_b_proj", "head")):
    import transformers
    from architectures_sweep import quantized
    from tiny_models import tiny

    return quantized(tiny(kind, transformers.AutoModelForCausalLM, False), ends)


def size(path, pattern="*"):
    return path.stat().st_size if path.is_file() else sum(file.stat().st_size for file in path.glob(pattern))
