"""This module writes a standalone script that fails on one operator the way the user's model does."""

import math
from collections.abc import Callable

import torch

from torch_onnx_q._dispatching._missing import MissingTranslation
from torch_onnx_q._graph._fx_nodes import TensorSpec

_PYTORCH_NAMESPACES = ("aten", "prims", "quantized", "_quantized", "sparse", "quantized_decomposed")
_SCRIPT = '''\
"""Reproduces the failure to export {operator}."""

import torch

import torch_onnx_q
{definition}

class Repro(torch.nn.Module):
    def forward(self{parameters}):
        return torch.ops.{operator}({arguments})


inputs = ({inputs})
torch_onnx_q.export(Repro().eval(), inputs)
'''
_DEFINITION = '''

def kernel(*args, **kwargs):
    """Stands in for the real one, which tracing cannot see into either."""
    raise NotImplementedError("only this operator's signature is reproduced")


torch.library.define({name!r}, {signature!r})
torch.library.impl({name!r}, "cpu", kernel)
torch.library.impl({name!r}, "QuantizedCPU", lambda *args, **kwargs: {result})
torch.library.register_fake({name!r}, lambda *args, **kwargs: {result})
'''


def _tensor(spec: TensorSpec) -> str:
    shape = list(spec.shape)
    if spec.is_quantized:
        return f"torch.quantize_per_tensor(torch.ones({shape}), 0.01, 0, {spec.dtype})"
    dtype = getattr(torch, spec.dtype.removeprefix("torch."))
    if dtype.is_floating_point or dtype.is_complex:
        return f"torch.ones({shape}).to({spec.dtype})"
    return f"torch.zeros({shape}, dtype={spec.dtype})"


def _source(value: object, tensor: Callable[[TensorSpec], str]) -> str:
    if isinstance(value, TensorSpec):
        return tensor(value)
    if isinstance(value, (list, tuple)):
        return f"[{', '.join(_source(item, tensor) for item in value)}]"
    if isinstance(value, float) and not math.isfinite(value):
        return f"float('{value}')"
    return f"torch.{value!r}" if isinstance(value, torch.device) else repr(value)


def repro_script(call: MissingTranslation) -> str:
    inputs: list[str] = []

    def as_input(spec: TensorSpec) -> str:
        inputs.append(_tensor(spec))
        return f"x{len(inputs) - 1}"

    arguments = [_source(value, as_input) for value in call.args]
    arguments += [f"{name}={_source(value, as_input)}" for name, value in call.kwargs.items()]
    definition = ""
    if call.schema and call.operator.split(".")[0] not in _PYTORCH_NAMESPACES:
        name, parenthesis, rest = call.schema.partition("(")
        definition = _DEFINITION.format(name=name, signature=parenthesis + rest, result=_source(call.result, _tensor))
    return _SCRIPT.format(
        operator=call.operator,
        definition=definition,
        parameters="".join(f", x{index}" for index in range(len(inputs))),
        arguments=", ".join(arguments),
        inputs="".join(f"\n    {source}," for source in inputs) + "\n",
    )
