"""Exports each causal or image-to-text model type of transformers, tiny and with int8 weights, and chats with it.

python tools/architectures_sweep.py text|images [TYPE ...]
"""

import collections
import contextlib
import functools
import itertools
import multiprocessing
import pathlib
import sys
import tempfile
import warnings
from collections.abc import Iterator, Sequence

import no_telemetry  # noqa: F401

import numpy as np
import torch
import transformers
from chatting import Chat
from tiny_models import tiny
from torchao import quantization
from transformers.models.auto import modeling_auto

import torch_onnx_q
from measuring import sqnr
from torch_onnx_q._pretrained._tasks._embeddings import rows_of
from torch_onnx_q._pretrained._tasks._pictures import Prompter
from torch_onnx_q._pretrained._tasks._vision_language import VisionLanguage

RIGHT = 50  # dB
RULED_OUT = -1e30  # Chameleon gives some tokens a lower logit, which would drown all others.
PROMPT, LATER = [5, 17, 33, 8, 61, 20, 9], [44, 12, 50]
PICTURES = ((70, 250), (170, 170), (130, 90))  # Not the sizes that an export tries.
KINDS = {
    "text": (transformers.AutoModelForCausalLM, modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES),
    "images": (transformers.AutoModelForImageTextToText, modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES),
}
WITH_A_PREFIX = ("paligemma",)  # Their processors give a prompt the token type 0, and an answer 1.
FILLING_IN = ("xlm", "xlnet")  # They generate by predicting a token that they add to the text.
Inputs = dict[str, torch.Tensor]


def quantized(model: torch.nn.Module, ends: tuple[str, ...]) -> torch.nn.Module:
    def is_chosen(layer: torch.nn.Module, path: str) -> bool:
        return type(layer) is torch.nn.Linear and path.endswith(ends)

    quantization.quantize_(model, quantization.Int8WeightOnlyConfig(), is_chosen)
    return model


def prompt_for(model: torch.nn.Module) -> tuple[Inputs, Inputs]:
    """Return the model's inputs, and those of them that go to its vision tower."""
    if not VisionLanguage.takes(model):
        return {"input_ids": torch.tensor([PROMPT])}, {}
    prompter, features = Prompter(model, None), functools.partial(model.base_model.get_image_features, return_dict=True)
    counts = [len(rows_of(features(**prompter.pixels([size])).pooler_output)) for size in PICTURES]
    prompt = prompter.prompt(PICTURES, counts)
    if model.config.model_type in WITH_A_PREFIX:
        prompt["token_type_ids"].zero_()
    return prompt, prompter.pixels(PICTURES)


def in_pytorch(model: torch.nn.Module, prompt: Inputs, pixels: Inputs) -> Iterator[np.ndarray]:
    """Run without a cache, so that a fault in the model's own is not shared."""
    for count in range(len(LATER) + 1):
        ends = collections.defaultdict(
            lambda count=count: [0] * count, input_ids=LATER[:count], attention_mask=[1] * count
        )
        if model.config.model_type in WITH_A_PREFIX:
            ends["token_type_ids"] = [1] * count
        text = {name: torch.tensor([x[0].tolist() + ends[name]]) for name, x in prompt.items() if name not in pixels}
        if model.config.model_type in FILLING_IN:
            text = model.prepare_inputs_for_generation(text["input_ids"])
        yield model(**text, **pixels, use_cache=False).logits[0, -1].numpy()


def in_the_files(folder: pathlib.Path, prompt: Inputs, pixels: Inputs) -> list[np.ndarray]:
    chat, tokens = Chat(folder), prompt["input_ids"].numpy()
    first = chat.say(tokens, np.ones_like(tokens), {name: value.numpy() for name, value in pixels.items()})
    return [first[0], *(chat.say([[token]])[0] for token in LATER)]


def _runnable(kind: str, auto: type) -> tuple[torch.nn.Module, Inputs, Inputs, list[np.ndarray] | None]:
    """Build a type so that PyTorch runs it. Some models read a layer's weight, which torchao's tensors do not allow."""
    errors = []
    for fills_gaps, ends in itertools.product((False, True), (("",), ("head", "q_proj", "in_proj"))):
        try:
            model = quantized(tiny(kind, auto, fills_gaps), ends)
            if auto is KINDS["images"][0] and (model.config.is_encoder_decoder or not VisionLanguage.takes(model)):
                return model, {}, {}, None  # The export's own verification judges it.
            with torch.no_grad():
                inputs = prompt_for(model)
                return model, *inputs, list(in_pytorch(model, *inputs))
        except Exception as error:
            errors.append(error)
    if auto is KINDS["images"][0]:  # It may take pictures in a way that this tool does not know.
        return quantized(tiny(kind, auto, False), ("",)), {}, {}, None
    raise errors[0]


def outcome(kind: str, auto: type) -> tuple[str, str]:
    """Return "right", "wrong", "refused" or "not run", and the details."""
    try:
        model, prompt, pixels, expected = _runnable(kind, auto)
    except Exception as error:
        return "not run", repr(error)
    with tempfile.TemporaryDirectory() as folder, torch_onnx_q.options(target="onnxruntime"):
        try:
            torch_onnx_q.export_pretrained(model, folder, verbose=False)
        except torch_onnx_q.ExportError as error:
            return "refused", str(error)
        if expected is None:
            return "right", "by its verification"
        pairs = zip(expected, in_the_files(pathlib.Path(folder), prompt, pixels))
        figure = min(sqnr(*(np.where(x > RULED_OUT, x, 0) for x in pair)) for pair in pairs)
    return "right" if figure > RIGHT else "wrong", f"{figure:.0f} dB"


def _try(group: str, kind: str) -> tuple[str, str, str]:
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    with contextlib.redirect_stdout(sys.stderr):
        try:
            return kind, *outcome(kind, KINDS[group][0])
        except Exception as error:
            return kind, "failed", repr(error)


def sweep(group: str, kinds: Sequence[str] = ()) -> dict[str, list[str]]:
    """Return the types by their outcome."""
    found = collections.defaultdict(list)
    with multiprocessing.get_context("spawn").Pool(2) as pool:
        for kind, result, details in pool.imap_unordered(functools.partial(_try, group), kinds or KINDS[group][1]):
            found[result].append(kind)
            print(f"{result:8}{kind:32}{' '.join(details.split())[:400]}", flush=True)
    return found


if __name__ == "__main__":
    outcomes = sweep(sys.argv[1], sys.argv[2:])
    print(", ".join(f"{len(kinds)} {result}" for result, kinds in outcomes.items()))
    sys.exit(bool(outcomes["wrong"] or outcomes["failed"]))
