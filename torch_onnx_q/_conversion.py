"""The steps from a model to an ONNX program. Export runs them all, and analysis the first two."""

from __future__ import annotations

import collections
import re

import onnx_ir as ir
import torch

from torch_onnx_q import _capture_strategies, _dispatching, _fx_passes, _ir_passes, _ops, _upstream
from torch_onnx_q._arguments import _dynamic_shapes
from torch_onnx_q._arguments._dynamic_shapes import Openness
from torch_onnx_q._arguments._request import Request
from torch_onnx_q._errors import ExportError, summarize
from torch_onnx_q._findings import Findings, Gap
from torch_onnx_q._graph._fx_nodes import module_path, writes_in_place
from torch_onnx_q._graph._onnx_graph import RUNTIME_DOMAIN
from torch_onnx_q._graph._program import Program
from torch_onnx_q._graph._sizes import Axes, FixedSize, fixed_size
from torch_onnx_q._inspection import _suspicions
from torch_onnx_q._inspection._schemes import UNPACKED, Layer, StoredTensor, find_layers, find_tensors
from torch_onnx_q._options import Options
from torch_onnx_q._process import _memory
from torch_onnx_q._process._isolation import in_onnx_export
from torch_onnx_q._torchlib import TRANSLATIONS


class Conversion:
    """Each step leaves its results here, so that a report can show them whether or not the next one fails."""

    def __init__(self, request: Request) -> None:
        self.request, self.findings = request, Findings()
        self.captured: _capture_strategies.Captured | None = None
        self.exported: torch.export.ExportedProgram | None = None  # The latest form.
        self.program: torch.onnx.ONNXProgram | None = None
        self.failed_call: Gap | None = None
        self.layers: list[Layer] = []
        self.tensors: list[StoredTensor] = []
        self.operators_before: collections.Counter[str] = collections.Counter()
        self.operators_after: collections.Counter[str] = collections.Counter()

    def capture(self) -> None:
        self.captured = _capture_strategies.capture(self.request, self.findings)
        self.exported = self.captured.program
        self.operators_before = _count_operators(self.exported)
        program = Program(self.exported)
        self.layers, self.tensors = find_layers(program, self.captured.decomposed_layers), find_tensors(program)
        _memory.count_garbage(sum(tensor.bytes for tensor in self.tensors))

    def decompose(self) -> None:
        request, captured = self.request, self.captured
        assert captured is not None
        ours = {**TRANSLATIONS, _ops.opaque: _dispatching.translate_opaque(captured.opaque_calls, request.translations)}
        opset = request.opset or _upstream.DEFAULT_OPSET
        self._registry = registry = _dispatching.build_registry(
            opset, {} if captured.stock else ours, request.translations
        )
        inputs = _dynamic_shapes.tensor_inputs(captured.program)
        axes = Axes(inputs, request.axis_label)
        required = [place for place, openness in request.open_axes().items() if openness is not Openness.IF_POSSIBLE]
        still_open = [
            (position, axis) for position, axis in required if fixed_size(inputs[position].shape[axis]) is None
        ]
        table = _dispatching.decompositions(registry)
        expander = _fx_passes.Expander(registry, table, frozenset(request.translations), axes, self.findings)
        has_writes = any(map(writes_in_place, captured.program.graph.nodes))
        # An example of size 1 must not make any pass take a dynamic axis for 1.
        with in_onnx_export(), torch.no_grad(), _upstream.shape_config.patch(backed_size_oblivious=True):
            if captured.stock:
                program = _fx_passes.decompose_as_stock(captured.program, expander)
            else:
                _ir_passes.check_requested(request.opset)
                program = _fx_passes.decompose(captured.program, expander)
                self._warn_of_state(program)
            _dispatching.note_decompositions(self.operators_before, program, registry, self.findings)
            if not captured.stock:
                translated, saturating = frozenset(request.translations), captured.saturating_weights
                _fx_passes.lower(_fx_passes.Context(program, request.options, self.findings, translated, saturating))
            if has_fallbacks := _dispatching.fall_back(program, registry, captured.opaque_calls, self.findings):
                expander.repair_all(program)
            if has_fallbacks or not captured.stock:
                _fx_passes.promote_types(program)
                program.finish()
        self.exported = program.exported
        self.operators_after = _count_operators(self.exported)
        try:
            axes.refuse_if_fixed(still_open)
        except FixedSize as error:
            if not captured.stock:
                raise
            self.findings.warn(f"{error.reason} The file has that axis fixed.")
        if has_fallbacks or has_writes:
            self._add_suspicions(find_layers(program, captured.decomposed_layers))
        self._warn_of_float_layers(self.layers)

    def _add_suspicions(self, decomposed: list[Layer]) -> None:
        """What a custom operator's body computes, and what is written into a tensor, shows only after decomposition."""
        explained = {layer.module for layer in self.layers if layer.is_quantized or layer.suspicion}
        suspects = {layer.module: layer for layer in decomposed if layer.suspicion and layer.module not in explained}
        self.layers = [suspects.pop(layer.module, layer) for layer in self.layers] + list(suspects.values())

    def _warn_of_float_layers(self, layers: list[Layer]) -> None:
        suspicions = {layer.module: layer.suspicion for layer in reversed(layers) if layer.suspicion}
        for module, suspicion in reversed(suspicions.items()):
            self.findings.warn(suspicion, module or "(root)")
        if not suspicions and not any(layer.is_quantized for layer in layers):
            modules = [layer.module or "(root)" for layer in layers]
            _suspicions.warn_of_configuration(self.request.model, modules, self.findings)

    def _warn_of_state(self, program: Program) -> None:
        for name in program.exported.graph_signature.buffers_to_mutate.values():
            self.findings.warn(
                "The model changes a buffer as it runs. The file starts every call from the buffer's present value.",
                name,
            )

    def translate(self) -> None:
        request, captured = self.request, self.captured
        assert captured is not None
        if self.findings.gaps:
            raise _dispatching.unsupported_error(self.findings.gaps)
        with in_onnx_export():
            program = self._translate_nodes()
        if captured.stock:
            program.model = _upstream.onnxscript_apis.convert_version(
                program.model, request.opset or _upstream.DEFAULT_OPSET
            )
            if request.opset not in (None, actual := program.model.opset_imports[""]):
                self.findings.warn(
                    f"The model could not be converted to opset {request.opset}. The file has opset {actual}."
                )
            if request.optimize and any(layer.suspicion == UNPACKED for layer in self.layers):
                _ir_passes.tidy(program.model)  # PyTorch's optimizer would fold the codes into floats.
            elif request.optimize:
                program.optimize()
            _ir_passes.avoid_crashes(program.model)
        else:
            _ir_passes.refine(program.model, request.options, self.findings, request.opset, request.optimize)
            _ir_passes.describe(program.model, request.options, captured.input_params, captured.output_params)
            _ir_passes.set_custom_opsets(program.model, request.custom_opsets)
        _ir_passes.declare_fixed_axes(program.model, self._fixed_axes())
        _ir_passes.name_values(program.model, request.input_names, request.output_names, self.findings)
        _ir_passes.name_axes(program, request.input_axes, request.output_axes, self.findings)
        if not request.options.source_metadata:
            _ir_passes.remove_source(program.model)
        self.program = program
        if not captured.stock:
            _ir_passes.check(program.model)
        _suspicions.warn_if_larger(request.model, sum(t.bytes for t in self.tensors), program.model, self.findings)
        self._note_idle_options(program.model)

    def _fixed_axes(self) -> dict[tuple[int, int], int]:
        """By an input's position among those that have axes."""
        assert self.exported is not None
        tensors = [tensor for tensor in _dynamic_shapes.tensor_inputs(self.exported) if tensor.dim()]
        fixed = {
            (position, axis): fixed_size(size)
            for position, tensor in enumerate(tensors)
            for axis, size in enumerate(tensor.shape)
            if not isinstance(size, int)
        }
        return {place: size for place, size in fixed.items() if size is not None}

    def _note_idle_options(self, model: ir.Model) -> None:
        assert self.captured is not None
        options, used = self.request.options, set(self.findings.options_used)
        is_tuned = options.target != "onnxruntime" or RUNTIME_DOMAIN in model.opset_imports
        used |= {"source_metadata", *(["target"] if is_tuned and not self.captured.stock else [])}
        for name, value in vars(options).items():
            if value != getattr(Options(), name) and name not in used:
                self.findings.note(f"The option {name}={value!r} had no effect: no layer of this model needs it.")
        for name in self.request.ignored:
            self.findings.note(f"The argument {name} had no effect on this export.")

    def _translate_nodes(self) -> torch.onnx.ONNXProgram:
        assert self.exported is not None
        try:
            return _upstream.translate_program(self.exported, registry=self._registry)
        except Exception as error:
            named = re.search(r"translating node %(\w+)", str(error))
            node = next((node for node in self.exported.graph.nodes if named and node.name == named[1]), None)
            cause = summarize(error, innermost=True)
            reason = f"Its translation failed. Replace it through custom_translation_table. {cause}"
            self.failed_call = node and _dispatching.gap_of(node, reason)
            raise ExportError(
                reason,
                operator="" if node is None else str(node.target),
                module=None if node is None else module_path(node),
            ) from error


def _count_operators(program: torch.export.ExportedProgram) -> collections.Counter[str]:
    calls = (
        node.target for node in program.graph.nodes if node.op == "call_function" and node.target is not _ops.checkpoint
    )
    return collections.Counter(str(t) if hasattr(t, "_schema") else getattr(t, "__name__", str(t)) for t in calls)
