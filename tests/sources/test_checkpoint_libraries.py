"""Language models as they are published."""

import functools
from unittest import mock

import pytest
import torch
from torch import bfloat16, float16, float32, nn

import checkpoints
import torch_onnx_q
import zoo
from checkpoints import (
    LAYERS,
    WEIGHTS,
    after_a_call,
    bitsandbytes,
    calibrated_by_compressed_tensors,
    compressed_tensors,
    llama,
    logits,
    packed,
    tokens,
    with_lora,
)
from measuring import sqnr
from promise import greedy_tokens, kept, noise
from support import File, exported
from torch_onnx_q import ExportError

pytestmark = pytest.mark.libraries
ROUNDED = 22  # Activations are quantized, so that a last bit flips a code now and then.
COARSE = 10  # And to 4 bits, so that one flip is a large error. `test_block_formats` has those layers alone.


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
desc_act = functools.partial(packed, "gptq", desc_act=True, second_format=True)
mx = functools.partial(torchao, "MXDynamicActivationMXWeightConfig")
FP4 = torch.float4_e2m1fn_x2
TWO_PLANES = "two MatMulNBits"
GROUPS = {"strategy": "group", "group_size": 32}
STATIC_W8A8 = {"weights": integers(8, strategy="channel"), "input_activations": integers(8, symmetric=False)}
TOKENS = {
    "weights": integers(4, strategy="channel"),
    "input_activations": integers(8, strategy="token", dynamic=True, symmetric=False),
}
NBITS, BNB4, INTEGER, EXPANDED = "MatMulNBits", "MatMulBnb4", "integer", None

E4M3, E2M1 = "float8_e4m3fn", "float4_e2m1"
ASYMMETRIC = {"weights": integers(4, symmetric=False, actorder="weight", **GROUPS)}
# How to make it, the agreement, the scheme, the bits that a weight takes with its scales, and ONNX Runtime's kernel.
BITSANDBYTES = {
    "nf4": (nf4, 35, "nf4 in groups of 64", 4.5, BNB4),
    "double": (lambda: nf4(bfloat16, bnb_4bit_use_double_quant=True), 30, "nf4 in groups of 64, with", 4.2, BNB4),
    "fp4": (lambda: bitsandbytes(float16, load_in_4bit=True), 35, "fp4 in groups of 64", 4.5, BNB4),
    "int8": (lambda: llm_int8(llm_int8_threshold=0.0), 35, "int8 per channel", 8.3, INTEGER),
    "outliers": (lambda: llm_int8(float16, llm_int8_threshold=2.5), 30, "int8 per channel", 8.3, INTEGER),
    "lora": (lambda: with_lora(nf4()), 35, "nf4 in groups of 64", 5.1, BNB4),
    "int8 lora": (lambda: with_lora(llm_int8(bfloat16)), ROUNDED, "int8 per channel", 8.9, INTEGER),
}
COMPRESSED_TENSORS = {
    "W4A16": (lambda: compressed_tensors("W4A16"), 100, "int4", 4.3, NBITS),
    "asymmetric": (lambda: compressed_tensors(ASYMMETRIC, bfloat16), 30, "int4 in groups of 32", 4.8, NBITS),
    "W8A16": (lambda: compressed_tensors("W8A16", float16), 50, "int8", 8.3, NBITS),
    "W8A8": (lambda: compressed_tensors("W8A8", bfloat16), ROUNDED, "int8 per channel", 8.2, INTEGER),
    "static": (lambda: compressed_tensors(STATIC_W8A8), 35, "int8 per channel", 8.3, INTEGER),
    "W4A8": (lambda: compressed_tensors(TOKENS), 35, "int4 per channel", 4.3, INTEGER),
    "FP8": (lambda: compressed_tensors("FP8"), 30, f"{E4M3} per tensor", 8.1, EXPANDED),
    "FP8 channels": (lambda: compressed_tensors("FP8_DYNAMIC", float16), ROUNDED, f"{E4M3} per channel", 8.2, EXPANDED),
    "FP8 blocks": (lambda: compressed_tensors("FP8_BLOCK"), 30, E4M3, 8.1, EXPANDED),
    "NVFP4A16": (
        lambda: compressed_tensors("NVFP4A16", bfloat16),
        30,
        f"{E2M1} in groups of 16, with",
        4.5,
        TWO_PLANES,
    ),
    "NVFP4": (lambda: compressed_tensors("NVFP4", bfloat16), COARSE, f"{E2M1} in groups of 16", 4.5, TWO_PLANES),
    "MXFP4": (lambda: compressed_tensors("MXFP4", bfloat16), COARSE, f"{E2M1} in groups of 32, with", 4.3, TWO_PLANES),
    "in memory": (lambda: calibrated_by_compressed_tensors(llama(), "W4A16_ASYM"), 100, "int4", 4.4, NBITS),
    "lora": (lambda: with_lora(after_a_call(compressed_tensors("W4A16"))), 100, "int4", 4.9, NBITS),
}
GPTQ = {
    "4 bits": (lambda: packed("gptq"), 50, "uint4 in groups of 32", 4.8, NBITS),
    "desc_act": (lambda: desc_act(4, dtype=bfloat16), 30, "uint4 in groups of 32, in activation order", 5.0, NBITS),
    "float32": (lambda: packed("gptq", dtype=float32), 50, "uint4 in groups of 32", 5.3, NBITS),
    "2 bits": (lambda: packed("gptq", 2), 50, "uint2 in groups of 32", 2.8, NBITS),
    "3 bits": (lambda: desc_act(3), 50, "uint3 in groups of 32, in activation order", 4.0, NBITS),
    "8 bits": (lambda: packed("gptq", 8), 50, "uint8 in groups of 32", 8.8, NBITS),
    "lora": (lambda: with_lora(packed("gptq")), 50, "uint4 in groups of 32", 5.4, NBITS),
    "awq": (lambda: packed("awq"), 50, "uint4 in groups of 32", 4.8, NBITS),
    "auto-round": (lambda: packed("auto-round", dtype=float32), 50, "uint4 in groups of 32", 5.3, NBITS),
    "auto-round 3 bits": (lambda: packed("auto-round", 3), 50, "uint3 in groups of 32", 3.8, NBITS),
    "auto-round 2 bits": (lambda: packed("auto-round", 2, dtype=bfloat16), 30, "uint2 in groups of 32", 2.8, NBITS),
    "auto-round 8 bits": (lambda: packed("auto-round", 8), 50, "uint8 in groups of 32", 8.8, NBITS),
}
HQQ = {
    "1 bit": (lambda: hqq(1), 100, "uint1 in groups of 64", 2, NBITS),
    "2 bits": (lambda: hqq(2, float16), 50, "uint2 in groups of 64", 2.5, NBITS),
    "3 bits": (lambda: hqq(3), 100, "uint3 in groups of 64", 4, NBITS),
    "columns": (lambda: hqq(4, bfloat16, axis=0), 28, "uint4", 4.5, EXPANDED),
    "8 bits": (lambda: hqq(8), 100, "uint8 in groups of 64", 9, EXPANDED),
    "lora": (lambda: with_lora(hqq(4)), 100, "uint4 in groups of 64", 5.6, NBITS),
}
QUANTO = {
    "int2": (lambda: quanto("int2"), 100, "uint2", 2.5, NBITS),
    "int4": (lambda: quanto("int4", bfloat16), 28, "uint4", 4.3, NBITS),
    "int8": (lambda: quanto("int8", float16), 50, "int8 per channel", 8.2, NBITS),
    "float8 lora": (lambda: with_lora(quanto("float8")), 100, f"{E4M3} per channel", 8.9, EXPANDED),
}
TORCHAO = {
    "NVFP4": (lambda: torchao("NVFP4WeightOnlyConfig"), 30, f"{E2M1} in groups of 16", 4.5, TWO_PLANES),
    "unwrapped": (
        lambda: torchao("NVFP4WeightOnlyConfig", unwrap=True),
        30,
        f"{E2M1} in groups of 16",
        4.5,
        TWO_PLANES,
    ),
    "MXFP8": (mx, 18, f"{E4M3} in groups of 32, with float8_e8m0 scales", 8.3, EXPANDED),
    "lora": (lambda: with_lora(torchao("NVFP4WeightOnlyConfig")), 30, f"{E2M1} in groups of 16", 5.1, TWO_PLANES),
    "MXFP4": (lambda: mx(weight_dtype=FP4, activation_dtype=FP4), COARSE, f"{E2M1} in groups of 32", 4.3, TWO_PLANES),
}
LIBRARIES = {
    "bitsandbytes": BITSANDBYTES,
    "compressed-tensors": COMPRESSED_TENSORS,
    "gptq": GPTQ,
    "hqq": HQQ,
    "quanto": QUANTO,
    "torchao": TORCHAO,
}
CASES = {f"{library} {name}": case for library, cases in LIBRARIES.items() for name, case in cases.items()}
FLOAT_PARTS = 4 * 2 * 128 * checkpoints.VOCABULARY + 6000  # The embedding, the head, norms, tables and shapes.


IN_CI = {
    "bitsandbytes": ("double", "outliers", "lora"),
    "compressed-tensors": ("asymmetric", "static", "FP8", "NVFP4A16"),
    "gptq": ("desc_act", "awq", "auto-round"),
    "hqq": ("8 bits", "lora"),
    "quanto": ("int2", "int8"),
    "torchao": ("NVFP4", "MXFP4"),
}


def with_marks(case):
    library, name = case.split(" ", 1)
    return pytest.param(case, marks=[] if name in IN_CI[library] else pytest.mark.long)


@pytest.mark.parametrize("name", list(map(with_marks, CASES)))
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
    expanded = [note for note in after_running.notes if "to float as it loads the file" in note]
    assert bool(expanded) == (kernel is EXPANDED), expanded
    if kernel in (NBITS, BNB4, TWO_PLANES):
        operator, copies = (NBITS, 2) if kernel is TWO_PLANES else (kernel, 1)
        nodes = (node for node in after_running.proto.graph.node if node.op_type == operator)
        outputs = sum(each.i for node in nodes for each in node.attribute if each.name == "N")
        assert outputs == copies * checkpoints.OUTPUTS


@pytest.mark.parametrize("scheme", ["NVFP4", "MXFP4", "MXFP8", "FP8_BLOCK"])
def test_block_formats(scheme):
    """In float32, where no rounding to 16 bits flips a code. The layer's last blocks are short."""
    model = calibrated_by_compressed_tensors(nn.Sequential(nn.Linear(256, 200)).eval(), scheme)
    file = kept(model, noise(5, 256), 100)
    assert file.layers[0].activations == (E2M1 if "FP4" in scheme else E4M3)


@pytest.mark.parametrize("mode", ["FLOOR", "CEIL", "RCEIL"])
@pytest.mark.parametrize("element", [FP4, torch.float8_e5m2, "fp6_e3m2"])
def test_torchaos_mx_layers(element, mode):
    from torchao.prototype.mx_formats.mx_tensor import MXTensor, QuantizeTensorToMXKwargs, ScaleCalculationMode

    layer, settings = nn.Linear(64, 32), QuantizeTensorToMXKwargs(element, 32, ScaleCalculationMode[mode])
    layer.weight = nn.Parameter(MXTensor.to_mx(layer.weight.data, element, 32, act_quant_kwargs=settings), False)
    assert kept(nn.Sequential(layer).eval(), noise(5, 64), 100).largest_float() <= 256


def four_bit_layer(*sizes, kind=None, **settings):
    from bitsandbytes.nn import Linear4bit

    layer = (kind or Linear4bit)(*sizes, quant_type="nf4", **settings).to("cpu").eval()
    layer.support_avx512bf16_for_cpu = False
    return layer


@pytest.mark.parametrize("target", ["onnx", "onnxruntime"])
def test_blocks_that_run_across_rows(target):
    file = kept(nn.Sequential(four_bit_layer(50, 30)).eval(), noise(3, 50), 100, target)
    assert file.bytes < 2200 and file.kernels[BNB4] == (target == "onnxruntime")


def test_the_layout_for_cpus_with_bfloat16_instructions():
    from bitsandbytes.functional import _convert_weight_packed_for_cpu

    layer, (x,) = four_bit_layer(128, 64), noise(3, 128)(0)
    expected = layer(x).detach()
    layer.weight.data, _ = _convert_weight_packed_for_cpu(layer.weight.data, layer.weight.quant_state)
    with mock.patch.object(type(layer), "forward", lambda self, x: x[:, :64]):  # The kernel needs such a CPU.
        (actual,) = exported(nn.Sequential(layer).eval(), x)(x)
    assert sqnr(expected.numpy(), actual) > 45


def test_an_empty_batch_does_not_reach_the_kernel_of_bitsandbytes_that_crashes_on_it():
    from bitsandbytes.nn import Linear4bit

    model, x = nn.Sequential(Linear4bit(64, 32, quant_type="nf4").to("cpu")).eval(), torch.randn(4, 64)
    model(x)  # On a CPU with bfloat16 instructions, that repacks it.
    program = torch_onnx_q.export(model, (x,), dynamic_shapes=({0: "batch"},), verbose=False)
    assert torch_onnx_q.verify(model, program, [(x,), (x[:0],)]).ok


def test_an_input_without_outliers_and_a_row_of_zeros():
    from bitsandbytes.nn import Linear8bitLt

    model = nn.Sequential(Linear8bitLt(64, 32, has_fp16_weights=False, threshold=6.0).to("cpu")).eval()
    file, (x,) = kept(model, noise(4, 64), 60), noise(4, 64)(0)
    x[0], x[1, 5], x[2, 9] = 0, 40, -7
    assert file.db(x) > 60 and file.db(x[1:2]) > 60


def test_variants_that_cannot_be_taken_are_named():
    from bitsandbytes.nn import Linear4bit, Linear8bitLt

    class Doubled(Linear4bit):
        def forward(self, x):
            return 2 * super().forward(x)

    with pytest.raises(ExportError, match=r"module '0'.*of bitsandbytes.*Doubled overrides.*child module"):
        torch_onnx_q.export(nn.Sequential(four_bit_layer(64, 32, kind=Doubled)).eval(), torch.randn(2, 64))
    with pytest.raises(ExportError, match=r"module '0'.*of bitsandbytes.*has_fp16_weights=False"):
        torch_onnx_q.export(nn.Sequential(Linear8bitLt(64, 32)).eval(), torch.randn(2, 64))
    patched = four_bit_layer(64, 64)
    own = patched.forward
    patched.forward = lambda x: own(x) + x
    with pytest.raises(ExportError, match=r"module '0'.*of bitsandbytes.*has been replaced"):
        torch_onnx_q.export(nn.Sequential(patched).eval(), torch.randn(2, 64))
    model = after_a_call(compressed_tensors("W4A16"))
    model.model.layers[0].mlp.up_proj.weight.data += 0.01
    with pytest.raises(ExportError, match=r"mlp\.up_proj'.*of compressed-tensors.*Quantize it again"):
        torch_onnx_q.export(logits(model), tokens())


def test_verify_judges_by_the_library_and_not_by_our_reader(path):
    model, (x,) = nn.Sequential(four_bit_layer(64, 64), four_bit_layer(64, 32)).eval(), noise(4, 64)(0)
    with mock.patch("torch_onnx_q._sources.bitsandbytes.swap_nibbles", lambda pairs: pairs):
        torch_onnx_q.export(model, (x,), path, verbose=False)
        assert torch_onnx_q.verify(model, path, [(x,)]).first_divergence.module == "0"


def real_compressed_tensors():
    return compressed_tensors({"weights": integers(4, **GROUPS)}, model=zoo.language_model().model)


def real_bitsandbytes():
    return checkpoints.on_the_portable_kernel(nf4(source=zoo.LANGUAGE_MODEL, bnb_4bit_use_double_quant=True))


@pytest.mark.parametrize("make, kernel", [(real_compressed_tensors, NBITS), (real_bitsandbytes, BNB4)])
@pytest.mark.long
def test_smollm_gives_pytorchs_greedy_tokens(make, kernel, path):
    model = zoo.WithCache(make()).eval()
    with torch_onnx_q.options(target="onnxruntime"):
        torch_onnx_q.export(model, model.example(2, 3, 4), path, verbose=False, **model.export_settings())
    file = File(path)
    expected, actual = greedy_tokens(model, file)
    assert torch.equal(actual, expected) and file.kernels[kernel] == 30 * 4
