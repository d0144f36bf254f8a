"""A task says which graphs a kind of pretrained model needs. It knows nothing of their files."""

import abc
import dataclasses
from collections.abc import Callable, Iterator, Mapping

import numpy as np
from torch import nn
from transformers import PreTrainedModel

from torch_onnx_q._arguments._graph_spec import Feeds, GraphSpec, Stage
from torch_onnx_q._loss import Figures
from torch_onnx_q._pretrained._processor import Processor
from torch_onnx_q._pretrained._samples import Preprocessor, Sample
from torch_onnx_q._targets import Capabilities

GENERATED_TOKENS = 6  # Of the generation that verification compares.
ANSWERED_TOKENS = 32  # Of the float model's answer, on which a loss is measured.
Arrays = dict[str, np.ndarray]
Graphs = Mapping[Stage, Callable[[Arrays], Arrays]]  # Each runs in the runtime, on those arrays that it takes.


@dataclasses.dataclass(frozen=True)
class Generation:
    """The module and the function each return the logits of a greedy generation, as `[batch, step, vocabulary]`."""

    module: nn.Module
    inputs: Feeds
    in_files: Callable[[Graphs, np.ndarray], np.ndarray]  # It is fed PyTorch's tokens, and so cannot drift.


@dataclasses.dataclass(frozen=True)
class Trial:
    """Both functions compare a result for one real input with that of the float model."""

    of_files: Callable[[Graphs], Figures]
    of_model: Callable[[nn.Module], Figures]  # A copy of the float model with some layers quantized.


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

    @abc.abstractmethod
    def trials(self, reference: nn.Module, preprocessor: Preprocessor, sample: Sample) -> Iterator[Trial]:
        """Run the float model on a sample, which may take several trials."""

    @staticmethod
    def fitted(feeds: Feeds, model: nn.Module) -> Feeds:
        """Return the inputs on the model's device, and floats in its type."""
        like = next(each for each in model.parameters() if each.is_floating_point())
        return {name: x.to(like.device, like.dtype if x.is_floating_point() else None) for name, x in feeds.items()}

    def generation(self) -> Generation | None:
        return None

    def notes(self, has_fused_cache: bool) -> list[str]:
        """Say where the graphs stop with an error."""
        return []
