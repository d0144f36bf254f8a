"""This module runs a captured program on real tensors, as its file would run."""

import collections
import dataclasses
import json
from collections.abc import Collection, Mapping

import torch
from torch import Tensor, fx
from torch.export.graph_signature import InputKind, OutputKind

from torch_onnx_q import _ops, _upstream
from torch_onnx_q._calls._position import Checkpoint
from torch_onnx_q._graph._fx_nodes import dtype_of, schema_name, writes_in_place
from torch_onnx_q._graph._strides import is_a_copy
from torch_onnx_q._model_state._streams import Call
from torch_onnx_q._ops._views import Labelled
from torch_onnx_q._tensor_tools._kinds import is_quantized_tensor
from torch_onnx_q._text._log import log_fallback

_LAYERS = {
    f"aten::{name}"
    for name in ("linear", "matmul", "mm", "bmm", "addmm", "einsum", "conv1d", "conv2d", "conv3d", "layer_norm")
}


@dataclasses.dataclass(frozen=True)
class _Failed:
    """This stands for the value of a node that has raised. That is no fault on the untaken side of a branch."""

    error: Exception


class _Replay(fx.Interpreter):
    def __init__(self, module: fx.GraphModule, noise: float, seed: int) -> None:
        super().__init__(module)
        self._noise, self._generator = noise, torch.Generator().manual_seed(seed)
        self.kept: dict[fx.Node, object] = {}  # The nodes whose values outlast the run.

    def run_node(self, node: fx.Node) -> object:
        if node.op != "call_function":
            return super().run_node(node)
        if "assert" in schema_name(node) or "constrain_range" in schema_name(node):  # A file has none of these.
            return None
        if node.target is _ops.branch:
            (condition, if_true, if_false, _), _ = self.fetch_args_kwargs_from_env(node)
            return condition if isinstance(condition, _Failed) else if_true if condition else if_false
        for source in node.all_input_nodes:
            if isinstance(self.env[source], _Failed):
                return self.env[source]
        try:
            result = super().run_node(node)
        except Exception as error:
            log_fallback(f"the node {node.name} fails on real tensors")
            return _Failed(error)
        if isinstance(result, Tensor) and is_a_copy(node):  # The file copies at each size.
            result = result.clone()
        if node in self.kept:
            self.kept[node] = result
        is_layer = schema_name(node) in _LAYERS or schema_name(node).startswith("torch_onnx_q::")
        return self.shaken(result) if is_layer else result

    def shaken(self, value: object) -> object:
        if not (self._noise and isinstance(value, Tensor) and value.is_floating_point() and value.element_size() > 1):
            return value
        return value * (1 + self._noise * torch.randn(value.shape, generator=self._generator)).to(value)


def replay(program: torch.export.ExportedProgram, call: Call, noise: float = 0.0, seed: int = 0) -> list[object]:
    """Return the program's outputs, with so much relative noise in its layers. It may write to `call`."""
    return _outputs(_Replay(program.graph_module, noise, seed), program, call, {})


def layer_labels(program: torch.export.ExportedProgram) -> dict[fx.Node, Checkpoint]:
    """Return the labels of each layer that always runs, and that takes and gives floats."""
    by_call = collections.defaultdict(list)
    for node in program.graph.find_nodes(op="call_function", target=_ops.checkpoint):
        point = Checkpoint.parse(json.loads(Labelled.of(node).label))
        by_call[dataclasses.replace(point, role="")].append((node, point))
    return {
        node: point
        for labels in by_call.values()
        if {point.side for _, point in labels} == {"in", "out"}
        and all(dtype_of(node).is_floating_point and not point.is_conditional for node, point in labels)
        for node, point in labels
    }


def replay_between_layers(
    program: torch.export.ExportedProgram, call: Call, results: Mapping[fx.Node, Tensor], inputs: Collection[fx.Node]
) -> list[object]:
    """Return the program's outputs, and then the values of its layers' `inputs`, where the layers give `results`.

    The layers do not run. That saves their time, and no code that a last bit has flipped can spread.
    """
    skipped: set[fx.Node] = set()
    for node in reversed(program.graph.nodes):
        serves_only_layers = node.users and all(user in skipped or user in results for user in node.users)
        if serves_only_layers and not (node.op == "placeholder" or node in inputs or writes_in_place(node)):
            skipped.add(node)
    interpreter = _Replay(program.graph_module, 0.0, 0)
    interpreter.kept = dict.fromkeys(inputs)
    outputs = _outputs(interpreter, program, call, {**dict.fromkeys(skipped), **results})
    return [*outputs, *interpreter.kept.values()]


def _outputs(
    interpreter: _Replay, program: torch.export.ExportedProgram, call: Call, known: dict[fx.Node, Tensor | None]
) -> list[object]:
    given, stored = iter(_upstream.pytree.tree_leaves(call)), {**program.state_dict, **program.constants}
    inputs = [
        interpreter.shaken(_as_codes(next(given))) if spec.kind == InputKind.USER_INPUT else stored[str(spec.target)]
        for spec in program.graph_signature.input_specs
    ]
    with torch.no_grad():
        results = interpreter.run(*inputs, initial_env=known, enable_io_processing=False)
    pairs = zip(results, program.graph_signature.output_specs)
    outputs = [result for result, spec in pairs if spec.kind == OutputKind.USER_OUTPUT]
    for failed in (output for output in outputs if isinstance(output, _Failed)):
        raise failed.error
    return outputs


def _as_codes(value: object) -> object:
    return value.int_repr() if isinstance(value, Tensor) and is_quantized_tensor(value) else value
