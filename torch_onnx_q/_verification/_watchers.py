"""Modes that watch a model's quantized calls, to record them or to add noise."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torch_onnx_q import _upstream
from torch_onnx_q._capture_strategies import _calls
from torch_onnx_q._capture_strategies._packed import is_packed_object
from torch_onnx_q._capture_strategies._position import Checkpoint, Position
from torch_onnx_q._capture_strategies._table import Check
from torch_onnx_q._verification._measures import fingerprint, to_array

_FLOAT_LAYERS = {f"aten::{name}" for name in ("linear", "matmul", "conv1d", "conv2d", "conv3d", "layer_norm")}
_FLIPPED_SHARE = 1e-3  # Of a static layer's codes. About as many differ between two correct integer kernels.


@dataclasses.dataclass
class Recording:
    outputs: list[np.ndarray] = dataclasses.field(default_factory=list)
    values: dict[Checkpoint, np.ndarray] = dataclasses.field(default_factory=dict)
    weights: dict[Checkpoint, list[bytes]] = dataclasses.field(default_factory=dict)  # By call, without a role.
    # Of each dynamic layer's outputs: the same kernel's, on inputs that differ in their last bits.
    nudged: dict[Checkpoint, np.ndarray] = dataclasses.field(default_factory=dict)


def _shaken(value: Any, amount: float, seed: int) -> Any:
    if not amount or not _calls.is_float_input(value):
        return value
    noise = torch.randn(value.shape, generator=torch.Generator().manual_seed(seed))
    return (value.double() * (1 + amount * noise.double())).to(value.dtype)


class Watcher(TorchFunctionMode):
    def __init__(self, position: Position, amount: float, seed: int) -> None:
        super().__init__()
        self.position, self.amount, self.seed = position, amount, seed

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tensors = [value for value in _calls.leaves((args, kwargs or {})) if isinstance(value, Tensor)]
        has_subclass = any(map(_calls.is_tensor_subclass, tensors))
        name = _calls.operator_name(func)
        row = _calls.find_row(name, not has_subclass and any(t.is_quantized for t in tensors), has_subclass)
        return self.call(name, Check.NOTHING if row is None else row.check, func, args, kwargs or {})

    def call(self, name: str, check: Check, func: Any, args: Any, kwargs: Any) -> Any:
        raise NotImplementedError

    def shake(self, args: Any, amount: float) -> Any:
        return _calls.map_leaves(lambda value: _shaken(value, amount, self.seed), args)


class Recorder(Watcher):
    """With an `amount`, dynamic layers get slightly other inputs, on which other values lie at rounding ties."""

    recording: Recording

    def call(self, name: str, check: Check, func: Any, args: Any, kwargs: Any) -> Any:
        if check is Check.NOTHING:
            return func(*args, **kwargs)
        self.position.count_call(name)
        if check is Check.BOTH_ENDS:
            args = self.shake(args, self.amount)
            self._keep(self.recording.values, "in", filter(_calls.is_float_input, _calls.leaves(args)))
            if self.amount:
                self._keep(self.recording.nudged, "out", _calls.leaves([func(*self.shake(args, 1e-6), **kwargs)]))
        result = func(*args, **kwargs)
        self._keep(self.recording.values, "out", _calls.leaves([result]))
        packed = filter(is_packed_object, _calls.leaves(args))
        self.recording.weights[self.position.latest_call] = [mark for real in packed for mark in _fingerprints(real)]
        return result

    def _keep(self, table: dict[Checkpoint, np.ndarray], side: str, values: Any) -> None:
        for index, tensor in enumerate(value for value in values if isinstance(value, Tensor)):
            table[self.position.checkpoint(f"{side}{index}")] = to_array(tensor)


def _fingerprints(packed: Any) -> list[bytes]:
    kind = packed._type().name()
    if kind == "CellParamsBase":
        return [mark for linear in packed.__getstate__()[0][4] for mark in _fingerprints(linear)]
    weight = packed.unpack()[0] if kind.startswith(("Linear", "Conv")) and "Packed" in kind else None
    return [fingerprint(to_array(weight))] if weight is not None and weight.is_quantized else []


class Noise(Watcher):
    """Does to PyTorch what another runtime does: changes last bits, and now and then a code by one."""

    def call(self, name: str, check: Check, func: Any, args: Any, kwargs: Any) -> Any:
        if check is Check.BOTH_ENDS:
            args = self.shake(args, self.amount)
        result = func(*args, **kwargs)
        if name in _FLOAT_LAYERS and check is Check.NOTHING:
            return self.shake(result, self.amount)
        if check in (Check.OUTPUTS, Check.CODES) and isinstance(result, Tensor) and result is not args[0]:
            return self._flip(name, check, result, args)
        return result

    def _flip(self, name: str, check: Check, result: Tensor, args: Any) -> Tensor:
        self.seed += 1
        draw = torch.rand(result.shape, generator=torch.Generator().manual_seed(self.seed))
        share = _FLIPPED_SHARE * self.amount / 1e-6
        if result.is_quantized and result.qscheme() == torch.per_tensor_affine and name != "aten::quantize_per_tensor":
            codes = result.int_repr()
            flipped = torch.where((draw < share) & (codes > codes.min()), codes - 1, codes) if codes.numel() else codes
            return _upstream.quantized_from_codes(flipped, result.q_scale(), result.q_zero_point())
        if result.dtype in (torch.uint8, torch.int8) and result.numel() and "quantize_per_tensor" in name:
            return torch.where((draw < share) & (result > result.min()), result - 1, result)
        if check is Check.CODES and not isinstance(args[0], torch.nn.Parameter) and len(levels := result.unique()) > 1:
            step = levels.diff().min()
            return (
                result
                if len(levels) > 256
                else torch.where((draw < share) & (result > levels[0]), result - step, result)
            )
        return result
