"""A `Region` runs a subgraph on samples."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from torch import Tensor, fx

from torch_onnx_q._graph._fx_nodes import (
    call_on_values,
    example_size,
    is_float_cast,
    shape_of,
    size_with,
    source_of,
    symbol_of,
)
from torch_onnx_q._graph._program import Program

_SHORTEST_AXIS = 5  # Along a shorter one, nearly each value is an extreme, and so an end of any range.


class Region:
    """A `Region` computes `steps[-1]` from `root` and constants, in float32 whatever the model does."""

    def __init__(
        self, program: Program, constant: Collection[fx.Node], root: fx.Node, steps: Sequence[fx.Node]
    ) -> None:
        self.root, self.steps = root, steps
        operands = {source for step in steps for source in step.all_input_nodes} - {root, *steps}
        sizes = {symbol: example_size(size) for size in shape_of(root) if (symbol := symbol_of(size)) is not None}
        is_short = any(size < _SHORTEST_AXIS for size in sizes.values())
        self._longer = {symbol: max(size, _SHORTEST_AXIS) for symbol, size in sizes.items() if is_short}
        self._given = {
            source: program.computed(source) if source in constant else size_with(source.meta["val"], self._longer)
            for source in operands
        }

    def sample_shape(self) -> list[int]:
        return [size_with(size, self._longer) for size in shape_of(self.root)]

    def run(self, sample: Tensor, fixed: Mapping[fx.Node, Tensor] | None = None) -> dict[fx.Node, Any]:
        """Return the value of each node, operands included. The steps in `fixed` are not computed."""
        values = {**self._given, **(fixed or {}), self.root: sample}
        for step in self.steps:
            if step not in values:
                values[step] = values[source_of(step)] if is_float_cast(step) else call_on_values(step, values)
        return values

    def result(self, sample: Tensor) -> Tensor:
        return self.run(sample)[self.steps[-1]]
