"""These classes read a layer whole if no trace can enter its kernel, or if it changes itself as it runs."""

import abc
import dataclasses
import functools
import inspect
import types
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from torch_onnx_q import _upstream
from torch_onnx_q._arguments._signatures import with_signature
from torch_onnx_q._calls._position import MODULE_CALL
from torch_onnx_q._errors import ExportError, Unsupported
from torch_onnx_q._ops._weight import Weight
from torch_onnx_q._process._patches import switched
from torch_onnx_q._recording._labels import mark
from torch_onnx_q._recording._trace import current
from torch_onnx_q._recording._values import dequantize_weight
from torch_onnx_q._sources._source import Source
from torch_onnx_q._stand_in._adapter import ModuleCopy, Run
from torch_onnx_q._stand_in._devices import on_cpu
from torch_onnx_q._stand_in._module_tree import shallow_copy
from torch_onnx_q._tensor_tools._kinds import is_float_input, is_from, is_tensor_subclass
from torch_onnx_q._text._paths import qualified


def private_copy(module: nn.Module) -> Any:
    """Return a copy that shares the module's tensor values, and takes new tensors and attributes on its own."""
    private = shallow_copy(module)
    for table in ("_parameters", "_buffers"):
        vars(private)[table] = {name: _alias(tensor) for name, tensor in getattr(module, table).items()}
    return private


def _alias(tensor: Tensor | None) -> Tensor | None:
    if tensor is None or is_tensor_subclass(tensor):
        return tensor
    with torch.DisableTorchFunction():
        alias = tensor.detach().as_subclass(type(tensor))
    vars(alias).update(vars(tensor))
    return alias


def copy_on_cpu(module: nn.Module) -> Any:
    private = private_copy(module)
    vars(private).update(on_cpu(vars(private)))
    return private


def set_forward(
    copy: ModuleCopy, run: Run, library: str, forward: Callable[[Tensor], object], obstacle: str = ""
) -> None:
    """Replace the `forward` of a module of one input, however that is passed. A trace fails on an `obstacle`."""
    if _has_a_patched_forward(copy.original):
        obstacle = "Its `forward` has been replaced. Use a forward hook, or a parent module."
    if obstacle and not run.tracing:
        return
    if obstacle:
        _upstream.forward_pre_hooks(copy.twin).clear()  # They might fail first, and less clearly.

    def call(*args: Tensor, **kwargs: Tensor) -> object:
        try:
            if obstacle:
                raise Unsupported(obstacle)
            return forward(*args, *kwargs.values())
        except Unsupported as reason:
            raise ExportError(f"This layer of {library} cannot be exported. {reason}", module=copy.path) from reason

    signature = inspect.signature(types.MethodType(type(copy.original).forward, copy.original))
    vars(copy.twin)["forward"] = with_signature(call, signature)


def _has_a_patched_forward(module: nn.Module) -> bool:
    """Tell whether `forward` was replaced, other than by the wrappers of accelerate or compressed-tensors."""
    attributes = vars(module)
    forward = attributes.get("_old_forward" if "_hf_hook" in attributes else "forward")
    function = getattr(forward, "__func__", forward)
    home = getattr(function, "__globals__", {}).get("__name__", "")
    return function not in (None, type(module).forward) and not home.startswith("compressed_tensors.")


def between_labels(record: Callable[[Tensor], Tensor], x: Tensor, label_input: bool = True) -> Tensor:
    """Record the module's call that was counted last. Verification compares only its input and output."""
    trace = current()
    call = trace.position.latest_call
    if label_input:
        (x,) = mark([x], "in", is_float_input)
    with switched(trace, "is_sealed", True):
        result = record(x)
    trace.position.latest_call = call
    return mark([result], "out", torch.is_tensor)[0]


def linear(x: Tensor, weight: Weight, bias: Tensor | None) -> Tensor:
    """Apply a quantized weight in float32."""
    return torch.nn.functional.linear(x.float(), dequantize_weight(weight), None if bias is None else bias.float())


@dataclasses.dataclass(frozen=True, eq=False)
class ReadLayer:
    module: Any  # The user's own, to be read only.
    path: str
    is_training: bool

    @property
    def weight_name(self) -> str:
        return qualified(self.path, "weight")


class LayerSource(Source, abc.ABC):
    """A `LayerSource` replaces each module that it `reads`: by `record` in a trace, and by `run` elsewhere."""

    library: ClassVar[str]  # As users know it.
    package: ClassVar[str]

    @abc.abstractmethod
    def record(self, layer: ReadLayer, x: Tensor) -> Tensor:
        """Return what the layer computes from a traced input, or raise Unsupported."""

    def run(self, private: Any, x: Tensor) -> object:
        """Run the library's own `forward` on a `private_copy` that lives for one call."""
        return type(private).forward(private, x)

    def obstacle(self, module: nn.Module) -> str:
        """Return why `record` and `run` cannot stand for this module's call, and what to do, or "" if they can."""
        owner = next(kind for kind in type(module).__mro__ if "forward" in vars(kind))
        if is_from(owner, self.package):
            return ""
        return f"{owner.__name__} overrides its `forward`. Hold the library's layer as a child module, and call that."

    def is_quantized(self, module: nn.Module) -> bool:
        return self.reads(module)

    def adapt(self, copy: ModuleCopy, run: Run) -> None:
        if not self.reads(copy.original):
            return
        layer = ReadLayer(copy.original, copy.path, copy.original.training and not run.evaluate)
        forward = functools.partial(self.trace_call if run.tracing else self._run_call, layer)
        set_forward(copy, run, self.library, forward, self.obstacle(copy.original))

    def _run_call(self, layer: ReadLayer, x: Tensor) -> object:
        private = private_copy(layer.module)
        private.training = layer.is_training
        return self.run(private, x)

    def trace_call(self, layer: ReadLayer, x: Tensor) -> Tensor:
        return self.labelled(functools.partial(self.record, layer), x)

    def labelled(self, record: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        trace = current()
        trace.has_read_modules = True
        trace.position.count_call(MODULE_CALL)
        return between_labels(record, x)
