"""This pass finds layer inputs that are 8-bit codes times a scale, where the model's arithmetic must make the codes.

That is so for a range chosen at run time, and for any rounding but ONNX's.
"""

import dataclasses
import itertools
import math
import operator
from collections.abc import Collection, Sequence
from typing import Any, cast

import torch
from torch import Tensor, fx

from torch_onnx_q import _ops
from torch_onnx_q._custom_quantizers._regions import Region
from torch_onnx_q._graph._aten_views import WeightedLayer, behind_moves
from torch_onnx_q._graph._fx_nodes import (
    SYMBOLS,
    aten,
    calls,
    dtype_of,
    example_size,
    holds_codes,
    is_always_one,
    is_float8,
    is_random,
    module_path,
    rank_of,
    same_sizes,
    schema_name,
    shape_of,
    tensors_in,
)
from torch_onnx_q._graph._layer_calls import LayerCall, constant_nodes, elements_of, layer_calls
from torch_onnx_q._graph._program import Program
from torch_onnx_q._graph._roundings import rounds
from torch_onnx_q._graph._weights import DEQUANTIZERS
from torch_onnx_q._ops._elements import code_type
from torch_onnx_q._text._log import tolerated
from torch_onnx_q._text._paths import qualified

_LONGEST = 96  # Calls in a quantizer, with the choice of its range.
_EXTREMES = {f"aten::{name}" for name in ("amax", "amin", "aminmax", "max", "min")}
_Values = dict[fx.Node, Any]
_Operand = fx.Node | float


@dataclasses.dataclass(frozen=True)
class _Reading:
    """A `_Reading` explains a tensor as `(codes - zero_point) * scale + offset`, or with `/ scale`."""

    codes: fx.Node
    dtype: torch.dtype
    zero_point: _Operand
    scale: _Operand
    divides: bool
    offset: _Operand
    has_code_for_zero: bool = False  # Whether the zero point is always one of the codes.


def recognise_dynamic_activations(program: Program) -> None:
    """Expose codes: layer((codes - z) * s, w)  ->  layer(dequantize(cast(codes), s, z), w), for a quantized w"""
    constant = constant_nodes(program)
    roundings = {node for node in program.nodes() if node not in constant and rounds(program, node)}
    for layer in list(layer_calls(program)) if roundings else ():
        x = _input_of(layer, constant)
        if x is None or not calls(behind_moves(layer.weight), *DEQUANTIZERS):
            continue
        reading = None
        with tolerated("a layer's input cannot be tried for codes", Exception):
            region = _region_behind(program, x, constant, roundings)
            reading = None if region is None else _read(region, roundings)
        if reading is not None:
            _replace(program, x, reading)


def _input_of(layer: LayerCall, constant: Collection[fx.Node]) -> fx.Node | None:
    """Return a layer's input as it is now, since it may share it with an earlier one."""
    inputs = [source for source in layer.node.all_input_nodes if source not in constant]
    return behind_moves(inputs[0]) if inputs and layer.kind in ("linear", "convolution") else None


def _region_behind(
    program: Program, x: fx.Node, constant: Collection[fx.Node], roundings: Collection[fx.Node]
) -> Region | None:
    """Return the subgraph from `x` back to the first tensor before a rounding that all of it is computed from."""
    frontier = {x}
    steps: list[fx.Node] = []
    while frontier and len(steps) < _LONGEST:
        node = max(frontier)
        if len(frontier) == 1 and any(step in roundings for step in steps) and not holds_codes(node.meta["val"]):
            return Region(program, constant, node, steps[::-1])
        is_plain = getattr(node.target, "namespace", "") == "aten" or node.target is operator.getitem
        if node.op != "call_function" or not is_plain or is_random(node) or WeightedLayer.match(node):
            return None
        frontier.remove(node)
        steps.append(node)
        sources = (source for source in node.all_input_nodes if source not in constant)
        frontier.update(source for source in sources if not isinstance(source.meta.get("val"), SYMBOLS))
    return None


def _samples(shape: Sequence[int]) -> list[Tensor]:
    """Return samples at several magnitudes, on either side of zero, nearly constant, and with one outlier."""
    noise = torch.randn(tuple(shape), generator=torch.Generator().manual_seed(0))
    flat, spike = 1 + noise * 1e-3, noise.index_fill(-1, torch.tensor(0), 1e4)
    return [noise, noise * 1e-3, noise * 1e5, flat, -flat, spike, -spike]


def _read(region: Region, roundings: Collection[fx.Node]) -> _Reading | None:
    x, rounded = region.steps[-1], _rounded_steps(region, roundings)
    runs = [region.run(sample) for sample in _samples(region.sample_shape())]
    # Values far beyond the range that was chosen: only a clamp keeps their codes small.
    usual = runs[0]
    ranges = {step: usual[step] for step in region.steps if _is_smaller(usual[step], usual[x])}
    beyond = region.run(usual[region.root] * 1e3, ranges)
    bounding = runs if _takes_its_range_from_extremes(region) else [*runs, beyond]
    operands = dict.fromkeys(
        cast(_Operand, operand)
        for step in rounded
        for operand in step.args
        if _is_a_parameter(operand, x, rounded, usual)
    )
    shifts = [(0, 0), *((operand, 0) for operand in operands), *((0, operand) for operand in operands)]
    for codes in rounded:
        dtype = _code_type([run[codes] for run in bounding])
        for (zero_point, offset), scale, divides in itertools.product(shifts, (*operands, 1), (False, True)):
            reading = dtype and _Reading(codes, dtype, zero_point, scale, divides, offset)
            if reading and all(_holds(reading, run, region) for run in (*runs, beyond)):
                zeros = (_value(zero_point, run) for run in (*runs, beyond))
                is_a_code = all(torch.equal(zero, zero.to(reading.dtype).float()) for zero in zeros)
                return dataclasses.replace(reading, has_code_for_zero=is_a_code)
    return None


def _is_smaller(value: object, whole: Tensor) -> bool:
    return isinstance(value, Tensor) and value.numel() < whole.numel()


def _takes_its_range_from_extremes(region: Region) -> bool:
    """Tell whether the range comes from extremes. Then the samples reach its largest codes, unlike with a mean."""

    def reduces(step: fx.Node) -> bool:
        sources = [source for source in step.all_input_nodes if isinstance(source.meta.get("val"), Tensor)]
        results = tensors_in(step.meta.get("val"))
        return bool(sources and results) and math.prod(map(example_size, results[0].shape)) < max(
            map(elements_of, sources)
        )

    names = {schema_name(step) for step in region.steps if reduces(step)}
    return bool(names) and names <= _EXTREMES


def _rounded_steps(region: Region, roundings: Collection[fx.Node]) -> list[fx.Node]:
    """Return the steps with the result's shape, from a rounding on."""
    found: list[fx.Node] = []
    for step in region.steps:
        is_whole = isinstance(step.meta.get("val"), Tensor) and same_sizes(shape_of(step), shape_of(region.steps[-1]))
        if is_whole and (step in roundings or any(source in found for source in step.all_input_nodes)):
            found.append(step)
    return found


def _is_a_parameter(operand: object, x: fx.Node, rounded: Collection[fx.Node], values: _Values) -> bool:
    """Tell whether an operand is one number, or one for each row or column."""
    if not isinstance(operand, fx.Node):
        return type(operand) in (int, float)
    if operand in rounded or not isinstance(values[operand], Tensor):
        return False
    ones = list(map(is_always_one, shape_of(operand)))
    return all(ones) or (len(ones) == rank_of(x) and any(ones[-2:]))


def _code_type(samples: Sequence[Tensor]) -> torch.dtype | None:
    if is_float8(samples[0].dtype):
        return None
    values = torch.cat([sample.float().flatten() for sample in samples])
    if not (values - values.round()).abs().max() < 1e-3:
        return None
    dtype = code_type(*(round(float(end)) for end in torch.aminmax(values.clamp(-256, 256))))
    return dtype if dtype.itemsize == 1 else None


def _value(operand: _Operand, values: _Values) -> Tensor:
    return torch.as_tensor(values[operand] if isinstance(operand, fx.Node) else operand).float()


def _holds(reading: _Reading, values: _Values, region: Region) -> bool:
    expected = values[region.steps[-1]]
    lost = 2e-7 * float(values[region.root].abs().max())  # By a straight-through estimator, in float32.
    zero_point, scale, offset = (_value(part, values) for part in (reading.zero_point, reading.scale, reading.offset))
    centred = values[reading.codes].float().round() - zero_point
    actual = (centred / scale if reading.divides else centred * scale) + offset
    return actual.shape == expected.shape and torch.allclose(actual, expected.float(), rtol=1e-3, atol=lost)


def _replace(program: Program, x: fx.Node, reading: _Reading) -> None:
    readers, anchor = list(x.users), x.next  # The codes may be `x` itself.
    limits, steps = torch.iinfo(reading.dtype), program.cast(anchor, reading.codes, torch.float32)
    unit = program.constant(torch.ones(()), "unit_scale")
    codes = program.call(anchor, _ops.quantize_blocks, steps, unit, None, limits.min, limits.max, reading.dtype)
    values = program.cast(anchor, _dequantized(program, anchor, codes, reading), dtype_of(x))
    for reader in readers:
        reader.replace_input_with(x, values)
    program.prune(x)


def _dequantized(program: Program, anchor: fx.Node, codes: fx.Node, reading: _Reading) -> fx.Node:
    def constant(operand: _Operand) -> Tensor | None:
        return program.computed(operand) if isinstance(operand, fx.Node) else torch.tensor(operand)

    def tensor(operand: _Operand, dtype: torch.dtype, part: str) -> fx.Node:
        if (value := constant(operand)) is not None:
            value = value.reshape(()) if value.numel() == 1 else value
            return program.constant(value.to(dtype), qualified(module_path(codes), f"input_{part}"))
        node = program.cast(anchor, cast(fx.Node, operand), dtype)
        return node if rank_of(node) in (0, rank_of(codes)) else program.call(anchor, aten.reshape.default, node, [])

    factor, zero = constant(reading.scale), constant(reading.zero_point)
    is_plain = reading.has_code_for_zero and reading.offset == 0
    if is_plain and factor is not None and zero is not None and factor.numel() == zero.numel() == 1 and factor > 0:
        step = float(1 / factor.float() if reading.divides else factor.float())
        return program.call(anchor, _ops.dequantize, codes, step, int(zero))
    scale = tensor(reading.scale, torch.float32, "scale")
    scale = program.call(anchor, aten.reciprocal.default, scale) if reading.divides else scale
    zero_type = torch.int32 if reading.has_code_for_zero else torch.float32
    zero_point = None if reading.zero_point == 0 else tensor(reading.zero_point, zero_type, "zero_point")
    offset = None if reading.offset == 0 else tensor(reading.offset, torch.float32, "offset")
    return program.call(anchor, _ops.dequantize_blocks, codes, scale, zero_point, offset)
