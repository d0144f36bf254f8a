"""This mode intercepts quantized calls during a trace, and records primitives in their place."""

import itertools
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor

from torch_onnx_q import _sources
from torch_onnx_q._calls import _operators
from torch_onnx_q._calls._float_layers import count_call, count_rounding
from torch_onnx_q._calls._interceptor import Interceptor
from torch_onnx_q._calls._log import ASKS_FOR_LAYOUT
from torch_onnx_q._calls._operators import Function, Keywords
from torch_onnx_q._errors import ExportError, Unsupported
from torch_onnx_q._graph._fx_nodes import SYMBOLS
from torch_onnx_q._recording import _plain_calls, _values
from torch_onnx_q._recording._labels import mark
from torch_onnx_q._recording._packed import Packed
from torch_onnx_q._recording._picture_sizes import PictureSizes
from torch_onnx_q._recording._table import Check, Operator, When
from torch_onnx_q._recording._trace import Trace, is_traced, untraced
from torch_onnx_q._sources import _subclasses
from torch_onnx_q._stand_in._devices import on_cpu
from torch_onnx_q._tensor_tools._kinds import is_float_input, is_packed_object, is_quantized_tensor, is_tensor_subclass
from torch_onnx_q._tensor_tools._nesting import leaves, map_leaves
from torch_onnx_q._text._log import log_fallback
from torch_onnx_q._text._paths import qualified
from torch_onnx_q._tracer import _opaque

_READS_A_NUMBER = {f"aten::{name}" for name in ("__bool__", "__float__", "__index__", "__int__", "item", "tolist")}
_COMPARES_TENSORS = {f"aten::{name}" for name in ("allclose", "equal", "is_nonzero")}  # For a Python bool.
_GRADIENT_SWITCH = "aten::_set_grad_enabled"


class CaptureMode(Interceptor):
    def __init__(self, trace: Trace) -> None:
        super().__init__()
        self.trace = trace
        self.picture_sizes: PictureSizes | None = None  # Only in the trace of a vision tower.

    def intercept(self, name: str, func: Function, args: Sequence[object], kwargs: Keywords) -> object:
        if name.startswith("profiler::"):
            with untraced():
                return func(*args, **kwargs)
        if name == ASKS_FOR_LAYOUT:
            self.trace.size_decisions.note_layout(cast(Tensor, args[0]), kwargs.get("memory_format"))
        try:
            result = self._route(name, func, args, kwargs)
            self.trace.catch_up()
            self.trace.log.add(name, (args, kwargs), result)
            return result
        except Exception as error:
            self.trace.log.add(name, (args, kwargs), error)
            if isinstance(error, Unsupported):
                raise ExportError(str(error), operator=name, module=self.trace.position.module) from error
            self.trace.position.note_failure(error, name)
            raise

    def _route(self, name: str, func: Function, args: Sequence[Any], kwargs: Keywords) -> Any:
        values = list(leaves((args, kwargs)))
        real = [value for value in values if isinstance(value, Tensor) and not is_traced(value)]
        has_subclass = any(map(is_tensor_subclass, real))
        has_packed = any(isinstance(value, Packed) or is_packed_object(value) for value in values)
        has_quantized = any(map(_values.params_of, values)) or (
            not has_subclass and any(map(is_quantized_tensor, real))
        )
        row = _sources.find_row(name, has_quantized, has_subclass)
        if not (row or has_quantized or has_subclass or has_packed):
            return self._plain(name, func, args, kwargs, values, real)

        if row and row.check is not Check.NOTHING:
            self.trace.position.count_call(name)
        nothing_traced = not any(is_traced(value) or isinstance(value, SYMBOLS) for value in values)
        if has_subclass and nothing_traced and not row:
            return _subclasses.on_weights_alone(func, args, kwargs)
        if row and row.folds and (folded := self._fold(row, func, args, kwargs, values)) is not NotImplemented:
            return folded
        args, kwargs = map_leaves(self.enter, (args, kwargs))
        if row is not None:
            return self._record(row, func, args, kwargs)
        if has_subclass:
            return _subclasses.with_float_weights(func, args, kwargs)
        return self._without_row(func, args, kwargs)

    def _without_row(self, func: Function, args: Sequence[object], kwargs: Keywords) -> object:
        """Handle a call on quantized tensors or packed weights."""
        bound = _operators.bind(func, args, kwargs)
        if bound is not None and bound.overload in self.trace.user_operators:
            return _opaque.leave_to_user(bound, func, args, kwargs, None)
        try:
            return _sources.of_quantized_values().fall_back(func, args, kwargs)
        except Unsupported as reason:
            log_fallback("a call is recorded without a translation")
            return _opaque.leave_untranslated(func, args, kwargs, str(reason))

    def _plain(
        self, name: str, func: Function, args: Sequence[Any], kwargs: Keywords, values: list[Any], real: list[Tensor]
    ) -> Any:
        if name == _GRADIENT_SWITCH:
            return None  # It would wrap part of the graph in a subgraph, and inference has no gradients.
        if name in _READS_A_NUMBER and (constant := self.trace.constant(args[0])) is not None:
            with untraced():
                return func(constant, *args[1:])
        if name in _COMPARES_TENSORS and all(map(self.trace.is_constant, args[:2])):
            constants = list(map(_values.constant_of, args[:2]))
            with untraced():
                return func(*constants, *args[2:], **kwargs)
        if name in ("aten::__bool__", "aten::item") and (assumed := self.trace.assume(args[0])) is not None:
            return assumed
        if name == "aten::unbind" and self.picture_sizes is not None:
            axis = args[1] if len(args) > 1 else kwargs.get("dim", 0)
            args = [self.picture_sizes.with_example_shape(args[0], axis), *args[1:]]
        if real and all(value in self.trace.settings for value in values if isinstance(value, Tensor)):
            with untraced():
                result = func(*args, **kwargs)
            if isinstance(result, Tensor):
                self.trace.settings[result] = True
            return result
        if real or any(isinstance(value, torch.device) for value in values):
            args, kwargs = map_leaves(self.enter, (args, kwargs))
        position = self.trace.position
        is_counted = count_call(position, name, args) is not None or count_rounding(position, name, args, kwargs)
        result = _plain_calls.call(name, func, *args, **kwargs)
        if is_counted:
            self.trace.note_call(result)
        for follower in self.trace.after_calls:
            result = follower(func, args, kwargs, result)
        return result

    def enter(self, value: object) -> Any:
        """Bring a real value into the trace."""
        if is_packed_object(value):
            return Packed.of(cast("torch.ScriptObject", value), qualified(self.trace.position.module, "weight"))
        if isinstance(value, torch.device):
            return on_cpu(value)
        if not isinstance(value, Tensor) or is_traced(value) or is_tensor_subclass(value):
            return value
        if is_quantized_tensor(value):
            return _sources.of_quantized_values().enter(value)
        name = self.trace.names.get(value)
        if name is not None:
            return self.trace.store(value, name)
        if value.is_cpu:
            return value
        with untraced():
            return on_cpu(value)

    def _fold(self, row: Operator, func: Function, args: Sequence[Any], kwargs: Keywords, values: list[Any]) -> Any:
        tensors = [value for value in values if isinstance(value, Tensor)]
        if any(isinstance(value, SYMBOLS) for value in values) or not all(map(self.trace.is_constant, tensors)):
            return NotImplemented
        if row.when is When.QUANTIZED and any(is_traced(t) and _values.params_of(t) for t in tensors):
            return NotImplemented  # The result may be a view that is written to.
        constants = {id(tensor): _values.real_value(tensor) for tensor in tensors}
        if any(constant is None for constant in constants.values()):
            return NotImplemented
        real_args, real_kwargs = map_leaves(
            lambda value: value.real if isinstance(value, Packed) else constants.get(id(value), value), (args, kwargs)
        )
        with untraced():
            result = func(*real_args, **real_kwargs)
        packed = [value for value in values if isinstance(value, Packed)]
        names = itertools.chain((value.name for value in packed), map(_values.name_of, tensors))
        name = next(names, "constant")
        return map_leaves(lambda value: self._adopt(value, name, bool(packed)), result)

    def _adopt(self, value: object, name: str, was_unpacked: bool) -> object:
        if is_packed_object(value):
            return Packed(cast("torch.ScriptObject", value), name)
        if not isinstance(value, Tensor):
            return value
        if is_quantized_tensor(value):
            self.trace.folded_names[value] = name
            return _sources.of_quantized_values().enter(value)
        is_bias = was_unpacked and value.dim() == 1
        return self.trace.store(value, name.replace("weight", "bias") if is_bias else name).clone()

    def _record(self, row: Operator, func: Function, args: Sequence[Any], kwargs: Keywords) -> object:
        if row.check is Check.INPUTS_AND_OUTPUTS:
            args = mark(args, "in", is_float_input)
        bound = _operators.bind(func, args, kwargs) if row.when is When.ALWAYS else None
        if bound is not None and (refusal := _sources.refusal_of(bound.overload.name())):
            return _opaque.leave_untranslated(func, args, kwargs, refusal)
        if bound is not None and bound.overload in self.trace.user_operators:
            return _opaque.leave_to_user(bound, func, args, kwargs, row)
        try:
            if row.when is not When.ALWAYS:
                result = row.handler(func, *args, **kwargs)
            elif bound is None:
                raise TypeError(f"No overload of {row.name} takes these arguments")
            else:
                result = row.handler(*bound.arguments)
        except Unsupported as reason:
            log_fallback("a call is recorded as a gap")
            return _opaque.leave_untranslated(func, args, kwargs, str(reason))
        if row.check in (Check.OUTPUTS, Check.INPUTS_AND_OUTPUTS):
            (result,) = mark([result], "out", torch.is_tensor)
        has_flag = bound is not None and row.in_place_flag is not None and bound.arguments[row.in_place_flag]
        if _values.params_of(result) and (has_flag or _operators.is_in_place(row.name, kwargs)):
            return _values.write(args[0], result)
        return result
