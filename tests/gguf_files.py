"""Small GGUF files, written by llama.cpp's own package."""

import numpy as np

WIDTH, INNER, HEADS, VOCABULARY = 256, 256, 4, 96
# Where the float16 scales lie in a block of each type, and a size for them that gives weights of about 0.05.
HALVES = {
    "Q4_0": {0: 1e-2},
    "Q4_1": {0: 1e-2, 2: -8e-2},
    "Q5_0": {0: 5e-3},
    "Q5_1": {0: 5e-3, 2: -8e-2},
    "Q8_0": {0: 7e-4},
    "Q2_K": {80: 4e-3, 82: 6e-3},
    "Q3_K": {108: 1e-3},
    "Q4_K": {0: 3e-4, 2: 2e-3},
    "Q5_K": {0: 1e-4, 2: 2e-3},
    "Q6_K": {208: 4e-5},
    "IQ4_NL": {0: 7e-4},
    "IQ4_XS": {0: 4e-5},
    "IQ2_XXS": {0: 1e-3},
}
WORDS = ["<pad>", "<s>", "</s>", "<|im_end|>", *map(chr, range(33, 122)), "Ġ", "ab", "Ġ1"]
TEMPLATE = "{% for message in messages %}{{ message.content }}<|im_end|>{% endfor %}"


def blocks(kind, shape, random):
    """Random bytes under sensible scales, since the package cannot make K-quants."""
    import gguf

    if kind not in HALVES:
        return gguf.quantize(random.normal(0, 0.05, shape).astype(np.float32), gguf.GGMLQuantizationType[kind])
    count, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    stored = random.integers(0, 256, (*shape[:-1], shape[-1] // count, size), np.uint8)
    for place, scale in HALVES[kind].items():
        scales = (scale * random.uniform(0.5, 1.5, (*stored.shape[:-1], 1))).astype(np.float16)
        stored[..., place : place + 2] = scales.view(np.uint8)
    return stored.reshape(*shape[:-1], -1)


def shapes(experts=0, tied=False):
    matrices = {"attn_q": (WIDTH, WIDTH), "attn_k": (WIDTH // 2, WIDTH), "attn_v": (WIDTH // 2, WIDTH)}
    matrices |= {"attn_output": (WIDTH, WIDTH)}
    for name, shape in {"gate": (INNER, WIDTH), "up": (INNER, WIDTH), "down": (WIDTH, INNER)}.items():
        matrices |= {f"ffn_{name}_exps": (experts, *shape)} if experts else {f"ffn_{name}": shape}
    tables = dict.fromkeys(["token_embd"] if tied else ["token_embd", "output"], (VOCABULARY, WIDTH))
    return tables | {f"blk.0.{name}": shape for name, shape in matrices.items()}


def write(path, kind, architecture="llama", matrices=None, floats=None, settings=None, splitting="smollm", **more):
    """A model of one layer. `floats` and `settings` add to the usual ones, and `more` goes to the writer."""
    import gguf

    random, writer = np.random.default_rng(0), gguf.GGUFWriter(path, architecture, **more)
    sizes = {"context_length": 64, "embedding_length": WIDTH, "feed_forward_length": INNER, "block_count": 1}
    sizes |= {"attention.head_count": HEADS, "attention.head_count_kv": HEADS // 2, "rope.freq_base": 500.0}
    sizes |= {"attention.layer_norm_rms_epsilon": 1e-5, "rope.dimension_count": WIDTH // HEADS}
    for key, value in (sizes | (settings or {})).items():
        add = {int: writer.add_uint32, float: writer.add_float32, str: writer.add_string}[type(value)]
        add(f"{architecture}.{key}", value)
    text = {"tokenizer_model": "gpt2", "tokenizer_pre": splitting, "token_list": WORDS, "token_merges": ["a b", "Ġ 1"]}
    text |= {"token_types": [3] * 4 + [1] * (VOCABULARY - 4), "bos_token_id": 1, "eos_token_id": 2, "name": "small"}
    for key, value in (text | {"chat_template": TEMPLATE}).items():
        getattr(writer, f"add_{key}")(value)
    for name, shape in (matrices or shapes()).items():
        writer.add_tensor(f"{name}.weight", blocks(kind, shape, random), raw_dtype=gguf.GGMLQuantizationType[kind])
    norms = dict.fromkeys(("output_norm.weight", "blk.0.attn_norm.weight", "blk.0.ffn_norm.weight"), (WIDTH,))
    for name, shape in (norms | (floats or {})).items():
        values = random.normal("norm" in name, 0.1, shape) if isinstance(shape, tuple) else shape
        writer.add_tensor(name, np.asarray(values, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def in_floats(path, **fields):
    """The model as transformers reads the file. `fields` are what its config would lack."""
    import torch
    import transformers

    config = transformers.AutoConfig.from_pretrained(path.parent, gguf_file=path.name)
    config.update(fields)
    settings = {"gguf_file": path.name, "dtype": torch.float32, "config": config}
    return transformers.AutoModelForCausalLM.from_pretrained(path.parent, **settings).eval()
