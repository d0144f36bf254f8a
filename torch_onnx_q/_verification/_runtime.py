"""ONNX Runtime: sessions with default optimizations, their inputs, and the kernels that they choose."""

from __future__ import annotations

import json
import pathlib
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import torch

from torch_onnx_q import _onnx_graph, _upstream
from torch_onnx_q._verification._measures import to_array
from torch_onnx_q._verification._reference import Sample

INTEGER_KERNELS = {
    *("MatMulInteger", "MatMulIntegerToFloat", "DynamicQuantizeMatMul", "QGemm", "QLinearMatMul"),
    *("QLinearConv", "ConvInteger", "QLinearConvTranspose", "DynamicQuantizeLSTM"),
}
HEAVY_KERNELS = INTEGER_KERNELS | {
    *("Conv", "FusedConv", "ConvTranspose", "Gemm", "FusedGemm", "MatMul", "FusedMatMul", "MatMulNBits", "GRU", "LSTM"),
    *("RNN", "DeformConv", "Einsum", "Attention", "MultiHeadAttention"),
}


def export_options(model: ir.Model) -> dict[str, Any]:
    return json.loads(model.metadata_props.get(_onnx_graph.OPTIONS, "{}"))


def is_for_gpu(model: ir.Model) -> bool:
    return export_options(model).get("target") == "tensorrt"


def open_session(
    path: pathlib.Path, for_gpu: bool = False, save_optimized: pathlib.Path | None = None
) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    if for_gpu:  # Then it must not matter that this CPU saturates.
        options.add_session_config_entry("session.x64quantprecision", "1")
    if save_optimized is not None:  # The last level adds no integer kernel, and renames values.
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        options.optimized_model_filepath = str(save_optimized)
        options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "optimized.data")
    return onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])


def kernels_by_value(path: pathlib.Path, folder: pathlib.Path) -> dict[str, list[str]]:
    """For each value, the matmul and convolution kernels that produce it. Most fusions keep their outputs' names."""
    open_session(path, save_optimized=folder / "optimized.onnx")

    def kernels(node: onnx.NodeProto) -> Iterator[str]:
        yield from [node.op_type] if node.op_type in HEAVY_KERNELS and len(node.input) > 1 else []
        for attribute in node.attribute:
            for inner in attribute.g.node:
                yield from kernels(inner)

    graph = onnx.load(folder / "optimized.onnx", load_external_data=False).graph
    return {name: found for node in graph.node if (found := list(kernels(node))) for name in node.output}


def user_inputs(model: ir.Model) -> list[ir.Value]:
    return [value for value in model.graph.inputs if value.name not in model.graph.initializers]


def _leaves_in_order(inputs: list[ir.Value], sample: Sample) -> list[Any]:
    args, kwargs = sample
    names = [value.name for value in inputs]
    if all(name in names for name, value in kwargs.items() if isinstance(value, torch.Tensor)):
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


def second_sizes(inputs: list[ir.Value], sample: Sample) -> Iterator[tuple[str, list[Sample], list[Sample]]]:
    """For each dynamic axis, samples with another size there alone, and there and on the axes of equal size."""
    axes = [
        (leaf, axis, str(dim.value or f"{value.name}[{axis}]"))
        for value, leaf in zip(inputs, _leaves_in_order(inputs, sample))
        if isinstance(leaf, torch.Tensor) and value.shape is not None and len(value.shape) == leaf.dim()
        for axis, dim in enumerate(value.shape)
        if isinstance(dim, ir.SymbolicDim)
    ]
    sizes = {name: leaf.shape[axis] for leaf, axis, name in axes if not re.search(r"[-+*/(]", name)}

    def grown(names: set[str], extra: int) -> Sample:
        changed: dict[int, torch.Tensor] = {}
        for leaf, axis, name in axes:  # An axis named "a + b" grows with each of its terms.
            terms = sum(term.strip() in names for term in name.split("+"))
            tensor = changed.get(id(leaf), leaf)
            if terms and tensor.shape[axis]:
                index = torch.arange(tensor.shape[axis] + terms * extra)
                last = tensor.shape[axis] - 1  # Repeating the last keeps offsets and sorted lengths in order.
                changed[id(leaf)] = tensor.index_select(
                    axis, index % (last + 1) if leaf.is_floating_point() else index.clamp(max=last)
                )
        return _upstream.pytree.tree_map(lambda leaf: changed.get(id(leaf), leaf), sample)

    for name, size in sizes.items():
        equal = {other for other, other_size in sizes.items() if other_size == size}
        extras = (max(size // 4, 1), 1, size)
        yield name, [grown({name}, n) for n in extras], [grown(equal, n) for n in extras if len(equal) > 1]
