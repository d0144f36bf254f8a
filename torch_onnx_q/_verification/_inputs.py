"""These functions feed a sample to a file's inputs, and make samples of other sizes."""

import itertools
import math
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from torch_onnx_q import _upstream
from torch_onnx_q._arguments._caches import mask_with_length
from torch_onnx_q._graph._fx_nodes import tensors_in
from torch_onnx_q._model_state._streams import unlike
from torch_onnx_q._runner._reference import Sample
from torch_onnx_q._stand_in._attributes import same
from torch_onnx_q._tensor_tools._measures import to_array
from torch_onnx_q._tensor_tools._model_io import resized, with_tensors


def user_inputs(model: ir.Model) -> list[ir.Value]:
    return [value for value in model.graph.inputs if value.name not in model.graph.initializers]


def _leaves_in_order(inputs: list[ir.Value], sample: Sample) -> list[Any]:
    args, kwargs = sample
    names = [value.name for value in inputs]
    if all(name in names for name, value in kwargs.items() if isinstance(value, torch.Tensor)):  # Others stay last.
        kwargs = dict(sorted(kwargs.items(), key=lambda item: names.index(item[0]) if item[0] in names else len(names)))
    leaves = _upstream.pytree.tree_leaves((args, kwargs))
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    chosen = (
        tensors
        if len(tensors) == len(inputs)
        else [leaf for leaf in leaves if isinstance(leaf, (torch.Tensor, int, float))]
    )
    if len(chosen) != len(inputs):
        raise ValueError(f"The file takes {len(inputs)} inputs {names}, and the example has {len(tensors)} tensors")
    return chosen


def feeds(inputs: list[ir.Value], sample: Sample) -> dict[str, np.ndarray]:
    leaves = _leaves_in_order(inputs, sample)
    return {
        str(value.name): to_array(leaf)
        if isinstance(leaf, torch.Tensor)
        else np.array(leaf, None if value.dtype is None else value.dtype.numpy())
        for value, leaf in zip(inputs, leaves)
    }


def dynamic_places(inputs: list[ir.Value], sample: Sample) -> list[tuple[torch.Tensor, int, str]]:
    """Return each tensor and axis that the file leaves dynamic, with the axis's name."""
    return [
        (leaf, axis, str(dim.value or f"{value.name}[{axis}]"))
        for value, leaf in zip(inputs, _leaves_in_order(inputs, sample))
        if isinstance(leaf, torch.Tensor) and value.shape is not None and len(value.shape) == leaf.dim()
        for axis, dim in enumerate(value.shape)
        if isinstance(dim, ir.SymbolicDim)
    ]


def second_sizes(inputs: list[ir.Value], sample: Sample) -> Iterator[tuple[str, list[Sample], list[Sample]]]:
    """Yield each dynamic axis with samples that resize it alone, and with the axes of equal size."""
    axes = dynamic_places(inputs, sample)
    sizes = {name: leaf.shape[axis] for leaf, axis, name in axes if not re.search(r"[-+*/(]", name)}

    def grown(names: set[str], extra: int) -> Sample:
        changed: dict[int, torch.Tensor] = {}
        for leaf, axis, name in axes:  # An axis named "a + b" grows with each of its terms.
            terms = sum(term.strip() in names for term in name.split("+"))
            if terms and leaf.shape[axis]:
                changed[id(leaf)] = resized(changed.get(id(leaf), leaf), axis, leaf.shape[axis] + terms * extra)
        return _with_fitting_mask(_upstream.pytree.tree_map(lambda leaf: changed.get(id(leaf), leaf), sample))

    for name, size in sizes.items():
        equal = {other for other, other_size in sizes.items() if other_size == size}
        extras = _extras(max(size, 1))
        yield name, [grown({name}, n) for n in extras], [grown(equal, n) for n in extras if len(equal) > 1]


def with_distinct_tensors(samples: list[Sample]) -> list[Sample]:
    """Return candidates for one more sample, if two inputs are equal in each. A file could then mix them up."""
    tensors = [tensors_in(sample) for sample in samples]
    pairs = itertools.combinations(range(len(tensors[0])), 2)
    repeats = {b for a, b in pairs if all(len(each) > b and _are_equal(each[a], each[b]) for each in tensors)}
    if not repeats:
        return []
    candidates = []
    for other in unlike(samples[0])[::-1]:
        mixed = [new if n in repeats else old for n, (old, new) in enumerate(zip(tensors[0], tensors_in(other)))]
        sample = with_tensors(samples[0], mixed)
        candidates += [] if same(sample, samples[0]) else [sample]
    return candidates


def _are_equal(a: torch.Tensor, b: torch.Tensor) -> bool:
    return bool(a.numel()) and same(a, b)


def _with_fitting_mask(sample: Sample) -> Sample:
    if (found := mask_with_length(*sample)) is None:
        return sample
    mask, length = found
    return _upstream.pytree.tree_map(lambda leaf: resized(mask, 1, length) if leaf is mask else leaf, sample)


def _extras(size: int) -> list[int]:
    """Return the amounts to add to a size, best first.

    A size that shares no factor with the example's fits no window that was kept from it.
    Models that need a multiple of some stride get the smallest step that they take, and twice the size last.
    """
    coprime = next(extra for extra in itertools.count(max(size // 4, 1)) if math.gcd(size, extra) == 1)
    strides = [2**power for power in range(size.bit_length()) if 2**power < size]
    return list(dict.fromkeys([2 if size == 1 else coprime, *strides, size]))
