"""`expose_state` finds the tensors that keep changing between calls, and adds them to a request's inputs."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from torch_onnx_q import _upstream
from torch_onnx_q._arguments import _dynamic_shapes
from torch_onnx_q._arguments._request import Request
from torch_onnx_q._arguments._state import KEYWORD, SizeOf, State, StateTensor
from torch_onnx_q._errors import ExportError, ModelFailure
from torch_onnx_q._graph._fx_nodes import holds_codes, tensors_in
from torch_onnx_q._model_state._streams import Call, Step, Streams, agree
from torch_onnx_q._process._patches import in_onnx_export
from torch_onnx_q._stand_in._attributes import Snapshot
from torch_onnx_q._stand_in._restoring import LARGEST_STATISTIC
from torch_onnx_q._tensor_tools._kinds import is_quantized_tensor
from torch_onnx_q._text._log import tolerated

pytree = _upstream.pytree


def with_state_as_inputs(given: Request) -> Request:
    """Add the model's state to its inputs, if the user asks for that and it has any."""
    if not given.options.expose_state or not isinstance(given.model, (torch.nn.Module, torch.export.ExportedProgram)):
        return given
    request = given.with_a_module()
    with in_onnx_export():
        state = find_state(request)
    if not state.tensors:
        return given
    own = _dynamic_shapes.axes_by_tensor(request.dynamic_shapes, request.args, request.kwargs, request.model)
    dims, labels = list(own), dict(request.input_axes)
    for position, tensor in enumerate(state.tensors, len(own)):
        followed = tensor.followed_axes.items()
        dims.append({axis: own[size.position][size.axis] for axis, size in followed})
        dims[-1].update(dict.fromkeys(tensor.free_axes, torch.export.Dim.DYNAMIC))
        labels[position] = {axis: name for axis, size in followed if (name := _label(request, size))}
    kwargs = {**request.kwargs, KEYWORD: [tensor.later for tensor in state.tensors]}
    shapes = _dynamic_shapes.from_axes_by_tensor(dims, request.args, kwargs) if any(dims) else None
    return dataclasses.replace(request, kwargs=kwargs, dynamic_shapes=shapes, input_axes=labels, state=state)


def _label(request: Request, size: SizeOf) -> str | None:
    return request.input_axes.get(size.position, {}).get(size.axis)


def find_state(request: Request) -> State:
    """Find the model's state. It counts only if calls that are given it do what the model's own calls in a row do."""
    search = _Search(request)
    if search.counters:
        raise ExportError(f"'{search.counters[0]}' keeps changing between calls, and is no tensor. Keep it in one.")
    for state in search.candidates():
        with tolerated("the model fails on a candidate for its state", ModelFailure):
            if search.is_reproduced_by(state):
                return state
    elsewhere = "outside its tensor attributes and buffers, as in a parameter or a global. Use a buffer."
    if not (names := ", ".join(f"'{name}'" for name in search.streams.lasting() or search.streams.changed)):
        raise ExportError(f"The model remembers something between calls {elsewhere}")
    raise ExportError(
        f"No first value of {names} repeats the model's own calls. If its first call is special, give the state a "
        "first value of its later shape, or call the model once before you export. "
        f"Otherwise it remembers something {elsewhere}"
    )


@dataclasses.dataclass(frozen=True)
class _Resized:
    """This is a stream in which some dynamic axes have another size."""

    axis: SizeOf
    calls: list[Call]
    steps: list[Step]


def _leaves(snapshot: Snapshot) -> dict[str, object]:
    """Return the leaves by name: `hidden.0` is the first item of the attribute `hidden`."""
    return {
        ".".join([attribute, *(str(*dataclasses.astuple(key)) for key in keys)]): leaf
        for attribute, value in snapshot.items()
        for keys, leaf in pytree.tree_flatten_with_path(value)[0]
    }


def _tensor_names(snapshot: Snapshot) -> list[str]:
    return [name for name, leaf in _leaves(snapshot).items() if isinstance(leaf, Tensor)]


def _is_no_weight(value: object) -> bool:
    return not any(holds_codes(tensor) and tensor.numel() > LARGEST_STATISTIC for tensor in tensors_in(value))


class _Search:
    def __init__(self, request: Request) -> None:
        self._request = request
        self.streams = streams = Streams(request, _is_no_weight)
        remembered = streams.remembered()
        self._settled = {name: streams.long[-1].attributes.get(name) for name in (*streams.changed, *remembered)}
        self._steps = [_leaves(step.attributes) for step in streams.long]
        self._resized = list(self._at_other_sizes())
        self._lasting = _tensor_names({name: self._settled[name] for name in (*streams.lasting(), *remembered)})
        self.counters = [name for name in remembered if not tensors_in(self._settled[name])]

    def _at_other_sizes(self) -> Iterator[_Resized]:
        request, groups = self._request, dict[object, list[SizeOf]]()
        inputs = tensors_in(self.streams.calls[0])
        for size in itertools.starmap(SizeOf, request.dynamic_places()):
            groups.setdefault(_label(request, size) or (size.axis, size.among(inputs)), []).append(size)
        for group in groups.values() if self._settled else ():
            for factor in (3, 2):
                calls = [_repeated(call, group, factor) for call in self.streams.calls[:2]]
                with tolerated("the model does not take another size", ModelFailure):
                    yield _Resized(group[0], calls, self.streams.run(calls))
                    break

    def candidates(self) -> Iterator[State]:
        """Yield the states to try. A later call may also need what the first one has left: flags, sizes and caches."""
        for names in (self._lasting, _tensor_names(self._settled)):
            tensors = {name: self._describe(name) for name in names}
            for kept in ((), (int, float, str), (int, float, str, Tensor)):
                yield State(list(tensors.values()), dict(self._templates(tensors, kept)))

    def _templates(self, tensors: dict[str, StateTensor], kept: tuple[type, ...]) -> Iterator[tuple[str, object]]:
        for attribute, value in self._settled.items():
            leaves = _leaves({attribute: value})
            if tensors.keys() & leaves.keys() or all(isinstance(leaf, kept) for leaf in leaves.values()):
                parts = [tensors.get(name) or self._size_in(name) or leaf for name, leaf in leaves.items()]
                yield attribute, pytree.tree_unflatten(parts, pytree.tree_structure(value))

    def _size_in(self, name: str) -> SizeOf | None:
        """Return the input axis whose size an attribute holds, such as the size of the last batch."""
        return self._followed(name, None) if type(self._steps[-1][name]) is int else None

    def _followed(self, name: str, axis: int | None) -> SizeOf | None:
        def follows(size: SizeOf, call: Call, leaves: dict[str, object]) -> bool:
            leaf = leaves.get(name)
            own = leaf.shape[axis] if axis is not None and isinstance(leaf, Tensor) else leaf
            return own == size.among(tensors_in(call))

        for other in self._resized:
            is_so_here = follows(other.axis, self.streams.calls[0], self._steps[-1])
            if is_so_here and follows(other.axis, other.calls[0], _leaves(other.steps[-1].attributes)):
                return other.axis
        return None

    def _describe(self, name: str) -> StateTensor:
        values = [step.get(name) for step in self._steps]
        tensors = [value for value in values if isinstance(value, Tensor)]
        if len(tensors) < len(values) or len({(tensor.dim(), tensor.dtype) for tensor in tensors}) > 1:
            raise ExportError(
                f"'{name}' changes its rank or type between calls, or appears only later. Keep the state in tensors "
                "that are there after the first call, and join a growing list of them into one."
            )
        if is_quantized_tensor(later := tensors[-1]):
            raise ExportError(f"'{name}' is state in a quantized tensor. Keep it dequantized between calls.")
        axes, initial = range(later.dim()), _leaves(self.streams.at_first).get(name)
        growing = [axis for axis in axes if len({tensor.shape[axis] for tensor in tensors}) > 1]
        followed = {axis: size for axis in axes if axis not in growing and (size := self._followed(name, axis))}
        shape = [0 if axis in growing else 1 if axis in followed else later.shape[axis] for axis in axes]
        first = _first_value(initial, shape, later, followed)
        others = tensors_in([_leaves(other.steps[-1].attributes).get(name) for other in self._resized])
        sizes = ({tensor.shape[axis] for tensor in (first, *tensors, *others)} for axis in axes)
        free = [axis for axis, seen in enumerate(sizes) if len(seen) > 1 and axis not in followed]
        return StateTensor(name, first, later, followed, free)

    def is_reproduced_by(self, state: State) -> bool:
        streams = [(self.streams.calls, self.streams.long), *((other.calls, other.steps) for other in self._resized)]
        for calls, steps in streams:
            for results, step in zip(self.streams.run_with(state, calls), steps):
                leaves = _leaves(step.attributes)
                if not agree(results, [*step.outputs, *(leaves.get(tensor.name) for tensor in state.tensors)]):
                    return False
        return True


def _first_value(initial: object, shape: list[int], later: Tensor, followed: dict[int, SizeOf]) -> Tensor:
    """Return a state's first value. Zeros stand in for nothing at all, a guess that is tried before it is used."""
    if isinstance(initial, (int, float)):
        return later.new_full(shape, initial)
    if not isinstance(initial, Tensor) or initial.dim() > later.dim():
        return later.new_zeros(shape)
    if initial.dim() < later.dim() and not initial.numel():
        return later.new_zeros(shape)
    first = initial.to(later)[(None,) * (later.dim() - initial.dim())]
    if any(first.shape[axis] == 0 for axis in followed):
        return later.new_zeros(shape)
    for axis in followed:
        first = first.narrow(axis, 0, 1)
    return first.expand([wanted if own == 1 and wanted else own for own, wanted in zip(first.shape, shape)])


def _repeated(call: Call, group: Sequence[SizeOf], factor: int) -> Call:
    positions = itertools.count()

    def repeat(tensor: Tensor) -> Tensor:
        position = next(positions)
        for size in (size for size in group if size.position == position):
            tensor = torch.cat([tensor] * factor, size.axis)
        return tensor

    return pytree.tree_map_only(Tensor, repeat, call)
