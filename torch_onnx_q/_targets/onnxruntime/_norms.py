"""This pass fuses RMSNorm, with the residual sum before it."""

from typing import NamedTuple, cast

import torch
from torch import Tensor, fx

from torch_onnx_q import _ops
from torch_onnx_q._fx_passes._context import Context
from torch_onnx_q._graph._aten_views import Mean, Power
from torch_onnx_q._graph._fx_nodes import (
    aten,
    behind_casts,
    calls,
    dtype_of,
    is_float_cast,
    module_path,
    only_user,
    rank_of,
    same_sizes,
    shape_of,
)
from torch_onnx_q._graph._program import Program
from torch_onnx_q._targets.onnxruntime._matching import Mismatch, noting_mismatch, operands_of, results_of
from torch_onnx_q._text._paths import qualified

_SUMS = (aten.add.Tensor, aten.add.Scalar, torch.ops.prims.add.default)  # The last is in a decomposed `rms_norm`.


class _Norm(NamedTuple):
    x: fx.Node
    eps: float
    normalized: fx.Node  # Before any gain.


def fuse_rms_norms(context: Context) -> None:
    """Fuse RMSNorm: x * rsqrt(mean(x ** 2) + eps) * gain  ->  rms_norm(x, gain), or add_and_rms_norm if x is a sum"""
    for mean in context.views(Mean):
        if (x := _squared(mean.x)) is not None and _is_under_a_root(mean.node):
            with noting_mismatch(context, "an RMSNorm", mean.node):
                _replace(context.program, _match(mean, x))


def _squared(node: fx.Node) -> fx.Node | None:
    if (power := Power.match(node)) is not None:
        return power.x if power.exponent == 2 else None
    return next((left for left, right in operands_of(node, aten.mul.Tensor) if left is right), None)


def _is_inverse_root(node: object) -> bool:
    return calls(node, aten.rsqrt.default) or ((power := Power.match(node)) is not None and power.exponent == -0.5)


def _is_under_a_root(mean: fx.Node) -> bool:
    added = only_user(mean)
    root = only_user(added) if calls(added, *_SUMS) else None
    return _is_inverse_root(root) or calls(root, aten.sqrt.default)


def _match(mean: Mean, squared: fx.Node) -> _Norm:
    x, added = behind_casts(squared), cast(fx.Node, only_user(mean.node))
    root = cast(fx.Node, only_user(added))
    if mean.axes not in ([-1], [rank_of(x) - 1]) or not mean.keeps_axes or not isinstance(shape_of(x)[-1], int):
        raise Mismatch("its mean is not over one last axis of fixed size")
    if torch.float64 in (dtype_of(x), dtype_of(mean.node)):
        raise Mismatch("it computes in float64")
    eps = next((eps for _, eps in operands_of(added, *_SUMS) if isinstance(eps, float)), None)
    if eps is None:
        raise Mismatch("its epsilon is no fixed number")
    scaling = only_user(root)
    pairs = (
        operands_of(scaling, aten.mul.Tensor) if _is_inverse_root(root) else operands_of(scaling, aten.div.Tensor)[:1]
    )
    if scaling is None or not any(factor is root and behind_casts(values) is x for values, factor in pairs):
        raise Mismatch("its root scales something other than its input")
    return _Norm(x, eps, scaling)


def _gain_after(program: Program, norm: _Norm) -> tuple[fx.Node, fx.Node]:
    """Return the gain as a stored tensor, and the norm's last call."""
    last = norm.normalized
    while is_float_cast(user := only_user(last)):
        last = user
    width, name = shape_of(norm.x)[-1], qualified(module_path(last), "gain")
    for values, gain in operands_of(user, aten.mul.Tensor):
        stored = program.computed(gain) if values is last and isinstance(gain, fx.Node) else None
        if (
            user is not None
            and isinstance(stored, Tensor)
            and stored.shape == (width,)
            and stored.dtype != torch.float64
        ):
            is_stored = program.value(behind_casts(gain)) is not None
            return behind_casts(gain) if is_stored else program.constant(stored, name), user
    return program.constant(torch.ones(width), name), last


def _replace(program: Program, norm: _Norm) -> None:
    gain, last = _gain_after(program, norm)
    x = program.cast(last, norm.x, torch.promote_types(dtype_of(norm.x), dtype_of(last)))
    terms = operands_of(x, aten.add.Tensor)
    if terms and rank_of(x) == 3 and all(_is_like(term, x) for term in terms[0]):
        fused = program.call(x, _ops.add_and_rms_norm, *terms[0], gain, norm.eps)
        fused.meta["nn_module_stack"] = last.meta.get("nn_module_stack")
        y, total = results_of(program, fused)
        program.replace(x, total)
    else:
        y = program.call(last, _ops.rms_norm, x, gain, norm.eps)
    program.replace(last, program.cast(last, y, dtype_of(last)))


def _is_like(term: object, x: fx.Node) -> bool:
    value = term.meta["val"] if isinstance(term, fx.Node) else term
    return isinstance(value, Tensor) and value.dtype == dtype_of(x) and same_sizes(value.shape, shape_of(x))
