"""A stream calls a model several times in a row, to see what it remembers."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from torch_onnx_q import _upstream
from torch_onnx_q._arguments._request import Call, Request
from torch_onnx_q._arguments._state import KEYWORD, State
from torch_onnx_q._errors import ModelFailure
from torch_onnx_q._graph._fx_nodes import tensors_in
from torch_onnx_q._process._randomness import SameNoise
from torch_onnx_q._runner import Runner
from torch_onnx_q._stand_in._attributes import Snapshot, same
from torch_onnx_q._stand_in._module_tree import StandIn
from torch_onnx_q._stand_in._restoring import LARGEST_STATISTIC
from torch_onnx_q._tensor_tools._kinds import is_quantized_tensor
from torch_onnx_q._tensor_tools._model_io import copy_inputs, flatten_outputs
from torch_onnx_q._text._log import tolerated

CALLS, _MOST_CALLS = 4, 64
_LOUD = 100  # The number of a call that moves peaks and passes thresholds.
_LATE_COUNTS = (720_719, 720_720, 999_999, 1_000_000)  # Past any warm-up, and at the end of most periods.


@dataclasses.dataclass(frozen=True)
class Step:
    outputs: list[Tensor]
    attributes: Snapshot  # After the call.
    written: list[str]  # Also with the values that they had.


def varied(call: Call, number: int) -> Call:
    """Return the call with other floats, louder for a higher number. Equal inputs make state look like a cache."""
    generator = torch.Generator().manual_seed(number)

    def vary(x: Tensor) -> Tensor:
        if not x.is_floating_point() or not x.numel():
            return x
        spread = float(x.detach().float().nan_to_num(0, 0, 0).abs().mean()) or 1.0
        spread = max(spread, 1.0) if number == _LOUD else spread
        return x + (torch.randn(x.shape, generator=generator) * spread * number / CALLS).to(x)

    return _upstream.pytree.tree_map_only(Tensor, vary, call)


def _with_other_integers(call: Call, kept_share: float = 0.0) -> Call:
    """Use the nearest other integers, the likeliest to be valid tokens and lengths. A row's start may be kept."""

    def vary(x: Tensor) -> Tensor:
        if x.is_floating_point() or x.is_complex() or is_quantized_tensor(x):
            return x
        other = ~x if x.dtype == torch.bool else torch.where(x > 0, x - 1, x + 1)
        kept = math.ceil(x.shape[-1] * kept_share) if x.dim() else 0
        return torch.cat([x[..., :kept], other[..., kept:]], -1) if kept else other

    return _upstream.pytree.tree_map_only(Tensor, vary, call)


def loud(call: Call) -> Call:
    return varied(call, _LOUD)


def unlike(example: Call) -> list[Call]:
    """Return calls with other values, the most unlike first. A mask of ones gets padding at its end."""
    return [_with_other_integers(loud(example), kept_share=0.5), loud(example), varied(example, 1)]


def agree(actual: Sequence[object], expected: Sequence[object]) -> bool:
    """Compare tensors up to their last bits, which may depend on where they lie in memory."""

    def close(a: object, b: object) -> bool:
        if not (isinstance(a, Tensor) and isinstance(b, Tensor)) or (a.shape, a.dtype) != (b.shape, b.dtype):
            return False
        return same(a, b) or (a.is_floating_point() and a.allclose(b, rtol=1e-4, atol=1e-6, equal_nan=True))

    return len(actual) == len(expected) and all(map(close, actual, expected))


def is_small(value: object) -> bool:
    return all(tensor.numel() <= LARGEST_STATISTIC for tensor in tensors_in(value))


def changed_between(before: Snapshot, after: Snapshot) -> list[str]:
    return [name for name in after if not same(before.get(name), after[name])]


class Streams:
    """Each stream starts from the model as it is. `long` has several calls, and `short` the last of them alone."""

    def __init__(self, request: Request, is_wanted: Callable[[object], bool]) -> None:
        self._request, self._is_wanted = request, is_wanted
        with self._standing_in() as stand_in:
            self.at_first = stand_in.attributes.snapshot(is_wanted)
        self._run_long(CALLS)
        # Along a delay line, each call changes one more attribute.
        while len(self.calls) < _MOST_CALLS and self._changed_in(self.long) != self._changed_in(self.long[:-1]):
            self._run_long(2 * len(self.calls))
        self.changed = self._changed_in(self.long)
        (self.short,) = self.run(self.calls[-1:])

    def _standing_in(self, state: State | None = None) -> contextlib.AbstractContextManager[StandIn]:
        return Runner(self._request.model, self._request.evaluate, state).standing_in()

    def _run_long(self, count: int) -> None:
        example = self._request.args, self._request.kwargs
        *first, replaced, last = example, *(varied(example, number) for number in range(1, count))
        for surprise in (_with_other_integers(loud(example)), loud(example), replaced):
            with tolerated("the model does not take these values", ModelFailure):
                self.calls = [*first, surprise, last]
                self.long = self.run(self.calls)
                return
        self.calls = [example] * count
        self.long = self.run(self.calls)

    def _changed_in(self, steps: Sequence[Step]) -> list[str]:
        return list(dict.fromkeys(name for step in steps for name in changed_between(self.at_first, step.attributes)))

    def _step(self, stand_in: StandIn, call: Call) -> Step:
        with stand_in.attributes.noting_writes() as written:
            outputs = outputs_with_same_noise(stand_in, call)
        return Step(outputs, stand_in.attributes.snapshot(self._is_wanted), written)

    def run(self, calls: Sequence[Call]) -> list[Step]:
        with self._standing_in() as stand_in:
            return [self._step(stand_in, call) for call in calls]

    def run_with(self, state: State, calls: Sequence[Call]) -> list[list[Tensor]]:
        """Return each call's outputs and next state. As in a file, a call sees nothing of the last one but `state`."""
        results, carried = [], state.first_for(tensors_in(calls[0]))
        for args, kwargs in calls:
            with self._standing_in(state) as stand_in:
                results.append(outputs_with_same_noise(stand_in, (args, {**kwargs, KEYWORD: carried})))
            carried = results[-1][len(results[-1]) - len(state.tensors) :]
        return results

    def _keeps_changing(self, name: str) -> bool:
        """Tell whether an attribute never settles. What the first call takes from its input counts too."""
        first, *later = (step.attributes.get(name) for step in self.long)
        return not same(first, self.short.attributes.get(name)) or not all(map(same, later, later[1:]))

    def lasting(self) -> list[str]:
        """Return the attributes that do not settle."""
        return list(filter(self._keeps_changing, self.changed))

    def remembered(self) -> list[str]:
        """Return the attributes that a call can change, and whose values reach the results of a later one.

        A stream may be too short or too quiet to show either, so they are given values far from their own.
        """
        lasting, settled = self.lasting(), self.long[-1]
        rewritten = [name for name in settled.written if name not in lasting and name in settled.attributes]
        if not self.depends_on([*lasting, *rewritten]):
            return []
        return [name for name in (*lasting, *filter(self._follows_the_input, rewritten)) if self.depends_on([name])]

    def depends_on(self, names: Sequence[str]) -> bool:
        values = [self.long[-1].attributes.get(name) for name in names]
        has_counts = any(type(leaf) is int for leaf in _upstream.pytree.tree_leaves(values))
        for number in (0, *_LATE_COUNTS[: None if has_counts else 1]) if names else ():
            step = self._step_with(names, number, self.calls[-1])
            if step is None or not agree(step.outputs, self._usual_step.outputs):
                return True
        return False

    def _follows_the_input(self, name: str) -> bool:
        """Tell a peak that no call of the stream has passed from a value that each call clamps again."""
        steps = [self._step_with([name], 0, call) for call in self.calls[-2:]]
        return not same(*(step and step.attributes.get(name) for step in steps))

    @functools.cached_property
    def _usual_step(self) -> Step:
        return self.run([self.calls[0], self.calls[-1]])[-1]

    def _step_with(self, names: Sequence[str], number: int, call: Call) -> Step | None:
        """Make a second call, with these attributes filled with a number. Return None if the model fails."""
        with tolerated("the model fails on other values", ModelFailure), self._standing_in() as stand_in:
            outputs_with_same_noise(stand_in, self.calls[0])
            with contextlib.ExitStack() as stack:
                for name in names:
                    stack.enter_context(stand_in.attributes.overwritten(name, functools.partial(_filled, number)))
                return self._step(stand_in, call)
        return None


def _filled(number: int, leaf: object) -> object:
    if isinstance(leaf, Tensor) and not is_quantized_tensor(leaf):
        return torch.full_like(leaf, min(number, 100) if leaf.element_size() < 4 else number)
    if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biuf":
        return np.full_like(leaf, min(number, 100))
    return type(leaf)(number) if type(leaf) in (int, float) else leaf  # type: ignore[call-arg]


def outputs_with_same_noise(stand_in: StandIn, call: Call) -> list[Tensor]:
    """Return a call's outputs under fixed random numbers, so that noise does not pass for state."""
    inputs = copy_inputs(call)
    with SameNoise():
        outputs = stand_in.run(*inputs)
    return [tensor.clone() for tensor in tensors_in(flatten_outputs(outputs))]
