"""This source replaces the post-processing of torchvision's detectors, which branches and loops on the box count."""

import importlib
from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor, nn

from torch_onnx_q._errors import ExportError
from torch_onnx_q._recording._trace import current
from torch_onnx_q._sources._source import Source

Size = tuple[int, int]


def _spreading(start: Tensor, last: Tensor, length: int, cells: int) -> Tensor:
    """Return `[boxes, length, cells]`: the share of each mask cell in each pixel of a bilinear resize to its box."""
    start, last, pixels = start[:, None], last[:, None], torch.arange(length)
    source = ((pixels - start + 0.5) * (cells / (last - start + 1).clamp(min=1)) - 0.5).clamp(0, cells - 1)
    shares = (1 - (source[..., None] - torch.arange(cells)).abs()).relu()
    return shares * ((pixels >= start) & (pixels <= last))[..., None]


def _pasted(masks: Tensor, boxes: Tensor, size: Size) -> Tensor:
    """Paste all masks at once, as two matmuls. torchvision resizes each mask apart."""
    heads = importlib.import_module("torchvision.models.detection.roi_heads")
    masks, scale = heads.expand_masks(masks, padding=1)
    left, top, right, bottom = heads.expand_boxes(boxes, scale).long().unbind(1)
    rows = _spreading(top, bottom, size[0], masks.shape[2]).to(masks.dtype)
    columns = _spreading(left, right, size[1], masks.shape[3]).to(masks.dtype)
    return rows.bmm(masks[:, 0]).bmm(columns.transpose(1, 2))[:, None]


def _postprocess(
    twin: nn.Module, original: nn.Module, found: list[dict[str, Tensor]], sizes: Sequence[Size], wanted: Sequence[Size]
) -> list[dict[str, Tensor]]:
    others = [{name: value for name, value in each.items() if name != "masks"} for each in found]
    resized = type(original).postprocess(twin, others, sizes, wanted)  # type: ignore[attr-defined]
    for each, new, size in zip(found, resized, wanted):
        each.update(new)
        if "masks" in each and not twin.training:
            each["masks"] = _pasted(each["masks"], each["boxes"], size)
    return found


def _resize(twin: nn.Module, original: nn.Module, image: Tensor, target: object = None) -> object:
    if twin.fixed_size is None and not all(isinstance(size, int) for size in image.shape):
        raise ExportError(
            "This detector chooses its scale by the size of the image. Make the height and width static, and resize "
            "or pad images to them.",
            module=current().position.module,
        )
    return type(original).resize(twin, image, target)  # type: ignore[attr-defined]


class Torchvision(Source):
    quantizes = False
    methods: ClassVar = {
        "torchvision.models.detection.transform.GeneralizedRCNNTransform": {
            "postprocess": _postprocess,
            "resize": _resize,
        }
    }
    general_sides: ClassVar = {
        "torchvision/ops/boxes.py": False,  # No boxes at all, or another method for many, with the same result.
        "torchvision/models/detection/_utils.py": True,  # Some boxes.
        "torchvision/models/detection/roi_heads.py": True,
    }

    def register_operators(self) -> None:
        importlib.import_module("torchvision")


SOURCE = Torchvision()
