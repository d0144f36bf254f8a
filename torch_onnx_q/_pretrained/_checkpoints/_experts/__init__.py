"""This package gives each quantized expert and router linear layers of its own, which any library can then load.

transformers keeps a layer's experts in one float tensor, and the weight of their router in a plain parameter.
"""

import collections
import re
from collections.abc import Iterable, Mapping

from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from torch_onnx_q._graph._fx_nodes import holds_codes
from torch_onnx_q._pretrained._checkpoints._experts import _routers, _settings, _stacks
from torch_onnx_q._pretrained._checkpoints._experts._layers import SINGLE, STACKED
from torch_onnx_q._pretrained._checkpoints._names import renamer

# A stack may be a parameter, whose name takes the place of "weight": down_proj_scale, or down_proj.absmax.
_OF_A_PARAMETER = re.compile(r"(?P<layer>.*\bexperts\.(gate_up|gate|up|down)_proj)(?P<part>([._].+)?)")
_PARTS = r"weight([._].+)?|bias|qweight|qzeros|scales|g_idx|SCB|(input|activation)_\w*(scale|zero_point)"
_OF_A_LAYER = re.compile(rf"(?P<layer>.+?)\.(?P<part>{_PARTS})")

Layers = dict[str, dict[str, Tensor]]


def are_in(config: PreTrainedConfig) -> bool:
    return any("expert" in name or "moe" in name for name in config.get_text_config(decoder=True).to_dict())


def in_own_layers(
    outline: PreTrainedModel, tensors: Mapping[str, Tensor], settings: dict[str, object]
) -> dict[str, Tensor]:
    """Return the tensors under the names of those layers. The quantization `settings` get those names too."""
    renamed, modules = renamer(outline), dict(outline.named_modules())
    result: dict[str, Tensor] = dict(tensors)
    stored_as: dict[str, str] = {}
    found = [(stored, renamed(stored), names) for stored, names in by_layer(tensors).items()]
    by_path: Layers = collections.defaultdict(dict)
    for _, path, names in found:
        by_path[path] |= {part: tensors[name] for part, name in names.items()}
    for stored, path, names in found:
        parts = by_path[path]
        layers: Layers = {}
        if any(map(holds_codes, parts.values())) and STACKED.fullmatch(path):
            layers = _stacks.split(path, modules.get(path.rpartition(".")[0]), by_path)
        elif any(map(holds_codes, parts.values())) and _routers.needs_a_layer(modules, path, parts):
            layers = _routers.with_a_layer(path, parts)
        for name in names.values() if layers else ():
            del result[name]
        result |= {f"{layer}.{part}": tensor for layer, own in layers.items() for part, tensor in own.items()}
        stored_as |= dict.fromkeys(layers or [path], stored)
    _settings.add_names(settings, stored_as)
    return result


def by_layer(names: Iterable[str]) -> dict[str, dict[str, str]]:
    """Return the names by layer, and within that by the name that the part has in a linear layer."""
    layers: dict[str, dict[str, str]] = collections.defaultdict(dict)
    for name in names:
        if match := _OF_A_PARAMETER.fullmatch(name):
            is_own = re.fullmatch(_PARTS, match["part"][1:])
            layers[match["layer"]][match["part"][1:] if is_own else f"weight{match['part']}"] = name
        elif match := _OF_A_LAYER.fullmatch(name):
            layers[match["layer"]][match["part"]] = name
    return layers


def need_own_layers(tensors: Mapping[str, Tensor], method: str) -> bool:
    """Tell whether there are such layers. For compressed-tensors, transformers cannot stack float ones either."""
    layers = by_layer(tensors)
    paths = (path for path in layers if SINGLE.fullmatch(path) or _routers.is_own_layer(path))
    parts = (tensors[name] for path in paths for name in layers[path].values())
    return any(method == "compressed-tensors" or holds_codes(part) for part in parts)
