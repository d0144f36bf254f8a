"""Runs a stretch of a graph on samples."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from torch import Tensor, fx

from torch_onnx_q._graph._fx_nodes import call_on_values, example_size, is_float_cast, source_of
from torch_onnx_q._graph._program import Program


class Region:
    """The calls that compute `steps[-1]` from `root` and constants. It computes in float32, whatever the model does."""

    def __init__(
        self, program: Program, constant: Collection[fx.Node], root: fx.Node, steps: Sequence[fx.Node]
    ) -> None:
        self.root, self.steps = root, steps
        operands = {source for step in steps for source in step.all_input_nodes} - {root, *steps}
        self._given = {
            source: program.computed(source) if source in constant else example_size(source.meta["val"])
            for source in operands
        }

    def run(self, sample: Tensor, fixed: Mapping[fx.Node, Tensor] | None = None) -> dict[fx.Node, Any]:
        """The value of each node, operands included. The steps in `fixed` are not computed."""
        values = {**self._given, **(fixed or {}), self.root: sample}
        for step in self.steps:
            if step not in values:
                values[step] = values[source_of(step)] if is_float_cast(step) else call_on_values(step, values)
        return values

    def result(self, sample: Tensor) -> Tensor:
        return self.run(sample)[self.steps[-1]]
