"""Extra memory to export 1 GB of 4-bit weights, from each library that packs them. Names of libraries choose some."""

import copy
import multiprocessing
import sys
import warnings
from collections.abc import Callable

import no_telemetry  # noqa: F401

import torch
from torch import nn

import torch_onnx_q
from scaling import export_cost

WIDTH, LAYERS = 6144, 53
PACKED_BYTES = LAYERS * WIDTH**2 // 2


def _float_layer() -> nn.Linear:
    return nn.Linear(WIDTH, WIDTH, bias=False, dtype=torch.bfloat16)


def bitsandbytes() -> nn.Module:
    from bitsandbytes.nn import Linear4bit

    return Linear4bit(WIDTH, WIDTH, bias=False, quant_type="nf4").to("cpu")


def compressed_tensors() -> nn.Module:
    from compressed_tensors import quantization
    from compressed_tensors.compressors.base import compress_module

    model = nn.Sequential(_float_layer())
    quantization.apply_quantization_config(model, quantization.QuantizationConfig(config_groups={"W4A16": ["Linear"]}))
    model[0].weight_scale.data.uniform_(1e-3, 2e-3)
    compress_module(model[0])
    return model[0]


def gptqmodel() -> nn.Module:
    from gptqmodel.nn_modules.qlinear.torch_aten_kernel import TorchAtenLinear

    layer = TorchAtenLinear(4, 128, sym=False, desc_act=False, in_features=WIDTH, out_features=WIDTH)
    layer.qweight.random_(-(2**31), 2**31)
    layer.qzeros.random_(-(2**31), 2**31)
    layer.scales.uniform_(1e-3, 2e-3)
    layer.post_init()
    return layer


def hqq() -> nn.Module:
    from hqq.core.quantize import BaseQuantizeConfig, HQQLinear

    return HQQLinear(_float_layer(), BaseQuantizeConfig(4, 64), compute_dtype=torch.bfloat16, device="cpu")


def quanto() -> nn.Module:
    from optimum import quanto

    model = nn.Sequential(_float_layer())
    quanto.quantize(model, "qint4")
    quanto.freeze(model)
    return model[0]


def torchao() -> nn.Module:
    from torchao.prototype.quantization.int4 import PrototypeInt4WeightOnlyConfig
    from torchao.quantization import quantize_

    model = nn.Sequential(_float_layer())
    quantize_(model, PrototypeInt4WeightOnlyConfig(group_size=128))
    return model[0]


def _codes(value: torch.Tensor) -> torch.Tensor:
    while hasattr(value, "__tensor_flatten__"):
        value = max((getattr(value, name) for name in value.__tensor_flatten__()[0]), key=torch.Tensor.numel)
    return value.data


def measure(make: Callable[[], nn.Module]) -> tuple[float, float]:
    warnings.simplefilter("ignore")
    first, model = make().eval(), nn.Sequential().eval()
    for number in range(LAYERS):
        layer = make().eval() if make is quanto else copy.deepcopy(first)  # quanto's tensors cannot be copied.
        _codes(max((*layer.parameters(), *layer.buffers()), key=torch.Tensor.numel)).bitwise_xor_(number)  # Untied.
        model.extend([layer, nn.Tanh()])
    x = torch.randn(2, WIDTH, dtype=torch.bfloat16)
    torch_onnx_q.export(
        torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(4, 4))).eval(), x[:, :4].float(), verbose=False
    )
    return export_cost(model, x)


def main() -> None:
    print(f"| Library, {PACKED_BYTES / 1e6:.0f} MB of codes | Peak extra memory, MB | Seconds |\n| --- | --- | --- |")
    for make in (bitsandbytes, compressed_tensors, gptqmodel, hqq, quanto, torchao):
        if make.__name__ in sys.argv[1:] or not sys.argv[1:]:
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                seconds, extra = pool.apply(measure, (make,))
            print(f"| {make.__name__} | {extra / 1e6:.0f} | {seconds:.0f} |", flush=True)


if __name__ == "__main__":
    main()
