"""These functions choose each layer's setting from the model's task and the layer's role."""

import difflib
import fnmatch
import re
from collections.abc import Iterator, Sequence
from typing import TypeAlias, cast

from torch import Tensor, nn
from transformers import PreTrainedModel

from torch_onnx_q._errors import UnusableCheckpoint
from torch_onnx_q._findings import Findings
from torch_onnx_q._pretrained._quantizing._settings import Recipe, Setting
from torch_onnx_q._sources._mixtures import are_experts
from torch_onnx_q._targets import Capabilities
from torch_onnx_q._tensor_tools._kinds import is_tensor_subclass

Layer: TypeAlias = nn.Linear | nn.Conv2d | nn.Embedding
_GROUPS = (64, 32)
_MUCH, _FEW_WEIGHTS = 0.25, 10**6
_NARROWEST = 16  # Below that a layer saves nothing, and it often decides the result, as a classifier does.
# In a model with at least so many blocks, the last one gets 8 bits, and in the others their MLP's last layer.
_SENSITIVE_BLOCKS = {-1: 4, 0: 12, -2: 24}
# Mamba multiplies by this weight itself, which torchao's tensors do not allow. An adapter is small.
_STAYS_FLOAT = re.compile(r"dt_proj$|\blora_")


def recipe_for(model: PreTrainedModel, bits: int, keep: Sequence[str], capabilities: Capabilities) -> Recipe:
    """Choose the settings. The layers that `keep` names go from 4 bits to 8, or from 8 to float."""
    layers = _layers_of(model)
    kept = {layers[path].weight for pattern in keep for path in _matching(pattern, list(layers))}
    tables = {layer.weight for layer in layers.values() if isinstance(layer, nn.Embedding)}
    narrow = set(_take_4_bits(model)) - {model.get_output_embeddings()} if bits == 4 else set()
    # The activations of a model that generates have outliers, which one range for each token cannot hold.
    is_dynamic = bits == 8 and capabilities.has_dynamic_kernels and not model.can_generate()
    recipe = {}
    for path, layer in layers.items():
        weight = layer.weight
        is_a_matmul = isinstance(layer, nn.Linear) and weight not in tables
        group = next((size for size in _GROUPS if weight.dim() == 2 and weight.shape[1] % size == 0), None)
        if layer in narrow and is_a_matmul and group:
            recipe[path] = Setting(8, group) if weight in kept else _at_4_bits(weight, group)
        elif weight not in kept:
            recipe[path] = Setting(8, None if is_dynamic else group, activations=is_dynamic and is_a_matmul)
    if not recipe:
        raise UnusableCheckpoint(f"No layer of this {type(model).__name__} is left to quantize. Keep fewer.")
    return recipe


def _at_4_bits(weight: Tensor, widest_group: int) -> Setting:
    """Choose the setting of a linear layer. One that widens loses least, and its larger groups save time.

    Attention's values lose most. More bits for them alone would part them from the queries and keys, which costs 5%.
    """
    group = widest_group if weight.shape[0] >= 2 * weight.shape[1] else min(_GROUPS)
    return Setting(4, group, mapping="ASYMMETRIC")


def warn_of_float_weights(model: nn.Module, findings: Findings) -> None:
    """Warn if a recipe has left much of a model in float."""
    sizes = {name: each.numel() for name, each in model.named_parameters()}
    floats = {name: sizes[name] for name, each in model.named_parameters() if not is_tensor_subclass(each)}
    if (count := sum(floats.values())) > max(_MUCH * sum(sizes.values()), _FEW_WEIGHTS):
        largest = max(floats, key=floats.__getitem__)
        findings.warn(
            f"{count / sum(sizes.values()):.0%} of the weights stay float, such as '{largest}'. "
            "Unless you kept them, the recipe has no setting for them. Look for a checkpoint that is quantized."
        )


def _take_4_bits(model: PreTrainedModel) -> Iterator[nn.Linear]:
    """Return the linear layers that bear 4 bits well enough.

    For their size, the blocks at both ends lose most. What runs once before a model generates,
    as a vision tower does, would not speed up its tokens.
    """
    body = model.get_decoder() if model.can_generate() else model
    lists = [module for module in body.modules() if isinstance(module, nn.ModuleList)]
    blocks = max(lists, key=lambda blocks: sum(each.numel() for each in blocks.parameters()), default=nn.ModuleList())
    ends = [index for index, fewest in _SENSITIVE_BLOCKS.items() if len(blocks) >= fewest]
    sensitive = {layer for index in ends for layer in _sensitive_in(blocks[index], is_last=index == -1)}
    return (layer for layer in _linear_layers(body) if layer not in sensitive)


def _sensitive_in(block: nn.Module, is_last: bool) -> list[nn.Linear]:
    layers = _linear_layers(block)
    widest = max((layer.in_features for layer in layers), default=0)
    return [layer for layer in layers if is_last or layer.in_features == widest > layer.out_features]


def _linear_layers(parent: nn.Module) -> list[nn.Linear]:
    return [module for module in parent.modules() if isinstance(module, nn.Linear)]


def _layers_of(model: PreTrainedModel) -> dict[str, Layer]:
    """Return the layers that are worth quantizing."""
    left_out = {layer for parent in model.modules() for layer in _left_out_by(parent)}
    vocabulary = getattr(model.config.get_text_config(decoder=True), "vocab_size", None)

    def is_a_layer(path: str, module: nn.Module) -> bool:
        if isinstance(module, nn.Embedding):  # Tables of positions are small, and many models slice them.
            return vocabulary is not None and module.num_embeddings >= vocabulary and "pos" not in path.split(".")[-1]
        is_plain = type(module).forward in (nn.Linear.forward, nn.Conv2d.forward) and not _STAYS_FLOAT.search(path)
        return is_plain and min(cast(Layer, module).weight.shape[:2]) >= _NARROWEST

    modules = model.named_modules()
    return {path: cast(Layer, each) for path, each in modules if each not in left_out and is_a_layer(path, each)}


def _left_out_by(parent: nn.Module) -> Iterator[nn.Module]:
    """Yield a router, whose errors choose other experts, and a layer whose parent reads its weight."""
    if isinstance(parent, nn.MultiheadAttention):
        yield parent.out_proj
    for name, child in parent.named_children() if any(map(are_experts, parent.children())) else ():
        if name in ("gate", "router"):
            yield from child.modules()


def _matching(pattern: str, paths: Sequence[str]) -> list[str]:
    """Return the layers with this name or within a module of this name. Its start may be left out."""
    if found := [path for path in paths if fnmatch.fnmatchcase(f".{path}.", f"*.{pattern}.*")]:
        return found
    (nearest,) = difflib.get_close_matches(pattern, paths, 1, cutoff=0) or ["none"]
    raise UnusableCheckpoint(f"No quantized layer is named '{pattern}'. The nearest is '{nearest}'.")
