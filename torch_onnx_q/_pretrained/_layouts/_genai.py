"""This is the layout that onnxruntime-genai reads: one decoder, and its settings."""

import json
import pathlib
import types
from collections.abc import Mapping, Sequence

from transformers import GenerationConfig, PreTrainedModel

from torch_onnx_q._arguments._graph_spec import PAST, PRESENT, Convolution, KeyValue, Role, Stage
from torch_onnx_q._findings import Findings
from torch_onnx_q._graph._onnx_graph import sizes_of, window_of
from torch_onnx_q._pretrained._configs import length_of_long_rope
from torch_onnx_q._pretrained._layouts._layout import Layout, OnnxFile, Written
from torch_onnx_q._pretrained._processor import Processor

CONFIG = "genai_config.json"
# Those that mean the same to both libraries.
_SEARCH = (
    *("do_sample", "temperature", "top_k", "top_p", "repetition_penalty", "no_repeat_ngram_size", "min_length"),
    *("num_beams", "num_return_sequences", "length_penalty", "early_stopping", "diversity_penalty"),
)
# Those that change the tokens and that it lacks, with the values that switch them off.
_LACKING = {
    **dict.fromkeys(("min_new_tokens", "min_p", "top_h", "epsilon_cutoff", "eta_cutoff", "penalty_alpha"), 0),
    **dict.fromkeys(("typical_p", "guidance_scale", "num_beam_groups"), 1),
    **dict.fromkeys(("bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "sequence_bias", "stop_strings")),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty")),
}
_DEFAULTS = {"top_k": 50, "top_p": 1.0, "early_stopping": False}  # Those of transformers, where its own differ.
_TOKENIZERS = ("GPT2Tokenizer", "Qwen2Tokenizer", "LlamaTokenizer", "CodeLlamaTokenizer", "GemmaTokenizer")
_CONTRACTIONS = b"'(?i:[sdmt]|ll|ve|re)", b"(?i:'s|'t|'re|'ve|'m|'ll|'d)"  # It parses only the second pattern.
_NO_TOKEN = -1
_SLACK = 0  # Tokens beyond a window. It takes 0 for its own choice, which depends on the provider.
_UNEVEN_CACHE = (
    "The tensors of this model's cache differ in shape or number, which onnxruntime-genai cannot run, so the folder "
    "has no genai_config.json. Call the file in ONNX Runtime."
)
_NOT_IN_GENAI = "onnxruntime-genai has no place for these settings of generation_config.json, and runs without: {}."


class Genai(Layout):
    def applies(self) -> bool:
        return [graph.stage for graph in self.graphs] == [Stage.DECODER]

    def files(self) -> list[OnnxFile]:
        return [OnnxFile("model.onnx", self.graphs, external_data=True)]

    def write_configs(
        self,
        folder: pathlib.Path,
        model: PreTrainedModel,
        processor: Processor,
        written: Sequence[Written],
        findings: Findings,
    ) -> None:
        write_genai_config(folder, model, written[0], findings)


def write_genai_config(
    folder: pathlib.Path,
    model: PreTrainedModel,
    decoder: Written,
    findings: Findings,
    more: Mapping[str, object] = types.MappingProxyType({}),
) -> None:
    """Write the settings of a decoder, and `more` in their section on the model."""
    state = decoder.file.graphs[0].state
    shapes = {(type(each), tensor.shape) for each in state for tensor in each.examples}
    if len(shapes) > len(set(map(type, state))) or not all(each.scope.isdigit() for each in state):
        findings.warn(_UNEVEN_CACHE)
        return
    search = search_settings(model, decoder.file.graphs[0].context_length, decoder.shares_cache)
    settings = {"model": {**_model_settings(model, decoder), **more}, "search": search}
    (folder / CONFIG).write_text(json.dumps(settings, indent=2), encoding="utf-8")
    _adapt_tokenizer(folder)
    if lacking := lacking_settings(model):
        findings.warn(lacking)


def _adapt_tokenizer(folder: pathlib.Path) -> None:
    """Say the same in the terms that onnxruntime-genai knows. A tokenizer.json needs no class of its own."""
    settings, rules = folder / "tokenizer_config.json", folder / "tokenizer.json"
    if not (settings.exists() and rules.exists()):
        return
    if (fields := json.loads(settings.read_bytes())).get("tokenizer_class") not in _TOKENIZERS:
        text = json.dumps(fields | {"tokenizer_class": "PreTrainedTokenizerFast"}, indent=2, ensure_ascii=False)
        settings.write_text(text, encoding="utf-8")
    rules.write_bytes(rules.read_bytes().replace(*_CONTRACTIONS))


def lacking_settings(model: PreTrainedModel) -> str:
    """Name the model's settings for generation that onnxruntime-genai has no place for, if it has any."""
    values = {name: getattr(model.generation_config, name, None) for name in _LACKING}
    names = [name for name, value in values.items() if value not in (None, [], _LACKING[name])]
    return _NOT_IN_GENAI.format(", ".join(names)) if names else ""


def _model_settings(model: PreTrainedModel, written: Written) -> dict[str, object]:
    config, generation = model.config.get_text_config(decoder=True), model.generation_config or GenerationConfig()
    (graph,) = written.file.graphs
    caches = [each.examples[0].shape for each in graph.state if isinstance(each, KeyValue)]
    _, heads, _, width = caches[0] if caches else (1, 1, 1, 1)
    parts = dict.fromkeys(part for each in graph.state for part in each.PARTS)
    layers = 1 + max(int(each.scope) for each in graph.state)
    tokens = graph.inputs[graph.name_of(Role.TOKENS)].example
    decoder: dict[str, object] = {
        "filename": written.file.name,
        "session_options": {"log_id": "onnxruntime-genai", "provider_options": []},
        "head_size": width,
        "hidden_size": tokens.shape[2] if tokens.dim() == 3 else getattr(config, "hidden_size", heads * width),
        "num_attention_heads": getattr(config, "num_attention_heads", heads),
        "num_key_value_heads": heads,
        "num_hidden_layers": layers,
        "inputs": {
            **{name: name for name in graph.inputs},
            **{f"past_{part}_names": f"{PAST}.%d.{part}" for part in parts},
        },
        "outputs": {"logits": "logits", **{f"present_{part}_names": f"{PRESENT}.%d.{part}" for part in parts}},
    }
    outputs = {value.name: window_of(value) for value in written.model.graph.outputs}
    if evicting := {int(each.scope): size for each in graph.state if (size := outputs[each.names(PRESENT)[0]])}:
        fixed = {"slide_key_value_cache": False, "slide_inputs": False, "cache_slack": _SLACK}
        decoder["sliding_window"] = {"window_size": max(evicting.values()), "layers": list(evicting), **fixed}
    # For the type "phi3", onnxruntime-genai runs a text again as it passes 4,096 tokens.
    kind = "phi3" if length_of_long_rope(config) == 4096 else "decoder"
    if "conv" in parts and "recurrent" not in parts:  # Only the type "lfm2" has windows without recurrent states.
        windows = {int(each.scope): each.examples[0].shape[2] for each in graph.state if isinstance(each, Convolution)}
        layer_types = ["conv" if layer in windows else "full_attention" for layer in range(layers)]
        kind, decoder = "lfm2", decoder | {"layer_types": layer_types, "conv_cache_size": max(windows.values())}
    return {
        "type": kind,
        "vocab_size": sizes_of(written.model.graph.outputs[0])[2],
        "context_length": graph.context_length,
        **special_tokens(generation, config),
        "decoder": decoder,
    }


def search_settings(model: PreTrainedModel, longest: int | None, shares_cache: bool) -> dict[str, object]:
    search = {name: value for name in _SEARCH if (value := getattr(model.generation_config, name, None)) is not None}
    search |= {"early_stopping": False} if search.get("early_stopping") == "never" else {}
    return {**_DEFAULTS, **search, "max_length": longest, "past_present_share_buffer": shares_cache}


def special_tokens(*owners: object) -> dict[str, int | list[int]]:
    found: dict[str, int | list[int]] = {}
    for name in ("bos_token_id", "eos_token_id", "pad_token_id"):
        for owner in owners:
            if (value := getattr(owner, name, None)) is not None:
                found.setdefault(name, value)
    ends = found.get("eos_token_id", [])
    if found.get("pad_token_id") in (None, *(ends if isinstance(ends, list) else [ends])):
        found["pad_token_id"] = _NO_TOKEN  # It skips the padding at a prompt's end, and would skip an end token.
    return found
