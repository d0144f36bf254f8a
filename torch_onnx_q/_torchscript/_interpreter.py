"""The interpreter runs a TorchScript graph node by node."""

from __future__ import annotations

import contextlib
import functools
import re
import types
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, cast

import torch
from torch import Tensor

from torch_onnx_q import _upstream
from torch_onnx_q._calls._operators import from_number, packet_of
from torch_onnx_q._calls._position import Position
from torch_onnx_q._errors import ExportError, Unsupported
from torch_onnx_q._graph._fx_nodes import SYMBOLS
from torch_onnx_q._graph._source_lines import as_stack_trace
from torch_onnx_q._recording import _sequences
from torch_onnx_q._recording._trace import current
from torch_onnx_q._stand_in._archives import ScriptType
from torch_onnx_q._tensor_tools._nesting import leaves, map_leaves
from torch_onnx_q._text._paths import qualified
from torch_onnx_q._torchscript import _branches, _loops, _scalars
from torch_onnx_q._torchscript._attributes import Attributes, ModuleRef
from torch_onnx_q._torchscript._control_flow import all_nodes_of
from torch_onnx_q._torchscript._padded_rows import PaddedRows

MAX_NESTING = 64
_FAST_PATHS = (
    "aten::_native_multi_head_attention",
    "aten::_transformer_encoder_layer_fwd",
    "aten::_nested_tensor_from_mask",
)
_OF_A_TENSOR = ("prim::data", "prim::device", "prim::dtype", "aten::size", "aten::dim", "aten::numel")
_ARITHMETIC = {f"aten::{name}{end}" for name in ("add", "sub", "mul", "div") for end in ("", "_")}
_PYTHON_TYPES: dict[str, Any] = {
    "TensorType": Tensor,
    "IntType": (int, torch.SymInt),
    "FloatType": (float, torch.SymFloat),
    "BoolType": (bool, torch.SymBool),
    "StringType": str,
    "NoneType": type(None),
    "ListType": list,
    "TupleType": tuple,
    "DictType": dict,
}


class Interpreter:
    def __init__(self, attributes: Attributes, position: Position, path: str, depth: int = 0) -> None:
        self.values: dict[torch.Value | None, Any] = {}
        self.position, self.tracing = position, attributes.tracing
        self.unrolled = 0
        self.attributes, self._path, self._depth = attributes, path, depth

    def run(self, graph: torch.Graph, inputs: Sequence[Any]) -> Any:
        fast_paths = [node for node in all_nodes_of(graph) if node.kind() in _FAST_PATHS]
        self._fast_path_owners = {node.getModuleHierarchy() for node in fast_paths}
        self._padded_rows = PaddedRows(fast_paths)
        outputs = self.run_block(graph, inputs)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def run_block(self, block: torch.Block | torch.Graph, inputs: Sequence[Any] = ()) -> list[Any]:
        self._depth += 1
        if self._depth > MAX_NESTING:
            raise ExportError(f"The archive nests branches and loops more than {MAX_NESTING} deep. Flatten them.")
        self.values.update(zip(block.inputs(), inputs, strict=True))
        for node in block.nodes():
            if node.kind() == "prim::Constant":
                self.values[node.output()] = self.attributes.constant(node.output(), self._path)
                continue
            module = self._module_of(node)
            with self.position.at(module, _source_of(node) if self.tracing else ""):
                try:
                    results = self._run_node(node, [self.values[value] for value in node.inputs()])
                except Unsupported as reason:
                    raise ExportError(str(reason), operator=node.kind(), module=module) from reason
            self.values.update(zip(node.outputs(), results))
        self._depth -= 1
        return [self.values[value] for value in block.outputs()]

    def _module_of(self, node: torch.Node) -> str:
        scope = node.scopeName().rpartition("/")[2].removeprefix("__module").lstrip(".")
        names = [name for name in re.findall(r"([^.()]+)\(", node.getModuleHierarchy()) if name not in ("SELF", "TOP")]
        inner = scope or ".".join(name for name in names if not name.startswith("UNKNOWN"))
        return qualified(self._path, inner) if inner else self._path

    def _run_node(self, node: torch.Node, inputs: list[Any]) -> Sequence[Any]:
        kind = node.kind()
        if kind == "prim::If":
            return self._padded_rows.after(node, _branches.run_if(self, node, inputs[0]), self.values)
        if kind == "prim::Loop":
            return _loops.run_loop(self, node, inputs[0], inputs[1], inputs[2:])
        if kind in ("prim::TupleUnpack", "prim::ListUnpack"):
            return _loops.whole(inputs[0])
        if kind == "prim::ConstantChunk":
            return inputs[0].chunk(node.i("chunks"), node.i("dim"))
        if kind in ("aten::is_grad_enabled", "prim::requires_grad"):
            # With gradients, PyTorch's transformer layers avoid their fast paths, as they do when exported.
            self._padded_rows.note_question_about_gradients(node)
            return [node.getModuleHierarchy().startswith(tuple(self._fast_path_owners))]
        result = self._RULES[kind](self, node, *inputs) if kind in self._RULES else _call(node, inputs)
        return [result] if node.outputsSize() == 1 else result or ()

    def _get_attribute(self, node: torch.Node, owner: object) -> Any:
        name, kind = node.s("name"), cast(ScriptType, node.output().type())
        return self.attributes.read(owner, name, kind) if isinstance(owner, ModuleRef) else getattr(owner, name)

    def _set_attribute(self, node: torch.Node, owner: object, value: object) -> None:
        name = node.s("name")
        if isinstance(owner, ModuleRef):
            self.attributes.assign(owner, name, value, cast(ScriptType, node.inputsAt(1).type()))
        else:
            setattr(owner, name, value)

    def _call_method(self, node: torch.Node, owner: object, *inputs: object) -> Any:
        if not isinstance(owner, ModuleRef):
            return getattr(owner, node.s("name"))(*inputs)
        graph = owner.real._get_method(node.s("name")).inlined_graph
        return Interpreter(self.attributes, self.position, owner.path, self._depth).run(graph, [owner, *inputs])

    def _index_container(self, node: torch.Node, owner: ModuleRef, key: int | str) -> Any:
        return self.attributes.read(owner, str(key if isinstance(key, str) else int(key)))

    def _fork(self, node: torch.Node, *inputs: object) -> Any:
        return Interpreter(self.attributes, self.position, self._path, self._depth).run(node.g("Subgraph"), inputs)

    def _is_instance(self, node: torch.Node, value: object) -> bool:
        return any(isinstance(value, _PYTHON_TYPES.get(kind.kind(), ())) for kind in node.tys("types"))

    def _raise(self, node: torch.Node, message: str, *kind: object) -> None:
        raise RuntimeError(message)

    def _call_python(self, node: torch.Node, *inputs: object) -> Any:
        return node.pyobj()(*inputs)  # type: ignore[attr-defined]

    _RULES: ClassVar[dict[str, Callable[..., Any]]] = {
        "prim::GetAttr": _get_attribute,
        "prim::SetAttr": _set_attribute,
        "prim::CreateObject": lambda self, node: types.SimpleNamespace(),
        "prim::CallMethod": _call_method,
        "prim::ModuleContainerIndex": _index_container,
        "prim::fork": _fork,
        "prim::isinstance": _is_instance,
        "prim::RaiseException": _raise,
        "prim::PythonOp": _call_python,
    }


def _source_of(node: torch.Node) -> str:
    text = str(node.sourceRange())
    place, code = re.search(r'File "(.+)", line (\d+)|(\S+)\((\d+)\):', text), re.search(r"(.*)\n *~+ <--- HERE", text)
    if place is None:
        return ""
    file, line = (group for group in place.groups() if group)
    return as_stack_trace(file, line, code[1] if code else "")


@functools.lru_cache(maxsize=4096)
def _overload(schema: str) -> Any:
    parsed = _upstream.parse_schema(schema)
    return getattr(packet_of(parsed.name), parsed.overload_name or "default")


def _holds_tensors(kind: Any) -> bool:
    return isinstance(kind, torch.TensorType) or any(map(_holds_tensors, kind.containedTypes()))


@functools.lru_cache(maxsize=4096)
def _computes_numbers(schema: str) -> bool:
    """Tell whether an operator computes numbers from other numbers. A comparison does not count."""
    parsed = _upstream.parse_schema(schema)
    is_comparison = [result.type.kind() for result in parsed.returns] == ["BoolType"]
    return not is_comparison and not any(_holds_tensors(each.type) for each in (*parsed.arguments, *parsed.returns))


@functools.lru_cache(maxsize=4096)
def _changes_a_container(schema: str) -> bool:
    """Tell whether an operator changes a list or a dict. It would get a copy, and the change would be lost."""
    written = (
        a for a in _upstream.parse_schema(schema).arguments if a.alias_info is not None and a.alias_info.is_write
    )
    writes_to_items = re.search(r"Tensor\(\w+!\)\[\]", schema)  # Only the schema's own syntax tells the two apart.
    return not writes_to_items and any(str(argument.type) not in ("Tensor", "Optional[Tensor]") for argument in written)


def _call(node: torch.Node, inputs: list[Any]) -> Any:
    kind = node.kind()
    if kind == "aten::wait":
        return inputs[0]
    if kind == "aten::select" and (batch := _sequences.batch_size(inputs[0])) is not None and inputs[2] == 0:
        return _scalars.Number(batch)
    if any(isinstance(value, _loops.Collected) for value in leaves(inputs)):
        return _loops.use_collected(kind, inputs)
    if kind in _scalars.COMPARE_ITEMS and isinstance(inputs[0], list):
        with _reading_sizes(inputs):
            return _scalars.COMPARE_ITEMS[kind](*inputs)
    if kind in _scalars.ALWAYS:
        return _scalars.ALWAYS[kind](*(map(_scalars.as_tensors, inputs) if kind in _OF_A_TENSOR else inputs))
    if (number := _scalars.on_wrapped_numbers(kind, inputs)) is not None:
        return number
    if kind in _scalars.ON_LISTS and isinstance(inputs[0], list):
        return _scalars.ON_LISTS[kind](*inputs)
    inputs = map_leaves(_scalars.as_tensors, inputs)
    if kind in _scalars.ON_NUMBERS and not any(isinstance(value, Tensor) for value in inputs):
        return _scalars.ON_NUMBERS[kind](*inputs)
    if node.schema() == "(no schema)":
        raise Unsupported("The TorchScript interpreter has no rule for it.")
    if _changes_a_container(node.schema()):
        raise Unsupported("It changes a list or a dict in place, and has no rule. Build a new one instead.")
    overload = _overload(node.schema())
    if kind in _ARITHMETIC and isinstance(inputs[1], SYMBOLS) and _upstream.overload_name(overload) == "Scalar":
        overload = packet_of(kind).Tensor  # The translations of the Scalar overloads take constants only.
        left, right, *alpha = inputs
        return overload(left, right, alpha=alpha[0]) if alpha else overload(left, right)
    args, kwargs = [], {}
    for parameter, value in zip(_upstream.schema_of(overload).arguments, inputs):
        value = from_number(parameter, value)
        if not parameter.kwarg_only:
            args.append(value)
        elif value is not None or not parameter.has_default_value():
            kwargs[parameter.name] = value
    with _reading_sizes(inputs if _computes_numbers(node.schema()) else []):
        return overload(*args, **kwargs)


def _reading_sizes(inputs: list[object]) -> contextlib.AbstractContextManager[None]:
    has_sizes = any(isinstance(value, SYMBOLS) for value in leaves(inputs))
    return current().size_decisions.made_for_the_model() if has_sizes else contextlib.nullcontext()
