"""What the passes that trade a float operator for integer kernels share."""

from __future__ import annotations

import dataclasses
import json
import math
from collections.abc import Sequence

from torch import fx

from torch_onnx_q._calls._position import Checkpoint
from torch_onnx_q._graph._fx_nodes import shape_of
from torch_onnx_q._graph._program import LABELS

_LARGE = 2048  # Elements. With fewer, a call of a kernel costs more than its work.
_DYNAMIC_SIZE = 32


def count_of(sizes: Sequence[object]) -> int:
    """A dynamic size counts as a fixed number, so that the file does not depend on the example."""
    return math.prod(size if isinstance(size, int) else _DYNAMIC_SIZE for size in sizes)


def is_large(node: fx.Node) -> bool:
    return count_of(shape_of(node)) >= _LARGE


def allow_steps(codes: fx.Node, steps: int) -> None:
    """Tells verification how far these codes may be from PyTorch's."""
    if labels := codes.meta.get(LABELS):
        points = (Checkpoint.parse(json.loads(label)) for label in labels)
        codes.meta[LABELS] = [dataclasses.replace(point, leeway=steps).label() for point in points]
