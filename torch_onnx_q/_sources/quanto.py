"""This source supports optimum-quanto, whose weights and quantized activations are tensor subclasses."""

import functools
import importlib
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from torch_onnx_q import _upstream
from torch_onnx_q._calls._operators import Function, Keywords, operator_name
from torch_onnx_q._custom_quantizers._qparams import QParams
from torch_onnx_q._custom_quantizers._rule import follow
from torch_onnx_q._errors import Unsupported
from torch_onnx_q._graph._fx_nodes import example_size, tensors_in
from torch_onnx_q._ops._weight import Weight
from torch_onnx_q._process._patches import switched
from torch_onnx_q._recording._trace import Trace, current, once_per_trace, untraced
from torch_onnx_q._recording._values import dequantize_weight
from torch_onnx_q._sources._modules import LayerSource, ReadLayer
from torch_onnx_q._sources._quantizers import quantize_dequantize
from torch_onnx_q._sources._source import Parts
from torch_onnx_q._stand_in._adapter import ModuleCopy, Run
from torch_onnx_q._stand_in._devices import on_cpu
from torch_onnx_q._tensor_tools._identity import ByIdentity
from torch_onnx_q._tensor_tools._kinds import derives_from
from torch_onnx_q._tensor_tools._nesting import leaves, map_leaves
from torch_onnx_q._text._log import tolerated

_ACTIVATION = "ActivationQBytesTensor"
_REQUANTIZING = ("aten::softmax", "aten::where")  # Their results are quantized if their input is.


def _read(name: str, tensor: Any) -> Parts | None:
    weight = follow(on_cpu(tensor).dequantize, name)
    return None if weight is None else Parts(weight)


@once_per_trace
def _weight(layer: ReadLayer) -> Weight:
    with untraced():
        parts = _read(layer.weight_name, layer.module.qweight)
    if parts is None:
        raise Unsupported("Its weight is packed for a GPU kernel. Freeze the model on the CPU.")
    return parts.weight


def _hook_key(hooks: dict[int, Any], name: str) -> int | None:
    return next((key for key, hook in hooks.items() if getattr(hook, "__name__", "") == name), None)


def _quantizes(module: nn.Module) -> tuple[bool, bool]:
    """Tell whether the module quantizes its input, and whether it quantizes its output."""
    before = _hook_key(_upstream.forward_pre_hooks(module), "quantize_input")
    after = _hook_key(_upstream.forward_hooks(module), "quantize_output")
    return before is not None, after is not None


def _qparams_of(activation: Any) -> QParams:
    dtype = activation.qtype.dtype
    limits = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    return QParams(activation._scale.float().cpu(), torch.zeros(()), int(limits.min), int(limits.max), dtype)


def _sample(module: Any, side: str) -> Tensor:
    """Return an activation as the layer would make it."""
    zeros = module.output_scale.new_zeros(1)
    return module.quantize_input(module, (zeros,)) if side == "input" else module.quantize_output(module, (), zeros)


@once_per_trace
def _activations(trace: Trace) -> ByIdentity[Tensor]:
    """Map each traced value that quanto holds quantized to a real one with its type and scale."""
    trace.after_calls.append(_follow_call)
    return ByIdentity()


def _follow_call(func: Function, args: Sequence[object], kwargs: Keywords, result: object) -> object:
    """Track which results stay quantized. That is up to quanto, so the call is tried on real activations."""
    known, results = _activations(current()), tensors_in(result)
    if current().is_sealed or not results or not any(value in known for value in leaves((args, kwargs))):
        return result
    samples = []
    with tolerated("a call cannot be tried on quanto's activations", Exception):
        real_args, real_kwargs = map_leaves(functools.partial(_real_like, known), (args, kwargs))
        with untraced():
            samples = tensors_in(func(*real_args, **real_kwargs))
    for tensor, sample in zip(results, samples):
        if type(sample).__name__ != _ACTIVATION:
            continue
        if operator_name(func) in _REQUANTIZING:
            with untraced():
                qparams = _qparams_of(sample)
            with switched(current(), "is_sealed", True):
                result = tensor = quantize_dequantize(tensor, qparams)
        known[tensor] = sample
    return result


def _real_like(known: ByIdentity[Tensor], value: object) -> object:
    if not isinstance(value, Tensor):
        return example_size(value)
    with untraced():
        shape, dtype = list(map(example_size, value.shape)), value.dtype
        example: Any = known.get(value)
        if example is None:
            return real if (real := current().constant(value)) is not None else torch.zeros(shape, dtype=dtype)
        quantize = importlib.import_module("optimum.quanto").quantize_activation
        return quantize(torch.zeros(shape, dtype=dtype), example.qtype, example._scale.cpu())


class Quanto(LayerSource):
    library, package = "quanto", "optimum.quanto"
    subclasses: ClassVar = dict.fromkeys(("WeightQBytesTensor", "WeightQBitsTensor"), _read)
    activations = (_ACTIVATION,)

    def reads(self, module: nn.Module) -> bool:
        return derives_from(type(module), "optimum.quanto", "QModuleMixin")

    def obstacle(self, module: nn.Module) -> str:
        before, after = _upstream.forward_pre_hooks(module), _upstream.forward_hooks(module)
        is_last = _hook_key(before, "quantize_input") in (None, *list(before)[-1:])
        is_first = _hook_key(after, "quantize_output") in (None, *list(after)[:1])
        if is_last and is_first:
            return super().obstacle(module)
        return "A hook runs between it and a quantizer of its own. Move that hook to a parent module."

    def adapt(self, copy: ModuleCopy, run: Run) -> None:
        if self.reads(copy.original) and not self.obstacle(copy.original):  # These two are a part of the layer's call.
            for hooks, name in (
                (_upstream.forward_pre_hooks(copy.twin), "input"),
                (_upstream.forward_hooks(copy.twin), "output"),
            ):
                if (key := _hook_key(hooks, f"quantize_{name}")) is not None:
                    del hooks[key]
        super().adapt(copy, run)

    def run(self, private: Any, x: Tensor) -> object:
        takes_codes, gives_codes = _quantizes(private)
        y = super().run(private, private.quantize_input(private, (x,)) if takes_codes else x)
        return private.quantize_output(private, (), y) if gives_codes else y

    def trace_call(self, layer: ReadLayer, x: Tensor) -> Tensor:
        module, trace = layer.module, current()
        takes_codes, gives_codes = _quantizes(module)
        first = _activations(trace).get(x) if takes_codes or gives_codes else None  # One that is quantized stays so.
        with untraced():
            first = _sample(module, "input") if takes_codes and first is None else first
            last = _sample(module, "output") if gives_codes else None
            before, after = (None if sample is None else _qparams_of(sample) for sample in (first, last))

        def record(x: Tensor) -> Tensor:
            y = self.record(layer, x if before is None else quantize_dequantize(x, before))
            return y if after is None else quantize_dequantize(y, after)

        y = self.labelled(record, x)
        if last is not None:
            _activations(trace)[y] = last
        return y

    def record(self, layer: ReadLayer, x: Tensor) -> Tensor:
        module = layer.module
        if module.weight_qtype is None:
            return type(module).forward(module, x)
        weight = dequantize_weight(_weight(layer)).to(x.dtype)
        if isinstance(module, nn.Linear):
            return torch.nn.functional.linear(x, weight, module.bias)
        return module._conv_forward(x, weight, module.bias)


SOURCE = Quanto()
