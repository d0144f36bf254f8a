"""This module zeroes the rows that a scripted `nn.TransformerEncoder` drops on its fast path, on nested tensors.

The interpreter takes the other path, as if gradients were on. The encoder asks about those last, so that question
shows that it would take the fast path.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor

from torch_onnx_q._recording._sequences import with_padded_rows

_NEST, _UNNEST = "aten::_nested_tensor_from_mask", "aten::to_padded_tensor"


class PaddedRows:
    def __init__(self, nodes: Iterable[torch.Node]) -> None:
        self._nesting = {node.getModuleHierarchy(): node for node in nodes if node.kind() == _NEST}
        self._would_nest: set[str] = set()

    def note_question_about_gradients(self, node: torch.Node) -> None:
        self._would_nest |= {node.getModuleHierarchy()} & self._nesting.keys()

    def after(
        self, branch: torch.Node, results: Sequence[object], values: Mapping[torch.Value | None, object]
    ) -> Sequence[object]:
        """Return the results of a branch. They change only for the one that would pad the nested tensor again."""
        owner, (taken_if_nested, _) = branch.getModuleHierarchy(), branch.blocks()
        if owner not in self._would_nest or all(node.kind() != _UNNEST for node in taken_if_nested.nodes()):
            return results
        mask = self._nesting[owner].inputsAt(1)
        while mask not in values:  # The skipped branch only casts and negates the encoder's mask.
            mask = mask.node().inputsAt(0)
        (output,), padding = results, values[mask]
        assert isinstance(output, Tensor) and isinstance(padding, Tensor)
        return [with_padded_rows(output, padding, output.new_zeros(()))]
