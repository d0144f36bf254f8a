"""A one-layer Llama, published as each library would, and loaded as a user would."""

import json
import pathlib
import tempfile

import torch
from torch import nn

from support import Net

LAYERS = 7
OUTPUTS = 128 + 64 + 64 + 128 + 2 * 256 + 128  # Of those layers, which a file may join.
WEIGHTS = 128 * (128 + 64 + 64 + 128 + 3 * 256)
VOCABULARY = 48


def llama(dtype=torch.float32):
    import transformers

    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=1,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=0.1,
    )
    return transformers.LlamaForCausalLM(config).to(dtype).eval()


def logits(model):
    return Net(lambda m, tokens: m.lm(tokens, use_cache=False).logits.float(), lm=model).eval()


def tokens(trial=0):
    return (torch.randint(VOCABULARY, (2 + trial % 2, 6 + trial), generator=torch.Generator().manual_seed(trial)),)


def published(model):
    folder = pathlib.Path(tempfile.mkdtemp())
    model.save_pretrained(folder)
    return folder


def add_a_tokenizer(folder):
    import tokenizers
    import transformers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(VOCABULARY)}, "0"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", eos_token="2").save_pretrained(folder)


def loaded(folder, dtype=torch.float32, **settings):
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, device_map="cpu", **settings).eval()


def after_a_call(model):
    with torch.no_grad():
        model(*tokens())
    return model


def with_lora(model):
    import peft

    config = peft.LoraConfig(r=4, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    return peft.get_peft_model(model, config).eval()


def replace_linears(model, make):
    for parent in list(model.modules()):
        for name, layer in list(parent.named_children()):
            if type(layer) is nn.Linear:
                setattr(parent, name, make(layer))
    return model.eval()


def bitsandbytes(dtype=torch.float32, source=None, **settings):
    import transformers

    config = transformers.BitsAndBytesConfig(**settings)
    return loaded(source or published(llama(dtype)), dtype, quantization_config=config)


def calibrated_by_compressed_tensors(model, scheme):
    """Rounded to nearest. `scheme` is the name of a preset, or the fields of a scheme."""
    from compressed_tensors import quantization

    groups = {scheme: ["Linear"]} if isinstance(scheme, str) else {"all": {"targets": ["Linear"], **scheme}}
    quantization.apply_quantization_config(
        model, quantization.QuantizationConfig(config_groups=groups, ignore=["lm_head"])
    )
    for layer in model.modules():
        if (own := getattr(layer, "quantization_scheme", None)) is None:
            continue
        _calibrate(layer, "weight", own.weights, layer.weight.data)
        if own.input_activations is not None:
            _calibrate(layer, "input", own.input_activations, torch.tensor([[-5.0, 9.0]]).to(layer.weight))
        layer.quantization_status = quantization.QuantizationStatus.FROZEN
    return model


def _calibrate(layer, side, settings, values):
    from compressed_tensors.quantization import utils

    overall = getattr(layer, f"{side}_global_scale", None)
    if overall is not None:
        overall.data.copy_(utils.generate_gparam(values.min(), values.max()))
    if (scale := getattr(layer, f"{side}_scale", None)) is None:
        return
    rows, columns = scale.shape if scale.dim() == 2 else (1, 1)
    height, width = settings.block_structure or (len(values) // rows, values.shape[1] // columns)
    padded = nn.functional.pad(values, (0, columns * width - values.shape[1], 0, rows * height - len(values)))
    blocks = padded.reshape(rows, height, columns, width)
    found = utils.calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), settings, global_scale=overall)
    for part, value in zip(("scale", "zero_point"), found):
        if (stored := getattr(layer, f"{side}_{part}", None)) is not None:
            stored.data.copy_(value.reshape(stored.shape))


def compressed_tensors(scheme, dtype=torch.float32, model=None):
    from compressed_tensors.compressors import ModelCompressor

    model = calibrated_by_compressed_tensors(model or llama(dtype), scheme)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    folder = published(model)
    compressor.update_config(folder)
    return loaded(folder, dtype)


def _words(codes, bits):
    """Each row's codes as one stream of bits, the first lowest, cut into int32."""
    stream = (codes.long()[..., None] >> torch.arange(bits) & 1).reshape(len(codes), -1, 32)
    return (stream << torch.arange(32)).sum(-1).to(torch.int32)


def packed_layer(weight, method, bits, group, shuffled, second_format):
    """Return its tensors, and the values that they stand for."""
    top, width = 2**bits - 1, weight.shape[1]
    index = (torch.randperm(width) if shuffled else torch.arange(width)) // group
    low, high = weight[:, index.argsort()].unflatten(1, (-1, group)).aminmax(dim=2)
    scales = ((high - low) / top).half()
    zeros = (-low / scales).round().clamp(1, top)
    codes = ((weight / scales[:, index]).round() + zeros[:, index]).clamp(0, top)
    values = (codes - zeros[:, index]) * scales[:, index]
    if method == "awq":
        codes, zeros = (part.T.unflatten(1, (-1, 4, 2)).transpose(2, 3).flatten(1) for part in (codes, zeros))
        return {"qweight": _words(codes, bits), "qzeros": _words(zeros, bits), "scales": scales.T}, values
    stored_zeros = _words(zeros.T if second_format or method == "auto-round" else zeros.T - 1, bits)
    return {"qweight": _words(codes, bits).T, "qzeros": stored_zeros, "scales": scales.T, "g_idx": index.int()}, values


def packed(method, bits=4, group=32, desc_act=False, second_format=False, dtype=torch.float16):
    """A "gptq", an "awq" or an "auto-round" checkpoint."""
    from safetensors.torch import load_file, save_file

    folder = published(llama(torch.float16))
    tensors = load_file(folder / "model.safetensors")
    for key in [key for key in tensors if key.endswith("_proj.weight")]:
        parts, _ = packed_layer(tensors.pop(key).float(), method, bits, group, desc_act, second_format)
        tensors |= {key.replace(".weight", f".{part}"): value.contiguous() for part, value in parts.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    settings = {"zero_point": True, "version": "gemm"}
    if method == "gptq":
        settings = {"sym": False, "desc_act": desc_act, "checkpoint_format": "gptq_v2" if second_format else "gptq"}
    if method == "auto-round":  # It has the second format of zero points.
        settings = {"sym": False, "packing_format": "auto_round", "backend": "auto_round:torch"}
        settings |= {"block_name_to_quantize": "model.layers", "data_type": "int"}
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"quant_method": method, "bits": bits, "group_size": group, **settings}
    (folder / "config.json").write_text(json.dumps(config))
    return loaded(folder, dtype)


def on_the_portable_kernel(model):
    """Keep bitsandbytes from the kernel that it has for some CPUs, which rounds to bfloat16."""
    for module in model.modules():
        module.support_avx512bf16_for_cpu = False
    return model
