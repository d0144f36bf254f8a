"""ONNX Runtime's CPU provider, as the place to run a file."""

from __future__ import annotations

import dataclasses
import pathlib
from collections.abc import Sequence

from torch_onnx_q._ir_passes import IrPass
from torch_onnx_q._runtime import Runtime, Session, _cpu
from torch_onnx_q._targets._onnxruntime_crashes import (
    hide_sizes_from_transforms,
    keep_casts_from_products,
    keep_shared_scalings,
)


@dataclasses.dataclass(frozen=True)
class OnnxRuntimeHost:
    stands_in_for_a_device: bool = False  # Then it must not matter that this CPU saturates.
    precautions: Sequence[IrPass] = (keep_casts_from_products, keep_shared_scalings, hide_sizes_from_transforms)

    def open(self, runtime: Runtime, path: pathlib.Path) -> Session:
        return runtime.open(path, may_saturate=not self.stands_in_for_a_device)

    def saturates_here(self) -> bool:
        return not self.stands_in_for_a_device and _cpu.runtime_saturates()
