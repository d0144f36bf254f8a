"""Language models as they are published."""

import functools

import pytest
import torch
from torch import bfloat16, float16, float32

import checkpoints
from checkpoints import LAYERS, WEIGHTS, bitsandbytes, compressed_tensors, llama, logits, packed, tokens, with_lora
from promise import kept

pytestmark = pytest.mark.libraries
DB = {float32: 100, float16: 50, bfloat16: 30}
ROUNDED = 22  # Activations are quantized, so that a last bit flips a code now and then.


def hqq(bits, dtype=float32, **settings):
    from hqq.core.quantize import BaseQuantizeConfig, HQQLinear

    model, config = llama(dtype), BaseQuantizeConfig(bits, 64, **settings)
    checkpoints.replace_linears(model.model, lambda layer: HQQLinear(layer, config, compute_dtype=dtype, device="cpu"))
    return model


def quanto(weights, dtype=float32):
    from transformers import QuantoConfig

    return checkpoints.loaded(checkpoints.published(llama(dtype)), dtype, quantization_config=QuantoConfig(weights))


def torchao(kind, unwrap=False, **settings):
    from torchao.prototype.mx_formats import inference_workflow
    from torchao.quantization import quantize_
    from torchao.quantization.quantize_.common import KernelPreference
    from torchao.utils import unwrap_tensor_subclass

    model = llama(bfloat16)
    if kind.startswith("MX"):
        settings["kernel_preference"] = KernelPreference.EMULATED
    quantize_(model.model, getattr(inference_workflow, kind)(**settings))
    return unwrap_tensor_subclass(model) if unwrap else model


def integers(bits, **more):
    return {"num_bits": bits, "type": "int", **more}


nf4 = functools.partial(bitsandbytes, load_in_4bit=True, bnb_4bit_quant_type="nf4")
llm_int8 = functools.partial(bitsandbytes, load_in_8bit=True)
mx = functools.partial(torchao, "MXDynamicActivationMXWeightConfig")
FP4 = torch.float4_e2m1fn_x2
GROUPS = {"strategy": "group", "group_size": 32}
STATIC_W8A8 = {"weights": integers(8, strategy="channel"), "input_activations": integers(8, symmetric=False)}
TOKENS = {
    "weights": integers(4, strategy="channel"),
    "input_activations": integers(8, strategy="token", dynamic=True, symmetric=False),
}
NBITS, BNB4, INTEGER, EXPANDED = "MatMulNBits", "MatMulBnb4", "integer", None

# How to make it, the agreement, the scheme, the bits that a weight takes with its scales, and ONNX Runtime's kernel.
CASES = {
    "bitsandbytes nf4": (nf4, 35, "nf4 in groups of 64", 4.5, BNB4),
    "bitsandbytes double": (lambda: nf4(bfloat16, bnb_4bit_use_double_quant=True), 30, "nf4 in groups of 64, with dynamic8 scales", 4.2, BNB4),
    "bitsandbytes fp4": (lambda: bitsandbytes(float16, load_in_4bit=True), 35, "fp4 in groups of 64", 4.5, BNB4),
    "bitsandbytes int8": (lambda: llm_int8(llm_int8_threshold=0.0), 35, "int8 per channel", 8.3, INTEGER),
    "bitsandbytes outliers": (lambda: llm_int8(float16, llm_int8_threshold=2.5), 30, "int8 per channel", 8.3, INTEGER),
    "bitsandbytes lora": (lambda: with_lora(nf4()), 35, "nf4 in groups of 64", 5.1, BNB4),
    "bitsandbytes int8 lora": (lambda: with_lora(llm_int8(bfloat16)), ROUNDED, "int8 per channel", 8.9, INTEGER),
    "compressed W4A16": (lambda: compressed_tensors("W4A16"), 100, "int4", 4.3, NBITS),
    "compressed asymmetric": (lambda: compressed_tensors({"weights": integers(4, symmetric=False, actorder="weight", **GROUPS)}, bfloat16), 30, "int4 in groups of 32", 4.8, NBITS),
    "compressed W8A16": (lambda: compressed_tensors("W8A16", float16), 50, "int8", 8.3, NBITS),
    "compressed W8A8": (lambda: compressed_tensors("W8A8", bfloat16), ROUNDED, "int8 per channel", 8.2, INTEGER),
    "compressed static": (lambda: compressed_tensors(STATIC_W8A8), 35, "int8 per channel", 8.3, INTEGER),
    "compressed W4A8": (lambda: compressed_tensors(TOKENS), 35, "int4 per channel", 4.3, INTEGER),
    "compressed FP8": (lambda: compressed_tensors("FP8"), 30, "float8_e4m3fn per tensor", 8.1, EXPANDED),
    "compressed FP8 channels": (lambda: compressed_tensors("FP8_DYNAMIC", float16), ROUNDED, "float8_e4m3fn per channel", 8.2, EXPANDED),
    "compressed FP8 blocks": (lambda: compressed_tensors("FP8_BLOCK"), 30, "float8_e4m3fn", 8.1, EXPANDED),
    "compressed NVFP4A16": (lambda: compressed_tensors("NVFP4A16", bfloat16), 30, "float4_e2m1 in groups of 16, with float8_e4m3fn scales", 4.5, EXPANDED),
    "compressed NVFP4": (lambda: compressed_tensors("NVFP4", bfloat16), 10, "float4_e2m1 in groups of 16", 4.5, EXPANDED),
    "compressed MXFP4": (lambda: compressed_tensors("MXFP4", bfloat16), 10, "float4_e2m1 in groups of 32, with float8_e8m0 scales", 4.3, EXPANDED),
    "compressed in memory": (lambda: checkpoints.calibrated_by_compressed_tensors(llama(), "W4A16_ASYM"), 100, "int4", 4.4, NBITS),
    "compressed lora": (lambda: with_lora(checkpoints.after_a_call(compressed_tensors("W4A16"))), 100, "int4", 4.9, NBITS),
    "gptq": (lambda: packed("gptq"), 50, "uint4 in groups of 32", 4.8, NBITS),
    "gptq desc_act": (lambda: packed("gptq", desc_act=True, second_format=True, dtype=bfloat16), 30, "uint4 in groups of 32, in activation order", 5.0, NBITS),
    "gptq float32": (lambda: packed("gptq", dtype=float32), 50, "uint4 in groups of 32", 5.3, NBITS),
    "gptq 2 bits": (lambda: packed("gptq", 2), 50, "uint2 in groups of 32", 2.8, NBITS),
    "gptq 3 bits": (lambda: packed("gptq", 3, desc_act=True, second_format=True), 50, "uint3 in groups of 32", 4.0, NBITS),
    "gptq 8 bits": (lambda: packed("gptq", 8), 50, "uint8 in groups of 32", 8.8, NBITS),
    "gptq lora": (lambda: with_lora(packed("gptq")), 50, "uint4 in groups of 32", 5.4, NBITS),
    "awq": (lambda: packed("awq"), 50, "uint4 in groups of 32", 4.8, NBITS),
    "hqq 1 bit": (lambda: hqq(1), 100, "uint1 in groups of 64", 2, NBITS),
    "hqq 2 bits": (lambda: hqq(2, float16), 50, "uint2 in groups of 64", 2.5, NBITS),
    "hqq 3 bits": (lambda: hqq(3), 100, "uint3 in groups of 64", 4, NBITS),
    "hqq columns": (lambda: hqq(4, bfloat16, axis=0), 28, "uint4", 4.5, EXPANDED),
    "hqq 8 bits": (lambda: hqq(8), 100, "uint8 in groups of 64", 9, EXPANDED),
    "hqq lora": (lambda: with_lora(hqq(4)), 100, "uint4 in groups of 64", 5.6, NBITS),
    "quanto int2": (lambda: quanto("int2"), 100, "uint2", 2.5, NBITS),
    "quanto int4": (lambda: quanto("int4", bfloat16), 28, "uint4", 4.3, NBITS),
    "quanto int8": (lambda: quanto("int8", float16), 50, "int8 per channel", 8.2, NBITS),
    "quanto float8": (lambda: quanto("float8"), 100, "float8_e4m3fn per channel", 8.3, EXPANDED),
    "torchao NVFP4": (lambda: torchao("NVFP4WeightOnlyConfig"), 30, "float4_e2m1 in groups of 16", 4.5, EXPANDED),
    "torchao unwrapped": (lambda: torchao("NVFP4WeightOnlyConfig", unwrap=True), 30, "float4_e2m1 in groups of 16", 4.5, EXPANDED),
    "torchao MXFP8": (mx, 18, "float8_e4m3fn in groups of 32, with float8_e8m0 scales", 8.3, EXPANDED),
    "torchao MXFP4": (lambda: mx(weight_dtype=FP4, activation_dtype=FP4), 10, "float4_e2m1 in groups of 32", 4.3, EXPANDED),
}  # fmt: skip
FLOAT_PARTS = 4 * 2 * 128 * checkpoints.VOCABULARY + 6000  # The embedding, the head, norms, tables and shapes.


@pytest.mark.parametrize("name", CASES)
def test_the_file_is_the_checkpoint(name):
    make, db, scheme, bits, kernel = CASES[name]
    model = logits(make())
    file = kept(model, tokens, db, dynamic=(0, 1))
    assert len(file.layers) == LAYERS and all(layer.weights.startswith(scheme) for layer in file.layers), file.schemes
    checked = {layer.module for layer in file.verified.layers}
    assert checked >= {layer.module for layer in file.layers}
    floats = FLOAT_PARTS - 2 * 2 * 128 * checkpoints.VOCABULARY * (model.lm.dtype != float32)
    assert file.bytes <= WEIGHTS * bits / 8 + floats, 8 * (file.bytes - floats) / WEIGHTS
    assert file.integer_kernels >= LAYERS if kernel is INTEGER else not file.integer_kernels

    after_running = kept(model, tokens, db, target="onnxruntime", dynamic=(0, 1))
    expanded = [note for note in after_running.notes if "no packed kernel" in note]
    assert bool(expanded) == (kernel is EXPANDED), expanded
    if kernel in (NBITS, BNB4):
        assert after_running.kernels[kernel] == LAYERS
