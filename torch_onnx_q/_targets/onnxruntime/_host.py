"""ONNX Runtime is the host in which `verify` runs each file, as its own target or in the place of another."""

import contextlib
import dataclasses
import functools
import importlib.metadata
import pathlib
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import onnx.parser
import onnx_ir as ir

from torch_onnx_q._graph._onnx_graph import constant_array
from torch_onnx_q._graph._onnx_layers import Kernels
from torch_onnx_q._ir_passes import IrPass
from torch_onnx_q._runtime import Runtime, Session
from torch_onnx_q._runtime._timing import Timing
from torch_onnx_q._targets.onnxruntime._crashes import (
    hide_sizes_from_transforms,
    keep_casts_from_matmuls,
    keep_shared_scalings,
)
from torch_onnx_q._targets.onnxruntime._folding import bytes_to_fold
from torch_onnx_q._targets.onnxruntime._packing import PACKING_PASSES
from torch_onnx_q._targets.onnxruntime._profile import time_outside_integer_kernels
from torch_onnx_q._text._log import tolerated

_AGAINST_CRASHES = (keep_casts_from_matmuls, keep_shared_scalings, hide_sizes_from_transforms)
_ALL_REWRITES, _NO_REWRITES = "ORT_ENABLE_ALL", "ORT_DISABLE_ALL"
_MOST_FOLDED_BYTES = 10**9
_WITHOUT_FOLDING = {"optimization.disable_specified_optimizers": "ConstantFolding"}
_PROBE = """
<ir_version: 8, opset_import: ["": 13]>
probe (uint8[2, 4] x, int8[4, 2] weight) => (int32[2, 2] y) { y = MatMulInteger(x, weight) }
"""


@functools.cache
def is_at_least(*release: int) -> bool:
    """Tell whether the installed ONNX Runtime, which must verify the file, has what that release added."""
    (package, *_) = importlib.metadata.packages_distributions()["onnxruntime"]
    return tuple(map(int, importlib.metadata.version(package).split(".")[:2])) >= release


@dataclasses.dataclass(frozen=True)
class OnnxRuntimeHost:
    """This host has the default settings, with which the file's users will run it."""

    provider: str = "CPUExecutionProvider"
    is_the_target: bool = True
    workarounds: Sequence[IrPass] = (*_AGAINST_CRASHES, *PACKING_PASSES)

    @contextlib.contextmanager
    def started(self) -> Iterator[tuple[Runtime, str]]:
        with Runtime() as runtime:
            yield runtime, f"ONNX Runtime {runtime.load(pathlib.Path(__file__).with_name('_driver.py'), self.provider)}"

    def open(self, runtime: Runtime, path: pathlib.Path, may_saturate: bool = True) -> Session:
        if self.memory_to_spare(path):  # In the file's own order, each weight is unpacked just before its layer.
            return _session(runtime, str(path), _NO_REWRITES, may_saturate, order="PRIORITY_BASED")
        return _session(runtime, str(path), _ALL_REWRITES, may_saturate)

    def memory_to_spare(self, path: pathlib.Path) -> int:
        size = bytes_to_fold(path) if self.is_the_target else 0
        return size if size > _MOST_FOLDED_BYTES else 0

    def saturates(self) -> bool:
        return _saturates(self.provider)

    def kernels(self, runtime: Runtime, path: pathlib.Path) -> Kernels:
        optimized = runtime.new_folder() / "optimized.onnx"
        entries = {
            "session.disable_prepacking": "1",  # It is never run.
            "session.optimized_model_external_initializers_file_name": "optimized.data",
            **(_WITHOUT_FOLDING if self.memory_to_spare(path) else {}),
        }
        level = "ORT_ENABLE_EXTENDED"  # The last level adds no integer kernel, and renames values.
        Session(
            runtime, runtime.ask("open", str(path), level, entries, optimized_model_filepath=str(optimized))
        ).close()
        return Kernels(ir.load(optimized))

    def profile(
        self, runtime: Runtime, path: pathlib.Path, model: ir.Model, feeds: Mapping[str, np.ndarray], seconds: float
    ) -> Timing:
        def record(calls: int) -> pathlib.Path:
            settings = {"enable_profiling": True, "profile_file_prefix": str(runtime.new_folder() / "profile")}
            session = Session(runtime, runtime.ask("open", str(path), _ALL_REWRITES, {}, **settings))
            for _ in range(calls):
                session.run(feeds)
            return pathlib.Path(session.close())

        with tolerated("the runtime's profile cannot be read", Exception):
            return time_outside_integer_kernels(model, record, seconds)
        return Timing(seconds)


@dataclasses.dataclass(frozen=True)
class ReferenceHost(OnnxRuntimeHost):
    """This host stands in for another runtime, so it computes each node just as ONNX defines it, and fuses none."""

    is_the_target: bool = False
    workarounds: Sequence[IrPass] = _AGAINST_CRASHES

    def open(self, runtime: Runtime, path: pathlib.Path, may_saturate: bool = False) -> Session:
        return _session(runtime, str(_without_float4(runtime, path)), _NO_REWRITES, may_saturate)


def _session(runtime: Runtime, model: str | bytes, level: str, may_saturate: bool, order: str = "DEFAULT") -> Session:
    entries = {
        "session.intra_op.allow_spinning": "0",  # PyTorch runs between our calls.
        "session.x64quantprecision": "0" if may_saturate else "1",
    }
    return Session(runtime, runtime.ask("open", model, level, entries, order))


@functools.cache
def _saturates(provider: str) -> bool:
    with OnnxRuntimeHost(provider).started() as (runtime, _):
        session = _session(runtime, onnx.parser.parse_model(_PROBE).SerializeToString(), _ALL_REWRITES, True)
        sums = session.run({"x": np.full((2, 4), 255, np.uint8), "weight": np.full((4, 2), 127, np.int8)})["y"]
    return bool((sums != 4 * 255 * 127).any())


def _without_float4(runtime: Runtime, path: pathlib.Path) -> pathlib.Path:
    """Return the file with float4 widened to float8, which is exact. ONNX Runtime has no kernel for float4."""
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
