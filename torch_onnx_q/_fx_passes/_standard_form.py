"""This pass writes a linear layer as DequantizeLinear and MatMul, which compilers fuse into a packed-weight kernel."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, fx

from torch_onnx_q._fx_passes import _native
from torch_onnx_q._fx_passes._context import Context
from torch_onnx_q._fx_passes._runs import in_runs, sums_of_runs
from torch_onnx_q._graph._aten_views import Embedding, WeightedLayer
from torch_onnx_q._graph._fx_nodes import aten, dtype_of, module_path
from torch_onnx_q._graph._program import Program, same_tensor
from torch_onnx_q._graph._weights import find_any_weight
from torch_onnx_q._ops._affine import spread
from torch_onnx_q._ops._weight import Weight

_TWICE = "A table that is also a layer's weight is stored twice, because each of the two kernels needs its own layout."
_SHORTEST_SHIFTED_BLOCK = 16  # With less, the shifts would be a second matrix of a like size.
_WORTH_FREEING = 4_000_000  # Bytes. Each time takes a walk over the graph.


@dataclasses.dataclass(frozen=True)
class Kernels:
    """`Kernels` says what a runtime's kernels on packed weights take."""

    takes: Callable[[WeightedLayer, Weight], bool]
    block_sizes: Sequence[int] | None = None  # None for any.
    int4_block_sizes: Sequence[int] | None = None  # Where 4-bit integers have their own.
    has_zero_points: bool = True  # And unsigned codes.
    zero_points_are_unsigned: bool = False  # If so, signed codes that have them are moved up.
    reads_tables: bool = False  # Whether a lookup takes the same form, so that it can share the weight.


def use_standard_form(context: Context, kernels: Kernels) -> list[fx.Node]:
    """Replace linear(x, dequantize(w), b) by x @ dequantize_native(w.T) + b. Return the new layers' results."""
    program, results = context.program, []
    lookups = (find_any_weight(program, lookup.table, lookup.node) for lookup in context.views(Embedding))
    tables = [table.stored for table in lookups if table is not None]
    for layer in context.views(WeightedLayer):
        given = find_any_weight(program, layer.weight, layer.node) if layer.is_linear else None
        runs = None if given is None else in_runs(given)
        if given is None or runs is None or not _fits(context, kernels, layer, runs.weight):
            continue
        is_shared = any(same_tensor(table, given.stored) for table in tables)
        if is_shared and not kernels.reads_tables:
            context.findings.note(_TWICE, module_path(layer.node))
        is_half = dtype_of(layer.node) == given.scales.dtype == torch.float16
        x = program.cast(layer.node, layer.x, torch.float16 if is_half else torch.float32)
        x = runs.input(program, layer.node, x)
        y = _matmul(program, layer.node, x, runs.weight, kernels, is_shared and kernels.reads_tables)
        if layer.bias is not None:
            y = program.call(layer.node, aten.add.Tensor, y, program.cast(layer.node, layer.bias, dtype_of(y)))
        program.replace(layer.node, y := program.cast(layer.node, y, dtype_of(layer.node)))
        results.append(y)
        if given.stored.nbytes > _WORTH_FREEING:
            program.drop_unused()  # Or all weights would be held twice.
    return results


def _fits(context: Context, kernels: Kernels, layer: WeightedLayer, weight: Weight) -> bool:
    if not _native.has_native_codes(weight) or dtype_of(layer.node) == torch.float64:
        return False
    if context.opset is not None and context.opset < _native.lowest_opset(weight):
        return False
    needs_shifts = not _takes_its_zero_points(kernels, weight) and not _native.is_symmetric(_native.signed(weight))
    if needs_shifts and weight.block[1] < _SHORTEST_SHIFTED_BLOCK:
        return False
    return block_of(weight, kernels) is not None and kernels.takes(layer, weight)


def _takes_its_zero_points(kernels: Kernels, weight: Weight) -> bool:
    return kernels.has_zero_points and _native.has_whole_zero_points(weight)


def block_of(weight: Weight, kernels: Kernels) -> tuple[int, ...] | None:
    """Return a block that the kernels take and that divides the weight's own, if there is one."""
    is_int4 = _native.is_integer(weight) and _native.width_of(weight) == 4
    is_blocked = any(1 < step < size for step, size in zip(weight.block, weight.sizes))
    sizes = (kernels.int4_block_sizes if is_int4 and is_blocked else None) or kernels.block_sizes
    if sizes is None:
        return weight.block
    return next(((1, size) for size in sizes if len(weight.block) == 2 and weight.block[1] % size == 0), None)


def _matmul(program: Program, anchor: fx.Node, x: fx.Node, weight: Weight, kernels: Kernels, is_table: bool) -> fx.Node:
    add, block = functools.partial(program.call, anchor), block_of(weight, kernels)
    assert block is not None
    if kernels.zero_points_are_unsigned and _takes_its_zero_points(kernels, weight):
        weight = _native.unsigned(weight)
    is_whole = _takes_its_zero_points(kernels, weight)
    if not is_whole or _native.is_centred(weight):  # A kernel without zero points is faster.
        weight = _native.signed(weight)
    scaled = weight if is_whole else dataclasses.replace(weight, zero_point=None, offset=None)
    if is_table:
        values = add(aten.t.default, _native.store_natively(program, anchor, scaled, dtype_of(x), block))
    else:
        values = _native.store_natively(program, anchor, _native.transposed(scaled), dtype_of(x), block[::-1])
    y = add(aten.matmul.default, x, values)
    if is_whole or _native.is_symmetric(weight):
        return y
    return add(aten.add.Tensor, y, _matmul_with_shifts(program, anchor, x, weight))


def _matmul_with_shifts(program: Program, anchor: fx.Node, x: fx.Node, weight: Weight) -> fx.Node:
    """Return what zero points and offsets add: each block's shift times the sum of the block's inputs."""
    add, (rows, width), group = functools.partial(program.call, anchor), weight.sizes, weight.block[1]
    shape = torch.Size([rows, width // group])

    def stored(parameter: Tensor, part: str) -> fx.Node:
        matrix = spread(parameter, shape).expand(shape).T.contiguous()
        return program.cast(anchor, program.constant(matrix, weight.part(part)), torch.float32)

    terms = [] if (offsets := weight.offsets) is None else [stored(offsets, "offset")]
    if weight.zero_point is not None:
        moved = add(aten.mul.Tensor, stored(weight.zero_point, "zero_point"), stored(weight.scales, "scale"))
        terms.append(add(aten.neg.default, moved))
    shifts = functools.reduce(functools.partial(add, aten.add.Tensor), terms)
    sums = sums_of_runs(program, anchor, x, weight)
    return add(aten.matmul.default, sums, program.cast(anchor, shifts, dtype_of(x)))
