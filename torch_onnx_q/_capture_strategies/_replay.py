"""This module runs a captured program on real tensors, as its file would run."""

import dataclasses

import torch
from torch import Tensor, fx
from torch.export.graph_signature import InputKind, OutputKind

from torch_onnx_q import _ops, _upstream
from torch_onnx_q._graph._fx_nodes import schema_name
from torch_onnx_q._model_state._streams import Call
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
        is_layer = schema_name(node) in _LAYERS or schema_name(node).startswith("torch_onnx_q::")
        return self.shaken(result) if is_layer else result

    def shaken(self, value: object) -> object:
        if not (self._noise and isinstance(value, Tensor) and value.is_floating_point() and value.element_size() > 1):
            return value
        return value * (1 + self._noise * torch.randn(value.shape, generator=self._generator)).to(value)


def replay(program: torch.export.ExportedProgram, call: Call, noise: float = 0.0, seed: int = 0) -> list[object]:
    """Return the program's outputs, with so much relative noise in its layers. It may write to `call`."""
    interpreter = _Replay(program.graph_module, noise, seed)
    given, stored = iter(_upstream.pytree.tree_leaves(call)), {**program.state_dict, **program.constants}
    inputs = [
        interpreter.shaken(_as_codes(next(given))) if spec.kind == InputKind.USER_INPUT else stored[str(spec.target)]
        for spec in program.graph_signature.input_specs
    ]
    with torch.no_grad():
        results = interpreter.run(*inputs, enable_io_processing=False)
    pairs = zip(results, program.graph_signature.output_specs)
    outputs = [result for result, spec in pairs if spec.kind == OutputKind.USER_OUTPUT]
    for failed in (output for output in outputs if isinstance(output, _Failed)):
        raise failed.error
    return outputs


def _as_codes(value: object) -> object:
    return value.int_repr() if isinstance(value, Tensor) and is_quantized_tensor(value) else value
