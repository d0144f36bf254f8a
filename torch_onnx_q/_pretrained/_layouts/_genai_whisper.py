"""This is optimum's layout for Whisper, with two more graphs for onnxruntime-genai that read the same weights."""

import json
import pathlib
from collections.abc import Sequence

import onnx_ir as ir
from onnx_ir.passes import common
from transformers import PreTrainedModel

from torch_onnx_q._arguments._graph_spec import PAST, PRESENT, CrossAttention, GraphSpec, names_of
from torch_onnx_q._findings import Findings
from torch_onnx_q._graph._onnx_graph import Builder
from torch_onnx_q._ir_passes import make_names_unique
from torch_onnx_q._pretrained._configs import for_transformers_js
from torch_onnx_q._pretrained._layouts._genai import CONFIG, lacking_settings, search_settings, special_tokens
from torch_onnx_q._pretrained._layouts._layout import Written
from torch_onnx_q._pretrained._layouts._optimum import Optimum
from torch_onnx_q._pretrained._merging import sides_of
from torch_onnx_q._pretrained._processor import Processor
from torch_onnx_q._pretrained._sharing import with_weights_beside

_ENCODER, _DECODER = "onnx/genai_encoder.onnx", "onnx/genai_decoder.onnx"
_FRAMES = 3000  # That library takes no other length.
_WINDOW = {"n_fft": 400, "hop_length": 160}


class GenaiWhisper(Optimum):
    def applies(self) -> bool:
        features = self.graphs[0].inputs.get("input_features")
        is_whole = len(self.graphs) == 3 and self.capabilities.loads_merged_graphs
        return is_whole and features is not None and features.example.shape[2:] == (_FRAMES,)

    def write_configs(
        self,
        folder: pathlib.Path,
        model: PreTrainedModel,
        processor: Processor,
        written: Sequence[Written],
        findings: Findings,
    ) -> None:
        if model.config.model_type != "whisper":
            return
        encoder, merged = (with_weights_beside(folder / each.file.name) for each in written)
        for_transformers_js(folder, use_external_data_format=True)
        later, first = sides_of(lambda: ir.load(merged), written[1].file.graphs)
        ir.save(_with_cross_attention(ir.load(encoder), first, self.graphs[2]), folder / _ENCODER)
        ir.save(_without_the_encoding(later), folder / _DECODER)
        files = {CONFIG: _settings(model), "audio_processor_config.json": _audio_steps(model.config.num_mel_bins)}
        for name, settings in files.items():
            (folder / name).write_text(json.dumps(settings, indent=2), encoding="utf-8")
        if lacking := lacking_settings(model):  # Each Whisper has some.
            findings.note(lacking)


def _with_cross_attention(encoder: ir.Model, first_step: ir.Model, later_step: GraphSpec) -> ir.Model:
    """Give the encoder the part of the decoder's first step that makes keys and values from the encoding."""
    names, part = (
        names_of([each for each in later_step.state if isinstance(each, CrossAttention)], PRESENT),
        first_step.graph,
    )
    part.outputs[:] = [value for value in part.outputs if value.name in names]
    common.RemoveUnusedNodesPass()(first_step)
    for value in part.inputs:  # Of the tokens, it reads only the size of the batch.
        value.replace_all_uses_with(encoder.graph.outputs[0])
    results, stored, nodes = list(part.outputs), list(part.initializers.values()), list(part)
    for values in (part.inputs, part.outputs, part.initializers):
        values.clear()
    part.remove(nodes)
    encoder.graph.extend(nodes)
    encoder.graph.outputs.extend(results)
    for value in stored:
        value.name = f"decoder.{value.name}"
        encoder.graph.register_initializer(value)
    encoder.opset_imports.update(first_step.opset_imports)
    make_names_unique(encoder)
    return encoder


def _without_the_encoding(later_step: ir.Model) -> ir.Model:
    """Drop that input. A later step reads only its first two sizes, which a sliver of the last cache has too."""
    graph, op = later_step.graph, Builder()
    (states,) = (value for value in graph.inputs if value.name == "encoder_hidden_states")
    states.replace_all_uses_with(op.Squeeze(op.Slice(graph.inputs[-1], [0, 0], [1, 1], [1, 3]), [1]))
    graph.insert_before(graph[0], op.nodes)
    graph.inputs.remove(states)
    common.RemoveUnusedNodesPass()(later_step)
    make_names_unique(later_step)
    return later_step


def _settings(model: PreTrainedModel) -> dict[str, object]:
    config = model.config

    def part(file: str, heads: int, layers: int) -> dict[str, object]:
        sizes = {"head_size": config.d_model // heads, "hidden_size": config.d_model, "num_hidden_layers": layers}
        return {"filename": file, "num_attention_heads": heads, "num_key_value_heads": heads, **sizes}

    def names(role: str, prefix: str, side: str) -> dict[str, str]:
        return {f"{role}_{part}_names": f"{prefix}.%d.{side}.{part}" for part in CrossAttention.PARTS}

    encoder = part(_ENCODER, config.encoder_attention_heads, config.encoder_layers) | {
        "inputs": {"audio_features": "input_features"},
        "outputs": {"encoder_hidden_states": "last_hidden_state", **names("cross_present", PRESENT, "encoder")},
    }
    decoder = part(_DECODER, config.decoder_attention_heads, config.decoder_layers) | {
        "session_options": {"log_id": "onnxruntime-genai", "provider_options": []},
        "inputs": {"input_ids": "input_ids", **names("past", PAST, "decoder"), **names("cross_past", PAST, "encoder")},
        "outputs": {"logits": "logits", **names("present", PRESENT, "decoder")},
    }
    sizes = {"vocab_size": config.vocab_size, "context_length": config.max_target_positions}
    tokens = special_tokens(model.generation_config, config)
    return {
        "model": {"type": "whisper", **sizes, **tokens, "encoder": encoder, "decoder": decoder},
        "search": search_settings(model, config.max_target_positions, shares_cache=False),
    }


def _audio_steps(mel_bins: int) -> dict[str, object]:
    steps: dict[str, dict[str, int]] = {
        "AudioDecoder": {},
        "STFTNorm": {**_WINDOW, "frame_length": _WINDOW["n_fft"]},
        "LogMelSpectrum": {**_WINDOW, "chunk_size": 30, "n_mel": mel_bins},
    }
    sequence = [{"operation": {"name": name, "type": name, "attrs": each}} for name, each in steps.items()]
    return {"feature_extraction": {"sequence": sequence}}
