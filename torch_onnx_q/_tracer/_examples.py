"""An example of size 1 hides whatever treats that size apart, so such an axis is traced at a larger one."""

import dataclasses
import itertools
from collections.abc import Collection

import torch
from torch import Tensor

from torch_onnx_q import _upstream
from torch_onnx_q._arguments._dynamic_shapes import AxisKind
from torch_onnx_q._arguments._request import Request
from torch_onnx_q._graph._fx_nodes import tensors_in
from torch_onnx_q._graph._guards import Place


@dataclasses.dataclass(frozen=True)
class Example:
    """An `Example` holds the inputs that are traced."""

    args: tuple[object, ...]
    kwargs: dict[str, object]
    must_stay_dynamic: Collection[Place]
    enlarged: Collection[Place] = ()
    keeps_size_1_dynamic: bool = True


def as_given(request: Request) -> Example:
    axes, ones = request.dynamic_places(), _of_size_1(request)
    required = {place for place in ones if axes[place] is not AxisKind.IF_POSSIBLE}
    strict = {place for place, axis_kind in axes.items() if axis_kind is AxisKind.REQUIRED}
    return Example(request.args, request.kwargs, strict | required, keeps_size_1_dynamic=bool(required) or not ones)


def enlarged(request: Request) -> Example | None:
    if not (ones := _of_size_1(request)):
        return None
    positions, tensors = itertools.count(), tensors_in((request.args, request.kwargs))
    # With the size of another dynamic axis, one that the example broadcasts would pass for its equal.
    taken = {tensors[position].shape[axis] for position, axis in request.dynamic_places()}
    size = next(size for size in itertools.count(2) if size not in taken)

    def enlarge(tensor: Tensor) -> Tensor:
        position = next(positions)
        for axis in (axis for owner, axis in ones if owner == position):
            tensor = tensor.index_select(axis, torch.zeros(size, dtype=torch.int64, device=tensor.device))
        return tensor

    args, kwargs = _upstream.pytree.tree_map_only(Tensor, enlarge, (request.args, request.kwargs))
    return Example(args, kwargs, {*as_given(request).must_stay_dynamic, *ones}, ones)


def _of_size_1(request: Request) -> list[Place]:
    tensors = tensors_in((request.args, request.kwargs))
    return [(position, axis) for position, axis in request.dynamic_places() if tensors[position].shape[axis] == 1]
