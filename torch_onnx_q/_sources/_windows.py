"""These functions take the place of a vision tower's loop over windows, whose number depends on a picture's size.

The windows become one batch, in which those at the picture's edges are padded.
"""

import dataclasses
import functools
import inspect
import types

import torch
from torch import Tensor, nn
from torch.nn import functional

from torch_onnx_q._sources._helper_calls import calls_any, with_helpers


@dataclasses.dataclass(frozen=True, eq=False)
class _Windows:
    patches: Tensor  # [windows, patches of a whole one], as indices.
    is_inside: Tensor  # The same shape, and false for padding.
    places: Tensor  # Of each patch, among those.

    # These stand in for the tensor of the windows' bounds.
    def to(self, device: torch.device) -> "_Windows":
        return self

    def numel(self) -> int:
        return self.patches.shape[0] + 1


def _window_index(
    grid_thw: Tensor, spatial_merge_size: int, window_size: int, patch_size: int, **_: object
) -> tuple[Tensor, _Windows]:
    """Order the tokens of one picture by their windows. A token is a square of patches."""
    ((frames, height, width),), unit = grid_thw.tolist(), spatial_merge_size**2
    side, height, width = (
        window_size // spatial_merge_size // patch_size,
        height // spatial_merge_size,
        width // spatial_merge_size,
    )
    down, across = (height + side - 1) // side, (width + side - 1) // side
    windows, within = torch.arange(frames * down * across)[:, None], torch.arange(side * side)
    rows, columns = windows // across % down * side + within // side, windows % across * side + within % side
    tokens = (windows // (down * across) * height + rows) * width + columns
    is_inside = (rows < height) & (columns < width)
    of_patches = is_inside.repeat_interleave(unit, 1)
    patches = (of_patches.flatten().cumsum(0) - 1).view_as(of_patches)
    count = frames * height * width
    order = tokens.flatten()[_true_places(is_inside, count)]
    return order, _Windows(patches, of_patches, _true_places(of_patches, count * unit))


def _true_places(mask: Tensor, count: int) -> Tensor:
    """Do what `nonzero` does, for a count that is known."""
    flat = mask.flatten()
    targets = torch.where(flat, flat.cumsum(0), 0)
    places = torch.zeros(count + 1, dtype=torch.int64).scatter_add(0, targets, torch.arange(flat.shape[0]))
    return places[torch.arange(count) + 1]


def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, scaling: float, cu_seq_lens_q: _Windows, **_: object
) -> tuple[Tensor, None]:
    """Attend within each window. The operands are `[1, heads, patches, width]`."""
    windows, repeats = cu_seq_lens_q, query.shape[1] // key.shape[1]
    parts = (query, *(part.repeat_interleave(repeats, 1) if repeats > 1 else part for part in (key, value)))
    query, key, value = (part[0].transpose(0, 1)[windows.patches].transpose(1, 2) for part in parts)
    y = functional.scaled_dot_product_attention(query, key, value, windows.is_inside[:, None, None], scale=scaling)
    return y.transpose(1, 2).flatten(0, 1)[windows.places][None], None


_OF_TOWERS = {"get_vision_window_index": _window_index}
# The side for flash attention passes the windows on, where the other would loop over them.
_OF_ATTENTION = {
    "is_flash_attention_requested": lambda *_: True,
    "get_max_seqlen": lambda *_, **__: None,
    "ALL_ATTENTION_FUNCTIONS": types.SimpleNamespace(get_interface=lambda *_: _attend),
}


def _attend_in_windows(module: nn.Module, /, *args: object, **kwargs: object) -> object:
    if any(isinstance(value, _Windows) for value in (*args, *kwargs.values())):
        return with_helpers(module, _OF_ATTENTION)(*args, **kwargs)
    return type(module).forward(module, *args, **kwargs)


def adapt(module: nn.Module) -> None:
    is_attention = calls_any(module, ["is_flash_attention_requested"])
    for method in ("forward", "get_window_index"):
        if calls_any(module, _OF_TOWERS, method):
            vars(module)[method] = with_helpers(module, _OF_TOWERS, method)
    if (
        is_attention
        and "forward" not in vars(module)
        and "cu_seqlens" in inspect.signature(type(module).forward).parameters
    ):
        vars(module)["forward"] = functools.partial(_attend_in_windows, module)
