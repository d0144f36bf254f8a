"""These helpers tell where a model rounds values in plain arithmetic, or in an operator of its own."""

import math

import torch
from torch import Tensor, fx

from torch_onnx_q._graph._fx_nodes import (
    ancestry,
    dtype_of,
    evaluate,
    example_size,
    holds_codes,
    is_of_a_library,
    same_sizes,
    schema_name,
    shape_of,
    source_of,
    writes_in_place,
)
from torch_onnx_q._graph._program import Program
from torch_onnx_q._text._log import tolerated

ROUNDS_TO = "torch_onnx_q.rounds_to"  # In a rounding's custom metadata: the name of the format that it simulates.


def _with_in_place_forms(*names: str) -> set[str]:
    return {f"aten::{name}{end}" for name in names for end in ("", "_")}


_KEEP_QPARAMS = _with_in_place_forms(
    "to", "view", "reshape", "flatten", "permute", "transpose", "relu", "max_pool2d", "dropout"
)
_SCALINGS = _with_in_place_forms("add", "sub", "mul", "div", "clamp", "clip", "where", "detach", "_to_copy", "clone")
ROUNDINGS = _with_in_place_forms("round", "floor", "ceil", "trunc", "sign")
_ROUNDED_TO = (torch.int8, torch.uint8, torch.int16, torch.int32)
_LONGEST_QUANTIZER = 16  # Calls between a rounding and the layer.


def keeps_qparams(node: fx.Node) -> bool:
    return schema_name(node) in _KEEP_QPARAMS


def rounds(program: Program, node: fx.Node) -> bool:
    result = node.meta.get("val")
    has_source = schema_name(node) and node.args and isinstance(source_of(node), fx.Node)
    source = source_of(node).meta.get("val") if has_source else None
    if not isinstance(result, Tensor) or not isinstance(source, Tensor) or holds_codes(source):
        return False
    is_narrow = result.dtype in _ROUNDED_TO or (result.is_floating_point() and holds_codes(result))
    if is_of_a_library(node):
        return same_sizes(result.shape, source.shape) and (is_narrow or _is_a_staircase(program, node))
    return schema_name(node) in ROUNDINGS or (schema_name(node) in ("aten::to", "aten::_to_copy") and is_narrow)


def _is_a_staircase(program: Program, node: fx.Node) -> bool:
    """Tell whether a call keeps its own results and ignores a slight change of most values."""
    # It may be compiled, so we run it.
    source = source_of(node)
    steps = list(ancestry(node, lambda step: step is source))  # A scale may be computed from the values.
    needs_other_inputs = any(
        step.op == "placeholder" and step is not source and program.value(step) is None for step in steps
    )
    if needs_other_inputs or writes_in_place(node):
        return False

    def run(values: Tensor) -> Tensor:
        return evaluate(steps, lambda step: values.clone() if step is source else program.value(step))

    with tolerated(f"{node.target} cannot be tried for rounding", Exception):
        x = program.computed(source)
        if x is None:
            shape = list(map(example_size, shape_of(source)))
            x = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(dtype_of(source))
        # The largest values stay as they are, since a quantizer may take its scale from them.
        is_nudged = x.abs() < x.abs().flatten().kthvalue(math.ceil(0.9 * x.numel())).values
        before, after = run(x), run(torch.where(is_nudged, x * (1 - max(2e-6, 2 * torch.finfo(x.dtype).eps)), x))
        if torch.isclose(run(before), before, rtol=1e-3).float().mean() < 0.9:
            return False
        # A clamp is flat at its ends too, so those count only where there is nothing else.
        is_telling = is_nudged & (before > before.min()) & (before < before.max())
        return not is_telling.any() or bool((before == after)[is_telling].float().mean() > 0.5)
    return False


def rounding_behind(program: Program, x: object) -> fx.Node | None:
    """Return the largest rounding that a value is, scaled and moved about. Its scales may be rounded too."""
    level = [x] if isinstance(x, fx.Node) else []
    found: list[fx.Node] = []
    for _ in range(_LONGEST_QUANTIZER):
        found += [node for node in level if rounds(program, node)]
        passed_through = (
            node for node in level if node not in found and (keeps_qparams(node) or schema_name(node) in _SCALINGS)
        )
        level = list(dict.fromkeys(source for node in passed_through for source in node.all_input_nodes))
    return max(found, key=lambda node: math.prod(map(example_size, shape_of(node))), default=None)
