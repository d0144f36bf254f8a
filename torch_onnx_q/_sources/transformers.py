"""This source replaces transformers' mixtures, recurrences, windows and tiles, whose loops cannot be traced."""

import contextlib
import functools
import sys
from typing import ClassVar

from torch import Tensor, nn

from torch_onnx_q._calls._position import MODULE_CALL
from torch_onnx_q._process._patches import masks_without_vmap
from torch_onnx_q._recording._trace import current
from torch_onnx_q._sources import _tiles, _windows
from torch_onnx_q._sources._mixers import is_a_mixer, mix
from torch_onnx_q._sources._mixtures import are_experts, are_joined, are_unstacked, mixture
from torch_onnx_q._sources._modules import between_labels
from torch_onnx_q._sources._source import Source
from torch_onnx_q._stand_in._adapter import ModuleCopy, Run


def _run(experts: nn.Module, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    return mixture(experts, top_k_index, top_k_weights, hidden_states)


def _trace(experts: nn.Module, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    current().position.count_call(MODULE_CALL)
    return between_labels(functools.partial(mixture, experts, top_k_index, top_k_weights), hidden_states)


class Transformers(Source):
    quantizes = False
    general_sides: ClassVar = {"xlm/modeling_xlm.py": True}  # It asserts that no text is longer than its batch.
    # Sparse attention pads its choice of tokens to the budget, by nothing once the text is longer.
    general_branches: ClassVar = {"select_indexer_tokens": True, "select_compression_indices": True}

    def adapt(self, copy: ModuleCopy, run: Run) -> None:
        if run.tracing and (are_experts(copy.original) or are_joined(copy.original)):
            vars(copy.twin)["forward"] = functools.partial(_trace, copy.twin)
        elif are_experts(copy.original) and are_unstacked(copy.original):
            vars(copy.twin)["forward"] = functools.partial(_run, copy.twin)
        elif is_a_mixer(copy.original):
            vars(copy.twin)["forward"] = functools.partial(mix, copy.twin)
        elif run.tracing:
            _windows.adapt(copy.twin)
            _tiles.adapt(copy.twin)

    def while_tracing(self) -> contextlib.AbstractContextManager[None]:
        masks = sys.modules.get("transformers.masking_utils")
        return super().while_tracing() if masks is None else masks_without_vmap(masks.ALL_MASK_ATTENTION_FUNCTIONS)


SOURCE = Transformers()
