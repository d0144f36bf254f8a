"""This module adapts `nn.TransformerEncoder` and `nn.TransformerDecoder`, which branch on their masks' values."""

import functools
import inspect

import torch
from torch import Tensor, nn

from torch_onnx_q._arguments._signatures import with_signature
from torch_onnx_q._process._patches import as_if_not_traced
from torch_onnx_q._recording._sequences import with_padded_rows
from torch_onnx_q._recording._trace import untraced
from torch_onnx_q._stand_in._adapter import ModuleCopy, Run
from torch_onnx_q._stand_in._restoring import restored
from torch_onnx_q._text._log import tolerated

# By `forward`: its mask, and its hint that the mask is causal.
_MASKS = {
    nn.TransformerEncoder.forward: ("mask", "is_causal"),
    nn.TransformerDecoder.forward: ("tgt_mask", "tgt_is_causal"),
}


def adapt_transformer(copy: ModuleCopy, run: Run) -> None:
    if type(copy.twin).forward in _MASKS and "forward" not in vars(copy.twin):
        signature = inspect.signature(copy.twin.forward)
        vars(copy.twin)["forward"] = with_signature(functools.partial(_forward, copy, run, signature), signature)


def _forward(copy: ModuleCopy, run: Run, signature: inspect.Signature, /, *args: object, **kwargs: object) -> Tensor:
    forward, given = type(copy.twin).forward, signature.bind(*args, **kwargs).arguments
    mask, hint = _MASKS[forward]
    if given.get(mask) is not None and given.get(hint) is None:
        given[hint] = False  # The mask is then applied as it is, which is right for a causal one too.
        run.adapted_steps.add(copy.path)
    y = forward(copy.twin, **given)
    padding = given.get("src_key_padding_mask")
    if padding is None or given.get(mask) is not None or y.dim() != 3:
        return y
    if (row := _padded_row(copy.original, y, run.evaluate)) is None:
        return y
    run.adapted_steps.add(copy.path)
    return with_padded_rows(y, padding, row)


def _padded_row(encoder: nn.Module, like: Tensor, evaluate: bool) -> Tensor | None:
    """Return what PyTorch's fast path, which drops padding, gives for a padded place. None if it is not taken."""
    width, dtype = int(like.shape[-1]), like.dtype
    with untraced(), as_if_not_traced(), restored(encoder), tolerated("the fast path cannot be tried", Exception):
        if evaluate:
            encoder.eval()
        device = next(encoder.parameters()).device
        x = torch.linspace(-1, 1, 3 * width, dtype=dtype, device=device).reshape(1, 3, width).sin()
        padding = torch.tensor([[False, True, True]], device=device)
        _, second, third = type(encoder).forward(encoder, x, src_key_padding_mask=padding)[0]
        return second.to(like.device) if torch.equal(second, third) else None
    return None
