"""These helpers tell passes whether integer kernels pay off, and tell verification what a pass has changed."""

import dataclasses
import json
import math
from collections.abc import Sequence
from typing import Any

from torch import fx

from torch_onnx_q._calls._position import Checkpoint
from torch_onnx_q._graph._fx_nodes import shape_of
from torch_onnx_q._graph._program import LABELS

_LARGE = 2048  # Elements. With fewer, a call of a kernel costs more than its work.
_DYNAMIC_SIZE = 32


def count_of(sizes: Sequence[object]) -> int:
    """Count elements. A dynamic size counts as a fixed number, so that the file does not depend on the example."""
    return math.prod(size if isinstance(size, int) else _DYNAMIC_SIZE for size in sizes)


def is_large(node: fx.Node) -> bool:
    return count_of(shape_of(node)) >= _LARGE


def update_checkpoints(codes: fx.Node, **changes: Any) -> None:
    """Tell verification how these codes may differ from PyTorch's, by changing fields of their checkpoints."""
    if labels := codes.meta.get(LABELS):
        points = (Checkpoint.parse(json.loads(label)) for label in labels)
        codes.meta[LABELS] = [dataclasses.replace(point, **changes).label() for point in points]
