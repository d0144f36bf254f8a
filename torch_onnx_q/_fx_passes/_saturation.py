"""This module chooses signed or unsigned weights: x86 without VNNI adds pairs of uint8 by int8 products in 16 bits."""

import torch
from torch import fx

from torch_onnx_q._fx_passes._context import Context
from torch_onnx_q._graph._fx_nodes import module_path
from torch_onnx_q._graph._onnx_graph import MAY_SATURATE
from torch_onnx_q._ops._affine import can_saturate, pack
from torch_onnx_q._ops._weight import Weight

_EXPOSED = (
    "On x86 CPUs without VNNI, uint8 by int8 kernels can saturate and give wrong results{}. "
    "options(uint8_weights=True) makes the file safe there."
)
_MADE_SAFE = (
    "Weights are stored as uint8, because int8 ones would saturate on x86 CPUs without VNNI. "
    "options(uint8_weights=False) keeps int8, which is faster, for a file that will run only on other CPUs."
)


def for_any_cpu(context: Context, weight: Weight, layer: fx.Node, highest_code: int) -> Weight:
    """Return the weight to store. Call it before the layer's node is replaced, since it may mark that node."""
    if weight.code_type != torch.int8 or not weight.stored.numel() or not can_saturate(-128, 127, highest_code):
        return weight
    wanted, is_so_in_pytorch = context.options.uint8_weights, weight.name in context.saturating_weights
    if wanted is None and context.guards_at_load and not is_so_in_pytorch:
        layer.meta["custom"] = {**layer.meta.get("custom", {}), MAY_SATURATE: True}
        return weight
    low, high = map(int, torch.aminmax(weight.codes))
    if not can_saturate(low, high, highest_code):
        return weight
    context.result.options_used.add("uint8_weights")
    if wanted is False or (wanted is None and is_so_in_pytorch):
        context.findings.note(_EXPOSED.format(", as PyTorch's own do" * is_so_in_pytorch), module_path(layer))
        return weight
    if wanted is None:
        context.findings.note(_MADE_SAFE, module_path(layer))
    zero_point = torch.zeros_like(weight.scales, dtype=torch.int8) if weight.zero_point is None else weight.zero_point
    return Weight.affine(weight.name, pack(weight.codes, 8), weight.scales, pack(zero_point, 8))


def highest_dynamic_code(levels: int) -> int:
    """Return the highest input code. PyTorch clamps at 255 even under `reduce_range`, where rounding can reach 128."""
    return 128 if levels == 127 else 255


def storable(
    context: Context, weight: Weight, layer: fx.Node, highest_code: int
) -> tuple[fx.Node, fx.Node, fx.Node | None]:
    return for_any_cpu(context, weight, layer, highest_code).stored_as_vectors(context.program.constant)
