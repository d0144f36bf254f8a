"""Finds layer inputs that are 8-bit codes times a scale, where the model's own arithmetic must make the codes.

That is so for a range chosen at run time, and for any rounding but ONNX's.
"""

from __future__ import annotations

import dataclasses
import itertools
import operator
from collections.abc import Collection, Sequence
from typing import Any, cast

import torch
from torch import Tensor, fx

from torch_onnx_q import _ops
from torch_onnx_q._graph._aten_views import WeightedLayer
from torch_onnx_q._graph._fx_nodes import (
    SYMBOLS,
    aten,
    behind_casts,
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
    shape_of,
)
from torch_onnx_q._graph._layer_calls import constant_nodes
from torch_onnx_q._graph._program import Program
from torch_onnx_q._graph._roundings import rounds
from torch_onnx_q._graph._weights import DEQUANTIZERS
from torch_onnx_q._ops._elements import code_type
from torch_onnx_q._recognition._regions import Region
from torch_onnx_q._text._log import tolerated
from torch_onnx_q._text._paths import qualified

_LONGEST = 96  # Calls in a quantizer, with the choice of its range.
_Values = dict[fx.Node, Any]
_Operand = fx.Node | float


@dataclasses.dataclass(frozen=True)
class _Reading:
    """`(codes - zero_point) * scale`, or `/ scale`."""

    codes: fx.Node
    dtype: torch.dtype
    zero_point: _Operand
    scale: _Operand
    divides: bool


def recognise_dynamic_activations(program: Program) -> None:
    """layer((codes - z) * s, w)  ->  layer(dequantize(cast(codes), s, z), w), for a quantized w"""
    constant = constant_nodes(program)
    roundings = {node for node in program.nodes() if node not in constant and rounds(program, node)}
    for layer in program.views(WeightedLayer) if roundings else ():
        x = behind_casts(layer.x)
        if not calls(behind_casts(layer.weight), *DEQUANTIZERS) or x in constant:
            continue
        region = _region_behind(program, x, constant, roundings)
        reading = None
        with tolerated("a layer's input cannot be tried for codes", Exception):
            reading = None if region is None else _read(region, roundings)
        if reading is not None:
            _replace(program, x, reading)


def _region_behind(
    program: Program, x: fx.Node, constant: Collection[fx.Node], roundings: Collection[fx.Node]
) -> Region | None:
    """Back to the first tensor before a rounding that all of it is computed from."""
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
    """Codes that no clamp bounds must stay in range at any magnitude, and on either side of zero."""
    noise = torch.randn(tuple(shape), generator=torch.Generator().manual_seed(0))
    return [noise, noise * 1e-3, noise * 1e5, noise.abs() + 3, -noise.abs() - 3, noise**5]


def _read(region: Region, roundings: Collection[fx.Node]) -> _Reading | None:
    x = region.steps[-1]
    runs = [region.run(sample) for sample in _samples(list(map(example_size, shape_of(region.root))))]
    rounded = _rounded_steps(region, roundings)
    operands = dict.fromkeys(
        cast(_Operand, operand)
        for step in rounded
        for operand in step.args
        if _is_a_parameter(operand, x, rounded, runs[0])
    )
    for codes in rounded:
        dtype = _code_type([run[codes] for run in runs])
        for zero_point, scale, divides in itertools.product((0, *operands), (*operands, 1), (False, True)):
            reading = dtype and _Reading(codes, dtype, zero_point, scale, divides)
            if reading and all(_holds(reading, run, run[x]) for run in runs):
                return reading
    return None


def _rounded_steps(region: Region, roundings: Collection[fx.Node]) -> list[fx.Node]:
    """Those with the result's shape, from a rounding on."""
    found: list[fx.Node] = []
    for step in region.steps:
        is_whole = isinstance(step.meta.get("val"), Tensor) and same_sizes(shape_of(step), shape_of(region.steps[-1]))
        if is_whole and (step in roundings or any(source in found for source in step.all_input_nodes)):
            found.append(step)
    return found


def _is_a_parameter(operand: object, x: fx.Node, rounded: Collection[fx.Node], values: _Values) -> bool:
    """One number, or one for each row."""
    if not isinstance(operand, fx.Node):
        return type(operand) in (int, float)
    if operand in rounded or not isinstance(values[operand], Tensor):
        return False
    ones = list(map(is_always_one, shape_of(operand)))
    return all(ones) or (len(ones) == rank_of(x) and ones[-1])


def _code_type(samples: Sequence[Tensor]) -> torch.dtype | None:
    if is_float8(samples[0].dtype):
        return None
    values = torch.cat([sample.float().flatten() for sample in samples])
    if not (values - values.round()).abs().max() < 1e-3:
        return None
    dtype = code_type(*(round(float(end)) for end in torch.aminmax(values.clamp(-256, 256))))
    return dtype if dtype.itemsize == 1 else None


def _holds(reading: _Reading, values: _Values, expected: Tensor) -> bool:
    zero_point, scale = (
        torch.as_tensor(values[operand] if isinstance(operand, fx.Node) else operand).float()
        for operand in (reading.zero_point, reading.scale)
    )
    if not torch.equal(zero_point, zero_point.to(reading.dtype).float()):
        return False
    centred = values[reading.codes].float().round() - zero_point
    actual = centred / scale if reading.divides else centred * scale
    return actual.shape == expected.shape and torch.allclose(actual, expected.float(), rtol=1e-3, atol=1e-12)


def _replace(program: Program, x: fx.Node, reading: _Reading) -> None:
    def tensor(operand: _Operand, dtype: torch.dtype, part: str) -> fx.Node:
        value = program.computed(operand) if isinstance(operand, fx.Node) else torch.tensor(operand)
        if value is not None:
            value = value.reshape(()) if value.numel() == 1 else value
            return program.constant(value.to(dtype), qualified(module_path(x), f"input_{part}"))
        node = program.cast(x, cast(fx.Node, operand), dtype)
        return node if rank_of(node) in (0, rank_of(x)) else program.call(x, aten.reshape.default, node, [])

    scale = tensor(reading.scale, torch.float32, "scale")
    if reading.divides:
        scale = program.call(x, aten.reciprocal.default, scale)
    zero_point = None if reading.zero_point == 0 else tensor(reading.zero_point, torch.int32, "zero_point")
    readers, anchor = list(x.users), x.next  # The codes may be `x` itself.
    limits, steps = torch.iinfo(reading.dtype), program.cast(anchor, reading.codes, torch.float32)
    unit = program.constant(torch.ones(()), "unit_scale")
    codes = program.call(anchor, _ops.quantize_blocks, steps, unit, None, limits.min, limits.max, reading.dtype)
    values = program.cast(
        anchor, program.call(anchor, _ops.dequantize_blocks, codes, scale, zero_point, None), dtype_of(x)
    )
    for reader in readers:
        reader.replace_input_with(x, values)
    program.prune(x)
