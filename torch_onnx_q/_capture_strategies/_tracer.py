"""Traces a stand-in with torch.export under our mode, and tidies the program that comes out."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from torch_onnx_q import _memory, _ops, _upstream
from torch_onnx_q._capture_strategies import _calls, _values
from torch_onnx_q._capture_strategies._float_twin import OpaqueCall
from torch_onnx_q._capture_strategies._mode import CaptureMode
from torch_onnx_q._capture_strategies._operators import MODULE_METHODS
from torch_onnx_q._capture_strategies._packed import Packed, is_packed_object, weight_name
from torch_onnx_q._capture_strategies._stand_in import StandIn, is_fake_quantizer
from torch_onnx_q._capture_strategies._trace import Trace, is_traced, untraced
from torch_onnx_q._errors import ExportError
from torch_onnx_q._findings import Findings
from torch_onnx_q._isolation import switched_on
from torch_onnx_q._program import Program, inline
from torch_onnx_q._weights import qualified

pytree = _upstream.pytree


@dataclasses.dataclass
class Captured:
    program: torch.export.ExportedProgram
    quantized: bool
    stock: bool = False  # A float model, as PyTorch's exporter captures it.
    # Of quantized inputs and outputs, by position among the tensors: scale, zero point and so on.
    input_params: dict[int, dict[str, Any]] = dataclasses.field(default_factory=dict)
    output_params: dict[int, dict[str, Any]] = dataclasses.field(default_factory=dict)
    opaque_calls: list[OpaqueCall] = dataclasses.field(default_factory=list)


class Tracer:
    def __init__(self, model: Any, findings: Findings, user_operators: frozenset[Any], evaluate: bool) -> None:
        self._stand_in = StandIn(model, findings, tracing=True, evaluate=evaluate)
        self._findings, self._user_operators = findings, user_operators
        self._real = [
            (module, table, name, tensor, qualified(path, name))
            for module, path in self._stand_in.paths.items()
            for table in ("_parameters", "_buffers")
            for name, tensor in vars(module)[table].items()
            if tensor is not None
        ]
        self.mode: CaptureMode | None = None
        self._quantized_inputs: dict[int, Tensor] = {}
        self._assumable: dict[int, Tensor] = {}
        self._output_params: dict[int, dict[str, Any]] = {}

    def trace(self, args: tuple[Any, ...], kwargs: dict[str, Any], dynamic_shapes: Any, assuming: bool) -> Captured:
        """`assuming` decides branches on masks and other integer inputs by the example, with a check in the file."""
        examples = enumerate(_tensors((args, kwargs)))
        self._assumable = {n: t for n, t in examples if assuming and not (t.is_floating_point() or t.is_quantized)}
        self._quantized_inputs = {n: t for n, t in enumerate(_tensors((args, kwargs))) if t.is_quantized}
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
            program = self._export(root, args, kwargs, dynamic_shapes)
        finally:
            del vars(root)["_call_impl"]
        assert self.mode is not None
        return Captured(
            _tidy(program, self.mode.trace, self._stand_in),
            quantized=self.mode.saw_quantization,
            input_params={position: _describe(tensor) for position, tensor in self._quantized_inputs.items()},
            output_params=self._output_params,
            opaque_calls=self.mode.trace.opaque_calls,
        )

    @staticmethod
    def _export(root: nn.Module, args: Any, kwargs: Any, dynamic_shapes: Any) -> torch.export.ExportedProgram:
        export = functools.partial(torch.export.export, root, args, kwargs, strict=False)
        export = functools.partial(export, prefer_deferred_runtime_asserts_over_guards=True)
        no_stack_traces = switched_on(_upstream.fx_config, "do_not_emit_stack_traces")
        with torch.no_grad(), _upstream.shape_config.patch(backed_size_oblivious=True), no_stack_traces:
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
        trace = Trace(stand_in.position, self._findings, self._user_operators)
        self.mode = CaptureMode(trace)
        with trace.active():
            for module, table, name, real, path in self._real:
                trace.know(vars(module)[table][name], real)
                trace.names.setdefault(id(real), path)
            inputs = _tensors((args, kwargs))
            _memory.release_later(inputs)
            for position, example in self._quantized_inputs.items():
                _tag_like(inputs[position], example)
            for position, example in self._assumable.items():
                trace.allow_assuming(inputs[position], example)
            try:
                for owner, name, value, path in stand_in.hidden:
                    vars(owner)[name] = _reveal(trace, value, path, is_fake_quantizer(stand_in.originals[owner]))
                with self.mode, stand_in.position.at(""):
                    outputs = nn.Module._call_impl(stand_in.root, *args, **kwargs)
            finally:
                for owner, name, _, _ in stand_in.hidden:
                    vars(owner).pop(name, None)
            return self._leave(trace, outputs)

    def _leave(self, trace: Trace, outputs: Any) -> Any:
        outputs = pytree.tree_map(self.mode.enter, flatten_outputs(outputs))  # type: ignore[union-attr]
        self._output_params = {}
        for position, tensor in enumerate(_tensors(outputs)):
            if (parameters := _values.params_of(tensor)) is not None:
                self._output_params[position] = _describe_traced(trace, parameters)
        if not trace.violations:
            return outputs
        # ONNX has no assertion. Reading row 1 of a tensor with one row fails in every runtime that checks indices.
        row = torch.cat(trace.violations).any().long().reshape(1)
        return pytree.tree_map_only(Tensor, lambda output: output[None].index_select(0, row)[0], outputs)


def flatten_outputs(outputs: Any) -> Any:
    """Replace each object that only iterates over tensors, as the caches of transformers do, by those tensors."""

    def flatten(leaf: Any) -> Any:
        if isinstance(leaf, (Tensor, str, bytes)) or not isinstance(leaf, Iterable):
            return leaf
        return _tensors(list(leaf))

    return pytree.tree_map(flatten, outputs)


def _tensors(values: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(values) if isinstance(leaf, Tensor)]


def _reveal(trace: Trace, value: Any, path: str, is_setting: bool) -> Any:
    def reveal(leaf: Any) -> Any:
        if is_packed_object(leaf):
            return trace.memo.setdefault(("packed", id(leaf)), Packed(leaf, weight_name(path)))
        if isinstance(leaf, Tensor):
            trace.names.setdefault(id(leaf), path)
            trace.settings.update([id(leaf)] if is_setting else [])
        return leaf

    return _calls.map_leaves(reveal, value)


def _tag_like(codes: Tensor, example: Tensor) -> None:
    with untraced():
        described, dtype = _describe(example), example.dtype
    if "axis" in described:
        scales, zero_points = (torch.tensor(described[key]) for key in ("scale", "zero_point"))
        _values.tag(codes, _values.per_channel(scales, zero_points, described["axis"], codes.dim(), dtype))
    else:
        _values.tag(codes, _values.Params(described["scale"], described["zero_point"], dtype))


def _describe(tensor: Tensor) -> dict[str, Any]:
    if tensor.qscheme() == torch.per_tensor_affine:
        return {"scale": tensor.q_scale(), "zero_point": tensor.q_zero_point()}
    scales, zero_points = tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()
    return {"scale": scales.tolist(), "zero_point": zero_points.tolist(), "axis": tensor.q_per_channel_axis()}


def _describe_traced(trace: Trace, parameters: _values.Params) -> dict[str, Any]:
    described = {} if parameters.axis is None else {"axis": parameters.axis}
    for key, value in (("scale", parameters.scale), ("zero_point", parameters.zero_point)):
        if is_traced(value):
            value = trace.constant(value)
            if value is None:
                trace.warn("An output is codes whose scale is computed at run time. Return q_scale() with it.")
                return {}
            with untraced():
                value = value.flatten().tolist()
        described[key] = value
    return described


def _tidy(exported: torch.export.ExportedProgram, trace: Trace, stand_in: StandIn) -> torch.export.ExportedProgram:
    """Turn stored tensors into named constants, and give each node the origin that the trace noted."""
    program = Program(exported)
    _open_idle_autocasts(program)
    kinds = {path: type(stand_in.originals[module]) for module, path in stand_in.paths.items()}
    for node in program.nodes():
        origin = node.meta.get("custom", {}).pop("torch_onnx_q", None)
        if origin is None:
            continue
        parts = origin["module"].split(".") if origin["module"] else []
        paths = [".".join(parts[:depth]) for depth in range(len(parts) + 1)]
        node.meta["nn_module_stack"] = {f"L__self__{p}": (p, _class_name(kinds.get(p, nn.Module))) for p in paths}
        node.meta["stack_trace"] = origin["source"] or node.meta.get("stack_trace") or ""
    program.drop_unused()
    for node in program.nodes(_ops.stored):
        program.replace(node, program.constant(*trace.stored[node.args[0]]))  # type: ignore[index]
    return program.finish()


def _open_idle_autocasts(program: Program) -> None:
    """A block that switches autocast off became a subgraph, where later passes would not look."""
    root = program.exported.graph_module
    for node in program.nodes(torch.ops.higher_order.wrap_with_autocast):
        device, _, enabled, _, body, *inputs = node.args
        if not enabled or device != "cpu":
            assert isinstance(body, torch.fx.Node)
            inline(program, node, root.get_submodule(str(body.target)), inputs)  # type: ignore[arg-type]
            program.graph.erase_node(body)
            root.delete_submodule(str(body.target))
    for module in list(root.modules())[1:]:
        if isinstance(module, torch.fx.GraphModule) and module.graph.find_nodes(op="call_function", target=_ops.stored):
            raise ExportError(
                "A quantized layer is inside autocast, torch.cond or the like. Move it out, or script that part."
            )


def _class_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"
