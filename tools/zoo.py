"""The models that the demo, the benchmarks and the real-model tests share."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.ao import quantization
from torch.ao.quantization import quantize_fx

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
RESNET = "hf_hub:timm/resnet18.a1_in1k"
MOBILENET = "hf_hub:timm/mobilenetv3_small_100.lamb_in1k"
EFFICIENTNET = "hf_hub:timm/efficientnet_b0.ra_in1k"
LANGUAGE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class SpeechModel(nn.Module):
    """A convolution that cuts raw audio into frames, a two-layer GRU and a linear head."""

    def __init__(self) -> None:
        super().__init__()
        self.framing = nn.Conv1d(1, 1280, kernel_size=960, stride=480)
        self.gru = nn.GRU(1280, 256, num_layers=2, batch_first=True)
        self.hidden, self.classes = nn.Linear(256, 128), nn.Linear(128, 32)

    def forward(self, audio: Tensor) -> Tensor:
        features = self.framing(audio[:, None]).relu().permute(0, 2, 1)
        states, _ = self.gru(features)
        return self.classes(torch.relu(self.hidden(states)))


class Lstm(nn.Module):
    def __init__(self, width: int = 256) -> None:
        super().__init__()
        self.lstm = nn.LSTM(width, width, num_layers=2)

    def forward(self, x: Tensor) -> Tensor:
        return self.lstm(x)[0]


class UNet(nn.Module):
    """Three levels of two convolutions each, with transposed convolutions on the way up."""

    def __init__(self, width: int = 16) -> None:
        super().__init__()
        widths = [width, 2 * width, 4 * width]
        self.down = nn.ModuleList(map(self._block, [3, *widths], widths))
        self.bottom = self._block(widths[-1], 2 * widths[-1])
        self.grow = nn.ModuleList(nn.ConvTranspose2d(2 * size, size, 2, 2) for size in reversed(widths))
        self.up = nn.ModuleList(self._block(2 * size, size) for size in reversed(widths))
        self.classes = nn.Conv2d(width, 2, 1)

    @staticmethod
    def _block(inputs: int, outputs: int) -> nn.Module:
        first = nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU()
        return nn.Sequential(*first, nn.Conv2d(outputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU())

    def forward(self, x: Tensor) -> Tensor:
        skipped = []
        for block in self.down:
            skipped.append(block(x))
            x = nn.functional.max_pool2d(skipped[-1], 2)
        x = self.bottom(x)
        for grow, block in zip(self.grow, self.up):
            x = block(torch.cat([skipped.pop(), grow(x)], 1))
        return self.classes(x)


class FirstOutput(nn.Module):
    """A text model with positional inputs and one output, which every exporter under comparison takes."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        return self.model(input_ids=input_ids, attention_mask=attention_mask)[0]


class WithCache(nn.Module):
    """A causal language model whose key-value cache is plain tensors: key, value, key, value, by layer."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: Tensor, past: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        from transformers import DynamicCache

        cache = DynamicCache(zip(past[::2], past[1::2]))
        logits = self.model(input_ids=input_ids, past_key_values=cache, use_cache=True).logits
        return logits, [tensor for layer in cache.layers for tensor in (layer.keys, layer.values)]

    def example(self, batch: int, length: int, past: int) -> tuple[Tensor, list[Tensor]]:
        config = self.model.config
        shape = (batch, config.num_key_value_heads, past, config.head_dim)
        tokens = torch.randint(100, 1000, (batch, length))
        return tokens, [torch.randn(shape) for _ in range(2 * config.num_hidden_layers)]

    def export_settings(self) -> dict[str, Any]:
        names = [f"{part}_{layer}" for layer in range(self.model.config.num_hidden_layers) for part in ("key", "value")]
        return {
            "input_names": ["input_ids", *(f"past_{name}" for name in names)],
            "output_names": ["logits", *(f"present_{name}" for name in names)],
            "dynamic_shapes": ({0: "batch", 1: "length"}, [{0: "batch", 2: "past"}] * len(names)),
        }


def language_model() -> WithCache:
    from transformers import AutoModelForCausalLM

    return WithCache(AutoModelForCausalLM.from_pretrained(LANGUAGE_MODEL, dtype=torch.float32)).eval()


def weight_only(model: nn.Module, bits: int) -> nn.Module:
    """Linear weights and the embedding table, which stay tied."""
    from torchao import quantization as ao

    groups = ao.PerGroup(32) if bits == 4 else ao.PerAxis(0)
    model = copy.deepcopy(model)
    config = ao.IntxWeightOnlyConfig(getattr(torch, f"int{bits}"), groups)
    ao.quantize_(model, config, lambda module, _: isinstance(module, (nn.Linear, nn.Embedding)))
    return model


def classifier(name: str = RESNET) -> nn.Module:
    import timm

    return timm.create_model(name, pretrained=True).eval()


def images(count: int) -> Tensor:
    """Smooth random pictures. White noise would leave most of a trained network's channels silent."""
    layers = (nn.functional.interpolate(torch.randn(count, 3, n, n), 224, mode="bilinear") for n in (4, 14, 56))
    return sum(layers) * 0.8  # type: ignore[return-value]


def fx_dynamic(model: nn.Module, example: tuple[Any, ...]) -> nn.Module:
    mapping = quantization.QConfigMapping().set_global(quantization.default_dynamic_qconfig)
    return quantize_fx.convert_fx(quantize_fx.prepare_fx(copy.deepcopy(model), mapping, example)).eval()


@torch.no_grad()
def fx_static(model: nn.Module, batch: Tensor, mapping: Any = None) -> nn.Module:
    mapping = mapping or quantization.get_default_qconfig_mapping("x86")
    prepared = quantize_fx.prepare_fx(copy.deepcopy(model), mapping, (batch,))
    prepared(batch)
    return quantize_fx.convert_fx(prepared).eval()


def quantizer(name: str, **settings: bool) -> Any:
    if name == "x86":
        from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

        return x86.X86InductorQuantizer().set_global(x86.get_default_x86_inductor_quantization_config(**settings))
    if name == "arm":
        from torchao.quantization.pt2e.quantizer import arm_inductor_quantizer as arm

        return arm.ArmInductorQuantizer().set_global(arm.get_default_arm_inductor_quantization_config(**settings))
    from torchao.testing.pt2e import _xnnpack_quantizer as xnnpack

    return xnnpack.XNNPACKQuantizer().set_global(xnnpack.get_symmetric_quantization_config(True, **settings))


def pt2e(model: nn.Module, batch: Tensor, chosen: Any, qat: bool = False) -> nn.Module:
    from torchao.quantization.pt2e import move_exported_model_to_eval, quantize_pt2e

    shapes = ({0: torch.export.Dim.DYNAMIC},)
    graph = torch.export.export(copy.deepcopy(model).train(qat), (batch,), dynamic_shapes=shapes).module()
    prepared = (quantize_pt2e.prepare_qat_pt2e if qat else quantize_pt2e.prepare_pt2e)(graph, chosen)
    with torch.no_grad():
        prepared(batch)
    converted = quantize_pt2e.convert_pt2e(prepared)
    return move_exported_model_to_eval(converted) if qat else converted
