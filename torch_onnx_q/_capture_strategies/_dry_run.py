"""A dry run calls the model before it is traced, and refuses one for which a single call cannot stand."""

import dataclasses
import random
from collections.abc import Iterator, Sequence

import numpy as np
from torch import nn

from torch_onnx_q._arguments._request import Request
from torch_onnx_q._calls._log import CallLog, Logging
from torch_onnx_q._errors import ExportError, ModelFailure
from torch_onnx_q._graph._fx_nodes import tensors_in
from torch_onnx_q._model_state._streams import (
    Call,
    Streams,
    agree,
    changed_between,
    is_small,
    outputs_with_same_noise,
)
from torch_onnx_q._process._randomness import state_of_python_and_numpy
from torch_onnx_q._recording._trace import EXPOSE_IT, changing_state, is_traced
from torch_onnx_q._runner import Runner
from torch_onnx_q._stand_in._module_tree import StandIn
from torch_onnx_q._stand_in._namespaces import variables_of
from torch_onnx_q._tensor_tools._model_io import copy_inputs, flatten_outputs, keys_of
from torch_onnx_q._text._log import log_fallback, tolerated
from torch_onnx_q._tracer import _autograd_functions

_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)
_TOSSES = 16  # Of a model that draws from a global generator. A fair coin shows one side only once in 30,000 times.


@dataclasses.dataclass(frozen=True)
class DryRun:
    """A `DryRun` records one real call. A trace computes no values, so it would accept inputs that kernels reject."""

    call: Call
    outputs: object
    output_keys: list[str | None]
    log: CallLog
    changed: list[str]  # The attributes that it wrote to.
    set_elsewhere: list[str]  # Those that it set on the model itself, which a stand-in does not see.
    has_adapted_steps: bool  # Whether the stand-in computed something that PyTorch's own trace would lack.
    calls_a_symbolic: bool  # Whether it called an `autograd.Function` that has such a method.
    is_repeatable: bool = True  # False where the same call is known to give another result.

    @property
    def ranks(self) -> list[int]:
        return [tensor.dim() for tensor in tensors_in(self.outputs)]


def run_once(request: Request, call: Call, twice: bool = False) -> DryRun:
    """Run the model, and leave it as it was. A second call shows state that lies where we do not look."""
    functions: list[type] = []
    set_elsewhere: list[str] = []
    try:
        with Runner.of(request).standing_in(assigned=set_elsewhere) as stand_in:
            log, attributes = CallLog(stand_in.position), stand_in.attributes
            before, inputs = attributes.snapshot(is_small), copy_inputs(call)
            log.start(inputs, attributes.all())
            with attributes.noting_writes() as written, Logging(log), _autograd_functions.noted(functions):
                outputs = stand_in.run(*inputs)
            log.finish(outputs)
            outputs, keys = copy_inputs(flatten_outputs(outputs)), keys_of(outputs)
            changed = [*written, *changed_between(before, attributes.snapshot(is_small))]
            is_repeatable = not twice or bool(changed) or _repeats(stand_in, call, outputs)
    except ModelFailure as error:
        if not set_elsewhere:
            raise
        raise _set_elsewhere(set_elsewhere[0]) from error
    return DryRun(
        call, outputs, keys, log, changed, set_elsewhere, bool(stand_in.adapted_steps), bool(functions), is_repeatable
    )


def _repeats(stand_in: StandIn, call: Call, outputs: object) -> bool:
    with tolerated("the model is good for one call only", Exception):
        return agree(tensors_in(flatten_outputs(stand_in.run(*copy_inputs(call)))), tensors_in(outputs))
    return True


def run_example(request: Request) -> DryRun:
    """Dry-run the user's example. Refuse a model whose result also depends on chance or on earlier calls."""
    before, seeks_state = state_of_python_and_numpy(), request.options.expose_state is None
    first = run_once(request, (request.args, request.kwargs), twice=seeks_state)
    may_draw = state_of_python_and_numpy() != before or _holds(request.model, _GENERATORS)
    if may_draw and not _is_repeatable(request, first.call, _TOSSES):
        raise ExportError(
            "The model's result depends on Python's or NumPy's random numbers, and a file would hold one draw. "
            "Call model.eval(), use torch.rand and the like, or pass the random values in as an input."
        )
    if seeks_state and _holds(request.model, (Iterator,)) and not _is_repeatable(request, first.call, _TOSSES):
        raise not_repeatable()
    may_have_state = seeks_state and (first.changed or not first.is_repeatable)
    return dataclasses.replace(first, is_repeatable=not may_have_state or _is_stateless(request, first))


def dry_run_if_possible(request: Request) -> DryRun | None:
    """Run a float model's example. PyTorch also exports one that cannot run here, as without a CPU kernel."""
    tensors = tensors_in((request.args, request.kwargs, [*request.model.parameters(), *request.model.buffers()]))
    if not any(tensor.is_meta or is_traced(tensor) or nn.parameter.is_lazy(tensor) for tensor in tensors):
        with tolerated("a float model cannot be run", ModelFailure):
            return run_example(request)
    return None


def _holds(model: object, kinds: tuple[type, ...]) -> bool:
    modules = list(model.modules()) if isinstance(model, nn.Module) else []
    tables = (*map(vars, modules), *variables_of(modules).values())
    return any(isinstance(value, kinds) for table in tables for value in table.values())


def _is_repeatable(request: Request, call: Call, times: int) -> bool:
    """Tell whether calls agree. PyTorch's own random operators do not count, since the file has them too."""

    def run() -> Sequence[object]:
        with Runner.of(request).standing_in() as stand_in:
            return outputs_with_same_noise(stand_in, call)

    first = run()
    return all(agree(run(), first) for _ in range(times - 1))


def _is_stateless(request: Request, first: DryRun) -> bool:
    """Refuse state that has a name. An attribute that settles is a cache, and one that no result needs is a log."""
    with tolerated("the model is good for one call only", ModelFailure):
        streams = Streams(request, is_small)
        names, differs = streams.remembered(), not agree(streams.long[-1].outputs, streams.short.outputs)
        if differs and not _is_repeatable(request, first.call, 2):
            return False
        if differs:
            names = names or streams.lasting() or streams.changed or first.changed
        if names:
            name = min(names, key=lambda name: not tensors_in(streams.long[-1].attributes.get(name)))
            raise changing_state(name, name.rpartition(".")[0])
        return not differs
    return True


def not_repeatable() -> ExportError:
    return ExportError(
        "The model gives another result each time that it is called. If it has a random generator of its own, pass "
        f"the random values in as an input. If it keeps state, keep that in a tensor attribute. {EXPOSE_IT}"
    )


def refuse_stale_reads(request: Request, dry_run: DryRun) -> None:
    """Refuse a model that reads through `self` what it sets through a global. It then fails without the old value."""
    for name in dry_run.set_elsewhere:
        path, _, attribute = name.rpartition(".")
        try:
            with Runner.of(request).standing_in() as stand_in:
                for module in (module for module, own in stand_in.paths.items() if own == path):
                    vars(module)[attribute] = object()  # Whatever computes with it fails.
                stand_in.run(*copy_inputs(dry_run.call))
        except ModelFailure as error:
            log_fallback("the model reads an attribute that it sets elsewhere")
            raise _set_elsewhere(name) from error


def _set_elsewhere(name: str) -> ExportError:
    return ExportError(
        f"The model sets '{name}' through a global or a helper object, which a trace does not see. "
        "Set it through `self` or a closure."
    )
