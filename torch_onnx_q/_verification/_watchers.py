"""Modes that watch a model's quantized calls, to record them or to add noise."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torch_onnx_q import _upstream
from torch_onnx_q._capture_strategies import _calls, _plain_layers
from torch_onnx_q._capture_strategies._packed import is_packed_object
from torch_onnx_q._capture_strategies._position import MODULE_CALL, Checkpoint, Position
from torch_onnx_q._capture_strategies._table import Check
from torch_onnx_q._verification._measures import to_array

_FLOAT_LAYERS = {f"aten::{name}" for name in ("linear", "matmul", "conv1d", "conv2d", "conv3d", "layer_norm")}
Change = Callable[[Tensor], Tensor]
Values = TypeVar("Values")  # Tensors, in any nesting.


@dataclasses.dataclass
class Recording:
    outputs: list[np.ndarray] = dataclasses.field(default_factory=list)
    values: dict[Checkpoint, np.ndarray] = dataclasses.field(default_factory=dict)
    # By call, without a role: each quantized call, with its packed weights.
    calls: dict[Checkpoint, list[torch.ScriptObject]] = dataclasses.field(default_factory=dict)
    # Of each dynamic layer's outputs: the same kernel's, on slightly other inputs.
    nudged: dict[Checkpoint, np.ndarray] = dataclasses.field(default_factory=dict)


def shaking(amount: float, seed: int) -> Change:
    """Adds relative noise. Equal tensors stay equal."""

    def shake(value: Tensor) -> Tensor:
        noise = torch.randn(value.shape, generator=torch.Generator().manual_seed(seed))
        return (value.double() * (1 + amount * noise.double())).to(value.dtype)

    return shake


def to_two_levels(value: Tensor) -> Tensor:
    """0 and 1 lie on the grid of every quantizer that goes by the range, whatever its number of levels."""
    return (torch.rand(value.shape, generator=torch.Generator().manual_seed(0)) < 0.5).to(value.dtype)


def _changed(values: Values, change: Change) -> Values:
    def apply(value: Tensor) -> object:
        return change(value) if _calls.is_float_input(value) else value

    return _calls.map_leaves(apply, values)


class Watcher(TorchFunctionMode):
    position: Position

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tensors = [value for value in _calls.leaves((args, kwargs or {})) if isinstance(value, Tensor)]
        has_subclass = any(map(_calls.is_tensor_subclass, tensors))
        name = _calls.operator_name(func)
        row = _calls.find_row(name, not has_subclass and any(t.is_quantized for t in tensors), has_subclass)
        if row is None and not has_subclass:
            return self.plain_call(name, func, args, kwargs or {})
        return self.call(name, Check.NOTHING if row is None else row.check, func, args, kwargs or {})

    def call(self, name: str, check: Check, func: Any, args: Any, kwargs: Any) -> Any:
        raise NotImplementedError

    def plain_call(
        self, name: str, func: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]
    ) -> object:
        return self.call(name, Check.NOTHING, func, args, kwargs)

    def module_call(self, args: tuple[object, ...]) -> tuple[object, ...]:
        """Sees the arguments of a module that quantizes in float operators, and may change them."""
        return args


class Recorder(Watcher):
    """Keeps the values that a file has labels for. `change` alters the float inputs of its layers first."""

    def __init__(self, wanted: Collection[Checkpoint], change: Change | None, nudge: Change | None) -> None:
        super().__init__()
        self.recording = Recording()
        self._wanted, self._change, self._nudge = wanted, change, nudge

    def call(self, name: str, check: Check, func: Any, args: Any, kwargs: Any) -> Any:
        if check is Check.NOTHING:
            return func(*args, **kwargs)
        self.position.count_call(name)
        self.recording.calls[self.position.latest_call] = list(filter(is_packed_object, _calls.leaves(args)))
        if check is Check.BOTH_ENDS:
            args = self._enter(args)
            if self._nudge is not None:
                self._keep(self.recording.nudged, "out", _calls.leaves([func(*_changed(args, self._nudge), **kwargs)]))
        return self._leave(func(*args, **kwargs))

    def plain_call(
        self, name: str, func: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]
    ) -> object:
        if (positions := _plain_layers.count_call(self.position, name, args)) is None:
            return func(*args, **kwargs)
        args = list(args)
        (args[positions.input],) = self._enter([args[positions.input]])
        return self._leave(func(*args, **kwargs))

    def module_call(self, args: tuple[object, ...]) -> tuple[object, ...]:
        self.position.count_call(MODULE_CALL)
        return self._enter(args)

    def _enter(self, args: Values) -> Values:
        if self._change is not None and self.position.checkpoint("in0") in self._wanted:
            args = _changed(args, self._change)
        self._keep(self.recording.values, "in", filter(_calls.is_float_input, _calls.leaves(args)))
        return args

    def _leave(self, result: object) -> object:
        self._keep(self.recording.values, "out", _calls.leaves([result]))
        return result

    def _keep(self, table: dict[Checkpoint, np.ndarray], side: str, values: Iterable[object]) -> None:
        for index, tensor in enumerate(value for value in values if isinstance(value, Tensor)):
            if (point := self.position.checkpoint(f"{side}{index}")) in self._wanted:
                table[point] = to_array(tensor)


def packed_codes(packed: Any) -> Iterator[np.ndarray]:
    """The integer weights of a linear, convolutional or recurrent layer, as PyTorch unpacks them."""
    kind = packed._type().name()
    if kind == "CellParamsBase":
        for linear in packed.__getstate__()[0][4]:
            yield from packed_codes(linear)
    elif kind.startswith(("Linear", "Conv")) and "Packed" in kind and (weight := packed.unpack()[0]).is_quantized:
        yield to_array(weight)


class Noise(Watcher):
    """Does to PyTorch what another runtime does: changes last bits, and now and then a code by one."""

    def __init__(self, amount: float, flipped_share: float, seed: int) -> None:
        super().__init__()
        self._amount, self._share, self._seed = amount, flipped_share, seed

    def call(self, name: str, check: Check, func: Any, args: Any, kwargs: Any) -> Any:
        shake = shaking(self._amount, self._seed)
        result = func(*(_changed(args, shake) if check is Check.BOTH_ENDS else args), **kwargs)
        if name in _FLOAT_LAYERS and check is Check.NOTHING:
            return _changed(result, shake)
        if check in (Check.OUTPUTS, Check.CODES) and isinstance(result, Tensor) and result is not args[0]:
            return self._flip(name, check, result, args)
        return result

    def _flip(self, name: str, check: Check, result: Tensor, args: Any) -> Tensor:
        self._seed += 1
        is_drawn = torch.rand(result.shape, generator=torch.Generator().manual_seed(self._seed)) < self._share
        if result.is_quantized and result.qscheme() == torch.per_tensor_affine and name != "aten::quantize_per_tensor":
            codes = result.int_repr()
            flipped = torch.where(is_drawn & (codes > codes.min()), codes - 1, codes) if codes.numel() else codes
            if result.dim() == 4 and result.stride(1) == 1:  # Some kernels go wrong in another layout.
                flipped = torch.empty_like(flipped, memory_format=torch.channels_last).copy_(flipped)
            return _upstream.quantized_from_codes(flipped, result.q_scale(), result.q_zero_point())
        if result.dtype in (torch.uint8, torch.int8) and result.numel() and "quantize_per_tensor" in name:
            return torch.where(is_drawn & (result > result.min()), result - 1, result)
        if check is Check.CODES and not isinstance(args[0], torch.nn.Parameter):
            levels = result.unique()
            if 1 < len(levels) <= 256:
                return torch.where(is_drawn & (result > levels[0]), result - levels.diff().min(), result)
        return result
