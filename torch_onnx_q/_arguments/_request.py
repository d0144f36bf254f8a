"""This module brings one export's arguments from the many forms that they can take into one."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch

from torch_onnx_q import _options, _upstream
from torch_onnx_q._arguments import _dynamic_shapes, _signatures
from torch_onnx_q._arguments._dynamic_shapes import DynamicAxes
from torch_onnx_q._arguments._graph_spec import GraphSpec
from torch_onnx_q._arguments._state import State
from torch_onnx_q._errors import ModelFailure, summarize, warn
from torch_onnx_q._graph._fx_nodes import tensors_in
from torch_onnx_q._text._paths import names_following

Call = tuple[tuple[object, ...], dict[str, object]]  # The `args` and `kwargs` of one call.


@dataclasses.dataclass(frozen=True)
class Request:
    """A `Request` says what to convert, and how."""

    model: Any
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = dataclasses.field(default_factory=dict)
    dynamic_shapes: Any = None
    input_names: Sequence[str] = ()
    output_names: Sequence[str] = ()
    input_axes: Mapping[int, Mapping[int, str]] = dataclasses.field(default_factory=dict)
    output_axes: Mapping[str, Mapping[int, str]] = dataclasses.field(default_factory=dict)
    opset: int | None = None
    translations: Mapping[Any, Callable[..., Any]] = dataclasses.field(default_factory=dict)
    optimize: bool = True
    evaluate: bool = False
    options: _options.Options = dataclasses.field(default_factory=_options.current)
    uses_symbolics: bool = False  # As the old exporter does.
    custom_opsets: Mapping[str, int] = dataclasses.field(default_factory=dict)
    spec: GraphSpec | None = None  # Of a graph of a pretrained model.
    ignored: Sequence[str] = ()  # Arguments that were given, and that mean nothing to this export.
    keeps_roundings: bool = False  # Between static layers, even with `exact=False`. The file to verify has done so.
    state: State | None = None  # Once it is exposed. Then it is the last of `kwargs`.

    def with_a_module(self) -> Request:
        """Return the request with a module in the place of an ExportedProgram, and with the program's own example."""
        if not isinstance(program := self.model, torch.export.ExportedProgram):
            return self
        args, kwargs = _dynamic_shapes.example_inputs(program)
        shapes = _dynamic_shapes.dynamic_shapes_of(program, args, kwargs)
        return dataclasses.replace(self, model=program.module(), args=args, kwargs=kwargs, dynamic_shapes=shapes)

    def dynamic_places(self) -> dict[tuple[int, int], _dynamic_shapes.AxisKind]:
        if isinstance(self.model, torch.export.ExportedProgram):
            axes = enumerate(_dynamic_shapes.dynamic_axes_of(self.model))
            return {(position, axis): _dynamic_shapes.AxisKind.REQUIRED for position, each in axes for axis in each}
        return _dynamic_shapes.dynamic_places(self.dynamic_shapes, self.args, self.kwargs, self.model)

    def axis_label(self, position: int, axis: int) -> str:
        own = self.input_axes.get(position, {}).get(axis)
        owner = f"'{self.input_names[position]}'" if position < len(self.input_names) else position
        return f"axis {axis}{f' ({own})' if own else ''} of input {owner}"

    def example(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        if isinstance(self.model, torch.export.ExportedProgram) and not (self.args or self.kwargs):
            return _dynamic_shapes.example_inputs(self.model)
        return self.args, self.kwargs


def make_request(
    model: Any,
    args: object,
    kwargs: dict[str, Any] | None,
    *,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    dynamic_shapes: Collection[object] | None = None,
    dynamic_axes: DynamicAxes | None = None,
    legacy: bool = False,
    **settings: Any,
) -> Request:
    args = _as_tuple(args, legacy)
    if isinstance(model, torch.onnx.ExportableModule) and not args and not kwargs:
        args, kwargs = model.example_arguments()
        input_names, output_names = input_names or model.input_names(), output_names or model.output_names()
        dynamic_shapes = dynamic_shapes or model.dynamic_shapes()
    if not kwargs:
        args, kwargs = _signatures.split_keywords(model, args)
    args, kwargs = _without_repeats((args, dict(kwargs or {})))
    input_axes, output_axes = {}, {}
    is_program = isinstance(model, torch.export.ExportedProgram)
    try:
        if not is_program and callable(model) and (legacy or (dynamic_axes and dynamic_shapes is None)):
            kwargs = _signatures.in_signature_order(model, kwargs)
        if not is_program:
            input_names = _following_keywords(input_names or (), args, kwargs)
        if dynamic_shapes is not None:
            input_axes = _dynamic_shapes.axis_names(dynamic_shapes, args, kwargs, None if is_program else model)
        elif dynamic_axes and not is_program:
            converted = _dynamic_shapes.from_dynamic_axes(model, args, kwargs, dynamic_axes, input_names or ())
            dynamic_shapes, input_axes, others = converted
            output_axes = {name: axes for name in others if legacy and isinstance(axes := dynamic_axes[name], Mapping)}
            if unknown := sorted(others - set(output_names or ())):
                warn(f"dynamic_axes names no input or output with {unknown}.")
    except TypeError as error:
        raise ModelFailure(
            f"The arguments do not fit the model's forward. {summarize(error)}", step="capture"
        ) from error
    names = tuple(input_names or ()), tuple(output_names or ())
    if repeated := sorted({name for group in names for name in group if group.count(name) > 1}):
        raise ValueError(f"Input or output names are duplicated: {repeated}. Give each a name of its own.")
    for target, function in settings.get("translations", {}).items():
        if isinstance(target, _upstream.OpOverloadPacket) or not callable(function):
            raise TypeError(f"custom_translation_table maps an overload, such as {target}.default, to one function.")
    if is_program:
        given = {"dynamic_shapes": dynamic_shapes, "dynamic_axes": dynamic_axes}
        settings["ignored"] = [*settings.get("ignored", ()), *(name for name, value in given.items() if value)]
    return Request(model, args, kwargs, dynamic_shapes, *names, input_axes, output_axes, **settings)


def _without_repeats(inputs: tuple[tuple[Any, ...], dict[str, Any]]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Copy each tensor that is given twice, which a trace would take for one input."""
    tensors, seen = tensors_in(inputs), set()

    def distinct(tensor: torch.Tensor) -> torch.Tensor:
        is_repeated = id(tensor) in seen
        seen.add(id(tensor))
        return tensor.detach().clone() if is_repeated else tensor

    has_repeats = len(set(map(id, tensors))) < len(tensors)
    return _upstream.pytree.tree_map_only(torch.Tensor, distinct, inputs) if has_repeats else inputs


def _following_keywords(names: Sequence[str], args: Sequence[object], kwargs: Mapping[str, object]) -> Sequence[str]:
    """Return the names in the order of the file's inputs. One that is a keyword belongs to that keyword's tensor."""
    start = len(tensors_in(args))
    keywords = [key for key, value in kwargs.items() for _ in tensors_in(value)]
    defaults = [key if keywords.count(key) == 1 else f"{key}_{n}" for n, key in enumerate(keywords)]
    return [*names[:start], *names_following(keywords, names[start:], defaults)]


def _as_tuple(args: object, legacy: bool) -> tuple[object, ...]:
    """Return the arguments as a tuple. To the old exporter, a list is one argument."""
    if isinstance(args, tuple) or (isinstance(args, list) and not legacy):
        return tuple(args)
    return () if args is None else (args,)


def request_for_spec(spec: GraphSpec, opset: int | None) -> Request:
    inputs = spec.all_inputs()
    return make_request(
        spec.module,
        tuple(spec.example().values()),
        None,
        input_names=list(inputs),
        output_names=spec.outputs,
        dynamic_axes={name: each.axes for name, each in inputs.items()},
        opset=opset,
        evaluate=True,
        options=dataclasses.replace(_options.current(), expose_state=None),  # The spec lists its state.
        spec=spec,
    )
