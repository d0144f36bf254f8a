"""This module compares a captured program with the model itself, on the example and on other inputs."""

import contextlib
import enum
import functools
import itertools
import math
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor, fx

from torch_onnx_q import _ops, _upstream
from torch_onnx_q._arguments._dynamic_shapes import tensor_inputs
from torch_onnx_q._arguments._request import Request
from torch_onnx_q._calls._log import LoggedCall
from torch_onnx_q._capture_strategies._dry_run import DryRun
from torch_onnx_q._capture_strategies._replay import layer_labels, replay, replay_between_layers
from torch_onnx_q._errors import ExportError, ModelFailure
from torch_onnx_q._graph._fx_nodes import (
    CASTS,
    aten,
    calls,
    dtype_of,
    is_random,
    schema_name,
    shape_of,
    source_of,
    tensors_in,
    writes_in_place,
)
from torch_onnx_q._graph._guards import Cause, Guard, Place, Sizes
from torch_onnx_q._graph._input_sizes import InputSizes
from torch_onnx_q._graph._mutation import is_no_op
from torch_onnx_q._graph._source_lines import innermost_line
from torch_onnx_q._model_state._streams import Call, loud, unlike, varied
from torch_onnx_q._ops._markers import Stopped
from torch_onnx_q._runner import Runner
from torch_onnx_q._runner._reference import Reference
from torch_onnx_q._runner._watchers import Recording
from torch_onnx_q._stand_in._devices import on_cpu
from torch_onnx_q._tensor_tools import _measures
from torch_onnx_q._tensor_tools._kinds import is_float_input
from torch_onnx_q._tensor_tools._model_io import copy_inputs, resized, with_tensors
from torch_onnx_q._text._log import log_fallback, tolerated
from torch_onnx_q._tracer import Captured

_CLOSE, _MARGIN = 60, 10  # dB. Less than close still passes within this margin of the program's own noise floor.
_APART = 40  # dB. Float steps between two layers that agree less are not the same.
_FINE_NOISE, _COARSE_NOISE = 1e-4, 1e-2  # The second stands for roundings by a static quantizer or to 16 bits.
_LARGEST_INPUT = 2**22  # Elements, unless the example has more.
_NEAREST_VIOLATIONS, _MOST_VIOLATIONS = 3, 16
_RESULTS = (Tensor, np.ndarray, int, float)


class OtherPath(ExportError):
    """The model computes something else under the tracer."""


class Verdict(enum.Enum):
    SAME = enum.auto()
    DIFFERENT = enum.auto()
    NO_RESULT = enum.auto()  # The model rejects the input, or the program stops on it.
    UNKNOWN = enum.auto()  # The program cannot run outside ONNX, or it is random.


class Comparison:
    """A `Comparison` judges one captured program. `dry_run` is the model's run on the example that was traced."""

    def __init__(self, request: Request, captured: Captured, dry_run: DryRun) -> None:
        self._request, self._captured, self._dry_run = request, captured, dry_run
        self.sizes = InputSizes(tensor_inputs(captured.program))
        nodes = captured.program.graph.nodes
        targets = {node.target for node in nodes}
        draws = any(is_random(node) and not _is_only_tagged_random(node.target) for node in nodes)
        self._can_run = not draws and targets.isdisjoint((_ops.opaque, _ops.loop_exit))
        # The program shares the model's tensors. A `get_attr` node stands for a subgraph.
        self._may_write = any((writes_in_place(node) and not is_no_op(node)) or node.op == "get_attr" for node in nodes)
        self._is_coarse = dry_run.log.may_round_to_16_bits or _ops.quantize in targets or bool(captured.adapted)
        # Without VNNI, PyTorch's own kernels saturate on values beyond those that it was calibrated on.
        self._can_be_loud = not captured.saturating_weights
        self._layers = {} if captured.log is None else layer_labels(captured.program)
        self._all_ones = self.sizes.following(dict.fromkeys(self.sizes.example, 1))
        self._at_sizes: dict[frozenset[object], Verdict] = {}

    def parting_call(self) -> LoggedCall | None:
        """Return the call at which our trace has left the path of the real run, if it has."""
        log = self._captured.log
        return None if log is None else log.first_difference(self._dry_run.log, self._captured.adapted)

    def is_the_model(self) -> bool:
        """Tell whether the program computes what the model does.

        The same calls on the same operands prove that. Libraries often take another path to the same result.
        """
        if self._captured.log is not None and self.parting_call() is None:
            return True
        example = self._dry_run.call
        on_example = self._on(example, on_failure=Verdict.UNKNOWN)
        if on_example is not Verdict.SAME:
            return on_example is not Verdict.DIFFERENT
        others = unlike(example) if self._can_be_loud else [varied(example, 1)]
        verdicts = (verdict for call in others if (verdict := self._on(call)) is not Verdict.NO_RESULT)
        return next(verdicts, None) is not Verdict.DIFFERENT

    def refusal(self) -> OtherPath:
        call = self.parting_call()
        if call is not None and call.has_failed:
            cause = f"It catches the error that {call.operator.partition('::')[2]}() raises in a trace."
        else:
            cause = "It may ask isinstance(size, int) or whether it is traced, or catch an error of the tracer."
        line = f"\nAt {innermost_line(call.source)}" if call and call.source else ""
        return OtherPath(
            f"The model computes something else when it is traced, so the file would be wrong. {cause} "
            f"Write that step with tensor operators alone.{line}",
            module=call.module if call else None,
        )

    def is_needless(self, guard: Guard) -> bool:
        """Tell whether the program is right on each input that breaks a guard, and that the model takes."""
        if guard.cause is Cause.TEXT:
            changes = [dict.fromkeys(guard.places, size) for size in guard.suspects]
            tried = (self._beyond(guard, change)[0] for change in changes[:_MOST_VIOLATIONS])
            return len(changes) <= _MOST_VIOLATIONS and all(each in (Verdict.SAME, Verdict.NO_RESULT) for each in tried)
        # All sizes that break such a guard take one other path, so a few of them stand for the rest.
        can_be_tried = guard.only_rules_out_0_and_1 or guard.cause is Cause.LAYOUT
        if not (can_be_tried or guard.is_implied):
            return False
        if guard.cause is Cause.SQUEEZE and not all(map(_needs_no_rank, run_time_squeezes(self._captured.program))):
            return False
        verdicts = [verdict for verdict, _ in self._nearest_violations(guard)]
        is_about_1 = guard.cause is not Cause.CALL and not guard.only_rules_out_0
        if is_about_1 and self._at(self._all_ones) is Verdict.DIFFERENT:
            return False
        return all(verdict is Verdict.SAME and can_be_tried for verdict in verdicts) and (
            bool(verdicts) or any(guard.violations(self.sizes.example))
        )

    def is_right_beyond(self, guard: Guard) -> bool:
        """Tell whether the program is right on the nearest inputs that break the guard of an earlier trace."""
        tried = self._nearest_violations(guard)
        return bool(tried) and all(each is Verdict.SAME and self.sizes.keeps_equations(sizes) for each, sizes in tried)

    def is_wrong_beyond(self, guard: Guard) -> bool:
        """Tell whether the program is wrong on one of the nearest inputs that break the guard of another trace."""
        return any(verdict is Verdict.DIFFERENT for verdict, _ in self._nearest_violations(guard))

    def _nearest_violations(self, guard: Guard) -> list[tuple[Verdict, Sizes]]:
        """Return the verdicts on the first few inputs that break a guard, and that the model takes."""
        changes = itertools.islice(guard.violations(self.sizes.example), _MOST_VIOLATIONS)
        results = (result for change in changes if (result := self._beyond(guard, change))[0] is not Verdict.NO_RESULT)
        return list(itertools.islice(results, _NEAREST_VIOLATIONS))

    def _beyond(self, guard: Guard, change: Sizes) -> tuple[Verdict, Sizes]:
        for sizes in self._ways_to_make(change, guard):
            if not guard.holds(sizes) and (verdict := self._at(sizes)) is not Verdict.NO_RESULT:
                return verdict, sizes
        return Verdict.NO_RESULT, change

    def _ways_to_make(self, change: Sizes, guard: Guard) -> Iterator[Sizes]:
        """Yield ways to make a change. Axes that mean the same, or that the trace equates, may have to follow."""
        example = self.sizes.example
        by_meaning = {self._meaning(place): size for place, size in change.items()}
        alike = {place: by_meaning[meaning] for place in example if (meaning := self._meaning(place)) in by_meaning}
        yield self.sizes.following(alike | dict(change))
        if 0 not in change.values():  # Some models take an empty mask beside real tokens, and nobody gives them one.
            followed = self.sizes.following(change)
            yield {**example, **change} if guard.holds(followed) else followed  # This guard may be what equates them.
            by_size = {example[place]: size for place, size in change.items()}
            yield {place: by_size.get(size, size) for place, size in example.items()}

    def _meaning(self, place: Place) -> object:
        position, axis = place
        return self._request.input_axes.get(position, {}).get(axis) or (axis, self.sizes.example[place])

    def _at(self, sizes: Sizes) -> Verdict:
        key = frozenset(sizes.items())
        if key not in self._at_sizes:
            call = _with_sizes(self._dry_run.call, sizes)
            verdict = Verdict.UNKNOWN if call is None else self._on(call)
            is_promising = verdict is Verdict.SAME and self._can_be_loud
            if call is not None and is_promising and any(map(is_float_input, tensors_in(call))):
                # The other side may do something, such as a clamp, that ordinary values do not show.
                verdict = Verdict.DIFFERENT if self._on(loud(call)) is Verdict.DIFFERENT else verdict
            self._at_sizes[key] = verdict
        return self._at_sizes[key]

    def _on(self, call: Call, on_failure: Verdict = Verdict.DIFFERENT) -> Verdict:
        try:
            recording = self._record(call)
        except ModelFailure:
            log_fallback("the model does not take an input to compare on")
            return Verdict.NO_RESULT
        if not self._can_run:
            return Verdict.UNKNOWN
        if (between_layers := self._between_layers(call, recording)) >= _CLOSE:
            return Verdict.SAME
        expected = _arrays(recording.outputs)
        try:
            actual = self._replay(replay, call)
        except Stopped:
            log_fallback("the program stops on an input to compare on")
            return Verdict.NO_RESULT
        except Exception:
            log_fallback("the program fails on an input to compare on")
            return on_failure if any(array.size for array in expected) else Verdict.NO_RESULT
        if (figure := _agreement(expected, actual)) >= _CLOSE:
            return Verdict.SAME
        if -math.inf < between_layers < _APART and not self._is_coarse:  # Noise could hide that in a deep model.
            return Verdict.DIFFERENT
        noise = _COARSE_NOISE if self._is_coarse else _FINE_NOISE
        floors = (self._floor(call, actual, noise, seed) for seed in range(3))
        return Verdict.SAME if any(figure >= floor - _MARGIN for floor in floors) else Verdict.DIFFERENT

    def _record(self, call: Call) -> Recording:
        if call is self._dry_run.call and not self._layers:
            return Recording(_arrays(self._dry_run.outputs))
        reference = Reference(self._request.model, self._request.evaluate, self._request.state, bool(self._layers))
        return reference.record(call, set(self._layers.values()))

    def _between_layers(self, call: Call, recording: Recording) -> float:
        """Return the agreement of all that leads from layer to layer, or -inf if the model's calls do not fit it."""
        ours, theirs, points = self._captured.log, recording.log, self._layers.values()
        if ours is None or theirs is None or not all(point in recording.values for point in points):
            return -math.inf
        modules = {point.module for point in points} - self._captured.adapted
        if ours.settings_in(modules) != theirs.settings_in(modules):  # The layers themselves may differ.
            return -math.inf
        values = {node: recording.values[point] for node, point in self._layers.items()}
        inputs = {node: values.pop(node) for node, point in self._layers.items() if point.side == "in"}
        results = {node: torch.from_numpy(value).to(dtype_of(node)) for node, value in values.items()}
        with tolerated("the program does not fit the results of the model's layers", Exception):
            actual = self._replay(replay_between_layers, call, results, inputs)
            return _agreement([*_arrays(recording.outputs), *inputs.values()], actual)
        return -math.inf

    def _floor(self, call: Call, clean: list[np.ndarray], noise: float, seed: int) -> float:
        with tolerated("the program fails under noise", Exception):
            return _agreement(clean, self._replay(replay, call, noise, seed))
        return _CLOSE

    def _replay(self, run: Callable[..., list[object]], call: Call, *settings: object) -> list[np.ndarray]:
        inputs = copy_inputs(call)
        inputs = inputs if self._captured.is_stock else _upstream.pytree.tree_map(on_cpu, inputs)
        with Runner.of(self._request).protecting() if self._may_write else contextlib.nullcontext():
            return _arrays(run(self._captured.program, inputs, *settings))


def run_time_squeezes(program: torch.export.ExportedProgram) -> list[fx.Node]:
    """Return each plain `squeeze()` of a tensor with a dynamic axis. The rank of its result varies in ONNX too."""
    squeezes = (node for node in program.graph.nodes if calls(node, aten.squeeze.default))
    return [node for node in squeezes if not all(isinstance(size, int) for size in shape_of(source_of(node)))]


def _needs_no_rank(node: fx.Node) -> bool:
    """Tell whether all that follows a value is elementwise, and so is translated alike for each rank."""
    users = [user for user in node.users if user.op != "output" and "assert" not in schema_name(user)]
    is_elementwise = (calls(user, *CASTS) or torch.Tag.pointwise in getattr(user.target, "tags", ()) for user in users)
    return all(is_elementwise) and all(map(_needs_no_rank, users))


def _is_only_tagged_random(target: object) -> bool:
    """Tell whether an operator is tagged as random only for its dropout, which eval mode switches off."""
    return any(part in str(target) for part in ("dropout", "attention", "lstm", "gru", "rnn"))


def _arrays(outputs: object) -> list[np.ndarray]:
    leaves = (leaf for leaf in _upstream.pytree.tree_leaves(outputs) if isinstance(leaf, _RESULTS))
    return [_measures.to_array(leaf) if isinstance(leaf, Tensor) else np.asarray(leaf) for leaf in leaves]


def _agreement(expected: list[np.ndarray], actual: list[np.ndarray]) -> float:
    if [array.shape for array in expected] != [array.shape for array in actual]:
        return -math.inf
    differing = (pair for pair in zip(expected, actual) if not np.array_equal(*pair))
    return min(itertools.starmap(_measures.sqnr, differing), default=_measures.IDENTICAL)


def _with_sizes(call: Call, sizes: Sizes) -> Call | None:
    """Return the call at these sizes, or None if an input would be too large to try or cannot be made."""
    tensors = tensors_in(call)
    shapes = [[sizes.get((n, axis), size) for axis, size in enumerate(each.shape)] for n, each in enumerate(tensors)]
    for tensor, shape in zip(tensors, shapes):
        most = max(2 * tensor.numel(), _LARGEST_INPUT) if tensor.numel() else 0
        if min(shape, default=0) < 0 or math.prod(shape) > most:
            return None
    made = (
        functools.reduce(lambda x, change: resized(x, *change), enumerate(shape), tensor)
        for tensor, shape in zip(tensors, shapes)
    )
    return with_tensors(call, made)
