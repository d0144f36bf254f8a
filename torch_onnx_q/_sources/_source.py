"""These classes define what a library's module provides."""

from __future__ import annotations

import abc
import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from torch_onnx_q._calls._operators import Function, Keywords
from torch_onnx_q._ops._weight import Weight
from torch_onnx_q._recording._packed import Packed
from torch_onnx_q._recording._table import Table
from torch_onnx_q._stand_in._adapter import Adapter

Method = Callable[..., object]  # It gets the stand-in's module, the user's module, and then the call's arguments.


@dataclasses.dataclass(frozen=True)
class Parts:
    """`Parts` holds what a tensor subclass consists of."""

    weight: Weight
    input_scale: Tensor | None = None  # SmoothQuant and AWQ scale a layer's input first.
    quantize_input: Callable[[Tensor], Tensor] | None = None  # It gives the dequantized values.
    fault_in_linear: str = ""  # Why the library's own linear layer is wrong on it, if it is.


class Source(Adapter):
    """A `Source` supports one library, and overrides what that needs. `Adapter` has the methods for stand-ins."""

    table: ClassVar[Table] = Table()
    # By the name of a tensor subclass: from a name for it and the tensor to its parts, or None for an unknown variant.
    subclasses: ClassVar[Mapping[str, Callable[[str, Any], Parts | None]]] = {}
    activations: ClassVar[tuple[str, ...]] = ()  # The names of its subclasses that are no weights.
    # By a module's qualified class name: the methods that no operator can stand for.
    methods: ClassVar[Mapping[str, Mapping[str, Method]]] = {}
    # By the end of a file's path: the side of its branches on a run-time size that is right for every size.
    general_sides: ClassVar[Mapping[str, bool]] = {}
    # By a function's name: the side of its branch on a dynamic axis that is right for every size.
    general_branches: ClassVar[Mapping[str, bool]] = {}
    quantizes: ClassVar[bool] = True  # Whether a call of one of its operators makes a model a quantized one.

    def is_quantized(self, module: nn.Module) -> bool:
        """Tell whether this one module is quantized, without its children."""
        return False

    def while_tracing(self) -> contextlib.AbstractContextManager[None]:
        """Return what changes its library for the length of a trace."""
        return contextlib.nullcontext()

    def register_operators(self) -> None:
        """Import what defines its operators, for a saved program that names them."""


class ValueSource(Source, abc.ABC):
    """A `ValueSource` gives meaning to PyTorch's quantized tensors and packed objects."""

    @abc.abstractmethod
    def enter(self, real: Tensor) -> Tensor:
        """Return the traced form of a quantized tensor."""

    @abc.abstractmethod
    def describe(self, real: Tensor) -> dict[str, Any]:
        """Return the parameters of a quantized tensor, as a file records them."""

    @abc.abstractmethod
    def fall_back(self, func: Function, args: Sequence[Any], kwargs: Keywords) -> object:
        """Record a call on such values that has no row, or raise Unsupported."""

    @abc.abstractmethod
    def weight_and_bias(self, packed: Packed) -> tuple[Tensor, Tensor | None]:
        """Return a packed layer's weight and bias as traced floats."""

    @abc.abstractmethod
    def own_weights(self, packed: torch.ScriptObject) -> Iterator[Tensor]:
        """Yield a layer's quantized weights, as the library itself unpacks them."""
