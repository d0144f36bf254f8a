"""ONNX Runtime's CPU provider, as the place to run a file."""

from __future__ import annotations

import dataclasses
import pathlib
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from torch_onnx_q._graph._onnx_graph import constant_array
from torch_onnx_q._ir_passes import IrPass
from torch_onnx_q._runtime import Runtime, Session, _cpu
from torch_onnx_q._targets._onnxruntime_crashes import (
    hide_sizes_from_transforms,
    keep_casts_from_products,
    keep_shared_scalings,
)
from torch_onnx_q._targets._onnxruntime_packing import PACKING_PASSES

_PRECAUTIONS = (keep_casts_from_products, keep_shared_scalings, hide_sizes_from_transforms)


@dataclasses.dataclass(frozen=True)
class OnnxRuntimeHost:
    """With default settings, as the file's users will run it."""

    precautions: Sequence[IrPass] = (*_PRECAUTIONS, *PACKING_PASSES)

    def open(self, runtime: Runtime, path: pathlib.Path) -> Session:
        return runtime.open(path)

    def saturates_here(self) -> bool:
        return _cpu.runtime_saturates()


@dataclasses.dataclass(frozen=True)
class StandIn:
    """For another runtime: it computes each node just as ONNX defines it, and fuses none."""

    is_on_this_cpu: bool = False  # Whether that runtime is.
    precautions: Sequence[IrPass] = _PRECAUTIONS

    def open(self, runtime: Runtime, path: pathlib.Path) -> Session:
        return runtime.open(_without_float4(runtime, path), may_saturate=False, optimizes=False)

    def saturates_here(self) -> bool:
        return self.is_on_this_cpu and _cpu.runtime_saturates()


def _without_float4(runtime: Runtime, path: pathlib.Path) -> pathlib.Path:
    """ONNX Runtime has no kernel for it, and float8 holds each of its values."""
    model, wider = ir.load(path), ir.DataType.FLOAT8E4M3FN
    narrow = [value for value in model.graph.initializers.values() if value.dtype == ir.DataType.FLOAT4E2M1]
    if not narrow:
        return path
    for value in narrow:
        codes = constant_array(value).astype(np.float32).astype(wider.numpy())
        value.const_value, value.dtype = ir.tensor(codes, name=value.name), wider
    copy = runtime.new_folder() / "widened.onnx"
    ir.save(model, copy, external_data="widened.data")
    return copy
