"""A task says which graphs a kind of pretrained model needs. It knows nothing of their files."""

import abc
import dataclasses
from collections.abc import Callable, Mapping

import numpy as np
from torch import Tensor
from transformers import PreTrainedModel

from torch_onnx_q._arguments._graph_spec import GraphSpec, Stage
from torch_onnx_q._pretrained._processor import Processor
from torch_onnx_q._targets import Capabilities

GENERATED_TOKENS = 6  # Of the generation that verification compares.
Arrays = dict[str, np.ndarray]
Graphs = Mapping[Stage, Callable[[Arrays], Arrays]]  # Each runs in the runtime, on those arrays that it takes.


@dataclasses.dataclass(frozen=True)
class Generation:
    """Both functions return the logits of a greedy generation, as `[batch, step, vocabulary]`."""

    in_pytorch: Callable[[], Tensor]
    in_files: Callable[[Graphs, np.ndarray], np.ndarray]  # It is fed PyTorch's tokens, and so cannot drift.


@dataclasses.dataclass
class Task(abc.ABC):
    model: PreTrainedModel
    processor: Processor
    capabilities: Capabilities  # Of the target.
    all_logits: bool

    @staticmethod
    @abc.abstractmethod
    def takes(model: PreTrainedModel) -> bool: ...

    @abc.abstractmethod
    def graphs(self) -> list[GraphSpec]:
        """Run the model to learn its inputs and its state, and describe its graphs. The other methods come later."""

    def generation(self) -> Generation | None:
        return None

    def notes(self, has_fused_cache: bool) -> list[str]:
        """Say where the graphs stop with an error."""
        return []
