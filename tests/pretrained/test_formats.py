"""Published checkpoints keep their codes. The judge is a float model with those weights, or the library's own model."""

import json
import re
import shutil

import numpy as np
import pytest
import torch
from chatting import Chat
from safetensors.torch import load_file, save_file
from torch import nn

import checkpoints
import torch_onnx_q
from architectures import decoder
from folders import agreement, edited, pretrained, size
from measuring import sqnr
from support import File, all_nodes
from torch_onnx_q import ExportError
from torch_onnx_q._cli import main

pytestmark = pytest.mark.libraries
SIZES = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1, "head_dim": 32, "vocab_size": 48}
SIZES |= {"initializer_range": 0.1}
MIXTURES = {
    "qwen3_moe": {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 256},
    "mixtral": {"num_local_experts": 3},
    "gpt_oss": {"num_local_experts": 3, "num_experts_per_tok": 2},
    "llama4_text": {"num_local_experts": 3, "intermediate_size_mlp": 128},
    "granitemoe": {"num_local_experts": 3, "num_experts_per_tok": 2},
}
LATENT = {"q_lora_rank": 128, "kv_lora_rank": 128, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "v_head_dim": 32}
LATENT |= {"n_group": 2, "topk_group": 1, "first_k_dense_replace": 0, "head_dim": None, "num_key_value_heads": 4}
MADE_BY = {"quantizer": ["gptqmodel:7.7.0"]}
MATRICES = r"(_proj|\.w[123])\.weight$"


def requantized(model, quantize, settings, pattern=MATRICES, **saving):
    """Return a checkpoint, and a float model with its values. `quantize` gives a weight's parts, and its values."""
    plain = checkpoints.published(model)
    model.save_pretrained(plain, **saving)
    folder = shutil.copytree(plain, plain.with_name(f"{plain.name}-quantized"))
    values, stored = load_file(plain / "model.safetensors"), {}
    for name, tensor in list(values.items()):
        parts, values[name] = quantize(name, tensor) if re.search(pattern, name) else ({name: tensor}, tensor)
        stored |= parts
    for place, tensors in ((plain, values), (folder, stored)):
        save_file({name: each.contiguous() for name, each in tensors.items()}, place / "model.safetensors")
    return edited(folder, quantization_config=settings), checkpoints.loaded(plain)


def mixture(kind="qwen3_moe", dtype=torch.float32):
    return decoder(kind, dtype, **SIZES, **MIXTURES[kind])


def on_a_layer(quantize):
    """Let a library quantize one linear layer. `quantize` returns its tensors, and its values."""

    def parts(name, weight):
        layer = nn.Linear(*weight.T.shape, bias=False)
        layer.weight.data = weight.clone()
        tensors, values = quantize(layer)
        return {name.replace("weight", part): tensor for part, tensor in tensors.items()}, values

    return parts


def by_compressed_tensors(scheme, form):
    from compressed_tensors import quantization
    from compressed_tensors.compressors import ModelCompressor

    def quantize(layer):
        holder = checkpoints.calibrated_by_compressed_tensors(nn.Sequential(layer), scheme)
        compressor = ModelCompressor.from_pretrained_model(holder)
        compressor.compress_model(holder)
        tensors = {name: tensor.clone() for name, tensor in layer.state_dict().items()}
        compressor.decompress_model(holder)
        return tensors, layer.weight.data.float()

    group = quantization.preset_name_to_scheme(scheme, ["Linear"]).model_dump(mode="json")
    settings = {"quant_method": "compressed-tensors", "format": form, "quantization_status": "compressed"}
    return on_a_layer(quantize), settings | {"config_groups": {"all": group}, "ignore": ["lm_head"]}


def by_bitsandbytes(**options):
    import bitsandbytes

    def quantize(layer):
        packed, state = bitsandbytes.functional.quantize_4bit(layer.weight.data, quant_type="nf4", **options)
        tensors = {f"weight.{name}": tensor for name, tensor in state.as_dict(packed=True).items()}
        return tensors | {"weight": packed}, bitsandbytes.functional.dequantize_4bit(packed, state)

    settings = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
    return on_a_layer(quantize), settings


def by_packing(method):
    def quantize(layer):
        weight = layer.weight.data
        return checkpoints.packed_layer(weight.float(), method, 4, 32, False, False)

    own = {"zero_point": True, "version": "gemm"} if method == "awq" else {"sym": False, "desc_act": False}
    return on_a_layer(quantize), {"quant_method": method, "bits": 4, "group_size": 32, **own}


def by_fp8(block=(48, 64)):
    """With a short last block of rows, as DeepSeek has."""

    def quantize(name, weight):
        counts = [-(-length // step) for length, step in zip(weight.shape[-2:], block)]
        scale = (1 + torch.rand(*weight.shape[:-2], *counts)) * weight.abs().max() / 448
        spread = scale.repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)[..., : weight.shape[-2], :]
        codes = (weight / spread).to(torch.float8_e4m3fn)
        return {name: codes, f"{name}_scale_inv": scale}, codes.float() * spread

    return quantize, {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": block}


def by_mxfp4():
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    def quantize(name, weight):
        experts, inputs, outputs = weight.shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(120, 124, blocks.shape[:-1], dtype=torch.uint8)
        values = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
        return {f"{name}_blocks": blocks, f"{name}_scales": scales}, values

    return quantize, {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}


def stacked(quantize, settings, joint="."):
    """Quantize each expert of a stack as a layer, and stack the parts."""

    def parts(name, weight):
        if weight.dim() == 2:
            return quantize(name, weight)
        each, values = zip(*(quantize("weight", expert) for expert in weight))
        stem = name.removesuffix(".weight")
        names = {part: f"{stem}.{part}" if joint == "." else stem + part.removeprefix("weight") for part in each[0]}
        return {names[part]: torch.stack([one[part] for one in each]) for part in names}, torch.stack(values)

    return parts, settings


def as_one_parameter(**options):
    """bitsandbytes quantizes the whole stack."""
    from bitsandbytes.nn.parametrize import replace_parameter_4bit

    of_a_layer, settings = by_bitsandbytes(**options)

    def parts(name, weight):
        if weight.dim() == 2:
            return of_a_layer(name, weight)
        holder = nn.Module()
        holder.stack = nn.Parameter(weight.clone())
        replace_parameter_4bit(holder, "stack", **options)
        return {key.replace("stack", name): tensor for key, tensor in holder.state_dict().items()}, holder.stack

    return parts, settings | {"bnb_4bit_use_double_quant": bool(options)}


def in_stacks(quantize, settings, kind="qwen3_moe", dtype=torch.float32):
    return requantized(mixture(kind, dtype), quantize, settings, f"{STACKS}|{MATRICES}", save_original_format=False)


def turned(kind):
    """The stacks lie the other way than the architecture has them, and one of the two is square."""
    quantize, settings = by_fp8((64, 64))

    def parts(name, weight):
        tensors, values = quantize(name, weight.mT if weight.dim() == 3 else weight)
        return tensors, values.mT if weight.dim() == 3 else values

    model = decoder(kind, **SIZES, **MIXTURES[kind] | {"moe_intermediate_size": 64})
    return requantized(model, parts, settings, f"{STACKS}|{MATRICES}", save_original_format=False)


def with_a_router(quantize, settings, dtype=torch.float32):
    """As Mixtral was published, when its router was a linear layer. Packing needs a multiple of 32 outputs."""
    model = decoder("mixtral", dtype, **SIZES | {"intermediate_size": 32}, num_local_experts=32)
    return requantized(model, quantize, settings, rf"{MATRICES}|\.gate\.weight$")


def by_old_names(method):
    if method == "gptq":
        quantize, settings = by_packing("gptq")
        names = [f"block_sparse_moe.experts.{expert}.w{layer}" for expert in range(3) for layer in (1, 2, 3)]
        settings["modules_in_block_to_quantize"] = [names]
    else:
        quantize, settings = by_compressed_tensors("W4A16", "pack-quantized")
        settings["config_groups"]["all"]["targets"] = [r"re:.*block_sparse_moe\.experts.*"]
    return requantized(mixture("mixtral", torch.float16), quantize, settings, r"\.w[123]\.weight$")


def but_for_one_expert():
    quantize, settings = w4a16_layers()
    settings["ignore"] += [r"re:.*block_sparse_moe\.experts\.1\..*"]
    return requantized(mixture("mixtral"), quantize, settings, r"(_proj|[02]\.w[123])\.weight$")


def without_the_prefix(source, reference):
    with_tensors(source, lambda tensors: {name.removeprefix("model."): each for name, each in tensors.items()})
    return source, reference


def w4a16_layers():
    return by_compressed_tensors("W4A16", "pack-quantized")


STACKS = r"experts\.(gate_up|down)_proj$"
# The checkpoint; the dB that its arithmetic allows; QMoE, or else the kernel in the loop over experts.
EXPERTS = {
    "W4A16": (lambda: requantized(mixture(), *by_compressed_tensors("W4A16", "pack-quantized")), 95, "QMoE"),
    "W4A16 of Mixtral": (
        lambda: requantized(mixture("mixtral"), *by_compressed_tensors("W4A16", "pack-quantized")),
        *(95, "QMoE"),
    ),
    "W8A8": (lambda: requantized(mixture(), *by_compressed_tensors("W8A8", "int-quantized")), 25, "MatMulInteger"),
    "FP8": (lambda: requantized(mixture(), *by_compressed_tensors("FP8_DYNAMIC", "float-quantized")), 14, "Gemm"),
    "NVFP4": (
        lambda: requantized(mixture(dtype=torch.bfloat16), *by_compressed_tensors("NVFP4A16", "nvfp4-pack-quantized")),
        *(35, "QMoE"),
    ),
    "GPTQ": (lambda: requantized(mixture(dtype=torch.float16), *by_packing("gptq")), 40, "QMoE"),
    "AWQ": (lambda: requantized(mixture(dtype=torch.float16), *by_packing("awq")), 40, "QMoE"),
    "NF4": (lambda: requantized(mixture(), *by_bitsandbytes()), 95, "MatMulBnb4"),
    "fine-grained FP8": (lambda: requantized(mixture(), *by_fp8()), 95, "Gemm"),
    "stacked FP8": (lambda: in_stacks(*by_fp8()), 95, "Gemm"),
    "transposed FP8": (lambda: in_stacks(*by_fp8(), "gpt_oss"), 95, "Gemm"),
    "Granite's FP8": (
        lambda: requantized(mixture("granitemoe"), *by_fp8(), r"(_proj|_linear).weight$"),
        95,
        "Gemm",
    ),
    "a square stack as a linear layer's": (lambda: turned("gpt_oss"), 95, "Gemm"),
    "a square transposed stack": (lambda: turned("qwen3_moe"), 95, "Gemm"),
    "stacked W4A16": (lambda: in_stacks(*stacked(*w4a16_layers())), 95, "QMoE"),
    "W4A16 parameters": (lambda: in_stacks(*stacked(*w4a16_layers(), joint="_")), 95, "QMoE"),
    "stacked W8A8": (
        lambda: in_stacks(*stacked(*by_compressed_tensors("W8A8", "int-quantized"))),
        25,
        "MatMulInteger",
    ),
    "stacked FP8 by channel": (
        lambda: in_stacks(*stacked(*by_compressed_tensors("FP8_DYNAMIC", "float-quantized"), joint="_")),
        *(14, "Gemm"),
    ),
    "stacked NVFP4": (
        lambda: in_stacks(*stacked(*by_compressed_tensors("NVFP4A16", "nvfp4-pack-quantized")), dtype=torch.bfloat16),
        *(35, "QMoE"),
    ),
    "stacked GPTQ": (lambda: in_stacks(*stacked(*by_packing("gptq")), dtype=torch.float16), 40, "QMoE"),
    "stacked AWQ": (lambda: in_stacks(*stacked(*by_packing("awq")), dtype=torch.float16), 40, "QMoE"),
    "stacked layers in NF4": (lambda: in_stacks(*stacked(*by_bitsandbytes())), 95, "MatMulBnb4"),
    "stacked NF4": (lambda: in_stacks(*as_one_parameter()), 95, "MatMulBnb4"),
    "stacked NF4 with quantized scales": (
        lambda: in_stacks(*as_one_parameter(compress_statistics=True)),
        95,
        "MatMulBnb4",
    ),
    "a router in NF4": (lambda: with_a_router(*by_bitsandbytes()), 95, "MatMulBnb4"),
    "a router in GPTQ": (lambda: with_a_router(*by_packing("gptq"), torch.float16), 40, "QMoE"),
    "W4A16 by old names": (lambda: by_old_names("compressed-tensors"), 40, "QMoE"),
    "GPTQ by old names": (lambda: by_old_names("gptq"), 40, "QMoE"),
    "one float expert": (but_for_one_expert, 95, "one by one"),
    "no prefix": (lambda: without_the_prefix(*requantized(mixture(), *w4a16_layers())), 95, "QMoE"),
    "MXFP4": (lambda: requantized(mixture("gpt_oss"), *by_mxfp4(), STACKS), 95, "QMoE"),
}


@pytest.mark.parametrize("name", EXPERTS)
def test_experts_keep_their_codes(name, tmp_path):
    make, decibels, kernel = EXPERTS[name]
    source, reference = make()
    pretrained(source, tmp_path)
    assert agreement(tmp_path, reference) > decibels
    assert size(tmp_path, "*.data") < 1.2 * size(source, "*.safetensors")
    file = File(tmp_path / "model.onnx")
    loops = [node.attribute[0].g for node in file.proto.graph.node if node.op_type == "Loop"]
    expected = {"QMoE": (1, 0), "one by one": (0, 3)}.get(kernel, (0, 1))
    assert (file.operators["QMoE"], file.operators["NonZero"]) == expected
    assert all(kernel in {node.op_type for node in all_nodes(body)} for body in loops)


@pytest.mark.filterwarnings("ignore:The tensors of this model's cache differ")
@pytest.mark.parametrize(
    ("target", "scheme", "kind"),
    [
        ("onnxruntime", "W4A16_ASYM", "deepseek_v3"),
        ("onnxruntime", "W8A16", "qwen2_moe"),
        ("onnx", "W4A16", "qwen2_moe"),
    ],
)
def test_ten_times_the_experts_take_no_more_nodes(target, scheme, kind, tmp_path):
    """Both families have a shared expert, and DeepSeek chooses in groups, by other scores than the shares."""
    tokens, counts = np.random.default_rng(0).integers(3, 48, (1, 60)), []
    for experts in (4, 40):
        sizes = {"moe_intermediate_size": 128, "num_experts_per_tok": 2, "shared_expert_intermediate_size": 128}
        sizes |= {"num_experts": experts} if kind == "qwen2_moe" else LATENT | {"n_routed_experts": experts}
        quantize, settings = by_compressed_tensors(scheme, "pack-quantized")
        settings |= {"ignore": [*settings["ignore"], "re:.*(shared_expert_gate|with_mqa)"]}
        source, reference = requantized(decoder(kind, **SIZES | sizes), quantize, settings)
        pretrained(source, folder := tmp_path / str(experts), target, all_logits=True)
        file, feeds = File(folder / "model.onnx"), {"input_ids": tokens, "attention_mask": np.ones_like(tokens)}
        (logits,) = file.session.run(["logits"], feeds | Chat(folder).state)
        assert sqnr(reference(torch.tensor(tokens)).logits.detach().numpy(), logits) > 95
        assert (file.operators["QMoE"], file.operators["Loop"]) == ((1, 0) if target == "onnxruntime" else (0, 1))
        counts.append(file.operators.total())
    assert counts[0] == counts[1]


def test_weights_that_would_fill_the_memory_are_verified_without_unpacking_them_ahead(tmp_path, monkeypatch):
    from torch_onnx_q._targets.onnxruntime import _host

    source, _ = requantized(decoder(**SIZES), *by_fp8())
    assert pretrained(source, tmp_path).timing is not None
    monkeypatch.setattr(_host, "_MOST_FOLDED_BYTES", 4 * 128 * 128 * 6)  # The floats of its layers.
    result = pretrained(source, tmp_path)
    assert result.timing is None and sum("to unpack its weights" in note for note in result.notes) == 1


def test_experts_in_planes_verify_without_the_runtimes_folding(tmp_path, monkeypatch):
    from torch_onnx_q._targets.onnxruntime import _host

    monkeypatch.setattr(_host, "_MOST_FOLDED_BYTES", 0)
    assert any("to unpack its weights" in note for note in pretrained(EXPERTS["MXFP4"][0]()[0], tmp_path).notes)


@pytest.mark.parametrize("name", ["MXFP4", "W8A16"])
def test_inexact_experts_verify(name, tmp_path):
    in_8_bits = name == "W8A16"
    source, reference = (
        requantized(mixture(), *by_compressed_tensors(name, "pack-quantized")) if in_8_bits else EXPERTS[name][0]()
    )
    with torch_onnx_q.options(exact=False):
        pretrained(source, tmp_path)
    assert 25 < agreement(tmp_path, reference) < 60


def test_experts_that_compressed_tensors_has_left_in_float(tmp_path):
    quantize, settings = by_compressed_tensors("W4A16", "pack-quantized")
    ignoring = settings | {"ignore": ["lm_head", "re:.*experts.*"]}
    source, reference = requantized(mixture(), quantize, ignoring, r"self_attn\..*_proj.weight$")
    pretrained(source, tmp_path)
    assert agreement(tmp_path, reference) > 95 and File(tmp_path / "model.onnx").operators["MatMulNBits"] == 2


def test_a_layer_for_predicting_further_tokens_is_left_out(tmp_path):
    sizes = {"num_key_value_heads": 4, "q_lora_rank": 64, "kv_lora_rank": 64, "v_head_dim": 32, "head_dim": None}
    model = decoder("deepseek_v3", **SIZES | sizes, qk_rope_head_dim=16, qk_nope_head_dim=16)
    source, reference = requantized(model, *by_fp8())
    with_tensors(source, lambda own: own | {key.replace("s.0.", "s.61."): own[key].clone() for key in own})
    with pytest.warns(torch_onnx_q.ExportWarning, match="differ in shape"):
        pretrained(source, tmp_path)
    assert agreement(tmp_path, reference) > 95 and size(tmp_path, "*.data") < 0.7 * size(source, "*.safetensors")


def test_verification_finds_another_expert_even_if_no_token_goes_to_it(tmp_path):
    model = decoder("qwen3_moe", **SIZES, **MIXTURES["qwen3_moe"])
    source, _ = requantized(model, *by_fp8())
    tensors = load_file(source / "model.safetensors")
    tensors["model.layers.0.mlp.gate.weight"].zero_()  # All tokens then choose alike.
    save_file(tensors, source / "model.safetensors")
    pretrained(source, tmp_path, verify=False)
    results = []
    for expert in range(3):
        name = f"model.layers.0.mlp.experts.{expert}.up_proj.weight_scale_inv"
        save_file(tensors | {name: 2 * tensors[name]}, source / "model.safetensors")
        results.append(main(["verify", str(source), str(tmp_path)]))
    assert results == [3, 3, 3]


def by_hqq(folder, through_transformers):
    from hqq.core.quantize import BaseQuantizeConfig
    from hqq.models.hf.base import AutoHQQHFModel

    model = decoder("qwen2", **SIZES, tie_word_embeddings=True)
    AutoHQQHFModel.quantize_model(model, BaseQuantizeConfig(4, 64), compute_dtype=torch.float32, device="cpu")
    if not through_transformers:
        AutoHQQHFModel.save_quantized(model, str(folder))
        return model
    model.save_pretrained(folder)
    edited(folder, quantization_config={"quant_method": "hqq", "quant_config": BaseQuantizeConfig(4, 64)})
    return model


def by_quanto(folder, **types):
    from optimum.quanto import QuantizedModelForCausalLM

    model = QuantizedModelForCausalLM.quantize(decoder("qwen2", **SIZES, tie_word_embeddings=True), **types)
    model.save_pretrained(folder)
    return model


OWN_FOLDERS = {
    "HQQ": lambda folder: by_hqq(folder, False),
    "HQQ in safetensors": lambda folder: by_hqq(folder, True),
    "quanto int4": lambda folder: by_quanto(folder, weights="qint4"),
    "quanto int8": lambda folder: by_quanto(folder, weights="qint8", exclude="lm_head"),
}


@pytest.mark.parametrize("name", OWN_FOLDERS)
def test_a_folder_as_its_library_saves_it(name, tmp_path):
    (source := tmp_path / "source").mkdir()
    model = OWN_FOLDERS[name](source)
    assert len(pretrained(source, tmp_path / "out").layers) >= checkpoints.LAYERS
    assert agreement(tmp_path / "out", model) > 90
    assert size(tmp_path / "out", "*.data") < 1.3 * size(source)


def transformed(folder, kind, location, targets, **settings):
    """A W4A16 checkpoint with one online transform, and the library's model before it was saved."""
    from compressed_tensors import transform
    from compressed_tensors.compressors import ModelCompressor

    model = decoder(**SIZES)
    uses = [transform.TransformArgs(targets=targets, location=location)]
    uses.append(transform.TransformArgs(targets=["re:.*o_proj"], location="weight_input", inverse=True))
    scheme = transform.TransformScheme(type=kind, apply=uses, **settings)
    transform.apply_transform_config(model, transform.TransformConfig(config_groups={"R": scheme}))
    compressor = ModelCompressor.from_pretrained_model(checkpoints.calibrated_by_compressed_tensors(model, "W4A16"))
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    return model


TRANSFORMS = {
    "SpinQuant's R4": ("hadamard", "input", ["re:.*down_proj"], {"head_dim": 32}),
    "SpinQuant's R3": ("hadamard", "q_attn", ["re:.*self_attn$"], {"head_dim": 32}),
    "a transform of keys": ("hadamard", "k_cache", ["re:.*self_attn$"], {"head_dim": 32}),
    "QuIP's input": ("random-hadamard", "input", ["re:.*[qkv]_proj"], {}),
    "QuIP's output": ("random-matrix", "output", ["re:.*(gate|up)_proj"], {}),
    "a shuffled one": ("hadamard", "input", ["re:.*(gate|up)_proj"], {"randomize": True}),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_online_transforms_are_applied(name, tmp_path):
    *arguments, settings = TRANSFORMS[name]
    model = transformed(tmp_path / "source", *arguments, **settings)
    pretrained(tmp_path / "source", tmp_path / "out")
    assert agreement(tmp_path / "out", model) > 90
    assert File(tmp_path / "out/model.onnx").operators["MatMulNBits"] >= 4


@pytest.mark.parametrize("inner", [256, 384])
def test_the_rotation_of_gptq_is_applied(inner, tmp_path):
    import gptqmodel

    model = decoder(dtype=torch.float16, **SIZES | {"intermediate_size": inner})
    quantize, settings = by_packing("gptq")
    source, unrotated = requantized(model, quantize, settings | {"rotation": "hadamard", "meta": MADE_BY})
    checkpoints.add_a_tokenizer(source)
    judge = gptqmodel.GPTQModel.load(str(source), device="cpu", backend="gptq_torch", dtype=torch.float16).model
    pretrained(source, tmp_path)
    assert agreement(tmp_path, judge) > 40 > 10 > agreement(tmp_path, unrotated)
    assert File(tmp_path / "model.onnx").operators["MatMulNBits"] == 4


def with_an_adapter(folder, base=None):
    base = base or checkpoints.published(checkpoints.bitsandbytes(load_in_4bit=True, bnb_4bit_quant_type="nf4"))
    model = checkpoints.with_lora(checkpoints.loaded(base))
    model.save_pretrained(folder)
    return model


def test_an_adapter_stays_beside_its_quantized_base(tmp_path):
    model = checkpoints.on_the_portable_kernel(with_an_adapter(tmp_path / "adapter"))
    pretrained(tmp_path / "adapter", tmp_path / "out")
    file = File(tmp_path / "out/model.onnx")
    assert agreement(tmp_path / "out", model) > 90 and file.operators["MatMulBnb4"] >= 4
    assert sum("lora_" in tensor.name for tensor in file.proto.graph.initializer) == 4
    assert main(["verify", str(tmp_path / "adapter"), str(tmp_path / "out")]) == 0


def test_a_float_base_is_quantized_as_the_adapters_folder_records(tmp_path):
    from transformers import BitsAndBytesConfig

    settings = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
    rope = {"rope_type": "default", "rope_theta": 50.0}  # The adapter's config counts as a whole.
    quantization = BitsAndBytesConfig(**settings)
    base = checkpoints.published(checkpoints.llama())
    model = checkpoints.with_lora(checkpoints.loaded(base, quantization_config=quantization, rope_parameters=rope))
    checkpoints.on_the_portable_kernel(model).save_pretrained(tmp_path / "adapter")
    model.config.save_pretrained(tmp_path / "adapter")
    pretrained(tmp_path / "adapter", tmp_path / "out")
    assert agreement(tmp_path / "out", model) > 90 and File(tmp_path / "out/model.onnx").operators["MatMulBnb4"] >= 4
    assert main(["verify", str(tmp_path / "adapter"), str(tmp_path / "out")]) == 0


def test_an_adapter_on_packed_codes_brings_its_end_tokens(tmp_path):
    base, plain = requantized(decoder(**SIZES), *by_compressed_tensors("W4A16", "pack-quantized"))
    model = checkpoints.with_lora(plain)
    model.peft_config["default"].base_model_name_or_path = str(base)
    model.save_pretrained(tmp_path / "adapter")
    (tmp_path / "adapter/generation_config.json").write_text('{"eos_token_id": [2, 7]}')
    pretrained(tmp_path / "adapter", tmp_path)
    assert agreement(tmp_path, model) > 95 and File(tmp_path / "model.onnx").operators["MatMulNBits"] >= 4
    assert json.loads((tmp_path / "genai_config.json").read_text())["model"]["eos_token_id"] == [2, 7]


def with_tensors(folder, change, file="model.safetensors"):
    save_file(change(load_file(folder / file)), folder / file)
    return folder


def with_settings_of_adapter(folder, **fields):
    with_an_adapter(folder)
    settings = json.loads((folder / "adapter_config.json").read_text())
    (folder / "adapter_config.json").write_text(json.dumps(settings | fields))
    return folder


def on_a_float_base(folder):
    with_an_adapter(folder, checkpoints.published(checkpoints.llama()))
    return folder


def fp8():
    return requantized(decoder(**SIZES), *by_fp8())[0]


def w4a16():
    return requantized(mixture(), *by_compressed_tensors("W4A16", "pack-quantized"))[0]


def cut_short(folder):
    (folder / "model.safetensors").write_bytes((folder / "model.safetensors").read_bytes()[:-100])
    return folder


def without_a_shard(folder):
    (folder / "model.safetensors").rename(folder / "one.safetensors")
    index = {"metadata": {}, "weight_map": {"lm_head.weight": "one.safetensors", "other": "two.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return folder


def without(part):
    return lambda tensors: {name: tensor for name, tensor in tensors.items() if part not in name}


def halved(part):
    return lambda tensors: {name: each[: len(each) // 2] if part in name else each for name, each in tensors.items()}


def without_its_transform(folder):
    transformed(folder, *TRANSFORMS["QuIP's input"][:3])
    return with_tensors(folder, without("R_input"))


def hqq_without_a_bias(folder):
    by_hqq(folder, True)
    return with_tensors(folder, without("v_proj.bias"))


REFUSED = {
    "a missing bias": (hqq_without_a_bias, "lacks.*v_proj.bias"),
    "DoRA": (lambda folder: with_settings_of_adapter(folder, use_dora=True), "is a DoRA"),
    "a cut file": (lambda _: cut_short(fp8()), "'model.safetensors'.*cut short"),
    "a missing shard": (lambda _: without_a_shard(fp8()), "lacks its file 'two.safetensors'"),
    "a missing scale": (lambda _: with_tensors(fp8(), without("q_proj.weight_scale")), "q_proj.weight_scale_inv"),
    "too few scales": (lambda _: with_tensors(fp8(), halved("q_proj.weight_scale")), r"q_proj.weight_scale_inv.*shape"),
    "another width": (lambda _: edited(fp8(), intermediate_size=256), r"_proj.weight.*\[128, 128\]"),
    "a short norm": (lambda _: with_tensors(fp8(), halved("model.norm")), r"model.norm.weight.*\[64\]"),
    "a missing expert": (lambda _: with_tensors(w4a16(), without("experts.1.")), r"lacks.*experts\.1\."),
    "a further expert": (lambda _: edited(w4a16(), num_experts=2, num_local_experts=2), "experts.2|gate.weight"),
    "blocks across inputs": (lambda _: in_stacks(*as_one_parameter(), "gpt_oss")[0], "do not run along the inputs"),
    "unusual experts": (lambda _: in_stacks(*by_fp8(), "llama4_text")[0], "Llama4TextExperts does not have"),
    "a short stack": (lambda _: with_tensors(in_stacks(*by_fp8())[0], halved("down_proj_scale")), "has 1 experts"),
    "a short expert": (lambda _: with_tensors(w4a16(), halved("1.up_proj.weight_packed")), r"1\.up_proj"),
    "a missing transform": (without_its_transform, "R_input.weight"),
    "a float base": (on_a_float_base, "does not record how it was quantized"),
    "an absent base": (lambda folder: with_settings_of_adapter(folder, base_model_name_or_path="a/b"), "'a/b'"),
    "other layers": (lambda folder: with_settings_of_adapter(folder, target_modules=["q_proj"]), "down_proj.lora"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_is_damaged_or_does_not_fit_is_named(name, tmp_path):
    make, message = REFUSED[name]
    with pytest.raises(ExportError, match=message):
        pretrained(make(tmp_path / "source"), tmp_path / "out")
    assert not (tmp_path / "out").exists()
