"""Probes find out what a decoder computes from its attention mask, by running that part of it."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from torch_onnx_q import _ops
from torch_onnx_q._arguments._graph_spec import PAST, PRESENT, GraphSpec, KeyValue, Role, names_of
from torch_onnx_q._graph._fx_nodes import (
    SYMBOLS,
    ancestry,
    aten,
    call_on_values,
    calls,
    dtype_of,
    is_float_cast,
    shape_of,
    size_with,
    source_of,
    symbol_of,
)
from torch_onnx_q._graph._program import Program
from torch_onnx_q._targets.onnxruntime._matching import Mismatch
from torch_onnx_q._targets.onnxruntime._picture_attention import visible_with_pictures


class RotaryTable(NamedTuple):
    """The table of a rotary embedding is `factor * cos(position * frequencies)`, and likewise with the sine."""

    frequencies: Tensor
    factor: float


class Inputs(NamedTuple):
    """These are a decoder's inputs, by their roles."""

    tokens: fx.Node
    mask: fx.Node
    past: Sequence[fx.Node]  # The key and the value of each attention layer.
    present: Sequence[fx.Node]  # The outputs that follow from those.
    positions: fx.Node | None
    picture_mark: int | None

    @classmethod
    def of(cls, program: Program, spec: GraphSpec) -> Inputs:
        nodes = dict(zip(spec.all_inputs(), program.inputs()))
        nodes |= dict(zip(names_of(spec.state, PRESENT), program.outputs()[1:]))  # The state follows the logits.
        state = [each for each in spec.state if isinstance(each, KeyValue)]
        past, present = ([nodes[name] for name in names_of(state, prefix)] for prefix in (PAST, PRESENT))
        tokens, mask = nodes[spec.name_of(Role.TOKENS)], nodes[spec.name_of(Role.MASK)]
        return cls(tokens, mask, past, present, nodes.get(spec.name_of(Role.POSITIONS)), spec.picture_mark)


class Probes:
    def __init__(self, program: Program, inputs: Inputs, context_length: int) -> None:
        self._program, self._longest = program, context_length
        self._tokens, self._mask, self._past, _, self._positions, self._picture_mark = inputs
        self.window = functools.cache(self._window)
        self.rotary_table = functools.cache(self._rotary_table)

    def _value(self, node: fx.Node, mask: Tensor, length: int, marks: Tensor | None = None) -> Tensor:
        """Compute a node in float32, for this mask and this many new tokens. They are text, but for `marks`."""
        batch, total = mask.shape
        shapes: dict[fx.Node, Sequence[int]] = {self._tokens: (batch, length), self._mask: (batch, total)}
        shapes |= dict.fromkeys(self._past, (batch, 0, total - length))
        symbols = {symbol_of(size): n for node, sizes in shapes.items() for size, n in zip(shape_of(node), sizes)}
        symbols.pop(None, None)
        values: dict[fx.Node, Any] = {self._mask: mask}
        if self._picture_mark is not None:
            rows = torch.zeros(batch, length, shape_of(self._tokens)[2])
            rows[..., self._picture_mark] = 0 if marks is None else marks
            values |= dict.fromkeys(_with_checks(self._tokens), rows)
        for step in ancestry(node, lambda step: _is_a_size(step) or step in values):
            if step in values:
                continue
            if _is_a_size(step):
                values[step] = size_with(step.meta["val"], symbols)
            elif step.op == "call_function":
                values[step] = values[source_of(step)].float() if is_float_cast(step) else call_on_values(step, values)
            elif (stored := self._program.value(step)) is not None:
                values[step] = stored
            else:
                raise Mismatch("its mask depends on the values of the tokens or of the cache")
        return values[node]

    def _seen(self, node: fx.Node, mask: Tensor, length: int, marks: Tensor | None = None) -> Tensor:
        """Compute an attention mask as flags. One of floats must leave a score as it is, or rule it out."""
        value = self._value(node, mask, length, marks)
        if value.is_floating_point() and not ((value == 0) | (value <= torch.finfo(torch.float16).min)).all():
            raise Mismatch("its mask adds a bias to the scores")
        return value == 0 if value.is_floating_point() else value

    def _calls(self, *pasts: int) -> Iterator[tuple[Tensor, int]]:
        """Yield masks with and without padding, each with its number of new tokens."""
        for past in (0, 2, *pasts, self._longest // 2 + 1, self._longest):
            length = min(5, self._longest)
            mask = torch.ones(3, min(past + length, self._longest), dtype=dtype_of(self._mask))
            mask[1, :2] = mask[2, -2:] = 0
            yield mask, length

    def _window(self, visible: fx.Node) -> int | None:
        """Return how many tokens each one sees, itself included, or None if it sees all before it."""
        everything = torch.ones(1, self._longest, dtype=dtype_of(self._mask))
        window = max(int(self._seen(visible, everything, 1).flatten(0, -2)[0].sum()), 1)
        for mask, length in self._calls(max(window - 3, 0), window + 1):
            slots = torch.arange(mask.shape[1])
            ages = slots[-length:, None] - slots
            expected = (ages >= 0) & (ages < window) & mask.bool()[:, None, None]
            is_padding = (mask[:, -length:] == 0)[:, None, :, None]
            if not ((self._seen(visible, mask, length) == expected) | is_padding).all():
                raise Mismatch("its mask is not causal, with padding and perhaps a sliding window")
        if self._picture_mark is not None:
            self._check_pictures(visible, window)
        return None if window == self._longest else window

    def _check_pictures(self, visible: fx.Node, window: int) -> None:
        """Try a short picture, and one that is longer than a small window."""
        marks = torch.tensor([[0, 1, 1, 0, *[1] * min(window + 2, 2048), 0][: self._longest]], dtype=torch.bool)
        expected = visible_with_pictures(lambda operator, *arguments: operator(*arguments), marks, window)
        if not self._seen(
            visible, marks.new_ones(marks.shape, dtype=dtype_of(self._mask)), marks.shape[1], marks
        ).equal(expected):
            raise Mismatch("its pictures attend in a way of their own")

    def _rotary_table(self, cos: fx.Node, sin: fx.Node, interleaved: bool) -> RotaryTable | None:
        """Return the rotary table, if it follows from each token's position alone, not counting padding."""
        steps = list(ancestry(cos, _is_a_size))
        cosines = [step for step in steps if calls(step, aten.cos.default)]
        other_inputs = {self._tokens, self._positions, *self._past}
        if len(cosines) != 1 or not other_inputs.isdisjoint([*steps, *ancestry(sin, _is_a_size)]):
            return None
        two, pairs = torch.ones(1, 2, dtype=dtype_of(self._mask)), shape_of(cos)[-1]
        at_one = self._value(source_of(cosines[0]), two, 1).flatten()
        at_one = at_one[::2] if interleaved and torch.equal(at_one[:-1:2], at_one[1::2]) else at_one
        found = RotaryTable(at_one[:pairs].float(), float(self._value(cos, two, 2).flatten()[0]))
        for mask, length in self._calls() if len(found.frequencies) == pairs else ():
            angles = (mask.cumsum(1) - 1)[:, None, -length:, None] * found.frequencies
            for node, expected in ((cos, angles.cos()), (sin, angles.sin())):
                errors = (self._value(node, mask, length) - expected * found.factor).abs()
                if (errors * mask[:, None, -length:, None]).max() > 1e-6:
                    return None
        return found if len(found.frequencies) == pairs else None


def _is_a_size(node: fx.Node) -> bool:
    return isinstance(node.meta.get("val"), SYMBOLS)


def _with_checks(node: fx.Node) -> list[fx.Node]:
    """Return a node, and the checks that pass it on."""
    checks = (user for user in node.users if calls(user, _ops.stop_if) and source_of(user) is node)
    return [node, *(each for check in checks for each in _with_checks(check))]
