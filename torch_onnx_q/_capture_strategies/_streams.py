"""Calls a model several times in a row, to see what it remembers."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from torch_onnx_q import _sources, _upstream
from torch_onnx_q._arguments._request import Request
from torch_onnx_q._arguments._state import KEYWORD, State
from torch_onnx_q._errors import ExportError, ModelFailure, summarize
from torch_onnx_q._execution._attributes import Snapshot, same
from torch_onnx_q._execution._ends import copy_inputs, flatten_outputs
from torch_onnx_q._execution._kinds import is_quantized_tensor
from torch_onnx_q._execution._restoring import LARGEST_STATISTIC, restored
from torch_onnx_q._execution._stand_in import StandIn
from torch_onnx_q._execution._write_guard import WriteGuard
from torch_onnx_q._findings import Findings
from torch_onnx_q._graph._fx_nodes import tensors_in
from torch_onnx_q._text._log import tolerated
from torch_onnx_q._tracing._trace import EXPOSE_IT, changing_state

Call = tuple[tuple[object, ...], dict[str, object]]
CALLS, _MOST_CALLS = 4, 64
_LOUD = 100  # The number of a call that moves peaks and passes thresholds.


@dataclasses.dataclass(frozen=True)
class Step:
    outputs: list[Tensor]
    attributes: Snapshot  # After the call.


def varied(call: Call, number: int) -> Call:
    """With other floats, and louder for a higher number. Equal inputs would make some state look like a cache."""
    generator = torch.Generator().manual_seed(number)

    def vary(x: Tensor) -> Tensor:
        if not x.is_floating_point() or not x.numel():
            return x
        spread = float(x.detach().float().nan_to_num(0, 0, 0).abs().mean()) or 1.0
        spread = max(spread, 1.0) if number == _LOUD else spread
        return x + (torch.randn(x.shape, generator=generator) * spread * number / CALLS).to(x)

    return _upstream.pytree.tree_map_only(Tensor, vary, call)


def _with_other_integers(call: Call) -> Call:
    """The nearest ones, which are most likely to be valid tokens and lengths."""

    def vary(x: Tensor) -> Tensor:
        if x.is_floating_point() or x.is_complex() or is_quantized_tensor(x):
            return x
        return ~x if x.dtype == torch.bool else torch.where(x > 0, x - 1, x + 1)

    return _upstream.pytree.tree_map_only(Tensor, vary, call)


@contextlib.contextmanager
def blamed_on_the_model(stand_in: StandIn) -> Iterator[None]:
    try:
        yield
    except ExportError:
        raise
    except Exception as error:
        raise ModelFailure(
            f"The model itself fails on the example inputs. Check their shapes and types. {summarize(error)}",
            module=stand_in.position.place_of(error).module,
        ) from error


def is_small(value: object) -> bool:
    return all(tensor.numel() <= LARGEST_STATISTIC for tensor in tensors_in(value))


def changed_between(before: Snapshot, after: Snapshot) -> list[str]:
    return [name for name in after if not same(before.get(name), after[name])]


class Streams:
    """Each starts from the model as it is. `long` is one of several calls, and `short` the last of them alone."""

    def __init__(self, request: Request, is_wanted: Callable[[object], bool]) -> None:
        self._request, self._is_wanted = request, is_wanted
        self._sources = _sources.of_model(request.model)
        with self._stand_in() as stand_in:
            self.at_first = self._snapshot(stand_in)
        self._run_long(CALLS)
        # Along a delay line, each call changes one more attribute.
        while len(self.calls) < _MOST_CALLS and self._changed_in(self.long) != self._changed_in(self.long[:-1]):
            self._run_long(2 * len(self.calls))
        self.changed = self._changed_in(self.long)
        (self.short,) = self.run(self.calls[-1:])

    def _run_long(self, count: int) -> None:
        example = self._request.args, self._request.kwargs
        *first, replaced, last = example, *(varied(example, number) for number in range(1, count))
        loud = varied(example, _LOUD)
        for surprise in (_with_other_integers(loud), loud, replaced):
            with tolerated("the model does not take these values", ModelFailure):
                self.calls = [*first, surprise, last]
                self.long = self.run(self.calls)
                return
        self.calls = [example] * count
        self.long = self.run(self.calls)

    def _changed_in(self, steps: Sequence[Step]) -> list[str]:
        return list(dict.fromkeys(name for step in steps for name in changed_between(self.at_first, step.attributes)))

    @contextlib.contextmanager
    def _stand_in(self, state: State | None = None) -> Iterator[StandIn]:
        model, evaluate = self._request.model, self._request.evaluate
        with restored(model), WriteGuard(model).watching(), torch.random.fork_rng(devices=[]):
            stand_in = StandIn(model, self._sources, Findings(), tracing=False, evaluate=evaluate, state=state)
            with blamed_on_the_model(stand_in):
                yield stand_in

    def _snapshot(self, stand_in: StandIn) -> Snapshot:
        return stand_in.attributes.snapshot(self._is_wanted, self._request.options.expose_state)

    def run(self, calls: Sequence[Call]) -> list[Step]:
        with self._stand_in() as stand_in:
            return [Step(_outputs(stand_in, call), self._snapshot(stand_in)) for call in calls]

    def run_with(self, state: State, calls: Sequence[Call]) -> list[list[Tensor]]:
        """As a file would: each call sees nothing of the last one but `state`. Gives outputs and next state."""
        results, carried = [], state.first_for(tensors_in(calls[0]))
        for args, kwargs in calls:
            with self._stand_in(state) as stand_in:
                results.append(_outputs(stand_in, (args, {**kwargs, KEYWORD: carried})))
            carried = results[-1][len(results[-1]) - len(state.tensors) :]
        return results

    def _keeps_changing(self, name: str) -> bool:
        """What the first call takes from its input counts too."""
        first, *later = (step.attributes.get(name) for step in self.long)
        return not same(first, self.short.attributes.get(name)) or not all(map(same, later, later[1:]))

    def lasting(self) -> list[str]:
        """The attributes that do not settle."""
        return list(filter(self._keeps_changing, self.changed))


def _outputs(stand_in: StandIn, call: Call) -> list[Tensor]:
    torch.default_generator.manual_seed(0)  # Noise is no memory.
    return [tensor.clone() for tensor in tensors_in(flatten_outputs(stand_in.run(*copy_inputs(call))))]


def tell_of_state(request: Request, is_in_archive: Callable[[str], bool], findings: Findings) -> None:
    """Of a model whose call has changed an attribute. One that then settles is a cache."""
    streams = Streams(request, is_small)
    lasting, last, alone = streams.lasting(), streams.long[-1], streams.short
    if not same(last.outputs, alone.outputs):
        remembered = lasting or streams.changed
    else:  # Its effect may not have shown yet. But a count, or a list that grows, is a log.
        remembered = [name for name in lasting if _accumulates(last.attributes.get(name), alone.attributes.get(name))]
    if refused := list(filter(is_in_archive, (*lasting, *remembered))):
        name = min(refused, key=lambda name: not tensors_in(last.attributes.get(name)))
        raise changing_state(name, name.rpartition(".")[0])
    for name in remembered:
        message = "The model keeps state between calls. The file starts every call from its present value."
        findings.warn(f"{message} {EXPOSE_IT}", name)


def _accumulates(after_several: object, after_one: object) -> bool:
    several, one = tensors_in(after_several), tensors_in(after_one)
    return len(several) == len(one) and not same(several, one)
