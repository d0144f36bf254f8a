"""These functions take the place of those by which LLaVA-NeXT and its kind lay out a picture's tiles.

Those choose in Python by the picture's proportions. These compute the same sizes from tensors.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from torch_onnx_q._sources._helper_calls import calls_any, with_helpers


def _grid(image_size: Tensor, grid_pinpoints: Sequence[Sequence[int]], patch_size: int) -> tuple[int, int]:
    """Return the rows and columns of the layout that keeps most pixels. Of equal ones, the smallest comes first."""
    layouts = torch.tensor(sorted(grid_pinpoints, key=lambda each: each[0] * each[1]))
    scale = (layouts.double() / image_size.double()).amin(1, keepdim=True)
    scaled = (image_size.double() * scale).long()
    kept = torch.minimum(scaled[:, 0] * scaled[:, 1], image_size[0] * image_size[1])
    rows, columns = (layouts.index_select(0, kept.argmax()[None])[0] // patch_size).tolist()
    return rows, columns


def _count(image_size: Tensor, grid_pinpoints: Sequence[Sequence[int]], patch_size: int) -> int:
    rows, columns = _grid(image_size, grid_pinpoints, patch_size)
    return rows * columns + 1  # The whole picture comes first.


def _without_padding(tensor: Tensor, original_size: Tensor) -> Tensor:
    """Crop features `[width, rows, columns]` to the picture's proportions."""
    sizes = torch.stack([torch.scalar_tensor(size, dtype=torch.int64) for size in tensor.shape[1:]])
    fitted = torch.minimum(original_size * sizes.flip(0) // original_size.flip(0), sizes)
    margins = (sizes - fitted) // 2
    for axis, kept in enumerate((sizes - 2 * margins).tolist()):
        tensor = tensor.index_select(axis + 1, torch.arange(kept) + margins[axis])
    return tensor


_HELPERS = {"get_anyres_image_grid_shape": _grid, "image_size_to_num_patches": _count, "unpad_image": _without_padding}


def adapt(model: nn.Module) -> None:
    for method in ("get_image_features", "pack_image_features"):
        if calls_any(model, _HELPERS, method):
            vars(model)[method] = with_helpers(model, _HELPERS, method)
