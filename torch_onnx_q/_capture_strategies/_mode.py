"""Intercepts quantized calls during a trace, and records primitives in their place."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torch_onnx_q._capture_strategies import _calls, _float_twin, _opaque, _plain_layers, _subclasses, _values
from torch_onnx_q._capture_strategies._labels import mark
from torch_onnx_q._capture_strategies._operators import _plain_calls
from torch_onnx_q._capture_strategies._packed import Packed, is_packed_object
from torch_onnx_q._capture_strategies._table import REFUSED, Check, Operator, When
from torch_onnx_q._capture_strategies._trace import Trace, is_traced, untraced
from torch_onnx_q._errors import ExportError, Unsupported
from torch_onnx_q._graph._fx_nodes import SYMBOLS

_READS_A_NUMBER = {f"aten::{name}" for name in ("__bool__", "__float__", "__index__", "__int__", "item", "tolist")}
_GRADIENT_SWITCH = "aten::_set_grad_enabled"


class CaptureMode(TorchFunctionMode):
    def __init__(self, trace: Trace) -> None:
        super().__init__()
        self.trace = trace

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():  # torch.cond compiles its branches, and this method with them.
            return func(*args, **(kwargs or {}))
        name = _calls.operator_name(func)
        try:
            result = self._route(name, func, args, kwargs or {})
            self.trace.catch_up()
            return result
        except Unsupported as reason:
            raise ExportError(str(reason), operator=name, module=self.trace.position.module) from reason
        except Exception as error:
            vars(error).setdefault("torch_onnx_q_operator", name)
            raise

    def _route(self, name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        values = list(_calls.leaves((args, kwargs)))
        real = [value for value in values if isinstance(value, Tensor) and not is_traced(value)]
        has_subclass = any(map(_calls.is_tensor_subclass, real))
        has_packed = any(isinstance(value, Packed) or is_packed_object(value) for value in values)
        has_quantized = any(map(_values.params_of, values)) or (not has_subclass and any(t.is_quantized for t in real))
        row = _calls.find_row(name, has_quantized, has_subclass)
        if not (row or has_quantized or has_subclass or has_packed):
            return self._plain(name, func, args, kwargs, values, real)

        if row and row.check is not Check.NOTHING:
            self.trace.position.count_call(name)
        nothing_traced = not any(is_traced(value) or isinstance(value, SYMBOLS) for value in values)
        if has_subclass and nothing_traced and not row:
            return _subclasses.on_weights_alone(func, args, kwargs)
        if row and row.folds and (folded := self._fold(row, func, args, kwargs, values)) is not NotImplemented:
            return folded
        args, kwargs = _calls.map_leaves(self.enter, (args, kwargs))
        if row is None:
            return (_subclasses.with_float_weights if has_subclass else _float_twin.fall_back)(func, args, kwargs)
        return self._record(row, func, args, kwargs)

    def _plain(self, name: str, func: Any, args: Any, kwargs: Any, values: list[Any], real: list[Tensor]) -> Any:
        if name == _GRADIENT_SWITCH:
            return None  # It would wrap part of the graph in a subgraph, and inference has no gradients.
        if name in _READS_A_NUMBER and (constant := self.trace.constant(args[0])) is not None:
            with untraced():
                return func(constant, *args[1:])
        if name in ("aten::__bool__", "aten::item") and (assumed := self.trace.assume(args[0])) is not None:
            return assumed
        if real and all(id(value) in self.trace.settings for value in values if isinstance(value, Tensor)):
            return self._on_settings(func, args, kwargs)
        if real:
            args, kwargs = _calls.map_leaves(self.enter, (args, kwargs))
        operands = _plain_layers.count_call(self.trace.position, name, args)
        sides = _plain_layers.labelled_sides(args[operands.input], args[operands.weight]) if operands else ()
        if operands and "in" in sides:
            args = list(args)
            (args[operands.input],) = mark([args[operands.input]], "in", _calls.is_float_input)
        result = _plain_calls.call(name, func, *args, **kwargs)
        return mark([result], "out", torch.is_tensor)[0] if "out" in sides else result

    def _on_settings(self, func: Any, args: Any, kwargs: Any) -> Any:
        with untraced():
            result = func(*args, **kwargs)
        if isinstance(result, Tensor):
            self.trace.settings.add(id(result))
            self.trace.memo["setting", id(result)] = result  # Keeps the id from being reused.
        return result

    def enter(self, value: Any) -> Any:
        """Bring a real value into the trace."""
        if is_packed_object(value):
            return Packed.of(value)
        if not isinstance(value, Tensor) or is_traced(value) or _calls.is_tensor_subclass(value):
            return value
        if value.is_quantized:
            return _values.traced(value)
        name = self.trace.names.get(id(value))
        return value if name is None else self.trace.store(value, name)

    def _fold(self, row: Operator, func: Any, args: Any, kwargs: Any, values: list[Any]) -> Any:
        tensors = [value for value in values if isinstance(value, Tensor)]
        if any(isinstance(value, SYMBOLS) for value in values) or not all(map(self.trace.is_constant, tensors)):
            return NotImplemented
        if row.when is When.QUANTIZED and any(is_traced(t) and _values.params_of(t) for t in tensors):
            return NotImplemented  # The result may be a view that is written to.
        constants = {id(tensor): _values.real_value(tensor) for tensor in tensors}
        if any(constant is None for constant in constants.values()):
            return NotImplemented
        real_args, real_kwargs = _calls.map_leaves(
            lambda value: value.real if isinstance(value, Packed) else constants.get(id(value), value), (args, kwargs)
        )
        with untraced():
            result = func(*real_args, **real_kwargs)
        packed = [value for value in values if isinstance(value, Packed)]
        name = packed[0].name if packed else _values.name_of(tensors[0]) if tensors else "constant"
        return _calls.map_leaves(lambda value: self._adopt(value, name, bool(packed)), result)

    def _adopt(self, value: Any, name: str, unpacked: bool) -> Any:
        if is_packed_object(value):
            return Packed(value, name)
        if not isinstance(value, Tensor):
            return value
        self.trace.memo["folded", id(value)] = value
        if value.is_quantized:
            self.trace.folded_names[id(value)] = name
            return _values.traced(value)
        return self.trace.store(
            value, name.replace("weight", "bias") if unpacked and value.dim() == 1 else name
        ).clone()

    def _record(self, row: Operator, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if row.check is Check.BOTH_ENDS:
            args = mark(args, "in", _calls.is_float_input)
        needs_overload = row.when is When.ALWAYS or self.trace.user_operators
        overload, ordered = (_calls.bind(func, args, kwargs) if needs_overload else None) or (None, [])
        if overload is not None and overload.name() in REFUSED:
            return _opaque.leave_gap(func, args, kwargs, REFUSED[overload.name()])
        if overload in self.trace.user_operators and row.when is When.ALWAYS:
            return _opaque.leave_to_user(overload, ordered, func, args, kwargs, row)
        try:
            if row.when is not When.ALWAYS:
                result = row.handler(func, *args, **kwargs)
            elif overload is None:
                raise TypeError(f"No overload of {row.name} takes these arguments")
            else:
                result = row.handler(*ordered)
        except Unsupported as reason:
            return _opaque.leave_gap(func, args, kwargs, str(reason))
        if row.check in (Check.OUTPUTS, Check.BOTH_ENDS):
            (result,) = mark([result], "out", torch.is_tensor)
        if _values.params_of(result) and _calls.is_in_place(row.name, ordered, kwargs):
            return _values.write(args[0], result)
        return result
