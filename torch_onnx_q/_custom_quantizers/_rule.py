"""The one rule: whatever computes `(codes - zero_point) * scale` is a quantized tensor, however it is spelled."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from torch_onnx_q._custom_quantizers._forms import Follower, Form
from torch_onnx_q._ops._affine import bits_of
from torch_onnx_q._ops._elements import Int
from torch_onnx_q._ops._weight import Weight

_ROWS_TO_HASH = 64
_ROWS_TO_COMPARE = 1024


def follow(compute: Callable[[], Tensor], name: str = "") -> Weight | None:
    """Run `compute`, and return the codes and parameters behind its result if they reproduce it."""
    with torch.no_grad():
        with Follower() as follower:
            values = compute()
        form, precision = follower.form_of(values), follower.precision
        del follower
        if form is None or not all(end.isfinite() for part in form.parameters for end in torch.aminmax(part)):
            return None
        weight = _recentred(_best_reading(form, name)).compact()
        return weight if reproduces(weight, values, precision) else None


def reproduces(weight: Weight, values: Tensor, precision: float) -> bool:
    """Tell whether a weight gives each row of `values`, within the rounding of a type whose `eps` is `precision`."""
    floor = 1e-3 * max(abs(float(end)) for end in torch.aminmax(values))

    def agree(ours: Tensor, theirs: Tensor) -> bool:
        error, size = (rows.abs().reshape(len(rows), -1).amax(1) for rows in (ours - theirs, theirs))
        return bool((error <= max(2 * precision, 1e-5) * size.float().clamp(min=floor)).all())

    return all(map(agree, weight.values().split(_ROWS_TO_COMPARE), values.split(_ROWS_TO_COMPARE)))


def _parameter_count(weight: Weight) -> int:
    return sum(parameter.numel() for parameter in (*weight.parameters, weight.order) if parameter is not None)


def _best_reading(form: Form, name: str) -> Weight:
    weight = min(_readings(form, name), key=_parameter_count)
    if weight.zero_point is None or weight.zero_point.numel() < form.codes.numel() or form.element is not None:
        return weight
    whole = Form.of_codes(form.codes.float() - form.parameters[1])  # What looked like a zero point is a part of them.
    if whole is None or whole.element is not None:
        return weight
    return _best_reading(dataclasses.replace(form, codes=whole.codes, zero_points=()), name)


def _readings(form: Form, name: str) -> Iterator[Weight]:
    """Yield the ways to divide a form into blocks, the plainest first."""
    plain = _in_blocks(form, name)
    yield plain
    if 8 * _parameter_count(plain) <= form.codes.numel():
        return
    if form.codes.dim() == 2:
        yield _in_column_order(form, name)
    if form.scaled_as is not None and math.prod(form.scaled_as) == form.codes.numel():
        regrouped = _in_blocks(form.moved(lambda tensor: tensor.reshape(form.scaled_as or ())), name)
        yield dataclasses.replace(regrouped, reshaped_to=tuple(form.codes.shape))


def _without_repeats(parameter: Tensor, shape: Sequence[int]) -> Tensor:
    """Return a parameter with the rank of the codes, and one value along each axis that it is only broadcast on."""
    parameter = parameter.expand(tuple(shape))
    return parameter[tuple(slice(None) if stride else slice(1) for stride in parameter.stride())]


def _run_length(parameter: Tensor, axis: int) -> int:
    """Return the length of the longest blocks on which a parameter is constant, or 0 if it never changes."""
    lines = parameter.movedim(axis, 0)
    changes = lines[1:] != lines[:-1]
    places = changes.any(tuple(range(1, changes.dim()))) if changes.dim() > 1 else changes
    return math.gcd(*(places.nonzero().flatten() + 1).tolist())


def _in_blocks(form: Form, name: str) -> Weight:
    shape = form.codes.shape
    parameters = [_without_repeats(parameter, shape) for parameter in form.parameters]
    block = list(shape)
    for axis in reversed(range(len(shape))):
        lengths = [_run_length(parameter, axis) for parameter in parameters]
        block[axis] = math.gcd(*lengths) or shape[axis]
        before = (slice(None),) * axis
        parameters = [
            parameter[(*before, slice(None, None, block[axis]) if length else slice(1))]
            for parameter, length in zip(parameters, lengths)
        ]
    return _weight(form, name, parameters, block)


def _in_column_order(form: Form, name: str) -> Weight:
    """Group the columns that have the same parameters, wherever they stand, as GPTQ's activation order does."""
    parameters = [_without_repeats(parameter, form.codes.shape) for parameter in form.parameters]
    varying = [parameter for parameter in parameters if parameter.shape[1] > 1]
    if not varying:
        return _in_blocks(form, name)
    heads = torch.cat([parameter[:_ROWS_TO_HASH].float() for parameter in varying])
    _, order, sizes = heads.unique(dim=1, return_inverse=True, return_counts=True)
    members = torch.zeros_like(sizes).scatter_(0, order, torch.arange(len(order)))
    parameters = [parameter[:, members] if parameter.shape[1] > 1 else parameter for parameter in parameters]
    weight = _weight(form, name, parameters, (1, int(sizes.max())))
    return dataclasses.replace(weight, order=order.int())


def _weight(form: Form, name: str, parameters: Sequence[Tensor], block: Sequence[int]) -> Weight:
    scale, zero_point, offset = (parameter.clone(memory_format=torch.contiguous_format) for parameter in parameters)
    weight = Weight.of(name, form.codes.contiguous(), scale, zero_point, offset)
    if weight.zero_point is not None and weight.zero_point.element_size() > 4:
        weight = dataclasses.replace(weight, zero_point=weight.zero_point.float())
    return dataclasses.replace(weight, element=form.element or weight.element, block=tuple(block))


def _recentred(weight: Weight) -> Weight:
    """Take each block's zero point out of its codes, where some libraries leave it, if that saves a bit."""
    if not weight.is_affine or weight.zero_point is not None or not isinstance(weight.element, Int):
        return weight
    if not weight.code_type.is_signed or (bits := bits_of(weight.stored)) not in (5, 9):
        return weight
    pairs = [count for size, step in zip(weight.sizes, weight.block) for count in (size // step, step)]
    blocks, inner = weight.stored.reshape(pairs), list(range(1, len(pairs), 2))
    lowest = blocks.amin(inner, keepdim=True).clamp(max=0)
    codes = blocks - lowest
    if int(codes.max()).bit_length() >= bits:
        return weight
    zero_point = -lowest.squeeze(inner)
    narrow = codes.reshape(weight.sizes).to(torch.uint8)
    return Weight.of(weight.name, narrow, weight.scales, zero_point, weight.offsets)
