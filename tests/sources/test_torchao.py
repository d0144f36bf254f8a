"""PT2E and `quantize_`."""

import numpy as np
import pytest
import torch
from torch import nn
from torchao import quantization as ao
from torchao.prototype.awq import AWQConfig
from torchao.prototype.quantization.int4.inference_workflow import PrototypeInt4WeightOnlyConfig
from torchao.prototype.smoothquant import SmoothQuantConfig
from torchao.quantization import qat
from torchao.quantization.quantize_.workflows.nf4.nf4_tensor import to_nf4

import torch_onnx_q
import zoo
from support import DYNAMIC, Net, axes, exported, mlp
from torch_onnx_q import ExportError

D = torch.ops.quantized_decomposed
I8, F32 = (-128, 127, torch.int8), torch.float32
SCALES, ZEROS = torch.linspace(0.02, 0.05, 8), torch.arange(8) - 3


def round_trip(kind, x, *parameters, end=()):
    codes = getattr(D, f"quantize_per_{kind}")(x, *parameters)
    return codes, getattr(D, f"dequantize_per_{kind}")(codes, *parameters, *end)


DECOMPOSED = {
    "per_tensor": lambda x: round_trip("tensor", x, 0.05, 3, -20, 20, torch.int8),
    "sixteen_bits": lambda x: round_trip("tensor", x, 1e-3, 0, -(2**15), 2**15 - 1, torch.int16),
    "int32": lambda x: round_trip("tensor", x, 1e-3, 0, -(2**31), 2**31 - 1, torch.int32),
    "run_time": lambda x: round_trip("tensor", x, *D.choose_qparams(x, 0, 127, 1e-7, torch.uint8), 0, 127, torch.uint8),
    "run_time_symmetric": lambda x: round_trip(
        "tensor", x, *D.choose_qparams_symmetric(x, -127, 127, 1e-7, torch.int8), *I8
    ),
    "run_time_limits": lambda x: round_trip(
        "tensor", x, SCALES[0], ZEROS[0], -(x > 0).sum(), (x > 0).sum(), torch.int8
    ),
    "per_channel": lambda x: round_trip("channel", x, SCALES, ZEROS, 1, -50, 50, torch.int8),
    "float_zero_points": lambda x: D.dequantize_per_channel((x * 9).to(torch.int8), SCALES, SCALES * 30, 1, *I8),
    "per_token": lambda x: round_trip("token", x, *D.choose_qparams_per_token(x, torch.int8), *I8, end=[F32]),
    "per_token_affine": lambda x: round_trip(
        "token", x, *D.choose_qparams_per_token_asymmetric(x, torch.int8), *I8, end=[F32]
    ),
    "per_token_impl": lambda x: D._choose_qparams_per_token_asymmetric_impl(x, torch.int8),
    "per_group": lambda x: round_trip(
        "channel_group", x, SCALES.view(4, 2), ZEROS.view(4, 2), -8, 7, torch.int8, 4, end=[F32]
    ),
    "fake_quant": lambda x: D.fake_quant_per_channel(x, SCALES, ZEROS, 1, -128, 127),
    "convert": lambda x: D.convert_element_type.no_fuse(x, torch.float16),
}


@pytest.mark.parametrize("name", DECOMPOSED)
def test_decomposed_operator(name):
    assert (
        exported(Net(lambda m, x: DECOMPOSED[name](x)), torch.randn(4, 8)).median_db(lambda n: (torch.randn(4, 8),))
        > 120
    )


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2))
        self.conv, self.head = nn.Conv2d(16, 16, 3, padding=1), nn.Linear(16, 8)

    def forward(self, x):
        x = self.stem(x)
        return self.head(nn.functional.adaptive_avg_pool2d(torch.relu(self.conv(x) + x), 1).flatten(1))


# torchao takes half a minute to prepare a convolution for QAT.
X86_QAT = pytest.param("x86", True, marks=pytest.mark.long)
XNNPACK_QAT = pytest.param("xnnpack", True, marks=pytest.mark.slow)


@pytest.mark.parametrize("name, is_qat", [("x86", False), ("arm", False), ("xnnpack", False), X86_QAT, XNNPACK_QAT])
def test_static_pt2e(name, is_qat, path):
    x = torch.randn(4, 3, 12, 12)
    model = zoo.pt2e(Residual(), x, zoo.quantizer(name, is_qat=is_qat), qat=is_qat)
    file = exported(model, x, dynamic_shapes=({0: DYNAMIC},))
    assert file.median_db(lambda n: (torch.randn(1 + n, 3, 12, 12),)) > 38
    assert file.float_kernels == 0 and file.tensors["conv.weight"].dtype == np.int8


@pytest.mark.parametrize("name", ["x86", "arm", "xnnpack"])
@pytest.mark.parametrize("form", ["module", "program", "decomposed"])
def test_dynamic_pt2e(name, form):
    x = torch.randn(4, 32)
    model = zoo.pt2e(mlp(), x, zoo.quantizer(name, is_dynamic=True))
    if form != "module":
        model = torch.export.export(model, (x,), dynamic_shapes=({0: DYNAMIC},))
    file = exported(model.run_decompositions() if form == "decomposed" else model, x, dynamic_shapes=({0: "n"},))
    assert file.median_db(lambda n: (torch.randn(2 + n, 32),)) > 100
    assert (file.kernels["MatMulIntegerToFloat"], file.float_kernels) == (2, 0)


def test_embedding_quantizer():
    from torchao.quantization.pt2e.quantizer.embedding_quantizer import EmbeddingQuantizer

    indices = torch.randint(50, (2, 3))
    file = exported(zoo.pt2e(nn.Sequential(nn.Embedding(50, 16)), indices, EmbeddingQuantizer()), indices)
    assert file.db(indices) > 120 and file.largest_float() == 50


def calibrated(config):
    def apply(model):
        ao.quantize_(model, config("prepare"))
        for _ in range(3):
            model(torch.randn(1, 8, 128))
        ao.quantize_(model, config("convert"))

    return apply


def nf4(model):
    for layer in model[::2]:
        layer.weight = nn.Parameter(to_nf4(layer.weight.detach()), requires_grad=False)


def by(config):
    return lambda model: ao.quantize_(model, config)


def with_qat(*steps):
    def apply(model):
        for step in steps:
            ao.quantize_(
                model, qat.QATConfig(ao.Int8DynamicActivationIntxWeightConfig(torch.int4, ao.PerGroup(32)), step=step)
            )

    return apply


ASYMMETRIC = ao.MappingType.ASYMMETRIC
# How to quantize, bytes per weight, and whether ONNX Runtime multiplies integers.
CONFIGS = {
    "int8": (by(ao.Int8WeightOnlyConfig()), 1, False),
    "int8_groups": (by(ao.Int8WeightOnlyConfig(granularity=ao.PerGroup(64))), 1, False),
    "int8_dynamic": (by(ao.Int8DynamicActivationInt8WeightConfig()), 1, True),
    "int8_dynamic_per_tensor": (by(ao.Int8DynamicActivationInt8WeightConfig(granularity=ao.PerTensor())), 1, True),
    "int8_dynamic_asymmetric": (by(ao.Int8DynamicActivationInt8WeightConfig(act_mapping_type=ASYMMETRIC)), 1, True),
    "int8_static": (
        by(ao.Int8StaticActivationInt8WeightConfig(torch.tensor([[0.03]]), granularity=ao.PerTensor())),
        1,
        True,
    ),
    "smoothquant": (
        calibrated(lambda step: SmoothQuantConfig(ao.Int8DynamicActivationInt8WeightConfig(), step)),
        1,
        True,
    ),
    "int4": (by(ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32))), 0.5, False),
    "int4_asymmetric": (by(ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(64), ASYMMETRIC)), 0.5, False),
    "int3_per_channel": (by(ao.IntxWeightOnlyConfig(torch.int3, ao.PerAxis(0))), 0.5, False),
    "int2": (by(ao.IntxWeightOnlyConfig(torch.int2, ao.PerGroup(32))), 0.25, False),
    "int8_int4": (by(ao.Int8DynamicActivationIntxWeightConfig(torch.int4, ao.PerGroup(32))), 0.5, False),
    "int8_int4_per_channel": (by(ao.Int8DynamicActivationIntxWeightConfig(torch.int4, ao.PerAxis(0))), 0.5, True),
    "float8": (by(ao.Float8WeightOnlyConfig()), 1, False),
    "cpu_int4": (by(PrototypeInt4WeightOnlyConfig(group_size=64)), 0.5, False),
    "awq": (calibrated(lambda step: AWQConfig(PrototypeInt4WeightOnlyConfig(group_size=64), step)), 0.5, False),
    "nf4": (nf4, 0.5, False),
    "qat_prepared": (with_qat("prepare"), 0.5, False),
    "qat_converted": (with_qat("prepare", "convert"), 0.5, False),
    "per_layer": (
        lambda m: ao.quantize_(
            m, ao.FqnToConfig({"0": ao.Int8WeightOnlyConfig(), "2": ao.IntxWeightOnlyConfig(torch.int4)}), None
        ),
        0.75,
        False,
    ),
}


@pytest.mark.parametrize("target", ["onnx", "onnxruntime"])
@pytest.mark.parametrize("name", CONFIGS)
def test_configuration(name, target, recwarn):
    apply, bytes_per_weight, on_integers = CONFIGS[name]
    model, leading = mlp(128), () if name == "int8_static" else (3,)
    apply(model)
    with torch_onnx_q.options(target=target):
        file = exported(model, torch.randn(2, *leading, 128), standard=target == "onnx", verify=True, **axes(0))
    assert not [warning for warning in recwarn if warning.category is torch_onnx_q.ExportWarning]
    # Symmetric ranges put each row's largest value on a tie, so the second layer's codes flip often.
    assert file.median_db(lambda n: (torch.randn(1 + n, *leading, 128),)) > (
        45 if "dynamic" in name or name == "smoothquant" else 100
    )
    assert file.bytes < 2 * 128 * 256 * (max(bytes_per_weight, 0.5 if target == "onnxruntime" else 0) + 0.25)
    assert not on_integers or file.float_kernels == file.kernels["MatMulNBits"] == 0
    packed_in_memory = target == "onnxruntime" and not on_integers and name not in ("float8", "nf4")
    narrow_layers = {"int8": 0, "int8_groups": 4, "per_layer": 1}.get(name, 2)  # The exact 8-bit kernel is slow.
    assert file.kernels["MatMulNBits"] == narrow_layers * packed_in_memory


def test_zero_points_that_torchaos_kernel_leaves_out_are_refused():
    by_weight, by_input = (nn.Sequential(nn.Linear(64, 32)).eval() for _ in "ab")
    skewed = ao.Int8Tensor.from_hp(by_weight[0].weight.detach() + 0.05, ao.PerRow(), ASYMMETRIC)
    by_weight[0].weight = nn.Parameter(skewed, requires_grad=False)
    grid = torch.tensor([[0.03]]), torch.tensor([[5]], dtype=torch.int8)
    ao.quantize_(by_input, ao.Int8StaticActivationInt8WeightConfig(*grid, ao.PerTensor()))
    for model in (by_weight, by_input):
        with pytest.raises(ExportError, match=r"(?s)leaves out a zero point.*module '0'"):
            exported(model, torch.randn(4, 64))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bit_activation_scales_are_rounded_as_torchao_does(dtype):
    config = qat.IntxFakeQuantizeConfig(torch.int8, "per_token", is_symmetric=False, scale_precision=dtype)
    weights = qat.IntxFakeQuantizeConfig(torch.int4, group_size=32)
    ao.quantize_(model := mlp(), qat.QATConfig(activation_config=config, weight_config=weights, step="prepare"))
    file = exported(model.eval(), torch.randn(4, 32), verify=True, **axes(0))
    assert file.median_db(lambda n: (torch.randn(1 + n, 32),)) > 100 and file.largest_float() < 32 * 64


def test_symmetric_activations_round_ties_as_torchao_does():
    model = nn.Sequential(nn.Linear(64, 64)).eval()
    ao.quantize_(model, ao.Int8DynamicActivationInt8WeightConfig())
    assert exported(model, torch.randn(200, 64)).db(torch.randn(200, 64)) > 120


@pytest.mark.parametrize("group", [3, 5, 15])
@pytest.mark.parametrize("opset", [13, 21])
def test_any_group_size(group, opset):
    model = nn.Sequential(nn.Linear(15, 40)).eval()
    ao.quantize_(model, ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(group), ASYMMETRIC))
    file = exported(model, torch.randn(2, 15), opset_version=opset)
    assert file.db(torch.randn(2, 15)) > 120 and file.tensors["0.weight"].shape == (40, 8)


@pytest.mark.parametrize("zero_point", [0, 3])
def test_pt2es_float8_with_a_zero_point(zero_point):
    operators, grid = torch.ops.quantized_decomposed, (0.02, zero_point, -448, 448, torch.float8_e4m3fn)
    model = Net(lambda m, x: operators.dequantize_per_tensor(operators.quantize_per_tensor(x, *grid), *grid))
    assert exported(model, torch.randn(4, 8), verify=True).db(torch.randn(4, 8)) > 100


def test_float8_names_the_opset_that_it_needs():
    model = mlp()
    ao.quantize_(model, ao.Float8WeightOnlyConfig())
    with pytest.raises(ExportError, match="lowest that works is 19"):
        exported(model, torch.randn(2, 32), opset_version=17)


@pytest.mark.parametrize("target", ["onnx", "onnxruntime"])
@pytest.mark.parametrize("bits", [4, 8])
def test_tied_weights_are_stored_once(target, bits):
    model = Net(lambda m, i: m.head(m.table(i)), table=nn.Embedding(200, 64), head=nn.Linear(64, 200, bias=False))
    model.head.weight = model.table.weight
    indices = torch.randint(200, (2, 3))
    with torch_onnx_q.options(target=target):
        file = exported(zoo.weight_only(model, bits), indices, standard=False)
    assert [tensor.nbytes for tensor in file.tensors.values() if tensor.nbytes > 2000] == [200 * 64 * bits // 8]
    assert file.db(indices) > 110 and not file.kernels["GatherBlockQuantized"]  # It would need the weight reshaped.


@pytest.mark.parametrize("name", ["int8", "int4", "int8_dynamic", "cpu_int4"])
def test_bfloat16_is_widened_and_says_so(name):
    model = nn.Sequential(nn.Embedding(9, 128), nn.LayerNorm(128), *mlp(128)).bfloat16().eval()
    CONFIGS[name][0](model)
    indices = torch.randint(9, (2, 3))
    assert exported(model, indices).db(indices) > 30
    assert "bfloat16 arithmetic was widened" in torch_onnx_q.analyze(model, indices).to_markdown()
    assert torch_onnx_q.verify(model, torch_onnx_q.export(model, indices, verbose=False), [(indices,)]).ok


def test_an_exported_program_with_subclass_weights():
    model, x = mlp(), torch.randn(2, 32)
    ao.quantize_(model, ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32)))
    file = exported(torch.export.export(model, (x,)))
    file.model = model
    assert file.db(x) > 110 and file.largest_float() <= 64


class Halved(torch.Tensor):
    """A weight that is half of its codes."""

    @staticmethod
    def __new__(cls, codes):
        return torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=torch.float32)

    def __init__(self, codes):
        self.codes = codes

    def __tensor_flatten__(self):
        return ["codes"], None

    @classmethod
    def __tensor_unflatten__(cls, inner, context, size, stride):
        return cls(inner["codes"])

    def values(self):
        return self.codes.float() / 2

    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs=None):
        if func is torch.ops.aten.detach.default:
            return cls(args[0].codes)
        return func(*(arg.values() if isinstance(arg, cls) else arg for arg in args), **kwargs or {})


class Secretive(Halved):
    def values(self):
        return torch.from_numpy(self.codes.numpy() / np.float32(2))


def test_another_subclass_goes_through_its_own_decomposition_or_is_refused_by_name():
    model, x = nn.Sequential(nn.Linear(32, 16)).eval(), torch.randn(2, 3, 32)
    codes = torch.randint(-100, 100, (16, 32), dtype=torch.int8)
    model[0].weight = nn.Parameter(Halved(codes), requires_grad=False)
    file = exported(model, x, **axes(0))
    assert file.db(x[:1]) > 120 and file.largest_float() == 16
    assert "tensor subclass Halved" in torch_onnx_q.analyze(model, x).fallbacks
    model[0].weight = nn.Parameter(Secretive(codes), requires_grad=False)
    with pytest.raises(ExportError, match=r"(?s)Secretive is not supported.*module '0'"):
        exported(model, x)


@pytest.mark.parametrize("config", [ao.Int8WeightOnlyConfig(), ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32))])
def test_after_unwrap_tensor_subclass(config):
    from torchao.utils import unwrap_tensor_subclass

    model, x = mlp(), torch.randn(4, 32)
    ao.quantize_(model, config)
    wrapped, file = exported(model, x), exported(unwrap_tensor_subclass(model), x, verify=True)
    assert file.db(x) > 100 and (file.operators, file.bytes) == (wrapped.operators, wrapped.bytes)


@pytest.mark.parametrize("dtype, low", [(torch.int8, -128), (torch.uint8, 0)])
@pytest.mark.parametrize("form", ["tensor", "channel", "run_time"])
def test_fractional_zero_points(form, dtype, low):
    decomposed, limits = torch.ops.quantized_decomposed, (low, low + 255, dtype)

    def function(m, x):
        scales, zero_points = torch.full([8], 0.037), torch.linspace(2.3, 9.6, 8)
        if form == "channel":
            codes = decomposed.quantize_per_channel(x, scales, zero_points, 1, *limits)
            return decomposed.dequantize_per_channel(codes, scales, zero_points, 1, *limits)
        grid = (scales[0], zero_points[1] if form == "tensor" else x.max().round() + 0.75)
        return decomposed.dequantize_per_tensor.tensor(
            decomposed.quantize_per_tensor.tensor(x, *grid, *limits), *grid, *limits
        )

    x = torch.randn(16, 8)
    assert exported(Net(function), x).db(x) > 120
