"""An ExportedProgram that is being edited: its constants, its nodes and where they came from."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import fx
from torch.export.graph_signature import InputKind, InputSpec, TensorArgument
from torch.fx.experimental.proxy_tensor import make_fx

from torch_onnx_q import _upstream
from torch_onnx_q._graph._fx_nodes import ancestry, evaluate, fake_values, is_random

LABELS = "torch_onnx_q.checkpoints"  # In `node.meta`: labels of the PyTorch values that this node equals.
_ORIGIN = ("nn_module_stack", "stack_trace", "custom")
_CONSTANT_KINDS = (InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR)


class Program:
    def __init__(self, exported: torch.export.ExportedProgram) -> None:
        self.exported = exported
        # Programs derived from one another share these two, and one of them may be the user's.
        exported._state_dict, exported._constants = dict(exported.state_dict), dict(exported.constants)
        self.graph = exported.graph
        placeholders = self.graph.find_nodes(op="placeholder")
        self._specs = dict(zip(placeholders, exported.graph_signature.input_specs, strict=True))
        self._tensors = {**exported.state_dict, **exported.constants}
        self._wanted_names: dict[fx.Node, str] = {}
        self._added: dict[tuple[Any, ...], fx.Node] = {}
        values = (node.meta.get("val") for node in self.graph.nodes)
        modes = (value.fake_mode for value in values if isinstance(value, _upstream.FakeTensor))
        self.fake_mode = next(modes, None) or _upstream.FakeTensorMode()
        inputs = (node for node in placeholders if self._specs[node].kind == InputKind.USER_INPUT)
        self._first_input = next(inputs, None)

    def nodes(self, *targets: Any) -> Iterator[fx.Node]:
        """The calls of these operators, or of all, in order. The caller may edit the graph meanwhile."""
        for node in list(self.graph.nodes):
            if node.op == "call_function" and not node._erased and (not targets or node.target in targets):
                yield node

    def value(self, node: Any) -> torch.Tensor | None:
        """The tensor behind a parameter, buffer or constant."""
        spec = self._specs.get(node) if isinstance(node, fx.Node) else None
        if spec is None or spec.kind not in _CONSTANT_KINDS:
            return None
        return self.tensor(node)

    def tensor(self, node: fx.Node) -> torch.Tensor:
        return self._tensors[str(self._specs[node].target)].detach()

    def computed(self, node: fx.Node, is_allowed: Callable[[fx.Node], bool] = lambda call: True) -> Any:
        """The value of an expression on constants. None if it needs the inputs, chance or a call not allowed."""

        def can_run(call: fx.Node) -> bool:
            return call.op == "call_function" and not call.is_impure() and not is_random(call) and is_allowed(call)

        steps = []
        for step in ancestry(node, lambda source: not can_run(source)):
            if not can_run(step) and self.value(step) is None:
                return None
            steps.append(step)
        return evaluate(steps, self.value)

    def name(self, node: fx.Node) -> str:
        return self._wanted_names.get(node) or str(self._specs[node].target)

    def constant(self, tensor: torch.Tensor, name: str) -> fx.Node:
        """A node for this tensor. Asking twice for the same name and values gives the same node."""
        key = (name, tensor.dtype, tensor.shape)
        known = self._added.get(key)
        if known is not None and not known._erased and same_tensor(self.tensor(known), tensor):
            return known
        target, number = name, 1
        while target in self._tensors:
            number += 1
            target = f"{name}_{number}"
        anchor = self._first_input or next(node for node in self.graph.nodes if node.op != "placeholder")
        with self.graph.inserting_before(anchor):
            node = self.graph.placeholder("c_" + re.sub(r"[^A-Za-z0-9]", "_", target).lower())
        node.target = node.name
        with self.fake_mode:
            node.meta["val"] = torch.empty(tensor.shape, dtype=tensor.dtype)
        self._specs[node] = InputSpec(InputKind.CONSTANT_TENSOR, TensorArgument(node.name), target, None)
        self._tensors[target] = self.exported.constants[target] = tensor.detach()
        self._added[key], self._wanted_names[node] = node, name
        return node

    def call(self, anchor: fx.Node, target: Callable[..., Any], *args: Any, **kwargs: Any) -> fx.Node:
        """Insert a call before `anchor`, with the same origin."""
        node = self.insert(anchor, target, args, kwargs)
        fake_args, fake_kwargs = fake_values((args, kwargs))
        with self.fake_mode, _upstream.python_dispatcher():
            node.meta["val"] = target(*fake_args, **fake_kwargs)
        return node

    def cast(self, anchor: fx.Node, node: Any, dtype: torch.dtype) -> Any:
        """`node`, which may be None, in this type."""
        same = node is None or node.meta["val"].dtype == dtype
        return node if same else self.call(anchor, torch.ops.aten._to_copy.default, node, dtype=dtype)

    def size(self, anchor: fx.Node, node: Any, axis: int) -> Any:
        """A number, or a node if the axis is dynamic."""
        size = node.meta["val"].shape[axis]
        return size if isinstance(size, int) else self.call(anchor, torch.ops.aten.sym_size.int, node, axis)

    def insert(self, anchor: fx.Node, target: Callable[..., Any], args: Any, kwargs: Any) -> fx.Node:
        with self.graph.inserting_before(anchor):
            node = self.graph.call_function(target, tuple(args), dict(kwargs))
        node.meta.update({key: anchor.meta[key] for key in _ORIGIN if key in anchor.meta})
        return node

    def replace(self, old: fx.Node, new: fx.Node) -> None:
        """Use `new`, which has the same value, wherever `old` was used."""
        if labels := old.meta.get(LABELS):
            new.meta[LABELS] = [*new.meta.get(LABELS, ()), *labels]
        old.replace_all_uses_with(new, delete_user_cb=lambda user: user is not new)
        self.prune(old)

    def prune(self, node: fx.Node) -> None:
        """Erase an unused call, and the calls that only it used."""
        pending = [node]
        while pending:
            node = pending.pop()
            if node.op == "call_function" and not node.users and not node._erased:
                pending.extend(source for source in node.all_input_nodes if not source.is_impure())
                self.graph.erase_node(node)

    def drop_unused(self) -> None:
        """Erase dead calls and unused constants, which frees their names."""
        for node in reversed(list(self.nodes())):
            if not node.users and not node.is_impure():
                self.graph.erase_node(node)
        written = {spec.target for spec in self.exported.graph_signature.output_specs}
        for node, spec in list(self._specs.items()):
            if spec.kind in _CONSTANT_KINDS and not node.users and spec.target not in written:
                self.graph.erase_node(node)
                del self._specs[node]
        kept = {spec.target for spec in self._specs.values()}
        for table in (self._tensors, self.exported.state_dict, self.exported.constants):
            for name in set(table) - kept:
                del table[name]

    def finish(self) -> torch.export.ExportedProgram:
        """Make the signature and the code agree with the edited graph."""
        self.drop_unused()
        for node, name in self._wanted_names.items():
            if node in self._specs and name not in self._tensors:  # Its first holder has gone.
                spec = self._specs[node]
                del self.exported.constants[str(spec.target)]
                self._tensors[name] = self.exported.constants[name] = self._tensors.pop(str(spec.target))
                spec.target = name
        signature = self.exported.graph_signature
        signature.input_specs[:] = [self._specs[node] for node in self.graph.nodes if node.op == "placeholder"]
        results: Any = self.graph.output_node().args[0]
        for spec, result in zip(signature.output_specs, results, strict=True):
            if isinstance(result, fx.Node):
                spec.arg = type(spec.arg)(result.name)
        self.exported.graph_module.recompile()
        return self.exported


def same_tensor(left: torch.Tensor, right: torch.Tensor) -> bool:
    if left.dtype != right.dtype or left.shape != right.shape:
        return False
    if left.data_ptr() == right.data_ptr() and left.stride() == right.stride():
        return True
    if left.element_size() == 1:  # float8 has no comparison kernel.
        left, right = left.view(torch.uint8), right.view(torch.uint8)
    return torch.equal(left, right)


def inline(program: Program, node: fx.Node, graph: fx.GraphModule, inputs: list[fx.Node]) -> list[fx.Node]:
    """Put the calls of a traced graph in the place of `node`, and return them."""
    copies: dict[fx.Node, Any] = dict(zip(graph.graph.find_nodes(op="placeholder"), inputs, strict=True))
    added = []
    for inner in graph.graph.nodes:
        if inner.op == "get_attr":
            copies[inner] = program.constant(getattr(graph, str(inner.target)), f"{node.name}_constant")
        elif inner.op == "call_function":
            args, kwargs = fx.node.map_arg((inner.args, inner.kwargs), copies.__getitem__)
            copies[inner] = program.insert(node, inner.target, args, kwargs)
            copies[inner].meta.update({key: inner.meta[key] for key in ("val", "custom") if key in inner.meta})
            added.append(copies[inner])
    result = fx.node.map_arg(graph.graph.output_node().args[0], copies.__getitem__)
    if isinstance(result, fx.Node):
        program.replace(node, result)
    else:
        for item in list(node.users):
            program.replace(item, result[item.args[1]])  # type: ignore[index, arg-type]
        program.prune(node)
    return added


def trace_call(
    program: Program, node: fx.Node, function: Callable[..., Any], decompositions: Any
) -> tuple[fx.GraphModule, list[fx.Node]]:
    """Trace `function` on the fake arguments of `node`. Gives the graph and the nodes that feed it."""
    inputs = node.all_input_nodes

    def call(*values: Any) -> Any:
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), dict(zip(inputs, values)).__getitem__)
        return function(*args, **kwargs)

    with program.fake_mode, _upstream.python_dispatcher():
        # Each input gets a tensor of its own, because the tracer tells them apart by identity.
        values = [value.detach() if isinstance(value, torch.Tensor) else value for value in fake_values(inputs)]
        return make_fx(call, decomposition_table=decompositions)(*values), inputs
