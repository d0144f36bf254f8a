"""These tools show what a model that sees pictures passes on to its language model."""

from collections.abc import Sequence
from typing import cast

from torch import Tensor, nn
from transformers import PreTrainedModel

from torch_onnx_q._graph._fx_nodes import tensors_in
from torch_onnx_q._pretrained._tasks._decoder_calls import generating_part
from torch_onnx_q._tensor_tools._measures import sqnr, to_array
from torch_onnx_q._text._log import tolerated

Received = dict[str, list[Tensor]]  # The tensors in each argument of the language model.
_ALIKE = 20  # dB. With quantized activations, a picture alone is not rounded as it is in a batch.


class _Reached(BaseException):
    """This ends a run early. It passes any handler of the model's."""


def entry_of(model: PreTrainedModel) -> nn.Module:
    """Return the module that is first to get the embeddings of text and pictures together."""
    decoder = generating_part(model).get_decoder()
    return decoder.layers[0] if hasattr(decoder, "get_image_features") else decoder


class UpToTheLanguageModel(nn.Module):
    """This wrapper runs another, and returns what the language model in that one's `model` would have received."""

    def __init__(self, wrapper: nn.Module) -> None:
        super().__init__()
        self.wrapper = wrapper

    def forward(self, *inputs: Tensor) -> Received:
        received: Received = {}

        def stop(embeddings: Tensor | None = None, /, *_: object, **kwargs: object) -> None:
            kwargs = {"inputs_embeds": embeddings} | kwargs
            received.update({name: tensors for name, value in kwargs.items() if (tensors := tensors_in(value))})
            raise _Reached

        vars(entry_of(cast(PreTrainedModel, self.wrapper.model)))["forward"] = stop  # On the stand-in.
        with tolerated("the language model is reached", _Reached):
            self.wrapper(*inputs)
        return received


def sees_ahead(received: Received) -> bool:
    """Tell whether a token attends to later ones, as those of a picture may."""
    masks = (mask for mask in received.get("attention_mask", ()) if mask.dim() == 4)
    return any((mask == 0 if mask.is_floating_point() else mask).triu(1).any() for mask in masks)


def are_alike(a: Sequence[Tensor], b: Sequence[Tensor]) -> bool:
    if [each.shape for each in a] != [each.shape for each in b]:
        return False
    return all(x.equal(y) or (x.is_floating_point() and sqnr(to_array(x), to_array(y)) > _ALIKE) for x, y in zip(a, b))
