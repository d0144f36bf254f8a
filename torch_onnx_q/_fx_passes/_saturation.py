"""Signed or unsigned weights: x86 CPUs without VNNI add pairs of uint8 by int8 products in 16 bits."""

from __future__ import annotations

import torch
from torch import fx

from torch_onnx_q._fx_passes._context import Context
from torch_onnx_q._graph._fx_nodes import module_path
from torch_onnx_q._ops._affine import pack
from torch_onnx_q._ops._weight import Weight

_EXPOSED = (
    "On x86 CPUs without VNNI, uint8 by int8 kernels can saturate and give wrong results. "
    "options(uint8_weights=True) makes the file safe there."
)
_MADE_SAFE = (
    "This is an x86 CPU without VNNI, where int8 weights would saturate, so they are stored as uint8. "
    "options(uint8_weights=False) keeps int8, which is faster, for a file that will run on other CPUs."
)


def for_any_cpu(context: Context, weight: Weight, layer: fx.Node, highest_code: int) -> Weight:
    """Flag a layer whose sums can overflow, or store it unsigned."""
    if weight.code_type != torch.int8 or not weight.stored.numel():
        return weight
    low, high = map(int, torch.aminmax(weight.codes))
    if low * highest_code * 2 >= -(2**15) and high * highest_code * 2 < 2**15:
        return weight
    context.findings.options_used.add("uint8_weights")
    if context.options.uint8_weights is None and _would_differ_here(context, weight):
        context.findings.note(_MADE_SAFE, module_path(layer))
    elif not context.options.uint8_weights:
        context.findings.note(_EXPOSED, module_path(layer))
        return weight
    zero_point = torch.zeros_like(weight.scales, dtype=torch.int8) if weight.zero_point is None else weight.zero_point
    return Weight.affine(weight.name, pack(weight.codes, 8), weight.scales, pack(zero_point, 8))


def _would_differ_here(context: Context, weight: Weight) -> bool:
    """Whether the file would saturate on this machine, while the model that was validated on it does not."""
    return weight.name not in context.saturating_weights and context.saturates_here()


def highest_dynamic_code(levels: int) -> int:
    """PyTorch clamps at 255 even under `reduce_range`, where rounding can reach 128."""
    return 128 if levels == 127 else 255


def storable(
    context: Context, weight: Weight, layer: fx.Node, highest_code: int
) -> tuple[fx.Node, fx.Node, fx.Node | None]:
    return for_any_cpu(context, weight, layer, highest_code).stored_as_vectors(context.program.constant)
