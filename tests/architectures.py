"""Small random models of transformers, quantized in memory."""

import torch
from torch import nn

VOCABULARY = 96
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "initializer_range": 0.2,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
DECODERS = {
    "llama": {},
    "qwen3": {"head_dim": 32},
    "gemma3_text": {"head_dim": 32, "sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]},
    "phi": {"hidden_size": 128},
    "phi3": {},
    "mistral": {"sliding_window": 4},
    "gpt2": {"num_key_value_heads": None, "intermediate_size": None},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
}


def decoder(kind="llama", dtype=torch.float32, **settings):
    import transformers

    torch.manual_seed(0)
    fields = {name: value for name, value in (SIZES | DECODERS.get(kind, {}) | settings).items() if value is not None}
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **fields))
    for parameter in model.parameters():
        if parameter.dim() == 1:  # Norms and biases start as ones and zeros, which would hide their faults.
            parameter.data += torch.randn_like(parameter) / 5
    return with_linear_layers(model).to(dtype).eval()


def with_linear_layers(model):
    """GPT-2 has a layer of its own, which quantizers skip."""
    for path, module in list(model.named_modules()):
        if type(module).__name__ == "Conv1D":
            linear = nn.Linear(*module.weight.shape)
            linear.load_state_dict({"weight": module.weight.T, "bias": module.bias})
            model.set_submodule(path, linear)
    return model


def int4(model):
    from torchao import quantization as ao

    ao.quantize_(model, ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32)))
    return model
