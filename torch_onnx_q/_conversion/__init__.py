"""A `Conversion` has the steps from a model to an ONNX program. Export runs them all, and analysis the first two."""

import collections
import dataclasses
import traceback

import onnx_ir as ir
import torch
from torch import fx

from torch_onnx_q import _capture_strategies, _dispatching, _fx_passes, _ir_passes, _ops, _upstream
from torch_onnx_q._arguments import _dynamic_shapes
from torch_onnx_q._arguments._dynamic_shapes import AxisKind
from torch_onnx_q._arguments._graph_spec import Stage
from torch_onnx_q._arguments._request import Request
from torch_onnx_q._conversion import _pipelines
from torch_onnx_q._conversion._pipelines import Pipeline
from torch_onnx_q._dispatching._missing import MissingTranslation
from torch_onnx_q._errors import ExportError, summarize
from torch_onnx_q._findings import Findings
from torch_onnx_q._graph._fx_nodes import module_path, writes_in_place
from torch_onnx_q._graph._guards import Place
from torch_onnx_q._graph._program import Program
from torch_onnx_q._graph._sizes import Axes, FixedSize, fixed_size
from torch_onnx_q._inventory import _float_warnings
from torch_onnx_q._inventory._layers import Layer, find_layers
from torch_onnx_q._inventory._tensors import StoredTensor, find_tensors
from torch_onnx_q._model_state._exposing import with_state_as_inputs
from torch_onnx_q._options import Options
from torch_onnx_q._process import _memory
from torch_onnx_q._process._patches import in_onnx_export, size_1_stays_dynamic
from torch_onnx_q._text._log import log, log_fallback, logged_pass


class Conversion:
    """Each step leaves its results here, so that a report can show them whether or not the next one fails."""

    def __init__(self, request: Request) -> None:
        self.request, self.findings = request, Findings()
        self._pipeline: Pipeline | None = None
        self.exported: torch.export.ExportedProgram | None = None  # The latest form.
        self.program: torch.onnx.ONNXProgram | None = None
        self.attempts: list[_capture_strategies.Tried] = []
        self.lowered = _fx_passes.Lowered()
        self.missing: list[MissingTranslation] = []
        self.failed_call: MissingTranslation | None = None
        self.layers: list[Layer] = []
        self.tensors: list[StoredTensor] = []
        self.operators_before: collections.Counter[str] = collections.Counter()
        self.operators_after: collections.Counter[str] = collections.Counter()

    @property
    def pipeline(self) -> Pipeline:
        """Return the pipeline, which is known once the model is captured."""
        assert self._pipeline is not None
        return self._pipeline

    @property
    def _is_beside_a_decoder(self) -> bool:
        """Tell whether another graph of the folder is the one that quantization and options are meant for."""
        return self.request.spec is not None and self.request.spec.stage in (Stage.VISION, Stage.EMBEDDING)

    def capture(self) -> None:
        self.request = with_state_as_inputs(self.request)
        captured = _capture_strategies.capture(self.request, self.findings, self.attempts)
        self._pipeline, self.exported = _pipelines.choose(self.request, captured, self.findings), captured.program
        program = Program(self.exported)
        self.operators_before = _count_operators(program)
        log.debug("Captured %d nodes for the %s pipeline", self.operators_before.total(), type(self._pipeline).__name__)
        self.layers, self.tensors = find_layers(program, captured.decomposed_layers), find_tensors(program)
        _memory.count_garbage(size := sum(tensor.bytes for tensor in self.tensors))
        _memory.collect_now(size)  # The trace still holds each weight, and passes replace them.

    def decompose(self) -> None:
        request, pipeline, captured = self.request, self.pipeline, self.pipeline.captured
        opset = request.opset or _upstream.DEFAULT_OPSET
        self._registry = registry = _dispatching.build_registry(opset, pipeline.translations(), request.translations)
        inputs = _dynamic_shapes.tensor_inputs(captured.program)
        axes = Axes(inputs, request.axis_label)
        required = [
            place for place, axis_kind in request.dynamic_places().items() if axis_kind is not AxisKind.IF_POSSIBLE
        ]
        still_dynamic = [
            (position, axis) for position, axis in required if fixed_size(inputs[position].shape[axis]) is None
        ]
        table = _dispatching.decompositions(registry)
        expander = _fx_passes.Expander(registry, table, frozenset(request.translations), axes, self.findings)
        has_writes = any(map(writes_in_place, captured.program.graph.nodes))
        called = dict.fromkeys(node.target for node in captured.program.graph.nodes)
        # An example of size 1 must not make any pass take a dynamic axis for 1.
        with in_onnx_export(), torch.no_grad(), size_1_stays_dynamic():
            program = pipeline.decompose(expander)
            _dispatching.note_decompositions(called, program, registry, self.findings)
            self.lowered = pipeline.lower(program)
            with logged_pass("fall_back", program.operators):
                calls = captured.opaque_calls
                has_fallbacks, self.missing = _dispatching.fall_back(program, registry, calls, self.findings)
                if has_fallbacks:
                    expander.repair_all(program)
            pipeline.finish_program(program, has_fallbacks)
        self.exported = program.exported
        self.operators_after = _count_operators(program)
        try:
            axes.refuse_if_fixed(still_dynamic)
        except FixedSize as error:
            log_fallback("decomposition has fixed an axis")
            pipeline.on_fixed_axis(error)
        if has_fallbacks or has_writes:
            self._add_suspicions(find_layers(program, captured.decomposed_layers))
        self._warn_of_float_layers()

    def _add_suspicions(self, decomposed: list[Layer]) -> None:
        """Add the suspicions that show only after decomposition: in a custom operator's body, or in a write."""
        explained = {layer.module for layer in self.layers if layer.is_quantized or layer.suspicion}
        suspects = {layer.module: layer for layer in decomposed if layer.suspicion and layer.module not in explained}
        self.layers = [suspects.pop(layer.module, layer) for layer in self.layers] + list(suspects.values())

    def _warn_of_float_layers(self) -> None:
        suspicions = {layer.module: layer.suspicion for layer in reversed(self.layers) if layer.suspicion}
        for module, suspicion in reversed(suspicions.items()):
            self.findings.warn(suspicion.value, module or "(root)")
        if not (suspicions or self._is_beside_a_decoder or any(layer.is_quantized for layer in self.layers)):
            modules = [layer.module or "(root)" for layer in self.layers]
            _float_warnings.warn_of_configuration(self.request.model, modules, self.findings)

    def translate(self) -> None:
        request = self.request
        if self.missing:
            raise _dispatching.unsupported_error(self.missing)
        with in_onnx_export():
            program = self._translate_nodes()
        self.pipeline.refine(program, self.layers)
        _ir_passes.declare_fixed_axes(self._fixed_axes(), inputs := self._inputs_with_axes(program.model))
        output_names = _ir_passes.match_keys(program.model, self.pipeline.captured.output_keys, request.output_names)
        _ir_passes.name_values(program.model, request.input_names, output_names, self.findings)
        _ir_passes.name_axes(program, request.input_axes, request.output_axes, self.findings)
        if request.state is not None:
            _ir_passes.describe_state(program.model, request.state)
        self._write_checks(program.model, inputs)
        if not request.options.source_metadata:
            _ir_passes.remove_source(program.model, with_scopes=request.spec is not None)
        self.program = program
        self.pipeline.check(program.model)
        _float_warnings.warn_if_larger(request.model, sum(t.bytes for t in self.tensors), program.model, self.findings)
        if not self._is_beside_a_decoder:
            self._note_unused_options(program.model)

    def contents(self) -> _pipelines.Contents:
        """Return what the file should hold."""
        assert self.exported is not None
        return dataclasses.replace(self.pipeline.contents(self.exported), coarsened=self.lowered.coarsened_weights)

    def release_weights(self, saved: ir.Model) -> None:
        """Drop the weights, so that the program reads them from the file that it was saved to."""
        assert self.exported is not None and self.program is not None
        for name, value in self.program.model.graph.initializers.items():
            if name in saved.graph.initializers:  # It has lost the constants that only other CPUs need.
                value.const_value = saved.graph.initializers[name].const_value
        self.exported.constants.clear()
        _memory.collect_now(sum(tensor.bytes for tensor in self.tensors))

    def _tensor_inputs(self) -> list[torch.Tensor]:
        assert self.exported is not None
        return _dynamic_shapes.tensor_inputs(self.exported)

    def _inputs_with_axes(self, model: ir.Model) -> dict[int, ir.Value]:
        """Return the file's inputs by their positions among the tensors. Numbers may be inputs too."""
        positions = (position for position, tensor in enumerate(self._tensor_inputs()) if tensor.dim())
        return dict(zip(positions, (value for value in model.graph.inputs if value.shape)))

    def _fixed_axes(self) -> dict[Place, int]:
        fixed = {
            (position, axis): fixed_size(size)
            for position, tensor in enumerate(self._tensor_inputs())
            for axis, size in enumerate(tensor.shape)
            if not isinstance(size, int)
        }
        return {place: size for place, size in fixed.items() if size is not None}

    def _write_checks(self, model: ir.Model, inputs: dict[int, ir.Value]) -> None:
        """Make the file stop where it would be wrong, and tell the user where that is."""
        guards = self.pipeline.captured.guards
        conditions = {guard: guard.describe(lambda position: str(inputs[position].name)) for guard in guards}
        limits = {
            guard: f"unless {condition}, because {guard.cause.reason}. {guard.cause.advice}"
            + (guard.line and f"\nAt {guard.line}")
            for guard, condition in conditions.items()
        }
        checked_values = _ir_passes.checked_values(model)
        if not (conditions or checked_values):
            return
        can = self.pipeline.target.capabilities
        by_reshaping = can.stops_on_reshapes and not conditions and _ir_passes.can_check_by_reshaping(model)
        if not (can.stops_on_checks or by_reshaping):
            when = next(iter(limits.values())) if conditions else f"on some inputs: {checked_values[0]}."
            raise ExportError(
                f"The runtime of the target '{self.request.options.target}' does not stop at a check, so the file "
                f"would be wrong {when}\nExport with static axes, change that step, or choose another target."
            )
        for guard, sentence in limits.items():
            tell = self.findings.note if guard.only_rules_out_0 or guard.is_implied else self.findings.warn
            tell(f"The file stops with an error {sentence}", guard.module)
        messages = {guard: f"it needs {condition}" for guard, condition in conditions.items()}
        _ir_passes.write_checks(model, messages, inputs, by_reshaping, can.has_float64)
        _ir_passes.make_names_unique(model)

    def _note_unused_options(self, model: ir.Model) -> None:
        options, used = self.request.options, {"source_metadata", *self.lowered.options_used}
        if options.expose_state is False or self.request.state is not None:
            used.add("expose_state")
        if self.pipeline.is_shaped_by_target(model):
            used.add("target")
        for name, value in vars(options).items():
            if value != getattr(Options(), name) and name not in used:
                reason = (
                    "no attribute kept changing" if name == "expose_state" else "it applies to no layer of this model"
                )
                self.findings.note(f"The option {name}={value!r} had no effect: {reason}.")
        for name in self.request.ignored:
            self.findings.note(f"The argument {name} had no effect on this export.")

    def _translate_nodes(self) -> torch.onnx.ONNXProgram:
        assert self.exported is not None
        try:
            return _upstream.translate_program(self.exported, registry=self._registry)
        except Exception as error:
            node = _node_in_traceback(error, self.exported.graph)
            cause = summarize(error, innermost=True)
            reason = f"Its translation failed. Replace it through custom_translation_table. {cause}"
            self.failed_call = None if node is None else _dispatching.missing_translation_of(node, reason)
            raise ExportError(
                reason,
                operator="" if node is None else str(node.target),
                module=None if node is None else module_path(node),
            ) from error


def _node_in_traceback(error: BaseException, graph: fx.Graph) -> fx.Node | None:
    """Return the node that PyTorch's exporter was translating, which its frames still hold."""
    variables = (value for frame, _ in traceback.walk_tb(error.__traceback__) for value in frame.f_locals.values())
    return next((value for value in variables if isinstance(value, fx.Node) and value.graph is graph), None)


def _count_operators(program: Program) -> collections.Counter[str]:
    return collections.Counter(name for name in program.operators() if name != str(_ops.checkpoint))
