"""Toolkits that simulate quantization in float."""

import copy

import pytest
import torch
from torch import nn

import torch_onnx_q
from promise import kept, noise
from support import Net, mlp

pytestmark = pytest.mark.libraries
ROWS, IMAGES = noise(8, 128), noise(2, 16, 8, 8)
WEIGHTS = 2 * 128 * 256


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.depthwise = nn.Conv2d(16, 32, 3, padding=1), nn.Conv2d(32, 32, 3, padding=1, groups=32)
        self.pool, self.last, self.head = nn.MaxPool2d(2), nn.Conv2d(32, 16, 1), nn.Linear(256, 10)
        self.eval()

    def forward(self, x):
        hidden = self.depthwise(self.first(x).relu()).relu()
        return self.head(self.pool(self.last(hidden) + x).flatten(1))


class Whole(nn.Module):
    """NNCF adds a child, which a Sequential would call."""

    def __init__(self, body):
        super().__init__()
        self.body = body
        self.eval()

    def forward(self, x):
        return self.body(x)


def calibrated(model, inputs):
    with torch.no_grad():
        for trial in range(3):
            model(*inputs(trial))
    return model.eval()


def brevitas(bits=8, weight_bits=8, inputs=ROWS, **more):
    from brevitas import nn as layers

    settings = {"weight_bit_width": weight_bits, **more}
    first, second = layers.QuantLinear(128, 256, True, **settings), layers.QuantLinear(256, 128, True, **settings)
    model = nn.Sequential(layers.QuantIdentity(bit_width=bits), first, layers.QuantReLU(bit_width=bits), second)
    return calibrated(model.train().to(inputs(0)[0].dtype), inputs)


def brevitas_float8():
    from brevitas import nn as layers
    from brevitas.quant.experimental import float_quant_ocp as formats

    settings = {
        "weight_quant": formats.Fp8e4m3OCPWeightPerTensorFloat,
        "input_quant": formats.Fp8e4m3OCPActPerTensorFloat,
    }
    model = nn.Sequential(
        layers.QuantLinear(128, 256, True, **settings), layers.QuantLinear(256, 128, True, **settings)
    )
    return calibrated(model.train(), ROWS)


def brevitas_quant_tensors():
    from brevitas import nn as layers
    from brevitas.quant import Int32Bias

    passing = {"return_quant_tensor": True}
    model = nn.Sequential(
        layers.QuantIdentity(**passing),
        layers.QuantConv2d(
            16, 32, 3, bias=True, bias_quant=Int32Bias, weight_scaling_per_output_channel=True, **passing
        ),
        layers.QuantReLU(**passing),
        nn.MaxPool2d(2),
        nn.Flatten(),
        layers.QuantLinear(288, 10, True, bias_quant=Int32Bias),
    )
    return calibrated(model.train(), IMAGES)


def modelopt(recipe, model=None, inputs=ROWS):
    from modelopt.torch import quantization

    config = copy.deepcopy(getattr(quantization, recipe))
    return quantization.quantize(model or mlp(128), config, lambda model: calibrated(model, inputs))


def modelopt_16_bits():
    from modelopt.torch import quantization

    model = modelopt("INT8_DEFAULT_CFG")
    quantization.set_quantizer_attributes_partial(model, "*input_quantizer", {"num_bits": 16})
    return model


def nncf(model=None, inputs=ROWS, **settings):
    import nncf

    model = Whole(model or mlp(128))
    return nncf.quantize(
        model, nncf.Dataset([inputs(0)[0], inputs(1)[0][: len(inputs(0)[0])]]), subset_size=2, **settings
    )


def nncf_weights(mode, **settings):
    import nncf

    model, data = Whole(mlp(128)), nncf.Dataset([ROWS(0)[0]])
    return nncf.compress_weights(model, mode=getattr(nncf.CompressWeightsMode, mode), dataset=data, **settings)


def aimet(model=None, inputs=ROWS, float8=False, **settings):
    import aimet_torch
    from aimet_torch.quantization.float import FloatQuantizeDequantize

    simulation = aimet_torch.QuantizationSimModel(model or mlp(128), inputs(0), **settings)
    for layer in simulation.model.modules() if float8 else ():
        if isinstance(layer, nn.Linear):
            layer.param_quantizers["weight"] = FloatQuantizeDequantize(
                dtype=torch.float8_e4m3fn, shape=(layer.out_features, 1)
            )
            layer.input_quantizers[0] = FloatQuantizeDequantize(dtype=torch.float8_e4m3fn)
    simulation.compute_encodings(lambda model: calibrated(model, inputs))
    return simulation.model.eval()


def quark(weight, activations=None, frozen=True, model=None, inputs=ROWS):
    from quark.torch import ModelQuantizer
    from quark.torch.quantization.config import config

    def spec(name, settings):
        return getattr(config, name)(**settings).to_quantization_spec()

    layer = config.QLayerConfig(weight=spec(*weight), input_tensors=activations and spec(*activations))
    quantizer = ModelQuantizer(config.QConfig(global_quant_config=layer))
    model = quantizer.quantize_model(model or mlp(128), torch.utils.data.DataLoader(inputs(0)[0], 2))
    return (quantizer.freeze(model) if frozen else model).eval()


def quanto(weights, activations=None, frozen=True, model=None, inputs=ROWS):
    from optimum import quanto

    model = model or mlp(128)
    quanto.quantize(model, weights, activations)
    with quanto.Calibration(streamline=False):
        calibrated(model, inputs)
    if frozen:
        quanto.freeze(model)
    return Net(lambda m, x: m.body(x).dequantize(), body=model)


INT8, FP8 = ("Int8PerTensorSpec", {}), ("FP8E4M3PerTensorSpec", {})
STATIC, FLOAT8 = "static, 8 bits", "float8_e4m3fn"
# How to make it, the weights, the activations, and the bits that a weight takes with its scales and the bias.
LINEAR = {
    "brevitas": (brevitas, "int8 per tensor", STATIC, 8.4),
    "brevitas 4 bits": (lambda: brevitas(4, 4), "int4 per tensor", "static, 4 bits", 4.4),
    "brevitas 16 bits": (lambda: brevitas(16), "int8 per tensor", "static, 16 bits", 8.4),
    "brevitas float8": (brevitas_float8, "float8_e4m3fn per tensor", "rounded in float", 8.4),
    "modelopt": (lambda: modelopt("INT8_DEFAULT_CFG"), "int8 per channel", STATIC, 8.8),
    "modelopt smoothquant": (lambda: modelopt("INT8_SMOOTHQUANT_CFG"), "int8 per channel", STATIC, 9),
    "modelopt float8": (lambda: modelopt("FP8_DEFAULT_CFG"), "float8_e4m3fn per tensor", FLOAT8, 8.4),
    "modelopt tokens": (lambda: modelopt("FP8_PER_CHANNEL_PER_TOKEN_CFG"), "float8_e4m3fn per channel", FLOAT8, 8.6),
    "modelopt awq": (lambda: modelopt("INT4_AWQ_CFG"), "int4", "float", 4.8),
    "modelopt 16 bits": (modelopt_16_bits, "int8 per channel", "static, 16 bits", 8.6),
    "nncf": (nncf, "int8 per channel", STATIC, 8.8),
    "nncf int8 weights": (lambda: nncf_weights("INT8_ASYM"), "uint8 per channel", "float", 8.6),
    "nncf int4 weights": (
        lambda: nncf_weights("INT4_SYM", group_size=32, all_layers=True),
        "uint4 in groups of 32",
        "float",
        4.9,
    ),
    "aimet": (aimet, "int8", STATIC, 8.9),
    "aimet 4 and 16 bits": (lambda: aimet(default_param_bw=4, default_output_bw=16), "int4", "static, 16 bits", 4.6),
    "aimet float8": (lambda: aimet(float8=True), "float8_e4m3fn per channel", FLOAT8, 8.6),
    "quark": (lambda: quark(INT8, INT8), "int8 per tensor", STATIC, 8.4),
    "quark float8": (lambda: quark(FP8, FP8, frozen=False), "float8_e4m3fn per tensor", FLOAT8, 8.4),
    "quark groups": (
        lambda: quark(("Uint4PerGroupSpec", {"ch_axis": 1, "group_size": 32})),
        "uint4 in groups of 32",
        "float",
        5.6,
    ),
    "quanto": (lambda: quanto("qint8", "qint8"), "int8 per channel", STATIC, 8.8),
    "quanto unfrozen": (lambda: quanto("qint8", "qfloat8", frozen=False), "int8 per channel", FLOAT8, 8.6),
}


@pytest.mark.parametrize("name", LINEAR)
def test_linear_layers(name):
    make, weights, activations, bits = LINEAR[name]
    exact = 65 if name.startswith("nncf") else 100  # NNCF rounds each dequantized weight to float16.
    file = kept(make(), ROWS, exact if activations == "float" else 40)
    assert len(file.layers) == 2 and all(w.startswith(weights) and a == activations for w, a in file.schemes), (
        file.schemes
    )
    assert 8 * file.bytes / WEIGHTS <= bits
    assert file.integer_kernels >= 2 or not activations.endswith((" 8 bits", " 4 bits"))


CONVOLUTIONAL = {
    "brevitas": brevitas_quant_tensors,
    "modelopt": lambda: modelopt("INT8_DEFAULT_CFG", Block(), IMAGES),
    "nncf": lambda: nncf(Block(), IMAGES),
    "aimet": lambda: aimet(Block(), IMAGES),
    "quark": lambda: quark(INT8, INT8, model=Block(), inputs=IMAGES),
    "quanto": lambda: quanto("qint8", "qint8", model=Block(), inputs=IMAGES),
}


@pytest.mark.parametrize("name", CONVOLUTIONAL)
def test_convolutions(name):
    file = kept(CONVOLUTIONAL[name](), IMAGES, 28)
    assert file.largest_float() <= 32 and file.float_kernels <= 1, file.kernels


def test_narrow_convolutions_of_quanto():
    file = kept(quanto("qint4", model=Block(), inputs=IMAGES), IMAGES, 100)
    assert len(file.layers) == 4 and file.bytes < 0.25 * 4 * sum(layer.parameters for layer in file.layers)


INT8_MODELS = {
    "brevitas": lambda model, inputs: brevitas(inputs=inputs),
    "modelopt": lambda model, inputs: modelopt("INT8_DEFAULT_CFG", model, inputs),
    "nncf": nncf,
    "aimet": aimet,
    "quark": lambda model, inputs: quark(INT8, INT8, model=model, inputs=inputs),
}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", INT8_MODELS)
def test_16_bit_models_reach_integer_kernels(name, dtype):
    inputs = noise(8, 128, dtype=dtype)
    assert kept(INT8_MODELS[name](mlp(128).to(dtype), inputs), inputs, 28).integer_kernels == 2


@pytest.mark.parametrize("name", INT8_MODELS)
def test_a_lora_on_top(name):
    import peft

    def with_lora(model):
        config = peft.LoraConfig(r=4, target_modules=["2" if name != "brevitas" else "3"], init_lora_weights=False)
        return peft.inject_adapter_in_model(config, model).eval()

    if name in ("nncf", "aimet"):  # Their models no longer run if layers are added later.
        file = kept(INT8_MODELS[name](with_lora(mlp(128)), ROWS), ROWS, 40)
    else:
        file = kept(with_lora(INT8_MODELS[name](mlp(128), ROWS)), ROWS, 40)
    assert file.integer_kernels >= 2 and 8 * file.bytes / WEIGHTS <= 10


def test_a_quantizer_that_cannot_be_traced_is_named():
    model = quark(INT8, ("Int8PerTensorSpec", {"is_dynamic": True}))
    with pytest.raises(torch_onnx_q.ExportError, match=r"0\._input_quantizer.*of Quark.*static ranges"):
        torch_onnx_q.export(model, ROWS(0))


def test_a_hook_inside_a_layer_of_quanto_is_named():
    model = quanto("qint8", "qint8")
    model.body[0].register_forward_pre_hook(lambda module, inputs: (inputs[0] + 1,))
    with pytest.raises(torch_onnx_q.ExportError, match=r"body\.0.*of quanto.*Move that hook"):
        torch_onnx_q.export(model, ROWS(0))


def brevitas_exporter(model, path):
    from brevitas.export import export_onnx_qcdq

    export_onnx_qcdq(model, args=ROWS(0), export_path=str(path))


def modelopt_exporter(model, path):
    from modelopt.torch._deploy.utils import OnnxBytes, get_onnx_bytes_and_metadata

    bundle, _ = get_onnx_bytes_and_metadata(model, ROWS(0))
    path.write_bytes(OnnxBytes.from_bytes(bundle).get_onnx_model_file_bytes())


def aimet_exporter(model, path):
    import aimet_torch

    aimet_torch.onnx.export(model, ROWS(0), str(path), dynamo=False)


def quark_exporter(model, path):
    from quark.torch import export_onnx

    export_onnx(model, str(path.parent), ROWS(0))
    (path.parent / "quark_model.onnx").replace(path)


OWN_EXPORTERS = {
    "brevitas": brevitas_exporter,
    "modelopt": modelopt_exporter,
    "aimet": aimet_exporter,
    "quark": quark_exporter,
}


@pytest.mark.parametrize("name", OWN_EXPORTERS)
def test_a_toolkit_keeps_its_own_exporter(name, tmp_path):
    def own_file():
        OWN_EXPORTERS[name](model, tmp_path / "own.onnx")
        return (tmp_path / "own.onnx").read_bytes()

    model = INT8_MODELS[name](mlp(128), ROWS)
    before = own_file()
    with torch_onnx_q.patch():
        assert own_file() == before
