"""These functions make example inputs for a pretrained model, and run it on them."""

import inspect
from collections.abc import Callable, Sequence
from typing import TypeVar, cast

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from torch_onnx_q._arguments._graph_spec import Feeds
from torch_onnx_q._errors import ModelFailure, UnusableCheckpoint, summarize
from torch_onnx_q._runner import Runner
from torch_onnx_q._tensor_tools._measures import to_array

Result = TypeVar("Result")


class Logits(nn.Module):
    """This wrapper takes a model's inputs by position, and returns its logits."""

    def __init__(self, model: nn.Module, names: Sequence[str]) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.model(**dict(zip(self.names, inputs)), use_cache=True, return_dict=True).logits


def random_tokens(model: PreTrainedModel, *shape: int) -> Tensor:
    """Return the same random tokens at each call. The lowest numbers are left out, as they are often special."""
    config = model.config.get_text_config(decoder=True)
    count = getattr(config, "vocab_size", None) or 100
    return torch.randint(min(4, count // 2), count, shape, generator=_generator()).to(model.device)


def random_floats(like: Tensor, *shape: int, seed: int = 0) -> Tensor:
    return torch.randn(shape, generator=_generator(seed)).to(like)


def _generator(seed: int = 0) -> torch.Generator:
    return torch.Generator().manual_seed(seed)


def outputs_of(module: Callable[..., Result], inputs: Feeds) -> Result:
    """Return the outputs of a run that leaves the model as it is."""
    try:
        return cast(Result, Runner(module, evaluate=True).run((tuple(inputs.values()), {})))
    except ModelFailure as failure:
        error = failure.__cause__ or failure
        shapes = ", ".join(f"{name} {list(tensor.shape)}" for name, tensor in inputs.items())
        raise UnusableCheckpoint(
            f"The model fails on the usual inputs of its task ({shapes}). Pass your own to export(). {summarize(error)}"
        ) from error


def arrays_of(feeds: Feeds) -> dict[str, np.ndarray]:
    return {name: to_array(tensor) for name, tensor in feeds.items()}


def takes(module: nn.Module, parameter: str) -> bool:
    return parameter in inspect.signature(type(module).forward).parameters
