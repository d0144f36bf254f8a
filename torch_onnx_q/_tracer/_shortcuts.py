"""These shortcuts spare torch.export work on a large program with dynamic sizes."""

import functools
from collections.abc import Hashable, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from torch_onnx_q import _upstream
from torch_onnx_q._calls._operators import Keywords
from torch_onnx_q._graph._fx_nodes import SYMBOLS, aten
from torch_onnx_q._recording._trace import is_traced
from torch_onnx_q._tensor_tools._nesting import leaves


def write_code_on_demand(program: torch.export.ExportedProgram) -> None:
    """Make the graph's Python code lazy. Otherwise each stage that edits the graph would write it again."""
    lazy = _upstream.LazyGraphModule.from_graphmodule(program.graph_module)
    lazy.meta.update(program.graph_module.meta)
    _upstream.replace_graph_module(program, lazy)


def remember_layouts(traced: Tensor) -> None:
    """Work out the symbolic sizes and strides of each result once, since each block repeats the calls of the first.

    This takes the place of PyTorch's own cache, which saves nothing with a symbol in nearly every size.
    """
    mode = cast(Any, traced).fake_mode
    mode.cache_enabled = False
    dispatch = mode.dispatch
    layouts: dict[Hashable, tuple[torch.Size, Sequence[int], torch.dtype, torch.device]] = {}

    def remembering(
        func: _upstream.OpOverload, types: object, args: Sequence[object] = (), kwargs: Keywords | None = None
    ) -> object:
        if not _makes_a_new_tensor(func) or not all(map(_has_no_values, leaves((args, kwargs)))):
            return dispatch(func, types, args, kwargs)
        key = (func, _key(args), _key(list((kwargs or {}).items())))
        if key in layouts:
            shape, strides, dtype, device = layouts[key]
            with _upstream.on_meta_tensors(mode):
                meta = torch.empty_strided(shape, strides, dtype=dtype, device="meta")
            return _upstream.FakeTensor(mode, meta, device)
        result = dispatch(func, types, args, kwargs)
        if isinstance(result, Tensor):
            layouts[key] = result.shape, result.stride(), result.dtype, result.device
        return result

    mode.dispatch = remembering


@functools.cache
def _makes_a_new_tensor(func: _upstream.OpOverload) -> bool:
    """Tell whether an operator makes a new tensor, whose layout follows from the layouts of the arguments."""
    is_pointwise = torch.Tag.pointwise in func.tags and all(
        part.alias_info is None for part in _upstream.schema_of(func).arguments
    )
    return is_pointwise or func in (aten.empty.memory_format, aten.cat.default, aten.mean.dim, aten.mm.default)


def _has_no_values(argument: object) -> bool:
    """Tell whether an argument has no tensor values. PyTorch computes with small constants, even in a trace."""
    return cast(Any, argument).constant is None if is_traced(argument) else not isinstance(argument, Tensor)


def _key(argument: object) -> Hashable:
    if isinstance(argument, Tensor):
        return argument.dtype, argument.device, _key(argument.shape), _key(argument.stride())
    if isinstance(argument, (list, tuple)):
        return tuple(map(_key, argument))
    return type(argument), argument.node.expr if isinstance(argument, SYMBOLS) else argument
