"""The tracer traces a stand-in with torch.export, under our mode."""

import contextlib
import dataclasses
import functools
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from torch_onnx_q import _custom_quantizers, _ops, _sources, _upstream
from torch_onnx_q._arguments._caches import mask_with_length
from torch_onnx_q._arguments._graph_spec import Stage
from torch_onnx_q._arguments._request import Request
from torch_onnx_q._arguments._signatures import signature_for, with_signature
from torch_onnx_q._calls._log import CallLog
from torch_onnx_q._errors import ExportError, summarize
from torch_onnx_q._findings import Findings
from torch_onnx_q._graph._fx_nodes import SYMBOLS, example_size, tensors_in
from torch_onnx_q._graph._guards import Cause, Guard
from torch_onnx_q._graph._input_sizes import InputSizes
from torch_onnx_q._graph._sizes import Axes, FixedSize, fixed_axis, fixed_size
from torch_onnx_q._graph._source_lines import failing_frame, failing_line, innermost_line
from torch_onnx_q._ops._opaque_call import OpaqueCall
from torch_onnx_q._process import _memory, _patches
from torch_onnx_q._recording import _values
from torch_onnx_q._recording._packed import Packed, weight_name
from torch_onnx_q._recording._picture_sizes import PictureSizes
from torch_onnx_q._recording._trace import Trace, current
from torch_onnx_q._stand_in._devices import on_cpu
from torch_onnx_q._stand_in._module_tree import Hidden, StandIn
from torch_onnx_q._tensor_tools._kinds import is_packed_object, is_quantized_tensor
from torch_onnx_q._tensor_tools._model_io import flatten_outputs
from torch_onnx_q._tensor_tools._nesting import map_leaves
from torch_onnx_q._text._log import log_fallback
from torch_onnx_q._text._paths import qualified
from torch_onnx_q._tracer import _autograd_functions, _shortcuts
from torch_onnx_q._tracer._builtins import Namespace, stand_ins_for
from torch_onnx_q._tracer._examples import Example
from torch_onnx_q._tracer._finishing import finish
from torch_onnx_q._tracer._forks import Forks
from torch_onnx_q._tracer._mode import CaptureMode
from torch_onnx_q._tracer._quantized_io import describe_traced, tag_input

pytree = _upstream.pytree


@dataclasses.dataclass
class Captured:
    program: torch.export.ExportedProgram
    is_stock: bool = False  # A float model, as PyTorch's exporter captures it.
    # Of quantized inputs and outputs, by position among the tensors: scale, zero point and so on.
    input_params: dict[int, dict[str, Any]] = dataclasses.field(default_factory=dict)
    output_params: dict[int, dict[str, Any]] = dataclasses.field(default_factory=dict)
    opaque_calls: list[OpaqueCall] = dataclasses.field(default_factory=list)
    saturating_weights: frozenset[str] = frozenset()
    decomposed_layers: frozenset[str] = frozenset()
    recognised_layers: int = 0  # Those whose weight is quantized in plain arithmetic.
    guards: Sequence[Guard] = ()
    output_keys: Sequence[str | None] = ()  # Of outputs that the model returns in a dict.
    observing: Sequence[str] = ()  # The modules whose observers are still on.
    log: CallLog | None = None  # Of our own trace.
    adapted: frozenset[str] = frozenset()  # The modules that a source traces in its own way.
    # For another attempt: the globals of each module that has made a number of a size, and their stand-ins.
    wanted_builtins: Sequence[tuple[Namespace, Namespace]] = ()


@dataclasses.dataclass(frozen=True)
class Settings:
    """`Settings` say how to trace."""

    builtins: Sequence[tuple[Namespace, Namespace]] = ()  # Stand-ins for `len`, `int` and `float`.
    assumes: bool = False  # Whether the example decides branches on integer inputs, with a check in the file.
    squeezes_at_run_time: bool = False
    hides_tracing: bool = False  # From a model that asks.
    forks: Callable[[Guard], bool] | None = None  # Whether a branch on sizes gets both sides, in the place of a guard.


def depends_on_values(error: Exception) -> bool:
    return isinstance(error, (GuardOnDataDependentSymNode, _upstream.DataDependentOutput))


class _Escape(BaseException):
    """This carries a failure past torch.export, which would print the whole unfinished graph, even if we recover."""


class Tracer:
    def __init__(self, request: Request, example: Example, settings: Settings, findings: Findings) -> None:
        self._settings = settings
        self._forks: Forks | None = None
        self._adapted: set[str] = set()
        self._sources = _sources.of_model(request.model)
        self._stand_in = StandIn(
            request.model, self._sources, findings, tracing=True, evaluate=request.evaluate, state=request.state
        )
        self._request, self._example, self._findings = request, example, findings
        self._real = [
            (module, table, name, tensor, qualified(path, name))
            for module, path in self._stand_in.paths.items()
            for table in ("_parameters", "_buffers")
            for name, tensor in vars(module)[table].items()
            if tensor is not None
        ]
        self.mode: CaptureMode | None = None
        self._has_fixed_an_axis = False
        # For a second try: the globals of each module that has made a number of a size, and their stand-ins.
        self.wanted_builtins: dict[int, tuple[Namespace, Namespace]] = {}
        self._quantized_inputs: dict[int, Tensor] = {}
        self._assumable: dict[int, Tensor] | None = None
        self._output_params: dict[int, dict[str, Any]] = {}

    def trace(self) -> Captured:
        args, kwargs = pytree.tree_map(on_cpu, (self._example.args, self._example.kwargs))
        examples = enumerate(tensors_in((args, kwargs)))
        integers = {n: t for n, t in examples if not (t.is_floating_point() or is_quantized_tensor(t))}
        self._assumable = integers if self._settings.assumes else None
        self._quantized_inputs = {n: t for n, t in enumerate(tensors_in((args, kwargs))) if is_quantized_tensor(t)}
        if self._quantized_inputs:
            args, kwargs = pytree.tree_map_only(is_quantized_tensor, lambda t: t.int_repr(), (args, kwargs))
        self._replace_methods()
        root = self._stand_in.root
        vars(root)["_call_impl"] = self._run
        if self._request.state is not None:
            vars(root)["forward"] = with_signature(root.forward, signature_for(root, args, kwargs))
        try:
            with contextlib.ExitStack() as stack:
                for source in self._sources:
                    stack.enter_context(source.while_tracing())
                program = self._export(root, args, kwargs, self._request.dynamic_shapes)
        except _Escape as escape:
            error = escape.args[0]
            raise error from error.__cause__
        finally:
            vars(root).pop("_call_impl", None)
        assert self.mode is not None
        _shortcuts.write_code_on_demand(program)
        finished = finish(program, self.mode.trace, self._stand_in)
        self.mode.trace.size_decisions.note_copies(finished.graph)
        guards = self.mode.trace.size_decisions.guards(self._sizes)
        recognised, found = _custom_quantizers.recognise(finished, self.mode.trace.has_read_modules)
        return Captured(
            recognised,
            recognised_layers=found,
            guards=guards,
            observing=[*self._stand_in.observing, *self.mode.trace.observing],
            log=self.mode.trace.log,
            adapted=frozenset(self._adapted),
            wanted_builtins=list(self.wanted_builtins.values()),
            input_params={
                position: _sources.of_quantized_values().describe(tensor)
                for position, tensor in self._quantized_inputs.items()
            },
            output_params=self._output_params,
            opaque_calls=self.mode.trace.opaque_calls,
            saturating_weights=frozenset(self.mode.trace.saturating_weights),
            decomposed_layers=frozenset(self.mode.trace.decomposed_layers),
        )

    def explain(self, error: Exception) -> ExportError:
        """Turn an error of `trace` into one for the user."""
        if self.mode is not None and self.mode.trace.first_refusal is not None:
            return self.mode.trace.first_refusal
        advice = ""
        if depends_on_values(error):
            advice = " Its control flow or shapes depend on tensor values: use torch.where, or script that part."
        elif self._has_fixed_an_axis:
            advice = " The model fixes an axis that was declared dynamic: make that axis static."
        module, operator, source = self._stand_in.position.place_of(error)
        line = f"\nAt {innermost_line(source)}" if source else failing_line(error)
        reason = f"torch.export could not trace the model.{advice} {summarize(error)}{line}"
        if self._request.spec is not None:  # Its code is not the user's to change.
            reason = f"This architecture cannot be traced. Pass a wrapper of your own to export(). {summarize(error)}"
        return ExportError(reason, operator=operator, module=module)

    def _replace_methods(self) -> None:
        by_class = {kind: methods for source in self._sources for kind, methods in source.methods.items()}
        for module, original in self._stand_in.originals.items():
            if any(source.reads(original) for source in self._sources):
                self._adapted.add(self._stand_in.paths[module])
            for kind in type(module).__mro__:
                for name, method in by_class.get(f"{kind.__module__}.{kind.__name__}", {}).items():
                    if getattr(type(module), name) is getattr(kind, name):  # A user's override stays.
                        vars(module)[name] = functools.partial(method, module, original)
                        self._adapted.add(self._stand_in.paths[module])

    def _export(
        self,
        root: nn.Module,
        args: tuple[object, ...],
        kwargs: dict[str, object],
        dynamic_shapes: dict[str, object] | list[object],
    ) -> torch.export.ExportedProgram:
        export = functools.partial(torch.export.export, root, args, kwargs, strict=False)
        export = functools.partial(export, prefer_deferred_runtime_asserts_over_guards=True)
        size_1 = _patches.size_1_stays_dynamic(self._example.keeps_size_1_dynamic)
        with torch.no_grad(), size_1, _patches.without_stack_traces(), _patches.less_bookkeeping():
            try:
                return export(dynamic_shapes=dynamic_shapes)
            except _upstream.UserError as error:
                try:  # As PyTorch's exporter does: accept the ranges that the model turned out to need.
                    refine = torch.export.dynamic_shapes.refine_dynamic_shapes_from_suggested_fixes
                    refined = refine(error.msg, dynamic_shapes)
                except Exception:
                    raise error from None
                log_fallback("the declared ranges are narrowed")
                return export(dynamic_shapes=refined)

    def _run(self, *args: object, **kwargs: object) -> Any:
        stand_in = self._stand_in
        stand_in.position.forget_calls()
        inputs = tensors_in((args, kwargs))
        _assume_mask_covers_cache(args, kwargs)
        axes = Axes(inputs, self._request.axis_label, self._example.enlarged)
        trace = Trace(stand_in.position, self._findings, frozenset(self._request.translations), axes)
        trace.squeezes_at_run_time = self._settings.squeezes_at_run_time
        trace.general_side = _sources.general_side
        trace.size_decisions.on_read = self._on_read
        self._sizes = InputSizes(inputs)
        if self._sizes.example:
            _shortcuts.remember_layouts(inputs[0])
        if self._settings.forks is not None:
            self._forks = Forks(stand_in.position, self._sizes, self._settings.forks)
            stand_in.call_module, trace.wants_both_sides = self._forks.call, self._forks.is_wanted
        self.mode = CaptureMode(trace)
        with trace.active():
            for module, table, name, real, path in self._real:
                trace.set_value(vars(module)[table][name], real)
                trace.names.setdefault(real, path)
            _memory.release_later(inputs)
            for position, example in self._quantized_inputs.items():
                tag_input(inputs[position], example)
            if self._assumable is not None:
                trace.allow_assuming([(inputs[position], example) for position, example in self._assumable.items()])
            if self._request.spec is not None and self._request.spec.stage is Stage.VISION:
                self.mode.picture_sizes = PictureSizes(trace, list(zip(inputs, tensors_in(self._example.args))))
                trace.size_decisions.on_unknown = self.mode.picture_sizes.answer
            try:
                for hidden in stand_in.hidden:
                    vars(hidden.owner)[hidden.name] = _reveal(trace, hidden)
                trace.log.start(inputs, stand_in.attributes.all())
                opset = self._request.opset or _upstream.DEFAULT_OPSET
                functions = _autograd_functions.intercepted(opset if self._request.uses_symbolics else None)
                flags = _patches.as_if_not_traced() if self._settings.hides_tracing else contextlib.nullcontext()
                call = functools.partial(stand_in.call_module, _upstream.call_module, stand_in.root)
                with self.mode, stand_in.position.at(""), trace.size_decisions.watching(), functions, flags:
                    outputs = stand_in.with_state(call, args, kwargs)
                trace.log.finish(outputs)
                if self.mode.picture_sizes is not None:
                    self.mode.picture_sizes.add_checks()
                axes.refuse_if_fixed(self._example.must_stay_dynamic)
            except Exception as error:
                if depends_on_values(error) and (found := failing_frame(error)):
                    self._want_builtins(found[0])
                if trace.first_refusal is not None and (
                    isinstance(error, FixedSize) or not isinstance(error, ExportError)
                ):
                    raise _Escape(trace.first_refusal) from None
                if not isinstance(error, _upstream.UserError):
                    raise _Escape(error) from None
                raise
            finally:
                for hidden in stand_in.hidden:
                    vars(hidden.owner).pop(hidden.name, None)
            outputs = self._leave(trace, outputs)
        declared = (inputs[position].shape[axis] for position, axis in self._request.dynamic_places())
        self._has_fixed_an_axis = any(fixed_size(size) is not None for size in declared)
        self._has_fixed_an_axis |= any(guard.cause is Cause.CALL for guard in trace.size_decisions.guards(self._sizes))
        return outputs

    def _on_read(self, node: SymNode, frame: types.FrameType | None) -> bool | None:
        if frame is None:  # TorchScript has its own branches, and no built-ins.
            return None
        if node.pytype is not bool:
            self._want_builtins(frame)
            if node.expr.is_Symbol and node.hint == 1:  # PyTorch overlooks at this size that it fixes the axis.
                raise fixed_axis(current().axes.label([node.expr]))
            return None
        if node.hint is None:
            return _sources.general_side(frame.f_code.co_filename)
        if node.expr.free_symbols and (side := _sources.general_branch(frame.f_code)) is not None:
            return side
        return None if self._forks is None else self._forks.answer(node)

    def _want_builtins(self, frame: types.FrameType) -> None:
        if stand_ins := stand_ins_for(frame):
            self.wanted_builtins.setdefault(id(frame.f_globals), (frame.f_globals, {}))[1].update(stand_ins)

    def _leave(self, trace: Trace, outputs: object) -> Any:
        outputs = pytree.tree_map(self.mode.enter, flatten_outputs(outputs))  # type: ignore[union-attr]
        outputs = pytree.tree_map_only((int, float, *SYMBOLS), _values.scalar_tensor, outputs)
        self._output_params = {}
        for position, tensor in enumerate(tensors_in(outputs)):
            if (parameters := _values.params_of(tensor)) is not None:
                self._output_params[position] = describe_traced(trace, parameters)
        if not trace.violations:
            return outputs
        is_violated = torch.cat(trace.violations).any()
        message = "a branch on the values of a tensor takes another side than it did for the example"
        return pytree.tree_map_only(Tensor, lambda output: _ops.stop_if(output, is_violated, message), outputs)


def _assume_mask_covers_cache(args: Sequence[object], kwargs: Mapping[str, object]) -> None:
    """Assume that the mask covers the cache. transformers would pad a shorter one, in a branch on its size."""
    if (found := mask_with_length(args, kwargs)) is not None:
        mask, length = found
        if example_size(mask.shape[1]) == example_size(length):
            _upstream.assume(mask.shape[1] == length)


def _reveal(trace: Trace, hidden: Hidden) -> object:
    def reveal(leaf: object) -> object:
        if is_packed_object(leaf):
            return Packed.of(cast("torch.ScriptObject", leaf), weight_name(hidden.path))
        if isinstance(leaf, Tensor):
            trace.names.setdefault(leaf, hidden.path)
            if hidden.is_setting:
                trace.settings[leaf] = True
        return leaf

    return map_leaves(reveal, hidden.value)
