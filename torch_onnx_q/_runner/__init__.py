"""A `Runner` calls the user's model and leaves it as it was. Capture, verification and pretrained tasks all use it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from torch_onnx_q import _sources
from torch_onnx_q._arguments._request import Call, Request
from torch_onnx_q._arguments._state import State
from torch_onnx_q._errors import ExportError, ModelFailure, summarize
from torch_onnx_q._findings import Findings
from torch_onnx_q._stand_in._module_tree import StandIn
from torch_onnx_q._stand_in._restoring import restored
from torch_onnx_q._stand_in._write_guard import WriteGuard
from torch_onnx_q._tensor_tools._model_io import copy_inputs


class Runner:
    def __init__(self, model: object, evaluate: bool, state: State | None = None) -> None:
        """Prepare to run a model. With `evaluate` it runs as in eval mode, and with `state` a call may bring that."""
        self._model, self._evaluate, self._state = model, evaluate, state
        self.sources = _sources.of_model(model)
        self._guard = WriteGuard(model)

    @classmethod
    def of(cls, request: Request) -> Runner:
        return cls(request.model, request.evaluate, request.state)

    def run(self, call: Call) -> object:
        with self.standing_in() as stand_in:
            return stand_in.run(*copy_inputs(call))

    @contextlib.contextmanager
    def standing_in(
        self, *, interpret: bool = True, watches_writes: bool = True, assigned: list[str] | None = None
    ) -> Iterator[StandIn]:
        """Give a stand-in to run. An error in the block becomes a `ModelFailure`, with that error as its cause."""
        with self.protecting(watches_writes, assigned):
            stand_in = StandIn(
                self._model,
                self.sources,
                Findings(),
                tracing=False,
                evaluate=self._evaluate,
                interpret=interpret,
                state=self._state,
            )
            try:
                yield stand_in
            except ExportError:
                raise
            except Exception as error:
                raise ModelFailure(
                    f"The model itself fails on the example inputs. Check their shapes and types. {summarize(error)}",
                    module=stand_in.position.place_of(error).module,
                ) from error

    @contextlib.contextmanager
    def protecting(self, watches_writes: bool = True, assigned: list[str] | None = None) -> Iterator[None]:
        """Undo what a block does to the model. `assigned` then names the attributes that were set on the model itself.

        Watching for writes keeps PyTorch from its fast paths. Without it, what earlier runs wrote to is put back.
        """
        with restored(self._model, assigned), contextlib.ExitStack() as stack:
            stack.callback(self._guard.restore)
            if watches_writes:
                stack.enter_context(self._guard)
            yield
