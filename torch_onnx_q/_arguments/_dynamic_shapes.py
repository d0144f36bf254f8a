"""This module reads the three ways to say that an axis is dynamic, and the names that axes and inputs get."""

import enum
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch.export.graph_signature import InputKind

from torch_onnx_q import _upstream
from torch_onnx_q._arguments._signatures import signature_of
from torch_onnx_q._errors import ExportError
from torch_onnx_q._graph._fx_nodes import example_size, tensors_in

DynamicAxes = Mapping[str, Mapping[int, str] | Sequence[int] | None]


def from_dynamic_axes(
    model: object,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    dynamic_axes: DynamicAxes,
    input_names: Sequence[str],
) -> tuple[Any, dict[int, dict[int, str]], set[str]]:
    """Return `dynamic_shapes`, the axis names by position of the file's input, and the keys that matched no input."""
    bound = signature_of(model).bind(*args, **kwargs)
    extra = next((p.name for p in bound.signature.parameters.values() if p.kind == p.VAR_KEYWORD), "")
    names: dict[int, dict[int, str]] = {}
    unmatched = set(dynamic_axes)

    def convert(leaf: object, own_name: str) -> dict[int, Any] | None:
        if not isinstance(leaf, torch.Tensor):
            return None
        position = len(names)
        name = input_names[position] if position < len(input_names) else own_name
        unmatched.discard(name)
        axes = dynamic_axes.get(name) or ()
        if not all(isinstance(axis, int) and -leaf.dim() <= axis < leaf.dim() for axis in axes):
            raise ExportError(f"dynamic_axes gives {name!r} the axes {list(axes)}, but it has {leaf.dim()} axes.")
        names[position] = {axis % leaf.dim(): axes[axis] for axis in axes} if isinstance(axes, Mapping) else {}
        return {axis % leaf.dim(): torch.export.Dim.DYNAMIC for axis in axes}

    def convert_argument(name: str, value: Any) -> Any:
        if name == extra:
            return {key: convert_argument(key, item) for key, item in value.items()}
        return _mirror(value, lambda leaf: convert(leaf, name))

    return {name: convert_argument(name, value) for name, value in bound.arguments.items()}, names, unmatched


def _mirror(value: object, convert: Callable[[object], object]) -> Any:
    """Return `value` with converted leaves. torch.export wants a custom container as the list of its children."""
    pytree = _upstream.pytree
    if pytree.tree_is_leaf(value):
        return convert(value)
    children, structure = pytree.tree_flatten(value, is_leaf=lambda child: child is not value)
    mirrored = [_mirror(child, convert) for child in children]
    return pytree.tree_unflatten(mirrored, structure) if structure.type in pytree.BUILTIN_TYPES else mirrored


def dynamic_axes_of(program: torch.export.ExportedProgram) -> list[list[int]]:
    """Return the dynamic axes of each tensor input."""
    return [
        [
            axis
            for axis, size in enumerate(value.shape)
            if isinstance(size, torch.SymInt) and not size.node.expr.is_number
        ]
        for value in tensor_inputs(program)
    ]


def _input_values(program: torch.export.ExportedProgram) -> list[Any]:
    pairs = zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs)
    return [node.meta.get("val") for node, spec in pairs if spec.kind == InputKind.USER_INPUT]


def example_inputs(program: torch.export.ExportedProgram) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if program.example_inputs is not None:
        return program.example_inputs
    leaves = [
        torch.zeros([example_size(size) for size in value.shape], dtype=value.dtype)
        if isinstance(value, torch.Tensor)
        else example_size(value)
        for value in _input_values(program)
    ]
    return _upstream.pytree.tree_unflatten(leaves, program.call_spec.in_spec)


def dynamic_shapes_of(program: torch.export.ExportedProgram, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Return `dynamic_shapes` that trace the program's module again with the same dynamic axes."""
    axes = iter(dynamic_axes_of(program))
    return with_dynamic_places(args, kwargs, lambda tensor: next(axes), torch.export.Dim.DYNAMIC)


def with_dynamic_places(
    args: Sequence[object], kwargs: Mapping[str, object], axes_of: Callable[[torch.Tensor], Sequence[int]], dim: object
) -> tuple[object, ...]:
    """Return `dynamic_shapes` that give these axes `dim`."""
    return from_axes_by_tensor([dict.fromkeys(axes_of(each), dim) for each in tensors_in((args, kwargs))], args, kwargs)


def by_parameter(model: object, shapes: Sequence[object], keywords: Sequence[str]) -> dict[str, object]:
    """Turn one entry for each argument into one for each parameter, since torch.export takes `*args` as one."""
    count = len(shapes) - len(keywords)
    return dict(signature_of(model).bind(*shapes[:count], **dict(zip(keywords, shapes[count:]))).arguments)


def from_axes_by_tensor(
    axes: Sequence[Mapping[int, object]], args: Sequence[object], kwargs: Mapping[str, object]
) -> tuple[object, ...]:
    each = iter(axes)

    def convert(leaf: object) -> dict[int, object] | None:
        return dict(next(each)) if isinstance(leaf, torch.Tensor) else None

    return tuple(_mirror(value, convert) for value in (*args, *kwargs.values()))


def axes_by_tensor(
    dynamic_shapes: Collection[object] | None, args: Sequence[object], kwargs: Mapping[str, object], model: object
) -> list[dict[int, object]]:
    """Return what `dynamic_shapes` says of each axis, counted from the front."""
    tensors = tensors_in((args, kwargs))
    declared = [{}] * len(tensors) if dynamic_shapes is None else _by_place(dynamic_shapes, args, kwargs, model)
    if len(declared) != len(tensors):
        raise ExportError("dynamic_shapes does not have one entry for each input. Give None for one without such axes.")
    return [{axis % tensor.dim(): dim for axis, dim in axes.items()} for tensor, axes in zip(tensors, declared)]


def _by_place(
    dynamic_shapes: Collection[object], args: Sequence[object], kwargs: Mapping[str, object], model: object
) -> list[dict[int, object]]:
    """Return what `dynamic_shapes` says of each axis, for each of the file's inputs."""
    if isinstance(dynamic_shapes, dict) and model is None:
        dynamic_shapes = list(dynamic_shapes.values())
    elif isinstance(dynamic_shapes, dict):
        parameters = signature_of(model).parameters.values()
        extra = next((dynamic_shapes.get(p.name) for p in parameters if p.kind == p.VAR_KEYWORD), None) or {}
        positional = [p.name for p in parameters if p.kind not in (p.KEYWORD_ONLY, p.VAR_KEYWORD)]
        dynamic_shapes = [dynamic_shapes.get(name, extra.get(name)) for name in (*positional[: len(args)], *kwargs)]
    # The marker keeps a list of nothing but None from being taken for one tensor's axes.
    flat = _upstream.flatten_dynamic_shapes([*dynamic_shapes, {}])[0][:-1]
    leaves = _upstream.pytree.tree_leaves((args, kwargs))
    if len(leaves) == len(flat):
        flat = [axes for axes, leaf in zip(flat, leaves) if isinstance(leaf, torch.Tensor) or axes is not None]
    return [
        axes if isinstance(axes, dict) else dict(enumerate(axes if isinstance(axes, (list, tuple)) else ()))
        for axes in flat
    ]


def axis_names(
    dynamic_shapes: Collection[object], args: Sequence[Any], kwargs: Mapping[str, Any], model: object
) -> dict[int, dict[int, str]]:
    """Return the names that `dynamic_shapes` gives to axes, by position of the file's input."""
    names = {}
    for position, axes in enumerate(_by_place(dynamic_shapes, args, kwargs, model)):
        named = {axis: dim.__name__ if isinstance(dim, torch.export.Dim) else dim for axis, dim in axes.items()}
        names[position] = {axis: name for axis, name in named.items() if isinstance(name, str)}
    return names


class AxisKind(enum.Enum):
    REQUIRED = enum.auto()  # `Dim.DYNAMIC`, a name, or `dynamic_axes`.
    RANGED = enum.auto()  # A `Dim`. As PyTorch's exporter does, we narrow it to what the model needs.
    IF_POSSIBLE = enum.auto()  # `Dim.AUTO`.


def dynamic_places(
    dynamic_shapes: Collection[object], args: Sequence[object], kwargs: Mapping[str, object], model: object
) -> dict[tuple[int, int], AxisKind]:
    """Return the kind of each dynamic axis, by the input's position among the tensors and the axis."""
    tensors = tensors_in((args, kwargs))
    declared = [] if dynamic_shapes is None else _by_place(dynamic_shapes, args, kwargs, model)
    return {
        (position, axis % tensor.dim()): axis_kind
        for position, (tensor, axes) in enumerate(zip(tensors, declared) if len(tensors) == len(declared) else ())
        for axis, dim in axes.items()
        if isinstance(axis, int) and -tensor.dim() <= axis < tensor.dim() and (axis_kind := _axis_kind(dim)) is not None
    }


def _axis_kind(dim: object) -> AxisKind | None:
    if isinstance(dim, torch.export.Dim):
        return AxisKind.RANGED if dim.max > dim.min and not hasattr(dim, "root") else None
    kind = getattr(dim, "type", None)
    if isinstance(dim, str) or kind == torch.export.Dim.DYNAMIC.type:
        return AxisKind.REQUIRED
    return AxisKind.IF_POSSIBLE if kind == torch.export.Dim.AUTO.type else None


def tensor_inputs(program: torch.export.ExportedProgram) -> list[torch.Tensor]:
    return [value for value in _input_values(program) if isinstance(value, torch.Tensor)]
