"""This module compares what a file stores with what the model has, value by value."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from torch_onnx_q import _ops
from torch_onnx_q._arguments import _dynamic_shapes
from torch_onnx_q._arguments._request import Request
from torch_onnx_q._arguments._signatures import Model
from torch_onnx_q._arguments._state import State
from torch_onnx_q._conversion import Conversion
from torch_onnx_q._conversion._pipelines import Contents
from torch_onnx_q._graph._onnx_graph import all_nodes, constant_array, is_from_the_model
from torch_onnx_q._graph._provenance import provenance_of
from torch_onnx_q._runner._reference import Sample
from torch_onnx_q._tensor_tools._measures import to_array, unsigned
from torch_onnx_q._verification import _inputs
from torch_onnx_q._verification._file import File

_UNNAMED = "lifted_tensor_"
_FUSED_WITH_NORMS = ("Conv", "ConvTranspose", "Gemm")  # PyTorch's optimizer changes their weights and keeps the names.


def request_for(model: Model, file: File, sample: Sample, evaluate: bool, state: State | None) -> Request:
    """Return what the export that wrote `file` was asked for."""
    axes = _inputs.dynamic_places(file.inputs, sample)
    by_argument = _dynamic_shapes.with_dynamic_places(
        *sample, lambda tensor: [axis for leaf, axis, _ in axes if leaf is tensor], torch.export.Dim.AUTO
    )
    has_own_signature = state is None and not isinstance(model, torch.export.ExportedProgram)
    shapes = _dynamic_shapes.by_parameter(model, by_argument, list(sample[1])) if has_own_signature else by_argument
    return Request(model, *sample, shapes if axes else None, evaluate=evaluate, state=state)


def read_model_again(request: Request, file: File) -> Contents:
    """Read the model as the export that wrote `file` did."""
    made = provenance_of(file.model, any(segment.tolerance for segment in file.segments))
    options = dataclasses.replace(made.options, expose_state=False)
    conversion = Conversion(
        dataclasses.replace(request, options=options, opset=made.opset, keeps_roundings=made.keeps_roundings)
    )
    conversion.capture()
    conversion.decompose()
    return conversion.contents()


def parameters_of(model: Model) -> Contents:
    """Return the model's parameters. Nothing else can be recognised in a file that our passes did not write."""
    return Contents(dict(model.named_parameters()) if hasattr(model, "named_parameters") else {})


def _comparable_qparams(scale: float, zero_point: int) -> tuple[float, int]:
    return float(np.float32(scale)), int(zero_point) % 128  # A file may have its codes signed or not.


class TensorComparison:
    def __init__(self, file: ir.Model, expected: Contents) -> None:
        self.problems: dict[ir.Node, str] = {}  # By the node that reads the tensor.
        self.shares: dict[ir.Node, float] = {}  # How far along its outputs the first difference lies, from 0 to 1.
        self.unknown: list[str] = []
        self.coarsened = expected.coarsened
        for value in file.graph.initializers.values():
            readers = value.consumers()
            if expected.qparams is None and any(node.op_type in _FUSED_WITH_NORMS for node in readers):
                continue
            own = _arrays(value, _counterpart(value, expected))
            if own is None:
                if is_from_the_model(value):
                    self.unknown.append(str(value.name))
            elif (differs := _differences(*own)).any():
                self._note(str(value.name), differs, readers)
            del own
            if isinstance(value.const_value, ir.ExternalTensor):
                value.const_value.release()  # Or all of the file would stay in memory.
        if expected.qparams is not None:
            self._compare_qparams(file, set(itertools.starmap(_comparable_qparams, expected.qparams)))

    def _note(self, name: str, differs: np.ndarray, readers: Sequence[ir.Node]) -> None:
        first = [int(index) for index in np.unravel_index(differs.argmax(), differs.shape)]
        for node in readers:
            count = f"{differs.sum():,} of {differs.size:,} places"
            self.problems[node] = f"'{name}' is not the model's in {count}, the first at {first}"
            axis = -1 if node.op_type == "MatMulInteger" else 0
            self.shares[node] = (first[axis] + 0.5) / differs.shape[axis] if first else 0.0

    def _compare_qparams(self, file: ir.Model, known: set[tuple[float, int]]) -> None:
        for node, (scale, zero_point) in _static_qparams(file):
            if _comparable_qparams(scale, zero_point) not in known:
                self.problems[node] = (
                    f"no activation of the model has the scale {scale:.6g} with zero point {zero_point}"
                )


def _counterpart(value: ir.Value, expected: Contents) -> Tensor | None:
    """Return the model's tensor for a stored value.

    The trace numbers a constant without a name, and does so differently once the model has filled its caches.
    """
    unnamed = (tensor for name, tensor in expected.tensors.items() if _UNNAMED in name)
    for tensor in unnamed if _UNNAMED in str(value.name) else ():
        if (own := _arrays(value, tensor)) is not None and not _differences(*own).any():
            return tensor
    return expected.tensors.get(str(value.name))


def _arrays(value: ir.Value, tensor: Tensor | None) -> tuple[np.ndarray, np.ndarray] | None:
    if value.const_value is None or type(tensor) not in (Tensor, torch.nn.Parameter) or tensor is None:
        return None
    if value.const_value.dtype.bitwidth == 4:  # The program has the same bytes, and no type for them.
        return _nibbles(value.const_value, tensor)
    stored, own = value.const_value.numpy(), to_array(tensor)
    if own.ndim == 3 and stored.shape == (len(own), own[:1].size):  # Release 0.2.0 did not part blocks.
        own = own.reshape(stored.shape)
    if stored.shape != own.shape:
        return None
    return (unsigned(stored), unsigned(own)) if own.dtype.kind in "iu" else (stored.astype(own.dtype, copy=False), own)


def _nibbles(stored: ir.TensorProtocol, own: Tensor) -> tuple[np.ndarray, np.ndarray] | None:
    if own.dtype != torch.uint8 or own.numel() != stored.nbytes:
        return None
    packed = torch.from_numpy(np.frombuffer(stored.tobytes(), np.uint8).copy()), own.flatten()
    left, right = (
        _ops.unpack(side, 4, stored.size, torch.uint8).numpy().reshape(stored.shape.numpy()) for side in packed
    )
    return left, right


def _differences(stored: np.ndarray, own: np.ndarray) -> np.ndarray:
    differs = stored != own
    if own.dtype.kind not in "iub" and differs.any():
        differs &= (stored == stored) | (own == own)
    if own.dtype.kind == "f" and differs.any():  # A folded scale or bias can differ in its last bit between CPUs.
        differs &= ~np.isclose(stored, own, rtol=1e-6, atol=0)
    return differs


def _static_qparams(file: ir.Model) -> Iterator[tuple[ir.Node, tuple[float, int]]]:
    for node in all_nodes(file):
        if node.op_type not in ("QuantizeLinear", "DequantizeLinear") or len(node.inputs) < 3:
            continue
        if constant_array(node.inputs[0]) is not None:
            continue
        scale, zero_point = map(constant_array, node.inputs[1:3])
        # A scale of 1 only rounds and clips what was scaled before.
        if scale is not None and zero_point is not None and scale.size == 1 and scale.item() != 1:
            yield node, (scale.item(), zero_point.item())
