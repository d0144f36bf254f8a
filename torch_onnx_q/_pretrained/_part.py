"""One ONNX file of a pretrained model, and how to export it."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, TypeVar, cast

import torch
from torch import Tensor, nn

from torch_onnx_q import _sources
from torch_onnx_q._arguments._request import Request, make_request
from torch_onnx_q._errors import ExportError, UnusableCheckpoint, summarize
from torch_onnx_q._execution._restoring import restored
from torch_onnx_q._execution._stand_in import StandIn
from torch_onnx_q._execution._write_guard import WriteGuard
from torch_onnx_q._findings import Findings
from torch_onnx_q._verification._reference import Sample

if TYPE_CHECKING:
    from transformers import PreTrainedModel

BATCH, LENGTH, PAST = "batch_size", "sequence_length", "past_sequence_length"
Inputs = dict[str, Tensor]  # By their names in the file, in its order.
Result = TypeVar("Result")


@dataclasses.dataclass(frozen=True)
class Part:
    module: nn.Module  # It takes the inputs by position.
    example: Inputs
    axes: Mapping[str, Mapping[int, str]]
    outputs: Sequence[str]
    samples: Sequence[Inputs]  # To verify with.
    context_length: int | None = None  # See `Request`.
    generates: bool = False

    def calls(self) -> list[Sample]:
        return [(tuple(each.values()), {}) for each in self.samples]

    def request(self, opset: int | None) -> Request:
        return make_request(
            self.module,
            tuple(self.example.values()),
            None,
            input_names=list(self.example),
            output_names=self.outputs,
            dynamic_axes=self.axes,
            opset=opset,
            evaluate=True,
            context_length=self.context_length,
            is_traced_once=self.generates,
        )


def random_tokens(model: PreTrainedModel, *shape: int) -> Tensor:
    """The same for each call. The lowest numbers are often special tokens."""
    config = model.config.get_text_config(decoder=True)
    count = getattr(config, "vocab_size", None) or 100
    return torch.randint(min(4, count // 2), count, shape, generator=_generator()).to(model.device)


def random_floats(like: Tensor, *shape: int, seed: int = 0) -> Tensor:
    return torch.randn(shape, generator=_generator(seed)).to(like)


def _generator(seed: int = 0) -> torch.Generator:
    return torch.Generator().manual_seed(seed)


def outputs_of(module: Callable[..., Result], inputs: Inputs) -> Result:
    """From a run that leaves the model as it is."""
    try:
        stand_in = StandIn(module, _sources.of_model(module), Findings(), tracing=False, evaluate=True)
        with restored(module), WriteGuard(module).watching():
            return cast(Result, stand_in.run(tuple(inputs.values()), {}))
    except ExportError:
        raise
    except Exception as error:
        shapes = ", ".join(f"{name} {list(tensor.shape)}" for name, tensor in inputs.items())
        raise UnusableCheckpoint(
            f"The model fails on the usual inputs of its task ({shapes}). Pass your own to export(). {summarize(error)}"
        ) from error


def takes(module: nn.Module, parameter: str) -> bool:
    return parameter in inspect.signature(type(module).forward).parameters
