"""These modes watch a model's quantized calls, to record them or to add noise."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from torch_onnx_q import _sources, _upstream
from torch_onnx_q._calls._float_layers import count_call, count_rounding
from torch_onnx_q._calls._interceptor import Interceptor
from torch_onnx_q._calls._log import CallLog
from torch_onnx_q._calls._operators import Function, Keywords
from torch_onnx_q._calls._position import MODULE_CALL, Checkpoint, Position
from torch_onnx_q._recording._table import Check, Operator, Trait
from torch_onnx_q._tensor_tools._kinds import is_float_input, is_packed_object, is_quantized_tensor, is_tensor_subclass
from torch_onnx_q._tensor_tools._measures import to_array
from torch_onnx_q._tensor_tools._nesting import Values, leaves, map_leaves

_FLOAT_LAYERS = {f"aten::{name}" for name in ("linear", "matmul", "conv1d", "conv2d", "conv3d", "layer_norm")}
_SCORES = {"aten::topk": 0, "aten::sort": 0, "aten::argsort": 0, "torchvision::nms": 1}  # The argument that they order.
Change = Callable[[Tensor], Tensor]


@dataclasses.dataclass
class Recording:
    outputs: list[np.ndarray] = dataclasses.field(default_factory=list)
    values: dict[Checkpoint, np.ndarray] = dataclasses.field(default_factory=dict)
    # By call, without a role: each quantized call, with its packed weights.
    calls: dict[Checkpoint, list[torch.ScriptObject]] = dataclasses.field(default_factory=dict)
    traits: dict[Checkpoint, Trait] = dataclasses.field(default_factory=dict)  # Of the same calls.
    # Of each dynamic layer's outputs: the same kernel's, on slightly other inputs.
    nudged: dict[Checkpoint, np.ndarray] = dataclasses.field(default_factory=dict)
    log: CallLog | None = None  # If it was asked for.
    # By module: the 16-bit types that it computes in, which a float32 model may do too.
    narrow_types: dict[str, set[torch.dtype]] = dataclasses.field(default_factory=dict)


def shaking(amount: float, seed: int) -> Change:
    """Return a function that adds relative noise. Equal tensors stay equal."""

    @functools.lru_cache(maxsize=4)  # A block of layers has few shapes.
    def factors(shape: torch.Size) -> Tensor:
        noise = torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float32)
        return noise.mul_(amount).add_(1)

    def shake(value: Tensor) -> Tensor:
        wide = value if value.dtype == torch.float64 else value.float()
        return (wide * factors(value.shape).to(value.device)).to(value.dtype)

    return shake


def to_two_levels(value: Tensor) -> Tensor:
    """Return random zeros and ones. Every quantizer that goes by the range keeps them, whatever its levels."""
    return (torch.rand(value.shape, generator=torch.Generator().manual_seed(0)) < 0.5).to(value)


def _changed(values: Values, change: Change) -> Values:
    def apply(value: Tensor) -> object:
        return change(value) if is_float_input(value) else value

    return map_leaves(apply, values)


def _is_activation(value: object) -> bool:
    """Tell whether an argument is an activation. Of tensor subclasses only quanto's are, and the rest are weights."""
    is_subclass = isinstance(value, Tensor) and is_tensor_subclass(value)
    return _sources.is_activation(cast(Tensor, value)) if is_subclass else is_float_input(value)


class Watcher(Interceptor):
    position: Position

    def intercept(self, name: str, func: Function, args: Sequence[object], kwargs: Keywords) -> object:
        tensors = [value for value in leaves((args, kwargs)) if isinstance(value, Tensor)]
        has_subclass = any(map(is_tensor_subclass, tensors))
        row = _sources.find_row(name, not has_subclass and any(map(is_quantized_tensor, tensors)), has_subclass)
        if row is None and not has_subclass:
            return self.plain_call(name, func, args, kwargs)
        return self.call(name, row, func, args, kwargs)

    def call(self, name: str, row: Operator | None, func: Function, args: Sequence[Any], kwargs: Keywords) -> Any:
        raise NotImplementedError

    def plain_call(self, name: str, func: Function, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        return self.call(name, None, func, args, kwargs)

    def module_call(self, forward: Function, /, *args: object, **kwargs: object) -> object:
        """Call a module that quantizes in float operators, or that a source has read."""
        return forward(*args, **kwargs)


class Recorder(Watcher):
    """A `Recorder` keeps the values that a file has labels for. `change` first alters its layers' float inputs."""

    def __init__(self, wanted: Collection[Checkpoint], change: Change | None, nudge: Change | None) -> None:
        super().__init__()
        self.recording = Recording()
        self._wanted, self._change, self._nudge = wanted, change, nudge
        self._narrow_types: set[torch.dtype] = set()  # Since the last layer. Another module may make its weight.

    def call(self, name: str, row: Operator | None, func: Function, args: Sequence[Any], kwargs: Keywords) -> Any:
        if row is None or row.check is Check.NOTHING:
            return func(*args, **kwargs)
        self.position.count_call(name)
        self.recording.calls[self.position.latest_call] = list(filter(is_packed_object, leaves(args)))
        self.recording.traits[self.position.latest_call] = row.traits
        if row.check is Check.INPUTS_AND_OUTPUTS:
            args = self._enter(args)
            if self._nudge is not None:
                self._keep(self.recording.nudged, "out", leaves([func(*_changed(args, self._nudge), **kwargs)]))
        return self._leave(func(*args, **kwargs))

    def plain_call(self, name: str, func: Function, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        if count_rounding(self.position, name, args, kwargs):
            self._keep(self.recording.values, "in", filter(is_float_input, args[:1]))
            return self._leave(func(*args, **kwargs))
        if (positions := count_call(self.position, name, args)) is None:
            return self._noting_precision(func(*args, **kwargs))
        args = list(args)
        (args[positions.input],) = self._enter([args[positions.input]])
        return self._leave_layer(func(*args, **kwargs))

    def module_call(self, forward: Function, /, *args: object, **kwargs: object) -> object:
        self.position.count_call(MODULE_CALL)
        call = self.position.latest_call
        args, kwargs = self._enter((args, kwargs))
        result = forward(*args, **kwargs)
        self.position.latest_call = call
        return self._leave_layer(result)

    def _leave_layer(self, result: object) -> object:
        self._noting_precision(result)
        self.recording.narrow_types.setdefault(self.position.module, set()).update(self._narrow_types)
        self._narrow_types.clear()
        return self._leave(result)

    def _noting_precision(self, result: object) -> object:
        if type(result) is Tensor and result.dtype in (torch.float16, torch.bfloat16) and result.dim() > 1:
            self._narrow_types.add(result.dtype)
        return result

    def _enter(self, args: Values) -> Values:
        if self._change is not None and self.position.checkpoint("in0") in self._wanted:
            args = _changed(args, self._change)
        self._keep(self.recording.values, "in", filter(_is_activation, leaves([args])))
        return args

    def _leave(self, result: object) -> object:
        self._keep(self.recording.values, "out", leaves([result]))
        return result

    def _keep(self, table: dict[Checkpoint, np.ndarray], side: str, values: Iterable[object]) -> None:
        for index, tensor in enumerate(value for value in values if isinstance(value, Tensor)):
            if (point := self.position.checkpoint(f"{side}{index}")) in self._wanted:
                table[point] = to_array(tensor)


def packed_codes(packed: torch.ScriptObject) -> Iterator[np.ndarray]:
    return map(to_array, _sources.of_quantized_values().own_weights(packed))


class Noise(Watcher):
    """`Noise` does to PyTorch what another runtime does: it changes last bits, and now and then a code by one."""

    def __init__(self, amount: float, flipped_share: float, seed: int) -> None:
        super().__init__()
        self._shake, self._share, self._seed = shaking(amount, seed), flipped_share, seed

    def call(self, name: str, row: Operator | None, func: Function, args: Sequence[Any], kwargs: Keywords) -> Any:
        check = Check.NOTHING if row is None else row.check
        if name in _SCORES and len(args) > _SCORES[name]:
            args = [self._untied(value) if n == _SCORES[name] else value for n, value in enumerate(args)]
        result = func(*(_changed(args, self._shake) if check is Check.INPUTS_AND_OUTPUTS else args), **kwargs)
        if name in _FLOAT_LAYERS and check is Check.NOTHING:
            return _changed(result, self._shake)
        is_new = isinstance(result, Tensor) and args and result is not args[0]
        if row is not None and check in (Check.OUTPUTS, Check.CODES) and is_new:
            return self._flip(row, result, args[0])
        return result

    def module_call(self, forward: Function, /, *args: object, **kwargs: object) -> object:
        return forward(*_changed(args, self._shake), **kwargs)

    def _untied(self, scores: Tensor) -> Tensor:
        """Break ties between scores at random, since another runtime puts equal scores in another order."""
        if not scores.is_floating_point() or not scores.numel():
            return scores
        noise = torch.rand(scores.shape, generator=torch.Generator().manual_seed(self._seed)).to(scores)
        return scores + noise * (scores.abs() * 1e-6 + 1e-30)

    def _flip(self, row: Operator, result: Tensor, source: object) -> Tensor:
        self._seed += 1
        is_drawn = torch.rand(result.shape, generator=torch.Generator().manual_seed(self._seed)) < self._share
        is_drawn = is_drawn.to(result.device)
        if (
            is_quantized_tensor(result)
            and result.qscheme() == torch.per_tensor_affine
            and Trait.QUANTIZES not in row.traits
        ):
            codes = result.int_repr()
            flipped = torch.where(is_drawn & (codes > codes.min()), codes - 1, codes) if codes.numel() else codes
            if result.dim() == 4 and result.stride(1) == 1:  # Some kernels go wrong in another layout.
                flipped = torch.empty_like(flipped, memory_format=torch.channels_last).copy_(flipped)
            return _upstream.quantized_from_codes(flipped, result.q_scale(), result.q_zero_point())
        if result.dtype in (torch.uint8, torch.int8) and result.numel() and Trait.QUANTIZES in row.traits:
            return torch.where(is_drawn & (result > result.min()), result - 1, result)
        # TorchScript gives its parameters as plain tensors.
        is_trained = isinstance(source, Tensor) and source.is_leaf and source.requires_grad
        if row.check is Check.CODES and not (is_trained or isinstance(source, torch.nn.Parameter)):
            levels = result.unique()
            if 1 < len(levels) <= 256:
                return torch.where(is_drawn & (result > levels[0]), result - levels.diff().min(), result)
        return result
