"""This pass uses ONNX Runtime's kernels that keep a narrow weight packed in memory."""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor, fx

from torch_onnx_q import _ops
from torch_onnx_q._arguments._graph_spec import Stage
from torch_onnx_q._fx_passes import Context
from torch_onnx_q._fx_passes._runs import BLOCK_SIZES, in_runs
from torch_onnx_q._fx_passes._storage import can_gather_rows
from torch_onnx_q._graph._aten_views import Embedding, WeightedLayer
from torch_onnx_q._graph._fx_nodes import aten, dtype_of, module_path, shape_of
from torch_onnx_q._graph._program import Program, same_tensor
from torch_onnx_q._graph._weights import find_any_weight, store_weight
from torch_onnx_q._ops._affine import narrowest_bits, pack, swap_nibbles
from torch_onnx_q._ops._elements import FOUR_BIT_TABLES, packed_form
from torch_onnx_q._ops._views import named_arguments
from torch_onnx_q._ops._weight import Weight

_EXPANDED = "ONNX Runtime has no packed kernel for {} here, and expands it to float as it loads the file."
_SLOW_IF_EXACT = (
    "ONNX Runtime's exact kernel for packed 8-bit weights is many times slower than float, so these are expanded to "
    "float as it loads the file. With exact=False they stay packed, and run faster than float."
)


class Blocks(NamedTuple):
    """`Blocks` holds a weight in the layout of the block operators."""

    bits: int
    packed: Tensor
    scale: Tensor
    zero_point: Tensor | None

    @property
    def by_block(self) -> Tensor:
        """Return the codes as a matmul takes them."""
        return self.packed.reshape(*self.scale.shape, -1)

    def parameters(self, program: Program, weight: Weight) -> tuple[fx.Node, fx.Node | None]:
        scale = program.constant(self.scale, weight.part("scale"))
        if self.zero_point is None:
            return scale, None
        return scale, program.constant(self.zero_point, weight.part("zero_point"))


def arithmetic_for(layer: fx.Node, scale: Tensor) -> torch.dtype:
    """Choose the type to compute in. Scales get it too, so float16 stays only if they lose at most a last bit."""
    is_kept = dtype_of(layer) == torch.float16 and torch.allclose(scale.half().float(), scale.float(), 2**-10, 0)
    return torch.float16 if is_kept else torch.float32


def use_block_kernels(context: Context, expands_8_bits: bool = True) -> None:
    """Keep weights packed: linear(x, dequantize(w))  ->  block_matmul or table_matmul, and likewise for embeddings"""
    program, expanded = context.program, list[Tensor]()
    has_no_head = context.spec is not None and context.spec.stage is Stage.EMBEDDING  # It is in the decoder's file.
    for node in (*context.nodes(*WeightedLayer.operators), *context.nodes(*Embedding.operators)):
        layer = Embedding.match(node) or WeightedLayer.of(node)
        weight = find_any_weight(program, layer.table if isinstance(layer, Embedding) else layer.weight, node)
        if weight is None:
            continue
        is_slow = expands_8_bits and context.options.exact and _is_slow_if_exact(node, weight)
        if isinstance(layer, Embedding):
            is_tied = (is_slow and has_no_head) or any(same_tensor(weight.stored, stored) for stored in expanded)
            result = None if is_tied and can_gather_rows(weight) else _as_block_gather(program, layer, weight)
        elif layer.is_linear and is_slow:
            expanded.append(weight.stored)
            context.findings.note(_SLOW_IF_EXACT, module_path(node))
            continue
        elif layer.is_linear and len(weight.shape) == len(weight.sizes) == 2:
            result = _as_table_matmul(program, layer, weight) or _as_block_matmul(context, layer, weight)
        else:
            result = None
        if result is not None:
            program.replace(node, program.cast(node, result, dtype_of(node)))
        elif not (isinstance(layer, Embedding) and can_gather_rows(weight)):
            context.findings.note(_EXPANDED.format(weight.scheme()), module_path(node))


def _is_slow_if_exact(layer: fx.Node, weight: Weight) -> bool:
    """Tell whether the CPU's 8-bit kernel would dequantize the weight on each call. float16 is for other providers."""
    if weight.code_type not in (torch.int8, torch.uint8) or weight.packed_width or weight.element.levels is not None:
        return False
    return narrowest_bits(weight.stored) == 8 and arithmetic_for(layer, weight.scales) == torch.float32


def _as_block_gather(program: Program, layer: Embedding, weight: Weight) -> fx.Node | None:
    if not weight.is_affine or (blocks := in_blocks(weight, is_table=True)) is None:
        return None
    matrices = (named_arguments(node)["packed"] for node in program.nodes(_ops.block_matmul))
    tied = next((node for node in matrices if same_tensor(program.tensor(node), blocks.by_block)), None)
    packed, parameters = tied or program.constant(blocks.packed, weight.name), blocks.parameters(program, weight)
    in_float16 = arithmetic_for(layer.node, blocks.scale) == torch.float16
    gather = _ops.block_gather_half if in_float16 else _ops.block_gather
    return program.call(layer.node, gather, packed, layer.indices, *parameters, blocks.bits)


def _as_block_matmul(context: Context, layer: WeightedLayer, weight: Weight) -> fx.Node | None:
    program, node, exact = context.program, layer.node, context.options.exact
    if weight.element.levels is not None or weight.is_nested:
        return None
    runs = in_runs(weight)
    if runs is None or (blocks := in_blocks(runs.weight, is_table=False)) is None:
        return None
    stored = program.constant(blocks.by_block, weight.name), *blocks.parameters(program, weight)
    dtype = arithmetic_for(node, blocks.scale)
    x = runs.input(program, node, program.cast(node, layer.x, dtype))
    bias = None if layer.bias is None else program.cast(node, layer.bias, dtype)
    if not exact:
        context.note_inexact(node, "exact=False: MatMulNBits quantizes its input to int8.")
    if bias is None or tuple(shape_of(bias)) == weight.shape[:1]:
        return program.call(node, _ops.block_matmul, x, *stored, bias, blocks.bits, exact)
    # Layers are joined by their biases too, so those must be vectors.
    matmul = program.call(node, _ops.block_matmul, x, *stored, None, blocks.bits, exact)
    return program.call(node, aten.add.Tensor, matmul, bias)


def _as_table_matmul(program: Program, layer: WeightedLayer, weight: Weight) -> fx.Node | None:
    levels, block = weight.element.levels, weight.block[-1]
    if levels is None or len(levels) != 16 or weight.zero_point is not None or weight.offset is not None:
        return None
    table = next((name for name, own in FOUR_BIT_TABLES.items() if torch.allclose(own, levels.float(), 0, 1e-7)), None)
    rows, width = weight.sizes
    runs_on = rows == 1 or width % block == 0
    has_each_scale = weight.scales.numel() == math.ceil(rows * width / block)
    if table is None or block not in BLOCK_SIZES or not runs_on or not has_each_scale or weight.order is not None:
        return None
    node, add = layer.node, functools.partial(program.call, layer.node)
    packed = program.constant(swap_nibbles(weight.compact().stored).flatten(), weight.name)
    if isinstance(weight.scale, Weight):  # The runtime computes these once, and the file keeps their codes.
        scale = add(aten.reshape.default, store_weight(program, node, weight.scale), [-1])
    else:
        scale = program.cast(node, program.constant(weight.scale.flatten(), weight.part("scale")), torch.float32)
    x = program.cast(node, layer.x, arithmetic_for(node, weight.scales))
    y = add(_ops.table_matmul, x, packed, scale, table, block, weight.shape[0])
    return y if layer.bias is None else add(aten.add.Tensor, y, program.cast(node, layer.bias, dtype_of(x)))


def in_blocks(weight: Weight, is_table: bool, block: int | None = None) -> Blocks | None:
    """Lay a weight out in blocks of this size, or else of the largest that divides its groups."""
    if len(weight.sizes) != 2 or weight.code_type not in (torch.int8, torch.uint8) or not weight.stored.numel():
        return None
    (rows, width), (_, group) = weight.sizes, weight.block
    block = block or next((size for size in BLOCK_SIZES if group % size == 0), None)
    if block is None:
        return None

    def per_block(parameter: Tensor) -> Tensor:
        parameter = parameter.repeat_interleave(rows // parameter.shape[0], 0)
        return parameter.repeat_interleave(width // block // parameter.shape[1], 1)

    scale, own_bits = per_block(weight.scales), packed_form(weight.element)[0] if weight.packed_width else None
    is_whole = weight.offset is None and (weight.zero_point is None or not weight.zero_point.is_floating_point())
    bits = max(own_bits or narrowest_bits(weight.stored), 2 if is_whole and not is_table else 4)
    middle = 2 ** (bits - 1)
    zero_point = torch.zeros(scale.shape) if weight.zero_point is None else per_block(weight.zero_point).float()
    if weight.code_type == torch.int8:  # `pack` moves the codes up.
        zero_point = zero_point + middle
    if (offsets := weight.offsets) is not None:
        zero_point = zero_point - per_block(offsets).float() / scale.float()
    packed = weight.stored if bits == own_bits else pack(weight.codes, bits)  # No copy of what is laid out so already.
    if (zero_point == middle).all():
        return Blocks(bits, packed, scale, None)
    if torch.equal(zero_point, zero_point.round().clamp(0, 2**bits - 1)):
        return Blocks(bits, packed, scale, pack(zero_point.to(torch.uint8), bits))
    takes_fractions = not is_table and bits == 4 and zero_point.isfinite().all()
    return Blocks(bits, packed, scale, zero_point) if takes_fractions else None
