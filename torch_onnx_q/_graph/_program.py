"""A `Program` is an ExportedProgram that is being edited: its constants, its nodes and where they came from."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import fx
from torch.export.graph_signature import InputKind, InputSpec, OutputKind, TensorArgument

from torch_onnx_q import _upstream
from torch_onnx_q._graph._fx_nodes import ancestry, aten, dtype_of, evaluate, fake_values, is_random, shape_of
from torch_onnx_q._ops._views import View

LABELS = "torch_onnx_q.checkpoints"  # In `node.meta`: labels of the PyTorch values that this node equals.
_ORIGIN = ("nn_module_stack", "stack_trace", "custom")
_CONSTANT_KINDS = (InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR)


Decompositions = Mapping[_upstream.OpOverload, Callable[..., object]]
Viewed = TypeVar("Viewed", bound=View)


class Program:
    def __init__(self, exported: torch.export.ExportedProgram) -> None:
        self.exported = exported
        _upstream.unshare_tensors(exported)  # It may be derived from the user's.
        self.graph = exported.graph
        placeholders = self.graph.find_nodes(op="placeholder")
        self._specs = dict(zip(placeholders, exported.graph_signature.input_specs, strict=True))
        self._tensors = {**exported.state_dict, **exported.constants}
        self._wanted_names: dict[fx.Node, str] = {}
        self._added: dict[tuple[str, torch.dtype, torch.Size], fx.Node] = {}
        values = (node.meta.get("val") for node in self.graph.nodes)
        modes = (value.fake_mode for value in values if isinstance(value, _upstream.FakeTensor))
        self.fake_mode = next(modes, None) or _upstream.FakeTensorMode()
        self._first_input = next(iter(self.inputs()), None)

    def nodes(self, *targets: object) -> Iterator[fx.Node]:
        """Yield the calls of these operators, or of all, in order. The caller may edit the graph meanwhile."""
        for node in list(self.graph.nodes):
            if node.op == "call_function" and not _upstream.is_erased(node) and (not targets or node.target in targets):
                yield node

    def nodes_in_subgraphs(self) -> Iterator[fx.Node]:
        """Yield the nodes in the bodies of `torch.cond` and the like."""
        bodies = list(self.exported.graph_module.modules())[1:]
        return (node for body in bodies if isinstance(body, fx.GraphModule) for node in body.graph.nodes)

    def views(self, kind: type[Viewed]) -> Iterator[Viewed]:
        return map(kind.of, self.nodes(*kind.operators))

    def inputs(self) -> list[fx.Node]:
        return [node for node, spec in self._specs.items() if spec.kind == InputKind.USER_INPUT]

    def outputs(self) -> list[fx.Node]:
        """Return the model's outputs, without the new values of buffers."""
        results: Any = self.graph.output_node().args[0]
        specs = self.exported.graph_signature.output_specs
        return [result for result, spec in zip(results, specs) if spec.kind == OutputKind.USER_OUTPUT]

    def operators(self) -> list[str]:
        """Return one operator name for each call."""
        targets = (node.target for node in self.nodes())
        return [
            str(target) if _upstream.has_schema(target) else getattr(target, "__name__", str(target))
            for target in targets
        ]

    def value(self, node: object) -> torch.Tensor | None:
        """Return the tensor behind a parameter, buffer or constant, or None for any other node."""
        if isinstance(node, fx.Node) and node in self._specs and self._specs[node].kind in _CONSTANT_KINDS:
            return self.tensor(node)
        return None

    def tensor(self, node: fx.Node) -> torch.Tensor:
        return self._tensors[str(self._specs[node].target)].detach()

    def computed(self, node: fx.Node, is_allowed: Callable[[fx.Node], bool] = lambda call: True) -> Any:
        """Evaluate an expression on constants. Return None if it needs the inputs, chance or a call not allowed."""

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
        """Return a node for this tensor. Asking twice for the same name and values gives the same node."""
        key = (name, tensor.dtype, tensor.shape)
        known = self._added.get(key)
        if known is not None and not _upstream.is_erased(known) and same_tensor(self.tensor(known), tensor):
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

    def call(self, anchor: fx.Node, target: fx.node.Target, *args: Any, **kwargs: Any) -> fx.Node:
        """Insert a call before `anchor`, with the same origin."""
        node = self.insert(anchor, target, args, kwargs)
        fake_args, fake_kwargs = fake_values((args, kwargs))
        with self.fake_mode, _upstream.python_dispatcher():
            node.meta["val"] = cast(Callable[..., object], target)(*fake_args, **fake_kwargs)
        return node

    def call_on(self, anchor: fx.Node, model: fx.Node, source: fx.Node) -> fx.Node:
        """Insert the call that `model` makes, on another tensor."""
        _, *rest = model.args
        return self.call(anchor, model.target, source, *rest, **model.kwargs)

    def cast(self, anchor: fx.Node, node: fx.Node, dtype: torch.dtype) -> fx.Node:
        return node if dtype_of(node) == dtype else self.call(anchor, aten._to_copy.default, node, dtype=dtype)

    def size(self, anchor: fx.Node, node: fx.Node, axis: int) -> int | fx.Node:
        """Return the size of an axis as a number, or a node if the axis is dynamic."""
        size = shape_of(node)[axis]
        return size if isinstance(size, int) else self.call(anchor, aten.sym_size.int, node, axis)

    def insert(
        self,
        anchor: fx.Node,
        target: fx.node.Target,
        args: Sequence[fx.node.Argument],
        kwargs: Mapping[str, fx.node.Argument],
    ) -> fx.Node:
        with self.graph.inserting_before(anchor):
            node = self.graph.create_node("call_function", target, tuple(args), dict(kwargs))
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
            if node.op == "call_function" and not node.users and not _upstream.is_erased(node):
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
