"""Compares what a file stores with what the model has, value by value."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from torch_onnx_q import _ops
from torch_onnx_q._arguments import _dynamic_shapes
from torch_onnx_q._arguments._request import Request
from torch_onnx_q._conversion import Conversion
from torch_onnx_q._graph._fx_nodes import arguments
from torch_onnx_q._graph._onnx_graph import all_nodes, constant_array
from torch_onnx_q._graph._program import LABELS, Program
from torch_onnx_q._options import Options
from torch_onnx_q._verification import _inputs
from torch_onnx_q._verification._measures import to_array, unsigned
from torch_onnx_q._verification._reference import Sample

_FUSED_WITH_NORMS = ("Conv", "ConvTranspose", "Gemm")  # PyTorch's optimizer changes their weights and keeps the names.


@dataclasses.dataclass(frozen=True)
class Expected:
    """The model's tensors in the layout of a file, by name."""

    tensors: Mapping[str, Tensor]
    grids: frozenset[tuple[float, int]] | None = None  # Each scale and zero point of a static activation.
    has_labels: bool = False

    @classmethod
    def of_conversion(cls, conversion: Conversion) -> Expected:
        assert conversion.captured is not None and conversion.exported is not None
        if conversion.captured.stock:
            return cls(conversion.exported.state_dict)
        program = Program(conversion.exported)
        quantizers = program.nodes(_ops.quantize, _ops.dequantize)
        return cls(
            {**program.exported.state_dict, **program.exported.constants},
            frozenset(_grid(*arguments(node)[1:3]) for node in quantizers),
            any(node.meta.get(LABELS) for node in program.graph.nodes),
        )

    @classmethod
    def of_model(
        cls, model: object, file: ir.Model, settings: Mapping[str, str | bool | None], sample: Sample, evaluate: bool
    ) -> Expected:
        """Reads the model again, as the export that wrote `file` did."""
        axes = _inputs.open_axes(_inputs.user_inputs(file), sample)
        shapes = _dynamic_shapes.with_open_axes(
            *sample, lambda tensor: [a for leaf, a, _ in axes if leaf is tensor], torch.export.Dim.AUTO
        )
        # Unsigned weights come with every zero point that a file may have, whichever CPU wrote it.
        options = Options(str(settings.get("target", "onnx")), bool(settings.get("exact", True)), uint8_weights=True)
        conversion = Conversion(Request(model, *sample, shapes if axes else None, evaluate=evaluate, options=options))
        conversion.capture()
        conversion.decompose()
        return cls.of_conversion(conversion)

    @classmethod
    def of_attributes(cls, model: object) -> Expected:
        """For a file that our passes did not write, in which only parameters can be recognised."""
        return cls(dict(model.named_parameters()) if hasattr(model, "named_parameters") else {})


def _grid(scale: float, zero_point: int) -> tuple[float, int]:
    return float(np.float32(scale)), int(zero_point) % 128  # A file may have its codes signed or not.


class TensorComparison:
    def __init__(self, file: ir.Model, expected: Expected) -> None:
        self.problems: dict[ir.Node, str] = {}  # By the node that reads the tensor.
        self.unknown: list[str] = []
        for value in file.graph.initializers.values():
            readers = value.consumers()
            if expected.grids is None and any(node.op_type in _FUSED_WITH_NORMS for node in readers):
                continue
            own = _arrays(value, expected.tensors.get(str(value.name)))
            if own is None:
                self.unknown += [] if _is_literal(value) else [str(value.name)]
            elif problem := _difference(str(value.name), *own):
                self.problems.update(dict.fromkeys(readers, problem))
        for node, (scale, zero_point) in _static_grids(file) if expected.grids is not None else ():
            if expected.grids is not None and _grid(scale, zero_point) not in expected.grids:
                self.problems[node] = (
                    f"no activation of the model has the scale {scale:.6g} with zero point {zero_point}"
                )


def _is_literal(value: ir.Value) -> bool:
    """Shapes and numbers, which the passes name so."""
    return str(value.name).startswith("const_")


def _arrays(value: ir.Value, tensor: Tensor | None) -> tuple[np.ndarray, np.ndarray] | None:
    if value.const_value is None or type(tensor) not in (Tensor, torch.nn.Parameter) or tensor is None:
        return None
    stored, own = value.const_value.numpy(), to_array(tensor)
    if stored.shape != own.shape:
        return None
    return (unsigned(stored), unsigned(own)) if own.dtype.kind in "iu" else (stored.astype(own.dtype), own)


def _difference(name: str, stored: np.ndarray, own: np.ndarray) -> str:
    differs = (stored != own) & ((stored == stored) | (own == own))
    if own.dtype.kind == "f" and differs.any():  # A folded scale or bias can differ in its last bit between CPUs.
        differs &= ~np.isclose(stored, own, rtol=1e-6, atol=0)
    if not differs.any():
        return ""
    first = [int(index) for index in np.unravel_index(differs.argmax(), differs.shape)]
    return f"'{name}' is not the model's in {differs.sum():,} of {differs.size:,} places, the first at {first}"


def _static_grids(file: ir.Model) -> Iterator[tuple[ir.Node, tuple[float, int]]]:
    for node in all_nodes(file):
        if node.op_type not in ("QuantizeLinear", "DequantizeLinear") or len(node.inputs) < 3:
            continue
        if constant_array(node.inputs[0]) is not None:
            continue
        scale, zero_point = map(constant_array, node.inputs[1:3])
        # A scale of 1 only rounds and clips what was scaled before.
        if scale is not None and zero_point is not None and scale.size == 1 and scale.item() != 1:
            yield node, (scale.item(), zero_point.item())
