"""A `Follower` follows values through eager arithmetic, each as `(codes - zero points) * scale + offsets`."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from torch_onnx_q import _upstream
from torch_onnx_q._calls._operators import Keywords
from torch_onnx_q._graph._fx_nodes import aten, holds_codes, is_float8
from torch_onnx_q._ops._affine import along
from torch_onnx_q._ops._elements import E2M1, Float, LookupTable, codes_of
from torch_onnx_q._tensor_tools._kinds import is_tensor_subclass
from torch_onnx_q._tensor_tools._nesting import leaves

_CODE_TYPES = (torch.uint8, torch.int8, torch.int16)
_LARGEST_TABLE = 256
_RESHAPES = (aten.view.default, aten._unsafe_view.default, aten._reshape_alias.default)
_MOVES = (
    *(aten.permute, aten.t, aten.transpose, aten.squeeze, aten.unsqueeze, aten.slice, aten.select, aten.expand),
    *(aten.split, aten.split_with_sizes, aten.unbind, aten.index, aten.index_select, aten.flip, aten.repeat),
)
_COPIES = (aten.clone, aten.alias, aten.detach, aten.lift_fresh, aten._to_copy)
_SUMS = {aten.add: 1, aten.add_: 1, aten.sub: -1, aten.sub_: -1}
_TIMES, _QUOTIENTS = (aten.mul, aten.mul_), (aten.div, aten.div_)
_FAKE_QUANTIZERS = (
    aten.fake_quantize_per_tensor_affine_cachemask,
    aten._fake_quantize_per_tensor_affine_cachemask_tensor_qparams,
    aten.fake_quantize_per_channel_affine_cachemask,
)


@dataclasses.dataclass(frozen=True)
class Form:
    """A `Form` is codes and parameters that broadcast to them. Terms stay apart, so straight-through ones cancel."""

    codes: Tensor
    element: Float | LookupTable | None = None  # What the codes stand for, if not for themselves.
    zero_points: tuple[Tensor, ...] = ()
    scale: Tensor | None = None
    offsets: tuple[Tensor, ...] = ()
    scaled_as: tuple[int, ...] | None = None  # The shape that the codes had when they got their scale.

    @classmethod
    def of_codes(cls, values: Tensor) -> Form | None:
        """Read values as codes if they are small whole numbers, or values that a narrow float can hold."""
        if is_float8(values.dtype):
            return cls(values)
        if not values.numel() or not values.dim() or values.is_complex():
            return None
        if values.is_floating_point() and not _all_of(values, lambda part: part == part.round()):
            return cls._of_small_floats(values)
        low, high = (end.item() for end in torch.aminmax(values))
        fitting = (dtype for dtype in _CODE_TYPES if torch.iinfo(dtype).min <= low and high <= torch.iinfo(dtype).max)
        dtype = next(fitting, torch.int32 if max(-low, high) <= 2**16 else None)
        return None if dtype is None else cls(values.to(dtype, copy=True))

    @classmethod
    def _of_small_floats(cls, values: Tensor) -> Form | None:
        for dtype in (torch.float8_e4m3fn, torch.float8_e5m2):
            if _all_of(values, functools.partial(_survives_a_cast, dtype=dtype)):
                is_e2m1 = torch.isin(values.float(), cast(Tensor, E2M1.levels)).all()
                return cls(codes_of(values, E2M1), E2M1) if is_e2m1 else cls(values.to(dtype))
        return None

    def plus(self, term: Tensor, sign: int) -> Form:
        if self.scale is None:
            return dataclasses.replace(self, zero_points=_with_term(self.zero_points, term, -sign))
        return dataclasses.replace(self, offsets=_with_term(self.offsets, term, sign))

    def times(self, factor: Tensor) -> Form:
        is_mask = factor.shape == self.codes.shape and _all_of(factor, lambda part: (part == 0) | (part == 1))
        if is_mask and not (
            self.zero_points or self.offsets or self.element is not None or is_float8(self.codes.dtype)
        ):
            return dataclasses.replace(self, codes=self.codes * factor.to(self.codes.dtype))
        return dataclasses.replace(
            self,
            scale=factor if self.scale is None else self.scale.float() * factor,
            offsets=tuple(offset.float() * factor for offset in self.offsets),
            scaled_as=self.scaled_as or tuple(self.codes.shape),
        )

    def moved(self, move: Callable[[Tensor], Tensor]) -> Form:
        def follow(parameter: Tensor) -> Tensor:
            return parameter.reshape(()) if parameter.numel() == 1 else move(parameter.expand(self.codes.shape))

        return dataclasses.replace(
            self,
            codes=move(self.codes),
            zero_points=tuple(map(follow, self.zero_points)),
            scale=None if self.scale is None else follow(self.scale),
            offsets=tuple(map(follow, self.offsets)),
        )

    @property
    def parameters(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return the scale, zero point and offset."""
        return torch.ones(()) if self.scale is None else self.scale, _total(self.zero_points), _total(self.offsets)


def _all_of(values: Tensor, holds: Callable[[Tensor], Tensor]) -> bool:
    first_row = values[(0,) * (values.dim() - 1)]  # It tells most tensors apart at little cost.
    return all(bool(holds(part).all()) for part in (first_row, values))


def _survives_a_cast(values: Tensor, dtype: torch.dtype) -> Tensor:
    return values == values.to(dtype).to(values.dtype)


def _total(terms: Sequence[Tensor]) -> Tensor:
    return functools.reduce(lambda a, b: a.float() + b, terms) if terms else torch.zeros(())


def _with_term(terms: tuple[Tensor, ...], term: Tensor, sign: int) -> tuple[Tensor, ...]:
    if sign < 0:
        term = -term if term.is_floating_point() else -term.float()
    for index, earlier in enumerate(terms):
        if earlier.shape == term.shape and not (earlier.float() + term).any():
            return terms[:index] + terms[index + 1 :]
    return (*terms, term)


def _joined(forms: Sequence[Form], axis: int) -> Form | None:
    if any(form.element is not None or form.codes.dtype != forms[0].codes.dtype for form in forms):
        return None
    spread = [[parameter.expand(form.codes.shape) for parameter in form.parameters] for form in forms]
    scale, zero_point, offset = (torch.cat(parts, axis) for parts in zip(*spread))
    return Form(torch.cat([form.codes for form in forms], axis), None, (zero_point,), scale, (offset,))


def _place(tensor: Tensor) -> tuple[object, ...]:
    """Identify a tensor by where it lies, since autograd may hand on a new object for the same values."""
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


class Follower(_upstream.TorchDispatchMode):  # type: ignore[name-defined]
    """It follows values at the dispatcher, where compiled extensions and the bodies of custom operators pass too."""

    def __init__(self) -> None:
        super().__init__()
        self._forms: dict[tuple[object, ...], Form] = {}
        self.precision = torch.finfo(torch.float32).eps  # Of the coarsest type that a followed value had.

    def form_of(self, value: object) -> Form | None:
        if not isinstance(value, Tensor) or is_tensor_subclass(value):
            return None
        form = self._known(value)
        if form is not None and form.scale is not None and form.scale.shape == value.shape and not form.zero_points:
            return Form.of_codes(value) or form  # A step for each element is how a narrow float is simulated.
        return form or Form.of_codes(value)

    def _known(self, value: object) -> Form | None:
        return self._forms.get(_place(value)) if isinstance(value, Tensor) and not is_tensor_subclass(value) else None

    def __torch_dispatch__(
        self, func: _upstream.OpOverload, types: object, args: Sequence[Any] = (), kwargs: Keywords | None = None
    ) -> object:
        kwargs = kwargs or {}
        if any(map(is_tensor_subclass, leaves(args))):
            return func(*args, **kwargs)
        if _upstream.has_kernel(func.name(), "CompositeImplicitAutograd"):
            with self:
                return func.decompose(*args, **kwargs)
        if func.namespace not in ("aten", "prims"):
            with self:
                return func.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), *args, **kwargs)
        form = self._of_arithmetic(func, args, kwargs)  # First, since the call may write to an operand.
        result = func(*args, **kwargs)
        for index, tensor in enumerate(leaves([result])):
            if isinstance(tensor, Tensor) and tensor.layout == torch.strided:
                self._note(tensor, form or self._of_result(func, args, kwargs, tensor, index))
        return result

    def _note(self, tensor: Tensor, form: Form | None) -> None:
        if form is None or form.codes.shape != tensor.shape:
            self._forms.pop(_place(tensor), None)
            return
        self._forms[_place(tensor)] = form
        if not holds_codes(tensor):
            self.precision = max(self.precision, torch.finfo(tensor.dtype).eps)

    def _of_arithmetic(self, func: _upstream.OpOverload, args: Sequence[Any], kwargs: Keywords) -> Form | None:
        operator = func.overloadpacket
        is_plain = len(args) == 2 and kwargs.get("alpha", 1) == 1 and kwargs.get("rounding_mode") is None
        if not is_plain or operator not in (*_SUMS, *_TIMES, *_QUOTIENTS):
            return None
        left, right = map(torch.as_tensor, args)
        pairs = [(left, right), (right, left)] if operator in _TIMES or _SUMS.get(operator) == 1 else [(left, right)]
        # The codes are the operand that varies per element. Of two such, the one that is followed already.
        pairs = [(codes, other) for codes, other in pairs if codes.numel() >= other.numel()]
        for codes, other in sorted(pairs, key=lambda pair: self._known(pair[0]) is None):
            if (form := self.form_of(codes)) is None:
                continue
            if operator in _SUMS:
                return form.plus(other.clone() if _upstream.schema_of(func).is_mutable else other, _SUMS[operator])
            factor = other if other.is_floating_point() else other.float()
            return form.times(factor if operator in _TIMES else 1 / factor.float())
        return None

    def _of_result(
        self, func: _upstream.OpOverload, args: Sequence[Any], kwargs: Keywords, result: Tensor, index: int
    ) -> Form | None:
        if not args:
            return None
        operator, (source, *rest) = func.overloadpacket, args
        if operator in _FAKE_QUANTIZERS:
            return _of_fake_quantizer(operator, result, *rest) if index == 0 else None
        if operator is aten.cat:
            parts = [form for form in map(self._known, source) if form is not None]
            return _joined(parts, rest[0] if rest else 0) if len(parts) == len(source) else None
        if operator in (aten.index, aten.take, aten.embedding, aten.index_select) and _is_a_table(source, result):
            codes = next(value for value in leaves(rest) if isinstance(value, Tensor))
            if codes.numel() == result.numel():
                table = LookupTable(f"table{len(source)}", source.flatten())
                return Form((codes % len(source)).to(torch.uint8).reshape(result.shape), table)
        form = self._known(source)
        if operator in _COPIES:
            if holds_codes(result) and result.dtype != source.dtype:  # It rounds or wraps, and so starts anew.
                return None
            return form or (Form(source) if is_float8(source.dtype) else None)
        if form is not None and func in _RESHAPES:
            return form.moved(lambda tensor: tensor.reshape(result.shape))
        if form is not None and operator in _MOVES:
            return form.moved(lambda tensor: list(leaves([func(tensor, *rest, **kwargs)]))[index])
        return None


def _is_a_table(source: Tensor, result: Tensor) -> bool:
    is_short = source.dim() > 0 and len(source) == source.numel() <= _LARGEST_TABLE
    return is_short and source.is_floating_point() and result.numel() > source.numel() and result.dim() > 0


def _of_fake_quantizer(
    operator: object, result: Tensor, scale: Tensor | float, zero_point: Tensor | int, *rest: Any
) -> Form | None:
    scales, zero_points = torch.as_tensor(scale).float(), torch.as_tensor(zero_point)
    is_per_channel = operator is aten.fake_quantize_per_channel_affine_cachemask
    shape = along(rest[0], result.dim()) if is_per_channel else []
    scales, zero_points = scales.reshape(shape), zero_points.reshape(shape)
    form = Form.of_codes((result.float() / scales + zero_points).round())
    return form and form.plus(zero_points, -1).times(scales)
