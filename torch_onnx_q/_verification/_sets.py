"""Detections are compared as sets. One flipped code, or a tie between scores, changes their order and number."""

import dataclasses
from collections.abc import Collection, Sequence

import numpy as np
import onnx_ir as ir

from torch_onnx_q._graph._onnx_graph import values_read, with_inner_nodes

SUPPRESSION = "NonMaxSuppression"
SELECTIONS = ("NonZero", "Compress", "Unique")
CLOSE, ROUGH = 2e-3, 0.05  # The largest difference of two detections that match, over their output's largest value.
_LARGEST_KEY = 64  # Elements. A box, a score and a label tell detections apart, and a mask need not.


@dataclasses.dataclass(frozen=True)
class Group:
    """A `Group` holds the outputs that have one entry for each detection."""

    axes: dict[int, int]  # By an output's position.

    def rows_of(self, outputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        return [np.moveaxis(outputs[position], axis, 0) for position, axis in self.axes.items()]


def find_groups(graph: ir.Graph, sources: Collection[str]) -> list[Group]:
    """Group the outputs behind one of these operators. A selection counts only where it has left a dynamic axis."""
    behind: dict[ir.Value, set[str]] = {}
    for node in graph:
        found = {inner.op_type for inner in with_inner_nodes([node])} & set(sources)
        found.update(*(behind.get(value, ()) for value in values_read(node)))
        behind.update(dict.fromkeys(node.outputs, found))
    known = {dim for value in graph.inputs for dim in value.shape or () if not isinstance(dim, int)}
    groups: dict[object, dict[int, int]] = {}
    for position, value in enumerate(graph.outputs):
        dims = list(value.shape or ())
        axis = next((n for n, dim in enumerate(dims) if not isinstance(dim, int) and dim not in known), None)
        if axis is None and SUPPRESSION in behind.get(value, ()):  # The model has padded or cut it to a fixed length.
            axis = next((n for n, dim in enumerate(dims) if isinstance(dim, int) and dim > 1), None)
        if axis is not None and behind.get(value):
            groups.setdefault(dims[axis], {})[position] = axis
    return list(map(Group, groups.values()))


@dataclasses.dataclass(frozen=True)
class Matching:
    expected: list[int]
    actual: list[int]
    total: int  # The larger of the two counts.

    @property
    def share(self) -> float:
        """Return the share of detections that match. One detection at a threshold may come or go."""
        return 1.0 if len(self.actual) >= self.total - 1 > 0 or not self.total else len(self.actual) / self.total

    def __str__(self) -> str:
        return f"{len(self.actual)} of {self.total} detections match PyTorch's"


def match(expected: Sequence[np.ndarray], actual: Sequence[np.ndarray], tolerance: float) -> Matching:
    """Pair the detections, one in each row. Labels must be equal, and masks count only if they must be close."""
    total, pairs = max(len(expected[0]), len(actual[0])), dict[int, int]()
    counts = [{len(array) for array in side} for side in (expected, actual)]
    if any(len(each) > 1 or 0 in each for each in counts) or any(
        e.shape[1:] != a.shape[1:] for e, a in zip(expected, actual)
    ):
        return Matching([], [], total)
    scaled = [_in_tolerances(e, a, tolerance) for e, a in zip(expected, actual)]
    keys = [pair for pair in scaled if pair[0].shape[1] <= _LARGEST_KEY] or scaled
    left, right = (np.concatenate(side, 1) for side in zip(*keys))
    judged = scaled if tolerance < ROUGH else keys
    distances = np.square(right).sum(1) - 2 * left @ right.T
    for row, to_others in enumerate(distances):
        nearest = int(to_others.argmin())
        if np.isfinite(to_others[nearest]) and all(np.abs(e[row] - a[nearest]).max(initial=0) <= 1 for e, a in judged):
            pairs[row], distances[:, nearest] = nearest, np.inf
    return Matching(list(pairs), list(pairs.values()), total)


def _in_tolerances(expected: np.ndarray, actual: np.ndarray, tolerance: float) -> tuple[np.ndarray, np.ndarray]:
    left, right = (
        np.nan_to_num(side.reshape(len(side), -1).astype(np.float64), False, 0, 0, 0) for side in (expected, actual)
    )
    if expected.dtype.kind == "f":
        unit = tolerance * np.abs(left).max(initial=0) or 1.0
    else:
        unit = 1.0 if expected.itemsize == 1 and expected.dtype.kind != "b" else 0.5  # A code may be a step off.
    return left / unit, right / unit


def aligned(
    groups: Sequence[Group], expected: Sequence[np.ndarray], actual: Sequence[np.ndarray], tolerance: float
) -> tuple[list[np.ndarray], list[np.ndarray], list[Matching]]:
    """Return the outputs with only the detections that match, in one order."""
    expected, actual, matchings = list(expected), list(actual), []
    for group in groups if [array.ndim for array in expected] == [array.ndim for array in actual] else ():
        matchings.append(found := match(group.rows_of(expected), group.rows_of(actual), tolerance))
        for position, axis in group.axes.items():
            expected[position] = expected[position].take(np.array(found.expected, int), axis)
            actual[position] = actual[position].take(np.array(found.actual, int), axis)
    return expected, actual, matchings
