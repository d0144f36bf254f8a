"""These helpers find the mixtures of experts in a program."""

from collections.abc import Iterator

from torch import fx

from torch_onnx_q import _ops
from torch_onnx_q._graph._fx_nodes import ancestry, calls
from torch_onnx_q._graph._program import Program
from torch_onnx_q._ops._views import View


class Expert(View):
    """An `Expert` is the call that adds one expert's result to those of the earlier ones."""

    operators = (_ops.add_expert,)

    total: fx.Node
    result: fx.Node
    choices: fx.Node
    shares: fx.Node
    number: fx.Node

    @property
    def input(self) -> fx.Node:
        return next(step for step in self.steps() if calls(step, _ops.expert_input))

    def steps(self) -> Iterator[fx.Node]:
        """Yield all that its result is computed from, back to its input and its weights."""
        return ancestry(self.result, lambda node: calls(node, _ops.expert_input))


def mixtures_in(program: Program) -> list[list[Expert]]:
    """Return the experts of each mixture, by their numbers."""
    by_last: dict[fx.Node, list[Expert]] = {}
    for expert in program.views(Expert):
        by_last[expert.node] = [*by_last.pop(expert.total, []), expert]
    return list(by_last.values())


def steps_of_experts(program: Program) -> set[fx.Node]:
    return {step for expert in program.views(Expert) for step in expert.steps()}
