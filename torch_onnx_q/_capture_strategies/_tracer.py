"""Traces a stand-in with torch.export, under our mode."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import torch
from torch import Tensor, nn

from torch_onnx_q import _upstream
from torch_onnx_q._arguments._request import Request
from torch_onnx_q._capture_strategies import _calls, _functions, _size_decisions, _values
from torch_onnx_q._capture_strategies._detection import is_fake_quantizer
from torch_onnx_q._capture_strategies._ends import describe, describe_traced, flatten_outputs, tag_like
from torch_onnx_q._capture_strategies._examples import Example
from torch_onnx_q._capture_strategies._finishing import finish
from torch_onnx_q._capture_strategies._mode import CaptureMode
from torch_onnx_q._capture_strategies._opaque import OpaqueCall
from torch_onnx_q._capture_strategies._operators import MODULE_METHODS
from torch_onnx_q._capture_strategies._packed import Packed, is_packed_object, weight_name
from torch_onnx_q._capture_strategies._stand_in import StandIn
from torch_onnx_q._capture_strategies._trace import Trace
from torch_onnx_q._errors import ExportError
from torch_onnx_q._findings import Findings
from torch_onnx_q._graph._fx_nodes import SYMBOLS, tensors_in
from torch_onnx_q._graph._sizes import Axes
from torch_onnx_q._graph._weights import qualified
from torch_onnx_q._process import _memory
from torch_onnx_q._process._isolation import switched_on

pytree = _upstream.pytree


@dataclasses.dataclass
class Captured:
    program: torch.export.ExportedProgram
    stock: bool = False  # A float model, as PyTorch's exporter captures it.
    # Of quantized inputs and outputs, by position among the tensors: scale, zero point and so on.
    input_params: dict[int, dict[str, Any]] = dataclasses.field(default_factory=dict)
    output_params: dict[int, dict[str, Any]] = dataclasses.field(default_factory=dict)
    opaque_calls: list[OpaqueCall] = dataclasses.field(default_factory=list)
    saturating_weights: frozenset[str] = frozenset()
    decomposed_layers: frozenset[str] = frozenset()


def depends_on_values(error: Exception) -> bool:
    return "DataDependent" in type(error).__name__


class _Escape(BaseException):
    """Carries a failure past torch.export, which would print the whole unfinished graph, even if we then recover."""


class Tracer:
    def __init__(self, request: Request, example: Example, findings: Findings) -> None:
        self._stand_in = StandIn(request.model, findings, tracing=True, evaluate=request.evaluate)
        self._request, self._example, self._findings = request, example, findings
        self._real = [
            (module, table, name, tensor, qualified(path, name))
            for module, path in self._stand_in.paths.items()
            for table in ("_parameters", "_buffers")
            for name, tensor in vars(module)[table].items()
            if tensor is not None
        ]
        self.mode: CaptureMode | None = None
        self._quantized_inputs: dict[int, Tensor] = {}
        self._assumable: dict[int, Tensor] | None = None
        self._output_params: dict[int, dict[str, Any]] = {}

    def trace(self, assuming: bool) -> Captured:
        """`assuming` decides branches on masks and other integer inputs by the example, with a check in the file."""
        args, kwargs = self._example.args, self._example.kwargs
        examples = enumerate(tensors_in((args, kwargs)))
        integers = {n: t for n, t in examples if not (t.is_floating_point() or t.is_quantized)}
        self._assumable = integers if assuming else None
        self._quantized_inputs = {n: t for n, t in enumerate(tensors_in((args, kwargs))) if t.is_quantized}
        if self._quantized_inputs:
            args, kwargs = pytree.tree_map_only(Tensor, lambda t: t.int_repr() if t.is_quantized else t, (args, kwargs))
        for module, original in self._stand_in.originals.items():
            for kind in type(module).__mro__:
                for name, method in MODULE_METHODS.get(f"{kind.__module__}.{kind.__name__}", {}).items():
                    if getattr(type(module), name) is getattr(kind, name):
                        vars(module)[name] = functools.partial(method, module, original)
        root = self._stand_in.root
        vars(root)["_call_impl"] = self._run
        try:
            program = self._export(root, args, kwargs, self._request.dynamic_shapes)
        except _Escape as escape:
            error = escape.args[0]
            raise error from error.__cause__
        finally:
            del vars(root)["_call_impl"]
        assert self.mode is not None
        return Captured(
            finish(program, self.mode.trace, self._stand_in),
            input_params={position: describe(tensor) for position, tensor in self._quantized_inputs.items()},
            output_params=self._output_params,
            opaque_calls=self.mode.trace.opaque_calls,
            saturating_weights=frozenset(self.mode.trace.saturating_weights),
            decomposed_layers=frozenset(self.mode.trace.decomposed_layers),
        )

    def _export(
        self,
        root: nn.Module,
        args: tuple[object, ...],
        kwargs: dict[str, object],
        dynamic_shapes: dict[str, object] | list[object],
    ) -> torch.export.ExportedProgram:
        export = functools.partial(torch.export.export, root, args, kwargs, strict=False)
        export = functools.partial(export, prefer_deferred_runtime_asserts_over_guards=True)
        no_stack_traces = switched_on(_upstream.fx_config, "do_not_emit_stack_traces")
        size_1 = _upstream.shape_config.patch(backed_size_oblivious=self._example.keeps_size_1_open)
        with torch.no_grad(), size_1, no_stack_traces:
            try:
                return export(dynamic_shapes=dynamic_shapes)
            except _upstream.UserError as error:
                try:  # As PyTorch's exporter does: accept the ranges that the model turned out to need.
                    refine = torch.export.dynamic_shapes.refine_dynamic_shapes_from_suggested_fixes
                    refined = refine(error.msg, dynamic_shapes)
                except Exception:
                    raise error from None
                return export(dynamic_shapes=refined)

    def _run(self, *args: Any, **kwargs: Any) -> Any:
        stand_in = self._stand_in
        stand_in.position.forget_calls()
        inputs = tensors_in((args, kwargs))
        axes = Axes(inputs, self._request.axis_label, self._example.enlarged)
        trace = Trace(stand_in.position, self._findings, frozenset(self._request.translations), axes)
        self.mode = CaptureMode(trace)
        with trace.active():
            for module, table, name, real, path in self._real:
                trace.know(vars(module)[table][name], real)
                trace.names.setdefault(id(real), path)
            _memory.release_later(inputs)
            for position, example in self._quantized_inputs.items():
                tag_like(inputs[position], example)
            if self._assumable is not None:
                trace.allow_assuming([(inputs[position], example) for position, example in self._assumable.items()])
            try:
                for owner, name, value, path in stand_in.hidden:
                    vars(owner)[name] = _reveal(trace, value, path, is_fake_quantizer(stand_in.originals[owner]))
                opset = self._request.opset or _upstream.DEFAULT_OPSET
                functions = _functions.intercepted(opset if self._request.uses_symbolics else None)
                with self.mode, stand_in.position.at(""), _size_decisions.watched(trace, inputs), functions:
                    outputs = nn.Module._call_impl(stand_in.root, *args, **kwargs)
                axes.refuse_if_fixed(self._example.must_stay_open)
            except Exception as error:
                if isinstance(error, ExportError) or depends_on_values(error):
                    raise _Escape(error) from None
                raise
            finally:
                for owner, name, _, _ in stand_in.hidden:
                    vars(owner).pop(name, None)
            return self._leave(trace, outputs)

    def _leave(self, trace: Trace, outputs: Any) -> Any:
        outputs = pytree.tree_map(self.mode.enter, flatten_outputs(outputs))  # type: ignore[union-attr]
        outputs = pytree.tree_map_only((int, float, *SYMBOLS), _values.scalar_tensor, outputs)
        self._output_params = {}
        for position, tensor in enumerate(tensors_in(outputs)):
            if (parameters := _values.params_of(tensor)) is not None:
                self._output_params[position] = describe_traced(trace, parameters)
        if not trace.violations:
            return outputs
        # ONNX has no assertion. Reading row 1 of a tensor with one row is an error, which OpenVINO overlooks.
        row = torch.cat(trace.violations).any().long().reshape(1)
        return pytree.tree_map_only(Tensor, lambda output: output[None].index_select(0, row)[0], outputs)


def _reveal(trace: Trace, value: Any, path: str, is_setting: bool) -> Any:
    def reveal(leaf: Any) -> Any:
        if is_packed_object(leaf):
            return trace.memo.setdefault(("packed", id(leaf)), Packed(leaf, weight_name(path)))
        if isinstance(leaf, Tensor):
            trace.names.setdefault(id(leaf), path)
            trace.settings.update([id(leaf)] if is_setting else [])
        return leaf

    return _calls.map_leaves(reveal, value)
