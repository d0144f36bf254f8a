"""A pipeline leads from a captured program to a file. An export chooses one of two, once, after capture.

A quantized model avoids upstream's later passes. PyTorch's decomposition and type promotion each trace the whole graph
again, so we expand only the nodes that need it, unless the graph has subgraphs or writes that can be observed. Its
optimizer takes most of the time on large models, and folds small integer weights into float.

From onnx_ir we use the passes that inline functions, remove unused nodes, fix outputs, infer shapes and check. Its
others, and onnxscript's rewriter, drop the labels and tensor names that `verify` needs, or fold an int4 model to 5.7
times its bytes. `tools/cleanup_trials.py` measures each in the place of ours.
"""

import dataclasses
from collections.abc import Collection, Mapping, Sequence

import onnx_ir as ir
import torch
from torch import Tensor

from torch_onnx_q import _dispatching, _fx_passes, _ir_passes, _ops, _targets, _upstream
from torch_onnx_q._arguments._request import Request
from torch_onnx_q._capture_strategies import Captured
from torch_onnx_q._dispatching._registry import Translations
from torch_onnx_q._findings import Findings
from torch_onnx_q._fx_passes import Lowered
from torch_onnx_q._graph import _provenance
from torch_onnx_q._graph._onnx_graph import all_nodes
from torch_onnx_q._graph._program import LABELS, Program
from torch_onnx_q._graph._sizes import FixedSize
from torch_onnx_q._inventory._layers import Layer, Suspicion
from torch_onnx_q._ops._views import Dequantize, Quantize
from torch_onnx_q._text._log import logged_pass
from torch_onnx_q._torchlib import TRANSLATIONS


@dataclasses.dataclass(frozen=True)
class Contents:
    """`Contents` say what the file should hold, for verification to compare."""

    tensors: Mapping[str, Tensor]  # In the file's layout, by name.
    qparams: frozenset[tuple[float, int]] | None = None  # Each static activation's scale and zero point, if known.
    has_labels: bool = False
    coarsened: Collection[str] = ()  # The weights whose codes are not all the model's.


class Pipeline:
    """A float model gets PyTorch's own file, with repairs and fallbacks. `Conversion` calls the methods in order."""

    def __init__(self, request: Request, captured: Captured, findings: Findings) -> None:
        self.request, self.captured, self.findings = request, captured, findings
        self.target = _targets.load(request.options.target)

    def translations(self) -> Translations:
        return {}

    def decompose(self, expander: _fx_passes.Expander) -> Program:
        return _fx_passes.decompose_as_stock(self.captured.program, expander)

    def lower(self, program: Program) -> Lowered:
        return Lowered()

    def finish_program(self, program: Program, has_fallbacks: bool) -> None:
        if has_fallbacks:
            _fx_passes.promote_types(program)
            program.finish()

    def on_fixed_axis(self, error: FixedSize) -> None:
        self.findings.warn(f"{error.reason} The file has that axis fixed.")

    def refine(self, program: torch.onnx.ONNXProgram, layers: Sequence[Layer]) -> None:
        opset = self.request.opset
        program.model = _upstream.onnxscript_apis.convert_version(program.model, opset or _upstream.DEFAULT_OPSET)
        if opset not in (None, actual := program.model.opset_imports[""]):
            self.findings.warn(f"The model could not be converted to opset {opset}. The file has opset {actual}.")
        if self.request.optimize and any(layer.suspicion is Suspicion.UNPACKED for layer in layers):
            _ir_passes.run(program.model, _ir_passes.TIDYING)  # PyTorch's optimizer would fold the codes into floats.
        elif self.request.optimize:
            with logged_pass("PyTorch's optimizer", lambda: (node.op_type for node in all_nodes(program.model))):
                program.optimize()
        _ir_passes.run(program.model, self.target.host.workarounds)

    def check(self, model: ir.Model) -> None:
        pass

    def is_shaped_by_target(self, model: ir.Model) -> bool:
        return False

    def contents(self, exported: torch.export.ExportedProgram) -> Contents:
        return Contents(exported.state_dict)


class Quantized(Pipeline):
    """A quantized model gets our own passes, and the target's."""

    def translations(self) -> Translations:
        opaque = _dispatching.translate_opaque(self.captured.opaque_calls, self.request.translations)
        return {**TRANSLATIONS, **self.target.translations, _ops.opaque: opaque}

    def decompose(self, expander: _fx_passes.Expander) -> Program:
        _ir_passes.check_requested(self.request.opset)
        return _fx_passes.decompose(self.captured.program, expander)

    def lower(self, program: Program) -> Lowered:
        context = _fx_passes.Context(
            program,
            self.request.options,
            self.findings,
            frozenset(self.request.translations),
            self.captured.saturating_weights,
            lambda: self.target.capabilities.runs_on_this_cpu and self.target.host.saturates(),
            self.request.spec,
            self.request.opset,
            self.request.keeps_roundings,
            guards_at_load=self.target.capabilities.chooses_weights_at_load,
        )
        return _fx_passes.lower(context, self.target.fx_passes)

    def finish_program(self, program: Program, has_fallbacks: bool) -> None:
        _fx_passes.promote_types(program)
        program.finish()

    def on_fixed_axis(self, error: FixedSize) -> None:
        raise error

    def refine(self, program: torch.onnx.ONNXProgram, layers: Sequence[Layer]) -> None:
        model, request, target = program.model, self.request, self.target
        _provenance.record(model, request.options, request.opset)  # First, since a target's pass may ask for it.
        _ir_passes.run(model, [*_ir_passes.before_target(self.findings, request.optimize), *target.ir_passes])
        if target.rules is not None:
            target.rules.enforce(model)
        _ir_passes.run(model, [*target.host.workarounds, *_ir_passes.after_target(request.opset)])
        _ir_passes.describe_codes(model, self.captured.input_params, self.captured.output_params)
        _ir_passes.set_custom_opsets(model, request.custom_opsets)

    def check(self, model: ir.Model) -> None:
        _ir_passes.check(model)

    def is_shaped_by_target(self, model: ir.Model) -> bool:
        return self.target.has_shaped(model)

    def contents(self, exported: torch.export.ExportedProgram) -> Contents:
        program = Program(exported)
        quantizers: list[Quantize | Dequantize] = [*program.views(Quantize), *program.views(Dequantize)]
        return Contents(
            {**exported.state_dict, **exported.constants},
            frozenset((quantizer.scale, quantizer.zero_point) for quantizer in quantizers),
            any(node.meta.get(LABELS) for node in program.graph.nodes),
        )


def choose(request: Request, captured: Captured, findings: Findings) -> Pipeline:
    return (Pipeline if captured.is_stock else Quantized)(request, captured, findings)
